"""Describes a back end's observations and actions, from which its row layout follows."""

from __future__ import annotations

import abc
from dataclasses import dataclass, field

import gymnasium
import numpy as np

from envwire.protocol import ragged, rows, spaces
from envwire.protocol.messages import ACTION_MEANINGS, STRENGTHS, Description, Open
from envwire.workers.backends import actions


@dataclass(frozen=True, slots=True, kw_only=True)
class GroupSchema:
    """The spaces and the row layout that all envs of a worker share. Spaces are per seat."""

    observation_space: spaces.Space
    action_space: spaces.Space
    row: np.dtype[np.void]
    action_reader: actions.ActionReader
    action_meta_size: int = 0


class Format(abc.ABC):
    """One env's spaces. Envs can share a worker only if their formats are equal."""

    @abc.abstractmethod
    def schema(self, envs: list[Description]) -> GroupSchema:
        """Return the schema for a worker of these envs, which all have this format."""


@dataclass(frozen=True, slots=True, kw_only=True)
class SpacesFormat(Format):
    """The format of any env that Gymnasium spaces describe. See `rows.env_row` for its row."""

    observation_space: spaces.Space
    action_space: spaces.Space
    action_meta_size: int = 0
    seats: int | None = None  # None for an env of one agent.

    def schema(self, envs: list[Description]) -> GroupSchema:
        observation, action, seats = self.observation_space, self.action_space, self.seats
        if seats:
            ragged.refuse(observation, "A multi-agent pool")
        in_rows = ragged.in_rows(observation)
        return GroupSchema(
            observation_space=observation,
            action_space=action,
            row=rows.env_row(in_rows, action, self.action_meta_size, len(envs), seats),
            action_reader=actions.SpaceActions(spaces.seated(action, seats) if seats else action),
            action_meta_size=self.action_meta_size,
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class AtariFormat(Format):
    """The format of Atari envs. The Open request picks the observation; screen sizes may differ."""

    request: Open = field(compare=False)
    seats: int | None = None

    def schema(self, envs: list[Description]) -> GroupSchema:
        sizes = [env.console.screen_size for env in envs if env.console]
        reader: actions.ActionReader = actions.FrameCodes()
        if self.seats:
            reader = actions.MultiAgentFrameCodes(self.seats)
        elif STRENGTHS in (self.request.conventions or ()):
            reader = actions.CodesWithStrengths()
        return GroupSchema(
            observation_space=rows.atari_observation_space(self.request, sizes),
            action_space=gymnasium.spaces.Discrete(len(ACTION_MEANINGS)),
            row=rows.atari_row(self.request, sizes, self.seats),
            action_reader=reader,
        )
