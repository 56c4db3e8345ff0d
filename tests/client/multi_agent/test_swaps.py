"""Swaps reset exactly the envs that hold the policy, and no game has two versions in one seat."""

import numpy as np
import pytest
import seat_tools
from hypothesis import given, settings
from hypothesis import strategies as st
from seat_tools import ACTION, ENV, GAME, STEPS, plain, play

import envwire
from envwire.client.multi_agent import versions
from envwire.multi_agent import make_multi_agent

seated = seat_tools.seated
MIXED = [[0, 0, 0], [0, 1, 2], [0, 2, 2], [0, 1, 1]]


def check_swap_now(make, table, groups, policy, flying):
    """Swap in one of two twin pools, two steps into all games, with some groups in flight."""
    options = {"policies": table, "groups": groups, "seats": len(table[0]), "shuffle_seats": True}
    envs = [env for env, seats in enumerate(table) if policy in seats]
    with make("mock", len(table), **options) as pool, make("mock", len(table), **options) as twin:
        lineup = pool.lineup
        hit, sent = np.isin(lineup.env, envs), np.isin(lineup.group, flying)

        def send(each, group):
            each.send(np.full(np.count_nonzero(lineup.group == group), 5), group)

        for each in (pool, twin):
            _, last = play(each, each.reset(), 2)
            for group in flying:
                send(each, group)
        swap = pool.swap(policy, 7)

        assert swap.envs.tolist() == envs
        assert swap.rows.tolist() == swap.final.rows.tolist() == np.flatnonzero(hit).tolist()
        final, fresh, moved = swap.final, swap.fresh, sent[hit]
        assert final.truncated.all()
        assert (final.terminated.any(), final.games, final.version.any()) == (False, [], False)
        assert final.obs[:, STEPS].tolist() == (2 + moved).tolist()
        assert (final.obs[moved, ACTION] == 5).all()
        assert (final.obs[~moved] == last.obs[hit][~moved]).all()
        assert final.reward.tolist() == final.acted.tolist() == moved.tolist()
        assert (fresh.first & fresh.acting).all()
        assert not np.any([fresh.reward, fresh.terminated, fresh.truncated, fresh.acted])
        assert fresh.obs[:, [ENV, GAME, STEPS]].tolist() == [[e, 1, 0] for e in lineup.env[hit]]
        assert fresh.version.tolist() == (7 * (lineup.policy[hit] == policy)).tolist()
        assert pool.serving(policy) == (7,)

        for group in range(groups):
            if group not in flying:
                send(pool, group), send(twin, group)
            ours, theirs, cut = pool.recv(group), twin.recv(group), hit[lineup.rows(group)]
            assert plain(pool, ours, ~cut) == plain(twin, theirs, ~cut)
            if group in flying:
                assert plain(pool, ours, cut) == plain(pool, fresh, lineup.group[hit] == group)
            else:
                assert (ours.obs[cut][:, [GAME, STEPS]] == 1).all()
        for _ in range(12):  # Past the end of the games that were left alone.
            ours, theirs = (each.step(np.ones(len(hit), int)) for each in (pool, twin))
            assert plain(pool, ours, ~hit) == plain(twin, theirs, ~hit)
            for game in ours.games:
                assert (game.length, game.returns) == (10, (10,) * len(table[0]))
                assert game.versions == tuple(7 * (each == policy) for each in game.policies)


@pytest.mark.parametrize("flying", [[], [1], [0, 1]])
@pytest.mark.parametrize("policy", range(3))
def test_swap_now_resets_exactly_the_envs_with_the_policy_in_any_seat(seated, policy, flying):
    check_swap_now(seated, MIXED + MIXED[::-1], 2, policy, flying)


@settings(max_examples=20)
@given(st.data())
def test_swap_now_does_so_in_any_layout(ipc, data):
    envs, seats = data.draw(st.integers(1, 7)), data.draw(st.integers(1, 4))
    ids = data.draw(st.lists(st.integers(0, 4), min_size=envs * seats, max_size=envs * seats))
    table = np.unique(ids, return_inverse=True)[1].reshape(envs, seats)
    groups = data.draw(st.integers(1, min(envs, 3)))
    policy = data.draw(st.integers(0, table.max()))
    flying = sorted(data.draw(st.sets(st.integers(0, groups - 1))))

    def make(*args, **options):
        pool = make_multi_agent(*args, **options, address=ipc, envs_per_worker=8, seed=0)
        lineup = pool.lineup
        assert sorted(lineup.row.ravel()) == list(range(envs * seats))
        assert lineup.policy[lineup.row].tolist() == table.tolist()
        for group, slices in enumerate(lineup.slices):
            own = lineup.policy[lineup.rows(group)]
            assert [set(own[part]) - {id} for id, part in enumerate(slices)] == [set()] * len(
                slices
            )
            assert sum(len(own[part]) for part in slices) == len(own)
        return pool

    check_swap_now(make, table.tolist(), groups, policy, flying)


