"""The `envwire` command."""

from __future__ import annotations

import importlib
import os
import sys

import typer

from envwire.protocol.errors import Error, UsageError
from envwire.system.machine import ONE_THREAD

# Each command is the function of its name in this module of `envwire.cli`.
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
}


def main() -> None:
    asked = sys.argv[1] if len(sys.argv) > 1 else ""
    if asked in ("serve", "worker"):
        os.environ.update(ONE_THREAD | dict(os.environ))  # Before numpy is imported.
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
    app.callback(help="An environment server for reinforcement learning.")(lambda: None)
    for name in [asked] if asked in _COMMANDS else _COMMANDS:
        module = importlib.import_module(f"envwire.cli.{_COMMANDS[name]}")
        app.command(name)(getattr(module, name))
    try:
        app(prog_name="envwire")
    except Error as error:
        print(f"envwire: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
