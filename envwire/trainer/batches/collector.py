"""The collector: steps a pool with the consumer's actions, and writes the results to the ring."""

from __future__ import annotations

import contextlib
import json
import socket
import struct
from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np

from envwire.client.pool import Pool
from envwire.client.shared_batches import SharedBatches, has_action_masks
from envwire.client.state.layout import Buffers, Layout
from envwire.client.state.snapshot import Snapshot
from envwire.protocol import checks, codec, ragged, rows, spaces, values
from envwire.protocol.errors import ConnectError, Error, ProtocolError, SnapshotError, UsageError
from envwire.steppath.ring import BlockLayout
from envwire.trainer.batches.channel import VERSION, Channel
from envwire.trainer.batches.scores import ScoreTracker

# The fields of a batch besides observations and masks, with their dtypes. The pool supplies the
# first set, and `ScoreTracker` the second.
_POOL_FIELDS = {
    "reward": "float32",
    "terminated": "bool",
    "truncated": "bool",
    "error_code": "uint8",
}
_SCORE_FIELDS = {
    "first": "bool",
    "valid": "bool",
    "game_ended": "bool",
    "game_return": "float64",
    "game_length": "int64",
}
# A cloned env's state is this header (format, return so far, length so far) and then a snapshot.
_STATE_HEADER = struct.Struct("<Hdq")
_STATE_FORMAT = 1
_MAX_GROUPS = 64  # One unread message per group must fit in the socket's buffer.


def channel_to_consumer(connection: socket.socket) -> Channel:
    return Channel(
        connection,
        "The consumer of the batches died, or left without closing them. Its output says why.",
    )


def report_failure(channel: Channel, error: Exception, fatal: bool) -> None:
    described = codec.describe(error)
    channel.send("failed", fatal, described.code, described.message, described.traceback)


def checked_ring_shape(pool: Pool, groups: int, slots: int | None) -> tuple[int, int]:
    """Check that `pool` can be served in `groups`, and return the numbers of groups and slots."""
    if pool.config["autoreset_mode"] != "NextStep":
        raise UsageError("Batches need autoreset_mode='NextStep'. Leave that keyword out.")
    ragged.refuse_in(pool, "Shared-memory batches")
    groups = checks.integer("groups", groups, 1, _MAX_GROUPS)
    if pool.num_envs % groups:
        raise UsageError(
            f"{pool.num_envs} envs do not split into {groups} equal groups. Change num_envs or "
            "groups."
        )
    return groups, checks.integer("slots", 2 * groups if slots is None else slots, 1, 1 << 16)


@dataclass(slots=True)
class _PendingBatch:
    """A batch that the collector has yet to publish."""

    group: int
    # After a reset or a restore, the batch's arrays by field name. None for a step, whose results
    # are still to be received from the pool.
    ready: dict[str, np.ndarray] | None = None
    slot: int | None = None  # The slot reserved for the batch. None if no slot was free.


