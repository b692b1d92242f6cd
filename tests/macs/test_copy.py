"""`copy` over ssh, on a disk that fills, and on a terminal."""

import json
import os
import pty
import shutil
import subprocess
from contextlib import suppress

import pytest
from mocks import BOLTMESH, REPOSITORY, TIMEOUT_S

MIB = 1 << 20


@pytest.mark.root
def test_a_model_goes_from_one_macs_cache_to_each_of_the_others(make_macs):
    macs = make_macs("a", "b", "c")
    macs.mesh()
    macs.set_up()
    a, b, c = (macs.root(name) / "home/.cache/huggingface/hub/models--org--m" for name in "abc")
    weights = os.urandom(9 * MIB)
    (b / "blobs").mkdir(parents=True)
    (b / "blobs/aa").write_bytes(weights)
    (b / "snapshots/1").mkdir(parents=True)
    (b / "snapshots/1/weights").symlink_to("../../blobs/aa")
    copy = ["copy", "--hostfile=hosts.json", "--json", "org/m"]
    on_b = {"PATH": os.environ["PATH"], "HOME": str(macs.root("b") / "home")}
    with macs.virtual_cables() as device:
        lost = macs.boltmesh(*copy)
        first = macs.boltmesh(*copy, env=on_b)
        second = macs.boltmesh(*copy, "--from=2")
    assert lost.returncode == 1 and "on rank 0 (a): there is no" in lost.stderr
    assert [error["rank"] for error in json.loads(lost.stdout)["errors"]] == [0]
    for result, key, counts in ((first, "copied", [2, 0, 2]), (second, "skipped", [2, 2, 0])):
        assert (result.returncode, result.stderr) == (0, "")
        assert [rank[key] for rank in json.loads(result.stdout)["ranks"]] == counts
    for link in (a / "snapshots/1/weights", c / "snapshots/1/weights"):
        assert link.is_symlink() and link.read_bytes() == weights
    assert device["breaches"] == []


@pytest.mark.root
@pytest.mark.parametrize(
    ("limit", "complaint"),
    [("size=12m", "of free space, and the copy needs 16 MiB"), ("nr_inodes=8", "the disk is full")],
)
def test_a_full_disk_is_named_and_damages_nothing(tmp_path, limit, complaint):
    for folder in ("model", "disk"):
        (tmp_path / folder).mkdir()
    for name in "abcdefgh":
        (tmp_path / "model" / name).write_bytes(os.urandom(2 * MIB))
    script = f"""
        mount -t tmpfs -o {limit} none disk && echo mine >disk/own || exit
        "$0" copy -n 2 model disk; echo "exit $?"
        for file in disk/?; do [ ! -e $file ] || cmp $file model/${{file#disk/}}; done
        mount -o remount,size=99m,nr_inodes=99 disk
        "$0" copy -n 2 model disk >/dev/null; diff -r model disk; cat disk/own
    """
    result = subprocess.run(
        ["unshare", "--mount", "sh", "-c", script, BOLTMESH],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=TIMEOUT_S,
    )
    assert result.stdout == "exit 1\nOnly in disk: own\nmine\n", result.stderr
    assert complaint in result.stderr and result.stderr.count("error: ") == 1


def test_a_terminal_gets_progress(tmp_path):
    (tmp_path / "weights").write_bytes(bytes(MIB))
    screen, terminal = pty.openpty()
    copy = [BOLTMESH, "copy", "-n", "2", "weights", "to{rank}"]
    subprocess.run(copy, cwd=tmp_path, stderr=terminal, check=True, timeout=TIMEOUT_S)
    os.set_blocking(screen, False)
    shown = b""
    with suppress(BlockingIOError):
        while True:
            shown += os.read(screen, 4096)
    os.close(screen)
    os.close(terminal)
    assert b"100%  1 MiB of 1 MiB" in shown and shown.endswith(b"\x1b[K\r")


@pytest.mark.root
@pytest.mark.parametrize(
    "command",
    [
        "copy -n 3 model disk/to",
        "trace t --html disk/page.html",
        "run -n 2 --trace disk/t true",
    ],
)
def test_a_disk_with_no_room_at_all_is_called_full(tmp_path, command):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/weights").write_text("weights")
    shutil.copytree(REPOSITORY / "crates/boltmesh-cli/tests/jobs/stored/1", tmp_path / "t")
    fill = "mkdir disk && mount -t tmpfs -o size=4k none disk && echo >disk/own"
    result = subprocess.run(
        ["unshare", "--mount", "sh", "-c", f'{fill} && exec "$0" {command}', BOLTMESH],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=TIMEOUT_S,
    )
    assert result.returncode == 1 and "the disk is full" in result.stderr, result.stderr
    assert "another copy" not in result.stderr
