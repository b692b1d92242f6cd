"""A server whose Macs go away, and come back."""

import openai
import pytest
from servers import agent_of, is_alive, kill, serving_on, set_network

pytestmark = pytest.mark.root


def hosts(health):
    return "".join(rank["host"] for rank in health["ranks"])


def ready_on(server, names):
    return server.health_when(lambda it: it["state"] == "ready" and hosts(it) == names)


def test_a_mac_is_switched_off_and_on_again(macs, greedy):
    options = ["--timeout=6", "--mac-timeout=2", "--shares=2,1,1", "--context=100000"]
    with macs.virtual_cables(), serving_on(macs, *options) as server:
        assert "only b has the model's files" in server.log() and "boltmesh copy" in server.log()
        assert "ssh -t c sudo sysctl iogpu.wired_limit_mb=458752" in server.log()
        rank = ready_on(server, "abc")["ranks"][0]
        with server.endless_stream() as stream:
            set_network(macs, "a", "down")
            kill(agent_of(rank)), kill(rank["pid"])
            with pytest.raises(openai.APIError):
                list(stream)
        assert server.answer("Hello") == greedy("Hello")
        health = server.health()
        assert (hosts(health), health["macs"][0]["state"]) == ("bc", "away")
        assert "on b and c, without a" in server.log()

        with server.endless_stream():
            set_network(macs, "a", "up")
            # It is seen to be back, and is not taken while a request runs.
            assert hosts(server.health_when(lambda it: it["macs"][0]["state"] == "unused")) == "bc"
        assert ready_on(server, "abc")["requests"]["failed"] == 1
        assert server.answer("Hello") == greedy("Hello")
        pids = server.pids()
    assert not any(map(is_alive, pids)) and not any(" sysctl" in it for it in macs.changes()[0])


@pytest.mark.heavy
def test_a_mac_that_needs_a_restart_and_a_cable_that_is_down_are_not_used(macs, greedy):
    options = ["--timeout=30", "--mac-timeout=1", "--set-wired-limit"]
    with macs.virtual_cables(), serving_on(macs, *options) as server:
        assert macs.state("c")["wired_limit_mb"] == 458752
        with macs.edit("b") as state:
            state["wired_gib"] = 200
        with macs.edit("c") as state:
            state["gpu_percent"] = 100
        kill(server.pids()[1])
        # Only a is fit, and it lacks the files.
        waiting = server.health_when(lambda it: "cannot serve" in (it["cause"] or ""))
        assert [mac["state"] for mac in waiting["macs"]] == ["unused", *2 * ["needs_restart"]]
        gpu, wired = waiting["failures"][:2]
        assert (
            "b still has 197 GiB of memory wired" in wired["cause"] and "GPU of c" in gpu["cause"]
        )
        assert "needs a restart" in wired["next"] and waiting["ranks"] == []

        macs.unplug("a", "en4")
        for name in "cb":
            with macs.edit(name) as state:
                state.update(wired_gib=3, gpu_percent=0, wired_limit_mb=0)
        ready_on(server, "abc")
        assert server.answer("Hello") == greedy("Hello")
        assert "without 1 cable between a and c" in server.log()
        server.health_when(lambda it: [cable["working"] for cable in it["cables"]] == [1, 0, 1])
        assert macs.state("c")["wired_limit_mb"] == 458752


@pytest.mark.heavy
def test_one_mac_serves_alone_unless_the_model_does_not_fit_on_it(macs, greedy):
    def switch_off_a():
        rank = ready_on(server, "ab")["ranks"][0]
        agent = agent_of(rank)
        set_network(macs, "a", "down")
        kill(agent), kill(rank["pid"])

    options = ["--only=a,b", "--timeout=6", "--mac-timeout=1", "--sync-python"]
    with macs.virtual_cables(), serving_on(macs, *options) as server:
        switch_off_a()
        ready_on(server, "b")
        assert server.answer("Hello") == greedy("Hello")
        set_network(macs, "a", "up")
        ready_on(server, "ab")

        with macs.edit("b") as state:
            state["wired_limit_mb"] = 1
        switch_off_a()
        waiting = server.health_when(lambda it: "cannot serve" in (it["cause"] or ""))
        assert any("does not fit in memory" in it["cause"] for it in waiting["failures"])
        with macs.edit("b") as state:
            state["wired_limit_mb"] = 0
        set_network(macs, "a", "up")
        assert server.answer("Hello") == greedy("Hello") and hosts(server.health()) == "ab"
