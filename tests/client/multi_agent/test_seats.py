"""Multi-agent pools on the scripted mock: rows, turns, resets, snapshots, faults and refusals."""

import os
import signal

import numpy as np
import pytest
import seat_tools
from helpers import FIXTURES
from seat_tools import ACTION, ENV, GAME, SEAT, STEPS, plain, play

import envwire
from envwire.client.transport.connection import Connection
from envwire.multi_agent import make_multi_agent
from envwire.protocol import messages as m
from envwire.protocol.addresses import parse_address
from envwire.protocol.errors import ErrorCode
from envwire.protocol.messages import MULTI_AGENT_KINDS
from envwire.workers.backends import names

seated = seat_tools.seated
pytestmark = pytest.mark.filterwarnings("error::envwire.FaultWarning")
MIXED = [[0, 0, 0], [0, 1, 2], [0, 2, 2], [0, 1, 1]]
BUSY = {"policies": MIXED, "shuffle_seats": True, "groups": 2, "turn_based": True}
BUSY |= {"episode_length": [3, 5, 4, 7], "drop_at": [None, 2, None]}
FIXTURE = FIXTURES / "mock.format1.seats"


def zeros(pool):
    return np.zeros(pool.lineup.num_rows, int)


def test_each_policy_is_one_slice_of_each_group(seated):
    lineup = seated("mock", 4, policies=MIXED, groups=2).lineup
    assert lineup.group.tolist() == [0] * 6 + [1] * 6
    assert lineup.policy.tolist() == [0, 0, 0, 0, 2, 2, 0, 0, 1, 1, 1, 2]
    assert lineup.env.tolist() == [0, 0, 0, 2, 2, 2, 1, 3, 1, 3, 3, 1]
    assert lineup.seat.tolist() == [0, 1, 2, 0, 1, 2, 0, 0, 1, 1, 2, 2]
    assert lineup.row.tolist() == [[0, 1, 2], [6, 8, 11], [3, 4, 5], [7, 9, 10]]
    assert lineup.slices[0] == (slice(0, 4), slice(4, 4), slice(4, 6))
    assert lineup.slices[1] == (slice(0, 2), slice(2, 5), slice(5, 6))
    assert (lineup.rows(1), lineup.rows(1, 1)) == (slice(6, 12), slice(8, 11))
    assert [lineup.envs_of(p).tolist() for p in range(3)] == [[0, 1, 2, 3], [1, 3], [1, 2]]
    with pytest.raises(ValueError, match="read-only"):
        lineup.policy[0] = 1


def test_shuffles_change_only_the_map_and_give_each_row_each_seat_in_every_round(seated):
    pool = seated(
        "mock", 4, policies=MIXED, groups=2, shuffle_seats=True, echo=True, num_actions=12
    )
    lineup, seats = pool.lineup, []
    fixed = (lineup.env.tolist(), lineup.policy.tolist())
    for _ in range(30):
        seats.append(pool.reset().seat)
        batch = pool.step(np.arange(12))  # Each row plays its own number, and gets it back.
        assert batch.reward.tolist() == batch.obs[:, ACTION].tolist() == list(range(12))
        assert batch.obs[:, ENV].tolist() == lineup.env.tolist()
        assert batch.obs[:, SEAT].tolist() == batch.seat.tolist() == lineup.seat.tolist()
        assert lineup.row[lineup.env, lineup.seat].tolist() == list(range(12))
    assert fixed == (lineup.env.tolist(), lineup.policy.tolist())
    assert (np.sort(np.reshape(seats, (10, 3, 12)), axis=1) == [[0], [1], [2]]).all()
    assert len({tuple(each[:3]) for each in seats}) == 6


def test_a_seat_drops_out_once_and_the_others_play_on(seated):
    pool = seated("mock", 1, episode_length=4, drop_at=[None, 2, None], rewards=[1, 10, 100])
    pool.reset()
    batches = [pool.step([1, 2, 3]) for _ in range(5)]
    assert [b.terminated.tolist() for b in batches] == np.array(
        [[0, 0, 0], [0, 1, 0], [0, 0, 0], [1, 0, 1], [0, 0, 0]], bool
    ).tolist()
    assert [int(b.alive[1]) for b in batches] == [1, 0, 0, 0, 1]
    assert [int(b.acted[1]) for b in batches] == [1, 1, 0, 0, 0]
    assert [b.obs[1, STEPS] for b in batches] == [1, 2, 2, 2, 0]  # Its last view stays.
    assert [b.first.all() for b in batches] == [False] * 4 + [True]
    assert [len(b.games) for b in batches] == [0, 0, 0, 1, 0]
    assert batches[3].games == [
        envwire.Game(
            env=0,
            policies=(0, 0, 0),
            versions=(0, 0, 0),
            returns=(4, 20, 400),
            length=4,
            truncated=False,
        )
    ]


