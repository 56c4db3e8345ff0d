"""The entry point of the `envwire` command."""

from __future__ import annotations

import importlib
import os
import sys

import typer

from envwire.protocol.errors import Error, UsageError
from envwire.system.machine import ONE_THREAD

# Maps each command to its module in `envwire.cli`. The function there has the command's name.
_COMMANDS = {
    "demo": "demo",
    "games": "games",
    "serve": "daemon",
    "worker": "daemon",
    "status": "status",
    "keygen": "keygen",
    "compile": "console",
    "verify": "console",
    "thrust": "thrust",
    "bench": "bench",
    "train": "train",
    "eval": "train",
    "replay": "replay",
}


def main() -> None:
    """Run the command in `sys.argv`. An envwire error prints one line, with no traceback.

    The exit status is then 2 for a usage error, and 1 for any other.
    """
    asked = sys.argv[1] if len(sys.argv) > 1 else ""
    if asked in ("serve", "worker"):
        os.environ.update(ONE_THREAD | dict(os.environ))  # Limit BLAS threads before numpy loads.
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
    app.callback(help="An environment server for reinforcement learning.")(lambda: None)
    for name in [asked] if asked in _COMMANDS else _COMMANDS:  # Import only what is needed.
        module = importlib.import_module(f"envwire.cli.{_COMMANDS[name]}")
        app.command(name)(getattr(module, name))
    try:
        app(prog_name="envwire")
    except Error as error:
        print(f"envwire: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
