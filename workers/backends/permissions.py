"""The operator's allow-lists: the envs, options and attributes that clients may use."""

from __future__ import annotations

import fnmatch
import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

import gymnasium

from envwire.atari.games import roms
from envwire.protocol.errors import DeniedError
from envwire.protocol.messages import MULTI_AGENT_KINDS, EnvSpec
from envwire.workers.backends import multi_agent_names, names


@dataclass(frozen=True, slots=True, kw_only=True)
class Permissions:
    """Checks a client's requests against the allow-lists, and raises DeniedError.

    A name from a client is only ever compared with these lists. It is never imported or opened,
    unless `trusting` is set.
    """

    envs: tuple[str, ...] = ("atari", "mock")  # Names, Gymnasium id patterns and ROM paths.
    options: tuple[str, ...] = ()  # Keywords for Gymnasium envs, and keys of reset options.
    attributes: tuple[str, ...] = ()  # For Call and SetAttr.
    state: bool = False  # Whether snapshots may read and set all attributes.
    trusting: bool = False  # Allow everything. For a private server, whose client is its owner.

    def serves_game(self, game: str) -> bool:
        """Say whether `game` is a bundled one that clients may ask for."""
        if game in multi_agent_names.GAMES:
            return self._serves_multi_agent(game)
        return game in roms.bundled_roms() and (
            self.trusting or any(e == "atari" or names.resolve(e).name == game for e in self.envs)
        )

    def check_options(self, keys: Iterable[str]) -> None:
        for key in keys:
            self._permit("option", key, self.options)

    def check_env_options(self, spec: EnvSpec) -> None:
        self.check_options(
            key
            for key, value in spec.options.items()
            if key != "max_episode_steps" and (key, value) != ("render_mode", "rgb_array")
        )

    def check_attribute(self, name: str) -> None:
        self._permit("attribute", name, self.attributes)

    def may_set(self, attribute: str) -> bool:
        """Return whether a snapshot may read and set this attribute."""
        return self.trusting or self.state or attribute in self.attributes

    def _permit(self, what: str, name: str, allowed: tuple[str, ...]) -> None:
        if not (self.trusting or name in allowed):
            raise DeniedError(
                f"The {what} {name!r:.80} is not allowed here. Its operator can list it with "
                f"--allow-{what}."
            )

    def admit(self, spec: EnvSpec, own_names: Collection[str]) -> str:
        """Return the name to build, or raise if the env is not allowed.

        On a daemon, a ROM is matched by file name, and the result is the operator's path to it.

        `own_names` are envwire's built-in envs, which count as registered with Gymnasium.
        """
        if spec.kind in MULTI_AGENT_KINDS:
            if not self._serves_multi_agent(spec.name):
                raise self._not_served(spec)
            return spec.name
        bundled = spec.kind == "atari" and spec.name in roms.bundled_roms()
        registered = spec.kind == "gym" and spec.name in (*gymnasium.registry, *own_names)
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

    def _serves_multi_agent(self, name: str) -> bool:
        """A multi-agent env must be listed by name. Neither "atari" nor a pattern includes it."""
        listed = (names.resolve(entry) for entry in self.envs)
        return self.trusting or any(each.kind != "atari" and each.name == name for each in listed)

    def _not_served(self, spec: EnvSpec) -> DeniedError:
        served = ", ".join(Path(e).name if os.path.isabs(e) else e for e in self.envs)
        return DeniedError(
            f"{spec.name!r:.200} is not served here, only: {served}. Its operator can list it "
            "with --allow."
        )
