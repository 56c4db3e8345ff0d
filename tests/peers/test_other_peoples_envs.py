"""MuJoCo, Box2D, MiniGrid, MinAtar and popgym: beside SyncVectorEnv, through kills and restores."""

import functools
import importlib
import os
import signal

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import NormalizeObservation, NormalizeReward
from helpers import assert_same, play

import envwire
from envwire.testing import server_process

pytestmark = pytest.mark.filterwarnings("ignore::envwire.FaultWarning", "ignore::UserWarning")

NAMES = [
    "HalfCheetah-v5",
    "Ant-v5",
    "LunarLander-v3",
    "minigrid:MiniGrid-DoorKey-5x5-v0",
    "MinAtar/Breakout-v1",
    "popgym:popgym-RepeatPreviousEasy-v0",
]


def normalized(name):
    if "MinAtar" in name and name not in gymnasium.registry:
        importlib.import_module("minatar.gym").register_envs()
    env = gymnasium.make(name, max_episode_steps=25)
    if "MiniGrid" in name:  # Its mission is text in a space that does not compare equal.
        env = gymnasium.wrappers.FilterObservation(env, ["image", "direction"])
    return NormalizeReward(NormalizeObservation(env) if name == "HalfCheetah-v5" else env)


def random_actions(pool, steps):
    pool.action_space.seed(0)
    return [pool.action_space.sample() for _ in range(steps)]


@pytest.mark.parametrize("name", NAMES)
def test_a_kill_and_a_restore_change_no_byte(make, name):
    factory = functools.partial(normalized, name)
    pool = make(factory, 2, address=None, envs_per_worker=2)
    theirs = gymnasium.vector.SyncVectorEnv([factory] * 2)
    assert_same(pool.reset(seed=3)[0], theirs.reset(seed=3)[0])
    actions = random_actions(pool, 110)
    expected = [theirs.step(action)[:4] for action in actions]
    seen = play(pool, actions[:40])
    os.kill(pool.worker_pids[0], signal.SIGKILL)
    seen += play(pool, actions[40:65])
    snapshots = pool.clone_state()
    seen += play(pool, actions[65:])
    assert_same([step[:4] for step in seen], expected)

    pool.restore_state(snapshots[::-1])
    swapped = play(pool, [action[::-1] for action in actions[65:]])
    assert np.array_equal([step[1][::-1] for step in swapped], [step[1] for step in expected[65:]])
    pool.restore_state(snapshots)
    assert_same([step[:4] for step in play(pool, actions[65:])], expected[65:])
    assert pool.counters() == {"recoveries": 1, "faults": 0, "fault_resets": 0, "overflows": 0}


class Heavier(gymnasium.Wrapper):
    def reset(self, **options):
        self.unwrapped.model.body_mass[1] *= 1.1
        return super().reset(**options)


def test_a_mujoco_model_that_a_curriculum_changes_is_carried(make):
    pool = make(lambda: Heavier(gymnasium.make("Hopper-v5")), 2, address=None, seed=0)
    pool.reset()
    for _ in range(3):
        pool.reset_indices([0])
    actions = np.full((30, 2, 3), 0.3, np.float32)
    play(pool, actions[:5])
    pool.restore_state(pool.clone_state([0]), [1])
    assert all(np.array_equal(*step[0]) for step in play(pool, actions))


def test_a_daemon_that_carries_no_attributes_restores_envs_without_a_past():
    names = ["Ant-v5", "LunarLander-v3", "MiniGrid-DoorKey-5x5-v0", "popgym-RepeatPreviousEasy-v0"]
    flags = ["--import=minigrid", "--import=popgym", *(f"--allow={name}" for name in names)]
    with server_process(*flags) as daemon:
        for name in names:
            with envwire.make(name, 2, address=daemon.address, max_episode_steps=25) as pool:
                pool.reset(seed=0)
                actions = random_actions(pool, 40)
                play(pool, actions)
                pool.restore_state(pool.clone_state([0]), [1])
                for obs, reward, *_ in play(pool, [action[[0, 0]] for action in actions]):
                    shown = obs["image"] if isinstance(obs, dict) else obs
                    assert (shown[0].tobytes(), reward[0]) == (shown[1].tobytes(), reward[1])
