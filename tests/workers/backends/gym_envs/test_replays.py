"""What a restore replays, and what a snapshot may make a daemon do."""

import functools
import os
import re
import zlib

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import NormalizeReward, RenderCollection
from helpers import assert_same, play
from hidden_state import Hidden, attribute
from sample_envs import Bonus

import envwire
from envwire.client.transport.requests import steps_to_replay
from envwire.protocol import messages as m
from envwire.protocol import values
from envwire.protocol.errors import ErrorCode
from envwire.workers.backends.catalog import Catalog
from envwire.workers.backends.gym import episode_log
from envwire.workers.backends.gym.edits import Edit
from envwire.workers.backends.gym.state import generators, tracker, trees
from envwire.workers.env_group import EnvGroup


class Level(Hidden):
    """Each reset builds a level from the episode's number. Rewards come from that level."""

    def __init__(self, build, show):
        super().__init__([])
        self.build, self.show = build, show

    def reset(self, *, seed=None, options=None):
        self.level = self.build(self.episodes)
        return super().reset(seed=seed)

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, float(self.show(self.level)), *rest


def image(number):
    import pygame

    surface = pygame.Surface((1, 1))
    surface.fill((number, 0, 0))
    return surface


def thinned_set(number):
    """It keeps its large table, so its order is not that of a new set with the same items."""
    level = set(range(200))
    for each in {*range(200)} - {number + 7, number + 64, number + 130}:
        level.remove(each)
    return level


LEVELS = [
    (lambda number: re.compile("a" * number), lambda level: len(level.pattern)),
    (image, lambda level: level.get_at((0, 0))[0]),
    (thinned_set, lambda level: np.dot(list(level), [1, 10, 100])),
]


def test_a_replay_rebuilds_what_a_snapshot_cannot_hold(make):
    factories = [functools.partial(Level, *each) for each in LEVELS]
    source, target = (make(factories, address=None, seed=0) for _ in range(2))
    actions = [[1] * len(LEVELS)] * 14
    source.reset()
    for _ in range(5):
        snapshots, expected = source.clone_state(), play(source, actions)
        target.restore_state(snapshots)
        assert_same(play(target, actions), expected)


class Cells(Hidden):
    """Its second reset leaves three items in a set, and its rewards follow their order."""

    def reset(self, *, seed=None, options=None):
        self.cells = self.cells if self.episodes > 1 else thinned_set(1 - self.episodes)
        return super().reset(seed=seed)

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, float(np.dot(list(self.cells), [1, 10, 100])), *rest


def test_results_that_follow_the_order_of_an_old_set_are_not_passed_off_as_exact(make):
    source, target = (make(lambda: Cells([]), address=None, seed=0) for _ in range(2))
    source.reset(), source.reset(), source.reset(), source.step([0])
    with pytest.raises(envwire.SnapshotError, match="order of a set"):
        target.restore_state(source.clone_state())


def group_of(name, **catalog):
    request = m.Open(envs=[m.EnvSpec(kind="gym", name=name)])
    return EnvGroup(request, Catalog(**catalog), 0)


def run(group, steps):
    rows = []
    for _ in range(steps):
        is_running = group._backends[0].running
        step = m.Step(envs=[0], actions=[np.array([1])])
        rows.append(group.handle(step if is_running else m.Reset(envs=[0], seeds=[None])).rows)
        rows[-1] = rows[-1].tobytes()
    return rows


def clone(group):
    return values.from_blob(group.handle(m.CloneState(envs=[0])).states[0].tobytes())


def restore(group, saved):
    state = np.frombuffer(values.to_blob(saved), np.uint8)
    return group.handle(m.RestoreState(envs=[0], states=[state])).failures or []


gymnasium.register(
    "NormalizedLander-v0", lambda: NormalizeReward(gymnasium.make("LunarLander-v3").unwrapped)
)


