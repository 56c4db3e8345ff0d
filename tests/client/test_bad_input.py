"""Bad input names its cause and a remedy, and leaves the pool as it was."""

import copy
import os
import shutil

import numpy as np
import pytest
from helpers import assert_same, play, random_actions

import envwire
from envwire.atari.games import roms
from envwire.system import host
from envwire.workers.backends import names


@pytest.mark.parametrize(
    ("typed", "game"),
    [
        *[
            (n, "pong")
            for n in ("pong", "Pong", "PONG", " pong\n", "ALE/Pong-v5", "ale/pong", "Pong-v0")
        ],
        *[
            (n, "pong")
            for n in ("PongNoFrameskip-v4", "PongDeterministic-v4", "ale_py:ALE/Pong-v5")
        ],
        *[(n, "ms_pacman") for n in ("MsPacman", "ms-pacman", "ms_pacman", "Ms. Pac-Man")],
        *[(n, "pong") for n in ("Pong-ram-v0", "Pong-ramNoFrameskip-v4", "ALE/Pong-ram-v5")],
        ("TicTacToe3D", "tic_tac_toe_3d"),
        ("ALE/TicTacToe3D-v5", "tic_tac_toe_3d"),
        ("Q*bert", "qbert"),
        ("Montezuma\u2019s Revenge", "montezuma_revenge"),
        ("UpNDown", "up_n_down"),
        ("ALE/Blackjack-v5", "blackjack"),
    ],
)
def test_game_names_as_people_type_them(typed, game):
    spec = names.resolve(typed)
    assert (spec.kind, spec.name) == ("atari", game)


def test_every_id_that_ale_registers_names_its_game():
    import ale_py
    import gymnasium

    gymnasium.register_envs(ale_py)
    specs = [s for s in gymnasium.registry.values() if "ale_py" in str(s.entry_point)]
    games = {names.resolve(s.id).name: s.kwargs["game"] for s in specs}
    assert len(games) == len(roms.bundled_roms()) == 104
    assert all(ours == theirs for ours, theirs in games.items())
    assert names.resolve("Blackjack-v1").kind == "gym"


def test_a_rom_by_path_or_folder_plays_like_the_bundled_one(make, tmp_path, monkeypatch):
    folder = tmp_path / "my röms"
    folder.mkdir()
    shutil.copy(roms.bundled_roms()["pong"], folder / "Pong.A26")
    monkeypatch.chdir(tmp_path)
    listed = [folder / "Pong.A26", "my röms/Pong.A26", "pong"]
    pool, bundled = make(listed, address=None, rom_dir=folder, seed=0), make("pong", 3, seed=0)
    assert pool.config["envs"] == ["Pong"] * 3
    actions = random_actions(pool, 10)
    assert_same([pool.reset(), play(pool, actions)], [bundled.reset(), play(bundled, actions)])


@pytest.mark.parametrize(
    ("content", "said"), [(b"junk" * 512, "cannot load"), (None, "does not exist")]
)
def test_a_rom_that_ale_cannot_load_is_named(tmp_path, content, said):
    if content:
        (tmp_path / "game.bin").write_bytes(content)
    with pytest.raises(ValueError, match=f"(?i){said}") as caught:
        envwire.make(str(tmp_path / "game.bin"))
    assert "game.bin" in str(caught.value)


