"""Run the core tests on the lowest declared versions, and on the newest supported Python.

uv finds that Python on the PATH, or fetches it.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from check_install import PROJECT, ROOT, build_wheel

FOR_TESTS = ["hypothesis", "pytest", "pytest-timeout", "pytest-xdist", "opencv-python-headless"]


def environments():
    """Return each case's Python, and the versions that it pins."""
    project = PROJECT["project"]
    oldest, beyond = re.fullmatch(r">=(.+),<3\.(\d+)", project["requires-python"]).groups()
    lowest = [re.sub(r">=([\d.]+).*", r"==\1", each) for each in project["dependencies"]]
    return {"lowest": (oldest, lowest), "newest": (f"3.{int(beyond) - 1}", [])}


def check(python, pins, tests):
    with tempfile.TemporaryDirectory() as name:
        uv, venv = [sys.executable, "-m", "uv", "--quiet"], Path(name, "venv")
        subprocess.run([*uv, "venv", "--python", python, venv], check=True)
        packages = [build_wheel(Path(name)), *pins, *FOR_TESTS]
        subprocess.run([*uv, "pip", "install", "--python", venv, *packages], check=True)
        subprocess.run([venv / "bin/envwire", "compile", "pong", "breakout"], check=True)
        pytest = [venv / "bin/pytest", "-q", "-n2", "--dist=loadfile", *tests]
        return subprocess.run(pytest, cwd=ROOT).returncode


def main():
    cases = environments()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=cases)
    parser.add_argument("tests", nargs="+")
    flags = parser.parse_args()
    failed = [
        name for name in cases if flags.only in (None, name) and check(*cases[name], flags.tests)
    ]
    sys.exit(f"The tests fail on: {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
