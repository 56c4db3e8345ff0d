"""What the networks read: a row per agent on the device, in the order of the pool's rows."""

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


class News(NamedTuple):
    """What has happened to some rows since they were last served. On the host."""

    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    faulted: np.ndarray


@dataclass(frozen=True, slots=True, kw_only=True)
class Entries:
    """What a network read and gave, for some rows."""

    obs: list[Tensor]
    legal: Tensor | None
    first: Tensor
    memory: Tensor  # Before the decision.
    actions: Tensor
    log_probs: Tensor
    values: Tensor

    def named(self) -> dict[str, Tensor]:
        named = {f"obs{index}": leaf for index, leaf in enumerate(self.obs)}
        named |= {} if self.legal is None else {"legal": self.legal}
        others = ("first", "memory", "actions", "log_probs", "values")
        return named | {name: getattr(self, name) for name in others}


def seen_space(pool: MultiAgentPool) -> spaces.Space:
    return with_seat(pool.single_observation_space, pool.num_seats, plays_atari(pool.config))


def with_seat(space: spaces.Space, seats: int, atari: bool) -> spaces.Space:
    """Return the observation with the agent's seat, which Atari's shared picture does not tell.

    A stack of frames gets one more plane for each bit of the seat's number.
    """
    if not is_image(space):
        return gym_spaces.Tuple([space, gym_spaces.Discrete(seats)])
    assert isinstance(space, gym_spaces.Box)
    planes = (seats - 1).bit_length() if atari else 0
    shape = (space.shape[0] + planes, *space.shape[1:])
    return gym_spaces.Box(space.low.min(), space.high.max(), shape, np.dtype(space.dtype).type)


class Inputs:
    def __init__(self, pool: MultiAgentPool, agent: Agent) -> None:
        count, seen = pool.lineup.num_rows, seen_space(pool)
        self._space = pool.single_observation_space
        self.memory = agent.new_memory(count)

        def zeros(*shape: int, dtype: torch.dtype) -> Tensor:
            return self.memory.new_zeros(count, *shape, dtype=dtype)

        self.obs = [
            zeros(*leaf.shape or (), dtype=torch.uint8 if leaf.dtype == np.uint8 else torch.float32)
            for leaf in spaces.leaves(seen)
        ]
        actions = rows.masked_actions(pool.single_action_space)
        self.legal = zeros(actions, dtype=torch.bool) if actions else None
        self.first = zeros(dtype=torch.bool)  # The seat has not moved in this game yet.
        self.news = News(np.zeros(count, np.float32), *np.zeros((3, count), np.bool_))
        self.acting = np.zeros(count, np.bool_)
        self.version = np.zeros(count, np.int64)

        # Where the env's own leaves go, and where the seat goes, with its code for each seat.
        seats = torch.arange(pool.num_seats)
        if isinstance(seen, gym_spaces.Box):
            image, depth = self.obs[0], (self._space.shape or ())[0]
            self._own, self._seat = [image[:, :depth]], image[:, depth:]
            bits = seats[:, None] >> torch.arange(self._seat.shape[1]) & 1
            seats = bits.view(*bits.shape, *[1] * (image.ndim - 2)) * float(seen.high.max())
        else:
            *self._own, self._seat = self.obs
        self._seat_codes = seats.to(self._seat)

    def load(self, batch: AgentBatch) -> None:
        """Take any rows. Where a game begins, nothing is left of the one before."""
        at = batch.rows
        begun = at[batch.first]
        for array in self.news:
            array[begun] = 0
        self.news.reward[at] += batch.reward
        self.news.terminated[at] |= batch.terminated
        self.news.truncated[at] |= batch.truncated
        self.news.faulted[at] |= batch.error_code != 0
        self.acting[at], self.version[at] = batch.acting, batch.version

        # A group's rows are adjacent; only those of a swap are scattered.
        adjacent = at[-1] - at[0] + 1 == len(at)
        target = slice(int(at[0]), int(at[-1]) + 1) if adjacent else self.upload(at)
        for kept, leaf in zip(self._own, spaces.split(self._space, batch.obs), strict=True):
            kept[target] = self.upload(leaf).to(kept.dtype)
        self._seat[target] = self._seat_codes[self.upload(batch.seat)]
        if self.legal is not None and batch.legal_mask is not None:
            self.legal[target] = self.upload(batch.legal_mask)
        if len(begun):
            self.first.index_fill_(0, index := self.upload(begun), True)
            self.memory.index_fill_(0, index, 0)

    def take_news(self, at: slice, chosen: np.ndarray) -> News:
        """Return the news of the rows `at` that are `chosen`, once; the others show none."""
        news = News(*(array[at] * chosen for array in self.news))
        for array in self.news:
            array[at][chosen] = 0
        return news

    def decide(
        self,
        at: slice,
        networks: Mapping[int, Agent],
        moving: np.ndarray,
        generator: torch.Generator | None,
    ) -> Entries:
        """Let each row's version read the rows `at`. Only those `moving` advance their memory.

        Every version reads the whole slice, so nothing is gathered; the choice is made afterwards.
        """
        obs, legal = [leaf[at] for leaf in self.obs], None if self.legal is None else self.legal[at]
        first, before = self.first[at].clone(), self.memory[at].clone()
        results: list[Tensor] = []
        for version in np.unique(self.version[at]).tolist():
            network = networks[version]
            policy, values, memory = network(obs, legal, first, before)
            actions = network.head.sample(policy, generator)
            own = [actions, network.head.log_prob(policy, actions), values, memory]
            if results:
                served = self.upload(self.version[at] == version)
                own = [_where(served, *pair) for pair in zip(own, results, strict=True)]
            results = own
        actions, log_probs, values, memory = results
        moved = self.upload(moving)
        self.memory[at], self.first[at] = _where(moved, memory, before), first & ~moved
        return Entries(
            obs=obs,
            legal=legal,
            first=first,
            memory=before,
            actions=actions,
            log_probs=log_probs,
            values=values,
        )

    def carried(self) -> dict[str, Tensor]:
        """Return views of what restored envs would not tell."""
        news = {name: torch.from_numpy(array) for name, array in self.news._asdict().items()}
        return news | {"first": self.first, "memory": self.memory}

    def upload(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, device=self.memory.device)


def _where(chosen: Tensor, these: Tensor, others: Tensor) -> Tensor:
    return torch.where(chosen.view(-1, *[1] * (these.ndim - 1)), these, others)
