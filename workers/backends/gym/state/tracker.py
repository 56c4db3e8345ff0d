"""Saves and loads one env's state, and reports what a snapshot cannot hold."""

from __future__ import annotations

import contextlib
import math
import time
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from envwire.protocol.errors import SnapshotError
from envwire.workers.backends.gym.state import trees
from envwire.workers.backends.gym.state.known_types import name_of
from envwire.workers.backends.gym.state.reader import DECLARATION, Origin, Reader
from envwire.workers.backends.gym.state.scope import GLOBAL_GENERATORS
from envwire.workers.backends.gym.state.writer import Writer, added_since

MAX_STATE_BYTES, _MAX_COMPRESSED_BYTES = 64 << 20, 16 << 20
# The state is not recorded before every reset. The interval between recordings is 50 times as long
# as recording all of a worker's envs takes, up to _MAX_INTERVAL_S, so recording costs about 2% of
# the run time. A restore replays all episodes since the last recording.
_INTERVAL_PER_COST, _MAX_INTERVAL_S = 50, 20.0
_FIRST_RESETS = 3  # Always record before these resets, to find objects that outlive an episode.
# Attributes of Gymnasium's and PettingZoo's base classes. A daemon saves these without the
# operator's permission, if their values pass `trees.is_simple`.
_BOOKKEEPING = frozenset(
    {"_np_random", "_np_random_seed", "_has_reset", "_elapsed_steps", "_skip_agent_selection"}
)
_REMEDY = (
    f"If reset() sets it afresh, or results do not depend on it, list its attribute in its "
    f"owner's `{DECLARATION}`. Otherwise derive the env from envwire.CloneableEnv."
)

# Digests of the state that all envs of this process share, from before any env changed it.
_baselines: dict[str, bytes] = {}


