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
def test_the_numpy_reduction_changes_nothing(make, case, place, monkeypatch):
    options, expected = case
    monkeypatch.setenv("ENVWIRE_NO_COMPILE", "1")
    pool = make("seaquest", 3, address=None, preprocess_at=place, **options)
    with open(f"/proc/{pool.worker_pids[0]}/maps") as maps:
        assert "llvmlite" not in maps.read()
    assert_same(trajectory(pool), expected)


def test_a_mix_of_daemons_and_a_lone_worker_changes_nothing(make, case, ipc, tcp):
    options, expected = case
    with worker_process("seaquest") as worker:
        pool = make("seaquest", 3, address=[tcp, worker.address, ipc], **options)
        assert_same(trajectory(pool), expected)
        pool.close()


def test_left_unset_only_local_one_env_workers_preprocess_in_the_client(make, tcp):
    def place(**options):
        return make("mock", 4, **options).config["workers"][0]["preprocess_at"]

    assert (place(), place(envs_per_worker=2), place(address=tcp)) == ("client", "worker", "worker")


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
