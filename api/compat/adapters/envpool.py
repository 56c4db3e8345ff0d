"""A pool with EnvPool's calls, formats and info keys."""

from __future__ import annotations

import itertools
from collections import namedtuple
from types import SimpleNamespace
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv

from envwire.client.pool import Observed, Pool
from envwire.client.preprocessing.presets import plays_atari
from envwire.client.state import selection
from envwire.client.stepping.results import Info, Stepped
from envwire.protocol import checks, ragged, spaces
from envwire.protocol.actions import ActionFormat
from envwire.protocol.errors import UsageError, UsageTypeError

Columns = dict[Any, np.ndarray]  # Results by name; the observation's leaves by their number.


class EnvPool(VectorEnv[Any, Any, Any], gymnasium.Env[Any, Any]):  # type: ignore[misc]
    """Takes a pool with next-step autoreset. As in EnvPool, the spaces are those of one env.

    EnvPool returns resets through `recv`, and limits a game in steps rather than frames. The pool
    resets only synchronously, so the results of such resets wait here for their `recv`.
    """

    def __init__(
        self,
        pool: Pool,
        config: dict[str, Any],
        render_mode: str | None = None,
        render_env_id: int = 0,
    ) -> None:
        ragged.refuse(pool.single_observation_space, "EnvPool's interface")
        self.pool, self.config = pool, config
        self._is_atari = plays_atari(pool.config)
        self._actions = ActionFormat(pool.single_action_space)
        self._render_env_id = render_env_id
        self._max_steps = config["max_episode_steps"]
        count = self.num_envs = pool.num_envs
        self._elapsed = np.zeros(count, np.int32)
        self._resumes = np.zeros(count, np.bool_)  # Its episode has ended, and its game has not.
        self._ended = np.zeros(count, np.bool_)
        self._due = np.ones(count, np.bool_)  # Its next step is a new game that we must start.
        self._sent: dict[int, None] = {}  # The envs that owe a result, oldest first.
        self._held: dict[int, Columns] = {}

        space = pool.single_observation_space
        if self._is_atari:
            shape = self._planar(np.empty((1, *(space.shape or ())), np.uint8)).shape[1:]
            space = gymnasium.spaces.Box(0, 255, shape, np.uint8)
        self.observation_space = self.single_observation_space = space
        self.action_space = self.single_action_space = pool.single_action_space
        self.all_env_ids = np.arange(count, dtype=np.int32)
        self.is_async, self.is_vector_env = pool.batch_size < count, True
        self.render_mode, self.metadata = render_mode, pool.metadata
        self.spec = SimpleNamespace(  # type: ignore[assignment]
            config=namedtuple("Config", config)(**config),
            observation_space=space,
            action_space=self.action_space,
            reward_threshold=config.get("reward_threshold"),
        )

    def step(self, action: Any, env_id: Any = None) -> Stepped:  # type: ignore[override]
        self.send(action, env_id)
        return self.recv()

    def send(self, action: Any, env_id: Any = None) -> None:
        nested = isinstance(self.action_space, gymnasium.spaces.Dict)
        if isinstance(action, dict) and "action" in action and not nested:
            action, env_id = action["action"], action.get("env_id") if env_id is None else env_id
        envs = self._chosen(env_id)
        if busy := self._sent.keys() & envs.tolist():
            raise UsageError(f"Env {min(busy)} is stepping. recv() it first.")
        due = self._due[envs]
        if not due.any():
            self.pool.send(action, None if env_id is None else envs)
        else:
            leaves = self._actions.from_user(action, (len(envs),))
            if not due.all():
                kept = spaces.join(self.action_space, (leaf[~due] for leaf in leaves))
                self.pool.send(kept, envs[~due])
        self._sent.update(dict.fromkeys(envs.tolist()))
        if due.any():
            self._restart(envs[due])

    def recv(self) -> Stepped:
        """Return the first `batch_size` envs to finish; in sync mode, all that were sent."""
        wanted = self.pool.batch_size if self.is_async else max(len(self._sent), 1)
        if len(self._sent) < wanted:
            raise UsageError(
                f"recv() would wait for ever: it needs {wanted} envs, and {len(self._sent)} are "
                "stepping. Call async_reset() or send() first."
            )
        order = list(self._sent)
        if self.is_async:
            order = list(itertools.islice(self._held | self._sent, wanted))
        stepping = [env for env in order if env not in self._held]
        if len(stepping) == len(order):
            columns = self._collect(None if self.is_async else order)
        else:
            if stepping:
                self._hold(self._collect(stepping))
            rows = [self._held.pop(env) for env in order]
            columns = {key: np.stack([row[key] for row in rows]) for key in rows[0]}
        for env in columns["env_id"].tolist():
            del self._sent[env]
        return self._formatted(columns)

    def async_reset(self) -> None:
        self._restart(self.all_env_ids)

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
        envs = self._chosen(env_id)
        if not len(envs):
            raise UsageError("reset() needs at least one env. Name one, or skip the call.")
        self._restart(envs, seed)
        obs, *_, info = self.recv()
        return obs, info

    def render(self, env_ids: Any = None) -> Any:
        return np.stack(self.pool.render(self._render_env_id if env_ids is None else env_ids))

    def close_extras(self, **kwargs: Any) -> None:
        self.pool.close()

    def __len__(self) -> int:
        return len(self.all_env_ids)

    def __repr__(self) -> str:
        return f"EnvPool({', '.join(f'{key}={value!r}' for key, value in self.config.items())})"

    __str__ = __repr__

    def _chosen(self, env_id: Any) -> np.ndarray:
        return self.all_env_ids if env_id is None else selection.by_indices(env_id, len(self)).given

    def _restart(self, envs: np.ndarray, seed: Any = None) -> None:
        """Start new games, and hold their first observations."""
        seeds = selection.seeds_for(seed, len(self))
        obs, info = self.pool.reset_indices(envs, [seeds[env] for env in envs])
        self._elapsed[envs] = self._due[envs] = self._ended[envs] = 0
        no = np.zeros(len(self), np.bool_)
        whole = self._columns(self.all_env_ids, obs, np.zeros(len(self)), no, no, info)
        self._hold({key: column[envs] for key, column in whole.items()})
        self._sent.update(dict.fromkeys(envs.tolist()))

    def _hold(self, columns: Columns) -> None:
        for row, env in enumerate(columns["env_id"].tolist()):
            self._held[env] = {key: column[row] for key, column in columns.items()}

    def _collect(self, order: list[int] | None) -> Columns:
        obs, reward, terminated, truncated, info = self.pool.recv(order)
        envs = info["env_id"]
        before, was_reset = self._elapsed[envs], self._ended[envs]
        elapsed = np.where(was_reset, before * self._resumes[envs], before + 1)
        self._elapsed[envs] = elapsed
        if self._is_atari:
            self._due[envs] = capped = elapsed >= self._max_steps
            truncated = truncated | capped
            self._resumes[envs] = terminated & ~truncated & ~info["game_over"]
        self._ended[envs] = terminated | truncated
        return self._columns(envs, obs, reward, terminated & ~truncated, truncated, info)

    def _columns(
        self,
        envs: np.ndarray,
        obs: Any,
        reward: np.ndarray,
        terminated: np.ndarray,
        truncated: np.ndarray,
        info: Info,
    ) -> Columns:
        columns: Columns = dict(enumerate(spaces.split(self.pool.single_observation_space, obs)))
        columns["step_reward"] = reward.astype(np.float32)
        columns["step_terminated"], columns["step_truncated"] = terminated, truncated
        columns["env_id"], columns["elapsed_step"] = envs.astype(np.int32), self._elapsed[envs]
        if self._is_atari:
            columns["lives"], columns["ram"] = info["lives"].astype(np.int32), info["ram"]
            columns["reward"] = info["raw_reward"].astype(np.float32)
            columns["terminated"] = info["game_over"].astype(np.int32)
        return columns

    def _formatted(self, columns: Columns) -> Stepped:
        obs = spaces.join(self.observation_space, map(columns.pop, itertools.count()))
        step = [columns.pop(f"step_{name}") for name in ("reward", "terminated", "truncated")]
        info = columns | {"players": {"env_id": columns["env_id"].copy()}}
        return self._planar(obs) if self._is_atari else obs, step[0], step[1], step[2], info

    @staticmethod
    def _planar(stacks: np.ndarray) -> np.ndarray:
        """Turn color stacks into (envs, 3 * stack, height, width)."""
        if stacks.ndim == 4:
            return stacks
        return np.moveaxis(stacks, 4, 2).reshape(len(stacks), -1, *stacks.shape[2:4])