def test_only_the_seat_to_move_acts_and_those_that_wait_get_their_rewards(seated):
    pool = seated("mock", 1, turn_based=True, drop_at=[None, 2, None], rewards=[1, 10, 100])
    batch, movers = pool.reset(), []
    assert pool.turn_based
    for step in range(5):
        (mover,) = np.flatnonzero(batch.acting)
        before, batch = batch, pool.step(np.full(3, step))
        assert batch.acted.tolist() == before.acting.tolist()
        assert batch.reward.tolist() == (before.alive * [1, 10, 100]).tolist()
        movers.append(mover)
    assert movers == [0, 1, 2, 0, 2]
    assert batch.obs[:, ACTION].tolist() == [3, 1, 4]


def test_packing_transport_and_groups_stepping_in_turn_change_no_byte(seated, tcp):
    pools = [seated("mock", 4, **BUSY, **o) for o in ({}, {"address": tcp, "envs_per_worker": 3})]
    whole, halves = pools
    actions = np.random.default_rng(0).integers(6, size=(20, 12))
    expected = [whole.reset(), *map(whole.step, actions)]
    halves.reset()
    for step, batch in enumerate(expected):
        for group in range(2):
            rows = halves.lineup.rows(group)
            assert plain(halves, halves.recv(group)) == plain(whole, batch, rows)
            if step < len(actions):
                halves.send(actions[step, rows], group)


def test_batched_resets_touch_only_their_envs_and_a_seed_forgets_all_history(seated):
    pool = seated("mock", 4, **BUSY, autoreset_mode="Disabled")
    start = pool.reset(seed=5)
    _, before = play(pool, start, 4)
    env = pool.lineup.env
    assert before.alive.tolist() == (np.isin(env, [1, 3]) & (before.seat != 1)).tolist()
    assert not before.terminated[env == 0].any()  # It ended a step ago, and said so once.
    after = pool.reset_done(np.array([True, False, True, False]))
    assert after.first.tolist() == (after.obs[:, GAME] == 1).tolist() == (env % 2 == 0).tolist()
    assert plain(pool, after, env % 2 == 1) == plain(pool, before, env % 2 == 1)
    again = pool.reset_indices([2, 1], seeds=[7, 6])
    chosen = np.isin(env, [1, 2])
    assert plain(pool, again, chosen) == plain(pool, start, chosen)
    assert plain(pool, again, ~chosen) == plain(pool, after, ~chosen)


def test_a_reset_overtakes_a_step_in_flight(seated):
    pool = seated("mock", 2, episode_length=1)
    pool.reset()
    pool.send(zeros(pool))
    pool.reset_indices([0])
    batch = pool.recv()
    assert batch.first.tolist() == (~batch.terminated).tolist() == [True] * 3 + [False] * 3
    assert [game.env for game in batch.games] == [1]


def test_a_snapshot_goes_on_with_its_seats_and_returns_in_another_pool_and_slot(seated, tcp):
    options = BUSY | {"policies": [0, 1, 2], "groups": 1}
    pool, other = seated("mock", 1, **options), seated("mock", 2, **options, address=tcp, seed=9)
    _, batch = play(pool, pool.reset(), 6)
    snapshot = envwire.Snapshot.from_bytes(pool.clone_state()[0].to_bytes())
    other.reset()
    rows = other.lineup.env == 1
    assert other.restore_state(snapshot, [1]).obs[rows].tolist() == batch.obs.tolist()
    for step in range(15):
        ours, theirs = pool.step(np.full(3, step % 6)), other.step(np.full(6, step % 6))
        assert plain(pool, ours) | {"rows": 0} == plain(other, theirs, rows) | {"rows": 0}
        assert [g.returns for g in ours.games] == [g.returns for g in theirs.games if g.env == 1]


def saved_pool(pool):
    _, batch = play(pool, pool.reset(), 5)
    for version in (1, 2, 3):
        pool.swap(1, version, "episode_end")
    return play(pool, batch, 2)[1]


