"""Stock mlx-lm, over the virtual device."""

import http.client
import json
import os
import re
import signal
import sys
from functools import partial

import mlx.core as mx
import pytest
from jobs import (
    TIMEOUT_S,
    assert_reported,
    execute,
    free_port,
    outcomes,
    python,
    run,
    run_command,
    started,
    unexpected,
    wait_for,
    watched,
)

TOKENS = 24


@pytest.fixture(scope="module")
def alone(model):
    """What one rank generates, without boltmesh."""
    job = execute(python("generate.py", model, "alone", TOKENS))
    assert job.status == 0, job.err
    result = json.loads(job.out)
    assert result["size"] == 1
    assert len(result["tokens"]) == TOKENS and len(set(result["tokens"])) > TOKENS // 2
    return result


def generate(model, split, size, options=()):
    program = python("generate.py", model, split, TOKENS)
    return [json.loads(line) for line in run(size, program, options=options)]


def mlx_lm(command, *arguments):
    """An mlx-lm command, which first prints the size of its group."""
    script = "import mlx.core as mx, mlx_lm.cli; "
    script += "print('size', mx.distributed.init().size(), flush=True); mlx_lm.cli.main()"
    return [sys.executable, "-c", script, command, *arguments]


@pytest.mark.parametrize("size", [2, 3])
def test_tensor_matches_one_rank_token_for_token(model, alone, size):
    ranks = generate(model, "tensor", size)
    assert ranks == [{"size": size, "tokens": alone["tokens"], "scores": ranks[0]["scores"]}] * size


@pytest.mark.parametrize("size", [2, 3])
def test_pipeline_matches_one_rank_exactly(model, alone, size):
    assert generate(model, "pipeline", size) == [alone | {"size": size}] * size


@pytest.mark.parametrize("attempt", range(18))
def test_mlx_lms_own_pipeline_ends_in_silence_with_calls_still_queued(model, alone, attempt):
    assert generate(model, "pipeline", 2, ["--split", "stock"]) == [alone | {"size": 2}] * 2


def test_stock_mlx_launch_starts_a_job(model, alone, tmp_path):
    program = watched(tmp_path, python("generate.py", model, "tensor", TOKENS))
    launch = python("mlx_launch.py", tmp_path / "hosts.json", free_port(), *program)
    run(2, launch, options=["--device-report", tmp_path / "report.json"])
    for rank in outcomes(tmp_path, 2):
        assert (rank.status, unexpected(rank.err)) == (0, "")
        result = json.loads(rank.out)
        assert (result["size"], result["tokens"]) == (2, alone["tokens"])
    (cable,) = json.loads((tmp_path / "report.json").read_text())["cables"]
    assert all(end["send_requests"] > 6 * TOKENS for end in cable["ends"])  # 6 sums a token.


def test_the_server_answers_as_one_rank_does(model):
    from mlx_lm import generate, load

    port = free_port()
    request = json.dumps({"prompt": "Hello", "max_tokens": 12, "temperature": 0})

    def ask():
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT_S)
        try:
            connection.request("POST", "/v1/completions", request)
            return json.load(connection.getresponse())
        except ConnectionRefusedError:
            return None
        finally:
            connection.close()

    server = mlx_lm("server", "--model", model, "--host", "127.0.0.1", "--port", port)
    with started(run_command(2, server)) as job:
        answer = wait_for(ask, job)
        job.terminate()
        out, err = job.communicate(timeout=TIMEOUT_S)
    assert out.count("size 2") == 2
    assert answer["usage"]["completion_tokens"] == 12
    assert answer["choices"][0]["text"] == generate(*load(model), "Hello", max_tokens=12)
    assert "virtual device" not in err, err


@pytest.mark.heavy
def test_a_lora_step_matches_one_rank(model, tmp_path):
    # Lines of one length, so that the mean of the ranks' gradients is the batch's.
    lines = [json.dumps({"text": f"{n} and {n} make {2 * n}"}) for n in range(10, 14)]
    (tmp_path / "train.jsonl").write_text("\n".join(lines))

    def train(name):
        options = (
            "--train --iters 1 --batch-size 4 --num-layers 2 --optimizer sgd --learning-rate 1"
        )
        paths = ["--model", model, "--data", tmp_path, "--adapter-path", tmp_path / name]
        return mlx_lm("lora", *options.split(), *paths)

    one, two = execute(train("one")), execute(run_command(2, train("two")))
    assert (one.status, two.status) == (0, 0), one.err + two.err
    assert two.out.count("size 2") == 2
    expected, ours = (mx.load(str(tmp_path / n / "adapters.safetensors")) for n in ("one", "two"))
    learnt = [name for name in expected if name.endswith("lora_b")]  # These start at zero.
    assert learnt
    for name in learnt:
        scale = mx.abs(expected[name]).max().item()
        assert mx.abs(ours[name] - expected[name]).max().item() < 1e-3 * scale, name


def generating(directory, rank):
    """The process id of a rank that has got well into a long generation."""
    printed = directory / f"{rank}.out"
    found = printed.exists() and re.fullmatch(r"(\d+)\n", printed.read_text())
    return found and int(found[1])


def interrupt(model, directory, size, victims, number):
    """Signal some ranks mid-generation, and return how each rank ended."""
    program = watched(directory, python("generate.py", model, "tensor", 10**6))
    with started(run_command(size, program)) as job:
        for pid in [wait_for(partial(generating, directory, rank), job) for rank in victims]:
            os.kill(pid, number)
        _, err = job.communicate(timeout=TIMEOUT_S)
    if number != signal.SIGKILL:  # The launcher would report a receive left posted.
        assert (job.returncode, err) == (0, "")
    return outcomes(directory, size)


@pytest.mark.parametrize(
    ("number", "size", "status"),
    [
        (signal.SIGKILL, 3, 128 + signal.SIGKILL),
        (signal.SIGTERM, 2, 128 + signal.SIGTERM),
        (signal.SIGINT, 2, 128 + signal.SIGINT),
        (signal.SIGUSR1, 2, 1),
    ],
    ids=["kill", "sigterm", "ctrl_c", "exception"],
)
def test_a_rank_that_ends_mid_generation_is_named(model, tmp_path, number, size, status):
    rest = interrupt(model, tmp_path, size, [1], number)
    assert rest.pop(1).status == status
    for rank in rest:
        assert_reported(rank, "error: rank 1")


def test_ctrl_c_on_every_rank_closes_cleanly(model, tmp_path):
    statuses = {rank.status for rank in interrupt(model, tmp_path, 2, [0, 1], signal.SIGINT)}
    # A rank that was blocked in a call hears first that the other has left.
    assert statuses - {1} == {128 + signal.SIGINT}