class StateTracker:
    """Saves and loads the state of one env and its wrappers, and records it before resets.

    Args:
        layers: The env's wrappers, outermost first, and the env itself.
        may_set: Whether the client may read and set an attribute. Other attributes are stored as
            hashes, and only compared.
    """

    def __init__(self, layers: list[Any], may_set: Callable[[str], bool]) -> None:
        self._layers, self._origin = layers, Origin()
        self._may_set = may_set
        self.skipped: list[Any] = []  # Layers that save and restore their own state.
        self.at_reset: bytes | None = None  # The state before the first reset in the log, if read.
        # The opaque objects that existed when `at_reset` was recorded, by id. Holding references to
        # them keeps their ids from being reused.
        self._opaque_at_reset: dict[int, Any] = {}
        self._reads_at_reset = True
        self._resets = 0
        self._read_at, self._read_cost_s = -math.inf, 0.0  # For the last read of `at_reset`.
        self._is_replaying = False
        self._loaded_globals: dict[str, bytes] = {}  # The shared state after the last `load`.

    def start(self, skipped: list[Any]) -> None:
        """Read the env as it was made. Later reads leave out the `skipped` layers."""
        self._try_read()
        self.skipped = skipped

    def can_wait(self, envs_in_worker: int) -> bool:
        """Say whether this reset may skip recording the state (`before_reset`).

        The caller must then keep the finished episode in the log, so that a restore can replay it.
        """
        if self.at_reset is None or not self._reads_at_reset or self._resets < _FIRST_RESETS:
            return False
        interval_s = self._read_cost_s * _INTERVAL_PER_COST * envs_in_worker
        return time.monotonic() - self._read_at < min(interval_s, _MAX_INTERVAL_S)

    def read_at_next_reset(self) -> None:
        """Record the state at the next reset, which keeps the replays of later snapshots short."""
        self._read_at = -math.inf

    def before_reset(self) -> None:
        """Record the current state in `at_reset`, if the env's replays must start from it."""
        if self._is_replaying:
            return
        began = time.monotonic()
        live = self._try_read() if self._reads_at_reset else None
        if live is None:
            self.at_reset = None
        else:
            # If an opaque object outlives an episode, no restore is possible, so stop reading.
            self._reads_at_reset = not (self._resets > 1 and self._outlived(live))
            self._opaque_at_reset = {id(each): each for each in live.opaque.values()}
            try:
                self.at_reset = self._serialize(live)
            except SnapshotError:  # The state is too large.
                self.at_reset, self._reads_at_reset = None, False
        self._read_at = time.monotonic()
        self._read_cost_s = self._read_at - began

    @contextlib.contextmanager
    def replaying(self, start: bytes | None, end: bytes) -> Iterator[None]:
        """Set up a replay: write the state `start` to the env, or `end` if `start` is None."""
        live = self._read()
        self._opaque_at_reset = {id(each): each for each in live.opaque.values()}
        self._write(start or end, live)
        self.at_reset, self._is_replaying = start, True
        try:
            yield
        finally:
            self._is_replaying = False

    def after_reset(self) -> None:
        self._resets += 1
        if self._resets == 1:  # Most envs create their objects in their first reset.
            live = self._try_read()
            self._reads_at_reset = live is not None and _needs_start_state(live)

    def save(self, has_episode: bool) -> dict[str, Any]:
        """Return the snapshot's entries for the state, or `{"lost": reason}` if saving fails."""
        try:
            state = self._serialize(live := self._read())
        except SnapshotError as error:
            return {"lost": f"{error}. {_REMEDY}"}
        saved = {
            "state": state,
            "start_state": self.at_reset if _needs_start_state(live) else None,
            "needs_replay": _needs_replay(live),
            "outlived": self._outlived(live) if has_episode else [],
            "changed_globals": _changed_globals(live),
        }
        if _needs_start_state(live) and self.at_reset is None and not self._opaque_at_reset:
            self._reads_at_reset = True
        return saved

    def load(self, state: bytes, check: bool = True) -> list[str]:
        """Write a saved state. With `check`, return the paths of what still differs from it."""
        live = self._read()
        was_written = self._write(state, live)
        if not check:
            return []
        live = self._read() if was_written else live
        self._loaded_globals = live.shared
        return _differences(*_deserialize(state), live) if was_written else []

    def _write(self, state: bytes, live: Reader) -> bool:
        """Write the state to the env. Return False if `live` already equals it."""
        attributes, generators = _deserialize(state)
        if not _differences(attributes, generators, live):
            return False
        writer = Writer(live, self._may_set)
        writer.write_attributes(attributes, self._may_store)
        writer.write_generators(generators)
        return True

    def missing_layers(self, state: bytes) -> list[str]:
        """Name the wrappers that are in this env or in the saved `state`, but not in both."""
        theirs = {name for name in _deserialize(state)[0] if " " not in name}
        ours = {name for name in self._origin.present if " " not in name}
        skipped = {type(layer).__name__ for layer in self._layers[-1:]}
        return sorted((theirs ^ ours) - skipped)

    def outlived(self) -> list[str]:
        """After a replay, describe the opaque objects that the replay has not recreated."""
        return self._outlived(self._read(), is_known=True)

    def conflicts(self, state: bytes, changed: list[str]) -> dict[str, bytes]:
        """Return the saved values of the globals that restoring `state` would overwrite.

        A global counts only if some env has changed it: either in this process, or before the state
        was saved. `changed` names the globals that were changed before the state was saved.
        """
        live, (attributes, generators) = self._read(), _deserialize(state)
        saved = {f"{n}.{key}": v for n, each in attributes.items() for key, v in each.items()}
        saved |= generators
        in_use = {name: saved.get(name, b"\xc0") for name in {*changed, *_changed_globals(live)}}
        return {k: v for k, v in in_use.items() if not trees.match(v, live.shared.get(k, b"\xc0"))}

    def accept_globals(self, changed: list[str]) -> None:
        """After `load`, take the loaded globals as the baseline, except for those in `changed`."""
        for name, packed in self._loaded_globals.items():
            if name not in changed:
                _baselines[name] = trees.digest(packed)

    def is_allowed(self, path: str) -> bool:
        return bool(self._may_set(path.rpartition(".")[2]))

    def _may_store(self, name: str, packed: bytes) -> bool:
        return self._may_set(name) or (name in _BOOKKEEPING and trees.is_simple(packed))

    def _read(self) -> Reader:
        self._origin.constants.check()
        live = Reader(self._layers, self.skipped, self._origin)
        for name in live.shared.keys() - _baselines.keys():
            _baselines[name] = trees.digest(live.shared[name])
        return live

    def _try_read(self) -> Reader | None:
        """Read the env, or return None if that fails: an env without snapshots must still run."""
        try:
            return self._read()
        except SnapshotError:
            self._reads_at_reset = False
            return None

    def _outlived(self, live: Reader, is_known: bool = False) -> list[str]:
        """Describe the opaque objects that are older than the recorded reset.

        If no reset was recorded, describe all opaque objects, unless `is_known` is set. `is_known`
        says that `_opaque_at_reset` is valid without a recorded reset, as it is after a replay.
        """
        return [
            f"{path} (a {name_of(type(each))})"
            for path, each in live.opaque.items()
            if id(each) in self._opaque_at_reset or not (self.at_reset or is_known)
        ]

    def _serialize(self, live: Reader) -> bytes:
        attributes = {
            name: {k: v if self._may_store(k, v) else trees.hidden(v) for k, v in found.items()}
            for name, found in live.attributes.items()
            if name != GLOBAL_GENERATORS
        }
        # The envs of Gymnasium and PettingZoo are known to leave the global generators alone.
        wanted = None if live.scope.has_own_code else _changed_globals(live)
        generators = {
            path: state
            for path, state in live.generators.items()
            if wanted is None or path in wanted or not path.startswith(GLOBAL_GENERATORS)
        }
        packed = trees.pack([attributes, generators])
        fits = len(packed) <= MAX_STATE_BYTES
        if not fits or len(state := zlib.compress(packed, 1)) > _MAX_COMPRESSED_BYTES:
            raise SnapshotError(f"its state takes {len(packed):,} bytes, which is too much")
        return state


