"""The functions through which the trainer makes envs and resolves their names."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from envwire.client.multi_agent.pool import MultiAgentPool
from envwire.client.pool import Pool
from envwire.protocol.messages import ATARI_KINDS, MULTI_AGENT_ATARI, EnvSpec
from envwire.trainer.batches.consumer import Batches


@dataclass(frozen=True, slots=True, kw_only=True)
class EnvFactory:
    """`make` and related functions, passed in because the trainer may not import their layer.

    `envwire/training.py` builds the factory.
    """

    make: Callable[..., Pool]
    make_multi_agent: Callable[..., MultiAgentPool]
    open_batches: Callable[..., Batches]
    resolve: Callable[[str], EnvSpec]  # Resolves an env's name as `make` does.
    # Takes an Atari id and the user's options. Returns the `make` keywords that the id implies,
    # such as `sticky_p` for "Pong-v4", except those that the options override.
    settings_of_id: Callable[[str, dict[str, Any]], dict[str, Any]]
    multi_agent_game: Callable[[str], EnvSpec | None]  # The PettingZoo game of this name, if any.
    known_seats: Callable[[str], int | None]  # A game's default seat count, or None if unknown.

    def is_atari(self, env: str) -> bool:
        return self.resolve(env).kind in ATARI_KINDS

    def is_multi_agent_atari(self, env: str) -> bool:
        spec = self.multi_agent_game(env)
        return spec is not None and spec.kind == MULTI_AGENT_ATARI

    def canonical_name(self, env: str) -> str:
        """Return the env's standard name. For a ROM file this is its absolute path."""
        return self.resolve(env).name

    def multi_agent_name(self, env: str) -> str:
        """Return the unambiguous name of a multi-agent game, such as pong_v3 for pong."""
        spec = self.multi_agent_game(env)
        return env if spec is None else spec.name
