"""A pool as a `VecEnv` of Stable-Baselines3."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np
from stable_baselines3.common.monitor import Monitor, ResultsWriter
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from envwire.client.pool import Pool
from envwire.client.preprocessing.presets import plays_atari
from envwire.client.state.layout import Layout
from envwire.client.stepping.call_guard import warn
from envwire.client.stepping.results import Info
from envwire.compat.adapters.unbatching import observation_at, split_infos, unbatched_infos
from envwire.protocol import ragged, rows
from envwire.protocol.errors import DeniedError, UsageError, WorkerError


class MissingAttributeError(UsageError, AttributeError):
    """Stable-Baselines3 tells by an AttributeError what an env lacks."""


class PoolVecEnv(VecEnv):
    """Takes a pool without autoreset, and does the work of a `Monitor` on each env.

    With `channels_last`, Atari stacks are shaped (height, width, channels) as `VecFrameStack`'s.
    """

    def __init__(self, pool: Pool, channels_last: bool = False) -> None:
        self.pool = pool
        self.writers: list[ResultsWriter] = []  # Optional: one per env, for its episodes.
        self._is_atari, self._channels_last = plays_atari(pool.config), channels_last
        ragged.refuse_in(pool, "Stable-Baselines3")
        space = pool.single_observation_space
        if channels_last:
            assert isinstance(space, gymnasium.spaces.Box)
            low, high = self._shaped(np.stack([space.low, space.high]))
            space = gymnasium.spaces.Box(low, high, dtype=low.dtype.type)
        super().__init__(pool.num_envs, space, pool.single_action_space)
        self.metadata |= {k: v for k, v in pool.metadata.items() if k != "autoreset_mode"}
        # Masks come with each observation, so asking for them costs no round trip.
        self._has_masks = bool(rows.masked_actions(self.action_space))
        self._layout = Layout(legal="mask" if self._has_masks else "none")
        self._masks = np.ones((self.num_envs, rows.masked_actions(self.action_space)), np.bool_)
        self._wrappers = self._wrapper_names()
        self._returns, self._lengths = np.zeros(self.num_envs), np.zeros(self.num_envs, np.int64)
        self._start = time.time()

    def reset(self) -> Any:
        if len(self._options) != self.num_envs:
            raise UsageError(
                f"Got {len(self._options)} options for {self.num_envs} envs. Pass set_options one "
                "dict, or one for each."
            )
        groups: dict[int, list[int]] = {}
        for env, options in enumerate(self._options):
            groups.setdefault(id(options) if options else 0, []).append(env)
        for envs in groups.values():
            options = (self._options[envs[0]] or {}) | {"reset_mask": self._mask_of(envs)}
            obs, info = self._run(self.pool.reset, seed=self._seeds, options=options)
            self._begin(envs, info)
        self._reset_seeds()
        self._reset_options()
        return self._shaped(obs)

    def step_async(self, actions: np.ndarray) -> None:
        self.pool.send(actions)

    def step_wait(self) -> VecEnvStepReturn:
        obs, rewards, terminated, truncated, info = self._run(self.pool.recv)
        del info["env_id"]
        obs, dones, infos = self._shaped(obs), terminated | truncated, self._infos(info)
        self._returns += rewards
        self._lengths += 1
        for each, cut in zip(infos, (truncated & ~terminated).tolist(), strict=True):
            each["TimeLimit.truncated"] = cut
        if ended := np.flatnonzero(dones).tolist():
            for env in ended:
                infos[env]["terminal_observation"] = observation_at(
                    self.observation_space, obs, env
                )
            obs, info = self._run(self.pool.reset_done, dones)
            obs = self._shaped(obs)
            totals = self._returns.tolist(), self._lengths.tolist()
            self._begin(ended, info)
            for env in ended:
                self._report(env, infos[env], totals[0][env], totals[1][env])
        return obs, rewards.astype(np.float32), dones, infos

    def _begin(self, envs: list[int], info: Info) -> None:
        infos = self._infos(info)
        for env in envs:
            self.reset_infos[env] = infos[env]
        self._returns[envs] = self._lengths[envs] = 0

    def _report(self, env: int, info: Info, score: float, length: int) -> None:
        """Add `episode` as a Monitor under the Atari wrappers would: whole games, in frames."""
        if self._is_atari:
            # A game can also end in the idle frames that follow a lost life.
            if not (game := info.get("game") or self.reset_infos[env].get("game")):
                return
            score, length = game["r"], info["frame_number"]
        if Monitor.__name__ not in self._wrappers[env]:
            elapsed = round(time.time() - self._start, 6)
            info["episode"] = {"r": round(score, 6), "l": length, "t": elapsed}
        if self.writers and "episode" in info:
            self.writers[env].write_row(info["episode"])

    def _infos(self, info: Info) -> list[Info]:
        if self._has_masks:
            self._masks = info.pop("legal_mask")
        return split_infos(info, self.num_envs)

    def _run(self, call: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        with unbatched_infos(self.pool):
            return call(*arguments, **keywords, out=self.pool.buffers(self._layout))

    def _shaped(self, obs: Any) -> Any:
        if not self._channels_last:
            return obs
        stack_last = np.moveaxis(obs, 1, 3)
        return stack_last.reshape(*stack_last.shape[:3], -1)

    def _mask_of(self, envs: list[int]) -> np.ndarray:
        return np.isin(np.arange(self.num_envs), envs)

    # Looking inside

    def get_images(self) -> Sequence[np.ndarray | None]:
        if self.render_mode != "rgb_array":
            warn("Images need render_mode='rgb_array'. Pass it to the env.", UserWarning)
            return [None] * self.num_envs
        return list(self.pool.render())

    def has_attr(self, attr_name: str) -> bool:
        if attr_name == "render_mode" or (attr_name == "action_masks" and self._has_masks):
            return True
        if self._is_atari:
            return False
        try:
            return all(self.pool.call("has_wrapper_attr", attr_name))
        except DeniedError:  # A daemon allows only names, so try this one.
            return super().has_attr(attr_name)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        envs = self._envs(indices)
        if attr_name == "render_mode":
            return [self.pool.render_mode] * len(envs)
        once = list(dict.fromkeys(envs))
        found = self._ask(attr_name, lambda: self.pool.get_attr(attr_name, once))
        return [found[once.index(env)] for env in envs]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        envs = list(dict.fromkeys(self._envs(indices)))
        self.pool.set_attr(attr_name, [value] * len(envs), envs)

    def env_method(
        self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any
    ) -> list[Any]:
        envs = self._envs(indices)
        if method_name == "action_masks" and self._has_masks:
            return list(self._masks[envs])
        return self._ask(method_name, lambda: self.pool.call_at(envs, method_name, *args, **kwargs))

    def env_is_wrapped(
        self,
        wrapper_class: type[gymnasium.Wrapper[Any, Any, Any, Any]],
        indices: VecEnvIndices = None,
    ) -> list[bool]:
        return [
            wrapper_class is Monitor or wrapper_class.__name__ in self._wrappers[env]
            for env in self._envs(indices)
        ]

    def close(self) -> None:
        for writer in self.writers:
            writer.close()
        self.pool.close()

    def _envs(self, indices: VecEnvIndices) -> list[int]:
        listed = range(self.num_envs) if indices is None else indices
        envs = [listed] if isinstance(listed, int | np.integer) else list(listed)
        return [env + self.num_envs if -self.num_envs <= env < 0 else env for env in envs]

    def _ask(self, name: str, query: Callable[[], tuple[Any, ...]]) -> list[Any]:
        if self._is_atari:
            raise MissingAttributeError(
                f"Atari games have no attribute {name!r}. Look in the infos, or in pool.config."
            )
        try:
            return list(query())
        except WorkerError as error:
            if "AttributeError" not in error.args[0]:
                raise
            raise MissingAttributeError(str(error)) from None

    def _wrapper_names(self) -> list[list[str]]:
        """Classes do not travel, but an env's text names them: <Monitor<TimeLimit<...>>>."""
        try:
            texts = [""] * self.num_envs if self._is_atari else self.pool.call("__str__")
        except DeniedError:
            texts = [""] * self.num_envs
        return [text.split("<") for text in texts]
