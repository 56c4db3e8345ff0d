"""Starts the peers, other libraries' vector envs, with the settings of envwire's default preset.

Each peer returns new arrays from every step, as envwire does by default.
"""

from __future__ import annotations

import functools
import importlib
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium
from ale_py import ALEInterface, LoggerMode
from ale_py.env import AtariEnv
from ale_py.vector_env import AtariVectorEnv

from envwire.bench.harness import hardware
from envwire.bench.harness.players import AsyncPlayer, Player, SinglePlayer
from envwire.bench.harness.process import die_with_parent
from envwire.bench.harness.settings import FRAME_SKIP, MAX_EPISODE_FRAMES, Settings
from envwire.bench.harness.slices import Slice
from envwire.protocol.errors import Error
from envwire.system import host
from envwire.system.extras import remedy

FRAME_STACK, FRAME_SIDE = 4, 84  # As in the `machado` preset.


class UnavailableError(Error):
    """A contender cannot take part in this run."""


class Threads(NamedTuple):
    """A peer's thread setting: how many threads, and the first core to pin them to."""

    number: int
    first_core: int = -1  # -1 means not pinned.


def thread_choices(settings: Settings) -> dict[str, Threads]:
    """Return the settings to try: one thread per core, unpinned and pinned, and four per core."""
    count, cores = min(host.usable_cores(), settings.num_envs), hardware.cores_to_pin()
    choices = {"num_threads=cores": Threads(count)}
    # The peers pin to consecutive cores and ignore the affinity mask, so ours must be consecutive.
    if cores and cores[count - 1] - cores[0] == count - 1:
        choices["num_threads=cores, pinned"] = Threads(count, cores[0])
    if settings.num_envs > count:
        choices["num_threads=4*cores"] = Threads(min(4 * count, settings.num_envs))
    return choices


def gymnasium_async(settings: Settings) -> Player:
    """Start `AsyncVectorEnv` on the game, with Gymnasium's Atari wrappers."""
    return _gymnasium(settings, functools.partial(_wrapped_env, settings), "async")


def gymnasium_vector(settings: Settings, name: str, mode: str) -> Player:
    """Start a Gymnasium vector env of the id `name`. `mode` is "sync" or "async"."""
    make = functools.partial(gymnasium.make, name)
    with (
        make() as env
    ):  # Gymnasium cannot put a custom space, such as MiniGrid's, in shared memory.
        shares = isinstance(env.observation_space, gymnasium.spaces.Box)
    return _gymnasium(settings, make, mode, shares)


def gymnasium_single(settings: Settings) -> Player:
    """Start one wrapped Atari env in this process."""
    env: Any = _wrapped_env(settings)
    env.reset()
    return SinglePlayer(env, env.action_space.n, 1, settings)


def _gymnasium(
    settings: Settings, make: Callable[[], Any], mode: str, shares: bool = True
) -> Player:
    parent = os.getpid()

    def make_one() -> Any:
        if os.getpid() != parent:  # The parent makes one env too, to read its spaces.
            die_with_parent()
        return make()

    makers = [make_one] * settings.num_envs
    env: Any = (
        gymnasium.vector.AsyncVectorEnv(makers, shared_memory=shares, copy=True, context="fork")
        if mode == "async"
        else gymnasium.vector.SyncVectorEnv(makers, copy=True)
    )
    env.reset()  # A seeded reset would load every ROM again.
    return Player(env, env.single_action_space, settings.num_envs, settings)


def _wrapped_env(settings: Settings) -> gymnasium.Env[Any, Any]:
    importlib.import_module("cv2").setNumThreads(1)  # The processes already fill the cores.
    ALEInterface.setLoggerMode(LoggerMode.Error)
    env = AtariEnv(
        settings.game,
        obs_type="grayscale",  # The cheapest that the wrapper accepts; the wrapper reads screens.
        frameskip=1,
        repeat_action_probability=settings.sticky_p,
        max_num_frames_per_episode=MAX_EPISODE_FRAMES,
    )
    reduced = gymnasium.wrappers.AtariPreprocessing(
        env, noop_max=0, frame_skip=FRAME_SKIP, screen_size=FRAME_SIDE
    )
    return gymnasium.wrappers.FrameStackObservation(reduced, FRAME_STACK)


def ale(settings: Settings, threads: Threads, halves: bool = False) -> Player:
    """Start ALE's `AtariVectorEnv`. With `halves`, it runs in async mode on half batches."""
    batch = batch_size(settings, halves)
    ALEInterface.setLoggerMode(LoggerMode.Error)
    env: Any = AtariVectorEnv(
        settings.game,
        settings.num_envs,
        batch_size=batch,
        max_num_frames_per_episode=MAX_EPISODE_FRAMES,
        frameskip=FRAME_SKIP,
        noop_max=0,
        reward_clipping=False,
        **_common_options(settings, threads),
    )
    env.reset()  # A seeded reset would load every ROM again.
    return (_AleAsyncPlayer if halves else Player)(env, env.single_action_space.n, batch, settings)


class _AleAsyncPlayer(Player):
    """Plays ALE's async mode, in which one batch is always in flight and cannot be paused.

    After each slice the player waits, untimed, for that batch to finish, so that it does not run
    during another contender's slice. The next slice gets that batch for free. The error is at most
    one batch per slice, in ALE's favor.
    """

    def play(self, seconds: float) -> Slice:
        timings = super().play(seconds)
        hardware.wait_for_idle_threads()
        return timings


def envpool(settings: Settings, threads: Threads, halves: bool = False) -> Player:
    """Start EnvPool. With `halves`, it runs in async mode on half batches."""
    batch = batch_size(settings, halves)
    env = require("envpool", settings).make_gymnasium(
        task_of(settings),
        num_envs=settings.num_envs,
        batch_size=batch,
        seed=0,
        max_episode_steps=MAX_EPISODE_FRAMES // FRAME_SKIP,
        frame_skip=FRAME_SKIP,
        noop_max=1,  # EnvPool's minimum: one no-op frame after each reset.
        reward_clip=False,
        **_common_options(settings, threads),
    )
    (env.async_reset if halves else env.reset)()
    return (AsyncPlayer if halves else Player)(env, env.action_space.n, batch, settings)


def _common_options(settings: Settings, threads: Threads) -> dict[str, Any]:
    return {
        "num_threads": threads.number,
        "thread_affinity_offset": threads.first_core,
        "repeat_action_probability": settings.sticky_p,
        "stack_num": FRAME_STACK,
        "img_height": FRAME_SIDE,
        "img_width": FRAME_SIDE,
        "use_fire_reset": False,
        "episodic_life": False,
        "full_action_space": False,
    }


def batch_size(settings: Settings, halves: bool) -> int:
    if halves and settings.num_envs % 2:
        raise UnavailableError("It steps half of the envs at a time. Use an even number of envs.")
    return settings.num_envs // 2 if halves else settings.num_envs


def require(module: str, settings: Settings) -> Any:
    """Import a peer's module, or raise `UnavailableError` if it is missing or lacks the game."""
    try:
        library = importlib.import_module(module)
    except ImportError as error:
        raise UnavailableError(
            f"{module} cannot be imported ({error}). {remedy('bench')}"
        ) from None
    if module == "envpool" and task_of(settings) not in library.list_all_envs():
        raise UnavailableError(f"EnvPool has no {task_of(settings)}. Choose another game for it.")
    return library


def task_of(settings: Settings) -> str:
    """Return EnvPool's id for the game."""
    return "".join(word.capitalize() for word in settings.game.split("_")) + "-v5"
