"""Install envwire without extras into a fresh virtual environment, and use it from elsewhere.

`wheel` builds the working tree's wheel. `git` has pip install the last commit from a git URL.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
FOLDERS = PROJECT["tool"]["setuptools"]["package-dir"]
PIP = [sys.executable, "-m", "pip", "--quiet"]
NEEDS_EXTRA = {
    "dm": "envpool.make_dm('Pong-v5')",
    "jax": "envwire.make('mock').xla()",
    "pettingzoo": "envwire.parallel_env('tictactoe_v3')",
    "ray": "envwire.ray.make('pong')",
    "sb3": "import envwire.compat.sb3",
    "torchrl": "import envwire.compat.torchrl",
}
# Runs in the fresh environment.
PROBE = f"""
import importlib.util, envwire
from envwire.compat import ale, envpool
assert importlib.util.find_spec("torch") is None, "The core install pulled torch."
for extra, statement in {NEEDS_EXTRA!r}.items():
    try:
        exec(statement)
    except envwire.Error as error:
        assert f"the extra '{{extra}}' with: pip install " in str(error), error
    else:
        raise AssertionError(f"{{statement}} ran without the extra {{extra}}.")
"""


def build_wheel(folder):
    source = folder / "source"  # A copy, because a build leaves files in its tree.
    for name in FOLDERS.values():
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    subprocess.run([*PIP, "wheel", "--no-deps", "--wheel-dir", folder, source], check=True)
    shutil.rmtree(source)
    return next(folder.glob("*.whl"))


def install_wheel(folder, environment):
    venv.create(environment, symlinks=True)
    install = ["--python", environment, "install", "--no-compile", build_wheel(folder)]
    subprocess.run([*PIP, *install], check=True)


def install_git(folder, environment):
    venv.create(environment, symlinks=True, with_pip=True)
    pip = [environment / "bin/pip", "install", "--quiet", f"git+{ROOT.as_uri()}"]
    subprocess.run(pip, cwd=folder, check=True)


def check_files(environment):
    (packages,) = environment.glob("lib/python*/site-packages")
    for package, folder in FOLDERS.items():
        for path in (ROOT / folder).rglob("*"):
            installed = packages.joinpath(*package.split("."), path.relative_to(ROOT / folder))
            if path.is_file() and "__pycache__" not in path.parts and not installed.exists():
                sys.exit(f"{path.relative_to(ROOT)} was not installed.")
        if (packages / folder).exists():
            sys.exit(f"{folder}/ was installed outside the package envwire.")


def check_use(folder, environment):
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(program, *arguments, status=0):
        done = subprocess.run(
            [environment / "bin" / program, *arguments],
            cwd=folder,
            env=variables,
            input="",
            capture_output=True,
            text=True,
            timeout=300,
        )
        if done.returncode != status:
            sys.exit(f"{program} {arguments} gave {done.returncode}:\n{done.stdout}{done.stderr}")
        return done

    print(run("envwire", "demo", "--seconds", "0.2").stdout, end="")
    run("python", "-c", PROBE)
    run("python", run("envwire", "thrust", "--script").stdout.strip(), "pong")
    for extra, words in {"train": ["train", "pong"], "video": ["demo", "--video", "a.mp4"]}.items():
        told = run("envwire", *words, status=1).stderr
        if f"the extra '{extra}' with: pip install '" not in told:
            sys.exit(f"envwire {words[0]} does not name the extra {extra}:\n{told}")


def main():
    installers = {"wheel": install_wheel, "git": install_git}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=installers)
    kind = parser.parse_args().kind
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        installers[kind](folder, folder / "venv")
        if kind == "wheel":  # The last commit need not have the files of the working tree.
            check_files(folder / "venv")
        check_use(folder, folder / "venv")
    print(f"The {kind} install works.")


if __name__ == "__main__":
    main()