class Collector:
    """Serves one consumer. Batches are published in the order in which their actions arrived."""

    def __init__(self, pool: Pool, channel: Channel, groups: int, slots: int) -> None:
        self._pool, self._channel, self._scores = pool, channel, ScoreTracker(pool)
        # Groups are interleaved, so that a worker with several envs has work in every group.
        self._group_envs = [np.arange(group, pool.num_envs, groups) for group in range(groups)]
        self._rows = pool.num_envs // groups
        self._masked = bool(rows.masked_actions(pool.single_action_space))
        legal = "mask" if self._masked else "none"
        self._layout = Layout(obs=pool.config["layout"]["obs"], legal=legal)
        self._action_leaves = spaces.leaves(pool.single_action_space)
        self._obs_names = rows.observation_names(pool.single_observation_space)
        self._all_actions_legal = not has_action_masks(pool)
        self._slot_count = slots
        self._free = deque(range(slots))  # Slots neither held nor reserved for a step in flight.
        self._held: set[int] = set()  # Slots that the consumer holds.
        self._pending: deque[_PendingBatch] = deque()
        self._wanted = self._published = 0  # Batches that were asked for, and sent, in total.

    def run(self) -> None:
        """Serve until the consumer closes. Raises if the consumer dies or the pool fails."""
        cleanup = contextlib.ExitStack()
        try:
            self._reset(None)
            self._share_ring(cleanup)
            while True:
                if (message := self._next_message()) is None:
                    self._publish()
                elif message == ["close"]:
                    return
                else:
                    self._handle(message)
        except Exception as error:
            if self._was_closed():
                return
            with contextlib.suppress(ConnectError):
                report_failure(self._channel, error, fatal=True)
            raise
        finally:
            cleanup.close()

    def _next_message(self) -> list[Any] | None:
        """Return the consumer's next message, or None if it is time to publish a batch.

        Publishing blocks until the oldest step has finished, and no message is read meanwhile. If
        a group still awaits actions, blocking would leave its workers idle. So in that case a batch
        is published only when the consumer asks for it with `want`.
        """
        can_publish = self._pending and (self._pending[0].slot is not None or self._free)
        if can_publish and len(self._pending) == len(self._group_envs):
            return None
        return self._channel.receive(0 if can_publish and self._wanted > self._published else None)

    def _was_closed(self) -> bool:
        """Return whether the consumer's `close` is among the unread messages.

        If so, the consumer has left on purpose, and a failure to send to it is not an error.
        """
        try:
            return ["close"] in iter(lambda: self._channel.receive(0), None)
        except Error:
            return False

    def _share_ring(self, cleanup: contextlib.ExitStack) -> None:
        """Create the ring, and send it to the consumer with a description of the batches."""
        pool, slots = self._pool, self._slot_count
        sample = self._arrays_of(pool.buffers(self._layout, self._rows))
        fields = {name: (array.dtype.name, array.shape) for name, array in sample.items()}
        per_env = _POOL_FIELDS | _SCORE_FIELDS
        layout = BlockLayout(fields | {name: (per_env[name], (self._rows,)) for name in per_env})
        both_spaces = pool.single_observation_space, pool.single_action_space
        self._slots = SharedBatches(pool, layout, self._rows, slots)
        cleanup.callback(self._slots.close)
        description = {
            "fields": layout.fields,
            "slots": slots,
            "groups": len(self._group_envs),
            "spaces": values.to_blob([spaces.to_data(space) for space in both_spaces]),
            "config": json.dumps(pool.config),
        }
        self._channel.send("hello", VERSION, description, descriptor=self._slots.descriptor)

    def _handle(self, message: list[Any]) -> None:
        match message:
            case ["want", count]:
                self._wanted = count
            case ["release", slot] if slot in self._held:
                self._held.remove(slot)
                self._free.append(slot)
            case ["step", group, parts]:
                leaves = (
                    np.frombuffer(part, leaf.dtype).reshape(self._rows, *(leaf.shape or ())).copy()
                    for part, leaf in zip(parts, self._action_leaves, strict=True)
                )
                actions = spaces.join(self._pool.single_action_space, leaves)
                self._step(group, actions)
            case ["clone"]:
                self._answer(self._clone)
            case ["restore", states]:
                self._answer(self._restore, states)
            case ["reset", seed]:
                self._answer(self._reset, seed)
            case _:
                raise ProtocolError(f"The consumer sent {message!r:.80}, which has no meaning now.")

    def _answer(self, request: Any, *arguments: Any) -> None:
        """Run a clone, restore or reset, and send its result, or its error marked as not fatal."""
        try:
            answer = request(*arguments)
        except Error as error:
            report_failure(self._channel, error, fatal=False)
        else:
            self._channel.send("done", answer)

    def _step(self, group: int, actions: Any) -> None:
        """Start a group's step, without waiting for it."""
        self._pending.append(pending := _PendingBatch(group))
        # Give free slots to the oldest pending batches first. Otherwise the next batch to publish
        # could be left waiting for a slot that a later batch has reserved.
        for each in self._pending:
            if each.slot is None and self._free:
                each.slot = self._free.popleft()
        self._slots.send(actions, self._group_envs[group], pending.slot)

    def _receive(self, group: int, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
        """Wait for a group's step. Return the fields that may still need copying to `arrays`."""
        envs, at = self._group_envs[group], slice(group, None, len(self._group_envs))
        # With `in_place`, the pool returns observations that already lie in the slot. This is much
        # faster than passing `out`, but is used only if the env supplies no legal-action mask.
        in_place = self._slots.zero_copy and self._all_actions_legal
        out = None if in_place else self._buffers_of(arrays)
        obs, reward, terminated, truncated, info = self._pool.recv(envs, out=out)
        to_copy: dict[str, Any] = self._scores.add(at, reward, terminated | truncated, info)
        if in_place:
            leaves = spaces.split(self._pool.single_observation_space, obs)
            to_copy.update(zip(self._obs_names, leaves, strict=True))
            to_copy.update(reward=reward, terminated=terminated, truncated=truncated)
            to_copy["error_code"] = info["error_code"]
            if self._masked:
                to_copy["legal_mask"] = True
        return to_copy

    def _publish(self) -> None:
        """Complete the oldest pending batch in its slot, and hand the slot to the consumer."""
        pending = self._pending.popleft()
        group = pending.group
        slot = self._free.popleft() if pending.slot is None else pending.slot
        arrays = self._slots.arrays[slot]
        for name, array in (pending.ready or self._receive(group, arrays)).items():
            if array is not arrays[name]:
                arrays[name][:] = array
        if self._slots.renew(slot):
            self._channel.send("ring", descriptor=self._slots.descriptor)
        self._held.add(slot)
        self._published += 1
        self._channel.send("batch", slot, group)

    def _reset(self, seed: int | None) -> None:
        buffers = self._pool.buffers(self._layout)
        self._pool.reset(seed=seed, out=buffers)
        self._scores.clear()
        self._queue_initial_batches(buffers, first=True)

    def _clone(self) -> list[bytes]:
        scores = self._scores
        return [
            _STATE_HEADER.pack(_STATE_FORMAT, scores.returns[env], scores.lengths[env])
            + snapshot.to_bytes()
            for env, snapshot in enumerate(self._pool.clone_state())
        ]

    def _restore(self, states: list[bytes]) -> None:
        size = _STATE_HEADER.size
        heads = [_STATE_HEADER.unpack_from(state) for state in states if len(state) > size]
        if [head[0] for head in heads] != [_STATE_FORMAT] * self._pool.num_envs:
            raise SnapshotError(
                f"These are not the states of {self._pool.num_envs} envs. Pass what clone_state() "
                "of such batches returned."
            )
        buffers = self._pool.buffers(self._layout)
        self._pool.restore_state([Snapshot.from_bytes(s[size:]) for s in states], out=buffers)
        _, self._scores.returns[:], self._scores.lengths[:] = zip(*heads, strict=True)
        self._queue_initial_batches(buffers, first=False)

    def _queue_initial_batches(self, buffers: Buffers, first: bool) -> None:
        """After a reset or a restore, queue one batch per group with the current observations."""
        count = self._pool.num_envs
        arrays = self._arrays_of(buffers) | {name: getattr(buffers, name) for name in _POOL_FIELDS}
        arrays |= {name: np.zeros(count, dtype) for name, dtype in _SCORE_FIELDS.items()}
        arrays["first"][:] = first
        self._scores.ended[:] = arrays["terminated"] | arrays["truncated"]
        for group, envs in enumerate(self._group_envs):
            of_group = {name: array[envs] for name, array in arrays.items()}
            self._pending.append(_PendingBatch(group, of_group))

    def _arrays_of(self, buffers: Buffers) -> dict[str, np.ndarray]:
        """Return the observation leaves and the legal mask in `buffers`, by field name."""
        leaves = spaces.split(self._pool.single_observation_space, buffers.obs)
        arrays = dict(zip(self._obs_names, leaves, strict=True))
        return arrays if buffers.legal_mask is None else arrays | {"legal_mask": buffers.legal_mask}

    def _buffers_of(self, arrays: dict[str, np.ndarray]) -> Buffers:
        """Wrap a slot's `arrays` for the pool's `out` argument."""
        leaves = (arrays[name] for name in self._obs_names)
        return Buffers(
            layout=self._layout,
            obs=spaces.join(self._pool.single_observation_space, leaves),
            legal_mask=arrays.get("legal_mask"),
            **{name: arrays[name] for name in _POOL_FIELDS},
        )
