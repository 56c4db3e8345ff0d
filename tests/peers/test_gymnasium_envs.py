"""Any Gymnasium env, against SyncVectorEnv."""

import collections
import os
import subprocess
import sys
import threading

import gymnasium
import numpy as np
import pytest
import sample_envs
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import vector as vector_wrappers
from helpers import SUPPORT, assert_same
from jupyter_client import KernelManager

import envwire
from envwire.testing import server_process

MODES = ["NextStep", "SameStep", "Disabled"]


def without_our_keys(result):
    *values, info = result
    assert not info["error_code"].any()
    info = {key: value for key, value in info.items() if not key.endswith("error_code")}
    if "final_info" in info:
        info["final_info"] = without_our_keys([info["final_info"]])[0]
    return (*values, info)


def compare(pool, reference, steps, mode):
    assert pool.observation_space == reference.observation_space
    assert pool.action_space == reference.action_space
    assert_same(without_our_keys(pool.reset(seed=5)), reference.reset(seed=5))
    reference.action_space.seed(0)
    ends = 0
    for _ in range(steps):
        actions = reference.action_space.sample()
        expected = reference.step(actions)
        assert_same(without_our_keys(pool.step(actions)), expected)
        done = expected[2] | expected[3]
        ends += done.sum()
        if mode == "Disabled" and done.any():
            ours = pool.reset(options={"reset_mask": done})
            assert_same(without_our_keys(ours), reference.reset(options={"reset_mask": done}))
    assert ends >= 4


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "Taxi-v4"])
def test_registered_envs_equal_sync_vector_env(make, tcp, ipc, name, mode):
    address = tcp if mode == "SameStep" else ipc
    pool = make(
        name, 3, address=address, envs_per_worker=2, autoreset_mode=mode, max_episode_steps=30
    )
    reference = SyncVectorEnv(
        [lambda: gymnasium.make(name, max_episode_steps=30)] * 3, autoreset_mode=mode
    )
    compare(pool, reference, 100, mode)


@pytest.mark.parametrize("mode", MODES)
def test_nested_spaces_equal_sync_vector_env(make, mode):
    pool = make(sample_envs.Nested, 3, address=None, envs_per_worker=2, autoreset_mode=mode)
    compare(pool, SyncVectorEnv([sample_envs.Nested] * 3, autoreset_mode=mode), 60, mode)


def test_float64_actions_reach_the_env_as_they_are_and_replay_so(make):
    pool, reference = (
        make("Pendulum-v1", 2),
        SyncVectorEnv([lambda: gymnasium.make("Pendulum-v1")] * 2),
    )
    pool.reset(seed=0)
    reference.reset(seed=0)
    for step, actions in enumerate(np.random.default_rng(0).normal(size=(9, 2, 1)) * 3):
        actions = actions.astype(np.float32) if step % 2 else actions
        pool.restore_state(pool.clone_state())
        assert_same(pool.step(actions)[:4], reference.step(actions)[:4])


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_gymnasiums_vector_wrappers_run_on_the_pool(make, mode):
    def wrapped(env):
        env = vector_wrappers.RecordEpisodeStatistics(env)
        env = vector_wrappers.ClipReward(vector_wrappers.RescaleAction(env, -1, 1), -5, 0)
        if mode == "NextStep":  # Gymnasium's observation wrappers take no other.
            env = vector_wrappers.NormalizeObservation(env)
        return vector_wrappers.DictInfoToList(vector_wrappers.NormalizeReward(env))

    options = {"max_episode_steps": 8}
    ours = wrapped(make("Pendulum-v1", 2, autoreset_mode=mode, **options))
    theirs = wrapped(
        SyncVectorEnv([lambda: gymnasium.make("Pendulum-v1", **options)] * 2, autoreset_mode=mode)
    )
    assert_same(ours.reset(seed=0)[0], theirs.reset(seed=0)[0])
    returns = []
    for actions in np.random.default_rng(0).uniform(-1, 1, (20, 2, 1)).astype(np.float32):
        left, right = ours.step(actions), theirs.step(actions)
        assert_same(left[:4], right[:4])
        if "episode" in right[4][0]:
            returns.append((left[4][0]["episode"]["r"], right[4][0]["episode"]["r"]))
    assert len(returns) == 2
    assert all(left == right for left, right in returns)


