"""Collects single-agent rollouts from shared-memory batches, into tensors on the device."""

from __future__ import annotations

import contextlib
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from gymnasium import spaces as gym_spaces
from torch import Tensor

from envwire.protocol import spaces
from envwire.trainer.batches.consumer import Batches
from envwire.trainer.networks.agent import Agent
from envwire.trainer.ppo.experience import Experience
from envwire.trainer.runs.hardware.cuda_graphs import CudaGraphs
from envwire.trainer.runs.hardware.devices import HIGH_PRIORITY, Uploader


class Stopwatch:
    """Sums the seconds spent in each activity."""

    def __init__(self) -> None:
        self.seconds: Counter[str] = Counter()

    @contextlib.contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.seconds[activity] += time.perf_counter() - began  # type: ignore[assignment]


@dataclass(frozen=True, slots=True)
class DeviceFrameStack:
    """Stacks single frames, shaped (rows, 1, ...), on the device, so that less is uploaded.

    At the start of an episode the stack is filled with the first frame, or with zeros if
    `zero_padded`.
    """

    depth: int
    zero_padded: bool = False

    def space(self, frame: spaces.Space) -> gym_spaces.Box:
        """Return the space of a stack, given that of one frame."""
        assert isinstance(frame, gym_spaces.Box)
        shape = (self.depth, *frame.shape[1:])
        return gym_spaces.Box(0, frame.high.max(), shape, np.dtype(frame.dtype).type)

    def push(self, before: Tensor, frame: Tensor, first: Tensor, out: Tensor) -> None:
        """Write the next stacks to `out`: `before` without its oldest frame, followed by `frame`.

        Rows where `first` is set begin an episode, and get a new stack.
        """
        # On a CPU, multiplying by 0 or 1 is six times as fast as torch.where on bytes.
        begins = first.view(-1, *[1] * (frame.ndim - 1)).to(frame.dtype)
        torch.mul(before[:, 1:], 1 - begins, out=out[:, :-1])
        if not self.zero_padded:
            out[:, :-1].add_(frame * begins)
        out[:, -1:] = frame


