"""Reads and edits the RAM of Atari games, for both kinds of pool."""

from __future__ import annotations

from typing import Any

import numpy as np

from envwire.client.state import selection
from envwire.client.state.selection import Selection
from envwire.client.stepping.core import PoolCore
from envwire.client.transport.faults import Faults
from envwire.protocol import messages as m
from envwire.protocol.errors import UsageError, UsageTypeError
from envwire.protocol.rows import RAM_BYTES


def get_ram(core: PoolCore, indices: Any) -> np.ndarray:
    """Return the envs' RAM as uint8 `(envs, 128)`, in the order of `indices`."""
    check_has_ram(core)
    rams = core.query(core.ready(indices), lambda envs, _: m.GetRam(envs=envs))
    return np.array(rams, np.uint8).reshape(-1, RAM_BYTES)


def latest_ram(core: PoolCore, chosen: Selection) -> tuple[np.ndarray, Faults]:
    """Return the RAM after a step, in ascending order of envs, and any faults in reading it."""
    if "ram" in core.pipeline.extras:
        return core.pipeline.extras["ram"][chosen.at], {}
    if core.engine.workers[0].open_request.observe == "ram":
        return core.pipeline.observations.frame(chosen.ascending)[0], {}
    rams, failed = core.engine.ask(chosen.slots, lambda envs, _: m.GetRam(envs=envs))
    blank = np.zeros(RAM_BYTES, np.uint8)
    return np.array([blank if slot in failed else rams[slot] for slot in chosen.slots]), failed


def set_ram(core: PoolCore, addresses: Any, values: Any, indices: Any, hold: bool) -> None:
    """Check a user's arguments, and send them in a SetRam request."""
    check_has_ram(core)
    chosen = core.ready(indices, started=not hold)
    hint = " Addresses count from the start of the RAM: write 0x0D for a program's $8D."
    places = _checked("Addresses", addresses, RAM_BYTES - 1, hint)
    listed = places.reshape(-1).tolist()
    if places.ndim > 1 or len(set(listed)) < len(listed):
        raise UsageError("Addresses must be one number, or a flat list without repeats.")
    given, shape = _checked("Values", values, 255), (len(chosen), len(listed))
    try:
        each = np.broadcast_to(given[..., None] if places.ndim == 0 else given, shape)[chosen.order]
    except ValueError:
        raise UsageError(
            f"Got values shaped {given.shape} for {shape[1]} addresses in {shape[0]} envs. Pass "
            "one for each address, or a row of those for each env."
        ) from None

    def request(envs: list[int], part: slice) -> m.SetRam:
        return m.SetRam(envs=envs, addresses=listed, values=each[part], hold=hold or None)

    core.guard.open([] if hold else chosen.slots)
    core.engine.submit(chosen.slots, request)
    failed = core.engine.wait(chosen.ascending)
    if not hold:
        core.pipeline.after_restore(chosen.ascending)
    core.episodes.note_edit(chosen.slots)
    core.guard.close(failed)


def check_has_ram(core: PoolCore) -> None:
    if core.engine.workers[0].open_request.envs[0].kind not in m.GAME_KINDS:
        raise UsageError(f"{core.engine.names[0]} is no Atari game, and has no RAM. Use get_attr.")


def _checked(name: str, given: Any, most: int, hint: str = "") -> np.ndarray:
    array = selection.as_array(name, list(given) if isinstance(given, bytes) else given)
    if array.size and array.dtype.kind not in "iu":
        raise UsageTypeError(f"{name} must be integers, not {array.dtype}.")
    for bad in array[(array < 0) | (array > most)][:1]:
        raise UsageError(f"{name} go from 0 to {most}, and {bad} is outside.{hint}")
    return array.astype(np.uint8)
