"""`envwire serve` and `envwire worker`."""

import contextlib
import logging
import re
import signal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from envwire.protocol.addresses import Address, parse_address
from envwire.protocol.errors import UsageError
from envwire.system import host

if TYPE_CHECKING:
    from envwire.protocol.keys import Keys
    from envwire.workers.backends.catalog import Catalog

_LOG_FORMAT = "%(asctime)s %(levelname)s %(message)s"

Option = typer.Option
Names = list[str] | None  # A flag that may be repeated.
Imports = Annotated[
    Names, Option("--import", help="Import this module first, to register its envs.")
]
Options = Annotated[
    Names, Option(help="A keyword of Gymnasium envs, or reset option, that clients may set.")
]
Attributes = Annotated[
    Names, Option(help="An attribute or method of Gymnasium envs that clients may use.")
]
State = Annotated[
    bool,
    Option("--allow-state", help="Let snapshots show and set all plain data of Gymnasium envs."),
]
Key = Annotated[Path | None, Option(help="This daemon's NAME.key_secret, from `envwire keygen`.")]
Clients = Annotated[list[Path] | None, Option(help="A client's NAME.key, or a folder of them.")]
Insecure = Annotated[bool, Option("--insecure", help="Serve other hosts without keys.")]
MaxEnvs = Annotated[int, Option(help="The most envs to host at once.")]
MaxMemory = Annotated[int, Option(help="MiB that one worker may allocate; 0 for no limit.")]


def serve(
    bind: Annotated[
        str | None, Option(help="tcp://HOST:PORT or ipc://PATH. Default: a socket private to you.")
    ] = None,
    allow: Annotated[
        Names,
        Option(help="What to serve: a game, ROM path or Gymnasium id. Default: atari and mock."),
    ] = None,
    imports: Imports = None,
    allow_option: Options = None,
    allow_attribute: Attributes = None,
    allow_state: State = False,
    key: Key = None,
    allow_client: Clients = None,
    insecure: Insecure = False,
    worker_ports: Annotated[str | None, Option(help="TCP ports for workers: FIRST-LAST.")] = None,
    max_envs: MaxEnvs = 1024,
    max_sessions: Annotated[int, Option(help="The most pools to serve at once.")] = 64,
    max_worker_memory: MaxMemory = 2048,
    metrics: Annotated[
        str | None, Option(help="Serve Prometheus metrics at PORT on loopback, or at HOST:PORT.")
    ] = None,
    drain_timeout: Annotated[float, Option(help="Seconds that SIGTERM waits for pools.")] = 30.0,
) -> None:
    """Run a daemon that gives each connecting pool its own workers."""
    from envwire.server import daemon
    from envwire.server.settings import ServerSettings
    from envwire.system import folders

    logging.basicConfig(level=logging.INFO, format=_LOG_FORMAT)
    settings = ServerSettings(
        address=parse_address(bind) if bind is not None else folders.default_address(),
        insecure=insecure,
        worker_ports=None if worker_ports is None else _port_range(worker_ports),
        max_envs=max_envs,
        max_sessions=max_sessions,
        max_worker_memory_mib=max_worker_memory,
        metrics=None if metrics is None else _metrics_address(metrics),
        drain_timeout_s=drain_timeout,
        keys=_keys(key, allow_client),
        catalog=_catalog(allow, imports, allow_option, allow_attribute, allow_state),
    )
    daemon.serve(settings, _announce)


def worker(
    game: Annotated[str, typer.Argument(help="A game, ROM path, Gymnasium id or 'mock'.")],
    bind: Annotated[str, Option(help="tcp://HOST:PORT or ipc://PATH.")],
    imports: Imports = None,
    allow_option: Options = None,
    allow_attribute: Attributes = None,
    allow_state: State = False,
    key: Key = None,
    allow_client: Clients = None,
    insecure: Insecure = False,
    max_envs: MaxEnvs = 64,
    max_worker_memory: MaxMemory = 2048,
) -> None:
    """Run one worker as a daemon, for one pool at a time."""
    from envwire.server.settings import ServerSettings
    from envwire.server.standalone import standalone_worker

    logging.basicConfig(level=logging.INFO, format=_LOG_FORMAT)
    settings = ServerSettings(
        address=parse_address(bind),
        insecure=insecure,
        max_envs=max_envs,
        max_worker_memory_mib=max_worker_memory,
        keys=_keys(key, allow_client),
        catalog=_catalog([game], imports, allow_option, allow_attribute, allow_state),
    )
    with standalone_worker(game, settings) as (running, address):
        if settings.worker_memory_bytes is not None:
            host.limit_memory(settings.worker_memory_bytes)
        for stop in (signal.SIGTERM, signal.SIGINT):
            signal.signal(stop, lambda *_: running.stop.set())
        _announce(address)
        running.run()


def _keys(key: Path | None, clients: list[Path] | None) -> "Keys | None":
    from envwire.protocol.keys import load_keys

    if (key is None) != (not clients):
        raise UsageError("--key and --allow-client go together. `envwire keygen` makes both kinds.")
    return None if key is None else load_keys(key, list(clients or ()))


def _catalog(
    allow: Names, imports: Names, options: Names, attributes: Names, state: bool
) -> "Catalog":
    from envwire.workers.backends.catalog import Catalog

    catalog = Catalog(
        envs=tuple(allow or Catalog().envs),
        options=tuple(options or ()),
        attributes=tuple(attributes or ()),
        state=state,
        modules=tuple(imports or ()),
    )
    catalog.import_modules()
    catalog.check()
    return catalog


def _port_range(text: str) -> range:
    found = re.fullmatch(r"\s*(\d{1,5})\s*[-:\u2013]\s*(\d{1,5})\s*", text)
    if not found or not 0 < int(found[1]) <= int(found[2]) <= 65535:
        raise UsageError(f"--worker-ports takes FIRST-LAST, such as 6000-6099, not {text!r}.")
    return range(int(found[1]), int(found[2]) + 1)


def _metrics_address(text: str) -> Address:
    place = text.strip().removeprefix("http://").removesuffix("/metrics").removeprefix(":")
    with contextlib.suppress(UsageError):
        address = parse_address(f"127.0.0.1:{place}" if place.isdigit() else place)
        if address.host:
            return address
    raise UsageError(f"--metrics takes PORT or HOST:PORT, not {text!r}.")


def _announce(address: Address) -> None:
    # This is the only output on stdout, so that scripts can read the address. If port 0 was asked
    # for, the address has the port that the system chose.
    print(address, flush=True)
