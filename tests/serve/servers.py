"""Starts `boltmesh serve`, and talks to it as its users do."""

import contextlib
import http.client
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import openai
from jobs import COMMAND, TIMEOUT_S

MODEL = "someone/tiny"
THREE_RANKS = ["-n", "3", "--link", "virtual"]
NEVER_ENDS = {"max_tokens": 10**8, "logit_bias": {"64": 100}}


class Server:
    def __init__(self, process, folder, key):
        self.process, self.folder, self.key = process, folder, key

    def log(self):
        return (self.folder / "stderr").read_text()

    def until(self, condition):
        deadline = time.monotonic() + TIMEOUT_S
        while not (result := condition()):
            assert self.process.poll() is None and time.monotonic() < deadline, self.log()
            time.sleep(0.05)
        return result

    def connect(self):
        """Waits for the address that the server prints once it has made tokens."""
        printed = self.folder / "stdout"
        self.port = int(self.until(lambda: re.search(r":(\d+)/v1\n", printed.read_text()))[1])
        self.url = f"http://127.0.0.1:{self.port}"
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=self.key or "none",
            max_retries=0,
            timeout=TIMEOUT_S,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    def http(self, path, body=None, headers=None):
        """The status and the text of the answer."""
        if headers is None:
            headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        body = json.dumps(body) if isinstance(body, dict) else body
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT_S)
        with contextlib.closing(connection):
            connection.request("GET" if body is None else "POST", path, body, headers)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def health(self):
        status, text = self.http("/health")
        health = json.loads(text)
        assert status == (200 if health["state"] == "ready" else 503)
        return health

    def health_when(self, condition):
        return self.until(lambda: condition(health := self.health()) and health)

    def ready(self, restarts=0):
        return self.health_when(lambda it: it["state"] == "ready" and it["restarts"] >= restarts)

    def pids(self):
        return [rank["pid"] for rank in self.health()["ranks"]]

    def ask(self, prompt, max_tokens=6, retries=0, **options):
        create = self.client.with_options(max_retries=retries).completions.create
        return create(model="any", prompt=prompt, max_tokens=max_tokens, **options)

    def answer(self, prompt, stream=False, **options):
        if not stream:
            return self.ask(prompt, **options).choices[0].text
        chunks = [chunk.choices[0] for chunk in self.ask(prompt, stream=True, **options)]
        assert chunks[-1].finish_reason, "the stream was cut without an error"
        return "".join(chunk.text for chunk in chunks)

    def endless_stream(self, **options):
        stream = self.ask("Hello", stream=True, **NEVER_ENDS, **options)
        next(stream)
        return stream


@contextlib.contextmanager
def launched(folder, model, *options, key=None, env=None, prefix=()):
    """A server that may not be ready yet. Nothing of it is left running afterwards."""
    words = [*prefix, COMMAND, "serve", "--model", model, "--port=0", "--python", sys.executable]
    variables = {"HOME": str(folder), "HF_HUB_OFFLINE": "1", "BOLTMESH_API_KEY": key or ""}
    with (
        (folder / "stdout").open("w") as stdout,
        (folder / "stderr").open("w") as stderr,
        subprocess.Popen(
            [str(word) for word in (*words, *options)],
            env=os.environ | variables | (env or {}),
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
        ) as process,
    ):
        try:
            yield Server(process, folder, key)
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(60)
            process.kill()


@contextlib.contextmanager
def serving(*arguments, **options):
    with launched(*arguments, **options) as server:
        server.connect()
        with server.client:
            yield server


def serving_on(macs, *options):
    """On mock Macs, each of which looks for the model in its own cache."""
    return serving(
        macs.folder,
        MODEL,
        "--hostfile=hosts.json",
        "--env=HF_HUB_OFFLINE=1",
        *options,
        prefix=macs.command(),
    )


def cache(model, home):
    folder = home / ".cache/huggingface/hub" / f"models--{MODEL.replace('/', '--')}"
    shutil.copytree(model, folder / "snapshots" / ("0" * 40))
    (folder / "refs").mkdir()
    (folder / "refs/main").write_text("0" * 40)


def set_network(macs, name, state):
    macs.run("ip", "link", "set", f"mac{macs.names.index(name)}", state, check=True)


def is_alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return state.stdout.strip()[:1] not in ("", "Z")


def agent_of(rank):
    return int(subprocess.check_output(["ps", "-o", "ppid=", "-p", str(rank["pid"])]))


def kill(pid, number=signal.SIGKILL):
    """For a rank of a server that the test has started."""
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)


def saboteur(folder):
    """Variables under which rank 0's generation thread obeys prompts that name a fault."""
    (folder / "faults").mkdir()
    (folder / "faults/sitecustomize.py").write_text(
        Path(__file__).with_name("faults.py").read_text()
    )
    return {"PYTHONPATH": str(folder / "faults")}
