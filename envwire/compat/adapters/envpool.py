"""A pool with EnvPool's calls, formats and info keys."""

from __future__ import annotations

import abc
import itertools
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv

from envwire.client import xla
from envwire.client.pool import Observed, Pool
from envwire.client.preprocessing.presets import plays_atari
from envwire.client.state import selection
from envwire.client.stepping.call_guard import warn
from envwire.client.stepping.results import Info, Stepped
from envwire.compat.adapters.envpool_spec import EnvPoolSpec
from envwire.compat.adapters.pending import Columns, PendingResults
from envwire.protocol import checks, ragged, spaces
from envwire.protocol.actions import ActionFormat
from envwire.protocol.errors import UsageError, UsageTypeError

_STEP = ("reward", "terminated", "truncated", "first", "lives_changed")


class EnvPoolBase(abc.ABC):
    """What EnvPool's two faces share. It takes a pool with next-step autoreset.

    EnvPool limits a game in steps rather than frames, so such a game's reset is ours to start.
    Among the columns, the observation's leaves go by their number.
    """

    spec: Any

    def __init__(
        self,
        pool: Pool,
        config: dict[str, Any],
        render_mode: str | None = None,
        render_env_id: int = 0,
    ) -> None:
        ragged.refuse_in(pool, "EnvPool's interface")
        self.pool, self.config, self.render_mode = pool, config, render_mode
        self._is_atari = plays_atari(pool.config)
        self._actions = ActionFormat(pool.single_action_space)
        self._render_env_id = render_env_id
        self._max_steps, count = config["max_episode_steps"], pool.num_envs
        self._elapsed, self._lives = np.zeros((2, count), np.int32)
        self._resumes = np.zeros(count, np.bool_)  # Its episode has ended, and its game has not.
        self._ended = np.zeros(count, np.bool_)
        self._due = np.ones(count, np.bool_)  # Its next step is a new game that we must start.
        self._pending = PendingResults(count, pool.batch_size)
        self.all_env_ids, self.is_async = np.arange(count, dtype=np.int32), pool.batch_size < count

        space = pool.single_observation_space
        if self._is_atari:
            shape = _planar(np.empty((1, *(space.shape or ())), np.uint8)).shape[1:]
            space = gymnasium.spaces.Box(0, 255, shape, np.uint8)
        self.spec = EnvPoolSpec(config, space, pool.single_action_space, self._is_atari)

    @abc.abstractmethod
    def _formatted(self, columns: Columns) -> Any:
        """Return what `recv` does."""

    def step(self, action: Any, env_id: Any = None) -> Any:
        self.send(action, env_id)
        return self.recv()

    def send(self, action: Any, env_id: Any = None) -> None:
        space = self._actions.space
        nested = isinstance(space, gymnasium.spaces.Dict)
        if isinstance(action, dict) and "action" in action and not nested:
            action, env_id = action["action"], action.get("env_id") if env_id is None else env_id
        self._pending.check_idle(envs := self._chosen(env_id))
        due = self._due[envs]
        if not due.any():
            self.pool.send(np.asarray(action) if space.shape == () else action, env_id)
        else:
            leaves = self._actions.from_user(action, (len(envs),))
            if not due.all():
                self.pool.send(spaces.join(space, (leaf[~due] for leaf in leaves)), envs[~due])
        self._pending.add(envs)
        if due.any():
            self._restart(envs[due])

    def recv(self) -> Any:
        """Return the first `batch_size` envs to finish; in sync mode, all that were sent."""
        return self._formatted(self._pending.take(self._collect))

    def async_reset(self) -> None:
        self._restart(self.all_env_ids)

    def xla(self) -> xla.Functions:
        """Return `handle, recv, send, step`, for JAX programs under `jit` and `lax.scan`."""

        def example(rows: int | None) -> Any:
            rows = self.pool.batch_size if rows is None or self.is_async else rows
            fixed = self.pool._fixed_results("xla()").example(rows)
            return self._formatted(self._columns(np.zeros(rows, np.int32), fixed))

        return xla.functions(self.recv, self.send, self.step, example)

    def render(self, env_ids: Any = None) -> Any:
        return np.stack(self.pool.render(self._render_env_id if env_ids is None else env_ids))

    def seed(self, seed: Any = None) -> None:
        """As in EnvPool, this only warns."""
        warn("seed() has no effect. Pass seed to make().", UserWarning)

    def __len__(self) -> int:
        return len(self.all_env_ids)

    def __repr__(self) -> str:
        settings = ", ".join(f"{key}={value!r}" for key, value in self.config.items())
        return f"{type(self).__name__}({settings})"

    __str__ = __repr__

    def _chosen(self, env_id: Any) -> np.ndarray:
        return self.all_env_ids if env_id is None else selection.by_indices(env_id, len(self)).given

    def _reset(self, envs: np.ndarray, seed: Any) -> Any:
        if not len(envs):
            raise UsageError("reset() needs at least one env. Name one, or skip the call.")
        self._restart(envs, seed)
        return self.recv()

    def _restart(self, envs: np.ndarray, seed: Any = None) -> None:
        """Start new games, and hold their first observations."""
        seeds = selection.seeds_for(seed, len(self))
        obs, info = self.pool.reset_indices(envs, [seeds[env] for env in envs])
        self._elapsed[envs] = self._due[envs] = 0
        self._ended[envs], no = True, np.zeros(len(self), np.bool_)
        whole = self._columns(self.all_env_ids, (obs, np.zeros(len(self)), no, no, info))
        columns = {key: column[envs] for key, column in whole.items()}
        self._note(columns)
        self._pending.hold(columns)
        self._pending.add(envs)

    def _collect(self, order: np.ndarray | None) -> Columns:
        obs, reward, terminated, truncated, info = self.pool.recv(order)
        envs = info["env_id"]
        before, was_reset = self._elapsed[envs], self._ended[envs]
        elapsed = np.where(was_reset, before * self._resumes[envs], before + 1)
        self._elapsed[envs] = elapsed
        if self._is_atari:
            self._due[envs] = capped = elapsed >= self._max_steps
            truncated = truncated | capped
            self._resumes[envs] = terminated & ~truncated & ~info["game_over"]
        columns = self._columns(envs, (obs, reward, terminated & ~truncated, truncated, info))
        self._note(columns)
        return columns

    def _note(self, columns: Columns) -> None:
        envs = columns["env_id"]
        self._ended[envs] = columns["step_terminated"] | columns["step_truncated"]
        self._lives[envs] = columns.get("lives", 0)

    def _columns(self, envs: np.ndarray, stepped: Stepped) -> Columns:
        obs, reward, terminated, truncated, info = stepped
        columns: Columns = dict(enumerate(spaces.split(self.pool.single_observation_space, obs)))
        first = self._ended[envs]
        changed = (info["lives"] != self._lives[envs]) & ~first if self._is_atari else first & False
        step = reward.astype(np.float32), terminated, truncated, first, changed
        columns |= {f"step_{name}": column for name, column in zip(_STEP, step, strict=True)}
        columns["env_id"], columns["elapsed_step"] = envs.astype(np.int32), self._elapsed[envs]
        if self._is_atari:
            columns["lives"], columns["ram"] = info["lives"].astype(np.int32), info["ram"]
            columns["reward"] = info["raw_reward"].astype(np.float32)
            columns["terminated"] = info["game_over"].astype(np.int32)
        return columns

    def _parts(self, columns: Columns) -> tuple[Any, Columns, Info]:
        """Return the observation, what belongs to the step, and the info."""
        obs = spaces.join(self.spec.observation_space, map(columns.pop, itertools.count()))
        step = {name: columns.pop(f"step_{name}") for name in _STEP}
        info = columns | {"players": {"env_id": columns["env_id"].copy()}}
        return _planar(obs) if self._is_atari else obs, step, info


