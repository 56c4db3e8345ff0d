"""Pending requests, and checks that a reply has the right shape for its request."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from envwire.protocol import messages as m
from envwire.protocol import spaces, values
from envwire.protocol.errors import ProtocolError

_PER_ENV = ("envs", "seeds", "keep_game", "pool_prologue", "states", "values")


@dataclasses.dataclass(slots=True)
class PendingRequest:
    """A request to a worker, with its bookkeeping."""

    request: Any
    # The pool's indices of the request's envs. Empty if the pool does not wait for the reply.
    slots: list[int] = dataclasses.field(default_factory=list)
    id: int = 0  # The message id, or 0 for a task batch that was answered by a message.
    tasks: int = 0  # How many tasks had been posted to the mailbox before this request.
    size: int = 0  # The size in bytes of the encoded request's last ZeroMQ frame.
    strikes: int = 0  # How many workers in a row have failed while handling this request.
    # The reply is stored here, and not delivered, if the worker is not SERVING or the request is
    # aside. An aside request is not journaled either, nor sent again after a fault.
    is_aside: bool = False
    reply: Any = None


def narrowed(request: Any, positions: list[int]) -> Any:
    """Return a copy of the request for a subset of its envs, at these positions in `envs`."""
    fields = {name: getattr(request, name) for name in request.__slots__}
    for name, items in fields.items():
        if items is None:
            continue
        if name in _PER_ENV and type(items) is list:
            fields[name] = [items[position] for position in positions]
        elif name == "actions" and type(items) is list:
            fields[name] = [leaf[positions] for leaf in items]
        elif type(items) is np.ndarray:
            fields[name] = items[positions]
    return type(request)(**fields)


def steps_to_replay(state: np.ndarray) -> int:
    """Estimate how many steps restoring this Gymnasium state replays, to set the timeout.

    The state's episode log takes about ten bytes per step.
    """
    try:
        saved = values.from_blob(state.tobytes())
        episode = saved.get("episode", saved)
        return (len(episode["events"]) + len(episode.get("earlier", ()))) // 10
    except (ProtocolError, LookupError, TypeError, AttributeError):  # The state has no log.
        return 0


def answers_of(reply: m.Values | m.States) -> list[Any]:
    """Return a reply's values or states, one for each env."""
    return reply.values if isinstance(reply, m.Values) else reply.states


def check_env_reply(request: Any, reply: m.EnvReply, row_bytes: int, with_rows: bool) -> None:
    """Raise ProtocolError unless the reply has a well-formed entry for each env of the request.

    `with_rows` is False if rows arrive through shared memory. This also converts the spaces in a
    Values reply from plain data to objects, in place.
    """
    count = len(request.envs)
    if isinstance(reply, m.Result):
        fits = reply.infos is None or len(reply.infos) == count
        fits = fits and (not with_rows or are_rows(reply.rows, row_bytes, count))
    else:
        fits = len(answers_of(reply)) == count
    if fits and isinstance(reply, m.States):
        failed = {failure.env for failure in reply.failures or ()}
        fits = all(
            env in failed or s is not None
            for env, s in zip(request.envs, reply.states, strict=True)
        )
    if isinstance(reply, m.Values):
        for place in set(reply.spaces or ()).intersection(range(len(reply.values))):
            reply.values[place] = spaces.from_data(reply.values[place])
    if not fits or (reply.failures and any(f.env not in request.envs for f in reply.failures)):
        raise ProtocolError(f"{type(reply).__name__} does not fit the {count} envs of its request.")


def are_rows(rows: np.ndarray | None, row_bytes: int, count: int) -> bool:
    """Return whether this is a uint8 array of `count` rows of `row_bytes` each."""
    return rows is not None and rows.dtype == np.uint8 and rows.shape == (count, row_bytes)
