"""Translates games in helper processes, while the workers play them with the interpreter.

All processes that are forked after this module's import share one in-memory file, which has a slot
for each game, chosen by a hash. The worker that locks a game's slot starts the helper, and stores
the compiled code in the slot, where the other workers find it. So a server's workers compile each
game only once, even without a cache on disk.

Run as a script, this module is the helper.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import hashlib
import logging
import os
import pickle
import resource
import signal
import struct
import subprocess
import sys
import threading
import time
import zlib

from envwire.atari.console.driver import board_of
from envwire.atari.console.translator import translation
from envwire.atari.games.game import Game
from envwire.native import disk_cache
from envwire.system import host

log = logging.getLogger("envwire.worker")

_START_DELAY_S = 0.5  # A pool that closes within this time has no use for a translation.
_POLL_S = 0.05
_SLOTS, _SLOT_BYTES = 1 << 12, 1 << 24
# A slot begins with the code's length and a hash of the game and the code. The code follows.
_HEADER = struct.Struct("<Q32s")
_FAILED = b"\0"  # Stored in place of the code if the helper failed.
_shared = host.memory_file("envwire-translations")


class Translator:
    """Gets a game's translation from the cache or a helper, and installs it on the game's board.

    `waiting` is true until the translation is installed, or the helper has failed.
    """

    _helper_running = False  # A process runs one helper at a time.

    def __init__(self, game: Game, image: bytes) -> None:
        self._game, self._image, self._board = game, image, board_of(game, image)
        self._name = translation.cache_name(game)
        self._slot = (1 + zlib.crc32(self._name.encode()) % _SLOTS) * _SLOT_BYTES
        self._outcome: bytes | None = None  # The result of this process's own helper, once it ends.
        self._due: float | None = None  # When `poll` should next look for a result.
        self.waiting = True
        self.take_from_cache()

    def take_from_cache(self) -> None:
        """Install the translation if the cache on disk has it."""
        if self.waiting and (code := disk_cache.stored(self._name)):
            translation.install(self._board, code)
            self.waiting = False

    def poll(self) -> None:
        """Install a finished translation, or start a helper. Call between steps while `waiting`."""
        now = time.monotonic()
        self._due = self._due or now + _START_DELAY_S
        if now < self._due:
            return
        self._due = now + _POLL_S
        if code := self._outcome or self._shared_code():
            self.waiting = False
            if code != _FAILED:
                translation.install(self._board, code)
        elif not Translator._helper_running and _lock(self._slot):
            self._start()

    def _shared_code(self) -> bytes:
        """Return the code in the game's slot, or nothing if the slot is empty or another game's."""
        header = os.pread(_shared, _HEADER.size, self._slot).ljust(_HEADER.size, b"\0")
        code = os.pread(_shared, _HEADER.unpack(header)[0], self._slot + _HEADER.size)
        return code if header == self._header_for(code) else b""

    def _header_for(self, code: bytes) -> bytes:
        return _HEADER.pack(len(code), hashlib.sha256(self._name.encode() + code).digest())

    def _start(self) -> None:
        """Start a helper, unless every core already has one. The caller has locked the game's slot.

        Byte `i` of the shared file serves as the lock for core `i`, so helpers never outnumber
        cores.
        """
        self.take_from_cache()
        core = next(filter(_lock, range(host.usable_cores())), None) if self.waiting else None
        if core is None:
            _unlock(self._slot)
        else:  # A thread collects the helper's result, because `poll` may never be called again.
            Translator._helper_running = True
            threading.Thread(target=self._supervise, args=[core], daemon=True).start()

    def _supervise(self, core: int) -> None:
        """Run the helper, share its result, and release the locks."""
        self._outcome = code = self._run_helper()
        # The write can fail, as under `ulimit -f`. The other workers then start their own helpers.
        with contextlib.suppress(OSError):
            os.pwrite(_shared, self._header_for(code) + code, self._slot)
        _unlock(core)
        _unlock(self._slot)
        Translator._helper_running = False

    def _run_helper(self) -> bytes:
        """Run a helper process to its end, and return the compiled code or `_FAILED`."""
        command = [sys.executable, "-P", "-m", __name__, self._name, str(os.getpid())]
        try:
            with open(out := host.memory_file("envwire-translation"), "rb") as result:
                subprocess.run(
                    [*command, str(out)],
                    input=pickle.dumps((self._game, self._image)),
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
# A fork has none of its parent's threads, and so supervises no helper.
os.register_at_fork(after_in_child=lambda: setattr(Translator, "_helper_running", False))


def _lock(offset: int) -> bool:
    """Try to lock one byte of the shared file. The lock is released if this process dies."""
    try:
        fcntl.lockf(_shared, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, offset)
    except OSError:
        return False
    return True


def _unlock(offset: int) -> None:
    fcntl.lockf(_shared, fcntl.LOCK_UN, 1, offset)


def _helper_main(cache_name: str, parent: str, out: str) -> None:
    """Translate the game that the parent sends to standard input, and write the code to `out`."""
    host.signal_at_parents_death(signal.SIGKILL)
    game, image = pickle.load(sys.stdin.buffer)
    if cache_name != translation.cache_name(game):
        sys.exit("envwire was changed since this server started. Restart it for full speed.")
    if os.getppid() == int(parent):
        _, most = resource.getrlimit(resource.RLIMIT_DATA)
        # The worker's memory limit is meant for its envs, not for the compiler.
        resource.setrlimit(resource.RLIMIT_DATA, (most, most))
        with open(int(out), "wb") as result:
            result.write(translation.compiled(game, image))
            result.seek(0)


if __name__ == "__main__":
    _helper_main(*sys.argv[1:])