@pytest.mark.parametrize(
    ("env", "options", "kind", "said"),
    [
        ("pnog", {}, ValueError, "Did you mean 'pong'"),
        ("ALE/Brekout-v5", {}, ValueError, "Did you mean 'breakout'"),
        ("ALE/Brekout-v5", {"sticky_p": 0}, ValueError, "Did you mean 'breakout'"),
        ("CartPol-v1", {}, ValueError, "'CartPole-v1'"),
        ("", {}, ValueError, "no env named"),
        ("warlords", {}, ValueError, "no one-player mode"),
        (7, {}, TypeError, "must be a name"),
        (None, {}, ValueError, "Name an env"),
        ([], {}, ValueError, "empty"),
        (["pong", "pong"], {"num_envs": 3}, ValueError, "2 envs for num_envs=3"),
        (["pong", "breakout"], {"illegal_action": "terminate"}, ValueError, "action sets"),
        (["pong", "CartPole-v1"], {}, ValueError, "one pool for each kind"),
        (["pong", "air_raid"], {"screen_size": None}, ValueError, "set screen_size"),
        ("pong", {"stiky_p": 0}, TypeError, "Did you mean 'sticky_p'"),
        ("pong", {"env_per_worker": 2}, TypeError, "Did you mean 'envs_per_worker'"),
        ("pong", {"sticky_p": 1.5}, ValueError, "sticky_p must be from 0 to 1"),
        ("pong", {"sticky_p": float("nan")}, ValueError, "sticky_p must be from 0 to 1"),
        ("pong", {"frame_skip": 0}, ValueError, "frame_skip must be from 1"),
        ("pong", {"frame_skip": 2.5}, TypeError, "frame_skip must be an integer"),
        ("pong", {"grayscale": "no"}, TypeError, "True or False"),
        ("pong", {"screen_size": (84, 84, 1)}, ValueError, r"\(height, width\)"),
        ("pong", {"preset": "machdo"}, ValueError, "Did you mean 'machado'"),
        ("pong", {"info_keys": ["rom"]}, ValueError, "Did you mean 'ram'"),
        ("pong", {"mode": 77}, ValueError, "mode"),
        ("pong", {"num_envs": 0}, ValueError, "num_envs must be from 1"),
        ("pong", {"num_envs": 10**9}, ValueError, "num_envs must be from 1 to 16384"),
        ("pong", {"batch_size": 2}, ValueError, "batch_size must be from 1 to 1"),
        ("pong", {"seed": -1}, ValueError, "seed must be from 0"),
        ("pong", {"seed": [1, 2]}, ValueError, "2 seeds for 1 envs"),
        ("pong", {"envs_per_worker": "all"}, ValueError, "'auto'"),
        ("pong", {"autoreset_mode": "next_step"}, ValueError, "Did you mean 'NextStep'"),
        ("pong", {"on_fault": "ignore"}, ValueError, "'recover'"),
        ("pong", {"step_timeout_s": 0}, ValueError, "step_timeout_s"),
        ("pong", {"address": "localhost"}, ValueError, "tcp://HOST:PORT"),
        ("CartPole-v1", {"preset": "machado"}, ValueError, "preset is for Atari"),
        (lambda: None, {}, ValueError, "cannot go to a daemon"),
    ],
)
def test_make_refuses(make, env, options, kind, said):
    with pytest.raises(kind, match=said) as caught:
        make(env, **options)
    assert isinstance(caught.value, envwire.Error)


BAD_CALLS = [
    (lambda p: p.step([0, 0]), ValueError, r"shaped \(3,\), got \(2,\)"),
    (lambda p: p.step(0), ValueError, r"shaped \(3,\)"),
    (lambda p: p.step([[0], [0], [0]]), ValueError, r"got \(3, 1\)"),
    (lambda p: p.step([0, [1], 0]), TypeError, "no batch"),
    (lambda p: p.step([0.0, 1.5, 0.0]), TypeError, "whole numbers, not 1.5"),
    (lambda p: p.step(["0", "1", "0"]), TypeError, "Convert them"),
    (lambda p: p.step(None), ValueError, "shaped"),
    (lambda p: p.step([0, 6, 0]), ValueError, "action 6 at position 1"),
    (lambda p: p.step([0, 0, -1]), ValueError, "action -1 at position 2"),
    (lambda p: p.step(np.array([0, 6, 0])), ValueError, "action 6 at position 1"),
    (lambda p: p.step(np.array([-1, 0, 0], np.int8)), ValueError, "action -1 at position 0"),
    (lambda p: p.step([0], env_ids=[3]), ValueError, "no env 3"),
    (lambda p: p.step([0, 0, 0], out=np.zeros(3)), ValueError, "out.obs must be"),
    (
        lambda p: p.step([0, 0, 0], out=envwire.Buffers(reward=np.zeros(2))),
        ValueError,
        "out.reward",
    ),
    (lambda p: p.send([0, 9, 0]), ValueError, "outside"),
    (lambda p: p.recv(), ValueError, "only 0 are stepping"),
    (lambda p: p.recv([1]), ValueError, "not stepping"),
    (lambda p: p.rollout([0, 0, 0]), ValueError, "shaped"),
    (lambda p: p.rollout(np.zeros((0, 3), int)), ValueError, "number of steps"),
    (lambda p: p.rollout(np.zeros((10**5, 3), int)), ValueError, "number of steps"),
    (lambda p: p.reset(seed=[1, 2]), ValueError, "2 seeds"),
    (lambda p: p.reset(seed=1.5), TypeError, "integer"),
    (lambda p: p.reset(options={"reset_mask": [1, 0, 1]}), TypeError, "must be bool"),
    (lambda p: p.reset(options={"reset_maks": [True] * 3}), TypeError, "'reset_mask'"),
    (lambda p: p.reset(out=np.zeros(3)), ValueError, "out.obs"),
    (lambda p: p.reset_indices([0, 3]), ValueError, "no env 3"),
    (lambda p: p.reset_indices([0, -1]), ValueError, "no env -1"),
    (lambda p: p.reset_indices([1, 1]), ValueError, "repeat"),
    (lambda p: p.reset_indices([0.0]), TypeError, "integers"),
    (lambda p: p.reset_indices([True, False, True]), TypeError, "reset_done"),
    (lambda p: p.reset_indices([0, 1], seeds=[1]), ValueError, "1 seeds for 2"),
    (lambda p: p.reset_indices([0, 1], seeds=[1, 2**64]), ValueError, "seed must be from"),
    (lambda p: p.reset_indices([0, 1], seeds=np.array([1.0, 2.0])), TypeError, "integer"),
    (lambda p: p.reset_done([True]), ValueError, r"shaped \(3,\)"),
    (lambda p: p.render([5]), ValueError, "no env 5"),
    (lambda p: p.clone_state([5]), ValueError, "no env 5"),
    (lambda p: p.restore_state(p.clone_state([0, 1])), ValueError, "2 snapshots for 3"),
    (lambda p: p.restore_state([*p.clone_state([2, 0]), b""]), TypeError, "from_bytes"),
    (lambda p: p.restore_state(p.clone_state([0]), seeds=[1]), ValueError, "1 seeds for 3"),
    (lambda p: p.load("/no/such/file"), ValueError, "Cannot read"),
    (lambda p: p.save("/no/such/folder/file"), ValueError, "Cannot write"),
    (lambda p: p.call("anything", object()), TypeError, "cannot be sent"),
    (copy.deepcopy, TypeError, "snapshots"),
]


