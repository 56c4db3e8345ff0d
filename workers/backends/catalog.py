"""Builds the right back end for each env that a client asks for."""

from __future__ import annotations

import fnmatch
import importlib
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cloudpickle
import gymnasium

from envwire.atari import emulators
from envwire.protocol.errors import UsageError, UsageTypeError
from envwire.protocol.messages import MULTI_AGENT, MULTI_AGENT_KINDS, EnvSpec, Open
from envwire.system.processes import pickles
from envwire.workers.backends import atari, mock, multi_agent_names, names, weiss
from envwire.workers.backends.base import Backend
from envwire.workers.backends.gym.backend import GymBackend
from envwire.workers.backends.multi_agent import building
from envwire.workers.backends.multi_agent.backend import MultiAgentBackend
from envwire.workers.backends.multi_agent.weiss import MultiAgentWeiss
from envwire.workers.backends.permissions import Permissions

Builder = Callable[[EnvSpec, Open, Permissions], Backend]


def _weiss(spec: EnvSpec, request: Open, permissions: Permissions) -> Backend:
    env = weiss.make_weiss(**spec.options)
    return GymBackend(env, spec.name, request.illegal_action, permissions.may_set)


def _multi_agent_weiss(spec: EnvSpec, request: Open, permissions: Permissions) -> Backend:
    game, max_steps = weiss.weiss_game(spec.options)
    return MultiAgentBackend(MultiAgentWeiss(game), request.illegal_action, max_steps)


# Builders for envs that neither Gymnasium's nor PettingZoo's registry knows, by the kind and name
# of their EnvSpec. Add a new back end here. For a name that envwire does not know, the kind is
# "gym" under `make`, and MULTI_AGENT under `make_multi_agent`. A builder is called only after the
# operator's allow-lists have admitted the env and its options.
BUILDERS: dict[tuple[str, str], Builder] = {
    ("gym", names.WEISS): _weiss,
    (MULTI_AGENT, names.WEISS): _multi_agent_weiss,
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Catalog(Permissions):
    """Builds the envs that the operator's permissions allow."""

    factories: dict[str, bytes] = field(default_factory=dict)  # Pickled, on a private server.
    modules: tuple[str, ...] = ()  # From --import: modules that register envs.

    def import_modules(self) -> None:
        for module in self.modules:
            try:
                importlib.import_module(module)
            except ImportError as error:
                raise UsageError(f"Cannot import {module!r}: {error}. Check PYTHONPATH.") from None

    def check(self) -> None:
        """Refuse --allow entries that match no env, since they are most likely mistyped."""
        own_names = [name for _, name in BUILDERS]
        for entry in self.envs:
            spec = names.resolve(entry)
            if os.path.isabs(spec.name):
                emulators.load_rom(Path(spec.name))
            elif spec.kind in MULTI_AGENT_KINDS:
                building.find(spec.name)
            elif spec.kind == "gym" and not fnmatch.filter(
                ["atari", *own_names, *gymnasium.registry, *building.registered()], spec.name
            ):
                raise names.unknown_env(entry, list(gymnasium.registry))

    def build(self, spec: EnvSpec, request: Open, generation: int, again: bool = False) -> Backend:
        """Make an env's back end. `again` says that this process has made the same env before."""
        if spec.kind == "callable" and spec.name in self.factories:
            return self._from_factory(spec, request, again)
        name = self.admit(spec, [name for kind, name in BUILDERS if kind == spec.kind])
        if spec.kind == "atari":
            return atari.build(name, spec.options, request)
        if spec.kind == "mock" or (spec.kind in MULTI_AGENT_KINDS and name == "mock"):
            mock.check_script(spec.options)  # Its options are harmless, and need no permission.
        else:
            self.check_env_options(spec)
        if builder := BUILDERS.get((spec.kind, name)):
            return builder(spec, request, self)
        if spec.kind == "mock":
            return mock.MockBackend(spec, request, generation)
        if spec.kind in MULTI_AGENT_KINDS:
            return building.from_name(spec, request, generation, self)
        return GymBackend(gym_env(name, spec.options), name, request.illegal_action, self.may_set)

    def _from_factory(self, spec: EnvSpec, request: Open, again: bool) -> Backend:
        load = pickles.loads if again else cloudpickle.loads
        env = load(self.factories[spec.name])(**spec.options)
        if isinstance(env, gymnasium.Env):
            return GymBackend(env, "", request.illegal_action, self.may_set)
        zoo = sys.modules.get("pettingzoo")
        if zoo and isinstance(env, zoo.AECEnv | zoo.ParallelEnv):
            return building.from_instance(env, spec.options, request, self)
        raise UsageTypeError(
            f"The callable must return a gymnasium.Env, not {env!r:.80}; or for "
            "make_multi_agent(), a PettingZoo env."
        )


def preload(game: str) -> None:
    """Load a game's code and data in the template, so that the workers it forks inherit them."""
    if game in multi_agent_names.GAMES:
        building.preload(game)
    else:
        atari.preload(game)


def gym_env(name: str, options: dict[str, Any]) -> gymnasium.Env[Any, Any]:
    try:
        return gymnasium.make(name, **options)
    except gymnasium.error.UnregisteredEnv:
        raise names.unknown_env(name, list(gymnasium.registry)) from None
    except (TypeError, gymnasium.error.Error) as error:
        refusal = UsageTypeError if isinstance(error, TypeError) else UsageError
        raise refusal(f"Gymnasium cannot make {name!r}: {error}") from None
