"""Swaps through the trainer's own code, checked in the tensors that its networks read."""

from collections import defaultdict

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from self_play_tools import (
    ENV,
    GAME,
    LAST_ACTION,
    NEW,
    POLICIES,
    SEAT,
    STEP,
    Table,
    check_swap,
    mock,
)

from envwire.trainer.networks.agent import Agent
from envwire.trainer.runs.settings import TrainSettings
from envwire.trainer.selfplay.learner import SelfPlayLearner
from envwire.trainer.selfplay.opponents import Opponents
from envwire.trainer.selfplay.settings import SelfPlaySettings, policies_for


@pytest.fixture(scope="module")
def pool(ipc):
    with mock(ipc, POLICIES, episode_length=100, rewards=1.0) as pool:
        yield pool


@pytest.mark.parametrize("in_flight", [[], [0], [0, 1]], ids=["idle", "one-flying", "both-flying"])
@pytest.mark.parametrize("policy", [0, 1, 2])
def test_a_swap_clears_exactly_the_agents_of_the_envs_that_hold_the_policy(pool, policy, in_flight):
    outcomes, reads = check_swap(pool, POLICIES, policy, 3, in_flight)
    # Without the swap, every row has something to clear.
    assert outcomes[:, 0].all()
    assert all(np.all(read["memory"]) and read["obs"][STEP] >= 3 for read in reads.values())


@settings(max_examples=12)
@given(st.data())
def test_so_it_does_in_any_layout(ipc, data):
    seats, groups = data.draw(st.integers(2, 4)), data.draw(st.integers(1, 3))
    count = groups * data.draw(st.integers(1, 3))
    ids = data.draw(st.lists(st.integers(0, 3), min_size=count * seats, max_size=count * seats))
    policies = np.unique(ids, return_inverse=True)[1].reshape(count, seats)  # Without gaps.
    options = {
        "episode_length": data.draw(st.lists(st.integers(2, 6), min_size=1, max_size=3)),
        "drop_at": [None, data.draw(st.sampled_from([None, 2])), *[None] * (seats - 2)],
        "turn_based": data.draw(st.booleans()),
        "shuffle_seats": data.draw(st.booleans()),
    }
    swapped, steps = data.draw(st.integers(0, int(policies.max()))), data.draw(st.integers(1, 7))
    in_flight = sorted(data.draw(st.sets(st.integers(0, groups - 1))))
    with mock(ipc, policies.tolist(), groups, rewards=1.0, **options) as pool:
        check_swap(pool, policies.tolist(), swapped, steps, in_flight)


def test_the_learner_closes_cut_games_as_truncations_and_counts_none(pool):
    table = Table(pool)
    table.play(3, [0], swapped=1)
    x = table.rollout.experience()
    assert x.valid.shape[1] == np.count_nonzero(np.equal(POLICIES, 0))  # Only its own rows.
    assert not x.terminated.any()
    assert table.rollout.finished == table.rollout.games == []
    for column, env in enumerate(x.obs[0][0, :, ENV].int().tolist()):
        truncated = x.truncated[:, column].nonzero().flatten().tolist()
        if 1 not in POLICIES[env]:
            assert truncated == []
            continue
        moves = 4 if env % 2 == 0 else 3  # The step in flight was played, and paid.
        assert truncated == [moves - 1]
        assert x.valid[: moves + 2, column].tolist() == [True] * moves + [False, True]
        assert x.rewards[: moves + 2, column].tolist() == [1] * moves + [0, 1]
        assert x.obs[0][: moves + 2, column, STEP].tolist() == [*range(moves + 1), 0]
        # The bootstrap is the value of the last observation, with the whole game in memory.
        game = [leaf[: moves + 2, column] for leaf in x.obs]
        legal, first = x.legal[: moves + 2, column], x.first[: moves + 2, column]
        values = table.networks[0].forward(game, legal, first, x.memory[column, None])[1]
        assert values.tolist() == pytest.approx(x.values[: moves + 2, column].tolist(), abs=1e-6)
        assert first.tolist() == [True] + [False] * moves + [True]


