"""An env behaves in a pool as it does in Gymnasium's `SyncVectorEnv`."""

import copy
import functools
import os
import signal
import time
import warnings

import generated_envs as g
import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from helpers import assert_same
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import envwire
from envwire.client.transport.poller import Poller
from envwire.protocol import spaces as space_tools
from envwire.protocol.rows import Rows
from envwire.testing import server_process
from envwire.workers.backends.gym.backend import GymBackend

COUNT = 3
MODES = st.sampled_from(["NextStep", "SameStep"])
# Gymnasium raises where one key's values differ too much between envs.
INFOS = st.dictionaries(
    st.sampled_from(["a", "b", "env_id"]),
    st.sampled_from(g.INFO_VALUES).map(lambda value: [value]) | st.just([0, 0.5, True]),
)


def without_ours(info):
    kept = {key: value for key, value in info.items() if key not in ("error_code", "_error_code")}
    return kept | ({"final_info": without_ours(kept["final_info"])} if "final_info" in kept else {})


def assert_alike(ours, theirs):
    """Also in the order of keys, and in the types that `assert_same` lets pass."""
    assert_same(ours, theirs)
    if isinstance(theirs, dict):
        assert list(ours) == list(theirs)
        ours, theirs = ours.values(), theirs.values()
    elif not isinstance(theirs, tuple):
        return
    assert type(ours) is type(theirs)
    for pair in zip(ours, theirs, strict=True):
        assert_alike(*pair)


def retyped(space, actions, kind):
    def one(leaf, part):
        if (
            kind == "same"
            or not space_tools.is_array(leaf)
            or (kind == "lists" and part.dtype.kind == "f")
        ):
            return part
        fractions = isinstance(leaf, spaces.Box) * 0.25
        return part.tolist() if kind == "lists" else (part + fractions).astype(kind)

    parts = map(one, space_tools.leaves(space), space_tools.split(space, actions))
    return space_tools.join(space, parts)


@settings(max_examples=20, phases=[Phase.generate])  # Each starts a server: no shrinking.
@given(
    observed=g.nested(g.ARRAYS | g.RAGGED),
    acted=g.nested(g.ARRAYS | g.RAGGED),
    infos=INFOS,
    mode=MODES,
    kind=st.sampled_from(["same", "lists", "f4", "f8"]),
    seed=st.none() | st.integers(0, 2**40),
    packing=st.sampled_from([1, 2]),
)
def test_results_and_samples_are_the_same(observed, acted, infos, mode, kind, seed, packing):
    def factory(index):
        return g.Generated(copy.deepcopy(observed), copy.deepcopy(acted), infos, seed=index)

    factories = [functools.partial(factory, index) for index in range(COUNT)]
    sync = SyncVectorEnv(factories, autoreset_mode=mode)
    with envwire.make(factories, autoreset_mode=mode, envs_per_worker=packing) as pool:
        for name in ("action_space", "single_action_space", "observation_space"):
            assert getattr(pool, name) == getattr(sync, name)
            assert_alike(getattr(pool, name).sample(), getattr(sync, name).sample())
        calls = [("reset", {"seed": seed, "options": {"shift": 2}})]
        for _ in range(12):
            calls.append(("step", {"actions": retyped(acted, sync.action_space.sample(), kind)}))
        for number, (name, arguments) in enumerate([*calls, ("reset", {}), calls[1]]):
            (obs, *ours, info), theirs = (getattr(e, name)(**arguments) for e in (pool, sync))
            assert_alike(obs, theirs[0])
            assert_same((*ours, without_ours(info)), theirs[1:])
            if number == 5:
                assert_alike(pool.restore_state(pool.clone_state())[0], obs)


def test_every_public_attribute_is_the_same_or_says_why_not(make):
    factory = functools.partial(
        g.Generated, spaces.Discrete(3), spaces.Discrete(2), render_mode="rgb_array"
    )
    pool, sync = make(factory, 2, address=None), SyncVectorEnv([factory] * 2)
    objects = np.array([{"a": (1, 2)}, None])
    uses = {
        "reset": lambda env: env.reset(seed=4, options={"reset_mask": np.ones(2, bool)})[0],
        "step": lambda env: env.step([1, 0])[:4],
        "set_attr": lambda env: env.set_attr("gain", [2.0, 3.0]),
        "get_attr": lambda env: env.get_attr("gain"),
        "call": lambda env: env.call("echo", objects, key=[1.5]),
        "render": lambda env: env.render(),
        "unwrapped": lambda env: env.unwrapped is env,
    }
    closing, apart = ["close_extras", "close", "closed"], {"envs", "env_fns", "np_random"}
    public = {name for name in dir(sync) if not name.startswith("_")}
    for name in [*uses, *sorted(public - {*uses, *closing, *apart}), *closing[1:]]:
        ours, theirs = (uses.get(name, lambda e: getattr(e, name))(env) for env in (pool, sync))  # noqa: B023
        if name == "close":
            ours(), theirs()
        elif name in uses:
            assert_same(ours, theirs)
        else:
            assert ours == theirs, name
    with pytest.raises(AttributeError, match="other processes"):
        _ = pool.envs


