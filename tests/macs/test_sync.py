"""`run --sync-python`, with the real uv and a folder of tiny wheels in place of an index."""

import os
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

UV = Path(sys.executable).with_name("uv")
TOOL = """
import os, shutil, sys
def main():
    on_path = os.path.samefile(shutil.which("tool") or "/", sys.argv[0])
    print(os.environ["BOLTMESH_HOST"], VERSION, ".cache/boltmesh" in sys.prefix and on_path)
"""
AS_TOOL = "import sys, tool; sys.argv[0] = sys.prefix + '/bin/tool'; tool.main()"
# Mock Macs share the file system, so the launcher's environment hides from those that lack it.
HIDE = "import os; os.path.exists(os.environ.get('MOCK_MAC', '') + '/lacks') and os._exit(127)\n"


def wheel(folder, name, version):
    info = f"{name}-{version}.dist-info"
    files = {
        f"{name}.py": f"VERSION = {version!r}{TOOL}",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": f"[console_scripts]\n{name} = {name}:main\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{file},,\n" for file in [*files, f"{info}/RECORD"])
    path = folder / f"{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as archive:
        for file, text in files.items():
            archive.writestr(file, text)
    return path


@pytest.fixture
def macs(make_macs, tmp_path):
    """Mac a has the launcher's environment, with tool 1.0 although 2.0 is out. b lacks it."""
    macs = make_macs("a", "b")
    (tmp_path / "wheels").mkdir()
    for version in ("1.0", "2.0"):
        wheel(tmp_path / "wheels", "tool", version)
    settings = f'no-index = true\nfind-links = ["{tmp_path}/wheels"]\noffline = true\n'
    (tmp_path / "uv.toml").write_text(settings)
    venv.create(tmp_path / "env", symlinks=True)
    (tmp_path / "env/bin/uv").symlink_to(UV)
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    (site / "hide.pth").write_text(HIDE)
    (macs.root("b") / "lacks").touch()
    install(macs, "tool==1.0")
    return macs


def variables(macs):
    """The machine's own settings for uv, such as its index, are left out."""
    env = {
        name: value for name, value in os.environ.items() if not name.startswith(("UV_", "XDG_"))
    }
    return env | {"UV_CONFIG_FILE": str(macs.folder / "uv.toml")}


def install(macs, what):
    words = [UV, "pip", "install", "--quiet", "--no-cache", "--python", macs.folder / "env", what]
    subprocess.run(words, env=variables(macs), check=True)


def run(macs, *program):
    words = ["--hosts", macs.hosts, "--sync-python", "--", *(program or ["env/bin/tool"])]
    return macs.boltmesh("run", *words, env=variables(macs))


def environments(macs, name):
    return sorted((macs.root(name) / "home").glob(".cache/boltmesh/environments/v1-*"))


def test_a_mac_that_lacks_the_environment_gets_the_same_versions_once(macs):
    first = run(macs)
    assert sorted(first.stdout.splitlines()) == ["a 1.0 False", "b 1.0 True"], first.stderr
    (line,) = first.stderr.splitlines()
    assert line.startswith("boltmesh: installing Python 3.") and "1 package on b" in line
    assert environments(macs, "a") == []

    shutil.move(macs.folder / "wheels", macs.folder / "gone")
    again = run(macs, "env/bin/python", "-c", AS_TOOL)
    assert (sorted(again.stdout), again.stderr) == (sorted(first.stdout), "")

    shutil.move(macs.folder / "gone", macs.folder / "wheels")
    install(macs, "tool==2.0")
    install(macs, wheel(macs.folder, "mine", "1.0"))
    newer = run(macs)
    assert sorted(newer.stdout.splitlines()) == ["a 2.0 False", "b 2.0 True"]
    assert "on b lacks what was installed here from local files: mine" in newer.stderr


def test_an_install_that_fails_starts_no_rank_and_leaves_no_environment(macs):
    (macs.folder / "wheels/tool-1.0-py3-none-any.whl").unlink()
    (macs.root("b") / "home/.zshenv").write_text(f"export PATH=$PATH:{macs.folder}/env/bin")
    failed = run(macs)
    assert (failed.returncode, failed.stdout) == (1, "")
    assert "tool==1.0" in failed.stderr and "uv could not make the Python" in failed.stderr
    assert environments(macs, "b") == []


def test_an_mlx_from_local_files_is_refused(macs):
    install(macs, wheel(macs.folder, "mlx", "1.0"))
    refused = run(macs)
    assert (refused.returncode, refused.stdout) == (1, "")
    assert "mlx was installed here from local files" in refused.stderr
