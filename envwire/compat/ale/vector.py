"""`AtariVectorEnv`, a replacement for ALE's vector env, on a pool."""

from __future__ import annotations

import contextlib
import copy
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import ArrayLike

from envwire.client import xla
from envwire.client.state import selection
from envwire.client.state.settings import autoreset_mode_of
from envwire.client.state.type_aliases import ResetResult, Seeds
from envwire.client.stepping.results import Stepped
from envwire.compat.adapters.pending import Columns, PendingResults
from envwire.compat.ale.pool_draws import PoolDraws
from envwire.compat.pools import adapted_pool, envs_per_worker_for
from envwire.env_specs import settings_of_ids
from envwire.protocol import checks, limits
from envwire.protocol.errors import NeedsResetError, UsageError

__all__ = ["AtariVectorEnv"]

_INFO_KEYS = ("env_id", "lives", "frame_number", "episode_frame_number")
# ALE's default of 0.0, as a distinct object, so that `is` tells it from a 0.0 that the caller
# passed. An id that implies sticky actions, such as "ALE/Pong-v5", overrides only the default.
_DEFAULT_STICKY_P = float("0")


class AtariVectorEnv(VectorEnv[Any, Any, Any]):
    """A batch of Atari envs with the interface and defaults of ALE's `AtariVectorEnv`.

    Observations are uint8, shaped `(batch_size, stack_num, img_height, img_width)`, with a last
    axis of 3 for RGB. The info holds `env_id`, `lives`, `frame_number` and `episode_frame_number`.
    The `pool` attribute is the underlying pool.

    Args:
        game: The game's name, such as `"breakout"`, or its id.
        num_envs: The number of envs.
        batch_size: How many envs each `recv` returns. 0 means all of them.
        num_threads: The number of worker processes. 0 means one per core.
        thread_affinity_offset: Ignored.
        max_num_frames_per_episode: The number of frames after which a game is truncated.
        repeat_action_probability: The probability of a sticky action in each frame. If it is left
            out, an id such as `"ALE/Pong-v5"` sets it.
        full_action_space: Offer all 18 actions, and not only the game's minimal set.
        continuous: Take each action as a radius, an angle and a fire button.
        continuous_action_threshold: The value from which a continuous input counts as pressed.
        autoreset_mode: `"NextStep"` or `"SameStep"`, or that `AutoresetMode`.
        img_height: The height of a resized frame.
        img_width: The width of a resized frame.
        grayscale: Give gray frames, and not RGB.
        stack_num: The number of frames in an observation.
        frameskip: The number of frames for which an action is held.
        maxpool: Show the maximum of a step's last two frames.
        noop_max: A game starts with a random number of no-op frames, from 0 to `noop_max - 1`.
        episodic_life: End the episode and restart the game when a life is lost.
        life_loss_info: Report `terminated` when a life is lost, without a reset.
        reward_clipping: Replace each reward by its sign.
        use_fire_reset: Press FIRE at the start of a game.
        **options: Further keywords for `envwire.make`, such as `address` or `on_fault`.

    Raises:
        UsageError: The game is unknown, or an argument is invalid.

    Examples:
        >>> from envwire.compat.ale import AtariVectorEnv
        >>> envs = AtariVectorEnv("breakout", num_envs=2)
        >>> envs.reset(seed=0)[1]["lives"].tolist()
        [5, 5]
        >>> envs.close()
    """

    def __init__(
        self,
        game: str,
        num_envs: int,
        *,
        batch_size: int = 0,
        num_threads: int = 0,
        thread_affinity_offset: int = -1,
        max_num_frames_per_episode: int = 108_000,
        repeat_action_probability: float = _DEFAULT_STICKY_P,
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
        noop_choices = max(checks.integer("noop_max", noop_max, 0, 512), 1)
        self._life_loss_info = checks.flag("life_loss_info", life_loss_info)
        self.continuous, self.grayscale = continuous, grayscale
        self.continuous_action_threshold = continuous_action_threshold
        if repeat_action_probability is _DEFAULT_STICKY_P:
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
            "noop_max": noop_choices - 1,
            "life_loss": "stop" if checks.flag("episodic_life", episodic_life) else "ignore",
            "reward_clip": reward_clipping,
            "fire_on_reset": checks.flag("use_fire_reset", use_fire_reset) and "first",
        }
        fixed["record"] = None  # A recording has no place for ALE's random draws.
        options = {"envs_per_worker": envs_per_worker_for(num_threads, count)} | options
        with adapted_pool(game, options, **fixed) as pool:
            self.pool, self._draws = pool, PoolDraws(pool._core)
        self.single_observation_space = pool.single_observation_space
        self.single_action_space = pool.single_action_space
        self.observation_space = batch_space(self.single_observation_space, self.batch_size)
        self.action_space = batch_space(self.single_action_space, self.batch_size)
        self.metadata = copy.copy(pool.metadata)

        self._pending = PendingResults(count, self.batch_size)
        self._last_returned: np.ndarray | None = None  # The envs that the next actions are for.
        self._ended = np.zeros(count, np.bool_)
        # Per env: its lives, the frames of this game, and the frames of all earlier games.
        self._lives, self._frames, self._earlier_frames = np.zeros((3, count), np.int64)

    def reset(self, *, seed: Seeds = None, options: dict[str, Any] | None = None) -> ResetResult:
        """Start new games.

        Args:
            seed: One seed for each env that is reset, or an integer, which gives the i-th of them
                `seed + i`. In an array, a negative entry means no seed.
            options: `{"reset_mask": mask}` resets only the envs where `mask` is true.

        Returns:
            `(obs, info)` for `batch_size` envs.

        Raises:
            UsageError: A mask was given before the first full reset, or with a `batch_size` below
                `num_envs`.
        """
        checks.keywords("reset()", options or {}, ["reset_mask"])
        everyone = envs = np.arange(self.num_envs)
        if options:
            envs = selection.by_mask(options["reset_mask"], self.num_envs).given
            if self._last_returned is None or self._pending.is_async:
                raise UsageError("A reset_mask needs an earlier reset(), and no batch_size.")
        if isinstance(seed, np.ndarray):  # In ALE, a negative seed means no seed.
            seed = [None if each < 0 else each for each in seed.tolist()]
        seeds = selection.seeds_for(seed, len(envs))
        seeded = {env: s for env, s in zip(envs.tolist(), seeds, strict=True) if s is not None}
        for each in seeded.values():
            checks.integer("A seed", each, 0, 2**32 - 1)
        for env, each in seeded.items():
            self._draws.seed(env, each)
        obs, info = self.pool.reset_indices(envs, seeds)
        for env in range(self.num_envs) if self._last_returned is None else seeded:
            # ALE loads the ROM at the first reset and at each seeded one, and restarts its
            # `frame_number`. Loading resets the game once more, so any frames that the game's
            # own reset plays are counted twice.
            prologue = self._draws.prologue_frames[env]
            self._earlier_frames[env], self._frames[env] = info["frame_number"][env] - prologue, 0
        self._begin_games(envs, self._frames[envs])
        zeros = np.zeros(self.num_envs, np.bool_)
        self._pending.store(self._columns(everyone, (obs, zeros, zeros, zeros, info)))
        self._pending.expect(everyone)
        obs, *_, info = self.recv()
        return obs, info

    def step(self, actions: ArrayLike) -> Stepped:
        """Call `send`, then `recv`.

        Args:
            actions: As for `send`.

        Returns:
            The result of `recv`.
        """
        self.send(actions)
        return self.recv()

    def send(self, actions: ArrayLike) -> None:
        """Start a step of the envs that the last call returned, without waiting for it.

        Args:
            actions: One action for each of those envs, in the order of their rows.

        Raises:
            NeedsResetError: `reset` has not been called.
            UsageError: An action is invalid, or these envs are already stepping.
        """
        if (envs := self._last_returned) is None:
            raise NeedsResetError("No episode is under way. Call reset() first.")
        self._pending.check_idle(envs)
        self._draws.plan_step(envs)
        self.pool.send(actions, envs if self._pending.is_async else None)
        self._pending.expect(envs)

    def recv(self) -> Stepped:
        """Wait for the first `batch_size` envs to finish their steps.

        Returns:
            `(obs, reward, terminated, truncated, info)`, with `batch_size` rows each. Under
            `"SameStep"`, the info also has `final_obs` whenever an episode has ended.

        Raises:
            UsageError: Fewer than `batch_size` envs are stepping.
        """
        columns = self._pending.take(self._collect)
        self._last_returned = columns["env_id"].copy()
        info = {name: columns[name] for name in _INFO_KEYS}
        if "final_obs" in columns and (columns["terminated"] | columns["truncated"]).any():
            pairs = zip(columns["final_obs"], columns["obs"], strict=True)
            info["final_obs"] = np.stack([now if last is None else last for last, now in pairs])
        return columns["obs"], columns["reward"], columns["terminated"], columns["truncated"], info

    def xla(self) -> tuple[Any, xla.Traced, xla.Traced]:
        """Return functions that JAX programs can call under `jit` and `lax.scan`.

        Returns:
            `(handle, reset, step)`. `reset(handle, seed=None, reset_mask=None)` and `step(handle,
            actions)` each return a new handle and the usual results.

        Raises:
            UsageError: The autoreset mode is `"SameStep"`.
        """
        if self.autoreset_mode is not AutoresetMode.NEXT_STEP:
            raise UsageError("xla() has no final_obs to give. Use autoreset_mode='NextStep'.")
        obs, _, flags, _, _ = self.pool._fixed_results("xla()").example(self.batch_size)
        info = dict.fromkeys(_INFO_KEYS, numbers := flags.astype(np.int32))

        def on_host(seed: np.ndarray | None, mask: np.ndarray | None) -> ResetResult:
            seeds = seed if seed is None or seed.ndim else int(seed)
            return self.reset(seed=seeds, options=None if mask is None else {"reset_mask": mask})

        def reset(handle: Any, seed: Any = None, reset_mask: Any = None) -> Any:
            return xla.call(on_host, (obs, info), handle, seed, reset_mask)

        def step(handle: Any, actions: Any) -> Any:
            return xla.call(self.step, (obs, numbers, flags, flags, info), handle, actions)

        return xla.new_handle(), reset, step

    def close_extras(self, **kwargs: Any) -> None:
        """Close the pool. Gymnasium's `close` calls this method.

        Args:
            **kwargs: Ignored.
        """
        with contextlib.suppress(AttributeError):  # There is no pool if `__init__` raised.
            self.pool.close()

    def _collect(self, order: np.ndarray | None) -> Columns:
        """Receive steps from the pool, note new games, and apply `life_loss_info`."""
        obs, reward, terminated, truncated, info = self.pool.recv(order)
        envs, lives, ended = info["env_id"], info["lives"], terminated | truncated
        was_reset = self._ended[envs]
        if self.autoreset_mode is AutoresetMode.NEXT_STEP:
            self._begin_games(envs[was_reset], self._frames[envs[was_reset]])
            self._ended[envs] = ended
        elif final := info.get("final_info"):
            self._begin_games(envs[ended], final["frame_number"][ended])
            lives = np.where(ended, final["lives"], lives)
        if self._life_loss_info:
            terminated = terminated | (lives > 0) & (lives < self._lives[envs]) & ~was_reset
        return self._columns(envs, (obs, reward, terminated, truncated & ~terminated, info))

    def _columns(self, envs: np.ndarray, stepped: Stepped) -> Columns:
        """Convert a pool's step result to ALE's names and dtypes, and record it."""
        obs, reward, terminated, truncated, info = stepped
        self._lives[envs], self._frames[envs] = info["lives"], info["frame_number"]
        frames = info["frame_number"]
        numbers = envs, info["lives"], self._earlier_frames[envs] + frames, frames
        columns = {name: x.astype(np.int32) for name, x in zip(_INFO_KEYS, numbers, strict=True)}
        if self.autoreset_mode is AutoresetMode.SAME_STEP:
            finals = info.get("final_obs", [None] * len(envs))
            columns["final_obs"] = np.fromiter(finals, object, len(envs))
        flags = {"terminated": terminated, "truncated": truncated}
        return columns | flags | {"obs": obs, "reward": reward.astype(np.int32)}

    def _begin_games(self, envs: np.ndarray, last_lengths: np.ndarray) -> None:
        """Note that `envs` began new games, after games of `last_lengths` frames."""
        self._earlier_frames[envs] += last_lengths
        self._ended[envs] = False
