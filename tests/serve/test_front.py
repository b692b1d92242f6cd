"""A healthy server, as the `openai` client and other programs find it."""

import json
import re
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import openai
import pytest
from jobs import COMMAND, TIMEOUT_S
from servers import NEVER_ENDS, THREE_RANKS, serving

CONTEXT = 200_000
PRIVATE = "my-private-words"
CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    options = [
        *THREE_RANKS,
        "--timeout=120",
        "--queue=8",
        "--max-request=1",
        f"--context={CONTEXT}",
    ]
    options += ["--", "--log-level=DEBUG"]
    with serving(tmp_path_factory.mktemp("server"), model, *options) as server:
        yield server
        assert server.ready()["restarts"] == 0
    assert server.process.returncode == 128 + 15
    assert PRIVATE not in server.log() and "error" not in server.log()
    assert all(re.match(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d ", it) for it in server.log().splitlines())


def until_idle(server):
    server.health_when(lambda it: it["requests"]["running"] == it["requests"]["waiting"] == 0)


@pytest.mark.parametrize("seed", [{}, {"seed": 7}], ids=["batched", "seeded"])
def test_eight_overlapping_requests_and_clients_that_hang_up(server, greedy, seed):
    prompts = [f"{PRIVATE} {number}" for number in range(8)]

    def converse(number):
        return server.answer(prompts[number], stream=number % 2 == 0, temperature=0, **seed)

    with server.endless_stream(**seed):
        pass
    # This one hangs up with nothing written to it, which mlx-lm alone would never notice.
    body = json.dumps({"prompt": "Hello", **NEVER_ENDS, **seed})
    until_idle(server)
    with socket.create_connection(("127.0.0.1", server.port)) as client:
        client.sendall(
            f"POST /v1/completions HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        server.health_when(lambda it: it["requests"]["running"] == 1)
    until_idle(server)
    with ThreadPoolExecutor(8) as clients:
        assert list(clients.map(converse, range(8))) == list(map(greedy, prompts))
    # A request with a seed begins only once all others have stopped.
    assert server.answer("Hello", seed=1) == greedy("Hello")


def test_a_chat_is_the_same_streamed_and_whole(server, model):
    asked = {"model": "gpt-4", "messages": [{"role": "user", "content": PRIVATE}], "max_tokens": 6}
    asked |= {"seed": 3, "temperature": 0.8, "top_p": None}
    whole = server.client.chat.completions.create(**asked)
    usage = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = server.client.chat.completions.create(**asked, **usage)
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert text == whole.choices[0].message.content and last.usage.completion_tokens == 6
    assert [whole.model] == [it.id for it in server.client.models.list()] == [str(model)]


def test_no_request_loads_anything_else(server, greedy, tmp_path):
    others = dict.fromkeys(["model", "draft_model", "adapters"], str(tmp_path))
    assert server.answer("Hello", extra_body=others) == greedy("Hello")
    with socket.create_server(("127.0.0.1", 0)) as images:
        part = {
            "type": "image_url",
            "image_url": {"url": f"http://127.0.0.1:{images.getsockname()[1]}/"},
        }
        status, text = server.http(CHAT, {"messages": [{"role": "user", "content": [part]}]})
        assert status == 400 and "data: URLs" in text
        images.setblocking(False)
        with pytest.raises(BlockingIOError):
            images.accept()


@pytest.mark.parametrize(
    "body",
    [
        f'{{"prompt": "{PRIVATE}'.encode(),
        f'["{PRIVATE}"]'.encode(),
        b'{"prompt": "\xff"}',
        b"",
        {"prompt": None},
        {"prompt": ""},
        {"prompt": {PRIVATE: 1}},
        {"stop": [1]},
        {"stop": ["\ud800"]},
        {"top_k": 10**6},
        {"n": 2},
        {"logit_bias": {"1000000": 1}},
        {"logit_bias": {"1": None}},
        {"xtc_probability": 0.5, "xtc_threshold": 0.9},
        {"temperature": 10**30},
        {"max_tokens": PRIVATE},
        {"chat_template_kwargs": {"chat_template": PRIVATE}},
        {"chat_template_kwargs": [["chat_template", PRIVATE]]},
        {"prompt": [PRIVATE, PRIVATE]},
        {"stop": 5000 * ["x"]},
        {"logit_bias": {"1": "nan"}},
        {"tools": json.loads(100 * "[" + 100 * "]")},
    ],
    ids=lambda body: ascii(body)[:50],
)
def test_a_bad_request_gets_400_and_harms_nothing(server, body):
    if isinstance(body, dict):
        body = {"prompt": PRIVATE, "temperature": 1.0} | body
    status, text = server.http("/v1/completions", body)
    assert status == 400 and json.loads(text)["error"]["message"]


def test_an_error_may_quote_half_a_surrogate_pair(server):
    status, text = server.http(CHAT, {"messages": [{"role": f"{PRIVATE}\ud83d", "content": "Hi"}]})
    assert status == 400 and f"Unknown role: {PRIVATE}?" in text


def test_tools_count_towards_the_context_before_they_are_tokenised():
    from boltmesh.shard import checks

    tool = {"function": {"description": "x" * 100}}
    messages = [{"role": "assistant", "content": "x", "tool_calls": [tool]}]
    request = SimpleNamespace(prompt="", tools=[tool], messages=messages)
    assert checks.characters(request, SimpleNamespace(chat_template_kwargs=tool)) == 301


def test_limits_are_told_without_waiting_for_the_model(server, greedy):
    with ThreadPoolExecutor(7) as clients, server.endless_stream(seed=1):
        with pytest.raises(openai.BadRequestError, match=f"context length is {CONTEXT}"):
            server.ask("x" * CONTEXT)
        assert server.http(CHAT, {"prompt": "x" * (3 << 20)})[0] == 413
        assert server.http(CHAT, iter([b" " * (1 << 19)] * 3))[0] == 413
        queued = [clients.submit(server.answer, "Hello") for _ in range(7)]
        server.health_when(lambda it: it["requests"]["waiting"] == 7)
        with pytest.raises(openai.RateLimitError):
            server.ask("Hello")
    assert {answer.result() for answer in queued} == {greedy("Hello")}


def test_other_web_pages_are_refused(server):
    for headers in ({"Origin": "http://other.example"}, {"Host": "other.example"}):
        assert server.http("/v1/completions", {"prompt": "Hello"}, headers)[0] == 403
        assert server.http("/health", None, headers)[0] == 403
    assert server.http("/health", None, {"Origin": server.url})[0] == 200


def test_health_metrics_and_status_give_the_same_figures(server):
    server.answer("Hello")
    server.health_when(lambda it: it["tokens"] and all(c["working"] for c in it["cables"]))
    health = server.ready()
    assert [rank["rank"] for rank in health["ranks"]] == [0, 1, 2] and health["cause"] is None
    lines = server.http("/metrics")[1].splitlines()
    metrics = dict(line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
    assert metrics['boltmesh_requests_total{outcome="answered"}'] == str(
        health["requests"]["answered"]
    )
    assert metrics['boltmesh_cables_working{from="0",to="2"}'] == "1"
    share = health["macs"][2]["weights_bytes"]
    assert int(metrics['boltmesh_mac_weights_bytes{mac="2",host="localhost"}']) == share > 0

    def status(*options):
        env = {"HOME": server.folder}
        return subprocess.check_output([COMMAND, "status", *options], env=env, timeout=TIMEOUT_S)

    server.ready()
    assert json.loads(status("--json"))["servers"][0]["health"]["ranks"] == health["ranks"]
    assert re.match(
        rf"server at {server.url}.*\n  ready, .* 0 restarts\n.*\n +0 +localhost +serving",
        status().decode(),
    )
