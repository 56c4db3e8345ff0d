"""How the trainer makes and names envs. It lies below `make`, so `envwire.training` hands it in."""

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
    make: Callable[..., Pool]
    make_multi_agent: Callable[..., MultiAgentPool]
    open_batches: Callable[..., Batches]
    resolve: Callable[[str], EnvSpec]  # What a name means to `make`.
    # The keywords of `make` that an Atari id stands for, less those that the given ones override.
    settings_of_id: Callable[[str, dict[str, Any]], dict[str, Any]]
    multi_agent_game: Callable[[str], EnvSpec | None]  # The PettingZoo game that a name spells.
    known_seats: Callable[[str], int | None]  # None where only making the env can tell.

    def is_atari(self, env: str) -> bool:
        return self.resolve(env).kind in ATARI_KINDS

    def is_multi_agent_atari(self, env: str) -> bool:
        spec = self.multi_agent_game(env)
        return spec is not None and spec.kind == MULTI_AGENT_ATARI

    def canonical_name(self, env: str) -> str:
        """One spelling for each env, which also holds in another working directory."""
        return self.resolve(env).name

    def multi_agent_name(self, env: str) -> str:
        """Return the spelling that means the multi-agent game everywhere: pong_v3 for pong."""
        spec = self.multi_agent_game(env)
        return env if spec is None else spec.name