class SingleAgentRollout:
    """Plays the agent for `steps` steps per env, and stores what happens.

    The tensors are allocated once, shaped (steps + 1, groups, rows, ...). Index 0 is a copy of the
    previous rollout's last index. Index t holds the batch that results from the action at t - 1.
    """

    def __init__(
        self,
        batches: Batches,
        agent: Agent,
        steps: int,
        stacking: DeviceFrameStack | None,
        device: torch.device,
        graphs: bool = True,
    ) -> None:
        self._batches, self._agent, self._steps, self._stacking = batches, agent, steps, stacking
        self._uploader = Uploader(device)
        self._cuda_graphs = CudaGraphs(device, graphs, HIGH_PRIORITY)
        if device.type == "cuda":
            batches.pin()
        self.stopwatch = Stopwatch()
        self.abandoned = False  # Another thread sets this to make `collect` stop. Never cleared.
        self.games: list[tuple[float, int]] = []  # Scores and lengths, from the last rollout.
        self.faults, self.env_steps = 0, steps * batches.num_envs

        def zeros(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.zeros(steps + 1, batches.groups, *shape, dtype=dtype, device=device)

        rows, space = batches.num_envs // batches.groups, batches.single_observation_space
        # Each batch is uploaded as raw bytes, and `_data` views those bytes field by field.
        self._packed = zeros(batches.slot_bytes, dtype=torch.uint8)
        self._data = batches.unpack(self._packed)
        self._uploaded_obs = spaces.split(space, self._data.obs)
        self._obs = [  # The network's input: the uploaded observations, stacked or converted.
            zeros(rows, *(leaf.shape or ()), dtype=storage_dtype(leaf))
            for leaf in spaces.leaves(stacking.space(space) if stacking else space)
        ]
        self._actions = zeros(rows, *agent.head.shape, dtype=agent.head.dtype)
        self._log_probs, self._values = zeros(rows), zeros(rows)
        self._memory = torch.stack([agent.new_memory(rows) for _ in range(batches.groups)])
        self._initial_memory = self._memory.clone()
        self.take_initial_batches()

    def take_initial_batches(self) -> None:
        """Take the batch that each group delivers after a reset or a restore."""
        for group in range(self._batches.groups):
            self._receive(self._steps, group)

    def carried_state(self) -> dict[str, Tensor]:
        """Return views of the state that passes between rollouts, other than the envs' own."""
        obs = {f"obs{index}": leaf[-1] for index, leaf in enumerate(self._obs)}
        return obs | {"first": self._data.first[-1], "memory": self._memory}

    @torch.no_grad()
    def collect(self, generator: torch.Generator) -> None:
        """Play one rollout."""
        self.games, self.faults = [], 0
        for tensor in (self._packed, *self._obs):
            tensor[0] = tensor[-1]
        self._initial_memory.copy_(self._memory)
        # Inference mode is for the CPU only. State that a CUDA graph creates in that mode could not
        # be used by graphs captured outside of it.
        with torch.inference_mode() if self._values.is_cpu else contextlib.nullcontext():
            self._play(generator)
        # With a separate value encoder, compute the values of all steps now. One large forward pass
        # is much faster than one pass per step.
        if self._agent.value_encoder is not None:
            with self.stopwatch.timing("acting"):
                values = self._agent.values_only([leaf.flatten(0, 2) for leaf in self._obs])
                self._values.copy_(values.view_as(self._values))

    def _play(self, generator: torch.Generator) -> None:
        # Groups take turns in a fixed order, so runs are reproducible. While one group's actions
        # are computed, the other groups are stepping.
        for step in range(self._steps + 1):
            if self.abandoned:
                return
            for group in range(self._batches.groups):
                if step:
                    self._receive(step, group)
                with self.stopwatch.timing("acting"):
                    self._cuda_graphs.run(self._act, step, group, generator)
                    if step < self._steps:
                        actions = self._agent.head.for_env(self._actions[step, group])
                        self._batches.send(group, actions)

    def experience(self) -> Experience:
        """Return views of the last rollout, valid until the next `collect`."""
        data, legal = self._data, self._data.legal_mask
        return Experience(
            obs=[leaf[:-1].flatten(1, 2) for leaf in self._obs],
            legal=None if legal is None else legal[:-1].flatten(1, 2),
            first=data.first[:-1].flatten(1, 2),
            memory=self._initial_memory.flatten(0, 1),
            actions=self._actions[:-1].flatten(1, 2),
            log_probs=self._log_probs[:-1].flatten(1, 2),
            values=self._values.flatten(1, 2),
            rewards=data.reward[1:].flatten(1, 2),
            terminated=data.terminated[1:].flatten(1, 2),
            truncated=data.truncated[1:].flatten(1, 2),
            valid=data.valid[1:].flatten(1, 2),
        )

    def _receive(self, step: int, group: int) -> None:
        """Wait for a group's batch, upload it to index `step`, and count its games and faults."""
        with self.stopwatch.timing("waiting"):
            batch = self._batches.take()
        assert batch.group == group
        with (
            self.stopwatch.timing("copying"),
            batch,
            self._uploader.copying(batch.packed(), self._packed[step, group]),
        ):
            self._cuda_graphs.run(self._store_obs, step, group)
            host = batch.arrays()
            self.faults += int(np.count_nonzero(host.error_code))
            for row in np.flatnonzero(host.game_ended):
                self.games.append((float(host.game_return[row]), int(host.game_length[row])))

    def _store_obs(self, step: int, group: int) -> None:
        at = (step, group)
        for uploaded, stored in zip(self._uploaded_obs, self._obs, strict=True):
            if self._stacking is None:
                stored[at] = uploaded[at]
            else:
                first = self._data.first[at]
                self._stacking.push(stored[step - 1, group], uploaded[at], first, stored[at])

    def _act(self, step: int, group: int, generator: torch.Generator) -> None:
        """Run the agent on a group's observations, and store its actions and values."""
        at, agent, legal = (step, group), self._agent, self._data.legal_mask
        obs, legal = [leaf[at] for leaf in self._obs], None if legal is None else legal[at]
        if agent.value_encoder is not None:
            policy = agent.policy_only(obs, legal)
        else:
            memory = self._memory[group]
            policy, self._values[at], after = agent(obs, legal, self._data.first[at], memory)
            if step < self._steps:
                memory.copy_(after)
        # The last index needs only its value, for bootstrapping. The action for that observation is
        # chosen by the next rollout, at its index 0.
        if step < self._steps:
            self._actions[at] = actions = agent.head.sample(policy, generator)
            self._log_probs[at] = agent.head.log_prob(policy, actions)


def storage_dtype(leaf: spaces.Space) -> torch.dtype:
    """Return the dtype in which observations are stored: bytes as they are, the rest as float32."""
    return torch.uint8 if leaf.dtype == np.uint8 else torch.float32
