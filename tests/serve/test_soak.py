"""Faults under load. Every request must get the right answer or an explicit error."""

import itertools
import random
import signal
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from servers import THREE_RANKS, agent_of, is_alive, kill, serving, serving_on, set_network

PROMPTS = [f"question {number}" for number in range(4)]
TOKENS = 12
GROWTH_KIB = 8 << 10


def resident_kib(server):
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(server.process.pid)]))


def soak(server, greedy, faults, count):
    """`faults` take a rank of /health, and say whether they end the job. Each rank gets each."""
    right = {prompt: greedy(prompt, TOKENS) for prompt in PROMPTS}
    done, outcomes, pids, memory = threading.Event(), [], set(), []

    def load(number):
        chance = random.Random(number)
        while not done.is_set():
            prompt, seed = chance.choice(PROMPTS), chance.choice([None, None, 1])
            try:
                text = server.answer(prompt, stream=number > 0, max_tokens=TOKENS, seed=seed)
                outcomes.append("right" if text == right[prompt] else "wrong")
            except openai.APIError as error:
                # A time-out or a broken connection has no body.
                outcomes.append("told" if error.body and error.body["message"] else repr(error))

    def await_answer():
        before = outcomes.count("right")
        server.until(
            lambda: outcomes.count("right") > before + 2 or any(it.done() for it in running)
        )

    with ThreadPoolExecutor(3) as clients:
        running = [clients.submit(load, number) for number in range(3)]
        try:
            for turn, fault in zip(range(count), itertools.cycle(faults)):
                await_answer()
                health = server.ready()
                pids.update(it for rank in health["ranks"] for it in (rank["pid"], agent_of(rank)))
                rank = health["ranks"][(turn % len(faults) + turn // len(faults)) % 3]
                ends_job = fault(rank)
                server.ready(health["restarts"] + ends_job)
                memory.append(resident_kib(server))
            await_answer()
        finally:
            done.set()
        for client in running:
            client.result()
    print(f"{count} turns: {Counter(outcomes)}; the front held {memory} KiB")
    assert set(outcomes) == {"right", "told"}, Counter(outcomes)
    assert max(memory) - memory[len(memory) // 10] < GROWTH_KIB, memory
    pids.update(server.pids())
    server.process.terminate()
    server.process.wait(60)
    assert not any(map(is_alive, pids))


def sending(number):
    def fault(rank):
        kill(rank["pid"], number)
        return True

    return fault


@pytest.mark.root
@pytest.mark.parametrize("count", [3, pytest.param(120, marks=pytest.mark.heavy)])
def test_ranks_are_killed_and_frozen_and_the_network_drops(macs, greedy, count):
    def drop_network(rank):
        set_network(macs, rank["host"], "down")
        time.sleep(3)
        set_network(macs, rank["host"], "up")
        return False

    faults = [sending(signal.SIGKILL), drop_network, sending(signal.SIGSTOP)]
    pull = "--device-settings=pull=0:rdma_en3,pull_ms=3000,replug_ms=500"
    with macs.virtual_cables(pull), serving_on(macs, "--timeout=5") as server:
        soak(server, greedy, faults, count)


@pytest.mark.heavy
def test_every_job_loses_a_cable_and_then_a_rank(model, greedy, tmp_path):
    """These 80 faults and the 120 above make 200."""

    def once_the_cable_is_lost(number):
        def fault(rank):
            server.health_when(lambda it: it["cables"][0]["working"] == 0)
            return sending(number)(rank)

        return fault

    faults = list(map(once_the_cable_is_lost, [signal.SIGKILL, signal.SIGSTOP]))
    options = [*THREE_RANKS, "--timeout=5", "--device-settings=pull=0:rdma_en2,pull_ms=3000"]
    with serving(tmp_path, model, *options) as server:
        soak(server, greedy, faults, 40)
