"""What a worker may host, and how each kind of env is built."""

from __future__ import annotations

import fnmatch
import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cloudpickle
import gymnasium
import numpy as np

from envwire.atari.ale.emulator import Emulator
from envwire.atari.games import roms
from envwire.protocol import checks, limits
from envwire.protocol.errors import DeniedError, UsageError, UsageTypeError
from envwire.protocol.messages import SEAT_KINDS, EnvSpec, Open
from envwire.workers.backends import names, seat_names
from envwire.workers.backends.base import Backend
from envwire.workers.backends.console import ConsoleBackend
from envwire.workers.backends.gym.backend import GymBackend
from envwire.workers.backends.mock import MockBackend
from envwire.workers.backends.seats import building

# A load takes 0.12 s, during which the server answers nobody, and keeps 0.5 MB.
_MAX_SPARE_PER_GAME, _MAX_SPARE = 32, 256
_spare: dict[str, list[Emulator]] = {}  # Loaded before a fork; each child uses its own copies.


def preload(game: str, count: int) -> None:
    """Load a bundled game now, so that every process forked later has it at no cost."""
    if game in seat_names.GAMES:
        building.preload(game)
    elif rom := roms.bundled_roms().get(game):
        spare = _spare.setdefault(game, [])
        room = _MAX_SPARE - sum(map(len, _spare.values()))
        spare += [
            Emulator(rom) for _ in range(min(min(count, _MAX_SPARE_PER_GAME) - len(spare), room))
        ]


