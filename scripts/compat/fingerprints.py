"""Reduces nested results to a line of text for each path, so that a difference has a name."""

import dataclasses
import hashlib
from collections import defaultdict

import numpy as np

_LONGEST_SHOWN = 100


def fingerprint(value):
    """Map each path, such as "steps[].obs", to its value if that is short, or else to a hash.

    The items of a list share one path, so a long run is no larger than a short one.
    """
    leaves = defaultdict(list)
    for path, places, text in _leaves(value, "", ()):
        leaves[path].append(f"{list(places)} {text}" if places else text)
    return {path.removeprefix("."): _short("; ".join(texts)) for path, texts in leaves.items()}


def differences(released, today):
    """Say where two fingerprints differ. New paths are additions, and pass."""
    return [
        f"{path}: the release has {text}, and here it is {today.get(path, 'missing')}"
        for path, text in released.items()
        if today.get(path) != text
    ]


def _leaves(value, path, places):
    if dataclasses.is_dataclass(value):
        names = [each.name for each in dataclasses.fields(value) if not each.name.startswith("_")]
        value = {"(type)": type(value).__name__} | {name: getattr(value, name) for name in names}
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = list(value)

    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, f"{path}.{key}", places)
    elif isinstance(value, tuple) and value:
        for index, item in enumerate(value):
            yield from _leaves(item, f"{path}[{index}]", places)
    elif isinstance(value, list) and value:
        for index, item in enumerate(value):
            yield from _leaves(item, f"{path}[]", (*places, index))
    elif isinstance(value, np.ndarray | np.generic):
        yield path, places, f"{value.dtype}{list(value.shape)} {_hash(value.tobytes())}"
    else:
        yield path, places, repr(value)


def _short(text):
    return text if len(text) <= _LONGEST_SHOWN else f"hash {_hash(text.encode())}"


def _hash(data):
    return hashlib.sha256(data).hexdigest()[:16]
