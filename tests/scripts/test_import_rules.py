"""The contracts in .importlinter catch each kind of breach, and cover every source folder."""

import configparser
import re
import shutil
import subprocess
import sys
from pathlib import Path

from helpers import ROOT

MAX_MODULES = 13
# Each case is a folder, the text of a new module in it, and whether the rules allow that module.
# The test adds the module `empty` to every folder, so that the cases survive renames.
CASES = [
    ("client", "from envwire.protocol import codec", True),
    ("client", "from envwire.server import daemon", False),
    ("client", "def late():\n    from envwire import workers", False),
    ("client", "from ..server import daemon", False),
    ("client", "from envwire.atari.console import empty", False),
    ("client/recovery", "from envwire.client.transport import empty", True),
    ("client/recovery", "from envwire.atari.games import empty", False),
    ("client/preprocessing", "from envwire.client.transport import empty", False),
    ("client/transport", "from envwire.client.recovery import empty", False),
    ("client/stepping", "from envwire.client.pool import Pool", False),
    ("server", "from envwire.client import empty", False),
    ("workers/backends/gym", "from envwire.workers.backends import base", True),
    ("workers/backends/gym", "from envwire.workers import loop", False),
    ("native", "from envwire.atari.games import empty", False),
    ("atari/games", "from envwire.native import empty", False),
    ("atari/pixels", "from envwire.atari.console import empty", False),
    ("trainer/ppo", "import envwire", False),
    ("trainer/ppo", "from envwire.factory import make", False),
    ("trainer/ppo", "from envwire.trainer.selfplay import empty", False),
    ("trainer/ppo", "import torch", True),
    ("trainer/evaluation", "import torch", False),
    ("compat/adapters", "import stable_baselines3", False),
    ("bench/harness", "from envwire.bench.cases import empty", False),
    ("testing", "from envwire.cli import empty", False),
    ("cli", "from envwire.compat import empty", False),
    ("client/stepping", "from envwire.atari.games import empty", False),
    ("protocol", "import zmq", False),
    ("", "", False),  # A new module or folder at the top must be given a layer.
]


def source_folders():
    """Return each folder of the package that has Python files, with the names of those files."""
    package = ROOT / "envwire"
    # rglob would not follow the links to the four top-level folders, so start inside each.
    paths = [*package.glob("*.py"), *(p for top in package.iterdir() for p in top.rglob("*.py"))]
    folders = {}
    for path in paths:
        folders.setdefault(path.parent.relative_to(package), []).append(path.name)
    return folders


def test_the_linter_reports_the_breaches_and_nothing_else(tmp_path):
    shutil.copytree(ROOT / "envwire", tmp_path / "envwire", ignore=shutil.ignore_patterns("*.pyc"))
    for folder in source_folders().keys() - {Path()}:
        (tmp_path / "envwire" / folder / "empty.py").touch()
    for number, (folder, text, _) in enumerate(CASES):
        (tmp_path / "envwire" / folder / f"case{number}.py").write_text(text)
    command = [Path(sys.executable).with_name("lint-imports"), "--no-cache", ROOT / ".importlinter"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    reported = {CASES[int(number)] for number in re.findall(r"\.case(\d+)", done.stdout)}
    assert reported == {case for case in CASES if not case[2]}, done.stdout
    assert done.returncode == 1


def test_each_subfolder_of_a_layered_package_has_a_layer():
    contracts = configparser.ConfigParser()
    contracts.read(ROOT / ".importlinter")
    folders = source_folders()
    for package in ("atari", "bench", "client", "trainer"):
        layers = re.findall(r"\w+", contracts[f"importlinter:contract:{package}"]["layers"])
        assert {folder.name for folder in folders if folder.parent == Path(package)} == set(layers)


def test_each_folder_is_a_small_package():
    for folder, names in source_folders().items():
        assert "__init__.py" in names, f"import-linter skips {folder}, which has no __init__.py."
        modules = [name for name in names if not name.startswith("__")]
        assert len(modules) <= MAX_MODULES, f"{folder} is crowded. Split it by subject."
