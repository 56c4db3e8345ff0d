"""The networks' inputs in a multi-agent env: one row per seat, stored on the device.

The rows are in the pool's order, in which each policy's rows within a group are adjacent.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from gymnasium import spaces as gym_spaces
from torch import Tensor

from envwire.client.multi_agent.pool import MultiAgentPool
from envwire.client.multi_agent.results import AgentBatch
from envwire.client.preprocessing.presets import plays_atari
from envwire.protocol import rows, spaces
from envwire.trainer.networks.agent import Agent
from envwire.trainer.networks.encoders import is_image
from envwire.trainer.ppo.rollout import storage_dtype


class Outcomes(NamedTuple):
    """Each row's summed reward and its flags, since `take_outcomes` last cleared them."""

    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    faulted: np.ndarray


@dataclass(frozen=True, slots=True, kw_only=True)
class PolicyStep:
    """The inputs and outputs of one forward pass, for some rows."""

    obs: list[Tensor]
    legal: Tensor | None
    first: Tensor
    memory: Tensor  # The LSTM state before the pass.
    actions: Tensor
    log_probs: Tensor
    values: Tensor

    def named(self) -> dict[str, Tensor]:
        named = {f"obs{index}": leaf for index, leaf in enumerate(self.obs)}
        named |= {} if self.legal is None else {"legal": self.legal}
        others = ("first", "memory", "actions", "log_probs", "values")
        return named | {name: getattr(self, name) for name in others}


def input_space(pool: MultiAgentPool) -> spaces.Space:
    """Return the space of the networks' input: an observation of `pool`, plus the seat."""
    return space_with_seat(pool.single_observation_space, pool.num_seats, plays_atari(pool.config))


def space_with_seat(space: spaces.Space, seats: int, atari: bool) -> spaces.Space:
    """Extend an observation space so that the network can tell which seat it plays.

    Atari shows every seat the same picture, so its frame stack gets one more plane for each bit of
    the seat's number. Images of other envs are left unchanged. An observation that is not an image
    is paired with the seat's number in a `Tuple`.
    """
    if not is_image(space):
        return gym_spaces.Tuple([space, gym_spaces.Discrete(seats)])
    assert isinstance(space, gym_spaces.Box)
    planes = (seats - 1).bit_length() if atari else 0
    shape = (space.shape[0] + planes, *space.shape[1:])
    return gym_spaces.Box(space.low.min(), space.high.max(), shape, np.dtype(space.dtype).type)


