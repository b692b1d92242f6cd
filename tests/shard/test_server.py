"""The ranks of `mlx_lm.server` stay in step, although their shares differ."""

import contextlib
import http.client
import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import mlx_lm
import pytest
from jobs import TIMEOUT_S, free_port, run_command, started, wait_for

CACHE_BYTES = 700_000


@contextlib.contextmanager
def post(port, prompt, path="/v1/completions", **fields):
    with contextlib.closing(
        http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT_S)
    ) as connection:
        connection.request("POST", path, json.dumps({"prompt": prompt} | fields))
        with connection.getresponse() as response:
            yield response


def ask(port, prompt, **fields):
    with (
        contextlib.suppress(ConnectionRefusedError),
        post(port, prompt, max_tokens=6, **fields) as r,
    ):
        return json.load(r)


def hang_up(port, prompt, token, **fields):
    """Leave a request that would otherwise never end."""
    never = {"max_tokens": 10**8, "logit_bias": {token: 100.0}, "stream": True}
    with post(port, prompt, **never, **fields) as response:
        while not response.readline().startswith(b"data: "):
            pass


@pytest.mark.parametrize("split", ["tensor", pytest.param("pipeline", marks=pytest.mark.heavy)])
def test_a_server_outlives_evictions_and_hang_ups_with_and_without_a_seed(
    checkpoint, split, tmp_path
):
    folder, port = checkpoint("llama", num_hidden_layers=4), free_port()
    model, tokenizer = mlx_lm.load(folder)
    server = [sys.executable, "-m", "mlx_lm.server", "--model", folder, "--port", port]
    server += ["--prompt-cache-bytes", CACHE_BYTES, "--prompt-cache-size", 100]
    logged = ["sh", "-c", 'to=$1/$MLX_RANK; shift; exec "$@" 2>"$to"', "sh", tmp_path, *server]
    # Prompts that share their beginnings, so that caches are found again and trimmed.
    prompts = [f"{n % 4} " * (20 + 30 * (n % 4)) + f"question {n}" for n in range(24)]

    with started(run_command(2, logged, options=["--shares", "3,1", "--split", split])) as job:
        wait_for(lambda: ask(port, "Hello"), job)

        def converse(number):
            seed = {"seed": number} if number % 3 == 0 else {}
            if number % 4 == 1:
                hang_up(port, prompts[number], tokenizer.encode("a")[-1], temperature=0.7, **seed)
            return ask(port, prompts[number], temperature=0.0, **seed)

        with ThreadPoolExecutor(3) as clients:
            answers = list(clients.map(converse, range(len(prompts))))
        assert job.poll() is None
    for prompt, answer in zip(prompts, answers, strict=True):
        assert answer["choices"][0]["text"] == mlx_lm.generate(
            model, tokenizer, prompt, max_tokens=6
        )
    assert any(answer["usage"]["prompt_tokens_details"]["cached_tokens"] for answer in answers)
    first, second = (
        [int(n) for n in re.findall(r"Prompt Cache: (\d+) seq", (tmp_path / str(rank)).read_text())]
        for rank in range(2)
    )
    assert first == second and len(first) == 31
    assert 1 < max(first) < 12