@dataclass(frozen=True, slots=True, kw_only=True)
class Catalog:
    """The operator's lists. A client's text is matched against them, never imported or opened."""

    envs: tuple[str, ...] = ("atari", "mock")  # Names, Gymnasium id patterns and ROM paths.
    options: tuple[str, ...] = ()  # Keywords for Gymnasium envs, and keys of reset options.
    attributes: tuple[str, ...] = ()  # For Call and SetAttr.
    trusting: bool = False  # A private server: its only client is its owner.
    factories: dict[str, bytes] = field(default_factory=dict)  # From the owner's pipe.

    def check(self) -> None:
        """Refuse entries that match nothing, which are most likely mistyped."""
        for entry in self.envs:
            spec = names.resolve(entry)
            if os.path.isabs(spec.name):
                Emulator(Path(spec.name))
            elif spec.kind in SEAT_KINDS:
                building.find(spec.name)
            elif spec.kind == "gym" and not fnmatch.filter(
                ["atari", names.WEISS, *gymnasium.registry, *building.registered()], spec.name
            ):
                raise names.unknown_env(entry, list(gymnasium.registry))

    def build(self, spec: EnvSpec, request: Open, generation: int) -> Backend:
        if spec.kind == "callable" and spec.name in self.factories:
            env = cloudpickle.loads(self.factories[spec.name])(**spec.options)
            if isinstance(env, gymnasium.Env):
                return GymBackend(env, "", request.illegal_action, self._may_set)
            zoo = sys.modules.get("pettingzoo")
            if zoo and isinstance(env, zoo.AECEnv | zoo.ParallelEnv):
                return building.from_instance(env, spec.options, request)
            raise UsageTypeError(
                f"The callable must return a gymnasium.Env, not {env!r:.80}; or for "
                "make_multi_agent(), a PettingZoo env."
            )
        if spec.kind in SEAT_KINDS:
            self._admit_seats(spec)
            return building.from_name(spec, request, generation)
        name = self._admit(spec)
        if spec.kind == "mock":
            _check_script(spec.options)
            return MockBackend(spec, request, generation)
        if spec.kind == "atari":
            return _atari(name, spec.options, request)
        self._check_env_options(spec)
        return GymBackend(gym_env(name, spec.options), name, request.illegal_action, self._may_set)

    def serves_game(self, game: str) -> bool:
        """Say whether `game` is a bundled one that clients may ask for."""
        if game in seat_names.GAMES:
            return self._serves_seats(game)
        return game in roms.bundled_roms() and (
            self.trusting or any(e == "atari" or names.resolve(e).name == game for e in self.envs)
        )

    def check_options(self, keys: Iterable[str]) -> None:
        for key in keys:
            self._permit("option", key, self.options)

    def _check_env_options(self, spec: EnvSpec) -> None:
        self.check_options(
            key
            for key, value in spec.options.items()
            if key != "max_episode_steps" and (key, value) != ("render_mode", "rgb_array")
        )

    def check_attribute(self, name: str) -> None:
        self._permit("attribute", name, self.attributes)

    def _may_set(self, attribute: str) -> bool:
        return self.trusting or attribute in self.attributes

    def _permit(self, what: str, name: str, allowed: tuple[str, ...]) -> None:
        if not (self.trusting or name in allowed):
            raise DeniedError(
                f"The {what} {name!r:.80} is not allowed here. Its operator can list it with "
                f"--allow-{what}."
            )

    def _admit(self, spec: EnvSpec) -> str:
        """Return the name to build. A ROM's path always comes from the operator's list."""
        bundled = spec.kind == "atari" and spec.name in roms.bundled_roms()
        registered = spec.kind == "gym" and spec.name in (*gymnasium.registry, names.WEISS)
        if self.trusting and spec.kind in ("atari", "mock", "gym"):
            return spec.name
        for entry in self.envs:
            allowed = names.resolve(entry)
            if entry == "atari":
                if bundled:
                    return spec.name
            elif allowed.kind != spec.kind:
                continue
            elif registered and fnmatch.fnmatchcase(spec.name, allowed.name):
                return spec.name
            elif spec.kind != "gym" and Path(spec.name).name == Path(allowed.name).name:
                return allowed.name
        if spec.kind == "gym" and not registered:
            raise names.unknown_env(spec.name[:200], list(gymnasium.registry))
        raise self._not_served(spec)

    def _serves_seats(self, name: str) -> bool:
        """Multi-agent envs are listed by name: neither "atari" nor a pattern covers them."""
        listed = (names.resolve(entry) for entry in self.envs)
        return self.trusting or any(each.kind != "atari" and each.name == name for each in listed)

    def _admit_seats(self, spec: EnvSpec) -> None:
        if not self._serves_seats(spec.name):
            raise self._not_served(spec)
        if spec.name == "mock":
            _check_script(spec.options)
        else:
            self._check_env_options(spec)

    def _not_served(self, spec: EnvSpec) -> DeniedError:
        served = ", ".join(Path(e).name if os.path.isabs(e) else e for e in self.envs)
        return DeniedError(
            f"{spec.name!r:.200} is not served here, only: {served}. Its operator can list it "
            "with --allow."
        )


def _check_script(options: dict[str, Any]) -> None:
    """The mock turns these arrays into lists, which take forty times the memory."""
    for name, value in options.items():
        if name != "frames" and isinstance(value, np.ndarray):
            checks.integer(
                f"The length of {name!r:.40}", value.size, 0, limits.MAX_CONTAINER_LENGTH
            )


def _atari(name: str, options: dict[str, Any], request: Open) -> Backend:
    checks.keywords("An Atari game", options, ("mode", "difficulty"))
    chosen = {k: checks.integer(k, v, 0, 255) for k, v in options.items() if v is not None}
    rom = roms.bundled_roms().get(name, Path(name))
    emulator = _spare[name].pop() if _spare.get(name) and not chosen else Emulator(rom, **chosen)
    return ConsoleBackend(emulator, rom.stem, f"rom:{emulator.rom_md5}", request)


def gym_env(name: str, options: dict[str, Any]) -> gymnasium.Env[Any, Any]:
    if name == names.WEISS:
        from envwire.workers.backends.weiss import make_weiss

        return make_weiss(**options)
    try:
        return gymnasium.make(name, **options)
    except gymnasium.error.UnregisteredEnv:
        raise names.unknown_env(name, list(gymnasium.registry)) from None
    except (TypeError, gymnasium.error.Error) as error:
        refusal = UsageTypeError if isinstance(error, TypeError) else UsageError
        raise refusal(f"Gymnasium cannot make {name!r}: {error}") from None
