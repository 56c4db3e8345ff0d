"""Turns `make`'s `env` argument into `EnvSpec`s, and pickled factories for a private server."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cloudpickle
import gymnasium
from gymnasium.envs.registration import load_env_creator

from envwire.atari.games import roms
from envwire.protocol import checks
from envwire.protocol.errors import UsageError, UsageTypeError
from envwire.protocol.messages import MULTI_AGENT_KINDS, EnvSpec
from envwire.workers.backends import names

EnvName = str | os.PathLike[str] | Callable[..., Any]


def read_envs(
    env: Any, rom_dir: str | os.PathLike[str] | None, private: bool, multi_agent: bool = False
) -> tuple[list[EnvSpec], dict[str, bytes]]:
    """Resolve each env in `env` to a spec.

    Args:
        env: As for `make`: one env, or a list.
        rom_dir: The folder in which to look for Atari games by name, if not ale-py's.
        private: Whether the server is the pool's own. Only such a server unpickles factories.
        multi_agent: Whether names are those of multi-agent games.

    Returns:
        The specs, and the pickled factories that specs of the kind "callable" refer to by name.
    """
    if not (listed := _listed(env)):
        raise UsageError("The list of envs is empty. Name at least one.")
    factories: dict[str, bytes] = {}
    specs = []
    for each in listed:
        if multi_agent and isinstance(each, str):
            spec, factory, name = names.resolve_multi_agent(each), None, each
        elif not multi_agent and isinstance(each, str | os.PathLike):
            spec = names.resolve(each)
            if spec.kind in MULTI_AGENT_KINDS:
                raise UsageError(
                    f"{spec.name} has several seats. Use envwire.make_multi_agent(), or "
                    "`envwire train --self-play`."
                )
            if spec.kind == "atari" and rom_dir is not None and not os.path.isabs(spec.name):
                spec.name = _find_rom(spec.name, checks.path("rom_dir", rom_dir))
            factory = _own_registration(spec.name) if spec.kind == "gym" and private else None
            name = spec.name
        elif callable(each):
            if not private:
                raise UsageError(
                    "A callable cannot go to a daemon, which unpickles nothing. Register the env "
                    "there (`envwire serve --import MODULE --allow ID`) and pass its id."
                )
            factory, name = each, f"{getattr(each, '__name__', 'callable')} {id(each):x}"
            name = each.spec.id if isinstance(each, RegisteredEnv) else name
        else:
            raise UsageTypeError(
                f"env must be a name, {'' if multi_agent else 'a path, '}a callable that makes "
                f"an env, or a list of these; not {each!r:.80}."
            )
        if factory is not None:
            if name not in factories:
                factories[name] = _pickled(factory)
            spec = EnvSpec(kind="callable", name=name)
        specs.append(spec)
    return specs, factories


def settings_of_ids(env: Any, defaults: dict[str, Any]) -> dict[str, Any]:
    """Return the Atari settings that the ids in `env` imply: "ALE/Pong-v5" implies `sticky_p`.

    Args:
        env: As for `make`: one env, or a list.
        defaults: The settings to look for, each with its value for a name that does not set it.

    Raises:
        UsageError: Two ids imply different values of a setting. A pool has one value for all envs.
    """
    by_id = [(each, names.settings_of_id(each)) for each in _listed(env)]
    found = {}
    for key, default in defaults.items():
        values = {settings.get(key, default): each for each, settings in by_id}
        if len(values) > 1:
            both = " and ".join(f"{each!r} has {key}={value!r}" for value, each in values.items())
            raise UsageError(f"{both}, but a pool has one value. Pass {key}, or use ids of a kind.")
        (found[key],) = values
    return found


def keys_left_to_ids(options: dict[str, Any]) -> set[str]:
    """Return the names of the settings that an env id may set, given the user's `options`.

    An explicit keyword overrides the id. A `preset` also overrides the id's `sticky_p`.
    """
    keys = {"obs_type", "sticky_p"} if options.get("preset") is None else {"obs_type"}
    return keys - options.keys()


def _listed(env: Any) -> list[Any]:
    return list(env) if isinstance(env, list | tuple) else [env]


def _own_registration(name: str) -> Callable[..., Any] | None:
    """Return a factory that carries this process's registration of a Gymnasium id, if any.

    The private server is a fresh interpreter, where the user's `gymnasium.register` has not run.
    """
    spec = gymnasium.registry.get(name)
    if spec is None:
        return None
    if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
        creator: Any = load_env_creator(spec.entry_point)
        spec = dataclasses.replace(spec, entry_point=creator)
    return RegisteredEnv(spec)


@dataclasses.dataclass(frozen=True)
class RegisteredEnv:
    """A factory that registers a Gymnasium spec in the worker, and makes its env."""

    spec: Any

    def __call__(self, **options: Any) -> Any:
        from envwire.workers.backends.catalog import gym_env

        spec = self.spec
        if isinstance(spec.entry_point, str):  # Importing its package may register the id.
            with contextlib.suppress(ImportError):  # Gymnasium will raise a clearer error.
                importlib.import_module(spec.entry_point.partition(":")[0])
        gymnasium.registry[spec.id] = spec
        return gym_env(spec.id, options)


def _pickled(factory: Callable[..., Any]) -> bytes:
    try:
        return bytes(cloudpickle.dumps(factory))
    except Exception as error:
        raise UsageTypeError(
            f"The callable cannot be sent to the workers ({error!r:.200}). Create locks, files "
            "and the env itself inside it."
        ) from None


def _find_rom(game: str, folder: Path) -> str:
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        raise UsageError(f"Cannot list rom_dir {str(folder)!r}: {error.strerror}.") from None
    for path in paths:
        if path.suffix.casefold() in roms.ROM_SUFFIXES and roms.fold(path.stem) == roms.fold(game):
            return str(path.absolute())
    raise UsageError(f"There is no {game}.bin in {str(folder)!r}. Add it, or pass the ROM's path.")
