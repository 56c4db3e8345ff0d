"""Checkpoints: a numpy .npz of plain arrays, so loading one runs no code and checks its CRCs.

`checkpoint_keys` names the entries, and docs/training.md describes them.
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
from envwire.trainer.runs.settings import PASSING, TrainSettings

FORMAT = 2  # A run that uses nothing of it is written as format 1.
FILE_NAME = "checkpoint.npz"


@dataclass(frozen=True, slots=True, kw_only=True)
class Task:
    """What a run trains on."""

    env: str
    options: dict[str, Any]  # Keywords of `make` that shape the env, and not where it runs.
    identity: str
    interface: str  # The agent's inputs and actions, in words.
    ranks: int


@dataclass(slots=True, kw_only=True)
class Counters:
    updates: int = 0
    steps: int = 0
    games: int = 0
    seconds: float = 0.0
    recent_returns: list[float] = dataclasses.field(default_factory=list)
    recent_lengths: list[int] = dataclasses.field(default_factory=list)


@dataclass(frozen=True, slots=True, kw_only=True)
class Checkpoint:
    path: Path
    task: Task
    settings: TrainSettings
    counters: Counters
    arrays: dict[str, np.ndarray]

    def write(self) -> None:
        """Replace the file at `path`, or raise OSError and leave it as it was."""
        settings = {k: v for k, v in dataclasses.asdict(self.settings).items() if k not in PASSING}
        usual = TrainSettings()
        is_plain = all(settings[name] == getattr(usual, name) for name in keys.FORMAT_2_SETTINGS)
        for name in keys.FORMAT_2_SETTINGS if is_plain else ():
            del settings[name]
        run = {
            keys.TASK: keys.TASK_KEYS.to_stored(dataclasses.asdict(self.task)),
            keys.SETTINGS: keys.TRAIN_SETTINGS_KEYS.to_stored(settings),
            keys.COUNTERS: keys.COUNTERS_KEYS.to_stored(dataclasses.asdict(self.counters)),
            keys.FORMAT: 1 if is_plain else FORMAT,
            keys.ARRAY_COUNT: len(self.arrays),  # A zip's own directory has no checksum.
        }
        entries: dict[str, Any] = {keys.RUN: np.frombuffer(json.dumps(run).encode(), np.uint8)}
        entries |= self.arrays
        file = io.BytesIO()
        np.savez(file, **entries)
        replace_file(self.path, file.getvalue())

    def array(self, name: str, shape: tuple[int, ...] | None = None) -> np.ndarray:
        array = self.arrays.get(name)
        if array is None or array.dtype.kind not in "fiub" or shape not in (None, array.shape):
            raise damaged(self.path, f"{name} is missing or does not fit the agent")
        return array

    def check_same(self, what: str, saved: Any, given: Any, remedy: str) -> None:
        if saved != given:
            raise UsageError(
                f"The checkpoint {str(self.path)!r} does not match: it has {what} {saved!r:.200}, "
                f"not {given!r:.200}. {remedy}"
            )


def read_checkpoint(place: str | os.PathLike[str]) -> Checkpoint:
    """Read a checkpoint, or the one in a run's folder."""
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
                task=typed(Task(**keys.TASK_KEYS.from_stored(run[keys.TASK]))),
                settings=TrainSettings(**keys.TRAIN_SETTINGS_KEYS.from_stored(run[keys.SETTINGS])),
                counters=typed(Counters(**keys.COUNTERS_KEYS.from_stored(run[keys.COUNTERS]))),
                arrays=arrays,
            )
    except Exception as error:  # zipfile, numpy and json refuse bad bytes with many types.
        raise damaged(path, f"{error!r:.120}") from None
    raise UsageError(
        f"The checkpoint {str(path)!r} has format {version!r:.20}, and this envwire reads "
        f"1 to {FORMAT}. Upgrade envwire."
    )


def _arrays(data: bytes) -> dict[str, np.ndarray]:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > 1000 * len(data):
            raise ValueError("it claims to unpack to over 1,000 times its size")
        # Reading each entry whole is what makes zipfile check its CRC.
        return {
            name.removesuffix(".npy"): np.lib.format.read_array(
                io.BytesIO(archive.read(name)), allow_pickle=False
            )
            for name in archive.namelist()
        }


def typed(record: Any) -> Any:
    for name, kind in get_type_hints(type(record)).items():
        if not isinstance(getattr(record, name), get_origin(kind) or kind):
            raise TypeError(f"{name} has the wrong type")
    return record


def damaged(path: Path, reason: str) -> UsageError:
    return UsageError(
        f"{str(path)!r} is damaged, or no checkpoint of `envwire train` ({reason}). Use an intact "
        "copy."
    )
