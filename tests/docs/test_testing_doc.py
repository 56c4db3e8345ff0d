"""docs/testing.md lists the mock's options, and its examples pass in a user's own pytest."""

import re
import subprocess
import sys

from helpers import ROOT

from envwire.workers.backends.names import MOCK_OPTIONS

PAGE = (ROOT / "docs" / "testing.md").read_text()


def python(folder, *arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_page_lists_every_option_of_the_mock():
    listed = re.search(r"(?s)\| option \|.*?\n\n", PAGE)[0]
    assert re.findall(r"(?m)^\| `(\w+)`", listed) == list(MOCK_OPTIONS)


def test_examples_pass_with_no_conftest(tmp_path):
    for number, block in enumerate(re.findall(r"(?s)```python\n(.*?)```", PAGE)):
        (tmp_path / f"test_{number}.py").write_text(block)
    summary = python(tmp_path, "-m", "pytest", "-q").splitlines()[-1]
    assert int(re.match(r"(\d+) passed", summary)[1]) > 30
    assert "skipped" not in summary


def test_plugin_imports_nothing_heavy(tmp_path):
    loaded = python(tmp_path, "-c", "import sys, envwire.pytest_plugin; print(*sys.modules)")
    assert not {"numpy", "zmq", "gymnasium", "msgpack", "llvmlite", "ale_py"} & set(loaded.split())
