"""`envwire thrust`: prints the settings that connect thrust-rl to `envwire.thrust`."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer


def thrust(
    script: Annotated[bool, typer.Option("--script", help="Print only the script's path.")] = False,
) -> None:
    """Print the shell commands that make thrust-rl use envwire as its Atari worker."""
    path = str(Path(__file__).parents[1] / "thrust" / "worker.py")
    if script:
        print(path)
    else:
        print(f"export ATARI_PYTHON={shlex.quote(sys.executable)}")
        print(f"export ATARI_WORKER_SCRIPT={shlex.quote(path)}")
