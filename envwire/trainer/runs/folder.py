"""Chooses a training run's folder, and locks it against other trainers."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

from envwire.protocol import checks
from envwire.protocol.errors import UsageError
from envwire.trainer.runs.checkpoint import FILE_NAME, Checkpoint
from envwire.trainer.runs.logs import CSV_NAME


def choose_folder(env: str, out: Path | None, checkpoint: Checkpoint | None) -> Path:
    """Return `out` if given, else the folder of the resumed checkpoint, else runs/ENV-TIME."""
    if out is not None:
        return checks.path("The output folder", out)
    if checkpoint is not None:
        return checkpoint.path.parent
    name = re.sub(r"[^\w-]+", "_", Path(env).name)[:100]
    return Path("runs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}")


@contextlib.contextmanager
def locked_folder(folder: Path, checkpoint: Checkpoint | None) -> Iterator[None]:
    """Create and lock `folder`. Refuses a folder that holds a run other than `checkpoint`'s."""
    with contextlib.ExitStack() as cleanup:
        try:
            new = not folder.exists()
            folder.mkdir(parents=True, exist_ok=True)
            if not os.access(folder, os.W_OK):
                raise OSError(0, "it is not writable")
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        except OSError as error:
            raise UsageError(
                f"Cannot use the folder {str(folder)!r}: {error.strerror}. Choose another --out."
            ) from None
        cleanup.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(
                f"Another trainer is writing to {str(folder)!r}. Choose another --out."
            ) from None
        except OSError:  # Some network file systems have no locks.
            pass
        resumed = None if checkpoint is None else checkpoint.path.resolve()
        is_resumed_here = resumed == (folder / FILE_NAME).resolve()
        if not is_resumed_here and any((folder / name).exists() for name in (FILE_NAME, CSV_NAME)):
            raise UsageError(
                f"{str(folder)!r} holds another run or checkpoint. Go on with --resume and that "
                "folder, or choose another --out."
            )
        try:
            yield
        finally:
            if new:  # Remove the folder again if nothing was written to it.
                with contextlib.suppress(OSError):
                    folder.rmdir()