class EnvPool(EnvPoolBase, VectorEnv[Any, Any, Any], gymnasium.Env[Any, Any]):  # type: ignore[misc]
    """The face for Gymnasium. As in EnvPool, the spaces are those of one env."""

    def __init__(
        self,
        pool: Pool,
        config: dict[str, Any],
        render_mode: str | None = None,
        render_env_id: int = 0,
    ) -> None:
        super().__init__(pool, config, render_mode, render_env_id)
        self.observation_space = self.single_observation_space = self.spec.observation_space
        self.action_space = self.single_action_space = pool.single_action_space
        self.num_envs, self.is_vector_env, self.metadata = pool.num_envs, True, pool.metadata

    def reset(
        self, env_id: Any = None, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> Observed:
        """Reset all envs or `env_id`, and `recv` once. Unlike EnvPool's, it heeds `seed`."""
        if not isinstance(options, dict | None):
            raise UsageTypeError(f"options must be a dict, not {options!r:.80}.")
        checks.keywords("reset()", options or {}, ["reset_mask"])
        if options and options["reset_mask"] is not None:
            if env_id is not None:
                raise UsageError("Pass either env_id or options['reset_mask'], not both.")
            env_id = selection.by_mask(options["reset_mask"], self.num_envs).given
        obs, *_, info = self._reset(self._chosen(env_id), seed)
        return obs, info

    def close_extras(self, **kwargs: Any) -> None:
        self.pool.close()

    def _formatted(self, columns: Columns) -> Stepped:
        obs, step, info = self._parts(columns)
        return obs, step["reward"], step["terminated"], step["truncated"], info


def _planar(stacks: np.ndarray) -> np.ndarray:
    """Turn color stacks into (envs, 3 * stack, height, width)."""
    if stacks.ndim == 4:
        return stacks
    return np.moveaxis(stacks, 4, 2).reshape(len(stacks), -1, *stacks.shape[2:4])
