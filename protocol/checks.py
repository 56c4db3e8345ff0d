"""Validators for single options, so that all error messages have the same wording.

Most take the option's `name` for the message and return the normalized value. They raise
UsageTypeError for a wrong type and UsageError for a wrong value. Bounds are inclusive.
"""

from __future__ import annotations

import numbers
import os
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from envwire.protocol.errors import UsageError, UsageTypeError, suggest


def integer(name: str, value: Any, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise UsageTypeError(f"{name} must be an integer from {low} to {high}, not {value!r:.80}.")
    if not low <= int(value) <= high:
        raise UsageError(f"{name} must be from {low} to {high}, not {value}.")
    return int(value)


def count(name: str, value: Any, low: int, high: int) -> int:
    """Like `integer`, but also accepts a whole float, since people write 1e5 for a large count."""
    is_whole = isinstance(value, float) and value.is_integer()
    return integer(name, int(value) if is_whole else value, low, high)


def number(name: str, value: Any, low: float, high: float) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise UsageTypeError(
            f"{name} must be a number from {low:g} to {high:g}, not {value!r:.80}."
        )
    if not low <= float(value) <= high:
        raise UsageError(f"{name} must be from {low:g} to {high:g}, not {value}.")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise UsageTypeError(f"{name} must be True or False, not {value!r:.80}.")
    return bool(value)


def choice(name: str, value: Any, choices: Collection[str]) -> str:
    if isinstance(value, str) and value in choices:
        return value
    near = suggest(value, choices) if isinstance(value, str) else ""
    listed = ", ".join(map(repr, choices))
    raise UsageError(f"{name} must be one of {listed}, not {value!r:.80}.{near}")


def path(name: str, value: Any) -> Path:
    """Return a path that a user gave, with a leading `~` expanded."""
    if not isinstance(value, str | bytes | os.PathLike):
        raise UsageTypeError(f"{name} must be a path, not {value!r:.80}.")
    text = os.fsdecode(value)
    if "\0" in text:
        raise UsageError(f"{name} {text!r:.200} holds a NUL character. Remove it.")
    try:
        return Path(text).expanduser()
    except RuntimeError:
        raise UsageError(
            f"{name} {text!r:.200} begins with the home folder of a user who has none here. Write "
            "'~/' for your own home, or './~' for a name that begins with a tilde."
        ) from None


def keywords(what: str, given: Iterable[str], known: Collection[str]) -> None:
    """Refuse any name in `given` that is not `known`. `what` names the function or env."""
    for name in given:
        if name not in known:
            raise UsageTypeError(
                f"{what} has no option {name!r:.80}.{suggest(name, known)} "
                f"It takes: {', '.join(sorted(known)) or 'none'}."
            )
