"""Wraps a pool in EnvPool's interface: its methods, result formats and info keys."""

from __future__ import annotations

import abc
import itertools
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv

from envwire.client import xla
from envwire.client.pool import Pool
from envwire.client.preprocessing.presets import plays_atari
from envwire.client.state import selection
from envwire.client.state.type_aliases import ResetResult
from envwire.client.stepping.call_guard import warn
from envwire.client.stepping.results import Info, Stepped
from envwire.compat.adapters.envpool_spec import EnvPoolSpec
from envwire.compat.adapters.pending import Columns, PendingResults
from envwire.protocol import checks, ragged, spaces
from envwire.protocol.actions import ActionFormat
from envwire.protocol.errors import UsageError, UsageTypeError

# These columns are stored with the prefix "step_", because EnvPool's Atari info has its own
# "reward" and "terminated".
_STEP_COLUMNS = ("reward", "terminated", "truncated", "first", "lives_changed")


class EnvPoolBase(abc.ABC):
    """The methods that EnvPool's Gymnasium and dm_env interfaces share.

    `pool` must use next-step autoreset. EnvPool limits an Atari game in agent steps, while a pool
    limits it in frames. This class therefore counts the steps, truncates the game, and starts the
    next.

    Internally a batch of results is a `Columns` dict. The observation's arrays have the keys 0, 1,
    ..., the step's values have keys that begin with "step_", and the remaining keys form the info.
    """

    spec: Any

    def __init__(
        self, pool: Pool, config: dict[str, Any], render_mode: str | None, render_env_id: int
    ) -> None:
        ragged.refuse_in(pool, "EnvPool's interface")
        self.pool, self.config, self.render_mode = pool, config, render_mode
        self._is_atari = plays_atari(pool.config)
        self._actions = ActionFormat(pool.single_action_space)
        self._render_env_id = render_env_id
        self._max_steps, count = config["max_episode_steps"], pool.num_envs
        self._elapsed, self._lives = np.zeros((2, count), np.int32)
        # Three flags per env:
        # - `_ended`: the last step ended an episode.
        # - `_game_continues`: that end was only a lost life, so the count of elapsed steps goes on.
        # - `_needs_restart`: the adapter must start a new game in place of the next step.
        self._ended, self._game_continues = np.zeros((2, count), np.bool_)
        self._needs_restart = np.ones(count, np.bool_)
        self._pending = PendingResults(count, pool.batch_size)
        self.all_env_ids, self.is_async = np.arange(count, dtype=np.int32), pool.batch_size < count

        space = pool.single_observation_space
        if self._is_atari:
            shape = _channels_first(np.empty((1, *(space.shape or ())), np.uint8)).shape[1:]
            space = gymnasium.spaces.Box(0, 255, shape, np.uint8)
        self.spec = EnvPoolSpec(config, space, pool.single_action_space, self._is_atari)

    @abc.abstractmethod
    def _format(self, columns: Columns) -> Any:
        """Convert a batch of results to the return value of `recv`."""

    def step(self, action: Any, env_id: Any = None) -> Any:
        """Do what `send` and then `recv` do."""
        is_plain = env_id is None and not isinstance(action, dict) and not self.is_async
        if is_plain and self._pending.is_empty and not self._needs_restart.any():
            # One call of the pool is faster than two.
            stepped = self.pool.step(self._for_pool(action))
            return self._format(self._counted(self.all_env_ids, stepped))
        self.send(action, env_id)
        return self.recv()

    def send(self, action: Any, env_id: Any = None) -> None:
        """Start a step of the envs in `env_id`, or of all envs.

        As in EnvPool, `action` may also be a dict with the keys "action" and "env_id".
        """
        space = self._actions.space
        nested = isinstance(space, gymnasium.spaces.Dict)
        if isinstance(action, dict) and "action" in action and not nested:
            action, env_id = action["action"], action.get("env_id") if env_id is None else env_id
        self._pending.check_idle(envs := self._env_ids(env_id))
        restarts = self._needs_restart[envs]
        if not restarts.any():
            self.pool.send(self._for_pool(action), env_id)
        else:
            leaves = self._actions.from_user(action, (len(envs),))
            if not restarts.all():
                actions = spaces.join(space, (leaf[~restarts] for leaf in leaves))
                self.pool.send(actions, envs[~restarts])
        self._pending.expect(envs)
        if restarts.any():
            self._restart(envs[restarts])

    def recv(self) -> Any:
        """Return the results of the first `batch_size` envs to finish. Sync mode waits for all."""
        return self._format(self._pending.take(self._collect))

    def async_reset(self) -> None:
        """Start a new game in every env. `recv` returns the first observations."""
        self._restart(self.all_env_ids)

    def xla(self) -> xla.Functions:
        """Return `handle, recv, send, step`, for JAX programs under `jit` and `lax.scan`."""

        def example(rows: int | None) -> Any:
            rows = self.pool.batch_size if rows is None or self.is_async else rows
            fixed = self.pool._fixed_results("xla()").example(rows)
            return self._format(self._columns(np.zeros(rows, np.int32), fixed))

        return xla.functions(self.recv, self.send, self.step, example)

    def render(self, env_ids: Any = None) -> Any:
        return np.stack(self.pool.render(self._render_env_id if env_ids is None else env_ids))

    def seed(self, seed: Any = None) -> None:
        """Warn that the call has no effect, as EnvPool does."""
        warn("seed() has no effect. Pass seed to make().", UserWarning)

    def __len__(self) -> int:
        return len(self.all_env_ids)

    def __repr__(self) -> str:
        settings = ", ".join(f"{key}={value!r}" for key, value in self.config.items())
        return f"{type(self).__name__}({settings})"

    __str__ = __repr__

    def _for_pool(self, action: Any) -> Any:
        return np.asarray(action) if self._actions.space.shape == () else action

    def _env_ids(self, env_id: Any) -> np.ndarray:
        return self.all_env_ids if env_id is None else selection.by_indices(env_id, len(self)).given

    def _reset(self, envs: np.ndarray, seed: Any) -> Any:
        if not len(envs):
            raise UsageError("reset() needs at least one env. Name one, or skip the call.")
        self._restart(envs, seed)
        return self.recv()

    def _restart(self, envs: np.ndarray, seed: Any = None) -> None:
        """Start new games, and store their first observations for `recv`."""
        seeds = selection.seeds_for(seed, len(self))
        obs, info = self.pool.reset_indices(envs, [seeds[env] for env in envs])
        self._elapsed[envs] = self._needs_restart[envs] = 0
        self._ended[envs], unset = True, np.zeros(len(self), np.bool_)
        whole = self._columns(self.all_env_ids, (obs, np.zeros(len(self)), unset, unset, info))
        columns = {key: column[envs] for key, column in whole.items()}
        self._remember(columns)
        self._pending.store(columns)
        self._pending.expect(envs)

    def _collect(self, order: np.ndarray | None) -> Columns:
        stepped = self.pool.recv(order)
        return self._counted(stepped[-1]["env_id"], stepped)

    def _counted(self, envs: np.ndarray, stepped: Stepped) -> Columns:
        """Count a step of these envs, apply the step limit, and return the step's columns."""
        obs, reward, terminated, truncated, info = stepped
        before, was_reset = self._elapsed[envs], self._ended[envs]
        elapsed = np.where(was_reset, before * self._game_continues[envs], before + 1)
        self._elapsed[envs] = elapsed
        if self._is_atari:
            self._needs_restart[envs] = capped = elapsed >= self._max_steps
            truncated = truncated | capped
            self._game_continues[envs] = terminated & ~truncated & ~info["game_over"]
        columns = self._columns(envs, (obs, reward, terminated & ~truncated, truncated, info))
        self._remember(columns)
        return columns

    def _remember(self, columns: Columns) -> None:
        """Record each env's episode end and lives, for comparison with its next step."""
        envs = columns["env_id"]
        self._ended[envs] = columns["step_terminated"] | columns["step_truncated"]
        self._lives[envs] = columns.get("lives", 0)

    def _columns(self, envs: np.ndarray, stepped: Stepped) -> Columns:
        """Convert a pool's step result to columns with EnvPool's names and dtypes."""
        obs, reward, terminated, truncated, info = stepped
        columns: Columns = dict(enumerate(spaces.split(self.pool.single_observation_space, obs)))
        first = self._ended[envs]
        changed = (info["lives"] != self._lives[envs]) & ~first if self._is_atari else first & False
        step = reward.astype(np.float32), terminated, truncated, first, changed
        for name, column in zip(_STEP_COLUMNS, step, strict=True):
            columns[f"step_{name}"] = column
        columns["env_id"], columns["elapsed_step"] = envs.astype(np.int32), self._elapsed[envs]
        if self._is_atari:
            columns["lives"], columns["ram"] = info["lives"].astype(np.int32), info["ram"]
            columns["reward"] = info["raw_reward"].astype(np.float32)
            columns["terminated"] = info["game_over"].astype(np.int32)
        return columns

    def _split_columns(self, columns: Columns) -> tuple[Any, Columns, Info]:
        """Split `columns` into the observation, the step's values, and the info."""
        obs = spaces.join(self.spec.observation_space, map(columns.pop, itertools.count()))
        step = {name: columns.pop(f"step_{name}") for name in _STEP_COLUMNS}
        info = columns | {"players": {"env_id": columns["env_id"].copy()}}
        return _channels_first(obs) if self._is_atari else obs, step, info