def test_swap_now_cuts_no_seat_that_had_left_and_no_game_that_had_ended(seated):
    pool = seated("mock", 3, policies=[0, 1, 1], episode_length=[2, 3, 9], drop_at=[None, None, 1])
    play(pool, pool.reset(), 2)
    pool.send(np.zeros(9, int))  # Env 0 begins its next game, and env 1 ends its first.
    final = pool.swap(1, 4).final
    by_seat = pool.lineup.row
    assert final.truncated[by_seat].astype(int).tolist() == [[0, 0, 0], [0, 0, 0], [1, 1, 0]]
    assert final.terminated[by_seat].astype(int).tolist() == [[0, 0, 0], [1, 1, 0], [0, 0, 0]]
    assert [(game.env, game.versions) for game in final.games] == [(1, (0, 0, 0))]
    assert pool.recv().games == []


def test_swaps_at_episode_end_let_games_finish_and_queue_behind_each_other(seated):
    pool = seated("mock", 2, policies=[0, 1], seats=2, episode_length=[1, 4], versions=[0, 10])
    pool.reset()
    for version in (11, 12):
        assert not len(pool.swap(1, version, "episode_end").rows)
    seen = []
    for _ in range(10):
        batch = pool.step(np.zeros(4, int))
        seen.append((*batch.version[pool.lineup.slices[0][1]], pool.serving(1), pool.queued(1)))
    assert seen == (
        [(10, 10, (10, 11), (12,))]
        + [(11, 10, (10, 11), (12,))] * 3
        + [(11, 11, (11, 12), ())]
        + [(12, 11, (11, 12), ())] * 4
        + [(12, 12, (12,), ())]
    )


def test_swap_now_ends_a_change_over_and_its_queue_which_is_bounded(seated):
    pool = seated("mock", 2, policies=[0, 1, 2])
    pool.swap(1, 5, "episode_end"), pool.swap(2, 6)  # No game has begun: nothing to wait for.
    assert pool.reset().version.tolist() == [0, 0, 5, 5, 6, 6]
    for version in range(versions.MAX_QUEUED + 1):
        pool.swap(1, 100 + version, "episode_end")
    with pytest.raises(envwire.UsageError, match="1024 swaps of policy 1 are waiting"):
        pool.swap(1, 0, "episode_end")
    assert pool.swap(2, 7).fresh.version.tolist() == [0, 0, 100, 100, 7, 7]
    assert (pool.serving(1), pool.queued(1)[0]) == ((100, 101), 102)
    pool.swap(1, 9)
    assert (pool.serving(1), pool.queued(1)) == ((9,), ())


def test_a_snapshot_of_a_version_that_has_left_is_refused_or_else_is_no_game(seated):
    pool = seated("mock", 1, policies=[0, 1, 1], episode_length=3)
    play(pool, pool.reset(), 1)
    snapshots = pool.clone_state()
    pool.swap(1, 4)
    with pytest.raises(envwire.SnapshotError, match="strict=False"):
        pool.restore_state(snapshots)
    batch = pool.restore_state(snapshots, strict=False)
    assert (batch.version.tolist(), batch.obs[0, STEPS]) == ([0, 4, 4], 1)
    assert [len(games) for _, games in play(pool, batch, 6)[0]] == [0, 0, 0, 0, 0, 1]


@pytest.mark.filterwarnings("ignore::envwire.FaultWarning")
@pytest.mark.parametrize("turn_based", [False, True])
def test_every_game_has_one_version_per_seat_through_many_swaps(seated, turn_based):
    """Each row plays its version's number, so the env itself records who really moved."""
    count = 10_000
    pool = seated(
        "mock",
        8,
        policies=MIXED + MIXED[::-1],
        groups=2,
        shuffle_seats=True,
        turn_based=turn_based,
        episode_length=[3, 4, 5, 6, 7, 8, 9, 11],
        drop_at=[None, 5, None],
        echo=True,
        num_actions=count,
        faults={"kind": "raise", "at": 9, "envs": [6]},
        on_fault="truncate",
    )
    lineup, random = pool.lineup, np.random.default_rng(0)
    moves = [[] for _ in range(lineup.num_rows)]  # As the env saw them, in each row's game.
    games, cuts, overlaps = [], 0, 0

    def note(batch):
        for at, row in enumerate(batch.rows):
            moves[row] += [batch.obs[at, ACTION]] * int(batch.acted[at])
        for game in batch.games:
            games.append(game)
            for at in np.flatnonzero(lineup.env[batch.rows] == game.env):
                row, seat = batch.rows[at], batch.seat[at]
                assert set(moves[row]) == {game.versions[seat]}
                assert game.returns[seat] == sum(moves[row])
                assert game.policies[seat] == lineup.policy[row]
        for row in batch.rows[batch.first]:
            moves[row] = []

    pool.reset()
    for turn in range(1, 700):
        batch = pool.recv(group := turn % 2)
        note(batch)
        for policy, part in enumerate(lineup.slices[group]):
            assert set(batch.version[part]) <= set(pool.serving(policy))
            overlaps += len(set(batch.version[part])) > 1
        pool.send(batch.version, group)
        if random.random() < 0.25:
            when = "now" if random.random() < 0.15 else "episode_end"
            swap = pool.swap(random.integers(3), turn, when)
            note(swap.final), note(swap.fresh)
            cuts += swap.final.truncated.any()
    assert all(game.length == [3, 4, 5, 6, 7, 8, 9, 11][game.env] for game in games)
    assert min(len(games) // 20, cuts, overlaps, pool.counters()["faults"]) >= 10
    assert len({version for game in games for version in game.versions}) > 50
