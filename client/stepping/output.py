"""Writes rows of the env state to the arrays that a call returns, in any layout."""

from __future__ import annotations

import dataclasses
import hashlib
import operator
from typing import Any

import numpy as np
from gymnasium import spaces as gym_spaces

from envwire.client.state.env_state import Arrays, Index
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


@dataclasses.dataclass(slots=True)
class Target:
    """Where one call's results go."""

    layout: Layout
    arrays: Arrays
    fresh: bool  # Whether the caller may keep what is returned.
    observed: bool = False  # Whether the observation is there already.
    history: Arrays | None = None  # To be shown in place of the env state's.


class Output:
    def __init__(self, core: PoolCore) -> None:
        state, pipeline = core.state, core.pipeline
        layout, copy = core.settings.layout, core.settings.copy
        declared = core.engine.schema.declared_observation_space
        # The declared observation space, if it has parts that rows hold as bytes.
        self._shown = shown = declared if ragged.has_any(declared) else None
        self.overflows = 0
        self.keeps_infos_apart = False  # For adapters that return each env's as it is.
        self.clashes: set[Any] = set()  # Of envs' info keys with ours, which have been told.
        self.state, self.pipeline = state, pipeline
        self._layout, self._copy = layout, copy
        self._space = pipeline.observations.space
        self._leaves = spaces.leaves(self._space)
        self._obs_names = rows.observation_names(self._space)
        self._slots = np.arange(state.count)
        self._shapes: dict[tuple[Layout, int], Shapes] = {}
        self._reused: dict[Any, np.ndarray] = {}
        self._whole = self._shapes_for(layout, state.count)
        self.lends = copy and layout.obs == "native"  # Whether results can be batches of the ring.
        self.observation_space = self._space if shown is None else shown
        if layout.obs == "int16":
            self.observation_space = spaces.with_leaves(self._space, _narrowed)

    def buffers(self, layout: Layout | None, count: int) -> Buffers:
        layout = self._checked(layout)
        arrays = {name: np.zeros(*form) for name, form in self._shapes_for(layout, count).items()}
        obs = spaces.join(self._space, (arrays.pop(name) for name in self._obs_names))
        return Buffers(layout=layout, obs=obs, **arrays)

    def target(self, out: Any, count: int) -> Target:
        """Check the caller's arrays, and complete them with our own."""
        if out is None and self._copy and count == self.state.count:
            arrays = {name: np.empty(*form) for name, form in self._whole.items()}
            return Target(self._layout, arrays, True)
        if out is None:
            layout, given = self._layout, {}
        else:
            buffers = out if isinstance(out, Buffers) else Buffers(obs=out)
            layout = self._checked(buffers.layout)
            given = self._given(buffers, self._shapes_for(layout, count))
        shapes = self._shapes_for(layout, count)
        if fresh := out is None and self._copy:
            arrays = {name: np.empty(*form) for name, form in shapes.items()}
        else:
            arrays = {n: given[n] if n in given else self.reuse(n, *f) for n, f in shapes.items()}
        return Target(layout, arrays, fresh)

    def with_batch(self, target: Target | None, count: int, batch: Batch | None) -> Target:
        """Return `target`, or one of our own, with the observation of a batch that is filled."""
        if batch is None or not batch.filled:
            return target or self.target(None, count)
        if target is not None:
            given = [target.arrays[name] for name in self._obs_names]
            target.observed = all(map(operator.is_, given, batch.leaves))
            return target
        arrays = dict(zip(self._obs_names, batch.leaves, strict=True))
        for name, form in self._shapes_for(self._layout, count).items():
            if name not in arrays:
                arrays[name] = np.empty(*form)
        return Target(self._layout, arrays, True, True)

    def refresh(self, target: Target, rows: np.ndarray, at: np.ndarray) -> None:
        """Show in these rows what their envs have come to since the batch was filled."""
        if target.observed:
            shapes = self._shapes_for(target.layout, len(at))
            leaves = [np.empty(*shapes[name]) for name in self._obs_names]
            self._observe(at, leaves, target.layout)
            for name, leaf in zip(self._obs_names, leaves, strict=True):
                target.arrays[name][rows] = leaf

    def reuse(self, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
        """Return the pool's own array for `name`, which the next call overwrites."""
        key = (name, shape[1:], dtype)
        if key not in self._reused or len(self._reused[key]) < shape[0]:
            self._reused[key] = np.zeros(shape, dtype)
        return self._reused[key][: shape[0]]

    def write_transition(self, at: Index, target: Target) -> None:
        for name in ("reward", "terminated", "truncated", "error_code"):
            target.arrays[name][:] = self.state.arrays[name][at]

    def write_observation(self, at: Index, target: Target) -> Any:
        """Write everything that belongs to the observation, and return the observation."""
        arrays, layout = target.arrays, target.layout
        leaves = [arrays[name] for name in self._obs_names]
        if not target.observed:
            self._observe(at, leaves, layout, target.history)
        if layout.legal != "none":
            self._write_legal(at, arrays)
        if layout.debug:
            state = self.state.arrays | (target.history or {})
            slots = self._slots[at].tolist()
            arrays["fingerprint"][:] = [self._fingerprint(state, slot) for slot in slots]
        return spaces.join(self._space, iter(self._read(leaves)))

    def _read(self, leaves: list[np.ndarray]) -> list[Any]:
        if self._shown is None:
            return leaves
        return [*map(ragged.read, spaces.leaves(self._shown), leaves)]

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
            self.reuse(f"wide{index}", leaf.shape, np.dtype(space.dtype))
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
        pipeline, count = self.pipeline, len(arrays["reward"])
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