@pytest.mark.parametrize("name", ["Counting-v0", "NormalizedLander-v0"])
def test_resets_that_are_not_read_are_replayed(monkeypatch, name):
    monkeypatch.setattr(tracker, "_INTERVAL_PER_COST", 10**9)
    source, target = (group_of(name, trusting=True) for _ in range(2))
    source.handle(m.Reset(envs=[0], seeds=[0]))
    run(source, 400)
    source.handle(m.Reset(envs=[0], seeds=[5], options={"any": 1}))
    run(source, 100)
    saved, expected = clone(source), run(source, 150)
    events = source._backends[0].log.read(saved["episode"]["earlier"])
    assert episode_log.Start(5, {"any": 1}) in [e for e in events if type(e) is episode_log.Start]
    assert steps_to_replay(np.frombuffer(values.to_blob(saved), np.uint8)) > 200
    for group in (target, source):
        assert restore(group, saved) == []
        assert restore(group, clone(group)) == []
        assert run(group, 150) == expected


def test_text_with_a_slash_is_state(make):
    def factory():
        env = Hidden([attribute])
        env.question = f"{os.getpid()}/7"
        return env

    pool = make(factory, 2, address=None)
    pool.reset()
    pool.restore_state(pool.clone_state([0]), [1])
    assert len(set(pool.get_attr("question"))) == 1


def test_collected_frames_are_not_state(make):
    def factory():
        return gymnasium.make("FrozenLake-v1", render_mode="rgb_array")

    pool = make([factory, lambda: RenderCollection(factory())], address=None)
    pool.reset(seed=[0, 1])
    for source, target in ((0, 1), (1, 0)):
        pool.restore_state(pool.clone_state([source]), [target])
        assert all(step[0][0] == step[0][1] for step in play(pool, [[1, 1]] * 9))


def test_a_state_that_is_too_large_to_be_read_back_is_refused_when_saved(monkeypatch):
    monkeypatch.setattr(tracker, "MAX_STATE_BYTES", 1 << 16)
    env = Bonus()
    (follower := tracker.StateTracker([env], lambda _: True)).start([])
    env.grant(np.zeros(1 << 14))
    assert "too much" in follower.save(False)["lost"]


def logged(write):
    log = episode_log.EpisodeLog(gymnasium.spaces.Discrete(2))
    write(log)
    log.keep_episode()
    return log.dump()


def test_a_daemon_checks_every_log_that_it_would_replay():
    group = group_of("CartPole-v1", envs=("CartPole-v1",))
    group.handle(m.Reset(envs=[0], seeds=[0]))
    saved = clone(group)
    edit = logged(lambda log: log.edit(Edit("gravity", [0.0])))
    option = logged(lambda log: log.begin(0, {"low": 0.0}, None, 0))
    for changed in (
        {"episode": saved["episode"] | {"earlier": edit["earlier"]}},
        {"episode": saved["episode"] | {"earlier": option["earlier"]}},
        {"format": 1, "seed": 0, "options": None, "events": edit["events"]},
    ):
        assert [each.code for each in restore(group, saved | changed)] == [ErrorCode.DENIED]
    assert group._backends[0].env.unwrapped.gravity == 9.8


@pytest.mark.parametrize(
    "tree",
    [
        [trees.ALIAS, "Bonus.secret"],
        [trees.METHOD, "grant", [trees.ALIAS, "Bonus"]],
        [trees.NAMED, "sample_envs.Bonus"],
    ],
)
def test_an_allowed_attribute_cannot_be_pointed_at_the_rest_of_the_env(tree):
    state = zlib.compress(trees.pack([{"Bonus": {"bonus": trees.pack(tree)}}, {}]))
    for may_set, is_written in (({"bonus"}.__contains__, False), (lambda _: True, True)):
        env = Bonus()
        env.secret = ["a secret"]
        tracker.StateTracker([env], may_set).load(state)
        assert (env.bonus != 0) == is_written


def test_a_generators_position_must_lie_in_its_buffer():
    generator = np.random.RandomState(0)
    state = trees.unpack(generators.state_of(generator))
    state["state"]["pos"] = 625
    with pytest.raises(ValueError, match="out of range"):
        generators.set_state(generator, trees.pack(state))