def test_gymnasiums_wrappers_take_the_atari_info(make):
    pool = make("mock", 2, episode_length=2, rewards=3)
    env = vector_wrappers.DictInfoToList(vector_wrappers.RecordEpisodeStatistics(pool))
    env.reset()
    env.step(np.zeros(2, int))
    info = env.step(np.zeros(2, int))[4][1]
    assert (info["game"]["r"], info["episode"]["r"], info["game_over"]) == (6, 6, True)


def test_call_attributes_reset_options_and_close(make, tmp_path):
    pool = make(sample_envs.Nested, 3, address=None, envs_per_worker=2)
    pool.set_attr("scale", [1.0, 2.0, np.float32(3)])
    assert_same(pool.get_attr("scale"), (1.0, 2.0, np.float32(3)))
    assert pool.call("add", 1, right=2) == ((3, 1.0), (3, 2.0), (3, 3.0))
    assert pool.get_attr("action_space") == (sample_envs.Nested().action_space,) * 3
    plain = pool.reset(seed=0)[0]["position"]
    assert np.array_equal(pool.reset(seed=0, options={"shift": 4})[0]["position"], plain + 4)
    with pytest.raises(envwire.WorkerError, match=r"(?s)Envs 0, 1, 2.*AttributeError.*Traceback"):
        pool.get_attr("missing")
    with pytest.raises(ValueError, match="render_mode"):
        pool.render()
    pool.step(pool.action_space.sample())
    pool.set_attr("closed_marker", [str(tmp_path / str(slot)) for slot in range(3)])
    pool.close()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1", "2"]


def test_one_callable_per_env_with_keywords_and_render(make):
    makers = [lambda length, n=n: sample_envs.Walk(length + n) for n in range(2)]
    pool = make(makers, address=None, length=1)
    obs, _ = pool.reset()
    assert [frame[0, 0, 0] for frame in pool.render()] == obs[:, 0].tolist()
    assert pool.step([1, 1])[2].tolist() == [True, False]


class Odd(sample_envs.Walk):
    def step(self, action):
        obs, *signals, _ = super().step(action)
        return (
            (obs[:1] if action == 4 else obs),
            *signals,
            {"thing": object(), "deep": {"lock": threading.Lock(), 3: 1j}},
        )


def test_odd_infos_arrive_and_a_misshapen_observation_is_an_error(make):
    pool = make(Odd, address=None)
    pool.reset()
    info = pool.step([0])[4]
    assert (type(info["thing"][0]), info["deep"][3][0]) == (object, 1j)
    assert info["deep"]["lock"][0].startswith("<unlocked _thread.lock")
    with pytest.raises(envwire.WorkerError, match=r"shape \(1,\); its space says \(2,\)"):
        pool.step([4])


class Ragged(sample_envs.Walk):
    def step(self, action):
        return *super().step(action)[:4], {"ragged": np.zeros(2 + action), "fine": 1}


def test_an_info_that_cannot_be_batched_is_left_out_with_a_warning(make):
    pool = make(Ragged, 2, address=None, envs_per_worker=2)
    pool.reset()
    with pytest.warns(envwire.FaultWarning, match="'ragged'"):
        info = pool.step([0, 1])[4]
    assert (info["_ragged"].tolist(), info["_fine"].tolist()) == ([True, False], [True, True])


