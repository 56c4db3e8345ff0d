"""Wraps a pool as a Stable-Baselines3 (SB3) `VecEnv`."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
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
    """An env has no such attribute. SB3's `has_attr` relies on an `AttributeError`."""


class PoolVecEnv(VecEnv):
    """A `VecEnv` over a pool. It also records episodes, as a `Monitor` on each env would.

    Args:
        pool: A pool with autoreset disabled. `step_wait` resets finished envs itself.
        channels_last: Shape Atari stacks `(height, width, channels)`, as `VecFrameStack` does.
    """

    def __init__(self, pool: Pool, channels_last: bool = False) -> None:
        self.pool = pool
        self.writers: list[ResultsWriter] = []  # With `monitor_dir`: one episode log per env.
        self._is_atari, self._channels_last = plays_atari(pool.config), channels_last
        ragged.refuse_in(pool, "Stable-Baselines3")
        space = pool.single_observation_space
        if channels_last:
            assert isinstance(space, gymnasium.spaces.Box)
            low, high = self._to_sb3_shape(np.stack([space.low, space.high]))
            space = gymnasium.spaces.Box(low, high, dtype=low.dtype.type)
        super().__init__(pool.num_envs, space, pool.single_action_space)
        self.metadata |= {k: v for k, v in pool.metadata.items() if k != "autoreset_mode"}
        # Action masks arrive with each observation, so `action_masks` needs no call to a worker.
        self._has_masks = bool(rows.masked_actions(self.action_space))
        self._layout = Layout(legal="mask" if self._has_masks else "none")
        self._masks = np.ones((self.num_envs, rows.masked_actions(self.action_space)), np.bool_)
        self._wrappers = self._wrapper_names()
        self._returns, self._lengths = np.zeros(self.num_envs), np.zeros(self.num_envs, np.int64)
        self._start = time.time()

    def reset(self) -> Any:
        """Reset all envs, with any seeds and options from `seed` and `set_options`.

        Returns:
            The first observations, one row per env. `reset_infos` holds the infos.
        """
        if len(self._options) != self.num_envs:
            raise UsageError(
                f"Got {len(self._options)} options for {self.num_envs} envs. Pass set_options one "
                "dict, or one for each."
            )
        # A pool's reset takes one options dict, so reset together the envs that share a dict.
        groups: dict[int, list[int]] = {}
        for env, options in enumerate(self._options):
            groups.setdefault(id(options) if options else 0, []).append(env)
        for envs in groups.values():
            mask = np.isin(np.arange(self.num_envs), envs)
            options = (self._options[envs[0]] or {}) | {"reset_mask": mask}
            obs, info = self._call_pool(self.pool.reset, seed=self._seeds, options=options)
            self._begin_episodes(envs, info)
        self._reset_seeds()
        self._reset_options()
        return self._to_sb3_shape(obs)

    def step_async(self, actions: np.ndarray) -> None:
        """Start a step of all envs, without waiting for it.

        Args:
            actions: One action per env.
        """
        self.pool.send(actions)

    def step_wait(self) -> VecEnvStepReturn:
        """Wait for the step, and reset the envs whose episodes have ended.

        Returns:
            `(obs, rewards, dones, infos)`, with one row or dict per env. For an env that is done,
            `obs` is the first observation of its next episode, and the info holds the last one as
            `terminal_observation`.
        """
        obs, rewards, terminated, truncated, info = self._call_pool(self.pool.recv)
        del info["env_id"]
        obs, dones, infos = self._to_sb3_shape(obs), terminated | truncated, self._infos(info)
        self._returns += rewards
        self._lengths += 1
        for each, timed_out in zip(infos, (truncated & ~terminated).tolist(), strict=True):
            each["TimeLimit.truncated"] = timed_out
        if ended := np.flatnonzero(dones).tolist():
            for env in ended:
                last = observation_at(self.observation_space, obs, env)
                infos[env]["terminal_observation"] = last
            obs, info = self._call_pool(self.pool.reset_done, dones)
            obs = self._to_sb3_shape(obs)
            totals = self._returns.tolist(), self._lengths.tolist()
            self._begin_episodes(ended, info)
            for env in ended:
                self._report_episode(env, infos[env], totals[0][env], totals[1][env])
        return obs, rewards.astype(np.float32), dones, infos

    def _begin_episodes(self, envs: list[int], info: Info) -> None:
        infos = self._infos(info)
        for env in envs:
            self.reset_infos[env] = infos[env]
        self._returns[envs] = self._lengths[envs] = 0

    def _report_episode(self, env: int, info: Info, score: float, length: int) -> None:
        """Add a `Monitor`'s `episode` entry to `info`, and write it to the log.

        For Atari, SB3 puts its `Monitor` beneath the Atari wrappers. An entry then describes a
        whole game, with its unclipped score and its length in frames, and a lost life gives no
        entry.
        """
        if self._is_atari:
            # A game can also end during the reset that follows a lost life.
            if not (game := info.get("game") or self.reset_infos[env].get("game")):
                return
            score, length = game["r"], info["frame_number"]
        if Monitor.__name__ not in self._wrappers[env]:
            elapsed = round(time.time() - self._start, 6)
            info["episode"] = {"r": round(score, 6), "l": length, "t": elapsed}
        if self.writers and "episode" in info:
            self.writers[env].write_row(info["episode"])

    def _infos(self, info: Info) -> list[Info]:
        """Split a batched info by env, and keep its action masks for `env_method`."""
        if self._has_masks:
            self._masks = info.pop("legal_mask")
        return split_infos(info, self.num_envs)

    def _call_pool(self, call: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Call a method of the pool, asking for action masks and unbatched infos."""
        with unbatched_infos(self.pool):
            return call(*arguments, **keywords, out=self.pool.buffers(self._layout))

    def _to_sb3_shape(self, obs: Any) -> Any:
        if not self._channels_last:
            return obs
        stack_last = np.moveaxis(obs, 1, 3)
        return stack_last.reshape(*stack_last.shape[:3], -1)

    # Access to the envs in the workers

    def get_images(self) -> Sequence[np.ndarray | None]:
        """Render every env.

        Returns:
            One RGB frame per env. Without `render_mode="rgb_array"`, each is `None`.
        """
        if self.render_mode != "rgb_array":
            warn("Images need render_mode='rgb_array'. Pass it to the env.", UserWarning)
            return [None] * self.num_envs
        return list(self.pool.render())

    def has_attr(self, attr_name: str) -> bool:
        """Check for an attribute.

        Args:
            attr_name: The attribute's name.

        Returns:
            Whether all envs have the attribute.
        """
        if attr_name == "render_mode" or (attr_name == "action_masks" and self._has_masks):
            return True
        if self._is_atari:
            return False
        try:
            return all(self.pool.call("has_wrapper_attr", attr_name))
        except DeniedError:  # A daemon serves only listed names, so try to read the attribute.
            return super().has_attr(attr_name)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        """Read an attribute of the envs. If the attribute is a method, it is called.

        Args:
            attr_name: The attribute's name.
            indices: An env's index or several, or `None` for all envs.

        Returns:
            One value for each index.

        Raises:
            AttributeError: An env lacks the attribute. Atari games have only `render_mode`.
        """
        envs = self._envs(indices)
        if attr_name == "render_mode":
            return [self.pool.render_mode] * len(envs)
        once = list(dict.fromkeys(envs))
        with self._missing_as_attribute_error(attr_name):
            found = self.pool.get_attr(attr_name, once)
        return [found[once.index(env)] for env in envs]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        """Set an attribute of the envs.

        Args:
            attr_name: The attribute's name.
            value: The value for each of the envs. With a daemon it must be plain data, such as
                numbers or arrays.
            indices: An env's index or several, or `None` for all envs.
        """
        envs = list(dict.fromkeys(self._envs(indices)))
        self.pool.set_attr(attr_name, [value] * len(envs), envs)

    def env_method(
        self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any
    ) -> list[Any]:
        """Call a method of the envs.

        Args:
            method_name: The method's name.
            *args: The method's positional arguments. With a daemon they must be plain data.
            indices: An env's index or several, or `None` for all envs.
            **kwargs: The method's keyword arguments. With a daemon they must be plain data.

        Returns:
            One result for each index.

        Raises:
            AttributeError: An env lacks the method.
        """
        envs = self._envs(indices)
        if method_name == "action_masks" and self._has_masks:
            return list(self._masks[envs])
        with self._missing_as_attribute_error(method_name):
            return list(self.pool.call_at(envs, method_name, *args, **kwargs))

    def env_is_wrapped(
        self,
        wrapper_class: type[gymnasium.Wrapper[Any, Any, Any, Any]],
        indices: VecEnvIndices = None,
    ) -> list[bool]:
        """Check for a wrapper, by the name of its class.

        Args:
            wrapper_class: The wrapper to look for. `Monitor` always counts as present.
            indices: An env's index or several, or `None` for all envs.

        Returns:
            One answer for each index.
        """
        return [
            wrapper_class is Monitor or wrapper_class.__name__ in self._wrappers[env]
            for env in self._envs(indices)
        ]

    def close(self) -> None:
        """Close the episode logs and the pool."""
        for writer in self.writers:
            writer.close()
        self.pool.close()

    def _envs(self, indices: VecEnvIndices) -> list[int]:
        """Convert SB3's `indices` to a list, in which negative indices count from the end."""
        listed = range(self.num_envs) if indices is None else indices
        envs = [listed] if isinstance(listed, int | np.integer) else list(listed)
        return [env + self.num_envs if -self.num_envs <= env < 0 else env for env in envs]

    @contextlib.contextmanager
    def _missing_as_attribute_error(self, name: str) -> Iterator[None]:
        """Turn an `AttributeError` in a worker into one that SB3 can catch."""
        if self._is_atari:
            raise MissingAttributeError(
                f"Atari games have no attribute {name!r}. Look in the infos, or in pool.config."
            )
        try:
            yield
        except WorkerError as error:
            if "AttributeError" not in error.args[0]:
                raise
            raise MissingAttributeError(str(error)) from None

    def _wrapper_names(self) -> list[list[str]]:
        """Return the names of each env's wrappers.

        Classes cannot be sent from a worker, but `str(env)` names them:
        `<Monitor<TimeLimit<...>>>`.
        """
        if not self._is_atari:
            with contextlib.suppress(DeniedError):  # A daemon may not allow this call.
                return [text.split("<") for text in self.pool.call("__str__")]
        return [[]] * self.num_envs
