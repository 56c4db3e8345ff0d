"""`envwire.compat.envpool` beside the real EnvPool.

The two draw their no-ops from different generators, so `noop_max=1` makes them comparable.
tests/peers/test_peer_presets.py covers longer prologues.
"""

import contextlib

import envpool
import gymnasium
import numpy as np
import pytest
from helpers import assert_same

import envwire
from envwire.compat import envpool as ours


@pytest.fixture
def pair(ipc):
    def make(task, **keywords):
        envs = ours.make(task, env_type="gym", address=ipc, **keywords)
        return stack.enter_context(contextlib.closing(envs)), envpool.make(task, "gym", **keywords)

    with contextlib.ExitStack() as stack:
        yield make


def assert_same_step(mine, theirs, planes=1):
    """EnvPool's last frame of a game can be a stale one."""
    for obs, *_, info in (mine, theirs):
        obs[info["terminated"] == 1, -planes:] = 0
    assert_same(mine, theirs)


@pytest.mark.parametrize(
    ("task", "keywords"),
    [
        ("Breakout-v5", {"episodic_life": True, "reward_clip": True}),
        ("Asterix-v5", {"episodic_life": True, "reward_clip": True, "frame_skip": 8}),
        ("Berzerk-v5", {"episodic_life": True, "use_fire_reset": False, "frame_skip": 6}),
        ("Breakout-v5", {"gray_scale": False, "stack_num": 2, "img_height": 60, "frame_skip": 10}),
    ],
)
def test_sync_steps_equal_envpools_across_lives_and_games(pair, task, keywords):
    envs, peer = pair(task, noop_max=1, **keywords)
    assert (envs.observation_space, envs.action_space) == (
        peer.observation_space,
        peer.action_space,
    )
    assert_same(envs.reset(), peer.reset())
    random, games, episodes, more = np.random.default_rng(0), 0, 0, 20
    while more := more - bool(games):
        actions = random.integers(envs.action_space.n, size=1)
        result = envs.step(actions)
        assert_same_step(result, peer.step(actions), 1 if keywords.get("gray_scale", True) else 3)
        games, episodes = games + result[4]["terminated"].sum(), episodes + result[2].sum()
    assert (episodes > games) == keywords.get("episodic_life", False)


@pytest.mark.parametrize(
    ("task", "keywords"),
    [
        ("SpaceInvaders-v5", {"mode": 1, "difficulty": 1, "full_action_space": True}),
        ("Breakout-v5", {"episodic_life": True}),
        ("Pong-v5", {"repeat_action_probability": 1.0, "use_fire_reset": False, "frame_skip": 1}),
    ],
)
def test_subsets_resets_and_the_step_limit_equal_envpools(pair, task, keywords):
    envs, peer = pair(task, num_envs=2, noop_max=1, max_episode_steps=30, **keywords)
    random, cuts = np.random.default_rng(0), 0
    for step in range(100):  # The first step of an env is its reset.
        ids = random.permutation(2)[: random.integers(1, 3)]
        actions = random.integers(envs.action_space.n, size=len(ids))
        result = envs.step(actions, ids)
        assert_same(result, peer.step(actions, ids))
        cuts += result[3].sum()
        if step % 2 and len(done := ids[result[2] | result[3]]):
            assert_same(envs.reset(done), peer.reset(done))
    assert cuts >= 3


