"""Results depend on the seed and the actions, and on nothing else."""

import pytest
from helpers import assert_same, digest, play, random_actions

import envwire
from envwire.testing import worker_process

OPTIONS = {"seed": 11, "noop_max": 3, "max_episode_frames": 100}


def trajectory(pool, steps=60):
    return [pool.reset(), *play(pool, random_actions(pool, steps))]


@pytest.fixture(scope="module", params=["machado", "thrust"])
def case(request, ipc):
    options = OPTIONS | {"preset": request.param}
    with envwire.make("seaquest", 3, address=ipc, **options) as pool:
        return options, trajectory(pool)


@pytest.mark.parametrize("place", ["client", "worker"])
@pytest.mark.parametrize("packing", [1, 2, 3, "auto"])
@pytest.mark.parametrize(("daemon", "transport"), [("ipc", "shared_memory"), ("tcp", "frames")])
def test_transport_packing_and_place_change_nothing(
    request, make, case, daemon, transport, packing, place
):
    options, expected = case
    address = request.getfixturevalue(daemon)
    pool = make(
        "seaquest", 3, address=address, envs_per_worker=packing, preprocess_at=place, **options
    )
    assert {(w["transport"], w["preprocess_at"]) for w in pool.config["workers"]} == {
        (transport, place)
    }
    assert_same(trajectory(pool), expected)


@pytest.mark.parametrize("place", ["client", "worker"])
def test_ale_and_the_numpy_reduction_change_nothing(make, case, place, monkeypatch):
    options, expected = case
    monkeypatch.setenv("ENVWIRE_NO_COMPILE", "1")
    pool = make("seaquest", 3, address=None, preprocess_at=place, **options)
    assert_same(trajectory(pool), expected)


def test_a_mix_of_daemons_and_a_lone_worker_changes_nothing(make, case, ipc, tcp):
    options, expected = case
    with worker_process("seaquest") as worker:
        pool = make("seaquest", 3, address=[tcp, worker.address, ipc], **options)
        assert_same(trajectory(pool), expected)
        pool.close()


def test_zeromq_alone_changes_nothing(make, case):
    options, expected = case
    pool = make("seaquest", 3, transport="zmq", **options)
    assert {worker["transport"] for worker in pool.config["workers"]} == {"frames"}
    assert_same(trajectory(pool), expected)


def test_left_unset_workers_preprocess(make, tcp):
    pools = [make("mock", 2, **where) for where in ({}, {"envs_per_worker": 2}, {"address": tcp})]
    assert {pool.config["workers"][0]["preprocess_at"] for pool in pools} == {"worker"}


@pytest.mark.parametrize("game", ["assault", "berzerk", "beam_rider", "tennis", "solaris"])
def test_a_seeded_reset_forgets_all_history(make, game):
    pool = make(game, max_episode_frames=200)
    actions = random_actions(pool, 120)
    pool.reset(seed=1)
    first = digest(play(pool, actions))
    play(pool, actions[:33])
    pool.reset(seed=1)
    assert digest(play(pool, actions)) == first


def test_pools_without_a_seed_differ_and_record_the_seeds_they_drew(make):
    first, second = make("mock"), make("mock")
    assert first.config["seeds"] != second.config["seeds"]
    assert_same(trajectory(make("mock", seed=first.config["seeds"])), trajectory(first))


@pytest.mark.parametrize(
    "options",
    [
        {"info_keys": ["ram", "screen"], "preprocess_at": "worker"},
        {"obs_type": "ram", "info_keys": ["screen"]},
        {"obs_type": "ram", "envs_per_worker": 3, "info_keys": ["ram"]},
        {"preset": "sb3", "envs_per_worker": 3, "max_episode_frames": 150},
        {"frame_skip": 1, "envs_per_worker": 2},
        {"frame_skip": 3, "envs_per_worker": 3, "max_episode_frames": 101},
    ],
)
def test_the_emulator_changes_nothing_and_is_no_part_of_a_snapshot(make, options):
    games = ["breakout", "qbert", "breakout"]
    options = {"full_action_space": True} | options
    ours, theirs = (make(games, emulator=name, **OPTIONS | options) for name in ("console", "ale"))
    assert_same(trajectory(ours), trajectory(theirs))
    small, large = ours.clone_state(), theirs.clone_state()
    assert max(each._state.size for each in small) <= 4096 < min(e._state.size for e in large)
    assert [each.settings for each in small] == [each.settings for each in large]
    ours.restore_state(large[::-1])
    theirs.restore_state(small[::-1])
    assert_same(ours.render(), theirs.render())
    assert_same(*(play(pool, random_actions(pool, 30)) for pool in (ours, theirs)))
