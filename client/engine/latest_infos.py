"""The infos that the envs have returned, until a call passes them on to the user."""

from __future__ import annotations

from typing import Any

import numpy as np

from envwire.client.state.selection import Selection
from envwire.protocol.errors import ProtocolError
from envwire.steppath.infos import ANY_INFO, NO_INFO, Info, InfoReader
from envwire.system.processes import pickles

Infos = dict[int, Info]  # By slot.


class LatestInfos:
    """Holds at most one info per env, from a message or from an info buffer. Reading removes it.

    Args:
        buffers: The info buffers that the mailboxes have collected, if there are any.
        pickled: Whether the workers may send pickles.
    """

    def __init__(self, buffers: InfoReader | None, pickled: bool) -> None:
        self._buffers, self._pickled = buffers, pickled
        self.from_messages: Infos = {}

    def take(self, at: np.ndarray) -> Infos:
        """Return these envs' infos. An env without an info may be left out."""
        found: Infos = {}
        if (buffers := self._buffers) is not None:
            found = {slot: _read(buffers, slot) for slot in at[buffers.ids[at] != NO_INFO].tolist()}
        if self.from_messages:
            found |= {s: self.from_messages[s] for s in at.tolist() if s in self.from_messages}
        if not found:
            return found
        self.clear(at.tolist())
        return {s: pickles.load_info(info) for s, info in found.items()} if self._pickled else found

    def take_columns(self, rows: Selection, reserved: Info) -> dict[str, np.ndarray] | None:
        """Return these envs' infos, batched as Gymnasium's vector envs do, with `_key` masks.

        Returns None, and removes nothing, unless all are flat dicts whose common keys agree in
        type, and which have no key of `reserved`.
        """
        if self.from_messages:
            return None
        if (buffers := self._buffers) is None:
            return {}
        ids = buffers.ids[rows.rows]
        if ANY_INFO in (layouts := dict.fromkeys(ids.tolist())):
            return None
        batched: dict[str, np.ndarray] = {}
        for id in filter(None, layouts):
            mask = ids == id
            try:
                columns = buffers.columns(id, rows.given[mask.argmax()])
            except ProtocolError:
                return None
            for (key, *_), view in columns:
                if key in reserved:
                    return None
                if len(layouts) == 1:
                    batched[key], batched["_" + key] = view[rows.given], mask
                elif not _add_column(batched, key, view[rows.given], mask):
                    return None
        buffers.ids[rows.at] = NO_INFO
        return batched

    def clear(self, slots: list[int]) -> None:
        if self._buffers is not None:
            self._buffers.ids[slots] = NO_INFO
        for slot in slots if self.from_messages else ():
            self.from_messages.pop(slot, None)


def _add_column(batched: dict[str, Any], key: str, values: np.ndarray, mask: np.ndarray) -> bool:
    """Add the masked rows of `values`. Return False if earlier rows have another type."""
    if key not in batched:
        batched[key], batched["_" + key] = np.zeros_like(values), np.zeros_like(mask)
    if (batched[key].dtype, batched[key].shape) != (values.dtype, values.shape):
        return False
    batched[key][mask] = values[mask]
    batched["_" + key] |= mask
    return True


def _read(buffers: InfoReader, slot: int) -> Info:
    try:
        return buffers.info(slot)
    except ProtocolError as error:  # An unreadable info must not fail the step.
        return {"decoding_error": str(error)}
