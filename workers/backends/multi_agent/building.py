"""Builds the back end of a multi-agent env that the catalog has admitted."""

from __future__ import annotations

import contextlib
import importlib
import sys
from typing import Any

from envwire.atari import emulators
from envwire.atari.ale.multi_agent import PettingZooAle, pettingzoo_options
from envwire.atari.games import multi_agent
from envwire.protocol import checks
from envwire.protocol.errors import UsageError, UsageTypeError
from envwire.protocol.messages import EMULATORS, MULTI_AGENT_ATARI, EnvSpec, Open
from envwire.system.extras import remedy
from envwire.workers.backends import multi_agent_names, names
from envwire.workers.backends.base import Backend
from envwire.workers.backends.multi_agent import atari
from envwire.workers.backends.multi_agent.backend import MultiAgentBackend
from envwire.workers.backends.multi_agent.mock import MultiAgentMock
from envwire.workers.backends.multi_agent.pettingzoo_envs import AECEnvAdapter, ParallelEnvAdapter
from envwire.workers.backends.permissions import Permissions

_RESERVED_OPTIONS = {"obs_type", "seed", "full_action_space", "max_cycles", "render_mode"}


def registered() -> list[str]:
    """Return the ids in PettingZoo's registry, or none if PettingZoo has not been imported."""
    zoo = sys.modules.get("pettingzoo")
    return [*getattr(zoo, "aec_registry", ()), *getattr(zoo, "parallel_registry", ())]


def from_name(spec: EnvSpec, request: Open, generation: int, permissions: Permissions) -> Backend:
    options = dict(spec.options)
    if spec.kind == MULTI_AGENT_ATARI:
        return _atari_game(spec.name, options, request)
    if spec.name == "mock":
        return MultiAgentBackend(MultiAgentMock(spec, generation), request.illegal_action)
    if (max_steps := options.pop("max_episode_steps", None)) is not None:
        max_steps = checks.integer("max_episode_steps", max_steps, 1, 2**62)
    env = _make(spec.name, options)
    return from_instance(env, options, request, permissions, spec.name, max_steps)


def _atari_game(name: str, options: dict[str, Any], request: Open) -> Backend:
    """Return a game's back end: on the console if it can be, and else on PettingZoo's ALE."""
    if not multi_agent_names.registry_id(name).startswith("atari/"):
        raise names.unknown_multi_agent_env(name, [])
    for option in _RESERVED_OPTIONS & options.keys():
        raise UsageTypeError(
            f"{option} is not for the game to decide. Use the pool's own settings."
        )
    rom = emulators.load_multi_agent_rom(name, options)
    kind = checks.choice("emulator", request.emulator or EMULATORS[0], EMULATORS)
    if rom is not None and kind == "console" and emulators.has_console():
        from envwire.atari.console.emulator import MultiAgentConsole
        from envwire.workers.backends.console_backend import MultiAgentConsoleBackend

        return MultiAgentConsoleBackend(MultiAgentConsole(rom), name, request)
    return atari.MultiAgentAtariBackend(reference_emulator(name, options), name, request)


def reference_emulator(name: str, options: dict[str, Any]) -> PettingZooAle:
    """Return PettingZoo's emulator for one of its Atari envs."""
    rom = emulators.load_multi_agent_rom(name, options)
    env = _make(name, pettingzoo_options(options)).unwrapped
    return PettingZooAle(env, rom.game if rom else None)


def from_instance(
    env: Any,
    options: dict[str, Any],
    request: Open,
    permissions: Permissions,
    name: str = "",
    max_steps: int | None = None,
) -> Backend:
    """Return the back end for a PettingZoo env that has already been made."""
    name = name or str(getattr(env, "metadata", {}).get("name") or type(env.unwrapped).__name__)
    kind = AECEnvAdapter if isinstance(env, _library().AECEnv) else ParallelEnvAdapter
    seated = kind(env, name, dict(options))
    return MultiAgentBackend(seated, request.illegal_action, max_steps, permissions.may_set)


def find(name: str) -> tuple[str, Any]:
    """Return a game's API ("parallel" if it has one, else "aec") and its registry entry."""
    zoo = _library()
    errors, id = zoo.env_registry.exceptions, multi_agent_names.registry_id(name)
    for api in ("parallel", "aec"):
        try:
            return api, zoo.spec(api, id)
        except errors.VersionNotFound as error:
            raise UsageError(f"PettingZoo has no {name!r}: {error}. Name that one.") from None
        except errors.PettingZooRegistryError:
            continue
    raise names.unknown_multi_agent_env(name, registered())


def preload(name: str) -> None:
    """Import a game before workers are forked, which saves each of them most of a second."""
    if name in multi_agent.envs() and emulators.has_console():
        from envwire.atari.console.translator.background import translator_of

        _atari_game(name, {}, Open(envs=[], observe="reduced"))
        if (rom := emulators.load_multi_agent_rom(name, {})) and rom.game:
            translator_of(rom.game, rom.image).take_from_cache()
            return
    with contextlib.suppress(Exception):  # The worker will report the error.
        importlib.import_module(find(name)[1].entry_point.partition(":")[0])


def _make(name: str, options: dict[str, Any]) -> Any:
    zoo, entry = _library(), find(name)
    try:
        return zoo.make(*entry, **options)
    except zoo.env_registry.exceptions.FailedToImport as error:
        raise UsageError(f"{error} ({error.__cause__})") from None
    except (TypeError, ValueError, AssertionError, LookupError, OSError) as error:
        refusal = UsageTypeError if isinstance(error, TypeError) else UsageError
        raise refusal(f"PettingZoo cannot make {name!r}: {error}") from None


def _library() -> Any:
    try:
        import pettingzoo
    except ImportError:
        raise UsageError(
            f"PettingZoo is not installed where the workers run. {remedy('pettingzoo')}"
        ) from None
    return pettingzoo
