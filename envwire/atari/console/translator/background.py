"""Has games translated by helper processes, while the interpreter plays them.

All processes that are forked after this module's import share one file in memory, with a slot for
each game. The one that locks a slot starts the helper, and all of them read its result there. So a
server's workers compile a game once, even without a cache on disk.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import logging
import os
import resource
import signal
import subprocess
import sys
import threading
import time

from envwire.atari.console.driver import board_of
from envwire.atari.console.translator import translation
from envwire.atari.games.game import Game, game_named, game_names
from envwire.native import disk_cache
from envwire.system import host

log = logging.getLogger("envwire.worker")

_START_DELAY_S = 0.5  # A run that is over by then has no use for a translation.
_POLL_S = 0.05
_SLOT_BYTES, _LENGTH_BYTES = 1 << 24, 8  # A slot holds the code's length, then the code.
_FAILED = b"\0"  # In place of the code.
_shared = host.memory_file("envwire-translations")


class Translator:
    """Sees to it that a game's board gets its translation."""

    _helper_running = False  # A process runs one helper at a time.

    def __init__(self, game: Game, image: bytes) -> None:
        self._game, self._image, self._board = game, image, board_of(game, image)
        self._slot = (1 + game_names().index(game.name)) * _SLOT_BYTES
        self._outcome: bytes | None = None  # Of our own helper: the code, or nothing.
        self._due: float | None = None
        self.waiting = True
        self.take_from_cache()

    def take_from_cache(self) -> None:
        if self.waiting and (code := disk_cache.stored(translation.cache_name(self._game))):
            translation.install(self._board, code)
            self.waiting = False

    def poll(self) -> None:
        """Call this between steps, while `waiting`."""
        now = time.monotonic()
        self._due = self._due or now + _START_DELAY_S
        if now < self._due:
            return
        self._due = now + _POLL_S
        length = int.from_bytes(os.pread(_shared, _LENGTH_BYTES, self._slot), "little")
        if code := self._outcome or os.pread(_shared, length, self._slot + _LENGTH_BYTES):
            self.waiting = False
            if code != _FAILED:
                translation.install(self._board, code)
        elif not Translator._helper_running and _lock(self._slot):
            self._start()

    def _start(self) -> None:
        """The first bytes of the file are seats: one helper runs on each core at most."""
        self.take_from_cache()
        core = next(filter(_lock, range(host.usable_cores())), None) if self.waiting else None
        if core is None:
            _unlock(self._slot)
        else:  # A thread sees the helper out, since this worker may get no further step.
            Translator._helper_running = True
            threading.Thread(target=self._supervise, args=[core], daemon=True).start()

    def _supervise(self, core: int) -> None:
        self._outcome = code = self._run_helper()
        with contextlib.suppress(OSError):  # As under `ulimit -f`. The others then try themselves.
            if os.pwrite(_shared, code, self._slot + _LENGTH_BYTES) == len(code):
                os.pwrite(_shared, len(code).to_bytes(_LENGTH_BYTES, "little"), self._slot)
        _unlock(core)
        _unlock(self._slot)
        Translator._helper_running = False

    def _run_helper(self) -> bytes:
        name, version = self._game.name, translation.cache_name(self._game)
        try:
            with open(out := host.memory_file("envwire-translation"), "rb") as result:
                subprocess.run(
                    [
                        sys.executable,
                        "-P",
                        "-m",
                        __name__,
                        name,
                        version,
                        f"{os.getpid()}",
                        f"{out}",
                    ],
                    input=self._image,
                    stdout=subprocess.DEVNULL,
                    pass_fds=[out],
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.fspath, sys.path))},
                    check=True,
                )
                return result.read()
        except (OSError, subprocess.CalledProcessError) as error:
            log.warning("%s stays on the slower interpreter. %s", self._game.name, error)
            return _FAILED


translator_of = functools.cache(Translator)


def _lock(offset: int) -> bool:
    """The lock is this process's, and ends with it."""
    try:
        fcntl.lockf(_shared, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, offset)
    except OSError:
        return False
    return True


def _unlock(offset: int) -> None:
    fcntl.lockf(_shared, fcntl.LOCK_UN, 1, offset)


def _helper_main(name: str, cache_name: str, parent: str, out: str) -> None:
    host.signal_at_parents_death(signal.SIGKILL)
    if cache_name != translation.cache_name(game := game_named(name)):
        sys.exit("envwire was changed since this server started. Restart it for full speed.")
    if os.getppid() == int(parent):
        _, most = resource.getrlimit(resource.RLIMIT_DATA)
        resource.setrlimit(resource.RLIMIT_DATA, (most, most))  # The worker's limit is for envs.
        with open(int(out), "wb") as result:
            result.write(translation.compiled(game, sys.stdin.buffer.read()))
            result.seek(0)


if __name__ == "__main__":
    _helper_main(*sys.argv[1:])
