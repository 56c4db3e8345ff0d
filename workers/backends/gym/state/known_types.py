"""How snapshots treat other libraries' types. They are matched by name, to avoid importing them."""

from __future__ import annotations

import collections
import datetime
import decimal
import fractions
import functools
import itertools
import pathlib
import types
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from envwire.workers.backends.gym.state import trees

# Objects of these classes, or of any class under these modules, do not affect an env's results.
_IGNORED = (
    *("logging.", "typing.", "typing_extensions.", "_abc.", "__future__.", "types.GenericAlias"),
    *("types.UnionType", "_struct.", "_csv.writer", "_csv.Writer", "csv.DictWriter"),
    *("_thread.lock", "_thread.RLock", "tqdm.", "matplotlib.", "gymnasium.envs.registration."),
    *("pygame.surface.", "pygame.time.", "pygame.font.", "pygame.freetype.", "pygame.Clock"),
    "gymnasium.envs.mujoco.mujoco_rendering.",
    "stable_baselines3.common.monitor.ResultsWriter",
)
# Opaque types: their real state is not in their attributes, so it cannot be read or written.
_OPAQUE = (
    *("threading.Thread", "subprocess.", "multiprocessing.", "concurrent.", "socket."),
    *("ctypes.CDLL", "zmq.", "asyncio.", "builtins.generator", "pymunk."),
)
# Attributes that hold settings for drawing, the arguments of a constructor, or a cache.
IGNORED_ATTRIBUTES = frozenset(
    {"render_mode", "_ezpickle_args", "_ezpickle_kwargs", "_saved_kwargs", "_cached_spec"}
    | {"tile_cache", "_value2member_map_"}  # The caches of MiniGrid and of `enum`.
)
# Types that a restore may construct from stored `__reduce__` arguments: any arguments are safe.
REBUILDABLE = (
    *(complex, range, slice, bytearray, itertools.count, decimal.Decimal, fractions.Fraction),
    *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta, datetime.timezone),
    *(pathlib.PosixPath, pathlib.PurePosixPath),
)
MUTABLE = (bytearray, itertools.count)  # Among the REBUILDABLE types.
COLLECTIONS = (dict, list, tuple, set, frozenset, collections.deque)

_T = TypeVar("_T")
_HEAP_TYPE = 1 << 9  # Set in the `__flags__` of any class that a `class` statement has made.
_POINTER_BYTES = 8
_MUJOCO_ASSETS = ("mesh_", "tex_", "bvh_", "skin_", "flex_", "oct_")  # Large, and read-only.


def per_type(function: Callable[[type], _T]) -> Callable[[type], _T]:
    """`functools.cache`, retyped because mypy rejects a class argument as unhashable."""
    return functools.cache(function)


def name_of(kind: Any) -> str:
    """Return the full name of a class or a function."""
    return f"{getattr(kind, '__module__', '')}.{getattr(kind, '__qualname__', kind.__name__)}"


def is_ignored_type(kind: type) -> bool:
    # Users' classes often derive from typing.Generic, so a base class in `typing` does not count.
    bases = (
        name_of(base)
        for base in kind.__mro__
        if base is kind or not name_of(base).startswith("typing.")
    )
    is_geometry = name_of(kind) == "matplotlib.path.Path"  # Envs test for collisions with it.
    return not is_geometry and any(name.startswith(_IGNORED) for name in bases)


def is_opaque_type(kind: type) -> bool:
    return any(name_of(base).startswith(_OPAQUE) for base in kind.__mro__)


@per_type
def slots_of(kind: type) -> tuple[str, ...]:
    members = (
        each for base in kind.__mro__ if "__slots__" in vars(base) for each in vars(base).values()
    )
    return tuple(each.__name__ for each in members if type(each) is types.MemberDescriptorType)


def is_pure_python(kind: type) -> bool:
    """Say whether an instance keeps all its state in Python attributes, and none in C fields."""

    class Empty:
        pass

    for base in kind.__mro__[:-1]:
        is_compiled = isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
        if name_of(base) != "typing.Generic" and (is_compiled or not base.__flags__ & _HEAP_TYPE):
            return kind is types.SimpleNamespace
    return kind.__basicsize__ <= Empty.__basicsize__ + _POINTER_BYTES * len(slots_of(kind))


@per_type
def defines_its_state(kind: type) -> bool:
    """Say whether a class customizes its pickling. Such a pickle leaves out the class's caches."""
    # An env's pickle often holds only its constructor's arguments.
    if any(base.__name__ in ("EzPickle", "Env") for base in kind.__mro__):
        return False
    names = ("__reduce_ex__", "__reduce__", "__getstate__")
    return any(getattr(kind, name) is not getattr(object, name) for name in names)


