"""Pickles objects for a pool and its private server, which trust each other.

Nothing from a daemon, a daemon's client or a stored file may be passed to `load` or `loads`.
"""

from __future__ import annotations

import io
import pickle
from typing import Any

import cloudpickle
import numpy as np

from envwire.protocol import values
from envwire.protocol.errors import UsageTypeError

_INFO_KEY = "envwire.pickled"  # An info with objects in it travels as one pickle under this key.


def dump(value: Any) -> values.Pickled:
    try:
        return values.Pickled(np.frombuffer(cloudpickle.dumps(value), np.uint8))
    except Exception as error:
        raise UsageTypeError(
            f"A value of type {type(value).__name__} cannot be sent, since pickle refuses it "
            f"({error!r:.200}). Leave out its locks, files and connections."
        ) from None


def load(pickled: values.Pickled) -> Any:
    return loads(pickled.content.tobytes())


def loads(content: bytes) -> Any:
    """Like `pickle.loads`, but a class that this process already has stays as it is."""
    return _Unpickler(content).load()


def dump_info(info: dict[Any, Any]) -> dict[Any, Any]:
    """Return an info that can be sent. An entry that pickle refuses is sent as its `repr`."""
    if values.is_plain(info):
        return info
    try:
        return {_INFO_KEY: dump(info)}
    except UsageTypeError:
        return {_INFO_KEY: dump({key: _picklable(value) for key, value in info.items()})}


def load_info(info: dict[Any, Any]) -> dict[Any, Any]:
    if _INFO_KEY not in info:
        return info
    try:
        return dict(load(info[_INFO_KEY]))
    except Exception as error:  # An object that fails to unpickle must not fail the step.
        return {"unpickling_error": repr(error)}


def _picklable(value: Any) -> Any:
    try:
        dump(value)
    except UsageTypeError:
        return {k: _picklable(v) for k, v in value.items()} if type(value) is dict else repr(value)
    return value


class _Unpickler(pickle.Unpickler):
    """Keeps cloudpickle from overwriting a class that this process already has.

    cloudpickle pickles a script's classes by value, and loading such a class overwrites the
    attributes of the existing class. That would reset class-level counters, and make the class's
    methods use copies of the script's globals.
    """

    def __init__(self, content: bytes) -> None:
        super().__init__(io.BytesIO(content))
        self._known = set(cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_CLASS)

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if not (module.startswith("cloudpickle") and name == "_class_setstate"):
            return found
        return lambda kind, state: kind if kind in self._known else found(kind, state)