def test_an_envs_keys_that_are_the_pools_are_kept_under_another_name(make):
    infos = {"env_id": ["mine"], "error_code": [404]}
    pool = make(lambda: g.Generated(spaces.Discrete(3), spaces.Discrete(2), infos), 8, address=None)
    with pytest.warns(envwire.FaultWarning, match=r"'error_code'.*'own_error_code'"):
        info = pool.reset(seed=0)[1]
    assert (set(info["error_code"]), set(info["own_error_code"][info["_own_error_code"]])) == (
        {0},
        {404},
    )
    assert set(info["env_id"][info["_env_id"]]) == {"mine"}
    with pytest.warns(envwire.FaultWarning, match="'own_env_id'") as told:
        infos = [pool.step([0] * 8, range(8))[4] for _ in range(2)]
    assert len(told) == 1
    assert (infos[1]["env_id"].tolist(), "mine" in infos[1]["own_env_id"]) == ([*range(8)], True)


def test_words_in_a_custom_space_and_an_env_that_takes_only_narrow_seeds(make):
    pool = make(
        g.Worded, 2, address=None, on_fault="truncate", fail_at=3, autoreset_mode="SameStep"
    )
    assert max(pool.config["seeds"]) < 2**31
    assert pool.reset()[0]["mission"] == ("", "")
    assert pool.step([0, 0])[0]["mission"] == ("go ", "go ")
    pool.step([0, 0])
    with pytest.warns(envwire.FaultWarning, match="Truncated"):
        obs, *_, info = pool.step([0, 0])
    assert (info["final_obs"][0]["mission"], obs["mission"]) == ("go go ", ("", ""))
    assert pool.step([0, 0])[4]["error_code"].tolist() == [0, 0]  # Its drawn seed did not break it.
    with pytest.warns(envwire.FaultWarning, match=r"2\*\*32"):
        pool.reset(seed=2**40)


def test_a_part_past_its_size_and_users_that_need_arrays_say_so(make, tmp_path):
    pool = make(g.Worded, address=None, word="x" * 40_000)
    pool.reset()
    pool.step([0])
    with pytest.raises(envwire.WorkerError, match=r"80,0\d\d bytes, and the limit is 65,532"):
        pool.step([0])
    with pytest.raises(ValueError, match="batches cannot take CustomSpace"):
        envwire.serve_batches(pool, tmp_path / "s")
    talking = make(lambda: g.Generated(spaces.Discrete(2), spaces.Text(3)), 2, address=None)
    with pytest.raises(ValueError, match="batches cannot take Text"):
        envwire.serve_batches(talking, tmp_path / "s")


@pytest.mark.parametrize(
    "space",
    [
        spaces.Text(9),
        spaces.OneOf([spaces.Text(2), spaces.Discrete(3)]),
        spaces.Graph(spaces.Discrete(2), spaces.Discrete(2)),
        spaces.Sequence(spaces.Box(0, 1, (2,))),
    ],
    ids=lambda space: type(space).__name__,
)
def test_actions_of_no_fixed_size_survive_rollouts_kills_and_restores(make, space):
    def factory():
        return g.Generated(spaces.Discrete(99), spaces.Dict(say=space, do=spaces.Discrete(2)))

    pool, sync = make(factory, 2, address=None), SyncVectorEnv([factory] * 2)
    assert_same(pool.reset(seed=3)[0], sync.reset(seed=3)[0])
    sync.action_space.seed(0)
    actions = [sync.action_space.sample() for _ in range(8)]
    expected = [sync.step(action)[:4] for action in actions]
    seen = [pool.step(action)[:4] for action in actions[:3]]
    snapshots = pool.clone_state()
    os.kill(pool.worker_pids[0], signal.SIGKILL)
    with pytest.warns(envwire.FaultWarning):
        seen += [pool.step(action)[:4] for action in actions[3:]]
    assert_same(seen, expected)
    pool.restore_state(snapshots)
    assert_same(pool.step(actions[3])[:4], expected[3])
    pool.reset(seed=3)
    first = {"say": [actions[0]["say"]], "do": [actions[0]["do"]]}
    assert_same(pool.rollout(first)[0], expected[0][0])
    with pytest.raises(envwire.UsageError, match="one action of"):
        pool.step({"say": "hi", "do": [0, 0]})
    with pytest.raises(envwire.UsageError, match="Expected a batch"):
        pool.step({"say": actions[0]["say"][:1], "do": [0, 0]})


