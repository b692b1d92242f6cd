"""exo_order.py RANK PORT MATRIX [MODEL]: becomes a rank as exo's runners do, with no launcher.

Rank 1 dies in the end, while rank 0 waits for it.
"""

import os
import sys

import mlx.core as mx

rank, port, matrix, *model = sys.argv[1:]
if model:
    import mlx_lm

assert mx.distributed.is_available()
os.environ["MLX_IBV_DEVICES"] = matrix
os.environ["MLX_RANK"] = rank
os.environ["MLX_JACCL_COORDINATOR"] = f"{'localhost' if rank == '0' else '127.0.0.1'}:{port}"
group = mx.distributed.init(backend="jaccl", strict=True)
print(mx.distributed.all_sum(mx.array(group.rank() + 1), group=group).item(), flush=True)
if model:
    mlx_lm.utils.sharded_load(model[0], tensor_group=group)
mx.eval(mx.distributed.all_sum(1))
if rank == "1":
    os._exit(0)
mx.eval(mx.distributed.all_sum(1))
