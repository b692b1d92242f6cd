"""`--install` and `--uninstall`, on a mock Mac."""

import plistlib
import shlex
import subprocess
import sys

from jobs import COMMAND, TIMEOUT_S, free_port
from mocks import Macs


def test_a_service_runs_the_command_as_typed_and_goes_without_a_trace(model, tmp_path):
    port = free_port()
    typed = [
        "serve",
        "-n",
        "1",
        f"--model={model}/<gone>",
        f"--port={port}",
        "--python",
        sys.executable,
    ]
    typed += ["--env=HF_HUB_OFFLINE=1", "--mac-timeout=0.01"]
    with Macs(tmp_path, ["a"]) as macs:
        root = macs.root("a")
        daemons = root / "Library/LaunchDaemons"

        def boltmesh(*words):
            command = [root / "login", shlex.join(["env", "HF_TOKEN=secret", str(COMMAND), *words])]
            return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_S)

        refused = boltmesh(*typed, "--install", f"--log={tmp_path}/missing/serve.log")
        assert refused.returncode == 1 and "missing/serve.log" in refused.stderr
        preview = boltmesh(*typed, "--install", "--dry-run", "--", "--temp=0.5")
        assert (preview.returncode, macs.changes(), list(daemons.iterdir())) == (0, [[]], [])
        assert boltmesh(*typed, "--install", "--", "--temp=0.5").returncode == 0
        text = (daemons / f"boltmesh.serve.{port}.plist").read_text()
        assert text in preview.stdout and "secret" not in text
        assert macs.changes()[0][-1].startswith("launchctl bootstrap system ")

        # As launchd runs it. A model that cannot load is tried again, but not for ever.
        service = plistlib.loads(text.encode())
        words, env = service["ProgramArguments"], service["EnvironmentVariables"]
        assert words[1 : len(typed) + 1] == typed and words[-2:] == ["--", "--temp=0.5"]
        env["MOCK_MAC"] = str(root)
        ran = subprocess.run(words, cwd=service["WorkingDirectory"], env=env, timeout=TIMEOUT_S)
        assert (ran.returncode, service["KeepAlive"]) == (0, {"SuccessfulExit": False})
        log = (root / f"home/Library/Logs/boltmesh/serve-{port}.log").read_text()
        assert log.count("error: rank 0: cannot load the model") > 1

        uninstall = ["serve", "--uninstall", f"--port={port}"]
        assert boltmesh(*uninstall, "--dry-run").returncode == 0 and list(daemons.iterdir())
        assert boltmesh(*uninstall).returncode == 0 and not list(daemons.iterdir())
        assert macs.changes()[0][-1] == f"launchctl bootout system/boltmesh.serve.{port}"
        assert "give its --port" in boltmesh(*uninstall).stderr
