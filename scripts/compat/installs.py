"""The two versions of envwire, and their processes."""

import contextlib
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import venv
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

RELEASE = "626d559"
ROOT = Path(__file__).resolve().parents[2]
_BUILD = ROOT / "build" / "compat"
_EXTRAS = "pettingzoo,sb3,train"
# Results depend on these too, so the release gets the versions that today's code runs with.
_SHARED = ("gymnasium", "numpy", "pettingzoo")
_TIMEOUT_S = 600
_ASK_ORIGIN = """
import json, sys, envwire
with envwire.make("Counter-v0", **json.loads(sys.argv[1])) as pool:
    print(pool.get_attr("origin")[0])
"""


@dataclass(frozen=True)
class Install:
    name: str
    python: Path
    variables: dict[str, str] = field(default_factory=dict)

    def report(self, module, *arguments):
        """Run a module of this package, and return its outcomes by name. See reports.py."""
        with tempfile.NamedTemporaryFile("r") as file:
            self._run("-m", f"compat.{module}", file.name, *arguments)
            report = json.load(file)
        self._check_origin(report["origin"])
        return report["outcomes"]

    @contextlib.contextmanager
    def daemon(self, *arguments):
        """Run `envwire serve` or `envwire worker`, and yield its address."""
        command, environment = self._command("-m", "envwire", *arguments), self._environment()
        with (
            tempfile.TemporaryFile("a+") as log,
            subprocess.Popen(
                command, env=environment, stdout=subprocess.PIPE, stderr=log
            ) as process,
        ):
            try:
                spoke = select.select([process.stdout], [], [], _TIMEOUT_S)[0]
                if not (spoke and (address := process.stdout.readline().decode().strip())):
                    log.seek(0)
                    sys.exit(
                        f"`envwire {arguments[0]}` of {self.name} did not start:\n{log.read()}"
                    )
                yield address
            finally:
                process.terminate()
                process.send_signal(signal.SIGINT)  # The second signal cuts a drain short.
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(10)
                process.kill()

    def check_daemon(self, place):
        """Stop unless the workers at `place`, which serve Counter-v0, run this version."""
        self._check_origin(self._run("-c", _ASK_ORIGIN, json.dumps(place)).strip())

    def _check_origin(self, path):
        """Stop unless `path`, a process's `envwire.__file__`, belongs to this version."""
        path = Path(path).resolve()
        if self.name == "release":
            is_ours = path.is_relative_to(_BUILD.resolve())
        else:
            is_ours = path.is_relative_to(ROOT) and "site-packages" not in path.parts
        if not is_ours:
            sys.exit(f"A process that should run {self.name} imported {path}.")

    def _run(self, *arguments):
        command, environment = self._command(*arguments), self._environment()
        done = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=_TIMEOUT_S
        )
        if done.returncode:
            sys.exit(f"A process of {self.name} failed:\n{done.stderr}")
        return done.stdout

    def _command(self, *arguments):
        return [self.python, "-P", *map(str, arguments)]

    def _environment(self):
        return os.environ | self.variables | {"PYTHONPATH": str(ROOT / "scripts")}


def today():
    return Install("today", Path(sys.executable))


def release():
    """Return the release, and build it unless the last run did so from the same inputs."""
    pins = [f"{name}=={metadata.version(name)}" for name in _SHARED]
    constraints = "\n".join([*(ROOT / "constraints.txt").read_text().splitlines(), *pins, ""])
    inputs, stamp = f"{RELEASE} {_EXTRAS} {sys.version}\n{constraints}", _BUILD / "built-from.txt"
    if not (stamp.exists() and stamp.read_text() == inputs):
        print(f"Building the release, {RELEASE}, in {_BUILD.relative_to(ROOT)}.", flush=True)
        _build(constraints)
        stamp.write_text(inputs)
    # With a cache of its own, neither version can run code that the other compiled.
    return Install("release", _BUILD / "venv/bin/python", {"XDG_CACHE_HOME": str(_BUILD / "cache")})


def _build(constraints):
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, stdout=subprocess.PIPE)
    if archive.returncode:
        sys.exit(f"Cannot read {RELEASE}. In a shallow clone, run `git fetch --unshallow` first.")
    shutil.rmtree(_BUILD, ignore_errors=True)
    venv.create(_BUILD / "venv", symlinks=True)
    (_BUILD / "constraints.txt").write_text(constraints)
    with tempfile.TemporaryDirectory() as source:
        subprocess.run(["tar", "-x", "-C", source], input=archive.stdout, check=True)
        pip = [sys.executable, "-m", "pip", "--python", _BUILD / "venv", "install", "--quiet"]
        flags = ["--no-compile", "--constraint", _BUILD / "constraints.txt"]
        subprocess.run([*pip, *flags, f"{source}[{_EXTRAS}]", "pytest"], check=True)