def rows_by_env(envs, steps):
    """Play asynchronously with actions that depend only on the env and its step."""
    rows = [[] for _ in range(len(envs))]
    envs.async_reset()
    while min(map(len, rows)) < steps:
        *arrays, info = envs.recv()
        ids = info["env_id"]
        assert len(ids) == envs.config["batch_size"]
        assert_same(info.pop("players"), {"env_id": ids})
        for row, env in enumerate(ids):
            rows[env].append(([a[row] for a in arrays], {k: v[row] for k, v in info.items()}))
        envs.send((info["elapsed_step"] // 3 + ids) % 4, ids)
    return [each[:steps] for each in rows]


def test_async_trajectories_equal_envpools(pair):
    both = pair(
        "Breakout-v5",
        num_envs=4,
        batch_size=2,
        noop_max=1,
        episodic_life=True,
        max_episode_steps=50,
    )
    assert both[0].is_async
    mine, theirs = (rows_by_env(envs, 70) for envs in both)
    assert_same(mine, theirs)
    for flag in (2, 3):
        assert any(arrays[flag] for rows in mine for arrays, _ in rows)


def test_a_cleanrl_script_finds_what_it_uses(pair):
    for envs in pair("Pong-v5", num_envs=2, seed=-1, num_threads=1, render_mode="rgb_array"):
        if isinstance(envs, ours.EnvPool):  # Scripts set these for older EnvPools.
            envs.num_envs, envs.single_action_space = 2, envs.action_space
            assert len(set(envs.pool.worker_pids)) == 1
        wrapped = gymnasium.Wrapper(envs)
        assert wrapped.reset()[0].shape == (2, *envs.single_observation_space.shape)
        assert wrapped.step({"action": np.zeros(2, np.int32)})[4]["elapsed_step"].tolist() == [1, 1]
        assert envs.render().shape == (1, 210, 160, 3)
        assert envs.spec.config.max_episode_steps == 27_000


def test_defaults_and_game_ids_are_envpools(pair):
    envs, peer = pair("Pong-v5")
    ours_only = {"base_path": None, "env_seed": (), "task": None}
    assert envs.config | ours_only == peer.config | ours_only
    atari = {
        name for name, spec in envpool.registration.registry.specs.items() if "atari" in spec[0]
    }
    unplayable = {"Combat-v5", "Joust-v5", "MazeCraze-v5", "Warlords-v5"}
    assert atari - set(ours.list_all_envs()) <= unplayable
    assert len(atari) > 100


@pytest.mark.filterwarnings("ignore:.*precision lowered")
def test_a_gymnasium_task_has_envpools_formats():
    envs = ours.make_gymnasium("CartPole-v1", num_envs=2, max_episode_steps=3)
    peer = envpool.make_gymnasium("CartPole-v1", num_envs=2, max_episode_steps=3)
    with contextlib.closing(envs):
        assert envs.spec.reward_threshold == peer.spec.reward_threshold
        assert_same(envs.reset()[1], peer.reset()[1])
        for actions in np.ones((6, 2), int):
            (obs, *rest), (peer_obs, *peer_rest) = envs.step(actions), peer.step(actions)
            assert (obs.shape, obs.dtype) == (peer_obs.shape, peer_obs.dtype)
            assert_same(rest, peer_rest)


def test_seeds_fix_the_no_ops(ipc):
    def first(reset_seed=None, **keywords):
        with contextlib.closing(ours.make_gym("Pong-v5", num_envs=2, address=ipc, **keywords)) as e:
            return e.reset(seed=reset_seed)[1]["ram"].tolist()

    assert first(seed=7) == first(seed=[7, 8]) == first(env_seed=[7, 8]) == first(7) != first()


def test_a_refused_call_changes_nothing(pair):
    envs, peer = pair("Pong-v5", num_envs=2, noop_max=1, max_episode_steps=1)
    for _ in range(3):
        for refused in (envs.recv, lambda: envs.step([0, 99]), lambda: envs.send([0], [2])):
            with pytest.raises(envwire.UsageError):
                refused()
        envs.send([2, 3])
        with pytest.raises(envwire.UsageError, match="recv"):
            envs.send([0], [1])
        assert_same(envs.recv(), peer.step(np.array([2, 3])))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"env_type": "torch"}, "'gym', 'gymnasium', 'dm'"),
        ({"episodic_lives": True}, "Did you mean 'episodic_life'"),
        ({"stack_num": 0}, "stack_num"),
        ({"num_envs": 2, "batch_size": 3}, "batch_size"),
        ({"gray_scale": "no"}, "gray_scale"),
    ],
)
def test_a_bad_keyword_is_named_as_envpool_names_it(keywords, message):
    with pytest.raises(envwire.UsageError, match=message):
        ours.make("Pong-v5", **{"env_type": "gym"} | keywords)
