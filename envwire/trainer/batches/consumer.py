"""The consumer's side of shared-memory batches. Only the methods that return tensors need torch."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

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

if TYPE_CHECKING:
    from envwire.trainer.batches.tensors import Tensor

Array = TypeVar("Array")  # np.ndarray or torch.Tensor


@dataclass(frozen=True, slots=True, kw_only=True)
class BatchData(Generic[Array]):
    """One step of one group of envs, as numpy arrays or torch tensors with one row per env.

    The fields are views of a slot in shared memory, and are valid until the `Batch` is released.
    All but `obs` and `legal_mask` are shaped `(rows,)`. The rest of the pool's `info` is left out.

    Attributes:
        obs: The observations, nested like the observation space, with leaves shaped `(rows,
            *leaf.shape)`. Where an episode ends, this is its true last observation.
        reward: float32. The reward for the action that was sent last.
        terminated: bool. The episode has reached a terminal state. The env ignores its next action
            and resets, so its next row has `first` set.
        truncated: bool. The episode was cut short. The env resets as after `terminated`.
        first: bool. `obs` begins an episode. Clear any recurrent state here.
        valid: bool. The action was played. False for a reset or a fault. Skip such rows in losses.
        error_code: uint8. An `envwire.ErrorCode`, nonzero if the env has faulted.
        game_ended: bool. A whole game has ended, and not only a life.
        game_return: float64. Where `game_ended`, the game's unclipped score over all lives.
        game_length: int64. Where `game_ended`, the game's number of steps.
        legal_mask: bool, shaped `(rows, actions)`, for a `Discrete` action space. Otherwise None.
    """

    obs: Any
    reward: Array
    terminated: Array
    truncated: Array
    first: Array
    valid: Array
    error_code: Array
    game_ended: Array
    game_return: Array
    game_length: Array
    legal_mask: Array | None = None


class Batch:
    """One slot of the shared ring buffer, as returned by `Batches.take`.

    Nothing writes to the slot until you call `release()` or leave the batch's `with` block. You may
    hold several batches, and release them in any order.

    Attributes:
        group: The group of envs whose step this is. Pass it to `Batches.send`.
        slot: The index of the slot in the ring.
    """

    def __init__(self, owner: Batches, slot: int, group: int) -> None:
        self.slot, self.group = slot, group
        self._owner, self._held = owner, True
        # Keep our own references, since `owner` moves to a new ring after a worker's fault.
        self._raw, self._arrays = owner._ring[slot], owner._arrays[slot]

    def arrays(self) -> BatchData[np.ndarray]:
        """View the batch as numpy arrays, without a copy.

        Returns:
            Read-only views of the slot.

        Raises:
            UsageError: The batch was released.
        """
        self._check_held()
        return self._arrays

    def tensors(self) -> BatchData[Tensor]:
        """View the batch as torch tensors, without a copy.

        Returns:
            CPU tensors on the slot's memory.

        Raises:
            UsageError: The batch was released.
        """
        return self._owner.unpack(self.packed())

    def packed(self) -> Tensor:
        """View the whole slot as one tensor, so that it can be uploaded to a GPU in one copy.

        Release the batch only after the upload has finished. `Batches.unpack` splits the uploaded
        tensor into fields.

        Returns:
            A uint8 CPU tensor on the slot's memory, shaped `(batches.slot_bytes,)`.

        Raises:
            UsageError: The batch was released.
        """
        from envwire.trainer.batches.tensors import shared_tensor

        self._check_held()
        return shared_tensor(self._raw)

    def release(self) -> None:
        """Return the slot to the collector, which will overwrite it. A second call does nothing."""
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
    """The consumer's connection to a collector: take batches from it, and send actions to it.

    Get one from `envwire.open_batches`, which has an example, or from `envwire.attach_batches`. Use
    it from one thread at a time. Each group's first batch holds the observations from its reset.
    After that, every `send` yields exactly one batch, in the order sent.

    Attributes:
        num_envs: The number of envs in the collector's pool.
        groups: The number of groups. A batch has `num_envs // groups` rows.
        env_ids: The env behind each row of each group, shaped `(groups, rows)`.
        slots: How many batches the ring buffer holds.
        slot_bytes: The size of one slot.
        single_observation_space: The observation space of one env.
        single_action_space: The action space of one env.
        config: The `config` of the collector's pool.
    """

    def __init__(
        self, connection: socket.socket, timeout_s: float, cleanup: contextlib.ExitStack
    ) -> None:
        # This object takes over `connection`, and the callbacks in `cleanup`, which `close` runs.
        self._cleanup, self._timeout_s = cleanup.pop_all(), timeout_s
        self._channel = Channel(
            connection,
            "The collector of the batches has died. Its error output says why; start it again.",
        )
        self._cleanup.callback(self._channel.close)
        self._pins = self._cleanup.enter_context(contextlib.ExitStack())
        self._channel.set_send_timeout(timeout_s)
        self._failure: Error | None = None
        try:
            description = self._receive_hello()
            self._layout = BlockLayout(description["fields"])
            self.single_observation_space, self.single_action_space = map(
                spaces.from_data, values.from_blob(description["spaces"])
            )
            self.slots: int = description["slots"]
            self._map_ring()
        except BaseException:
            self.close()
            raise
        self.config: dict[str, Any] = json.loads(description["config"])
        self.num_envs: int = self.config["num_envs"]
        self.groups: int = description["groups"]
        self.slot_bytes = self._layout.size
        self.env_ids = np.arange(self.num_envs).reshape(-1, self.groups).T

        self._actions = ActionFormat(self.single_action_space, exact=True)
        self._action_dtypes = [leaf.dtype for leaf in spaces.leaves(self.single_action_space)]
        self._idle: set[int] = set()  # Groups whose batch was taken, and which await actions.
        self._held = self._taken = 0  # Batches held now, and taken in total.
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

    def _switch_ring(self) -> None:
        """Map the new ring that the collector has sent after a worker's fault."""
        self._map_ring()
        self._pins.close()
        if self._pinned:
            self._pinned = False
            self.pin()

    def take(self) -> Batch:
        """Wait for the next batch.

        Returns:
            The batch. Release it when you are done, or use it in a `with` block.

        Raises:
            UsageError: No batch can come, because every group awaits actions or you hold every
                slot.
            ConnectError: The collector has died, or was silent for `timeout_s`.
            WorkerError: The collector's pool has failed, and cannot recover.
        """
        self._check_usable()
        if len(self._idle) == self.groups:
            raise UsageError("No batch is coming: every group awaits actions. send() them first.")
        if self._held == self.slots:
            raise UsageError(
                f"You hold all {self.slots} slots, so the collector is waiting. Release a batch "
                "first, or ask for more slots."
            )
        if self._idle:  # If every group is stepping, the collector publishes without a `want`.
            self._send("want", self._taken + 1)
        slot, group = self._receive("batch")
        self._taken += 1
        self._held += 1
        self._idle.add(group)
        return Batch(self, slot, group)

    def send(self, group: int, actions: Any) -> None:
        """Start the next step of a group, and return without waiting for it.

        Args:
            group: A group whose latest batch you have taken, usually `batch.group`.
            actions: One action per row of the group, shaped `(rows, *single_action_space.shape)`.

        Raises:
            UsageError: The group already has a batch coming, or an action is outside the action
                space. No env has moved.
        """
        self._check_usable()
        group = checks.integer("group", group, 0, self.groups - 1)
        if group not in self._idle:
            raise UsageError(f"Group {group} has a batch coming. take() it before sending again.")
        leaves = self._actions.from_user(actions, (self.num_envs // self.groups,))
        parts = zip(leaves, self._action_dtypes, strict=True)
        self._send("step", group, [np.asarray(leaf, dtype).tobytes() for leaf, dtype in parts])
        self._idle.remove(group)

    def clone_state(self) -> list[bytes]:
        """Save the state of all envs. First take a batch of every group, and send no new actions.

        Returns:
            One `bytes` per env, with its snapshot and the score of its game so far.

        Raises:
            UsageError: A group still has a batch coming.
            SnapshotError: The envs cannot be saved.
        """
        return list(self._request("clone"))

    def restore_state(self, states: Sequence[bytes]) -> None:
        """Restore all envs. First take a batch of every group, and send no new actions.

        Each group then delivers a batch with its restored observations, in which `first` and
        `valid` are False.

        Args:
            states: The list that `clone_state` returned, for this pool or one configured alike.

        Raises:
            UsageError: A group still has a batch coming.
            SnapshotError: The states are damaged, or do not fit these envs.
        """
        if not (isinstance(states, list | tuple) and all(isinstance(s, bytes) for s in states)):
            raise UsageTypeError("Pass the list of bytes that clone_state() returned.")
        self._request("restore", states)
        self._idle.clear()

    def reset(self, seed: int | None = None) -> None:
        """Reset all envs. First take a batch of every group, and send no new actions.

        Each group then delivers a batch with its first observations.

        Args:
            seed: Env `i` is seeded with `seed + i`. With None, the envs are not reseeded.

        Raises:
            UsageError: A group still has a batch coming, or the seed is invalid.
        """
        if seed is not None:
            seed = checks.integer("seed", seed, 0, limits.MAX_SEED)
        self._request("reset", seed)
        self._idle.clear()

    def unpack(self, packed: Tensor) -> BatchData[Tensor]:
        """Split a copy of `Batch.packed()`, or a stack of such copies, into its fields.

        Args:
            packed: A uint8 tensor on any device, shaped `(..., slot_bytes)`.

        Returns:
            Views into `packed`. A field's shape is `packed.shape[:-1]` plus its shape in one batch.

        Raises:
            UsageError: `packed` has another dtype or last axis.
        """
        from envwire.trainer.batches.tensors import tensor_views

        if tuple(packed.shape[-1:]) != (self.slot_bytes,) or packed.element_size() != 1:
            raise UsageError(f"Pass a uint8 tensor whose last axis has {self.slot_bytes} bytes.")
        return self._data(tensor_views(self._layout, packed))

    def pin(self) -> bool:
        """Pin (page-lock) the ring for CUDA, so that `non_blocking=True` copies are asynchronous.

        Returns:
            Whether the ring is pinned. If the driver refuses, there is a warning, and copies still
            work.

        Raises:
            UsageError: Torch sees no CUDA device.
        """
        from envwire.trainer.batches.tensors import pinned

        self._check_usable()
        self._pinned = self._pinned or self._pins.enter_context(pinned(self._ring))
        return self._pinned

    def close(self) -> None:
        """Stop the collector, and give up the shared memory. Leaving a `with` block does this."""
        with contextlib.suppress(ConnectError):
            self._channel.send("close")
        self._cleanup.close()

    def __enter__(self) -> Batches:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _receive_hello(self) -> dict[str, Any]:
        version, description = self._receive("hello")
        if version != VERSION:
            raise VersionMismatchError(
                f"The collector's batches have version {version!r:.20}, and these have {VERSION}. "
                "Use the same envwire on both sides."
            )
        return dict(description)

    def _data(self, views: dict[str, Array]) -> BatchData[Array]:
        space = self.single_observation_space
        obs = spaces.join(space, (views[name] for name in rows.observation_names(space)))
        known = [field.name for field in dataclasses.fields(BatchData)]
        return BatchData(obs=obs, **{name: views[name] for name in known if name in views})

    def _release(self, slot: int) -> None:
        self._held -= 1
        self._send("release", slot)

    def _request(self, *message: Any) -> Any:
        """Send a clone, restore or reset request, and return the collector's reply."""
        self._check_usable()
        if len(self._idle) < self.groups:
            raise UsageError("A batch is still coming. take() one of every group first.")
        self._send(*message)
        return self._receive("done")[0]

    def _send(self, *message: Any) -> None:
        # If the collector is gone, the next `_receive` raises, with the collector's error if it
        # sent one.
        with contextlib.suppress(ConnectError):
            self._channel.send(*message)

    def _receive(self, expected: str) -> list[Any]:
        """Wait for a message of the `expected` kind, and return its fields.

        A fatal failure is kept, so that every later call raises it again.
        """
        try:
            message = self._channel.receive(self._timeout_s)
        except Error as error:
            self._failure = error
            raise
        match message:
            case [kind, *parts] if kind == expected:
                return parts
            case ["ring"] if self._channel.descriptors:
                self._switch_ring()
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