@pytest.mark.parametrize(
    ("env", "options", "kind", "said"),
    [
        (dict, {}, TypeError, "must return a gymnasium.Env"),
        (lambda: 1 / 0, {}, envwire.WorkerError, "(?s)ZeroDivisionError.*Traceback"),
        (lambda: sys.exit(3), {}, envwire.WorkerError, "Env 0 .*exited with status 3"),
        ("CartPole-v1", {"gravity": 1}, TypeError, "gravity"),
    ],
)
def test_an_env_that_cannot_be_made_says_why(env, options, kind, said):
    with pytest.raises(kind, match=said):
        envwire.make(env, **options)


SCRIPT = """
import gymnasium, envwire

class Mine(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(9)
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}
    def step(self, action):
        return action + OFFSET, 0, False, False, {}

OFFSET = 3
gymnasium.register("Mine-v0", entry_point="__main__:Mine")
for env in (Mine, "Mine-v0"):
    pool = envwire.make(env, 2)
    pool.reset()
    print(pool.step([1, 2])[0])
"""


def test_an_env_defined_in_main_works_by_callable_and_by_id():
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=False
    )
    assert (done.stdout, done.stderr, done.returncode) == ("[4 5]\n" * 2, "", 0)


def test_an_env_defined_in_a_notebook_cell_works(tmp_path_factory):
    kernel = KernelManager(transport="ipc", ip=str(tmp_path_factory.mktemp("k") / "k"))
    kernel.start_kernel()
    client, printed = kernel.client(), []
    try:
        client.start_channels()
        client.wait_for_ready(120)
        reply = client.execute_interactive(
            SCRIPT,
            timeout=120,
            output_hook=lambda told: printed.append(told["content"].get("text", "")),
        )
    finally:
        client.stop_channels()
        kernel.shutdown_kernel()
    assert (reply["content"]["status"], "".join(printed)) == ("ok", "[4 5]\n" * 2)


def test_an_id_of_ones_own_may_have_any_settings_and_a_games_name(make, monkeypatch):
    walls = {"walls": {(0, 1): 1}}
    spec = gymnasium.envs.registration.EnvSpec("Tetris-v0", sample_envs.Tabular, kwargs=walls)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    assert make("Tetris-v0", address=None).get_attr("table") == ({(0, 1): 2},)


def test_values_that_a_daemons_client_would_not_read_cost_no_worker(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(SUPPORT), prepend=os.pathsep)
    flags = [f"--allow-attribute={name}" for name in ("table", "long", "np_random")]
    with (
        server_process("--import=sample_envs", "--allow=Tabular-v0", *flags) as daemon,
        envwire.make("Tabular-v0", address=daemon.address, on_fault="raise") as pool,
    ):
        pool.reset()
        for name in ("table", "long", "np_random"):
            with pytest.raises(TypeError, match="cannot be sent"):
                pool.get_attr(name)
        with pytest.raises(TypeError, match="cannot be sent"):
            pool.set_attr("table", object())
        info = pool.step([0])[4]
    assert (info["visits"]["(0, 1)"][0], info["long"][0][:5]) == (2, "[0, 0")
    assert info["thing"][0].startswith("<object object")
    assert info["wide"][0] == str(2**70)


def test_an_id_registered_for_one_of_gymnasiums_own_classes_is_found(make, monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec(
        "Big-v0", "gymnasium.envs.toy_text:FrozenLakeEnv", kwargs={"map_name": "8x8"}
    )
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    assert make("Big-v0", address=None).single_observation_space.n == 64


class Masked(gymnasium.Env):
    action_space = gymnasium.spaces.Discrete(3)
    observation_space = gymnasium.spaces.Dict(action_mask=gymnasium.spaces.MultiBinary(3))

    def __init__(self, as_attribute):
        if as_attribute:
            self.action_masks = np.array([False, True, False])

    def reset(self, *, seed=None, options=None):
        return collections.OrderedDict(action_mask=np.array([1, 0, 0], np.int8)), {}


def test_masks_may_be_an_attribute_or_part_of_any_dict(make):
    envs = [lambda: Masked(False), lambda: Masked(True)]
    info = make(envs, address=None, layout=envwire.Layout(legal="ids")).reset()[1]
    assert info["legal_ids"].tolist() == [0, 1]
