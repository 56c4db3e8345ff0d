"""An id sets the rules that it has in its home library, and `make` takes back what it records."""

import inspect
import json
from contextlib import closing

import ale_py
import envpool as real_envpool
import gymnasium
import pytest
from helpers import assert_same, play, random_actions

import envwire
from envwire.client.preprocessing import presets
from envwire.compat import envpool
from envwire.compat.ale import AtariVectorEnv
from envwire.testing import worker_process
from envwire.workers.backends.names import settings_of_id

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_every_id_of_ale_sticks_as_it_is_registered():
    gymnasium.register_envs(ale_py)
    specs = [s for s in gymnasium.registry.values() if "ale_py" in str(s.entry_point)]
    theirs = {s.id: {"sticky_p": s.kwargs["repeat_action_probability"]} for s in specs}
    assert {name: settings_of_id(name) for name in theirs} == theirs
    assert {each["sticky_p"] for each in theirs.values()} == {0, 0.25}


def test_a_bare_v5_sticks_as_in_envpool():
    theirs = real_envpool.make_spec("Pong-v5").config.repeat_action_probability
    assert settings_of_id("Pong-v5") == {"sticky_p": theirs}


@pytest.mark.parametrize(
    ("env", "keywords", "expected"),
    [
        ("PongNoFrameskip-v4", {}, {"sticky_p": 0}),
        ("PongNoFrameskip", {}, {"sticky_p": 0}),
        ("ALE/Pong-v5", {}, {}),
        ("Pong-ramNoFrameskip-v4", {}, {"sticky_p": 0, "obs_type": "ram"}),
        ("ALE/Pong-ram-v5", {"preset": "sb3"}, {"preset": "sb3", "obs_type": "ram"}),
        ("Pong-ram-v4", {"sticky_p": 0.5, "obs_type": "pixels"}, {"sticky_p": 0.5}),
        ("Pong-v4", {"preset": "machado"}, {}),
        (["Pong-v4", "Pong-v5"], {}, {"sticky_p": 0}),
        (["Pong-v0", "pong"], {}, {}),
        (["Pong-v4", "pong"], {"sticky_p": 0.5}, {"sticky_p": 0.5}),
    ],
)
def test_an_id_plays_as_its_keywords_do(make, env, keywords, expected):
    by_id, plain = make(env, 2, seed=0, **keywords), make("pong", 2, seed=0, **expected)
    actions = random_actions(plain, 60)
    assert_same([by_id.reset(), play(by_id, actions)], [plain.reset(), play(plain, actions)])


@pytest.mark.parametrize(
    ("ids", "key"), [(["Pong-v4", "breakout"], "sticky_p"), (["Pong-ram-v0", "pong"], "obs_type")]
)
def test_ids_that_disagree_are_refused(make, ids, key):
    with pytest.raises(envwire.UsageError, match=f"{ids[0]}.*{ids[1]}.*Pass {key}"):
        make(ids)


def test_a_workers_own_id_sets_the_rules():
    with (
        worker_process("Pong-ram-v4") as worker,
        envwire.make(address=worker.address) as pool,
    ):
        assert (pool.config["sticky_p"], pool.config["obs_type"]) == (0, "ram")


@pytest.mark.parametrize(
    ("name", "keywords", "sticky_p"),
    [
        ("Pong-v5", {}, 0),
        ("ALE/Pong-v5", {}, 0.25),
        ("ALE/Pong-v5", {"repeat_action_probability": 0.0}, 0),
    ],
)
def test_the_adapters_agree(ipc, name, keywords, sticky_p):
    with closing(envpool.make_gymnasium(name, address=ipc, **keywords)) as envs:
        assert envs.pool.config["sticky_p"] == envs.config["repeat_action_probability"] == sticky_p
    with closing(AtariVectorEnv(name, 1, address=ipc, **keywords)) as envs:
        assert envs.pool.config["sticky_p"] == sticky_p


def test_a_snapshot_keeps_the_rules_that_it_was_taken_under(make):
    sticky = make("pong")
    sticky.reset()
    with pytest.raises(envwire.SnapshotError, match=r"sticky_p=0\.25 \(here 0\.0\)"):
        make("PongNoFrameskip-v4").restore_state(sticky.clone_state())


@pytest.mark.parametrize(
    ("env", "keywords"),
    [
        ("Breakout-v4", {"info_keys": "ram,screen", "max_episode_frames": 1e2, "mode": 4}),
        ("pong", {"preset": "dreamerv3", "autoreset_mode": "SameStep", "envs_per_worker": "auto"}),
        ("mock", {"episode_length": 9, "layout": envwire.Layout(legal="mask", debug=True)}),
        ("CartPole-v1", {"max_episode_steps": 5, "render_mode": "rgb_array"}),
    ],
)
def test_make_takes_back_the_settings_that_config_records(make, env, keywords):
    first = make(env, 2, **keywords)
    config = json.loads(json.dumps(first.config))
    names = {*inspect.signature(envwire.make).parameters, *presets.FIELDS, "render_mode"}
    settings = {name: config[name] for name in names & config.keys()} | config["env_options"]
    second = make(config["envs"], seed=config["seeds"], **settings)
    assert second.config == config
    actions = random_actions(first, 40)
    assert_same([second.reset(), play(second, actions)], [first.reset(), play(first, actions)])


def test_counts_and_lists_as_people_type_them(make):
    config = make("mock", max_episode_frames=1e5, info_keys="screen, ram").config
    assert (
        repr((config["max_episode_frames"], config["info_keys"])) == "(100000, ['ram', 'screen'])"
    )
    with pytest.raises(TypeError, match=r"integer.*not 2\.5"):
        make("mock", frame_skip=2.5)
