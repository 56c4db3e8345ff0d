"""An episode as its start and its actions: the snapshot of an env that cannot save itself."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np

from envwire.protocol import spaces
from envwire.protocol.errors import SnapshotError

MAX_LOG_BYTES = 1 << 20
_STEP, _RESEED, _EDIT = 0, 1, 2
_FLOATS = 0x80


def random_state(env: gymnasium.Env[Any, Any]) -> Any:
    random: Any = env.unwrapped.np_random
    if isinstance(random, np.random.RandomState):  # As envs written for Gym may have.
        return random.get_state(legacy=False)
    return random.bit_generator.state


def dump_random_state(state: Any) -> str:
    """JSON, because the state holds integers wider than msgpack's."""
    return json.dumps(state, default=np.ndarray.tolist)


def load_random_state(env: gymnasium.Env[Any, Any], text: str) -> None:
    random: Any = env.unwrapped.np_random
    if isinstance(random, np.random.RandomState):
        random.set_state(json.loads(text))
    else:
        random.bit_generator.state = json.loads(text)


def seed_random(env: gymnasium.Env[Any, Any], seed: int) -> None:
    """Work in place: an env may have handed its generator to other objects."""
    random: Any = env.unwrapped.np_random
    if isinstance(random, np.random.RandomState):
        random.seed([seed & 0xFFFFFFFF, seed >> 32])
    else:
        random.bit_generator.state = type(random.bit_generator)(seed).state


class EpisodeLog:
    """Each event is a tag byte, then an action, a u64 seed, or an edit after its u64 size.

    An action is, for each leaf, its item size in one byte and its raw bytes. The size has _FLOATS
    added if a Box of integers was given floats.
    """

    def __init__(self, action_space: spaces.Space) -> None:
        self._leaves = spaces.leaves(action_space)
        boxes = [leaf for leaf in self._leaves if isinstance(leaf, gymnasium.spaces.Box)]
        self._has_integer_box = any(np.dtype(box.dtype).kind != "f" for box in boxes)
        self.begin(None, None, None)

    def begin(self, seed: int | None, options: dict[str, Any] | None, random: Any) -> None:
        self._start = (seed, options, random)
        self._events = bytearray()

    def step(self, parts: tuple[Any, ...]) -> None:
        events = self._events
        if len(events) <= MAX_LOG_BYTES:
            events.append(_STEP)
            for index, part in enumerate(parts):
                size = part.itemsize  # Floats reach the env as wide as they were given.
                if self._has_integer_box and part.dtype.kind != self._leaves[index].dtype.kind:  # type: ignore[union-attr]
                    size += _FLOATS
                events.append(size)
                events.extend(part)  # Through the buffer protocol, which a scalar serves fastest.

    def reseed(self, seed: int) -> None:
        self._events += bytes([_RESEED]) + seed.to_bytes(8, "little")

    def edit(self, edit: bytes) -> None:
        if len(self._events) <= MAX_LOG_BYTES:
            self._events += bytes([_EDIT]) + len(edit).to_bytes(8, "little") + edit

    def dump(self) -> dict[str, Any]:
        if len(self._events) > MAX_LOG_BYTES:
            raise SnapshotError(
                f"This episode's action log is past its cap of {MAX_LOG_BYTES:,} bytes. Reset the "
                "env, or derive it from envwire.CloneableEnv."
            )
        seed, options, random = self._start
        return {
            "seed": seed,
            "options": options,
            "random": dump_random_state(random),
            "events": np.frombuffer(bytes(self._events), np.uint8),
        }

    def read(self, events: bytes) -> Iterator[int | bytes | tuple[Any, ...]]:
        """Yield each event: a new seed, an edit, or the parts of an action."""
        at = 0
        while at < len(events):
            tag, at = events[at], at + 1
            if tag != _STEP:
                number, at = int.from_bytes(events[at : at + 8], "little"), at + 8
                yield number if tag == _RESEED else events[at : at + number]
                at += number * (tag != _RESEED)
                continue
            parts = []
            for leaf in self._leaves:
                kind = "f" if events[at] & _FLOATS else np.dtype(leaf.dtype).kind
                dtype, shape = np.dtype(f"<{kind}{events[at] % _FLOATS}"), leaf.shape or ()
                part = np.frombuffer(events, dtype, math.prod(shape), at + 1)
                parts.append(part.reshape(shape).copy()[()])
                at += 1 + part.nbytes
            yield tuple(parts)
