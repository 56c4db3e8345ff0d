"""The file of a saved replay buffer: a zip of arrays in numpy's format, without pickles.

`settings.json` has the format's version, the buffer's `Shape`, its counters and its random
generator. `spaces` has the spaces, encoded as in the wire protocol. `rows` and `waiting` are arrays
of `transitions.row_dtype`, and `weights` has the rows' priorities, to the power of alpha. `sizes`,
`following`, `oldest` and `newest` describe the chunks of `frames`, and `chunks.bin` has their words
in order, little-endian. The zip's CRCs reveal damage.
"""

from __future__ import annotations

import dataclasses
import json
import os
import zipfile
from typing import Any

import numpy as np

from envwire.protocol import checks, spaces, values
from envwire.protocol.errors import Error, SnapshotError, UsageError
from envwire.replay_buffer.transitions import NONE, Shape, Transitions
from envwire.system.files import writing_atomically

_NAME, _VERSION = "envwire replay buffer", 1
_SPACES = ("observation_space", "action_space")


def write(path: str | os.PathLike[str], table: Transitions, random: np.random.Generator) -> None:
    frames, used = table.frames, min(table.count, table.shape.capacity)
    shape = {each.name: getattr(table.shape, each.name) for each in dataclasses.fields(Shape)}
    described = values.to_blob([spaces.to_data(shape.pop(name)) for name in _SPACES])
    settings = {"format": _NAME, "version": _VERSION, "shape": shape, "count": table.count}
    settings |= {"top_weight": table.top_weight, "chunk_frames": frames.chunk_frames}
    arrays = {
        "spaces": np.frombuffer(described, np.uint8),
        "rows": table.rows[:used],
        "waiting": table.waiting,
        "waiting_count": table.waiting_count,
        "weights": table.priorities.weights[:used] if table.priorities else np.zeros(0),
        "sizes": frames.chunks["size"],
        "following": frames.chunks["following"],
        "oldest": frames.oldest,
        "newest": frames.newest,
    }
    with writing_atomically(path) as file, zipfile.ZipFile(file, "w") as archive:
        text = json.dumps(settings | {"random": random.bit_generator.state})
        archive.writestr("settings.json", text)
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.save(entry, array, allow_pickle=False)
        with archive.open("chunks.bin", "w", force_zip64=True) as entry:
            for words, size in zip(frames.words, arrays["sizes"].tolist(), strict=True):
                entry.write(words[:size].tobytes())


def read(path: str | os.PathLike[str]) -> tuple[Transitions, np.random.Generator]:
    """Return what `write` was given. Raise SnapshotError for damage, or UsageError for no file."""
    name = repr(os.fspath(source := checks.path("The file", path)))
    try:
        with source.open("rb") as file:
            return _read_checked(file, name)
    except OSError as error:
        raise UsageError(f"Cannot read {name}: {error.strerror}.") from None


def _read_checked(file: Any, name: str) -> tuple[Transitions, np.random.Generator]:
    try:
        with zipfile.ZipFile(file) as archive:
            settings = json.loads(archive.read("settings.json"))
            if (settings["format"], settings["version"]) == (_NAME, _VERSION):
                random = np.random.default_rng()
                random.bit_generator.state = settings["random"]
                return _table(archive, settings), random
    except (
        zipfile.BadZipFile,
        Error,
        ValueError,
        LookupError,
        TypeError,
        EOFError,
        RuntimeError,
    ) as error:
        raise SnapshotError(
            f"{name} is damaged, or is no saved replay buffer ({error!s:.100}). Use an intact copy."
        ) from None
    raise SnapshotError(f"{name} has a format that this envwire does not know. Upgrade envwire.")


def _table(archive: zipfile.ZipFile, settings: dict[str, Any]) -> Transitions:
    def array(name: str) -> np.ndarray:
        with archive.open(f"{name}.npy") as entry:
            return np.lib.format.read_array(entry, allow_pickle=False)

    observed, acted = map(spaces.from_data, values.from_blob(array("spaces").tobytes()))
    shape = Shape(observation_space=observed, action_space=acted, **settings["shape"])
    table, rows, sizes = Transitions(shape, settings["chunk_frames"]), array("rows"), array("sizes")
    table.count, table.top_weight = int(settings["count"]), float(settings["top_weight"])
    table.rows[: min(table.count, shape.capacity)], table.waiting[:] = rows, array("waiting")
    table.waiting_count[:] = array("waiting_count")
    if table.priorities is not None:
        table.priorities.set(np.arange(len(rows)), array("weights"))
    following, oldest, newest = array("following"), array("oldest"), array("newest")
    # Compiled code follows these indices.
    for indices in (following, oldest, newest, table.rows["chunk"], table.waiting["chunk"]):
        _check(indices, 0, len(sizes))
    _check(table.rows["following"], NONE, shape.capacity)
    _check(table.rows["env"], 0, shape.envs)
    _check(table.waiting_count, 0, shape.n_step)
    with archive.open("chunks.bin") as entry:
        contents = [np.frombuffer(entry.read(8 * size), np.uint64) for size in sizes.tolist()]
        entry.read()  # The CRC is checked at the end.
    table.frames.load(contents, following, oldest, newest)
    table.end_episodes(np.arange(shape.envs))
    return table


def _check(indices: np.ndarray, start: int, stop: int) -> None:
    if not ((start <= indices) & (indices < stop)).all():
        raise ValueError("an index is out of range")
