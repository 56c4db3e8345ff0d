"""Clones and restores a Gymnasium env, and verifies that the copy is exact.

A restore takes three steps:

1. Replay the episode from its seed and actions. That rebuilds what is not plain data, such as a
   physics engine, and a checksum of all results tells whether the replay went the same way.
2. Write the saved plain data and random generators, wherever in the env they are.
3. Read the env again, and compare it with the snapshot.

A replay starts from the state that the env had before a reset. Recording that state is too slow
to do at every reset, so the replay may cover several episodes.

For Gymnasium's and PettingZoo's own envs, the state before a reset is not recorded if all their
state can be read. Their replay starts from the state at the time of the snapshot instead, so its
results may differ from the original results, for example because running statistics have changed.
The difference is accepted if a second replay gives the same results as the first, which shows that
the snapshot's state alone determines the results.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from envwire.protocol import values
from envwire.protocol.errors import NotDeterministicError, ProtocolError, SnapshotError
from envwire.workers.backends.base import CloneableEnv
from envwire.workers.backends.gym import episode_log, format1
from envwire.workers.backends.gym.edits import Edit
from envwire.workers.backends.gym.state import tracker
from envwire.workers.backends.gym.state.scope import layers_of
from envwire.workers.backends.permissions import Permissions

if TYPE_CHECKING:
    from envwire.workers.backends.gym.backend import GymBackend

FORMAT = 2
# The keys of a snapshot's byte strings. "state" is the env's plain data, "start_state" is its plain
# data before the first replayed reset, and "native" is what a CloneableEnv's `clone_state`
# returned. They are stored as arrays, because `values.pack` allows only arrays to be large.
_BLOBS = ("state", "start_state", "native")
Saved = dict[str, Any]


class Snapshots:
    """The snapshots of one back end.

    Args:
        backend: The back end, which steps the env during a replay.
        env: The env whose state is saved. For PettingZoo, this is not `backend.env`.
        may_set: Whether the client may read and set an attribute.
    """

    def __init__(self, backend: GymBackend, env: Any, may_set: Callable[[str], bool]) -> None:
        self._backend, self._may_set = backend, may_set
        self._last_read: tuple[bytes | None, Saved] = (None, {})  # A cache for `read`.
        layers = layers_of(env)
        self._core = core = layers[-1]
        self._native = core if isinstance(core, CloneableEnv) else None
        # envwire's own envs are only replayed: each reset starts them afresh, and storing their
        # attributes would tie snapshots to one version of their code.
        self._is_built_in = type(core).__module__.startswith("envwire.")
        self.tracker = tracker.StateTracker(layers[: len(layers) - self._is_built_in], may_set)
        self.tracker.start([core] * (self._native is not None))

    def note_edit(self) -> None:
        """After an edit, also save a CloneableEnv's attributes, which `clone_state` may omit."""
        self.tracker.skipped = []
        self.tracker.read_at_next_reset()  # So that later episodes' replays do not repeat the edit.

    def clone(self) -> bytes:
        backend = self._backend
        saved = self.tracker.save(backend.has_episode) | backend.save_progress()
        self.tracker.read_at_next_reset()
        saved |= {"format": FORMAT, "env": backend.description.identity}
        if saved.get("changed_globals"):
            saved["envs"] = backend.envs_in_worker
        saved["edits"] = [blob for edit in backend.edits.values() if (blob := edit.to_blob())]
        if self._native is not None and backend.has_episode:
            saved["native"], saved["start_state"] = self._native.clone_state(), None
        else:
            saved["episode"] = backend.log.dump()
            saved["needs_replay"] = saved.get("needs_replay") or self._is_built_in
        if outlived := self._without_cloneable_paths(saved.pop("outlived", []), saved):
            saved["lost"] = tracker.explain_outlived(outlived)
        elif "episode" in saved and saved["needs_replay"] and not backend.log.is_complete:
            saved.setdefault("lost", episode_log.INCOMPLETE)
        arrays = {
            key: np.frombuffer(saved[key], np.uint8) for key in _BLOBS if saved.get(key) is not None
        }
        return values.to_blob(saved | arrays)

    def read(self, state: bytes) -> Saved:
        """Decode a state from `clone`, or raise SnapshotError.

        The last result is cached, because one restore calls this three times.
        """
        if state is self._last_read[0]:
            return self._last_read[1]
        identity = self._backend.description.identity
        try:
            saved: Saved = values.from_blob(state)
            fits = saved["format"] in (format1.FORMAT, FORMAT) and saved["env"] == identity
            fits = fits and ("native" not in saved or self._native is not None)
            saved |= {key: saved[key].tobytes() for key in _BLOBS if saved.get(key) is not None}
            saved.setdefault("edits", [])
        except (ProtocolError, TypeError, LookupError, ValueError, AttributeError):
            fits = False
        if not fits:
            raise SnapshotError(f"This is no state of {identity}. Use what CloneState returned.")
        self._last_read = state, saved
        return saved

    def check(self, saved: Saved, permissions: Permissions) -> None:
        """Refuse a state that cannot be restored exactly, or uses forbidden options or names."""
        if not permissions.trusting:  # Only a daemon takes the time to go through the whole log.
            episode = saved if saved["format"] == format1.FORMAT else saved.get("episode", {})
            permissions.check_options(episode.get("options") or ())
            logs = (self._backend.log.read(episode.get(key)) for key in ("earlier", "events"))
            for event in itertools.chain(map(Edit.from_blob, saved["edits"]), *logs):
                if type(event) is Edit:
                    permissions.check_attribute(event.name)
                elif type(event) is episode_log.Start:
                    permissions.check_options(event.options or ())
        if "lost" in saved:
            raise SnapshotError(f"This env cannot be restored exactly: {saved['lost']}")
        if "state" in saved and (missing := self.tracker.missing_layers(saved["state"])):
            raise SnapshotError(
                f"Only one of this env and the snapshot's has the wrappers {missing}. Make the env "
                "as the snapshot's was made."
            )

    def check_neighbors(self, states: list[Saved]) -> None:
        """Refuse a restore that conflicts with other envs over shared globals.

        The envs of one worker ("neighbors") share module and class globals. So restoring one env's
        globals could change its neighbors' future, and its own future may depend on its neighbors.
        `states` are all the states that one request restores.
        """
        current = [each for each in states if "state" in each]
        envs = self._backend.envs_in_worker
        same_envs_per_worker = all(each.get("envs", envs) == envs for each in current)
        if envs == 1 and same_envs_per_worker:
            return
        found = [self.tracker.conflicts(each["state"], each["changed_globals"]) for each in current]
        is_whole_worker = len(current) == envs and same_envs_per_worker
        if any(found) and not (is_whole_worker and all(each == found[0] for each in found)):
            raise SnapshotError(
                f"The envs of a worker share {min(key for each in found for key in each)}, so they "
                "can only be restored together, from one moment and with the same "
                "envs_per_worker. Use envs_per_worker=1, or keep that state in the env."
            )

    def needs_new_env(self, saved: Saved) -> bool:
        """Say whether to rebuild the env, because a restore cannot undo edits or a first reset."""
        backend = self._backend
        if saved["format"] == format1.FORMAT:
            return bool(backend.edits)
        undoes_reset = backend.has_episode and not saved["has_episode"]
        return undoes_reset or bool("native" in saved and backend.edits and not saved["edits"])

    def restore(self, saved: Saved) -> None:
        backend, replay_matched = self._backend, True
        self._last_read = None, {}
        self.tracker.read_at_next_reset()
        if saved["format"] == format1.FORMAT:
            format1.restore(backend, saved, self._native, self._may_set)
            return
        edits = [*map(Edit.from_blob, saved["edits"])]
        if backend.is_new and saved["has_episode"]:
            if "native" in saved or _starts_unseeded(backend, saved["episode"]):
                backend.begin(0, None)  # Envs expect their first reset to have a seed.
            backend.redo(edits)  # A daemon may allow a method, but not the attributes that it sets.
        if self._native is not None and "native" in saved:
            self.tracker.skipped = [] if edits else [self._native]
            self.tracker.load(saved["state"], check=False)
            self._native.restore_state(saved["native"])
        else:
            replay_matched = self._replay(saved)
        if differences := self._without_cloneable_paths(self.tracker.load(saved["state"]), saved):
            raise NotDeterministicError(
                f"This env cannot be restored exactly: {self._explain(differences)}"
            )
        if not replay_matched and _replay_must_match(saved):
            raise NotDeterministicError(
                "This env cannot be restored exactly: a replay from its saved state gave other "
                "results, so they depend on something that a snapshot does not hold, such as the "
                "order of a set, an image, or a library's globals. Keep that in lists or arrays, "
                "or derive the env from envwire.CloneableEnv."
            )
        self.tracker.read_at_next_reset()
        self.tracker.accept_globals(saved["changed_globals"])
        backend.load_progress(saved)
        backend.edits = {edit.name: edit for edit in edits}

    def _replay(self, saved: Saved) -> bool:
        """Replay the saved episode log, and return whether that gave the saved results."""
        backend = self._backend

        def replay() -> int | None:
            """Replay once. Return the checksum of the results, or None if the replay raised."""
            with (
                self.tracker.replaying(saved["start_state"], saved["state"]),
                contextlib.suppress(Exception),  # If the replay diverges, an action may be illegal.
            ):
                return backend.replay(saved["episode"], saved["has_episode"])
            return None

        check = replay()
        replay_matched = check == saved["check"] or not saved["has_episode"]
        if not replay_matched and (saved["needs_replay"] or replay() != check):
            unwritten = self.tracker.load(saved["start_state"] or saved["state"])
            hint = f" Or the cause is that {self._explain(unwritten)}" if unwritten else ""
            raise NotDeterministicError(
                f"{backend.description.name} is not deterministic: replaying the episode from its "
                "state and actions led elsewhere. Draw all its randomness from np_random or "
                "another seeded generator, and not from the clock or the system; or derive it from "
                f"envwire.CloneableEnv.{hint}"
            )
        if saved["needs_replay"] and saved["has_episode"] and (old := self.tracker.outlived()):
            raise NotDeterministicError(
                f"This env cannot be restored exactly: {tracker.explain_outlived(old)}"
            )
        backend.log.load(saved["episode"])
        return replay_matched

    def _without_cloneable_paths(self, paths: list[str], saved: Saved) -> list[str]:
        """Drop the paths within a CloneableEnv, whose `restore_state` is responsible for them."""
        if "native" not in saved or self.tracker.skipped:
            return paths
        core = type(self._core).__name__
        edited = {f"{core}.{Edit.from_blob(blob).name}" for blob in saved["edits"]}
        cloneable = (f"{core}.", "class ", "module ")
        return [path for path in paths if path in edited or not path.startswith(cloneable)]

    def _explain(self, paths: list[str]) -> str:
        denied = [path for path in paths if not self.tracker.is_allowed(path)]
        if not denied:
            return tracker.explain_difference(paths[0])
        names = sorted({path.rpartition(".")[2] for path in denied})[:8]
        return (
            f"{denied[0]} differs, and this daemon does not carry it. Have its operator pass "
            f"--allow-state, or list {names} with --allow-attribute."
        )


def _starts_unseeded(backend: GymBackend, episode: Saved) -> bool:
    first = next(backend.log.read(episode["earlier"]), None)
    return (first.seed if type(first) is episode_log.Start else episode["seed"]) is None


def _replay_must_match(saved: Saved) -> bool:
    """Return whether the snapshot has all of the episode's inputs, so a replay must match it."""
    has_neighbors = saved.get("envs", 1) > 1  # Other envs may have changed its globals.
    has_actions = saved["episode"]["events"] is not None
    return saved["start_state"] is not None and has_actions and not has_neighbors
