"""The Atari env behind the thrust-rl worker, played one frame at a time.

The emulator runs in this process or on a daemon. A state saved by either can be restored by the
other.
"""

from __future__ import annotations

import contextlib
import hashlib
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from envwire.atari.games import roms
from envwire.client.engine.engine import Engine
from envwire.client.state.settings import PoolSettings
from envwire.client.transport import faults
from envwire.client.transport.servers import ServerConnection
from envwire.client.transport.worker_handle import WorkerHandle
from envwire.env_specs import read_envs
from envwire.protocol import checks
from envwire.protocol import messages as m
from envwire.protocol.addresses import parse_address
from envwire.protocol.errors import DeniedError, Error, UsageError, error_for, suggest
from envwire.protocol.keys import load_keys
from envwire.protocol.rows import Rows, atari_row
from envwire.workers.backends.catalog import Catalog
from envwire.workers.env_group import EnvGroup

SCREEN_SHAPE = (210, 160)
_MAX_ROM_BYTES = 1 << 20


class MissingRomError(UsageError):
    """The ROM is unavailable. thrust-rl recognizes this by the word "rom" in the message."""

    def __init__(self, game: str, cause: object) -> None:
        super().__init__(f"Cannot load the rom of {game!r:.80}. {cause}")


class Frame(NamedTuple):
    """The result of a reset, a step or a restore."""

    screen: np.ndarray  # uint8 RGB. The env's next call overwrites it.
    reward: float
    terminated: bool
    lives: int


class _InProcessEnv:
    """Runs one env in this process, by calling a worker's `EnvGroup` directly."""

    def __init__(self, request: m.Open) -> None:
        self._group = EnvGroup(request, Catalog(trusting=True), 0)
        (self.description,) = self._group.opened.envs
        assert self.description.console is not None
        self.rows = Rows(atari_row(request, [self.description.console.screen_size]), 1)

    def ask(self, request: m.EnvRequest) -> Any:
        """Apply `request`. `CloneState` returns the state; the others update `rows`."""
        reply = self._group.handle(request)
        for failure in reply.failures or ():
            raise error_for(failure.code, failure.message, failure.traceback)
        if isinstance(reply, m.Result) and reply.rows is not None:
            self.rows.raw[:] = reply.rows
        return reply.states[0] if isinstance(reply, m.States) else None


class _DaemonEnv:
    """Runs one env on the daemon at ENVWIRE_ADDRESS, with the interface of `_InProcessEnv`.

    Requests go through a pool's engine, which recovers the env if its worker dies.
    """

    def __init__(
        self, request: m.Open, environ: Mapping[str, str], cleanup: contextlib.ExitStack
    ) -> None:
        key, server_key = environ.get("ENVWIRE_KEY"), environ.get("ENVWIRE_SERVER_KEY")
        if bool(key) != bool(server_key):
            raise UsageError("ENVWIRE_KEY and ENVWIRE_SERVER_KEY go together. Set both or neither.")
        keys = load_keys(key, [server_key]) if key and server_key else None
        settings = PoolSettings(num_envs=1)
        address = parse_address(environ["ENVWIRE_ADDRESS"])
        server = ServerConnection(address, keys, settings.connect_timeout_s)
        cleanup.callback(server.close)
        worker = WorkerHandle(server, request, settings.step_timeout_s)
        self._engine = Engine([worker], settings)
        cleanup.callback(self._engine.close)
        self._engine.open()
        self._engine.start()
        (self.description,), self.rows = self._engine.envs, self._engine.latest_rows

    def ask(self, request: m.EnvRequest) -> Any:
        engine = self._engine
        answers, failed = engine.ask([0], lambda *_: request)
        for notice in engine.recovery.take_notices():
            print(f"envwire: {notice}", file=sys.stderr)
        if failed:
            raise faults.as_error(failed, engine.names)
        return answers.get(0)


