import os
import shutil
from contextlib import ExitStack

import pytest
from mocks import Macs


def pytest_configure(config):
    config.addinivalue_line("markers", "root: needs root, for sshd in network namespaces")


def pytest_runtest_setup(item):
    able = os.geteuid() == 0 and shutil.which("ip") and os.path.exists("/usr/sbin/sshd")
    if item.get_closest_marker("root") and not able:
        pytest.skip("needs root, iproute2 and sshd")


@pytest.fixture
def make_macs(tmp_path, request):
    """Makes mock Macs: behind a real sshd in a test marked `root`."""
    sshd = request.node.get_closest_marker("root") is not None
    with ExitStack() as stack:
        yield lambda *names: stack.enter_context(Macs(tmp_path, names, sshd))
