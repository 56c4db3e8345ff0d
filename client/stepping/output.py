"""Provides the arrays that a call returns, and writes observations to them in any layout."""

from __future__ import annotations

import dataclasses
import hashlib
from typing import Any

import numpy as np
from gymnasium import spaces as gym_spaces

from envwire.client.state.env_state import Arrays, Index
from envwire.client.state.followers import EpisodeFlags
from envwire.client.state.layout import Buffers, Layout
from envwire.client.stepping.core import PoolCore
from envwire.protocol import ragged, rows, spaces
from envwire.protocol.errors import UsageError, UsageTypeError
from envwire.steppath.ring import Batch

Shapes = dict[str, tuple[tuple[int, ...], np.dtype[Any]]]
_INT16 = np.iinfo(np.int16)
_NAMED = [
    field.name for field in dataclasses.fields(Buffers) if field.name not in ("layout", "obs")
]


# Arrays that are indexed by slot, each with its key in `info` and the key of its mask.
Columns = list[tuple[str, str, np.ndarray]]


def columns_of(arrays: Arrays) -> Columns:
    return [(name, "_" + name, array) for name, array in arrays.items()]


@dataclasses.dataclass(slots=True)
class Target:
    """Where one call's results go."""

    layout: Layout
    leaves: list[np.ndarray]  # The observation's arrays.
    arrays: Arrays  # The layout's other arrays, as far as they exist yet.
    is_fresh: bool  # True if the caller may keep the results, so that no array can be reused.
    observed: bool = False  # Whether `leaves` already hold the observation.
    history: Arrays | None = None  # To be shown in place of the env state's history.


