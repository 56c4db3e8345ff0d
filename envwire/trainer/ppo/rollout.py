"""Plays the agent through the batches, and keeps one rollout on the device."""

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
from envwire.trainer.runs import checkpoint_keys as keys
from envwire.trainer.runs.hardware.cuda_graphs import CudaGraphs
from envwire.trainer.runs.hardware.devices import URGENT, Uploader


class Stopwatch:
    """Adds up where this thread's time goes."""

    def __init__(self) -> None:
        self.seconds: Counter[str] = Counter()

    @contextlib.contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.seconds[activity] += time.perf_counter() - began  # type: ignore[assignment]


@dataclass(frozen=True, slots=True)
class Stacking:
    """How single frames, shaped (rows, 1, ...), are stacked on the device."""

    depth: int
    zero_padded: bool = False

    def space(self, frame: spaces.Space) -> gym_spaces.Box:
        assert isinstance(frame, gym_spaces.Box)
        shape = (self.depth, *frame.shape[1:])
        return gym_spaces.Box(0, frame.high.max(), shape, np.dtype(frame.dtype).type)

    def push(self, before: Tensor, frame: Tensor, first: Tensor, out: Tensor) -> None:
        # On a CPU, multiplying by 0 or 1 is six times as fast as torch.where on bytes.
        begins = first.view(-1, *[1] * (frame.ndim - 1)).to(frame.dtype)
        torch.mul(before[:, 1:], 1 - begins, out=out[:, :-1])
        if not self.zero_padded:
            out[:, :-1].add_(frame * begins)
        out[:, -1:] = frame


class Rollout:
    """Tensors are shaped (time, group, row, ...). Time 0 is where the last rollout ended.

    What arrives at time t tells the outcome of the action taken at t - 1.
    """

    def __init__(
        self,
        batches: Batches,
        agent: Agent,
        steps: int,
        stacking: Stacking | None,
        device: torch.device,
        graphs: bool = True,
    ) -> None:
        self._batches, self._agent, self._steps, self._stacking = batches, agent, steps, stacking
        self._uploader, self._cuda_graphs = Uploader(device), CudaGraphs(device, graphs, URGENT)
        if device.type == "cuda":
            batches.pin()
        self.stopwatch = Stopwatch()
        self.abandoned = False  # Another thread sets this to end `collect`, for good.
        self.games: list[tuple[float, int]] = []  # Scores and lengths, from the last rollout.
        self.faults, self.env_steps = 0, steps * batches.num_envs

        def zeros(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.zeros(steps + 1, batches.groups, *shape, dtype=dtype, device=device)

        rows, space = batches.num_envs // batches.groups, batches.single_observation_space
        self._packed = zeros(batches.slot_bytes, dtype=torch.uint8)
        self._data = batches.unpack(self._packed)
        self._arrived = spaces.split(space, self._data.obs)
        self._obs = [
            zeros(rows, *(leaf.shape or ()), dtype=_kept_as(leaf))
            for leaf in spaces.leaves(stacking.space(space) if stacking else space)
        ]
        self._actions = zeros(rows, *agent.head.shape, dtype=agent.head.dtype)
        self._log_probs, self._values = zeros(rows), zeros(rows)
        self._memory = torch.stack([agent.new_memory(rows) for _ in range(batches.groups)])
        self._first_memory = self._memory.clone()
        self.catch_up()

    def catch_up(self) -> None:
        """Take the batches that follow a reset or a restore."""
        for group in range(self._batches.groups):
            self._receive(self._steps, group)

    def carried(self) -> dict[str, Tensor]:
        """Return views of all that the next rollout needs, and restored envs would not tell."""
        obs = {f"obs{index}": leaf[-1] for index, leaf in enumerate(self._obs)}
        state = obs | {"first": self._data.first[-1], "memory": self._memory}
        return keys.PPO_ROLLOUT_KEYS.to_stored(state)

    @torch.no_grad()
    def collect(self, generator: torch.Generator) -> None:
        """Play one rollout."""
        self.games, self.faults = [], 0
        for tensor in (self._packed, *self._obs):
            tensor[0] = tensor[-1]
        self._first_memory.copy_(self._memory)
        # On a GPU, the state that a graph records in inference mode could serve no other graph.
        with torch.inference_mode() if self._values.is_cpu else contextlib.nullcontext():
            self._play(generator)
        if self._agent.value_encoder is not None:  # All at once is much quicker.
            with self.stopwatch.timing("acting"):
                values = self._agent.values_alone([leaf.flatten(0, 2) for leaf in self._obs])
                self._values.copy_(values.view_as(self._values))

    def _play(self, generator: torch.Generator) -> None:
        # The order is fixed, so runs repeat. While one group is served, the others are stepping.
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
        """Return the last rollout. It is valid until the next."""
        data, legal = self._data, self._data.legal_mask
        return Experience(
            obs=[leaf[:-1].flatten(1, 2) for leaf in self._obs],
            legal=None if legal is None else legal[:-1].flatten(1, 2),
            first=data.first[:-1].flatten(1, 2),
            memory=self._first_memory.flatten(0, 1),
            actions=self._actions[:-1].flatten(1, 2),
            log_probs=self._log_probs[:-1].flatten(1, 2),
            values=self._values.flatten(1, 2),
            rewards=data.reward[1:].flatten(1, 2),
            terminated=data.terminated[1:].flatten(1, 2),
            truncated=data.truncated[1:].flatten(1, 2),
            valid=data.valid[1:].flatten(1, 2),
        )

    def _receive(self, step: int, group: int) -> None:
        with self.stopwatch.timing("waiting"):
            batch = self._batches.take()
        assert batch.group == group
        with (
            self.stopwatch.timing("copying"),
            batch,
            self._uploader.copying(batch.packed(), self._packed[step, group]),
        ):
            self._cuda_graphs.run(self._keep, step, group)
            host = batch.arrays()
            self.faults += int(np.count_nonzero(host.error_code))
            for row in np.flatnonzero(host.game_ended):
                self.games.append((float(host.game_return[row]), int(host.game_length[row])))

    def _keep(self, step: int, group: int) -> None:
        at = (step, group)
        for arrived, kept in zip(self._arrived, self._obs, strict=True):
            if self._stacking is None:
                kept[at] = arrived[at]
            else:
                first = self._data.first[at]
                self._stacking.push(kept[step - 1, group], arrived[at], first, kept[at])

    def _act(self, step: int, group: int, generator: torch.Generator) -> None:
        at, agent, legal = (step, group), self._agent, self._data.legal_mask
        obs, legal = [leaf[at] for leaf in self._obs], None if legal is None else legal[at]
        if agent.value_encoder is not None:
            policy = agent.policy_alone(obs, legal)
        else:
            memory = self._memory[group]
            policy, self._values[at], after = agent(obs, legal, self._data.first[at], memory)
            if step < self._steps:
                memory.copy_(after)
        if step < self._steps:  # Of the last, only the value is needed; the next rollout acts.
            self._actions[at] = actions = agent.head.sample(policy, generator)
            self._log_probs[at] = agent.head.log_prob(policy, actions)


def _kept_as(leaf: spaces.Space) -> torch.dtype:
    return torch.uint8 if leaf.dtype == np.uint8 else torch.float32
