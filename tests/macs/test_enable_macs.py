"""`boltmesh enable` on every Mac, and what `doctor` says of it."""

import json
import venv

from mocks import problems


def test_doctor_names_the_mac_that_differs_and_accepts_an_exo_that_is_enabled(make_macs):
    macs = make_macs("a", "b", "c")
    macs.mesh()
    macs.set_up()
    homes = {name: macs.root(name) / "home" for name in macs.names}
    for home in homes.values():
        venv.create(home / "exo", symlinks=True)
        (home / "exo/bin/exo-python").symlink_to("python")
        (home / ".zshenv").write_text('export PATH="$PATH:$HOME/exo/bin"')
    with macs.edit("b") as state:
        state["processes"] = [[7, "uv run exo", ""], [8, f"Python {homes['b']}/exo/bin/exo", ""]]
    everywhere = ["--hostfile=hosts.json", "--python=exo-python"]

    def doctor():
        report = macs.report("doctor", "--hostfile", "hosts.json", "--python=exo-python")
        return [problem for problem in problems(report) if not problem.startswith("no-mlx")]

    assert doctor() == ["exo b"]
    enabled = macs.boltmesh("enable", *everywhere, "--json")
    assert enabled.returncode == 0, enabled.stderr
    for name, done in zip(homes, json.loads(enabled.stdout)["environments"], strict=True):
        assert (done["host"], done["changed"]) == (name, True)
        assert done["folder"].startswith(str(homes[name]))
    assert doctor() == []

    (switch,) = homes["a"].glob("exo/lib/*/site-packages/*.pth")
    switch.write_text(switch.read_text().replace("+", "+0"))
    assert doctor() == ["enable-differs a"]
    assert macs.boltmesh("enable", *everywhere).stdout.count("is now enabled") == 1
    assert macs.boltmesh("disable", "--python", homes["c"] / "exo/bin/python").returncode == 0
    assert doctor() == ["enable-differs c"]

    assert macs.boltmesh("disable", *everywhere).stdout.count("is now disabled") == 2
    assert not list(macs.folder.glob("mac*/home/exo/lib/*/site-packages/*"))
