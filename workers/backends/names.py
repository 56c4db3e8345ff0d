"""Resolves the env names that people type to EnvSpecs, and builds the errors for unknown names."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any

from envwire.atari.games import roms
from envwire.atari.games.roms import ROM_SUFFIXES, bundled_roms, fold, game_name, parse_id
from envwire.protocol import checks
from envwire.protocol.errors import UsageError, suggest
from envwire.protocol.messages import MULTI_AGENT, EnvSpec
from envwire.workers.backends import multi_agent_names

MOCK_SCRIPT = ("episode_length", "rewards", "lives", "frames", "num_actions", "echo")
MOCK_FAULT_OPTIONS = ("raise_at", "hang_at", "crash_at", "garbage_at", "fault_envs", "faults")
MOCK_OPTIONS = MOCK_SCRIPT + MOCK_FAULT_OPTIONS
WEISS = "weiss-sim"
_ATARI_ENTRY_POINTS = ("ale_py", "envwire.compat.ale")


def resolve(name: str | os.PathLike[str]) -> EnvSpec:
    """Return a name's EnvSpec. A name that is not a game, ROM or mock is a Gymnasium id."""
    text = os.fsdecode(name)
    if isinstance(name, os.PathLike) or text.strip().casefold().endswith(ROM_SUFFIXES):
        return EnvSpec(kind="atari", name=os.path.abspath(checks.path("The ROM", text.strip())))
    if len(text) > 1000:
        raise UsageError(f"An env name has at most 1,000 characters, not {len(text):,}.")
    if fold(text) == "mock":
        return EnvSpec(kind="mock", name="mock")
    if fold(text) == fold(WEISS):
        return EnvSpec(kind="gym", name=WEISS)
    # A user's registered "Tetris-v0" wins over the Atari game of that name. If gymnasium has not
    # been imported, nothing can be registered.
    registered = getattr(sys.modules.get("gymnasium"), "registry", {}).get(text.strip())
    if registered is not None and not str(registered.entry_point).startswith(_ATARI_ENTRY_POINTS):
        return EnvSpec(kind="gym", name=registered.id)
    if spec := multi_agent_names.unmistakable_game(text):
        return spec
    if game := game_name(text):
        return EnvSpec(kind="atari", name=game)
    if text.startswith(("/", "./", "../", "~")):
        return resolve(Path(text))
    return EnvSpec(kind="gym", name=text.strip())


def settings_of_id(env: object) -> dict[str, Any]:
    """Return the keywords of `make` that an Atari id such as "Pong-v4" implies, if any."""
    is_game = isinstance(env, str) and resolve(env).kind == "atari"
    return roms.settings_of_id(str(env)) if is_game else {}


def resolve_multi_agent(name: str) -> EnvSpec:
    """Like `resolve`, for a multi-agent pool. An unknown name is taken for a PettingZoo id."""
    if len(name) > 1000:
        raise UsageError(f"An env name has at most 1,000 characters, not {len(name):,}.")
    own = {fold(each): each for each in ("mock", WEISS)}.get(fold(name), name.strip())
    return multi_agent_names.game(name) or EnvSpec(kind=MULTI_AGENT, name=own)


def unknown_multi_agent_env(name: str, registered: list[str]) -> UsageError:
    near = suggest(name, [*multi_agent_names.GAMES, "mock", WEISS, *registered])
    return UsageError(
        f"There is no multi-agent env named {name!r:.200}.{near} Give a PettingZoo game, such as "
        f"'connect_four_v3' or 'pong_v3', or {WEISS!r} or 'mock'."
    )


def unknown_env(name: str, registered: list[str]) -> UsageError:
    if game := multi_agent_names.game(name):
        return UsageError(
            f"There is no env named {name!r} for one agent. For PettingZoo's game, write "
            f"{game.name!r}; it is played with make_multi_agent() or `envwire train --self-play`."
        )
    parsed = parse_id(name)
    known = [*bundled_roms(), "mock", WEISS, *registered]
    near = suggest(parsed["game"] if parsed else name, known)
    return UsageError(
        f"There is no env named {name!r}.{near} Give an Atari game (`envwire games` lists them), "
        "the path of a ROM, a registered Gymnasium id, or 'mock'."
    )
