"""The collector: owns a pool, steps it as its consumer says, and writes the results to the ring."""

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
from envwire.client.state.layout import Buffers, Layout
from envwire.client.state.snapshot import Snapshot
from envwire.protocol import checks, codec, ragged, rows, spaces, values
from envwire.protocol.errors import ConnectError, Error, ProtocolError, SnapshotError, UsageError
from envwire.steppath.ring import BlockLayout
from envwire.trainer.batches.channel import VERSION, Channel
from envwire.trainer.batches.scores import Scores
from envwire.trainer.batches.slots import Slots

_FROM_POOL = {"reward": "float32", "terminated": "bool", "truncated": "bool", "error_code": "uint8"}
_FROM_SCORES = {
    "first": "bool",
    "valid": "bool",
    "game_ended": "bool",
    "game_return": "float64",
    "game_length": "int64",
}
_STATE_HEAD = struct.Struct("<Hdq")  # Format, and the game's return and length; then a snapshot.
_STATE_FORMAT = 1
_MAX_GROUPS = 64  # One unread notice per group must fit the socket's buffer.


def channel_to_consumer(connection: socket.socket) -> Channel:
    return Channel(
        connection,
        "The consumer of the batches died, or left without closing them. Its output says why.",
    )


def report_failure(channel: Channel, error: Exception, fatal: bool) -> None:
    told = codec.describe(error)
    channel.send("failed", fatal, told.code, told.message, told.traceback)


def ring_shape(pool: Pool, groups: int, slots: int | None) -> tuple[int, int]:
    """Return the numbers of groups and slots, if the pool can be served that way."""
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
class _Owed:
    """A batch that a group has yet to deliver."""

    group: int
    ready: dict[str, np.ndarray] | None = None  # Its arrays, unless it is still stepping.
    slot: int | None = None  # Its workers write there, if it had one when it began.


