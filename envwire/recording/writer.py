"""Packs what a `Recorder` has noted into blocks, and appends them to the file, on a thread."""

from __future__ import annotations

import collections
import itertools
import os
import threading
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from envwire.client.state.env_state import DONE
from envwire.protocol import checks
from envwire.protocol.errors import Error, FaultWarning, UsageError
from envwire.recording import blocks
from envwire.system.files import check_writable

_WRITE_EVERY_S = 1.0
_CHECK_EVERY = 64  # One call in so many keeps its checksums.
_CALLS_PER_BLOCK = 2048


def new_path(path: str | os.PathLike[str]) -> Path:
    """Return the path of a new recording, or raise UsageError if it cannot be one."""
    if os.path.lexists(target := checks.path("record", path)) and not target.is_dir():
        raise UsageError(
            f"{os.fspath(path)!r} exists, and a recording never overwrites a file. Choose another "
            "name, or delete it first."
        )
    return check_writable(target).absolute()


class Writer:
    """Owns a recording's file.

    Attributes:
        queue: What is still to be written, in order. A dict is the content of a block of starts. A
            list is the entries of one call: the bytes of each of `columns`, for the call's envs.
    """

    def __init__(self, path: Path, settings: dict[str, Any], columns: dict[str, np.ndarray]):
        """`columns` has a whole-pool array by name, which gives a column's dtype and shape."""
        self.queue: collections.deque[Any] = collections.deque()
        self._forms = {name: (array.dtype, array.shape[1:]) for name, array in columns.items()}
        self._path, self._is_empty, self._calls = path, True, 0
        self._failure: Exception | None = None
        header = blocks.HEADER.pack() + blocks.pack(blocks.SETTINGS, settings)
        try:
            self._file = path.open("xb")
        except OSError as error:
            raise UsageError(f"Cannot record to {str(path)!r}: {error.strerror}.") from None
        self._write(lambda: header)
        self._closing, self._flushing = threading.Event(), threading.Lock()
        self._thread = threading.Thread(target=self._run, name="envwire-recorder", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Write the rest. A file to which nothing was recorded is removed."""
        self._closing.set()
        self._thread.join()
        self.flush()
        self._write(lambda: blocks.pack(blocks.END, None))
        if self._failure is None:
            self._file.close()
        if self._is_empty:
            self._path.unlink(missing_ok=True)

    def flush(self) -> None:
        with self._flushing:
            taken = [self.queue.popleft() for _ in range(len(self.queue))]
            self._is_empty &= not taken
            self._write(lambda: self._packed(taken))

    def _run(self) -> None:
        while not self._closing.wait(_WRITE_EVERY_S):
            self.flush()

    def _write(self, make: Any) -> None:
        """Append `make()`. After a failure, the file stays as a killed writer would leave it."""
        if self._failure is not None:
            return
        try:
            self._file.write(make())
            self._file.flush()
        except (OSError, Error) as error:
            self._failure = error
            self._file.raw.close()  # Drops the bytes that could not be written.
            notice = f"The recording {str(self._path)!r} ends here, and the pool goes on: {error}"
            warnings.warn(notice, FaultWarning, stacklevel=1)

    def _packed(self, taken: list[Any]) -> bytes:
        packed = []
        for kind, group in itertools.groupby(taken, type):
            if kind is dict:
                packed += [blocks.pack(blocks.STARTS, starts) for starts in group]
                continue
            while calls := list(itertools.islice(group, _CALLS_PER_BLOCK)):
                packed.append(blocks.pack(blocks.ENTRIES, self._entries(calls)))
        return b"".join(packed)

    def _entries(self, calls: list[list[bytes]]) -> dict[str, np.ndarray]:
        """Return the content of a block of entries."""
        parts = dict(zip(self._forms, zip(*calls, strict=True), strict=True))
        table = {
            name: np.frombuffer(b"".join(parts[name]), dtype).reshape(-1, *shape)
            for name, (dtype, shape) in self._forms.items()
        }
        kinds, terminated = table.pop("kinds"), table["terminated"]
        numbers = np.arange(self._calls, self._calls + len(calls))
        self._calls += len(calls)
        due = (numbers % _CHECK_EVERY == 0) | (numbers == numbers[-1])
        over = (terminated | table["truncated"]).reshape(len(kinds), -1).any(axis=1)
        checked = due.repeat([*map(len, parts["kinds"])]) | over | (kinds != blocks.STEP)
        rewarded = table["rewards"].reshape(len(kinds), -1).view(np.uint64).any(axis=1)
        rewarded &= kinds == blocks.STEP
        flags = kinds | (table.pop("phase") == DONE) * np.uint8(blocks.ENDED)
        flags |= rewarded * np.uint8(blocks.REWARDED) | checked * np.uint8(blocks.CHECKED)
        if (lengths := table.pop("game_length", None)) is not None:
            flags[(kinds == blocks.RESET) & (lengths > 0)] |= blocks.SAME_GAME
        table["rewards"], table["checks"] = table["rewards"][rewarded], table["checks"][checked]
        return table | {"flags": flags}