class NetworkInputs:
    """The latest observation, legal mask and LSTM state of every row of a multi-agent pool."""

    def __init__(self, pool: MultiAgentPool, agent: Agent) -> None:
        count, extended = pool.lineup.num_rows, input_space(pool)
        self._space = pool.single_observation_space
        self.memory = agent.new_memory(count)

        def zeros(*shape: int, dtype: torch.dtype) -> Tensor:
            return self.memory.new_zeros(count, *shape, dtype=dtype)

        self.obs = [
            zeros(*leaf.shape or (), dtype=storage_dtype(leaf)) for leaf in spaces.leaves(extended)
        ]
        actions = rows.masked_actions(pool.single_action_space)
        self.legal = zeros(actions, dtype=torch.bool) if actions else None
        self.first = zeros(dtype=torch.bool)  # The seat has not moved in this game yet.
        self.outcomes = Outcomes(np.zeros(count, np.float32), *np.zeros((3, count), np.bool_))
        self.acting = np.zeros(count, np.bool_)
        self.version = np.zeros(count, np.int64)  # Which network plays the row.

        # Split `obs` into views for the env's observation and for the seat. For seat s, the seat's
        # view is filled with `_seat_codes[s]`.
        seats = torch.arange(pool.num_seats)
        if isinstance(extended, gym_spaces.Box):
            image, depth = self.obs[0], (self._space.shape or ())[0]
            self._env_leaves, self._seat = [image[:, :depth]], image[:, depth:]
            bits = seats[:, None] >> torch.arange(self._seat.shape[1]) & 1
            seats = bits.view(*bits.shape, *[1] * (image.ndim - 2)) * float(extended.high.max())
        else:
            *self._env_leaves, self._seat = self.obs
        self._seat_codes = seats.to(self._seat)

    def load(self, batch: AgentBatch) -> None:
        """Store a batch of any rows. Where a game begins, outcomes and LSTM state are cleared."""
        at = batch.rows
        begun = at[batch.first]
        for array in self.outcomes:
            array[begun] = 0
        self.outcomes.reward[at] += batch.reward
        self.outcomes.terminated[at] |= batch.terminated
        self.outcomes.truncated[at] |= batch.truncated
        self.outcomes.faulted[at] |= batch.error_code != 0
        self.acting[at], self.version[at] = batch.acting, batch.version

        # A group's batch has adjacent rows, which a slice can address. Only the batch of an
        # opponent swap has scattered rows.
        adjacent = at[-1] - at[0] + 1 == len(at)
        target = slice(int(at[0]), int(at[-1]) + 1) if adjacent else self.upload(at)
        leaves = spaces.split(self._space, batch.obs)
        for stored, leaf in zip(self._env_leaves, leaves, strict=True):
            stored[target] = self.upload(leaf).to(stored.dtype)
        self._seat[target] = self._seat_codes[self.upload(batch.seat)]
        if self.legal is not None and batch.legal_mask is not None:
            self.legal[target] = self.upload(batch.legal_mask)
        if len(begun):
            self.first.index_fill_(0, index := self.upload(begun), True)
            self.memory.index_fill_(0, index, 0)

    def take_outcomes(self, at: slice, chosen: np.ndarray) -> Outcomes:
        """Return and clear the outcomes of the `chosen` rows among `at`. Other rows read as 0."""
        outcomes = Outcomes(*(array[at] * chosen for array in self.outcomes))
        for array in self.outcomes:
            array[at][chosen] = 0
        return outcomes

    def decide(
        self,
        at: slice,
        networks: Mapping[int, Agent],
        moving: np.ndarray,
        generator: torch.Generator | None,
    ) -> PolicyStep:
        """Run each row of `at` through its version's network, and sample the actions.

        Every version that occurs in the slice runs on the whole slice, and each row then keeps its
        own version's result. This avoids gathering observations. Only the rows that are `moving`
        advance their LSTM state.
        """
        obs, legal = [leaf[at] for leaf in self.obs], None if self.legal is None else self.legal[at]
        first, before = self.first[at].clone(), self.memory[at].clone()
        results: list[Tensor] = []
        for version in np.unique(self.version[at]).tolist():
            network = networks[version]
            policy, values, memory = network(obs, legal, first, before)
            actions = network.head.sample(policy, generator)
            outputs = [actions, network.head.log_prob(policy, actions), values, memory]
            if results:
                chosen = self.upload(self.version[at] == version)
                outputs = [_where(chosen, *pair) for pair in zip(outputs, results, strict=True)]
            results = outputs
        actions, log_probs, values, memory = results
        moved = self.upload(moving)
        self.memory[at], self.first[at] = _where(moved, memory, before), first & ~moved
        return PolicyStep(
            obs=obs,
            legal=legal,
            first=first,
            memory=before,
            actions=actions,
            log_probs=log_probs,
            values=values,
        )

    def carried_state(self) -> dict[str, Tensor]:
        """Return views of the state that passes between rollouts, other than the envs' own."""
        outcomes = {k: torch.from_numpy(array) for k, array in self.outcomes._asdict().items()}
        return outcomes | {"first": self.first, "memory": self.memory}

    def upload(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, device=self.memory.device)


def _where(chosen: Tensor, these: Tensor, others: Tensor) -> Tensor:
    """`torch.where` with one condition per row."""
    return torch.where(chosen.view(-1, *[1] * (these.ndim - 1)), these, others)
