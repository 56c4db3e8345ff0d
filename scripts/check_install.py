"""Install envwire without extras into a fresh virtual environment, and use it from another folder.

- `wheel` and `sdist` are built from the working tree.
- `git` installs the last commit from a git URL.
- `zip` installs a zip archive of the last commit.
- `unzipped` extracts that archive and runs `make demo` there, which makes an editable install.

pip and Python's zipfile extract each symbolic link as a small text file, so the last two show that
nothing needs the links in envwire/.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
FOLDERS = PROJECT["tool"]["setuptools"]["package-dir"]
PIP = [sys.executable, "-m", "pip", "--quiet"]
# For each extra, a statement that must fail without it, with an error that names the extra.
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


def copy_working_tree(folder):
    """Return a copy of the files that a build needs. A build leaves files in its source tree."""
    source, ignore = folder / "source", shutil.ignore_patterns("__pycache__")
    for name in FOLDERS.values():
        shutil.copytree(ROOT / name, source / name, symlinks=True, ignore=ignore)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    return source


def build_wheel(folder):
    source = copy_working_tree(folder)
    subprocess.run([*PIP, "wheel", "--no-deps", "--wheel-dir", folder, source], check=True)
    return next(folder.glob("*.whl"))


def build_sdist(folder):
    build = [sys.executable, "-m", "uv", "--quiet", "build", "--sdist", "--out-dir", folder]
    subprocess.run([*build, copy_working_tree(folder)], check=True)
    return next(folder.glob("*.tar.gz"))


def git_url(folder):
    return f"git+{ROOT.as_uri()}"


def zip_last_commit(folder):
    """Return an archive with one top folder, like those that GitHub offers for download."""
    archive = folder / "repository.zip"
    command = ["git", "archive", "--prefix=repository/", "--output", archive, "HEAD"]
    subprocess.run(command, cwd=ROOT, check=True)
    return archive


def unzip_last_commit(folder):
    with zipfile.ZipFile(zip_last_commit(folder)) as archive:
        archive.extractall(folder)
    return folder / "repository"


# For each kind of install by pip: what makes the argument of `pip install` in a given folder.
REQUIREMENTS = {"wheel": build_wheel, "sdist": build_sdist, "git": git_url, "zip": zip_last_commit}
KINDS = [*REQUIREMENTS, "unzipped"]


def install(kind, folder):
    """Install envwire in one way under `folder`, and return the virtual environment."""
    environment = folder / "venv"
    if kind == "unzipped":
        make = ["make", "--silent", "demo", f"PYTHON={sys.executable}", f"VENV={environment}"]
        subprocess.run(make, cwd=unzip_last_commit(folder), check=True)
    else:
        venv.create(environment, symlinks=True)
        command = ["--python", environment, "install", "--no-compile", REQUIREMENTS[kind](folder)]
        subprocess.run([*PIP, *command], check=True)
        check_files(ROOT if kind in ("wheel", "sdist") else unzip_last_commit(folder), environment)
    return environment


def files_in(folder):
    paths = [path.relative_to(folder) for path in folder.rglob("*") if path.is_file()]
    return {path for path in paths if "__pycache__" not in path.parts}


def check_files(source, environment):
    """Exit unless exactly the package's files in `source` were installed, all inside envwire/."""
    (site,) = environment.glob("lib/python*/site-packages")
    packages = {Path(*package.split(".")): name for package, name in FOLDERS.items()}
    expected = {at / path for at, name in packages.items() for path in files_in(source / name)}
    expected -= packages.keys()  # The text files that were links.
    installed = {"envwire" / path for path in files_in(site / "envwire")}
    if installed != expected:
        sys.exit(f"Not installed: {expected - installed}. Not expected: {installed - expected}.")
    (top_level,) = site.glob("envwire-*.dist-info/top_level.txt")
    if (names := top_level.read_text().split()) != ["envwire"]:
        sys.exit(f"The install has the top-level packages {names}, and not only envwire.")


def check_use(folder, environment):
    """Run the demo and a few other commands, and check the errors about missing extras."""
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
        message = run("envwire", *words, status=1).stderr
        if f"the extra '{extra}' with: pip install '" not in message:
            sys.exit(f"envwire {words[0]} does not name the extra {extra}:\n{message}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="+", choices=KINDS)
    for kind in parser.parse_args().kinds:
        with tempfile.TemporaryDirectory() as name:
            check_use(Path(name), install(kind, Path(name)))
        print(f"The {kind} install works.", flush=True)


if __name__ == "__main__":
    main()
