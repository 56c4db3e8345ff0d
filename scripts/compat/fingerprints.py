"""Reduces nested results to one line of text for each field, so that a difference can be named."""

import dataclasses
import hashlib
from collections import defaultdict

import numpy as np

_LONGEST_SHOWN = 100


def fingerprint(value):
    """Map each path, such as "steps[].obs", to its value if that is short, or else to a hash.

    The items of a list share one path, so a fingerprint does not grow with the number of steps.
    """
    leaves = defaultdict(list)
    for path, indices, text in _leaves(value, "", ()):
        leaves[path].append(f"{list(indices)} {text}" if indices else text)
    return {path.removeprefix("."): _short("; ".join(texts)) for path, texts in leaves.items()}


def differences(released, today):
    """Describe each path at which two fingerprints differ. A path that is new today passes."""
    return [
        f"{path}: the release has {text}, and here it is {today.get(path, 'missing')}"
        for path, text in released.items()
        if today.get(path) != text
    ]


def _leaves(value, path, indices):
    if dataclasses.is_dataclass(value):
        names = [each.name for each in dataclasses.fields(value) if not each.name.startswith("_")]
        value = {"(type)": type(value).__name__} | {name: getattr(value, name) for name in names}
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = list(value)

    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, f"{path}.{key}", indices)
    elif isinstance(value, tuple) and value:
        for index, item in enumerate(value):
            yield from _leaves(item, f"{path}[{index}]", indices)
    elif isinstance(value, list) and value:
        for index, item in enumerate(value):
            yield from _leaves(item, f"{path}[]", (*indices, index))
    elif isinstance(value, np.ndarray | np.generic):
        yield path, indices, f"{value.dtype}{list(value.shape)} {_hash(value.tobytes())}"
    else:
        yield path, indices, repr(value)


def _short(text):
    return text if len(text) <= _LONGEST_SHOWN else f"hash {_hash(text.encode())}"


def _hash(data):
    return hashlib.sha256(data).hexdigest()[:16]
