"""`compare` and `bench --decode --mlx`, which run stock MLX."""

import json
import signal
import sys

import pytest
import tiny_model
from jobs import COMMAND, execute, started, wait_for

PYTHON = ["--python", sys.executable]


def compare(model, output, *options):
    small = ["--prompt-tokens=9", "--tokens=3", "--json"]
    return [COMMAND, "compare", "--model", model, "--output", output, *PYTHON, *small, *options]


def test_a_sweep_says_what_is_impossible_and_resumes(model, tmp_path):
    options = ["-n4", "--link=virtual", "--topology=ring", "--nodes=2,4", "--batch=1,2"]
    command = compare(model, tmp_path, *options, "--strategies=single,stock-tensor", "--repeats=1")
    file = tmp_path / "sweep.json"

    def trials():
        return json.loads(file.read_text())["trials"] if file.exists() else []

    with started(command) as sweep:
        wait_for(trials, sweep)
        sweep.send_signal(signal.SIGTERM)
        assert "run the same command" in sweep.communicate()[1]
    before = trials()
    resumed = execute(command)
    assert (resumed.status, resumed.err) == (0, "")
    assert trials()[: len(before)] == before and len(trials()) == 4

    report = json.loads(resumed.out)
    for cell in report["cells"]:
        if cell["nodes"] == 4:
            reason = "mlx-lm cannot divide 6 attention heads among 4 ranks"
            assert cell["failure"] == {"impossible": True, "reason": reason}
        else:
            assert cell["decode_tok_s"]["mean"] > 0 and cell["prefill_tok_s"]["mean"] > 0
            assert len(cell["peak_running_bytes"]) == cell["nodes"]
            assert cell["tokens"]["same_steps"] == cell["tokens"]["checked_steps"] == 3
    assert "give the same tokens" in report["summary"][0]
    assert len(set(trials()[0]["ranks"][0]["token_digests"])) > 1
    single, tensor = report["loading"]
    assert tensor["cables"] == 1 and max(tensor["weights_bytes"]) < 0.6 * single["weights_bytes"][0]
    assert {entry["verdict"] for entry in report["comparisons"]} == {"too_few_repeats"}
    assert "![speed](speed.svg)" in (tmp_path / "report.md").read_text()

    other = execute([*command, "--prefill-step-size=4"])
    assert other.status == 1 and "differs in its prefill step size" in other.err


@pytest.mark.heavy
def test_each_kind_of_split_runs_in_the_shares_given(model, tmp_path):
    options = ["-n4", "--nodes=2", "--shares=2,1,1,1", "--repeats=1"]
    sweep = execute(compare(model, tmp_path, *options, "--strategies=pipeline,2x2,stock-pipeline"))
    assert (sweep.status, sweep.err) == (0, "")
    ours, stock, grid = json.loads(sweep.out)["loading"]
    assert "pipeline of 2 stages with 2 and 1 layers" in ours["messages"][0]
    assert "own loader" in stock["messages"][0]
    assert "2 stages of 2 ranks" in grid["messages"][0]
    assert grid["weights_bytes"][0] > grid["weights_bytes"][1] > grid["weights_bytes"][3]


@pytest.mark.heavy
def test_we_split_what_stock_cannot_and_our_own_refusal_is_no_failure(tmp_path):
    tiny_model.write(tmp_path, key_value_heads=1)
    options = ["-n4", "--nodes=2", "--repeats=1", "--strategies=tensor,stock-tensor,1x4"]
    sweep = execute(compare(tmp_path, tmp_path / "out", *options))
    assert (sweep.status, sweep.err) == (0, "")
    ours, stock, deep = json.loads(sweep.out)["cells"]
    assert ours["failure"] is None and ours["decode_tok_s"]["mean"] > 0
    assert stock["failure"]["impossible"] and "key-value heads" in stock["failure"]["reason"]
    assert deep["failure"]["impossible"] and "only 3 layers" in deep["failure"]["reason"]


@pytest.mark.skipif(sys.platform == "darwin", reason="JACCL would open this Mac's real devices")
def test_jaccl_is_never_replaced_by_boltmesh(model, tmp_path):
    rows = [[None, "rdma_en2"], ["rdma_en2", None]]
    hosts = tmp_path / "hosts.json"
    hosts.write_text(json.dumps([{"ssh": "localhost", "rdma": row} for row in rows]))
    sweep = execute(compare(model, tmp_path, "--hostfile", hosts, "--strategies=jaccl-tensor"))
    assert sweep.status == 1
    assert "cannot use JACCL" in json.loads(sweep.out)["cells"][0]["failure"]["reason"]


def test_the_decode_loop_runs_on_us_and_on_a_stock_back_end(model):
    options = ["--model", model, "--tokens=3", "--mlx", "--backend=boltmesh,ring", "--json"]
    bench = execute([COMMAND, "bench", "-n3", "--link=virtual", "--decode", *options, *PYTHON])
    assert (bench.status, bench.err) == (0, "")
    report = json.loads(bench.out)
    assert (report["all_reduces_per_token"], report["bytes"] % 96) == (6, 0)
    loops = [
        (loop["path"], loop["source"], loop["hand_off_us"] is None) for loop in report["loops"]
    ]
    assert loops == [("native", "virtual", True), ("mlx", "virtual", False), ("mlx", "tcp", True)]
    fences = [(loop["backend"], loop["fence"]) for loop in report["loops"][1:]]
    assert fences == [("boltmesh", "slow"), ("ring", "slow")]
    fences = [(loop["backend"], loop["fence"]) for loop in report["fast_fence_loops"]]
    assert fences == [("boltmesh", "fast"), ("ring", "fast")]


def test_the_decode_loop_leaves_the_fast_fence_out_when_asked():
    options = ["--hidden=8", "--layers=1", "--tokens=1", "--mlx", "--fast-sync=off"]
    bench = execute([COMMAND, "bench", "-n2", "--decode", *options, *PYTHON])
    assert (bench.status, bench.err) == (0, "")
    assert "With the slow fence" in bench.out and "fast" not in bench.out
