"""The consumer's side of shared-memory batches. Only what makes tensors needs torch."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from envwire.protocol import checks, limits, rows, spaces, values
from envwire.protocol.actions import ActionFormat
from envwire.protocol.errors import (
    ConnectError,
    Error,
    ProtocolError,
    UsageError,
    UsageTypeError,
    VersionMismatchError,
    error_for,
)
from envwire.steppath.ring import BlockLayout, map_ring
from envwire.trainer.batches.channel import VERSION, Channel


@dataclass(frozen=True, slots=True, kw_only=True)
class BatchData:
    """One step of one group, a row per env: views of a slot, valid until it is released.

    Where an episode ends, `obs` is its true last observation. The env's next action is ignored,
    and its next row is `first`.
    """

    obs: Any  # Nested like the observation space.
    reward: Any
    terminated: Any
    truncated: Any
    first: Any  # `obs` begins an episode.
    valid: Any  # The action was played: this is no reset and no fault.
    error_code: Any
    game_ended: Any
    game_return: Any  # Unclipped and over all lives, where `game_ended`.
    game_length: Any
    legal_mask: Any = None  # (rows, actions), for a Discrete action space.


class Batch:
    """A slot of the ring. It is yours, and nothing writes to it, until you release it."""

    def __init__(self, owner: Batches, slot: int, group: int) -> None:
        self.slot, self.group = slot, group
        self._owner, self._held = owner, True
        self._raw, self._arrays = owner._ring[slot], owner._arrays[slot]  # The ring may change.

    def arrays(self) -> BatchData:
        """Return read-only numpy views."""
        self._check_held()
        return self._arrays

    def tensors(self) -> BatchData:
        """Return CPU tensors on the same memory."""
        return self._owner.unpack(self.packed())

    def packed(self) -> Any:
        """Return the whole slot as one CPU tensor of bytes, to upload in a single copy."""
        from envwire.trainer.batches.tensors import shared_tensor

        self._check_held()
        return shared_tensor(self._raw)

    def release(self) -> None:
        """Hand the slot back. Whatever still points into it will be overwritten."""
        if self._held:
            self._held = False
            self._owner._release(self.slot)

    def __enter__(self) -> Batch:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def _check_held(self) -> None:
        if not self._held:
            raise UsageError("This batch was released. Copy what you need before releasing it.")


class Batches:
    """Made by `envwire.open_batches` or `envwire.attach_batches`; for one thread at a time.

    Each group first delivers its reset, and then one batch for each `send`, in the order sent.
    """

    def __init__(
        self, connection: socket.socket, timeout_s: float, cleanup: contextlib.ExitStack
    ) -> None:
        """Take over `connection`, and `cleanup` to run after closing it."""
        self._cleanup, self._timeout_s = cleanup.pop_all(), timeout_s
        self._channel = Channel(
            connection,
            "The collector of the batches has died. Its error output says why; start it again.",
        )
        self._cleanup.callback(self._channel.close)
        self._pins = self._cleanup.enter_context(contextlib.ExitStack())
        self._channel.limit_sends(timeout_s)
        self._failure: Error | None = None
        try:
            described = self._greeting()
            self._layout = BlockLayout(described["fields"])
            self.single_observation_space, self.single_action_space = map(
                spaces.from_data, values.from_blob(described["spaces"])
            )
            self.slots: int = described["slots"]
            self._map_ring()
        except BaseException:
            self.close()
            raise
        if described.get("renews"):
            self._send("follow")
        self.config: dict[str, Any] = json.loads(described["config"])
        self.num_envs: int = self.config["num_envs"]
        self.groups: int = described["groups"]
        self.slot_bytes = self._layout.size
        self.env_ids = np.arange(self.num_envs).reshape(-1, self.groups).T  # By group and row.

        self._actions = ActionFormat(self.single_action_space, exact=True)
        self._action_dtypes = [leaf.dtype for leaf in spaces.leaves(self.single_action_space)]
        self._idle: set[int] = set()  # Groups whose batch was taken, and which await actions.
        self._held = self._taken = 0
        self._pinned = False

    def _map_ring(self) -> None:
        descriptor = self._channel.descriptors.pop(0)
        try:
            self._ring = map_ring(descriptor, self._layout, self.slots)
        finally:
            os.close(descriptor)
        readable = self._ring.view()
        readable.flags.writeable = False
        self._arrays = [self._data(self._layout.views(raw)) for raw in readable]

    def _follow(self) -> None:
        """Take the ring that replaces one which a faulty worker might still write to."""
        self._map_ring()
        self._pins.close()
        if self._pinned:
            self._pinned = False
            self.pin()

    def take(self) -> Batch:
        """Wait for the next batch."""
        self._check_usable()
        if len(self._idle) == self.groups:
            raise UsageError("No batch is coming: every group awaits actions. send() them first.")
        if self._held == self.slots:
            raise UsageError(
                f"You hold all {self.slots} slots, so the collector is waiting. Release a batch "
                "first, or ask for more slots."
            )
        if self._idle:  # Once every group is stepping, the collector needs no asking.
            self._send("want", self._taken + 1)
        slot, group = self._receive("batch")
        self._taken += 1
        self._held += 1
        self._idle.add(group)
        return Batch(self, slot, group)

    def send(self, group: int, actions: Any) -> None:
        """Step a group whose batch you have taken, and return at once."""
        self._check_usable()
        group = checks.integer("group", group, 0, self.groups - 1)
        if group not in self._idle:
            raise UsageError(f"Group {group} has a batch coming. take() it before sending again.")
        leaves = self._actions.from_user(actions, (self.num_envs // self.groups,))
        parts = zip(leaves, self._action_dtypes, strict=True)
        self._send("step", group, [np.asarray(leaf, dtype).tobytes() for leaf, dtype in parts])
        self._idle.remove(group)

    def clone_state(self) -> list[bytes]:
        """Return each env's snapshot with its score so far. No group may have a batch coming."""
        return list(self._request("clone"))

    def restore_state(self, states: Sequence[bytes]) -> None:
        """Go back to what `clone_state` returned. Each group then delivers where it stands."""
        if not (isinstance(states, list | tuple) and all(isinstance(s, bytes) for s in states)):
            raise UsageTypeError("Pass the list of bytes that clone_state() returned.")
        self._request("restore", states)
        self._idle.clear()

    def reset(self, seed: int | None = None) -> None:
        """Reset all envs, env i with `seed` + i. Each group then delivers its reset."""
        if seed is not None:
            seed = checks.integer("seed", seed, 0, limits.MAX_SEED)
        self._request("reset", seed)
        self._idle.clear()

    def unpack(self, packed: Any) -> BatchData:
        """Return views of copies of `Batch.packed()`, on any device and with any leading axes."""
        from envwire.trainer.batches.tensors import tensor_views

        if tuple(packed.shape[-1:]) != (self.slot_bytes,) or packed.element_size() != 1:
            raise UsageError(f"Pass a uint8 tensor whose last axis has {self.slot_bytes} bytes.")
        return self._data(tensor_views(self._layout, packed))

    def pin(self) -> bool:
        """Register the ring with CUDA, so that copies from it can be asynchronous.

        Returns whether it is pinned; if the driver refuses, it warns and copies still work.
        """
        from envwire.trainer.batches.tensors import pinned

        self._check_usable()
        self._pinned = self._pinned or self._pins.enter_context(pinned(self._ring))
        return self._pinned

    def close(self) -> None:
        """Tell the collector to stop, and let go of the shared memory."""
        with contextlib.suppress(ConnectError):
            self._channel.send("close")
        self._cleanup.close()

    def __enter__(self) -> Batches:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _greeting(self) -> dict[str, Any]:
        version, described = self._receive("hello")
        if version != VERSION:
            raise VersionMismatchError(
                f"The collector's batches have version {version!r:.20}, and these have {VERSION}. "
                "Use the same envwire on both sides."
            )
        return dict(described)

    def _data(self, views: dict[str, Any]) -> BatchData:
        space = self.single_observation_space
        obs = spaces.join(space, (views[name] for name in rows.observation_names(space)))
        known = [field.name for field in dataclasses.fields(BatchData)]
        return BatchData(obs=obs, **{name: views[name] for name in known if name in views})

    def _release(self, slot: int) -> None:
        self._held -= 1
        self._send("release", slot)

    def _request(self, *message: Any) -> Any:
        self._check_usable()
        if len(self._idle) < self.groups:
            raise UsageError("A batch is still coming. take() one of every group first.")
        self._send(*message)
        return self._receive("done")[0]

    def _send(self, *message: Any) -> None:
        # If the collector is gone, the next wait says so, with its last words if it left any.
        with contextlib.suppress(ConnectError):
            self._channel.send(*message)

    def _receive(self, expected: str) -> list[Any]:
        try:
            message = self._channel.receive(self._timeout_s)
        except Error as error:
            self._failure = error
            raise
        match message:
            case [kind, *parts] if kind == expected:
                return parts
            case ["ring"] if self._channel.descriptors:
                self._follow()
                return self._receive(expected)
            case ["failed", fatal, code, text, traceback]:
                failure = error_for(code, text, traceback)
                if not fatal:
                    raise failure
            case None:
                failure = ConnectError(
                    f"The collector has been silent for {self._timeout_s:g} s. If its envs are "
                    "really that slow, raise timeout_s."
                )
            case _:
                failure = ProtocolError(f"The collector sent {message!r:.80}, not {expected!r}.")
        self._failure = failure
        raise failure

    def _check_usable(self) -> None:
        if self._channel.closed:
            raise UsageError("These batches are closed, or belong to the process before the fork.")
        if self._failure is not None:
            raise self._failure