@pytest.mark.parametrize("stored", [False, True], ids=["written now", "format 1"])
@pytest.mark.released_files
def test_a_saved_pool_goes_on_with_its_versions_and_queues(seated, tmp_path, stored):
    pool, other = seated("mock", 4, **BUSY), seated("mock", 4, **BUSY, seed=9, envs_per_worker=3)
    batch = saved_pool(pool)
    pool.save(tmp_path / "saved pool")
    restored = other.load(FIXTURE if stored else tmp_path / "saved pool")
    assert (other.serving(1), other.queued(1)) == ((0, 1), (2, 3))
    assert not restored.reward.any()
    assert play(other, restored, 30)[0] == play(pool, batch, 30)[0]
    assert other.serving(1) == (3,)


def test_damaged_or_foreign_saved_pools_are_refused_and_change_nothing(seated, tmp_path):
    pool = seated("mock", 4, **BUSY)
    saved_pool(pool)
    data = pool.clone_all()
    pool.swap(1, 8)
    before = pool.clone_all()
    swapped = seated("mock", 4, **BUSY | {"policies": MIXED[::-1]})
    swapped.reset()
    flipped = [data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in (0, 8, 12, 22, 99)]
    for bad in (b"", data[:-1], data + b"\0", *flipped, swapped.clone_all()):
        with pytest.raises(envwire.SnapshotError):
            pool.restore_all(bad)
    with pytest.raises(envwire.UsageError, match="Cannot read"):
        pool.load(tmp_path / "missing")
    assert pool.clone_all() == before


def test_a_killed_worker_is_replayed_without_a_trace(seated):
    calm, struck = (seated("mock", 4, **BUSY, envs_per_worker=2) for _ in range(2))
    batches = [saved_pool(pool) for pool in (calm, struck)]
    os.kill(struck.worker_pids[3], signal.SIGKILL)
    with pytest.warns(envwire.FaultWarning, match="A new worker took over"):
        assert play(struck, batches[1], 20)[0] == play(calm, batches[0], 20)[0]


def test_a_fault_truncates_the_seats_still_playing_and_is_no_game(seated):
    script = {"raise_at": 3, "fault_envs": [1], "drop_at": [1, None, None], "episode_length": 3}
    pool = seated("mock", 2, **script, on_fault="truncate", fault_reward=-5)
    play(pool, pool.reset(), 2)
    with pytest.warns(envwire.FaultWarning, match="scripted fault"):
        batch = pool.step(zeros(pool))
    assert batch.error_code.tolist() == [0] * 3 + [ErrorCode.STEP_ERROR] * 3
    assert batch.truncated.tolist() == [False] * 4 + [True] * 2
    assert batch.reward.tolist() == [0, 1, 1, 0, -5, -5]
    assert not (batch.acted[3:] | batch.alive[3:]).any()
    assert [game.env for game in batch.games] == [0]
    assert pool.reset_faulted().first.tolist() == [False] * 3 + [True] * 3


def test_an_env_that_raised_needs_a_reset_and_the_games_of_that_step_are_kept(seated):
    pool = seated("mock", 2, raise_at=2, fault_envs=[1], episode_length=2, on_fault="raise")
    play(pool, pool.reset(), 1)
    with pytest.raises(envwire.WorkerError, match="scripted fault"):
        pool.step(zeros(pool))
    with pytest.raises(envwire.UsageError, match="no episode is under way"):
        pool.step(zeros(pool))
    pool.reset_indices([1])
    assert [game.env for game in pool.step(zeros(pool)).games] == [0]


