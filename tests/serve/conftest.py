import functools
import os
import shutil

import pytest
from mocks import Macs
from servers import cache

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["TRANSFORMERS_VERBOSITY"] = "error"

QUOTES_A_BAD_ROLE = """{% for message in messages if message.role != "user" %}\
{{ raise_exception("Unknown role: " + message.role) }}{% endfor %}"""


def pytest_configure(config):
    # The `openai` client has deprecated the completions of plain text, which mlx-lm still has.
    config.addinivalue_line("filterwarnings", "ignore:deprecated:DeprecationWarning:servers")


@pytest.fixture
def macs(tmp_path, model):
    """Three mock Macs in a mesh, and hosts.json. Only b has the model."""
    if os.geteuid() != 0 or not shutil.which("ip") or not os.path.exists("/usr/sbin/sshd"):
        pytest.skip("needs root, iproute2 and sshd")
    with Macs(tmp_path, ["a", "b", "c"], sshd=True) as macs, macs.among_them():
        macs.mesh()
        macs.set_up()
        cache(model, macs.root("b") / "home")
        yield macs


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    import checkpoints

    # A name that must stay text in the page, the metrics and the service.
    folder = tmp_path_factory.mktemp("model") / '<b>tiny & "random"'
    checkpoints.write(folder, "llama", num_hidden_layers=3)
    (folder / "chat_template.jinja").write_text(QUOTES_A_BAD_ROLE + checkpoints.TEMPLATE)
    return folder


@pytest.fixture(scope="session")
def greedy(model):
    """What the whole model answers, on one rank."""
    import mlx_lm

    loaded = mlx_lm.load(model)
    return functools.cache(
        lambda prompt, tokens=6: mlx_lm.generate(*loaded, prompt, max_tokens=tokens)
    )
