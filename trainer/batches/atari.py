"""The trainer's one way to ask whether a pool plays Atari."""

from __future__ import annotations

from envwire.client.multi_agent.pool import MultiAgentPool
from envwire.client.pool import Pool


def is_atari_pool(pool: Pool | MultiAgentPool) -> bool:
    """The single-agent mock counts too. This copies the config, so ask once and not at each step.

    The keys of `info` cannot tell: `game` comes only when one ends, and a Gymnasium env may use
    that name, or `raw_reward`, for something of its own.
    """
    return pool.config["preset"] is not None