def test_a_refused_call_changes_nothing(make):
    pool, twin = (make("mock", 3, seed=0, envs_per_worker=2, episode_length=9) for _ in range(2))
    assert_same(pool.reset(), twin.reset())
    for (call, kind, said), actions in zip(BAD_CALLS, random_actions(pool, 99), strict=False):
        with pytest.raises(kind, match=said) as caught:
            call(pool)
        assert isinstance(caught.value, envwire.Error)
        assert_same(pool.step(actions), twin.step(actions))


def test_reset_options_that_a_daemon_denies_change_nothing(make):
    pool, twin = (make("CartPole-v1", 2, seed=0) for _ in range(2))
    for _ in range(2):
        with pytest.raises(envwire.Error, match="--allow-option"):
            pool.reset(seed=9, options={"low": 0.0})
        assert_same(pool.reset(), twin.reset())
        with pytest.raises(envwire.Error, match="--allow-option"):
            pool.reset(options={"low": 0.0})
        assert_same(pool.step([0, 1]), twin.step([0, 1]))


def test_use_before_reset_or_after_close_is_refused(make):
    pool = make("mock", 2)
    for call in (lambda: pool.step([0, 0]), pool.render, pool.clone_state):
        with pytest.raises(ValueError, match=r"Envs 0, 1 \(mock\).*reset\(\)"):
            call()
    pool.reset_indices([0])
    with pytest.raises(ValueError, match=r"Env 1 \(mock\)"):
        pool.step([0, 0])
    pool.close()
    pool.close()
    for call in (lambda: pool.step([0, 0]), pool.reset, pool.render, pool.reset_faulted, pool.recv):
        with pytest.raises(ValueError, match="closed"):
            call()


def test_actions_may_be_lists_tensors_or_any_integers(make):
    import torch

    pool = make("mock", 2, echo=True, sticky_p=0.0)
    pool.reset()
    for actions in ([1, 5], (1, 5), np.array([1, 5], np.uint8), torch.tensor([1, 5])):
        assert pool.step(actions)[1].tolist() == [1, 5]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_can_neither_use_nor_close_its_parents_pool(make):
    pool = make("mock")
    pool.reset()
    if (child := os.fork()) == 0:
        try:
            pool.step([0])
        except envwire.UsageError:
            pool.close()
            os._exit(7)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    assert pool.step([0])[1][0] == 1
    assert pool.counters()["recoveries"] == 0


def test_auto_counts_the_cores_that_affinity_and_quota_allow(make, tmp_path):
    assert host.usable_cores(tmp_path) == len(os.sched_getaffinity(0))
    (tmp_path / "cpu.max").write_text("50000 100000\n")
    assert host.usable_cores(tmp_path) == 1
    pool = make("mock", 7, envs_per_worker="auto")
    assert len(set(pool.worker_pids)) == min(7, host.usable_cores())


@pytest.mark.parametrize(
    ("path", "said"),
    [("~no-such-user/a", "'~/' for your own"), ("a\0b", "NUL"), (7, "must be a path")],
)
def test_every_path_that_cannot_be_one_is_a_usage_error(make, path, said):
    pool = make("pong")
    pool.reset()
    calls = [
        pool.save,
        pool.load,
        lambda path: make("pong", rom_dir=path),
        lambda path: make("pong", key=path, server_key=path),
        lambda path: envwire.make_multi_agent("pong", rom_dir=path),
        lambda path: envwire.evaluate(None, "pong", video=path),
    ]
    if isinstance(path, str):
        calls.append(lambda path: make(f"{path}.bin"))
    for call in calls:
        with pytest.raises(envwire.UsageError, match=said):
            call(path)
