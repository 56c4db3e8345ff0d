"""Builds the back end of a multi-agent env that the catalog has admitted."""

from __future__ import annotations

import contextlib
import importlib
import sys
from typing import Any

from envwire.atari.ale.multi_agent import MultiAgentEmulator, pettingzoo_options
from envwire.protocol import checks
from envwire.protocol.errors import UsageError, UsageTypeError
from envwire.protocol.messages import MULTI_AGENT_ATARI, EnvSpec, Open
from envwire.system.extras import remedy
from envwire.workers.backends import multi_agent_names, names
from envwire.workers.backends.base import Backend
from envwire.workers.backends.multi_agent import atari
from envwire.workers.backends.multi_agent.backend import MultiAgentBackend
from envwire.workers.backends.multi_agent.mock import MultiAgentMock
from envwire.workers.backends.multi_agent.pettingzoo_envs import AECEnvAdapter, ParallelEnvAdapter
from envwire.workers.backends.permissions import Permissions


def registered() -> list[str]:
    """Return the ids in PettingZoo's registry, or none if PettingZoo has not been imported."""
    zoo = sys.modules.get("pettingzoo")
    return [*getattr(zoo, "aec_registry", ()), *getattr(zoo, "parallel_registry", ())]


def from_name(spec: EnvSpec, request: Open, generation: int, permissions: Permissions) -> Backend:
    options = dict(spec.options)
    if spec.kind == MULTI_AGENT_ATARI:
        if not multi_agent_names.registry_id(spec.name).startswith("atari/"):
            raise names.unknown_multi_agent_env(spec.name, [])
        env = _make(spec.name, pettingzoo_options(options))
        return atari.MultiAgentAtariBackend(MultiAgentEmulator(env.unwrapped), spec.name, request)
    if spec.name == "mock":
        return MultiAgentBackend(MultiAgentMock(spec, generation), request.illegal_action)
    if (max_steps := options.pop("max_episode_steps", None)) is not None:
        max_steps = checks.integer("max_episode_steps", max_steps, 1, 2**62)
    env = _make(spec.name, options)
    return from_instance(env, options, request, permissions, spec.name, max_steps)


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
