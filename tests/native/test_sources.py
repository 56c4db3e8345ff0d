"""A change to any file that can reach generated code changes its cache key."""

import importlib
import shutil
import sys
from pathlib import Path

import pytest
from daemon_tools import python

import envwire
from envwire.native import sources

CONSOLE = "envwire.atari.console.core"
LIST_IMPORTS = "import sys, {}; print(*(m for m in sys.modules if m.startswith('envwire.')))"


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """A copy of the sources that the console can reach, laid out as a wheel installs them."""
    for package in (*sources.packages_reached(CONSOLE), "server"):
        (folder,) = importlib.import_module(f"envwire.{package}").__path__
        shutil.copytree(folder, tmp_path / package, ignore=shutil.ignore_patterns("__pycache__"))
        monkeypatch.delitem(sys.modules, f"envwire.{package}")
    monkeypatch.setattr(envwire, "__path__", [str(tmp_path)])
    yield tmp_path
    sources._read.cache_clear()


def key_after_changing(path: Path):
    path.parent.mkdir(exist_ok=True)
    with path.open("a") as file:
        file.write("\n")
    sources._read.cache_clear()
    return sources.fingerprint(CONSOLE)


@pytest.mark.parametrize(
    ("name", "matters"),
    [
        ("protocol/rows.py", True),
        ("atari/console/states/state.py", True),
        ("atari/games/games.toml", True),
        ("atari/console/new/added.py", True),
        ("native/jit.py", True),
        ("native/__pycache__/jit.pyc", False),
        ("native/.jit.py.swp", False),
        ("server/__init__.py", False),
    ],
)
def test_which_files_are_in_the_consoles_key(installed, name, matters):
    before = sources.fingerprint(CONSOLE)
    assert (key_after_changing(installed / name) != before) == matters


@pytest.mark.parametrize("module", [CONSOLE, "envwire.client.preprocessing.compiled_pipeline"])
def test_all_that_a_generator_really_imports_is_in_its_key(module):
    always = set(python("-c", LIST_IMPORTS.format("envwire")).stdout.split())
    imported = set(python("-c", LIST_IMPORTS.format(module)).stdout.split()) - always
    assert module in imported
    assert {name.split(".")[1] for name in imported} <= sources.packages_reached(module)
