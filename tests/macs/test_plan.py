"""`plan` asks the Macs of a hostfile what they are."""

import json
import shlex

import pytest
from mocks import script

CONFIG = {
    "model_type": "qwen2",
    "hidden_size": 8192,
    "num_hidden_layers": 80,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 152064,
}
PLAN = ["plan", "--model", "model.json", "--hostfile", "hosts.json"]


@pytest.fixture
def macs(make_macs):
    macs = make_macs("a", "b", "c")
    macs.mesh()
    macs.set_up()
    (macs.folder / "model.json").write_text(json.dumps(CONFIG))
    return macs


def test_unequal_macs_are_found_and_the_command_names_those_chosen(macs):
    with macs.edit("a") as state:
        state.update(chip="Apple M4 Pro", gpu=16, memory_gib=24)
    with macs.edit("b") as state:
        state.update(gpu=60, memory_gib=96, wired_limit_mb=80 << 10)
    with macs.edit("c") as state:
        state.update(memory_gib=96)
    before = macs.changes()
    report = json.loads(macs.boltmesh(*PLAN, "--json").stdout)
    found = [(mac["ssh"], mac["chip"], mac["wired_limit_bytes"] >> 30) for mac in report["macs"]]
    assert found == [("a", "m4-pro-16", 18), ("b", "m3-ultra-60", 80), ("c", "m3-ultra", 72)]
    assert macs.changes() == before

    advice = report["recommendation"]
    assert (advice["strategy"], advice["nodes"]) == ("tensor", 2)
    assert advice["prepare"] == []
    launcher = shlex.split(advice["command"].split(" -- ")[0])[1:]
    with macs.virtual_cables():
        ranks = macs.boltmesh(*launcher, "sh", "-c", "echo $MLX_RANK $BOLTMESH_HOST")
    assert sorted(ranks.stdout.splitlines()) == ["0 b", "1 c"], ranks.stderr


def test_a_mac_that_cannot_say_is_named_and_flags_stand_in(macs):
    (macs.root("b") / "missing-sysctl").touch()
    result = macs.boltmesh(*PLAN)
    assert result.returncode == 1
    assert "b does not say what chip it has" in result.stderr
    script(macs.root("b") / "login", "#!/bin/sh\nexit 255\n")
    assert "b is unreachable" in macs.boltmesh(*PLAN).stderr
    assert macs.boltmesh(*PLAN, "--chip", "m3-ultra", "--memory", "96").returncode == 0