def test_an_update_replays_the_memory_of_seats_that_wait(ipc):
    with mock(ipc, [[0, 1, 0]] * 4, turn_based=True, episode_length=[7, 11, 20]) as pool:
        table, generator = Table(pool), torch.Generator().manual_seed(0)
        for _ in range(3):
            table.rollout.collect(generator)
            x, agent = table.rollout.experience(), table.networks[0]
            obs = [leaf.flatten(0, 1) for leaf in x.obs]
            policy, _, _ = agent.forward(obs, x.legal.flatten(0, 1), x.first.flatten(), x.memory)
            again = agent.head.log_prob(policy.unflatten(0, x.valid.shape), x.actions)
            assert torch.allclose(again[x.valid], x.log_probs[x.valid], atol=1e-6, rtol=0)
            assert x.valid.float().mean() > 0.7  # Waiting takes no room.
            assert (x.obs[0][..., STEP] % 3 == x.obs[0][..., SEAT])[x.valid].all()
            table.rollout.swap(1, NEW, "now")


def signed(weights, version):
    """Make a version always play its own number, so that the env can tell who moved."""
    bias = torch.as_tensor(weights["head.logits.bias"])
    bias[:] = 1e4 * (torch.arange(len(bias)) == version)
    return weights


def witness(pool):
    """Return the env's own account: the actions of each (env, game, seat), and the games."""
    actions, games, recv = defaultdict(set), [], pool.recv

    def watched(group):
        batch = recv(group)
        for obs in batch.obs[batch.acted]:
            actions[obs[ENV], obs[GAME], obs[SEAT]].add(obs[LAST_ACTION])
        numbers = dict(batch.obs[:, [ENV, GAME]].tolist())
        games.extend((game, numbers[game.env]) for game in batch.games)
        return batch

    pool.recv = watched
    return actions, games


def assert_one_version_per_seat(actions, games):
    for game, number in games:
        for seat, policy in enumerate(game.policies):
            if policy:
                assert actions[game.env, number, seat] == {game.versions[seat]}


@pytest.mark.parametrize("mode", ["episode-end", "now"])
def test_in_training_with_many_swaps_every_game_has_one_version_per_seat(ipc, mode, monkeypatch):
    add = Opponents.add
    monkeypatch.setattr(
        Opponents,
        "add",
        lambda self, weights, steps: add(
            self, signed(weights, max(self.members, default=0) + 1), steps
        ),
    )
    own = SelfPlaySettings(
        opponents=3,
        opponent_share=0.75,
        opponent_slots=2,
        freeze_every=1,
        swap_every=2,
        swap_mode=mode,
    )
    script = {"episode_length": [2, 3, 5, 7, 13], "num_actions": 64, "rewards": [1.0, 2.0, 3.0]}
    small = TrainSettings(num_envs=8, rollout_steps=3, epochs=1, minibatches=1, hidden_size=4)
    with mock(ipc, policies_for(own, 8, 3), shuffle_seats=True, **script) as pool:
        learner = SelfPlayLearner(pool, small, own, torch.device("cpu"))
        actions, games = witness(pool)
        results, shared = {}, 0
        for _ in range(32):
            learner.iterate()
            members = learner.opponents.members
            results |= {version: each.games for version, each in members.items()}
            shared += len(set(learner.rollout.inputs.version[pool.lineup.rows(0, 1)])) == 2
            assert len(members) <= own.opponents + 1 + 2 * own.opponent_slots
            assert len(learner.networks) <= 1 + 2 * own.opponent_slots

    assert_one_version_per_seat(actions, games)
    rated = [game for game, _ in games if any(game.policies)]
    assert len({max(game.versions) for game in rated}) > 12
    assert bool(shared) == (mode == "episode-end")
    assert {game.policies.index(0) for game in rated} == {0, 1, 2}
    # Only whole games are rated, each against the version that played it.
    assert all(game.length == script["episode_length"][game.env % 5] for game in rated)
    for version, count in results.items():
        assert count == sum(game.versions.count(version) for game in rated)


def test_queued_swaps_take_their_turns_and_mix_no_game(ipc):
    with mock(ipc, POLICIES, episode_length=[2, 3, 5], num_actions=16) as pool:
        table = Table(pool)
        for version in range(8):
            table.networks[version] = network = Agent(*table.spaces, 4, lstm=True)
            signed(network.state_dict(), version)
        actions, games = witness(pool)
        table.act([0, 1])
        for version in range(1, 8):
            table.rollout.swap(1 + version % 2, version, "episode_end")
        table.receive([0, 1])
        for _ in range(3):
            table.rollout.collect(None)
            table.rollout.experience()
        assert (pool.serving(1), pool.serving(2)) == ((6,), (7,))
    assert_one_version_per_seat(actions, games)
    assert {version for game, _ in games for version in game.versions} == set(range(8))
