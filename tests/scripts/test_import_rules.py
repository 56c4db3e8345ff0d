import check_imports
import pytest


def breaches_of(root, path, text):
    (root / path).parent.mkdir(parents=True, exist_ok=True)
    (root / path).write_text(text)
    return check_imports.breaches(root)


@pytest.mark.parametrize(
    ("folder", "line", "allowed"),
    [
        ("client", "from envwire.protocol import codec", True),
        ("client", "from envwire.server.daemon import serve", False),
        ("client", "def late():\n    from envwire import workers", False),
        ("client", "from ..server import daemon", False),
        ("client/recovery", "from envwire.client.transport.poller import Poller", True),
        ("client/transport", "from envwire.client.recovery import journal", False),
        ("client/stepping", "from envwire.client.pool import Pool", False),
        ("workers/backends/gym", "from envwire.workers.backends import base", True),
        ("workers/backends/gym", "from envwire.workers import loop", False),
        ("native", "from envwire.atari.games import roms", False),
        ("trainer/ppo", "import envwire", False),
        ("trainer/ppo", "from envwire.factory import make", False),
        ("trainer/ppo", "import torch", True),
        ("trainer/evaluation", "import torch", False),
        ("api", "import torch.nn", False),
        ("api", "from envwire.cli import app", False),
        ("protocol", "import zmq", False),
    ],
)
def test_the_import_check_tells_breaches_from_the_rest(tmp_path, folder, line, allowed):
    assert (not breaches_of(tmp_path, f"{folder}/module.py", line)) == allowed


@pytest.mark.parametrize(("module", "allowed"), [("sb3", True), ("envpool", False)])
@pytest.mark.parametrize("library", ["torch", "stable_baselines3"])
def test_only_the_adapters_of_torch_libraries_may_load_torch(tmp_path, module, library, allowed):
    found = breaches_of(tmp_path, f"api/compat/adapters/{module}.py", f"import {library}")
    assert (not found) == allowed


@pytest.mark.parametrize("folder", ["utils", "client/misc", "workers/backends/gym/more"])
def test_an_unknown_folder_is_a_breach(tmp_path, folder):
    (found,) = breaches_of(tmp_path, f"{folder}/module.py", "")
    assert "unknown folder" in found


def test_a_crowded_folder_is_a_breach(tmp_path):
    for number in range(check_imports.MAX_MODULES):
        assert not breaches_of(tmp_path, f"server/module{number}.py", "")
    assert breaches_of(tmp_path, "server/one_more.py", "")