@per_type
def is_known(kind: type) -> bool:
    """Say whether we can rebuild this native type, or describe it with a function below."""
    return kind in REBUILDABLE or any(name_of(base) in _DESCRIPTIONS for base in kind.__mro__)


def parts_of(value: Any) -> list[Any]:
    """Return values that together describe a native object. Raises Exception if there are none.

    A native object has state outside its Python attributes, as the objects of a C extension do. A
    part that shares memory with the object, such as a tensor's data, is restored in place. Any
    other part is a copy, which can only show whether a replay has brought the object to its saved
    state.
    """
    for base in type(value).__mro__:
        if describe := _DESCRIPTIONS.get(name_of(base)):
            return describe(value)
    reduced = value.__reduce_ex__(4)
    if isinstance(reduced, str):  # The name of a global, such as Ellipsis.
        return [reduced]
    return [*reduced[1:3], *(items and list(items) for items in reduced[3:5])]


def _mujoco_model(model: Any) -> list[Any]:
    """Save a model's float arrays, such as masses, and only a hash of its other fields.

    MuJoCo uses the integer fields as indices into memory, so a snapshot must not set them.
    """
    fields = _mujoco_fields(model) | {f"opt.{k}": v for k, v in _mujoco_fields(model.opt).items()}
    floats = [v for v in fields.values() if isinstance(v, np.ndarray) and v.dtype.kind == "f"]
    rest = [v for v in fields.values() if not (isinstance(v, np.ndarray) and v.dtype.kind == "f")]
    return [
        NativeArrays(floats),
        trees.digest(b"".join(np.asarray(each).tobytes() for each in rest)),
    ]


def _mujoco_fields(struct: Any) -> dict[str, Any]:
    values = ((name, getattr(struct, name)) for name in _mujoco_field_names(type(struct)))
    return {
        name: value
        for name, value in values
        if isinstance(value, float) or (isinstance(value, np.ndarray) and value.size)
    }


@per_type
def _mujoco_field_names(kind: type) -> list[str]:
    names = (name for name, each in vars(kind).items() if isinstance(each, property))
    return sorted(name for name in names if not name.startswith(("_", *_MUJOCO_ASSETS)))


def _mujoco_data(data: Any) -> list[Any]:
    names = ("time", "qpos", "qvel", "act", "ctrl", "qacc_warmstart", "qfrc_applied", "xpos")
    names += ("xfrc_applied", "mocap_pos", "mocap_quat", "userdata", "eq_active")  # type: ignore[assignment]
    return [trees.digest(b"".join(np.asarray(getattr(data, name)).tobytes() for name in names))]


def _ale(ale: Any) -> list[Any]:
    # ALE's random generator matters only with sticky actions.
    sticks = ale.getFloat("repeat_action_probability") > 0
    state = ale.cloneState(include_rng=True).serialize() if sticks else ale.getRAM().tobytes()
    return [ale.getEpisodeFrameNumber(), trees.digest(state)]


def _memmap(array: Any) -> list[Any]:
    if array.mode != "r":
        raise TypeError("The env may have written to the file.")
    return [array.shape, array.dtype]


class NativeArrays:
    """Many small arrays that a native object owns, stored as one string of bytes."""

    def __init__(self, arrays: list[np.ndarray]) -> None:
        self._arrays = arrays

    def read(self) -> bytes:
        return b"".join(each.data for each in self._arrays)

    def write(self, content: bytes) -> None:
        if len(content) != sum(each.nbytes for each in self._arrays):
            raise ValueError("These are the buffers of another object.")
        at = 0
        for each in self._arrays:
            each.data.cast("B")[:] = content[at : (at := at + each.nbytes)]


_DESCRIPTIONS: dict[str, Callable[[Any], list[Any]]] = {
    "mujoco._structs.MjModel": _mujoco_model,
    "mujoco._structs.MjData": _mujoco_data,
    "ale_py._ale_py.ALEInterface": _ale,
    "functools.partial": lambda call: [call.func, call.args, call.keywords],
    "torch.Tensor": lambda tensor: [tensor.detach().numpy()],
    "re.Pattern": lambda pattern: [pattern.pattern, pattern.flags],
    "numpy.memmap": _memmap,
    "weakref.ReferenceType": lambda reference: [reference()],
    "builtins.complex": lambda number: [(number.real, number.imag)],
    "builtins.mappingproxy": lambda proxy: [dict(proxy)],
}
