"""EnvPool's specs and its face for dm_env, beside the real ones."""

import contextlib
import unittest

import dm_env
import envpool
import numpy as np
import pytest
from dm_env import test_utils
from helpers import assert_same

from envwire.compat import envpool as ours

TASKS = [("Pong-v5", {"num_envs": 4, "batch_size": 2, "gray_scale": False}), ("CartPole-v1", {})]


def described(array):
    """EnvPool gives the least float above 0 where it means the lowest."""
    low = np.where(array.minimum == np.finfo("f4").tiny, np.finfo("f4").min, array.minimum)
    return (
        type(array).__name__,
        array.shape,
        array.dtype,
        low.astype("f4").tolist(),
        np.asarray(array.maximum, "f4").tolist(),
    )


@pytest.mark.parametrize(("task", "keywords"), TASKS)
def test_a_spec_is_envpools(ipc, task, keywords):
    spec, peer = ours.make_spec(task, address=ipc, **keywords), envpool.make_spec(task, **keywords)
    assert list(spec.config._replace(base_path="", env_seed=())._asdict().items()) == list(
        peer.config._replace(base_path="", env_seed=())._asdict().items()
    )
    for name in ("observation_space", "gymnasium_action_space", "reward_threshold"):
        assert getattr(spec, name) == getattr(peer, name)
    for name in ("state_array_spec", "action_array_spec"):
        both = (
            [(k, described(a)) for k, a in getattr(each, name).items()] for each in (spec, peer)
        )
        assert next(both) == next(both)
    assert spec.action_spec() == peer.action_spec()
    mine, theirs = (each.observation_spec()._asdict() for each in (spec, peer))
    assert (list(mine), mine.pop("players")) == (list(theirs), theirs.pop("players"))
    assert [*map(described, mine.values())] == [*map(described, theirs.values())]


def test_all_of_envpools_games_and_makers_are_here():
    games = {
        name
        for name, (module, *_) in envpool.registration.registry.specs.items()
        if module == "envpool.atari"
    }
    two_players = {"Combat-v5", "Joust-v5", "MazeCraze-v5", "Warlords-v5"}
    assert len(games) > 100
    assert games - two_players <= set(ours.list_all_envs())
    assert {name for name in envpool.__all__ if name.startswith("make")} < set(ours.__all__)


@pytest.mark.parametrize(
    "keywords",
    [{"zero_discount_on_life_loss": True}, {"episodic_life": True, "max_episode_steps": 70}],
)
def test_time_steps_are_envpools(ipc, keywords):
    keywords |= {"num_envs": 2, "noop_max": 1}
    peer, kinds = envpool.make_dm("Breakout-v5", **keywords), set()
    with contextlib.closing(ours.make_dm("Breakout-v5", address=ipc, **keywords)) as envs:
        assert isinstance(envs, dm_env.Environment)
        assert_same(envs.reset(), peer.reset())
        for actions in np.random.default_rng(0).integers(4, size=(250, 2)):
            steps = envs.step(actions), peer.step(actions)
            for each in steps:  # EnvPool's last frame of a game can be a stale one.
                each.observation.obs[each.observation.terminated == 1, -1] = 0
            assert_same(*steps)
            kinds |= set(zip(steps[0].step_type, steps[0].discount, strict=True))
        assert_same(envs.reset(np.array([1]))[:3], peer.reset(np.array([1]))[:3])
        with pytest.warns(UserWarning, match="seed"):
            envs.seed(1)
    assert {(0, 1), (1, 1), (2, 0)} <= kinds
    assert ((1, 0) in kinds) == ("zero_discount_on_life_loss" in keywords)


class TestGameByDmEnvsOwnRules(test_utils.EnvironmentTestMixin, unittest.TestCase):
    task, keywords = "Breakout-v5", (("max_episode_steps", 7),)

    @pytest.fixture(autouse=True)
    def _daemon(self, ipc):
        self.address = ipc

    def make_object_under_test(self):
        return ours.make_dm(self.task, address=self.address, **dict(self.keywords)).unbatched()


class TestPendulumByDmEnvsOwnRules(TestGameByDmEnvsOwnRules):
    task = "Pendulum-v1"
