"""`envwire status`: asks a daemon for its status, and prints it as a table or as JSON."""

import contextlib
import datetime
import json
import time
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from envwire.protocol.addresses import parse_address
from envwire.protocol.errors import ProtocolError, UsageError, printable

Option = typer.Option
_TIMEOUT_S = 30.0  # A daemon does not reply while it starts a large pool.
_WATCH_INTERVAL_S = 1.0


def status(
    address: Annotated[
        str | None, typer.Argument(help="The daemon. Default: that of a plain `envwire serve`.")
    ] = None,
    watch: Annotated[bool, Option("--watch", help="Refresh every second until Ctrl-C.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print each report as a line of JSON.")] = False,
    key: Annotated[Path | None, Option(help="An allowed client's NAME.key_secret.")] = None,
    server_key: Annotated[Path | None, Option(help="The daemon's NAME.key.")] = None,
) -> None:
    """Show a daemon's sessions, workers, speed, memory and faults."""
    from envwire.client.transport.connection import Connection
    from envwire.protocol.keys import load_keys
    from envwire.protocol.messages import Status
    from envwire.system.folders import default_address

    if (key is None) != (server_key is None):
        raise UsageError("--key and --server-key go together. Pass both, or neither.")
    keys = load_keys(key, [server_key]) if key and server_key else None
    place = default_address() if address is None else parse_address(address)
    console = Console()
    with contextlib.ExitStack() as cleanup, contextlib.suppress(KeyboardInterrupt):
        connection = cleanup.enter_context(Connection(place, keys))
        if connection.hello(_TIMEOUT_S).role != "server":
            raise UsageError(f"{place} is a single worker. Only `envwire serve` has a status.")
        redraws = watch and console.is_terminal and not as_json
        live = cleanup.enter_context(Live(console=console, auto_refresh=False)) if redraws else None
        while True:
            report = connection.ask(Status(), _TIMEOUT_S).status
            try:
                shown = json.dumps(report, allow_nan=False) if as_json else _view(report)
            except (LookupError, TypeError, ValueError, OverflowError):
                raise ProtocolError(f"{place} sent a status that cannot be read.") from None
            if as_json:
                print(shown, flush=True)
            elif live is not None:
                live.update(shown, refresh=True)
            else:
                console.print(shown)
            if not watch:
                return
            time.sleep(_WATCH_INTERVAL_S)


def _view(report: dict[str, Any]) -> Group:
    sessions = report["sessions"]
    summary = (
        f"envwire {report['version']}, pid {report['pid']}, up {_duration(report['uptime_s'])}"
        + ", draining" * bool(report["draining"]),
        f"sessions {len(sessions)}, workers {report['workers']}, envs {report['envs']}, "
        f"steps/s {report['steps_per_s']:,.0f}, memory {_mebibytes(report['memory_bytes'])}, "
        f"faults {report['faults']}",
    )
    table = Table(box=None, pad_edge=False)
    for name in ("session", "client", "age", "workers", "envs", "steps/s", "memory", "faults"):
        table.add_column(name, justify="left" if name == "client" else "right", overflow="fold")
    for session in sessions:
        dead = sum(not worker["alive"] for worker in session["workers"])
        cells = (
            session["session"],
            session["client"],
            _duration(session["age_s"]),
            f"{session['worker_count']}" + f" ({dead} dead)" * bool(dead),
            session["envs"],
            f"{session['steps_per_s']:,.0f}",
            _mebibytes(session["memory_bytes"]),
            session["faults"],
        )
        table.add_row(*map(_plain, cells))
    return Group(*map(_plain, summary), *[table] * bool(sessions))


def _plain(value: Any) -> Text:
    """Escape text from the daemon, so that it cannot act as markup or as terminal codes."""
    return Text(printable(str(value)[:200]))


def _duration(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))


def _mebibytes(count: int) -> str:
    return f"{count / 2**20:,.0f} MiB"