class ThrustEnv:
    """The four operations of thrust-rl's protocol: reset, step, clone and restore.

    The constructor resets the game, so that the client may begin with any of them.
    """

    def __init__(self, env: _InProcessEnv | _DaemonEnv) -> None:
        console = env.description.console
        assert console is not None
        if tuple(console.screen_size) != SCREEN_SHAPE:
            raise UsageError(
                f"{env.description.name} has {console.screen_size[0]} rows of pixels, and "
                f"thrust-rl's format holds {SCREEN_SHAPE[0]}. Choose another game."
            )
        self._env, self._row = env, env.rows.of(0)
        self._steps = [
            m.Step(envs=[0], actions=[np.array([[code]], np.uint8)]) for code in console.actions
        ]
        self.reset(0)

    def reset(self, seed: int) -> Frame:
        return self._frame_after(m.Reset(envs=[0], seeds=[seed]))

    def step(self, action: int) -> Frame:
        """Play one frame with this index into the game's minimal action set.

        thrust-rl draws from six actions in every game. As in thrust-rl's own worker, an index
        outside the set plays action 0.
        """
        request = self._steps[action if 0 <= action < len(self._steps) else 0]
        # As in ALE, stepping a finished game changes nothing.
        return self._frame_after(None if self._row["terminated"][0] else request)

    def clone(self) -> bytes:
        return bytes(self._env.ask(m.CloneState(envs=[0])))

    def restore(self, state: bytes) -> Frame:
        return self._frame_after(m.RestoreState(envs=[0], states=[np.frombuffer(state, np.uint8)]))

    def _frame_after(self, request: m.EnvRequest | None) -> Frame:
        """Apply `request`, if there is one, and return the resulting frame."""
        row, reward = self._row, 0.0
        if request is not None:
            self._env.ask(request)
            reward = float(row["reward"][0])
        return Frame(row["screen"], reward, bool(row["terminated"][0]), int(row["lives"]))


def open_env(name: str, environ: Mapping[str, str], cleanup: contextlib.ExitStack) -> ThrustEnv:
    """Open the game `name`, on the daemon at ENVWIRE_ADDRESS if `environ` has that variable."""
    try:
        rom = _find_rom(name, environ.get("ALE_ROM_PATH", "").strip())
        with rom.open("rb") as file:
            image = file.read(_MAX_ROM_BYTES)
    except (OSError, Error) as error:
        raise MissingRomError(name, error) from None
    # A daemon never opens a path that a client sends, but it knows ale-py's games by name. So use
    # the name if the ROM is identical to one of those.
    identical = (
        game
        for game, path in roms.bundled_roms().items()
        if path.stat().st_size == len(image) and path.read_bytes() == image
    )
    spec = m.EnvSpec(kind="atari", name=next(identical, str(rom)))
    request = m.Open(envs=[spec], observe="ram", extras=["screen"])
    env: _InProcessEnv | _DaemonEnv
    if not environ.get("ENVWIRE_ADDRESS", "").strip():
        try:
            env = _InProcessEnv(request)
        except UsageError as error:
            raise MissingRomError(name, error) from None
        return ThrustEnv(env)
    try:
        env = _DaemonEnv(request, environ, cleanup)
    except DeniedError as error:
        raise MissingRomError(name, error) if "not served" in str(error) else error from None
    digest = hashlib.md5(image, usedforsecurity=False).hexdigest()
    if env.description.identity != f"rom:{digest}":
        raise MissingRomError(name, f"The daemon's {rom.name} differs. Copy this one there.")
    return ThrustEnv(env)


def _find_rom(name: str, place: str) -> Path:
    """Return the ROM's path.

    `place` is the value of ALE_ROM_PATH. If it is empty, the game is one of ale-py's. If it is a
    folder, the game is looked up there. If it is a file, that file is used whatever `name` says.
    """
    path = checks.path("ALE_ROM_PATH", place).absolute()
    if place and not path.is_dir():
        if not path.is_file():
            raise UsageError(f"ALE_ROM_PATH is {place!r}, which is neither a file nor a folder.")
        return path
    if place and (path / f"{name}.bin").is_file():
        return path / f"{name}.bin"
    ((spec,), _) = read_envs(name, path if place else None, private=False)
    if spec.kind != "atari":
        raise UsageError(
            f"There is no such game.{suggest(name, roms.bundled_roms())} `envwire games` lists "
            "them, and ALE_ROM_PATH can name another file or folder."
        )
    return roms.bundled_roms().get(spec.name, Path(spec.name))