@pytest.mark.parametrize(
    ("options", "told"),
    [
        ({"policies": [0, 1]}, "has 3 seats, and policies fills 2"),
        ({"policies": [[0, 1, 1], [0, 1]]}, "Seat 2 of env 1 has no policy"),
        ({"policies": [0, None, 1]}, "Seat 1 of env 0 has no policy"),
        ({"policies": []}, "Seat 0 of env 0 has no policy"),
        ({"policies": [0, -1, 1]}, "policy in seat 1 of env 0 must be from 0"),
        ({"policies": [0, 0.5, 1]}, "must be an integer"),
        ({"policies": [0, 1, 7]}, "names policy 7, but no seat has policy 2"),
        ({"policies": MIXED}, "4 lists for 2 envs"),
        ({"policies": "012"}, "must list an id for each seat"),
        ({"policies": [0, 1, 1], "versions": [0]}, "1 versions for 2 policies"),
        ({"versions": [-1]}, "A version must be from 0"),
        ({"groups": 3}, "groups must be from 1 to 2"),
        ({"shuffle_seats": "no"}, "True or False"),
        ({"autoreset_mode": "SameStep"}, "NextStep"),
        ({"batch_size": 1}, "no option 'batch_size'"),
        ({"drop_at": [1, 2]}, "2 values for 3 seats"),
        ({"seets": 2}, "Did you mean 'seats'"),
        ({"env": "pong", "preset": "sb3"}, "life_loss='ignore'"),
        ({"env": "pong", "mode": 3}, "PettingZoo sets the mode"),
        ({"env": "pong"}, "'pong_v3' is not served here"),
        ({"env": "connect four"}, "'connect_four_v3' is not served here"),
    ],
)
def test_a_layout_or_option_that_does_not_fit_is_refused(ipc, options, told):
    with pytest.raises(envwire.Error, match=told):
        make_multi_agent(**{"env": "mock", "num_envs": 2, "address": ipc} | options)


def test_refused_calls_change_nothing(seated):
    pool = seated("mock", 4, **BUSY)
    with pytest.raises(envwire.UsageError, match="Call reset"):
        pool.step(zeros(pool))
    saved_pool(pool)
    before = pool.clone_all()
    refused = {
        "A policy's id must be from 0 to 2, not 3": lambda: pool.swap(3, 1),
        "A policy's id must be from 0 to 2, not -1": lambda: pool.swap(-1, 1, "episode_end"),
        "A policy's id must be an integer": lambda: pool.swap(None, 1),
        "A version must be an integer": lambda: pool.swap(1, "best"),
        "Did you mean 'episode_end'": lambda: pool.swap(1, 1, "episode end"),
        "group must be from 0 to 1": lambda: pool.send(np.zeros(6, int), 2),
        r"shaped \(6,\), got \(12,\)": lambda: pool.send(zeros(pool), 0),
        "outside Discrete": lambda: pool.step(zeros(pool) + 6),
        "Group 1 is not stepping": lambda: pool.recv(1),
        "There is no env 4": lambda: pool.reset_indices([4]),
        "Expected a Snapshot": lambda: pool.restore_state(before),
    }
    for told, call in refused.items():
        with pytest.raises(envwire.UsageError, match=told):
            call()
        assert pool.clone_all() == before
    pool.send(np.zeros(6, int), 1)
    with pytest.raises(envwire.UsageError, match="Group 1 is stepping"):
        pool.step(zeros(pool))


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        (" Connect Four ", "connect_four_v3"),
        ("connect4", "connect_four_v3"),
        ("Tic-Tac-Toe", "tictactoe_v3"),
        ("pettingzoo.classic.tictactoe_v3", "tictactoe_v3"),
        ("atari/pong-v3", "pong_v3"),
        ("PONG", "pong_v3"),
        ("boxing_v9", "boxing_v9"),
        ("Weiss_Sim", "weiss-sim"),
    ],
)
def test_names_are_read_as_people_type_them(typed, name):
    assert names.resolve_multi_agent(typed).name == name


def test_names_of_one_agent_keep_their_meaning_and_make_points_to_the_other_maker():
    for name in ("pong", "VideoCheckers-v4", "Chess-v0", "ConnectFour-v3", "tictactoe"):
        assert names.resolve(name).kind not in MULTI_AGENT_KINDS
    with pytest.raises(envwire.UsageError, match="make_multi_agent"):
        envwire.make("pong_v3")
    assert "'connect_four_v3'" in str(names.unknown_env("connect_four", []))


def test_a_worker_refuses_actions_without_a_seat_axis(envwire_worker):
    with Connection(parse_address(envwire_worker())) as connection:

        def ask(request):
            return connection.ask(request, 60, token=b"k")

        opened = ask(m.Open(envs=[m.EnvSpec(kind="seats", name="mock")]))
        assert (opened.seats, opened.seat_names) == (3, ["seat_0", "seat_1", "seat_2"])
        ask(m.Reset(envs=[0], seeds=[0]))
        with pytest.raises(envwire.UsageError, match=r"shaped \(1, 3\)"):
            ask(m.Step(envs=[0], actions=[np.zeros(1, int)]))
        assert ask(m.Step(envs=[0], actions=[np.zeros((1, 3), int)])).failures is None