class Output:
    """What the results of all calls of one pool have in common.

    Attributes:
        lends: Whether an observation can be returned as a batch of the ring.
        keeps_infos_apart: Set by adapters that return each env's info unbatched.
        clashes: The keys of the envs' infos that have been reported to collide with the pool's.
        overflows: How many values `Layout(obs="int16")` has clipped.
    """

    def __init__(self, core: PoolCore) -> None:
        self.state, self.pipeline = state, pipeline = core.state, core.pipeline
        self._layout, self._copy = layout, copy = core.settings.layout, core.settings.copy
        self.infos, self.has_env_infos = (
            core.engine.infos,
            not core.engine.workers[0].has_atari_envs,
        )
        declared = core.engine.schema.declared_observation_space
        # The declared observation space, if it has parts that rows hold as bytes.
        self._shown = shown = declared if ragged.has_any(declared) else None
        self._shown_leaves = spaces.leaves(declared)
        self.overflows, self.keeps_infos_apart = 0, False
        self.clashes: set[Any] = set()
        self.all_true = np.ones(state.count, np.bool_)
        outcome = ("reward", "terminated", "truncated")
        self.outcome_columns = [(name, "_", state.arrays[name]) for name in outcome]
        transition = pipeline.transition_info() | {"error_code": state.error_code}
        self.transition_columns = columns_of(transition)
        self.state_columns = columns_of(pipeline.state_info())
        if core.settings.episode_flags:
            core.episodes.followers.append(flags := EpisodeFlags(state))
            self.transition_columns += columns_of(flags.transition_info)
            self.state_columns += columns_of(flags.state_info)
        self._space = pipeline.observations.space
        self._leaves = spaces.leaves(self._space)
        self._is_one_array = shown is None and spaces.is_array(self._space)
        self._obs_names = rows.observation_names(self._space)
        self._slots = np.arange(state.count)
        self._shapes: dict[tuple[Layout, int], Shapes] = {}
        self._reused: dict[Any, np.ndarray] = {}
        standard = (*self._obs_names, *outcome, "error_code")
        self._extras = [n for n in self._shapes_for(layout, state.count) if n not in standard]
        self.lends = copy and layout.obs == "native"
        self.observation_space = self._space if shown is None else shown
        if layout.obs == "int16":
            self.observation_space = spaces.with_leaves(self._space, _narrowed)

    def buffers(self, layout: Layout | None, count: int) -> Buffers:
        layout = self._checked(layout)
        arrays = {name: np.zeros(*form) for name, form in self._shapes_for(layout, count).items()}
        obs = spaces.join(self._space, (arrays.pop(name) for name in self._obs_names))
        return Buffers(layout=layout, obs=obs, **arrays)

    def target(self, out: Any, count: int, batch: Batch | None = None) -> Target:
        """Check the caller's arrays `out`, and complete them with the pool's.

        Without `out`, the observation goes to `batch` if there is one.
        """
        if out is None and self._copy:
            if batch is not None and not self._extras:
                return Target(self._layout, batch.leaves, {}, True)
            shapes = self._shapes_for(self._layout, count)
            leaves = batch.leaves if batch else [np.empty(*shapes[n]) for n in self._obs_names]
            return Target(
                self._layout, leaves, {n: np.empty(*shapes[n]) for n in self._extras}, True
            )
        layout, given = self._layout, {}
        if out is not None:
            buffers = out if isinstance(out, Buffers) else Buffers(obs=out)
            layout = self._checked(buffers.layout)
            given = self._given(buffers, self._shapes_for(layout, count))
        shapes = self._shapes_for(layout, count)
        arrays = {n: given[n] if n in given else self._reuse(n, *f) for n, f in shapes.items()}
        return Target(layout, [arrays.pop(name) for name in self._obs_names], arrays, False)

    def array(self, target: Target, name: str, values: np.ndarray, count: int) -> np.ndarray:
        """Return the first `count` values, copied to the target's array for `name`."""
        if target.is_fresh:
            return values[:count].copy()
        if (array := target.arrays.get(name)) is None:
            array = self._reuse(name, (count, *values.shape[1:]), values.dtype)
        array[:] = values[:count]
        return array

    def refresh(self, target: Target, rows: np.ndarray, at: np.ndarray) -> None:
        """Write the observations of the envs `at` to these rows again, as they have changed."""
        if target.observed:
            leaves = [np.empty((len(at), *leaf.shape[1:]), leaf.dtype) for leaf in target.leaves]
            self._observe(at, leaves, target.layout)
            for leaf, changed in zip(target.leaves, leaves, strict=True):
                leaf[rows] = changed

    def _reuse(self, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
        """Return the pool's own array for `name`, which the next call overwrites."""
        key = (name, shape[1:], dtype)
        if key not in self._reused or len(self._reused[key]) < shape[0]:
            self._reused[key] = np.zeros(shape, dtype)
        return self._reused[key][: shape[0]]

    def write_observation(self, at: Index, target: Target) -> Any:
        """Write the observation, its legal actions and its fingerprint. Return the observation."""
        arrays, layout, leaves = target.arrays, target.layout, target.leaves
        if not target.observed:
            self._observe(at, leaves, layout, target.history)
        if layout.legal != "none":
            self._write_legal(at, arrays)
        if layout.debug:
            state = self.state.arrays | (target.history or {})
            slots = self._slots[at].tolist()
            arrays["fingerprint"][:] = [self._fingerprint(state, slot) for slot in slots]
        return (
            leaves[0] if self._is_one_array else spaces.join(self._space, iter(self._read(leaves)))
        )

    def _read(self, leaves: list[np.ndarray]) -> list[Any]:
        """Decode the leaves that have no fixed size."""
        if self._shown is None:
            return leaves
        return [*map(ragged.read, self._shown_leaves, leaves)]

    def observation_of(self, slot: int, layout: Layout) -> Any:
        """Return one env's observation in arrays of its own."""
        shapes = self._shapes_for(layout, 1)
        leaves = [np.empty(*shapes[name]) for name in self._obs_names]
        self._observe(slice(slot, slot + 1), leaves, layout)
        return spaces.join(self._space, (leaf[0] for leaf in self._read(leaves)))

    def _observe(
        self, at: Index, leaves: list[np.ndarray], layout: Layout, history: Arrays | None = None
    ) -> None:
        if layout.obs == "native":
            self.pipeline.observations.write(at, leaves, history)
            return
        wide = [
            self._reuse(f"wide{index}", leaf.shape, np.dtype(space.dtype))
            for index, (leaf, space) in enumerate(zip(leaves, self._leaves, strict=True))
        ]
        self.pipeline.observations.write(at, wide, history)
        for leaf, values in zip(leaves, wide, strict=True):
            if values.size and (values.min() < _INT16.min or values.max() > _INT16.max):
                outside = (values < _INT16.min) | (values > _INT16.max)
                self.overflows += int(np.count_nonzero(outside))
                np.clip(values, max(_INT16.min, np.iinfo(values.dtype).min), _INT16.max, out=values)
            np.copyto(leaf, values, casting="unsafe")

    def _write_legal(self, at: Index, arrays: Arrays) -> None:
        pipeline, count = self.pipeline, len(self._slots[at])
        actions = rows.masked_actions(pipeline.actions.space)
        legal = pipeline.observations.mask
        mask = np.broadcast_to(True, (count, actions)) if legal is None else legal[at]
        if "legal_mask" in arrays:
            arrays["legal_mask"][:] = mask
            return
        places, ids = np.nonzero(mask)
        arrays["legal_ids"][: len(ids)] = ids + getattr(pipeline.actions.space, "start", 0)
        arrays["legal_offsets"][:] = np.searchsorted(places, np.arange(count + 1))
        if "legal_meta" in arrays and (meta := pipeline.observations.action_meta) is not None:
            arrays["legal_meta"][: len(ids)] = meta[self._slots[at][places], ids]

    def _fingerprint(self, state: Arrays, slot: int) -> np.uint64:
        digest = hashlib.blake2b(self.pipeline.checks[slot].tobytes(), digest_size=8)
        for name in sorted(state):
            digest.update(state[name][slot].tobytes())
        return np.uint64(int.from_bytes(digest.digest(), "little"))

    def _checked(self, layout: Layout | None) -> Layout:
        if not isinstance(layout, Layout | None):
            raise UsageTypeError(f"layout must be an envwire.Layout, not {layout!r:.80}.")
        return layout or self._layout

    def _shapes_for(self, layout: Layout, count: int) -> Shapes:
        if (layout, count) not in self._shapes:
            forms = self._forms(layout, count)
            self._shapes[layout, count] = {n: (s, np.dtype(d)) for n, (s, d) in forms.items()}
        return self._shapes[layout, count]

    def _forms(self, layout: Layout, count: int) -> dict[str, tuple[tuple[int, ...], Any]]:
        if (narrow := layout.obs == "int16") and self._shown is not None:
            ragged.refuse(self._shown, "Layout(obs='int16')")
        if narrow and any(np.dtype(leaf.dtype).kind == "f" for leaf in self._leaves):
            raise UsageError("Only integer observations narrow to int16. Use Layout(obs='native').")
        forms: dict[str, tuple[tuple[int, ...], Any]] = {
            name: ((count, *(leaf.shape or ())), np.int16 if narrow else leaf.dtype)
            for name, leaf in zip(self._obs_names, self._leaves, strict=True)
        }
        forms |= {"reward": ((count,), np.float64), "error_code": ((count,), np.uint8)}
        forms |= {"terminated": ((count,), np.bool_), "truncated": ((count,), np.bool_)}
        actions = rows.masked_actions(self.pipeline.actions.space)
        meta = self.pipeline.observations.action_meta
        if layout.legal != "none" and not actions:
            raise UsageError(
                "Legal actions need a Discrete action space. Use Layout(legal='none')."
            )
        if layout.legal == "mask":
            forms["legal_mask"] = ((count, actions), np.bool_)
        elif layout.legal != "none":
            forms["legal_ids"] = ((count * actions,), np.int32)
            forms["legal_offsets"] = ((count + 1,), np.int32)
        if layout.legal == "ids_meta":
            if meta is None:
                raise UsageError("This env has no per-action metadata. Use Layout(legal='ids').")
            forms["legal_meta"] = ((count * actions, meta.shape[-1]), np.int32)
        if layout.debug:
            forms["fingerprint"] = ((count,), np.uint64)
        return forms

    def _given(self, buffers: Buffers, shapes: Shapes) -> Arrays:
        given = {name: array for name in _NAMED if (array := getattr(buffers, name)) is not None}
        if buffers.obs is not None:
            try:
                leaves = spaces.split(self._space, buffers.obs)
                given.update(zip(self._obs_names, leaves, strict=True))
            except (TypeError, ValueError, LookupError):
                raise UsageTypeError(f"out.obs must be nested like {self._space}.") from None
        for name, array in given.items():
            if name not in shapes:
                raise UsageError(f"out.{name} is not part of this layout. Set out.layout to match.")
            shape, dtype = shapes[name]
            if not (
                isinstance(array, np.ndarray)
                and array.shape == shape
                and (array.dtype == dtype or (name == "reward" and array.dtype == np.float32))
                and array.flags.c_contiguous
                and array.flags.writeable
            ):
                kind = getattr(array, "dtype", type(array).__name__)
                found = f"{kind} {getattr(array, 'shape', '')}"
                raise UsageError(
                    f"out.{name.rstrip('0123456789')} must be a writable, contiguous numpy array "
                    f"of {dtype} {shape}, not {found}. pool.buffers(rows=...) makes some."
                )
        return given


def _narrowed(space: spaces.Space) -> spaces.Space:
    bounds = (space.low, space.high) if isinstance(space, gym_spaces.Box) else (-np.inf, np.inf)
    clipped = (np.clip(np.asarray(end, float), _INT16.min, _INT16.max) for end in bounds)
    low, high = (np.full(space.shape or (), end, np.int16) for end in clipped)
    return gym_spaces.Box(low, high, dtype=np.int16)
