"""Loads a recording into one table of entries, in which each env's entries are consecutive."""

from __future__ import annotations

import collections
import os
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from envwire.client.preprocessing.presets import AtariSettings
from envwire.client.state.env_state import DONE, RUNNING
from envwire.protocol import checks
from envwire.protocol.errors import SnapshotError, UsageError
from envwire.recording import blocks

_SPARSE = {"rewards": blocks.REWARDED, "checks": blocks.CHECKED}


class Start(NamedTuple):
    """A seed, or a state with its record as in a `Snapshot`. `blocks` lists the kinds."""

    kind: str
    seed: int | None
    record: dict[str, np.ndarray]
    state: np.ndarray


class Entries:
    """A recording's content. Each array has a row per entry.

    Attributes:
        name: What errors call the file.
        settings: The content of the file's first block.
        atari: The Atari settings, or None for other envs.
        complete: Whether the pool was closed, so that nothing is missing at the end.
        bounds: Env `e` has the entries from `bounds[e]` up to `bounds[e + 1]`.
        flags: See `blocks`.
        results: `rewards`, `terminated`, `truncated`, `checks`, and the `phase` of an `EnvState`.
        actions: An array for each leaf of the action space. Only a STEP's row has an action.
        action_types: For each leaf, the character code of the dtype in which it was given. None if
            the action space has no Box.
        action_dtypes: For each leaf, the dtype that holds all of those, or None.
        starts: By the index of the entry before which each applies, in ascending order.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        source = checks.path("The recording", path)
        self.name, self.complete = repr(os.fspath(path)), False
        try:
            with source.open("rb") as file:
                self._load(file)
                self.nbytes = file.tell()
        except OSError as error:
            raise UsageError(f"Cannot read {self.name}: {error.strerror}.") from None
        except SnapshotError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise blocks.damaged(self.name, f"its content does not fit ({error!r:.100})") from None

    def env_of(self, entry: int) -> int:
        return int(self.bounds.searchsorted(entry, "right")) - 1

    def _load(self, file: BinaryIO) -> None:
        content = blocks.read(file, self.name)
        kind, settings = next(content, (b"", None))
        if kind != blocks.SETTINGS or settings is None:
            raise blocks.damaged(self.name, "it has no settings")
        self.settings: Any = settings
        self.atari = self.settings["atari"] and AtariSettings(**self.settings["atari"])
        counts, starts = np.zeros(len(self.settings["envs"]), np.int64), {}
        parts = collections.defaultdict(list)
        for kind, block in content:
            self.complete = kind == blocks.END
            if kind == blocks.ENTRIES:
                counts += np.bincount(block["envs"], minlength=len(counts))
                for name, column in block.items():
                    parts[name].append(column)
            elif kind == blocks.STARTS:
                for index, env in enumerate(block["envs"].tolist()):
                    starts[env, int(counts[env])] = _start(block, index)
        self.bounds = np.append(0, counts.cumsum())
        self.starts = {
            int(self.bounds[env]) + position: start
            for (env, position), start in sorted(starts.items(), key=lambda item: item[0])
            if position < counts[env]
        }
        self._arrange(parts or {"envs": [np.zeros(0, int)], "flags": [np.zeros(0, np.uint8)]})
        self._check_order()

    def _check_order(self) -> None:
        """Raise ValueError unless steps and resets alternate as an env's would.

        Otherwise an altered file could pass two episodes off as one, with the sum of their scores.
        """
        kinds, begun = self.flags & blocks.KIND, np.zeros(len(self.flags), np.uint8)
        for entry, start in self.starts.items():
            begun[entry] = {blocks.SEED: blocks.RESET, blocks.RESTORED: blocks.RESTORE}.get(
                start.kind, 0
            )
        follows = np.where(np.roll(self.flags, 1) & blocks.ENDED, blocks.RESET, blocks.STEP)
        firsts = self.bounds[:-1][np.diff(self.bounds) > 0]
        if (kinds != np.where(begun, begun, follows)).any() or not begun[firsts].all():
            raise ValueError("its steps and resets are out of order")

    def _arrange(self, parts: dict[str, list[np.ndarray]]) -> None:
        """Join the blocks' columns, and sort the entries by env."""
        order = np.concatenate(parts.pop("envs")).argsort(kind="stable")
        flags, table = np.concatenate(parts.pop("flags")), {}
        while parts:
            name, pieces = parts.popitem()
            column = np.concatenate(pieces)
            if name in _SPARSE:
                column, sparse = np.zeros((len(flags), *column.shape[1:]), column.dtype), column
                column[flags & _SPARSE[name] != 0] = sparse
            table[name] = column[order]
        self.flags, self.action_types = flags[order], table.pop("action_types", None)
        empty = np.zeros(0)
        self.results = {n: table.pop(n, empty) for n in (*_SPARSE, "terminated", "truncated")}
        self.actions = [table[f"action{index}"] for index in range(len(table))]
        self.action_dtypes: list[Any] = [None] * len(self.actions)
        if self.action_types is not None:
            given = self.action_types[self.flags & blocks.KIND == blocks.STEP].T
            self.action_dtypes = [np.result_type(bool, *map(chr, np.unique(t))) for t in given]
        self.results["phase"] = np.where(self.flags & blocks.ENDED, DONE, RUNNING).astype(np.uint8)
        for leaf in (*self.actions, self.results["rewards"]):
            leaf[self.flags & blocks.KIND != blocks.STEP] = 0


def _start(block: dict[str, Any], index: int) -> Start:
    if block["kind"] == blocks.SEED:
        return Start(blocks.SEED, int(block["seeds"][index]), {}, np.zeros(0, np.uint8))
    record = {name: rows[index, ...] for name, rows in block["record"].items()}
    return Start(block["kind"], None, record, block["states"][index])