class EnvPool(EnvPoolBase, VectorEnv[Any, Any, Any], gymnasium.Env[Any, Any]):  # type: ignore[misc]
    """EnvPool's Gymnasium interface. As there, the spaces describe one env and not a batch."""

    def __init__(
        self, pool: Pool, config: dict[str, Any], render_mode: str | None, render_env_id: int
    ) -> None:
        super().__init__(pool, config, render_mode, render_env_id)
        self.observation_space = self.single_observation_space = self.spec.observation_space
        self.action_space = self.single_action_space = pool.single_action_space
        self.num_envs, self.is_vector_env, self.metadata = pool.num_envs, True, pool.metadata

    def reset(
        self, env_id: Any = None, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> ResetResult:
        """Reset all envs, or those in `env_id`, and return `obs, info` from one `recv`.

        EnvPool ignores `seed`, but this method uses it.
        """
        if not isinstance(options, dict | None):
            raise UsageTypeError(f"options must be a dict, not {options!r:.80}.")
        checks.keywords("reset()", options or {}, ["reset_mask"])
        if options and options["reset_mask"] is not None:
            if env_id is not None:
                raise UsageError("Pass either env_id or options['reset_mask'], not both.")
            env_id = selection.by_mask(options["reset_mask"], self.num_envs).given
        obs, *_, info = self._reset(self._env_ids(env_id), seed)
        return obs, info

    def close_extras(self, **kwargs: Any) -> None:
        self.pool.close()

    def _format(self, columns: Columns) -> Stepped:
        obs, step, info = self._split_columns(columns)
        return obs, step["reward"], step["terminated"], step["truncated"], info


def _channels_first(stacks: np.ndarray) -> np.ndarray:
    """Reshape RGB frame stacks to EnvPool's (envs, 3 * stack, height, width).

    Grayscale stacks already have EnvPool's shape.
    """
    if stacks.ndim == 4:
        return stacks
    return np.moveaxis(stacks, 4, 2).reshape(len(stacks), -1, *stacks.shape[2:4])
