"""What the host asks of a back end, and what users implement for native snapshots."""

from __future__ import annotations

import abc
from typing import Any

import gymnasium

from envwire.protocol.errors import UsageError
from envwire.protocol.messages import Description, Reset
from envwire.protocol.rows import Rows

Info = dict[Any, Any]


class CloneableEnv(gymnasium.Env[Any, Any], abc.ABC):
    """A Gymnasium env that can save itself, so that its snapshots need no replay.

    envwire saves `np_random`, the last observation and a `TimeLimit`'s count beside your bytes.
    """

    @abc.abstractmethod
    def clone_state(self) -> bytes:
        """Return everything that decides the env's future, and what `render` shows."""

    @abc.abstractmethod
    def restore_state(self, state: bytes) -> None:
        """Continue from what `clone_state` returned. A client sends these bytes: no pickle."""


class Backend(abc.ABC):
    """One hosted env. Reset, restore, and step with publish leave their result in the env's row."""

    description: Description
    seat_names: list[str] | None = None  # Of a multi-agent env.
    running = False  # Whether it may be stepped: an episode has begun and has not ended.

    @abc.abstractmethod
    def bind(self, rows: Rows, index: int) -> None:
        """Write all later results to this row."""

    @abc.abstractmethod
    def reset(self, request: Reset, position: int) -> Info | None:
        """Carry out the part of `request` at `position`."""

    @abc.abstractmethod
    def step(self, action: Any) -> Info | None: ...

    def publish(self) -> None:  # noqa: B027
        """Finish a step's row. A worker does this for all envs in one go, which is faster."""

    @abc.abstractmethod
    def clone(self) -> bytes: ...

    @abc.abstractmethod
    def restore(self, state: bytes, seed: int | None) -> None: ...

    @abc.abstractmethod
    def render(self) -> Any: ...

    def call(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Return an attribute, or its result if it is a method."""
        raise self._no_attributes()

    def set_attr(self, name: str, value: Any) -> None:
        raise self._no_attributes()

    def close(self) -> None:
        self.running = False

    def _no_attributes(self) -> UsageError:
        return UsageError(
            f"{self.description.name} is no Gymnasium env and has no attributes. See pool.config "
            "for its settings and pool.action_meanings for its actions."
        )
