"""Stands in for ALE's vector env: `from envwire.compat.ale import AtariVectorEnv`."""

from __future__ import annotations

import contextlib
import copy
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from envwire.client import xla
from envwire.client.pool import Observed
from envwire.client.preprocessing.actions import StickyActions
from envwire.client.state import selection
from envwire.client.state.settings import autoreset_mode_of
from envwire.client.stepping.results import Stepped
from envwire.compat.adapters.pending import Columns, PendingResults
from envwire.compat.pools import adapted_pool, envs_per_worker_for
from envwire.env_specs import settings_of_ids
from envwire.protocol import checks, limits
from envwire.protocol.errors import NeedsResetError, UsageError

__all__ = ["AtariVectorEnv"]

_INFO = ("env_id", "lives", "frame_number", "episode_frame_number")
# ALE's default, as an object of its own: a 0.0 that the caller passes wins over the id.
_UNLESS_THE_ID_STICKS = float("0")


class AtariVectorEnv(VectorEnv[Any, Any, Any]):
    """Takes ALE's arguments, and those of `envwire.make` that place workers or handle faults."""

    def __init__(
        self,
        game: str,
        num_envs: int,
        *,
        batch_size: int = 0,
        num_threads: int = 0,
        thread_affinity_offset: int = -1,
        max_num_frames_per_episode: int = 108_000,
        repeat_action_probability: float = _UNLESS_THE_ID_STICKS,
        full_action_space: bool = False,
        continuous: bool = False,
        continuous_action_threshold: float = 0.5,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        img_height: int = 84,
        img_width: int = 84,
        grayscale: bool = True,
        stack_num: int = 4,
        frameskip: int = 4,
        maxpool: bool = True,
        noop_max: int = 30,
        episodic_life: bool = False,
        life_loss_info: bool = False,
        reward_clipping: bool = True,
        use_fire_reset: bool = True,
        **options: Any,
    ) -> None:
        count = self.num_envs = checks.integer("num_envs", num_envs, 1, limits.MAX_ENVS_PER_POOL)
        self.batch_size = checks.integer("batch_size", batch_size, 0, count) or count
        self.autoreset_mode = autoreset_mode_of(autoreset_mode)
        checks.choice("autoreset_mode", self.autoreset_mode.value, ("NextStep", "SameStep"))
        self._noop_choices = max(checks.integer("noop_max", noop_max, 0, 512), 1)
        self._tells_of_lives = checks.flag("life_loss_info", life_loss_info)
        self.continuous, self.grayscale = continuous, grayscale
        self.continuous_action_threshold = continuous_action_threshold
        if repeat_action_probability is _UNLESS_THE_ID_STICKS:
            repeat_action_probability = settings_of_ids(game, {"sticky_p": 0.0})["sticky_p"]
        fixed = {
            "num_envs": count,
            "batch_size": self.batch_size,
            "autoreset_mode": self.autoreset_mode,
            "layout": None,
            "preset": "ale",
            "max_episode_frames": max_num_frames_per_episode,
            "sticky_p": repeat_action_probability,
            "full_action_space": full_action_space,
            "continuous": continuous,
            "continuous_action_threshold": continuous_action_threshold,
            "screen_size": (img_height, img_width),
            "grayscale": grayscale,
            "frame_stack": stack_num,
            "frame_skip": frameskip,
            "max_pool": maxpool,
            "noop_max": self._noop_choices - 1,
            "life_loss": "stop" if checks.flag("episodic_life", episodic_life) else "ignore",
            "reward_clip": reward_clipping,
            "fire_on_reset": checks.flag("use_fire_reset", use_fire_reset) and "first",
        }
        options = {"envs_per_worker": envs_per_worker_for(num_threads, count)} | options
        with adapted_pool(game, options, **fixed) as pool:
            self.pool, actions = pool, pool._core.pipeline.actions
        assert isinstance(actions, StickyActions)
        self._noops, self._sets = actions.planned_noops, actions.sets
        self.single_observation_space = pool.single_observation_space
        self.single_action_space = pool.single_action_space
        self.observation_space = batch_space(self.single_observation_space, self.batch_size)
        self.action_space = batch_space(self.single_action_space, self.batch_size)
        self.metadata = copy.copy(pool.metadata)

        self._pending = PendingResults(count, self.batch_size)
        self._received: np.ndarray | None = None  # The envs that the next actions are for.
        self._twisters = [np.random.RandomState() for _ in range(count)]
        self._ended = np.zeros(count, np.bool_)
        self._lives, self._frames, self._earlier_frames = np.zeros((3, count), np.int64)
        for env in range(count):
            self._plan_noops(env)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Observed:
        """Reset all envs, or those in `options["reset_mask"]`. The seeds are for these alone."""
        checks.keywords("reset()", options or {}, ["reset_mask"])
        everyone = envs = np.arange(self.num_envs)
        if options:
            envs = selection.by_mask(options["reset_mask"], self.num_envs).given
            if self._received is None or self._pending.is_async:
                raise UsageError("A reset_mask needs an earlier reset(), and no batch_size.")
        if isinstance(seed, np.ndarray):  # A negative one stands for none.
            seed = [None if each < 0 else each for each in seed.tolist()]
        seeds = selection.seeds_for(seed, len(envs))
        seeded = {env: s for env, s in zip(envs.tolist(), seeds, strict=True) if s is not None}
        for each in seeded.values():
            checks.integer("A seed", each, 0, 2**32 - 1)
        for env, each in seeded.items():
            self._twisters[env].seed(each)
            self._plan_noops(env)
        obs, info = self.pool.reset_indices(envs, seeds)
        for env in range(self.num_envs) if self._received is None else seeded:
            # Loading a ROM resets once, and some games' resets play frames that count.
            prologue = max(self._noops[env], self._sets.of(env).noops_saved)
            self._earlier_frames[env], self._frames[env] = info["frame_number"][env] - prologue, 0
        self._begin_games(envs, self._frames[envs])
        no = np.zeros(self.num_envs, np.bool_)
        self._pending.hold(self._columns(everyone, (obs, no, no, no, info)))
        self._pending.add(everyone)
        obs, *_, info = self.recv()
        return obs, info

    def step(self, actions: Any) -> Stepped:
        self.send(actions)
        return self.recv()

    def send(self, actions: Any) -> None:
        """Start a step of the envs that were returned last."""
        if (envs := self._received) is None:
            raise NeedsResetError("No episode is under way. Call reset() first.")
        self._pending.check_idle(envs)
        self.pool.send(actions, envs if self._pending.is_async else None)
        self._pending.add(envs)

    def recv(self) -> Stepped:
        """Return the first `batch_size` envs to finish."""
        columns = self._pending.take(self._collect)
        self._received = columns["env_id"].copy()
        info = {name: columns[name] for name in _INFO}
        if "final_obs" in columns and (columns["terminated"] | columns["truncated"]).any():
            pairs = zip(columns["final_obs"], columns["obs"], strict=True)
            info["final_obs"] = np.stack([now if last is None else last for last, now in pairs])
        return columns["obs"], columns["reward"], columns["terminated"], columns["truncated"], info

    def xla(self) -> tuple[Any, xla.Traced, xla.Traced]:
        """Return `handle, reset, step`, for JAX programs under `jit` and `lax.scan`."""
        if self.autoreset_mode is not AutoresetMode.NEXT_STEP:
            raise UsageError("xla() has no final_obs to give. Use autoreset_mode='NextStep'.")
        obs, _, no, _, _ = self.pool._fixed_results("xla()").example(self.batch_size)
        info = dict.fromkeys(_INFO, numbers := no.astype(np.int32))

        def on_host(seed: np.ndarray | None, mask: np.ndarray | None) -> Observed:
            seeds = seed if seed is None or seed.ndim else int(seed)
            return self.reset(seed=seeds, options=None if mask is None else {"reset_mask": mask})

        def reset(handle: Any, seed: Any = None, reset_mask: Any = None) -> Any:
            return xla.call(on_host, (obs, info), handle, seed, reset_mask)

        def step(handle: Any, actions: Any) -> Any:
            return xla.call(self.step, (obs, numbers, no, no, info), handle, actions)

        return xla.new_handle(), reset, step

    def close_extras(self, **kwargs: Any) -> None:
        with contextlib.suppress(AttributeError):  # Its arguments were refused.
            self.pool.close()

    def _collect(self, order: np.ndarray | None) -> Columns:
        obs, reward, terminated, truncated, info = self.pool.recv(order)
        envs, lives, ended = info["env_id"], info["lives"], terminated | truncated
        was_reset = self._ended[envs]
        if self.autoreset_mode is AutoresetMode.NEXT_STEP:
            self._begin_games(envs[was_reset], self._frames[envs[was_reset]])
            self._ended[envs] = ended
        elif final := info.get("final_info"):
            self._begin_games(envs[ended], final["frame_number"][ended])
            lives = np.where(ended, final["lives"], lives)
        if self._tells_of_lives:
            terminated = terminated | (lives > 0) & (lives < self._lives[envs]) & ~was_reset
        return self._columns(envs, (obs, reward, terminated, truncated & ~terminated, info))

    def _columns(self, envs: np.ndarray, stepped: Stepped) -> Columns:
        obs, reward, terminated, truncated, info = stepped
        self._lives[envs], self._frames[envs] = info["lives"], info["frame_number"]
        frames = info["frame_number"]
        numbers = envs, info["lives"], self._earlier_frames[envs] + frames, frames
        columns = {name: x.astype(np.int32) for name, x in zip(_INFO, numbers, strict=True)}
        if self.autoreset_mode is AutoresetMode.SAME_STEP:
            finals = info.get("final_obs", [None] * len(envs))
            columns["final_obs"] = np.fromiter(finals, object, len(envs))
        flags = {"terminated": terminated, "truncated": truncated}
        return columns | flags | {"obs": obs, "reward": reward.astype(np.int32)}

    def _begin_games(self, envs: np.ndarray, last_lengths: np.ndarray) -> None:
        self._earlier_frames[envs] += last_lengths
        self._ended[envs] = False
        for env in envs.tolist():
            self._plan_noops(env)

    def _plan_noops(self, env: int) -> None:
        """Draw those of its next reset as ALE does: by Lemire's method, from a Mersenne Twister."""
        choices, twister = self._noop_choices, self._twisters[env]
        while True:
            high, low = divmod(int(twister.randint(2**32, dtype=np.uint32)) * choices, 2**32)
            if low >= 2**32 % choices:
                self._noops[env] = high
                return
