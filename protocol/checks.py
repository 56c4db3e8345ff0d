"""Checks of single options, with one wording for all of them."""

from __future__ import annotations

import numbers
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from envwire.protocol.errors import UsageError, UsageTypeError, suggest


def integer(name: str, value: Any, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise UsageTypeError(f"{name} must be an integer from {low} to {high}, not {value!r:.80}.")
    if not low <= int(value) <= high:
        raise UsageError(f"{name} must be from {low} to {high}, not {value}.")
    return int(value)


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


def keywords(what: str, given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            raise UsageTypeError(
                f"{what} has no option {name!r:.80}.{suggest(name, known)} "
                f"It takes: {', '.join(sorted(known)) or 'none'}."
            )
