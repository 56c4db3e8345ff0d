"""Pending requests, and checks that a reply has the right shape for its request."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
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
    # Called with the answered request. Returns what the recovery journal stores in its place.
    effect: Callable[[Any], Any] | None = None
    reply: Any = None  # Set only while the worker is not SERVING. See `Poller.wait_for`.


def narrowed(request: Any, positions: list[int]) -> Any:
    """Return a copy of the request for a subset of its envs, at these positions in `envs`."""
    fields = {name: getattr(request, name) for name in request.__slots__}
    for name, items in fields.items():
        if items is None:
            continue
        if name in _PER_ENV:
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


def answers_of(reply: m.EnvReply) -> list[Any] | None:
    """Return a reply's values, states or traces: one per env, but one in all for a Branch."""
    if isinstance(reply, m.Values):
        return reply.values
    if isinstance(reply, m.States):
        return reply.states
    return reply.trace if reply.steps is None else [reply]


def check_env_reply(request: Any, reply: m.EnvReply, row_bytes: int, with_rows: bool) -> None:
    """Raise ProtocolError unless the reply has a well-formed entry for each env of the request.

    `with_rows` is False if rows arrive through shared memory. This also converts the spaces in a
    Values reply from plain data to objects, in place.
    """
    count = len(request.envs)
    if isinstance(reply, m.Result):
        fits = reply.infos is None or len(reply.infos) == count
        fits = fits and (not with_rows or are_rows(reply.rows, row_bytes, count, count))
        if type(request) is m.Rollout:
            trace, most = reply.trace or [], request.actions[0].shape[1]
            fits = fits and len(trace) == count
            fits = fits and all(are_rows(each, row_bytes, 0, most) for each in trace)
        elif type(request) is m.Branch:
            most, steps = request.actions.shape[1], reply.steps
            forms = [(x.dtype, x.shape) for x in (*(reply.trace or ()), steps) if x is not None]
            fits = fits and forms == [(np.uint8, (most, count, row_bytes)), (np.int64, (count,))]
            fits = fits and steps is not None and 0 <= steps.min() <= steps.max() <= most
        fits = fits and (reply.steps is None or type(request) is m.Branch)
    else:
        fits = len(answers_of(reply) or ()) == count
    if isinstance(reply, m.Values):
        for place in set(reply.spaces or ()).intersection(range(len(reply.values))):
            reply.values[place] = spaces.from_data(reply.values[place])
    if not fits or (reply.failures and any(f.env not in request.envs for f in reply.failures)):
        raise ProtocolError(f"{type(reply).__name__} does not fit the {count} envs of its request.")


def are_rows(rows: np.ndarray | None, row_bytes: int, least: int, most: int) -> bool:
    """Return whether this is a uint8 array of `least` to `most` rows of `row_bytes` each."""
    return (
        rows is not None
        and rows.dtype == np.uint8
        and rows.shape[1:] == (row_bytes,)
        and least <= len(rows) <= most
    )