@pytest.mark.parametrize(
    ("dtype", "obs", "fits"),
    [
        (np.uint8, [0.5], False),
        (np.uint8, [256], False),
        (np.uint8, [255], True),
        (np.float32, [0.1], True),
    ],
)
@pytest.mark.parametrize("wrap", [np.array, list])
def test_an_observation_is_not_cast_to_other_values(make, dtype, obs, fits, wrap):
    class Fixed(gymnasium.Env):
        observation_space, action_space = spaces.Box(0, 255, (1,), dtype), spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            return np.zeros(1, dtype), {}

        def step(self, action):
            return wrap(obs), 0.0, False, False, {}

    backend = GymBackend(Fixed(), "", "allow")
    backend.bind(rows := Rows(backend.format().schema([backend.description]).row, 1), 0)
    backend.begin(0, None)
    if fits:
        backend.step((np.int64(0),))
        assert rows.fields["obs0"].ravel() == np.array(obs, dtype)
    else:
        with pytest.raises(TypeError, match="uint8 cannot hold it"):
            backend.step((np.int64(0),))


def test_an_env_that_its_factory_seeded_at_random_is_still_recovered(make):
    def factory():
        env = gymnasium.make("CartPole-v1")
        env.reset(seed=int(np.random.default_rng().integers(2**31)))
        return env

    pool = make(factory, address=None)
    pool.reset()
    snapshots = pool.clone_state()
    pool.step([0])
    os.kill(pool.worker_pids[0], signal.SIGKILL)
    with pytest.warns(envwire.FaultWarning, match="took over"):
        obs = pool.step([1])[0]
    pool.restore_state(snapshots)
    pool.step([0])
    assert_same(pool.step([1])[0], obs)


@pytest.mark.parametrize(("count", "seconds"), [(1, 3), (8, 0.5)])
def test_envs_get_their_time_to_close(tmp_path, count, seconds):
    with warnings.catch_warnings(action="error"):
        options = {"folder": str(tmp_path), "seconds": seconds, "step_timeout_s": 1}
        envwire.make(g.Saver, count, envs_per_worker=8, **options).close()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["saved"] * count


def test_so_do_those_of_a_collector(tmp_path):
    envwire.open_batches(g.Saver, 2, folder=str(tmp_path), seconds=5.5).close()
    assert len(list(tmp_path.iterdir())) == 2


def test_a_close_that_is_cut_short_or_fails_is_told(tmp_path):
    with pytest.warns(envwire.FaultWarning, match=r"Env 0 .*over 0.2 s \(close_timeout_s\)"):
        envwire.make(g.Saver, folder=str(tmp_path), seconds=60, close_timeout_s=0.2).close()
    with pytest.warns(envwire.FaultWarning, match="FileNotFoundError"):
        envwire.make(g.Saver, folder=str(tmp_path / "none"), seconds=0).close()
    with pytest.warns(envwire.FaultWarning, match=r"Env 0 .*died in close\(\)"):
        envwire.make(g.Crasher).close()


def test_a_pool_that_outlives_its_daemon_closes_in_silence():
    with server_process("--allow", "CartPole-v1") as daemon:
        pool = envwire.make("CartPole-v1", address=daemon.address)
    with warnings.catch_warnings(action="error"):
        pool.close()


def test_the_answer_to_a_close_is_not_lost_by_a_client_that_reads_late(tmp_path, monkeypatch):
    pool = envwire.make(g.Saver, folder=str(tmp_path / "none"), seconds=0)
    pump = Poller.pump
    monkeypatch.setattr(Poller, "pump", lambda poller: (time.sleep(0.3), pump(poller)))
    with pytest.warns(envwire.FaultWarning, match="FileNotFoundError"):
        pool.close()


def test_what_an_env_printed_is_out_after_a_close(capfd, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    envwire.make(g.Talker).close()
    assert capfd.readouterr().out == "Goodbye\n"
