"""Has games translated by helper processes, while the interpreter plays them.

All processes that are forked after this module's import share one file in memory, with a slot for
each game. The one that locks a slot starts the helper, and all of them read its result there. So a
server's workers compile a game once, even without a cache on disk.
"""

from __future__ import annotations

import fcntl
import functools
import logging
import os
import resource
import signal
import subprocess
import sys
import time

from envwire.atari.console.driver import board_of
from envwire.atari.console.translator import translation
from envwire.atari.games.game import Game, game_named, game_names
from envwire.native import disk_cache
from envwire.system import machine, memfd

log = logging.getLogger("envwire.worker")

_PATIENCE_S = 0.5  # A run that is over by then has no use for a translation.
_POLL_S = 0.05
_SLOT_BYTES, _LENGTH_BYTES = 1 << 24, 8  # A slot holds the code's length, then the code.
_FAILED = 1  # In place of a length.
_shared = memfd.create("envwire-translations")


class Translator:
    """Sees to it that a game's board gets its translation."""

    _helping: Translator | None = None  # A process runs one helper at a time.

    def __init__(self, game: Game, image: bytes) -> None:
        self._game, self._image, self._board = game, image, board_of(game, image)
        self._slot = (1 + game_names().index(game.name)) * _SLOT_BYTES
        self._helper: subprocess.Popen[bytes] | None = None
        self._seat = 0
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
        self._due = self._due or now + _PATIENCE_S
        if now < self._due:
            return
        self._due = now + _POLL_S
        if Translator._helping is not None:
            Translator._helping._reap()
        length = int.from_bytes(os.pread(_shared, _LENGTH_BYTES, self._slot), "little")
        if length and self._helper is None:
            self.waiting = False
            if length != _FAILED:
                translation.install(
                    self._board, os.pread(_shared, length, self._slot + _LENGTH_BYTES)
                )
        elif not length and Translator._helping is None and _lock(self._slot):
            self._start()

    def _start(self) -> None:
        """The first bytes of the file are seats: one helper runs on each core at most."""
        self.take_from_cache()
        seat = next(filter(_lock, range(machine.usable_cores())), None) if self.waiting else None
        if seat is None:
            return _unlock(self._slot)
        arguments = [self._game.name, self._image.hex(), _shared, self._slot, os.getpid()]
        self._seat, Translator._helping = seat, self
        try:
            self._helper = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[_shared],
            )
        except OSError as error:
            self._finish(error)
        return None

    def _reap(self) -> None:
        if self._helper is not None and (code := self._helper.poll()) is not None:
            self._finish(code and machine.describe_exit(code))

    def _finish(self, failure: object) -> None:
        if failure:
            log.warning(
                "%s stays on the slower interpreter. Its translator: %s", self._game.name, failure
            )
            os.pwrite(_shared, _FAILED.to_bytes(_LENGTH_BYTES, "little"), self._slot)
        _unlock(self._seat)
        _unlock(self._slot)
        self._helper = Translator._helping = None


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


def _help(name: str, image: bytes, shared: int, slot: int, parent: int) -> None:
    machine.signal_at_parents_death(signal.SIGKILL)
    if os.getppid() == parent:
        _, most = resource.getrlimit(resource.RLIMIT_DATA)
        resource.setrlimit(resource.RLIMIT_DATA, (most, most))  # The worker's limit is for envs.
        code = translation.compiled(game_named(name), image)
        os.pwrite(shared, code, slot + _LENGTH_BYTES)
        os.pwrite(shared, len(code).to_bytes(_LENGTH_BYTES, "little"), slot)


if __name__ == "__main__":
    _help(sys.argv[1], bytes.fromhex(sys.argv[2]), *map(int, sys.argv[3:]))
