"""Reads and sets the state of a numpy, Python or torch random generator, as a packed tree."""

from __future__ import annotations

import array
import random
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from envwire.workers.backends.gym.state import trees
from envwire.workers.backends.gym.state.known_types import name_of

_BIT_GENERATORS: dict[str, Callable[[], np.random.BitGenerator]] = {
    name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
}


def global_generators() -> dict[str, Any]:
    """Return the generators behind `np.random.rand()`, `random.random()` and `torch.rand()`."""
    found = {"numpy": np.random.rand.__self__, "random": random.random.__self__}  # type: ignore[attr-defined]
    if torch := sys.modules.get("torch"):
        found["torch"] = torch.default_generator
    return found


def is_generator(kind: type) -> bool:
    if issubclass(kind, np.random.Generator | np.random.RandomState | np.random.BitGenerator):
        return True
    if issubclass(kind, random.Random):
        return not issubclass(kind, random.SystemRandom)
    return name_of(kind) == "torch._C.Generator"


def class_of(generator: Any) -> str:
    """Return a generator's kind, such as "Generator:PCG64". `new` takes this string."""
    inner = generator.bit_generator if isinstance(generator, np.random.Generator) else generator
    return f"{type(generator).__name__}:{type(inner).__name__}"


def new(kind: str) -> Any:
    """Return an unseeded generator. Raises LookupError for a kind that is not built in."""
    outer, _, inner = kind.partition(":")
    if outer in ("Random", "RandomState"):
        return random.Random() if outer == "Random" else np.random.RandomState()
    bits = _BIT_GENERATORS[inner]()
    return np.random.Generator(bits) if outer == "Generator" else bits


def state_of(generator: Any) -> bytes:
    state: Any
    if isinstance(generator, np.random.RandomState):
        state = _without_arrays(generator.get_state(legacy=False))
    elif isinstance(generator, random.Random):
        version, words, gauss = random.Random.getstate(generator)
        state = [version, array.array("I", words).tobytes(), gauss]
    elif isinstance(generator, np.random.Generator | np.random.BitGenerator):
        bits: Any = getattr(generator, "bit_generator", generator)
        # The seed sequence decides what `spawn` gives.
        state = [*map(_without_arrays, (bits.state, getattr(bits.seed_seq, "state", None)))]
    else:
        state = generator.get_state().numpy().tobytes()
    return trees.pack(state)


def set_state(generator: Any, packed: bytes) -> None:
    """Set the state in place, because native code may hold a reference to the generator."""
    state = trees.unpack(packed)
    if isinstance(generator, np.random.RandomState):
        check_position(state)
        generator.set_state(_with_arrays(state))
    elif isinstance(generator, random.Random):
        random.Random.setstate(generator, (state[0], tuple(array.array("I", state[1])), state[2]))
    elif isinstance(generator, np.random.Generator | np.random.BitGenerator):
        bits: Any = getattr(generator, "bit_generator", generator)
        position, seeds = map(_with_arrays, state)
        check_position(position)
        bits.__setstate__((position, seeds and np.random.SeedSequence(**seeds)))
    else:
        generator.set_state(generator.get_state().new_tensor(list(state)))


def check_position(state: dict[str, Any]) -> None:
    """Refuse a numpy generator's state whose index would make numpy read outside its buffer."""
    if not (0 <= state["state"].get("pos", 0) <= 624 and 0 <= state.get("buffer_pos", 0) <= 4):
        raise ValueError("The random generator's position is out of range.")


def _without_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _without_arrays(each) for key, each in state.items()}
    if isinstance(state, np.ndarray):
        return {"dtype": state.dtype.str, "bytes": state.tobytes()}
    return np.asarray(state).tolist() if isinstance(state, np.generic | list | tuple) else state


def _with_arrays(state: Any) -> Any:
    if isinstance(state, dict) and "bytes" in state:
        return np.frombuffer(state["bytes"], state["dtype"])
    return {k: _with_arrays(v) for k, v in state.items()} if isinstance(state, dict) else state