def explain_outlived(outlived: list[str]) -> str:
    return f"{outlived[0]} is no plain data, and may hold state from earlier episodes. {_REMEDY}"


def explain_difference(path: str) -> str:
    return f"{path} cannot be given its saved value. {_REMEDY}"


def _needs_start_state(live: Reader) -> bool:
    """Return whether a replay must start from the exact state that the env had before its reset.

    Unknown code may depend on what a snapshot does not hold, such as a set's order or an image.
    Only an exact replay rebuilds such state. Gymnasium's own envs need no start state, even with
    MuJoCo or ALE: there, the simulator depends on `np_random` and the actions alone.
    """
    return live.scope.has_own_code or live.has_native or _needs_replay(live)


def _needs_replay(live: Reader) -> bool:
    """Say whether some of the state can neither be written nor compared."""
    return bool(live.opaque or live.declared or live.scope.compiled_modules)


def _changed_globals(live: Reader) -> list[str]:
    return [name for name, value in live.shared.items() if trees.digest(value) != _baselines[name]]


def _deserialize(state: bytes) -> tuple[dict[str, dict[str, bytes]], dict[str, bytes]]:
    attributes, generators = trees.unpack(zlib.decompressobj().decompress(state, MAX_STATE_BYTES))
    return attributes, generators


def _differences(
    attributes: dict[str, dict[str, bytes]], generators: dict[str, bytes], live: Reader
) -> list[str]:
    found = []
    for name, saved in attributes.items():
        ours = live.attributes.get(name, {})
        found += [
            f"{name}.{key}"
            for key, value in saved.items()
            if not trees.match(value, ours.get(key, trees.PACKED_DELETED))
        ]
    for name in live.namespaces:
        found += [f"{name}.{key}" for key in added_since(attributes, live, name)]
    return found + [
        path for path, state in generators.items() if live.generators.get(path) != state
    ]
