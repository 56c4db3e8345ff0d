"""What a restore replays: an episode's start and actions, and sometimes the episodes before it."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from envwire.protocol import ragged, spaces, values
from envwire.workers.backends.gym.edits import Edit
from envwire.workers.backends.gym.state import generators

MAX_LOG_BYTES = 1 << 20
INCOMPLETE = (
    f"only a replay can rebuild it, and its episode's log is past the cap of {MAX_LOG_BYTES:,} "
    "bytes or has a call with objects. Reset the env, or derive it from envwire.CloneableEnv."
)
_MAX_EARLIER_BYTES = 1 << 18
_STEP, _RESEED, _EDIT, _RESET = range(4)
_FLOATS = 0x80


class Start(NamedTuple):
    """The arguments of an earlier episode's reset."""

    seed: int | None
    options: dict[str, Any] | None


def random_state(env: gymnasium.Env[Any, Any]) -> Any:
    random: Any = env.unwrapped.np_random
    if isinstance(random, np.random.RandomState):  # As envs written for Gym may have.
        return random.get_state(legacy=False)
    return random.bit_generator.state


def dump_random_state(state: Any) -> str:
    """Return a generator's state as JSON, since its integers are too wide for msgpack."""
    return json.dumps(state, default=np.ndarray.tolist)


def load_random_state(env: gymnasium.Env[Any, Any], text: str) -> None:
    random: Any = env.unwrapped.np_random
    generators.check_position(state := json.loads(text))
    if isinstance(random, np.random.RandomState):
        random.set_state(state)
    else:
        random.bit_generator.state = state


def seed_random(env: gymnasium.Env[Any, Any], seed: int) -> None:
    """Reseed `np_random` in place, because other objects may hold a reference to it."""
    random: Any = env.unwrapped.np_random
    if isinstance(random, np.random.RandomState):
        random.seed([seed & 0xFFFFFFFF, seed >> 32])
    else:
        random.bit_generator.state = type(random.bit_generator)(seed).state


class EpisodeLog:
    """Records the steps, reseeds and edits of an episode as a byte string of events.

    Each event is a tag byte and a body. The body of _STEP is an action, and the body of _RESEED is
    a u64 seed. _EDIT and _RESET have a u64 size and a blob of that size. The blob holds an `Edit`,
    or for _RESET the `Start` of an earlier episode.

    An action is stored leaf by leaf: one byte for the dtype's item size, then the raw bytes. The
    flag _FLOATS is added to the size if a Box of integers was given floats. A leaf of no fixed size
    is serialized as `ragged` describes.
    """

    def __init__(self, action_space: spaces.Space) -> None:
        self._leaves = spaces.leaves(action_space)
        boxes = [leaf for leaf in self._leaves if isinstance(leaf, gymnasium.spaces.Box)]
        has_integer_box = any(np.dtype(box.dtype).kind != "f" for box in boxes)
        self._is_simple = not (has_integer_box or ragged.has_any(action_space))
        self._earlier = bytearray()
        self.begin(None, None, None, 0)

    @property
    def is_complete(self) -> bool:
        return self._has_all_edits and len(self._events) <= MAX_LOG_BYTES

    @property
    def has_room(self) -> bool:
        """Whether the log can keep this episode when the next one begins."""
        return self.is_complete and len(self._earlier) + len(self._events) <= _MAX_EARLIER_BYTES

    def keep_episode(self) -> None:
        """Add this episode to the earlier ones, before the next one begins."""
        self._earlier += _sized(_RESET, values.to_blob(list(self._start[:2]))) + self._events

    def drop_earlier(self) -> None:
        self._earlier.clear()

    def begin(
        self, seed: int | None, options: dict[str, Any] | None, random: Any, check_before: int
    ) -> None:
        """Start the log of a new episode.

        For a reset without a seed, `random` is the state of `np_random` before the reset, and
        `check_before` is the previous episode's checksum. With a seed, they are None and 0.
        """
        self._start = (seed, options, random, check_before)
        self._events, self._has_all_edits = bytearray(), True

    def step(self, parts: tuple[Any, ...]) -> None:
        events = self._events
        if len(events) <= MAX_LOG_BYTES:
            events.append(_STEP)
            for index, part in enumerate(parts):
                size = part.itemsize  # The env gets floats in the caller's precision.
                if not self._is_simple:
                    if not spaces.is_array(leaf := self._leaves[index]):
                        part = ragged.without_padding(part)
                    elif part.dtype.kind != np.dtype(leaf.dtype).kind:
                        size += _FLOATS
                events.append(size)
                events.extend(part)  # For a numpy scalar, this is faster than `tobytes`.

    def reseed(self, seed: int) -> None:
        self._events += bytes([_RESEED]) + seed.to_bytes(8, "little")

    def edit(self, edit: Edit) -> None:
        if (blob := edit.to_blob()) is None:
            self._has_all_edits = False
        elif len(self._events) <= MAX_LOG_BYTES:
            self._events += _sized(_EDIT, blob)

    def dump(self) -> dict[str, Any]:
        """Return the log for a snapshot. An incomplete log is saved without its events."""
        seed, options, random, check_before = self._start
        return {
            "seed": seed,
            "options": options,
            "random": dump_random_state(random),
            "check_before": check_before,
            "events": np.frombuffer(bytes(self._events), np.uint8) if self.is_complete else None,
            "earlier": np.frombuffer(bytes(self._earlier), np.uint8),
        }

    def load(self, saved: dict[str, Any]) -> None:
        random = json.loads(saved["random"])
        self.begin(saved["seed"], saved["options"], random, saved["check_before"])
        self._has_all_edits = saved["events"] is not None
        self._events += saved["events"].tobytes() if self._has_all_edits else b""
        self._earlier = bytearray(saved["earlier"].tobytes())

    def read(self, saved: np.ndarray | None) -> Iterator[int | Edit | Start | tuple[Any, ...]]:
        """Yield each saved event: a new seed, an edit, a reset, or the parts of an action."""
        events, at = b"" if saved is None else saved.tobytes(), 0
        while at < len(events):
            tag, at = events[at], at + 1
            if tag != _STEP:
                number, at = int.from_bytes(events[at : at + 8], "little"), at + 8
                if tag == _RESEED:
                    yield number
                else:
                    blob, at = events[at : at + number], at + number
                    yield Edit.from_blob(blob) if tag == _EDIT else Start(*values.from_blob(blob))
                continue
            parts = []
            for leaf in self._leaves:
                if spaces.is_array(leaf):
                    kind = "f" if events[at] & _FLOATS else np.dtype(leaf.dtype).kind
                    dtype, shape = np.dtype(f"<{kind}{events[at] % _FLOATS}"), leaf.shape or ()
                    part = np.frombuffer(events, dtype, math.prod(shape), at + 1).reshape(shape)
                else:
                    part = ragged.without_padding(np.frombuffer(events, np.uint8, offset=at + 1))
                parts.append(part.copy()[()])
                at += 1 + part.nbytes
            yield tuple(parts)


def _sized(tag: int, blob: bytes) -> bytes:
    return bytes([tag]) + len(blob).to_bytes(8, "little") + blob
