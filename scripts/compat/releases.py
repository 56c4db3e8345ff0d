"""Runs the checks of files.py under a released version of envwire, or under today's code."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

RELEASES = ("626d559", "94c710b")  # The released commits, oldest first.
ROOT = Path(__file__).resolve().parents[2]
TIMEOUT_S = 600
_BUILD = ROOT / "build" / "compat"


@dataclass(frozen=True)
class Version:
    """One version of envwire.

    Attributes:
        name: The released commit, or "today".
        site: The folder that contains the version's package `envwire`.
        variables: Extra environment variables for the version's processes.
    """

    name: str
    site: Path
    variables: dict[str, str] = field(default_factory=dict)

    def run_file_checks(self, action, folder):
        """Run `compat.files ACTION FOLDER` in a new process, and return each case's outcome."""
        path = os.pathsep.join([str(self.site), str(ROOT / "scripts")])
        with tempfile.NamedTemporaryFile("r") as file:
            done = subprocess.run(
                [sys.executable, "-P", "-m", "compat.files", file.name, action, folder],
                env=os.environ | self.variables | {"PYTHONPATH": path},
                capture_output=True,
                text=True,
                timeout=TIMEOUT_S,
            )
            if done.returncode:
                sys.exit(f"A process of {self.name} failed:\n{done.stderr}")
            report = json.load(file)
        # With the wrong import, today's code would be compared with itself, and always pass.
        for origin in report["origins"]:
            if Path(origin).parents[1] != self.site:
                sys.exit(f"A process that should run {self.name} imported {origin}.")
        return report["outcomes"]


TODAY = Version("today", ROOT)


def extract(commit, folder, *paths):
    """Write the files of a commit to `folder`: those under `paths`, or all of them."""
    archive = subprocess.run(["git", "archive", commit, *paths], cwd=ROOT, stdout=subprocess.PIPE)
    if archive.returncode:
        sys.exit(f"Cannot read {commit}. In a shallow clone, run `git fetch --unshallow` first.")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)


def install(commit):
    """Install a release under build/compat, unless it is there already, and return its Version.

    Only envwire itself is installed. The release uses the dependencies of the current environment,
    so a difference in results cannot come from another version of numpy or Gymnasium.
    """
    site = _BUILD / commit
    if not site.exists():
        with tempfile.TemporaryDirectory() as source:
            extract(commit, source)
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
            subprocess.run([*pip, "--target", f"{source}/site", source], check=True)
            shutil.copytree(f"{source}/site", site)
    # A separate cache, so that no version runs machine code that another version compiled.
    return Version(commit, site, {"XDG_CACHE_HOME": str(site / "cache")})
