"""Reads and writes training checkpoints.

A checkpoint is a numpy .npz file of plain arrays. Loading it unpickles nothing, and checks each
entry's CRC. `checkpoint_keys` names the entries, and docs/training.md describes them.
"""

from __future__ import annotations

import dataclasses
import io
import json
import os
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_origin, get_type_hints

import numpy as np

from envwire.protocol import checks
from envwire.protocol.errors import UsageError
from envwire.system.files import replace_file
from envwire.trainer.runs import checkpoint_keys as keys
from envwire.trainer.runs.settings import NOT_SAVED, TrainSettings

# The format that is written. Format 1 lacks the settings for overlap, normalising and PQN, so it is
# read with their defaults.
FORMAT = 2
FILE_NAME = "checkpoint.npz"


@dataclass(frozen=True, slots=True, kw_only=True)
class TrainingTask:
    """The env that a run trains on. Resuming checks that these fields have not changed."""

    env: str
    options: dict[str, Any]  # Keywords of `make`, as filtered by `resume.options_to_save`.
    identity: str  # From the pool's `config["identities"]`. It tells different ROMs apart.
    interface: str  # The observation and action spaces, as described by `interface_of`.
    ranks: int


@dataclass(slots=True, kw_only=True)
class Counters:
    """A run's progress, over all ranks and over all the times that it was resumed."""

    updates: int = 0
    steps: int = 0
    games: int = 0
    seconds: float = 0.0
    recent_returns: list[float] = dataclasses.field(default_factory=list)
    recent_lengths: list[int] = dataclasses.field(default_factory=list)


@dataclass(frozen=True, slots=True, kw_only=True)
class Checkpoint:
    """The content of a training checkpoint, and the path that it is read from or written to."""

    path: Path
    task: TrainingTask
    settings: TrainSettings
    counters: Counters
    arrays: dict[str, np.ndarray]

    def write(self) -> None:
        """Replace the file at `path`, or raise OSError and leave it as it was."""
        settings = dataclasses.asdict(self.settings)
        run = {
            keys.TASK: dataclasses.asdict(self.task),
            keys.SETTINGS: {k: v for k, v in settings.items() if k not in NOT_SAVED},
            keys.COUNTERS: dataclasses.asdict(self.counters),
            keys.FORMAT: FORMAT,
            # Detects lost entries: a zip's directory has no checksum.
            keys.ARRAY_COUNT: len(self.arrays),
        }
        entries: dict[str, Any] = {keys.RUN: np.frombuffer(json.dumps(run).encode(), np.uint8)}
        entries |= self.arrays
        file = io.BytesIO()
        np.savez(file, **entries)
        replace_file(self.path, file.getvalue())

    def array(self, name: str, shape: tuple[int, ...] | None = None) -> np.ndarray:
        """Return a numeric array. Raises UsageError if it is missing or has another `shape`."""
        array = self.arrays.get(name)
        if array is None or array.dtype.kind not in "fiub" or shape not in (None, array.shape):
            raise damaged(self.path, f"{name} is missing or does not fit the agent")
        return array

    def check_same(self, what: str, saved: Any, given: Any, remedy: str) -> None:
        """Raise UsageError unless the `saved` value of `what` equals the `given` one."""
        if saved != given:
            raise UsageError(
                f"The checkpoint {str(self.path)!r} does not match: it has {what} {saved!r:.200}, "
                f"not {given!r:.200}. {remedy}"
            )


def read_checkpoint(place: str | os.PathLike[str]) -> Checkpoint:
    """Read a checkpoint file, or the checkpoint in a run's folder. Errors are UsageErrors."""
    path = checks.path("The checkpoint", place)
    try:
        path = path / FILE_NAME if path.is_dir() else path
        if path.exists() and not path.is_file():
            raise OSError(0, "it is not a regular file")
        data = path.read_bytes()
    except OSError as error:
        raise UsageError(
            f"Cannot read the checkpoint {str(path)!r}: {error.strerror}. Name a run's folder, or "
            f"its {FILE_NAME}."
        ) from None
    try:
        arrays = _arrays(data)
        run = json.loads(arrays.pop(keys.RUN).tobytes())
        if (version := run[keys.FORMAT]) in range(1, FORMAT + 1):
            if len(arrays) != run[keys.ARRAY_COUNT]:
                raise ValueError("entries are missing")
            return Checkpoint(
                path=path,
                task=check_field_types(TrainingTask(**run[keys.TASK])),
                settings=TrainSettings(**run[keys.SETTINGS]),
                counters=check_field_types(Counters(**run[keys.COUNTERS])),
                arrays=arrays,
            )
    except Exception as error:  # zipfile, numpy and json raise many types for bad bytes.
        raise damaged(path, f"{error!r:.120}") from None
    raise UsageError(
        f"The checkpoint {str(path)!r} has format {version!r:.20}, and this envwire reads "
        f"1 to {FORMAT}. Upgrade envwire."
    )


def _arrays(data: bytes) -> dict[str, np.ndarray]:
    """Unpack an .npz file, refusing zip bombs, pickles and entries with a wrong CRC."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > 1000 * len(data):
            raise ValueError("it claims to unpack to over 1,000 times its size")
        # zipfile checks an entry's CRC only if the entry is read to its end.
        return {
            name.removesuffix(".npy"): np.lib.format.read_array(
                io.BytesIO(archive.read(name)), allow_pickle=False
            )
            for name in archive.namelist()
        }


def check_field_types(record: Any) -> Any:
    """Return the dataclass `record`, or raise TypeError if a field does not have its type."""
    for name, kind in get_type_hints(type(record)).items():
        if not isinstance(getattr(record, name), get_origin(kind) or kind):
            raise TypeError(f"{name} has the wrong type")
    return record


def damaged(path: Path, reason: str) -> UsageError:
    return UsageError(
        f"{str(path)!r} is damaged, or no checkpoint of `envwire train` ({reason}). Use an intact "
        "copy."
    )