class Collector:
    """Serves one consumer. Batches go out in the order in which their actions came in."""

    def __init__(self, pool: Pool, channel: Channel, groups: int, slots: int) -> None:
        self._pool, self._channel, self._scores = pool, channel, Scores(pool)
        # Interleaved, so that every packed worker has envs of each group and none stands idle.
        self._envs = [np.arange(group, pool.num_envs, groups) for group in range(groups)]
        self._rows = pool.num_envs // groups
        self._masked = bool(rows.masked_actions(pool.single_action_space))
        self._layout = Layout(
            obs=pool.config["layout"]["obs"], legal="mask" if self._masked else "none"
        )
        self._action_leaves = spaces.leaves(pool.single_action_space)
        self._obs_names = rows.observation_names(pool.single_observation_space)
        self._all_legal = pool._core.pipeline.observations.mask is None
        self._slot_count = slots
        self._held: set[int] = set()
        self._owed: deque[_Owed] = deque()
        self._wanted = self._published = 0

    def run(self) -> None:
        """Return when the consumer closes. Raise if it dies, or if the pool fails."""
        cleanup = contextlib.ExitStack()
        try:
            self._reset(None)
            self._share_ring(cleanup)
            while True:
                # Waiting for one group while another has no actions yet would idle the workers.
                able = self._owed and (self._owed[0].slot is not None or self._slots.free)
                if able and len(self._owed) == len(self._envs):
                    message = None
                else:
                    wanted = able and self._wanted > self._published
                    message = self._channel.receive(0 if wanted else None)
                if message is None:
                    self._publish()
                elif message == ["close"]:
                    return
                else:
                    self._obey(message)
        except Exception as error:
            if self._was_closed():
                return
            with contextlib.suppress(ConnectError):
                report_failure(self._channel, error, fatal=True)
            raise
        finally:
            cleanup.close()

    def _was_closed(self) -> bool:
        """A consumer may close while its next batch is being written, and that is no failure."""
        try:
            return ["close"] in iter(lambda: self._channel.receive(0), None)
        except Error:
            return False

    def _share_ring(self, cleanup: contextlib.ExitStack) -> None:
        pool, slots = self._pool, self._slot_count
        sample = self._arrays_of(pool.buffers(self._layout, self._rows))
        layout = BlockLayout(
            {name: (array.dtype.name, array.shape) for name, array in sample.items()}
            | {name: (dtype, (self._rows,)) for name, dtype in (_FROM_POOL | _FROM_SCORES).items()}
        )
        both = [spaces.to_data(pool.single_observation_space)]
        both.append(spaces.to_data(pool.single_action_space))
        self._slots = cleanup.enter_context(
            contextlib.closing(Slots(pool, layout, self._rows, slots))
        )
        description = {
            "fields": layout.fields,
            "slots": slots,
            "groups": len(self._envs),
            "spaces": values.to_blob(both),
            "config": json.dumps(pool.config),
            "renews": self._slots.can_follow,
        }
        self._channel.send("hello", VERSION, description, descriptor=self._slots.descriptor)

    def _obey(self, message: list[Any]) -> None:
        match message:
            case ["want", count]:
                self._wanted = count
            case ["release", slot] if slot in self._held:
                self._held.remove(slot)
                self._slots.free.append(slot)
            case ["step", group, parts]:
                leaves = (
                    np.frombuffer(part, leaf.dtype).reshape(self._rows, *(leaf.shape or ())).copy()
                    for part, leaf in zip(parts, self._action_leaves, strict=True)
                )
                actions = spaces.join(self._pool.single_action_space, leaves)
                self._step(group, actions)
            case ["follow"] if self._slots.can_follow:
                self._slots.follow()
            case ["clone"]:
                self._answer(self._clone)
            case ["restore", states]:
                self._answer(self._restore, states)
            case ["reset", seed]:
                self._answer(self._reset, seed)
            case _:
                raise ProtocolError(f"The consumer sent {message!r:.80}, which has no meaning now.")

    def _answer(self, request: Any, *arguments: Any) -> None:
        try:
            answer = request(*arguments)
        except Error as error:
            report_failure(self._channel, error, fatal=False)
        else:
            self._channel.send("done", answer)

    def _step(self, group: int, actions: Any) -> None:
        slots, pool = self._slots, self._pool
        self._owed.append(owed := _Owed(group))
        for each in self._owed:  # In turn, or the next batch might wait for a later one's slot.
            if each.slot is None and slots.free:
                each.slot = slots.free.popleft()
        batch = None if owed.slot is None else slots.batch(owed.slot)
        pool._core.guard.check_usable()
        pool._send_to(pool._core.select(self._envs[group]), actions, lambda _: batch)

    def _receive(self, group: int, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
        """Finish a group's step, and return what may not yet be in its slot's `arrays`."""
        envs, at = self._envs[group], slice(group, None, len(self._envs))
        in_place = self._slots.follows and self._all_legal  # `out` takes the pool much longer.
        out = None if in_place else self._buffers_of(arrays)
        obs, reward, terminated, truncated, info = self._pool.recv(envs, out=out)
        rest: dict[str, Any] = self._scores.add(at, reward, terminated | truncated, info)
        if in_place:
            leaves = spaces.split(self._pool.single_observation_space, obs)
            rest.update(zip(self._obs_names, leaves, strict=True))
            rest.update(reward=reward, terminated=terminated, truncated=truncated)
            rest["error_code"] = info["error_code"]
            if self._masked:
                rest["legal_mask"] = True
        return rest

    def _publish(self) -> None:
        owed = self._owed.popleft()
        group, slot = owed.group, self._slots.free.popleft() if owed.slot is None else owed.slot
        arrays = self._slots.arrays[slot]
        for name, array in (owed.ready or self._receive(group, arrays)).items():
            if array is not arrays[name]:
                arrays[name][:] = array
        if self._slots.renew(slot):
            self._channel.send("ring", descriptor=self._slots.descriptor)
        self._held.add(slot)
        self._published += 1
        self._channel.send("batch", slot, group)

    def _reset(self, seed: int | None) -> None:
        whole = self._pool.buffers(self._layout)
        self._pool.reset(seed=seed, out=whole)
        self._scores.clear()
        self._owe_all(whole, first=True)

    def _clone(self) -> list[bytes]:
        scores = self._scores
        return [
            _STATE_HEAD.pack(_STATE_FORMAT, scores.returns[env], scores.lengths[env])
            + snapshot.to_bytes()
            for env, snapshot in enumerate(self._pool.clone_state())
        ]

    def _restore(self, states: list[bytes]) -> None:
        size = _STATE_HEAD.size
        heads = [_STATE_HEAD.unpack_from(state) for state in states if len(state) > size]
        if [head[0] for head in heads] != [_STATE_FORMAT] * self._pool.num_envs:
            raise SnapshotError(
                f"These are not the states of {self._pool.num_envs} envs. Pass what clone_state() "
                "of such batches returned."
            )
        whole = self._pool.buffers(self._layout)
        self._pool.restore_state([Snapshot.from_bytes(s[size:]) for s in states], out=whole)
        _, self._scores.returns[:], self._scores.lengths[:] = zip(*heads, strict=True)
        self._owe_all(whole, first=False)

    def _owe_all(self, whole: Buffers, first: bool) -> None:
        """Queue one batch per group that shows where the envs stand, and reports no step."""
        count = self._pool.num_envs
        arrays = self._arrays_of(whole) | {name: getattr(whole, name) for name in _FROM_POOL}
        arrays |= {name: np.zeros(count, dtype) for name, dtype in _FROM_SCORES.items()}
        arrays["first"][:] = first
        self._scores.ended[:] = arrays["terminated"] | arrays["truncated"]
        for group, envs in enumerate(self._envs):
            self._owed.append(_Owed(group, {name: array[envs] for name, array in arrays.items()}))

    def _arrays_of(self, buffers: Buffers) -> dict[str, np.ndarray]:
        leaves = spaces.split(self._pool.single_observation_space, buffers.obs)
        arrays = dict(zip(self._obs_names, leaves, strict=True))
        return arrays if buffers.legal_mask is None else arrays | {"legal_mask": buffers.legal_mask}

    def _buffers_of(self, arrays: dict[str, np.ndarray]) -> Buffers:
        leaves = (arrays[name] for name in self._obs_names)
        return Buffers(
            layout=self._layout,
            obs=spaces.join(self._pool.single_observation_space, leaves),
            legal_mask=arrays.get("legal_mask"),
            **{name: arrays[name] for name in _FROM_POOL},
        )
