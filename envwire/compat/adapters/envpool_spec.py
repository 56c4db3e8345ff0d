"""The `spec` attribute of an EnvPool env: its config, spaces, array specs and dm_env specs."""

from __future__ import annotations

import dataclasses
import functools
from collections import namedtuple
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces as gym_spaces

from envwire.protocol import spaces
from envwire.system import extras

_PER_PLAYER = -1  # In EnvPool's shapes, a leading -1 means one entry per player.


@dataclasses.dataclass(frozen=True)
class ArraySpec:
    """The shape, dtype and bounds of one array, with the fields of EnvPool's `ArraySpec`."""

    shape: list[int]
    dtype: np.dtype[Any]
    minimum: Any
    maximum: Any
    is_discrete: bool = False


class EnvPoolSpec:
    """The counterpart of EnvPool's `EnvSpec`. All spaces and specs describe one env."""

    def __init__(
        self,
        config: dict[str, Any],
        observation_space: spaces.Space,
        action_space: spaces.Space,
        is_atari: bool,
    ) -> None:
        self.gen_config: Any = namedtuple("Config", config, defaults=config.values())  # type: ignore[misc]
        self.config, self.reward_threshold = self.gen_config(), config.get("reward_threshold")
        self.observation_space = self.gymnasium_observation_space = observation_space
        self.action_space = self.gymnasium_action_space = action_space
        ids = {"env_id": _array("i4"), "players.env_id": _array("i4", _PER_PLAYER)}
        self.action_array_spec = ids | _arrays_of(action_space, "action", ".", _PER_PLAYER)
        self.state_array_spec = {
            **{f"info:{name}": array for name, array in ids.items()},
            "elapsed_step": _array("i4"),
            "done": _array("?"),
            "reward": _array("f4", _PER_PLAYER),
            "discount": _array("f4", _PER_PLAYER, bounds=(0.0, 1.0)),
            "step_type": _array("i4"),
            "trunc": _array("?"),
            **_arrays_of(observation_space, "obs", ":"),
        }
        if is_atari:
            self.state_array_spec |= {
                "info:lives": _array("i4", _PER_PLAYER),
                "info:reward": _array("f4", _PER_PLAYER),
                "info:terminated": _array("i4", _PER_PLAYER, bounds=(0, 1)),
                "info:ram": _array("u1", 128),
            }

    def observation_spec(self) -> Any:
        """Return the dm_env spec of `TimeStep.observation`; see `dm_observation`."""
        arrays = self.state_array_spec
        info = {name[5:]: _dm_spec(name, a) for name, a in arrays.items() if name[:5] == "info:"}
        observed = (_dm_spec(name, a) for name, a in arrays.items() if name[:3] == "obs")
        info["players"] = {"env_id": info.pop("players.env_id")}
        return dm_observation(spaces.join(self.observation_space, observed), info)

    def action_spec(self) -> Any:
        """Return the dm_env spec of an action, without the two arrays of env ids."""
        arrays = list(self.action_array_spec.items())[2:]
        return spaces.join(self.action_space, (_dm_spec(*each) for each in arrays))

    def __repr__(self) -> str:
        return repr(self.config).replace("Config", "EnvSpec", 1)


def dm_observation(obs: Any, info: dict[str, Any]) -> Any:
    """Build EnvPool's `TimeStep.observation`: a named tuple of `obs` and the info's arrays."""
    players = _named_tuple("players", ("env_id",))(**info["players"])
    own = {name: info[name] for name in ("lives", "reward", "terminated", "ram") if name in info}
    state = _named_tuple("State", ("env_id", "players", "obs", *own))
    return state(info["env_id"], players, obs, **own)


@functools.cache
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    """Return a named tuple class. It is cached, so that all results share one type."""
    return namedtuple(name, fields)


def _array(kind: Any, *shape: int, bounds: tuple[Any, Any] | None = None) -> ArraySpec:
    """Return an array's spec. Without `bounds`, the bounds are the dtype's whole range."""
    dtype = np.dtype(kind)
    if bounds is None and dtype.kind == "b":
        bounds = False, True
    elif bounds is None:
        limits: Any = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
        bounds = dtype.type(limits.min).item(), dtype.type(limits.max).item()
    return ArraySpec(list(shape), dtype, *bounds)


def _arrays_of(space: spaces.Space, name: str, separator: str, *lead: int) -> dict[str, ArraySpec]:
    """Return a spec for each leaf of `space`, keyed by its path, such as "obs:position.x".

    `lead` is put in front of each shape.
    """
    if isinstance(space, gym_spaces.Dict | gym_spaces.Tuple):
        parts = space.items() if isinstance(space, gym_spaces.Dict) else enumerate(space)
        nested = (_arrays_of(part, f"{name}{separator}{key}", ".", *lead) for key, part in parts)
        return {key: array for each in nested for key, array in each.items()}
    kind, ends = space.dtype, _bounds(space)
    if isinstance(space, gym_spaces.Discrete) and name.startswith("action"):
        kind = np.dtype(np.int32)
    low, high = (end.flat[0].item() if len(np.unique(end)) == 1 else end for end in ends)
    return {name: _array(kind, *lead, *(space.shape or ()), bounds=(low, high))}


def _bounds(space: gymnasium.Space[Any]) -> list[np.ndarray]:
    """Return the lowest and the highest values of a space that is not nested."""
    if isinstance(space, gym_spaces.Box):
        return [space.low, space.high]
    first = np.asarray(getattr(space, "start", 0))
    count = 2 if isinstance(space, gym_spaces.MultiBinary) else getattr(space, "nvec", None)
    return [first, np.asarray(first + (getattr(space, "n") if count is None else count) - 1)]  # noqa: B009


def _dm_spec(path: str, array: ArraySpec) -> Any:
    """Convert an `ArraySpec` to a dm_env spec, named after the last part of `path`."""
    extras.require("dm", "dm_env's interface", "dm_env")
    from dm_env import specs

    name = path.replace(":", ".").split(".")[-1]
    shape = [n for n in array.shape if n != _PER_PLAYER]
    if not shape and array.dtype.kind in "iu" and array.minimum == 0:
        return specs.DiscreteArray(array.maximum + 1, array.dtype, name)
    return specs.BoundedArray(shape, array.dtype, array.minimum, array.maximum, name)
