"""The opponent pool, and the advantages of seats that wait between their turns."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import envwire
from envwire.trainer.evaluation.match import wilson_interval
from envwire.trainer.ppo import maths
from envwire.trainer.selfplay.decisions import DecisionBuffer
from envwire.trainer.selfplay.inputs import Outcomes, PolicyStep
from envwire.trainer.selfplay.opponents import INITIAL_ELO, Opponents
from envwire.trainer.selfplay.settings import SelfPlaySettings, policies_for

GAMMA, LAMBDA = 0.9, 0.8


def pool_of(size, versions):
    opponents = Opponents(size)
    for steps in range(versions):
        opponents.add({}, steps)
    return opponents


def test_the_oldest_version_leaves_the_pool_but_not_before_its_games_end():
    opponents = pool_of(2, 5)
    opponents.prune(playing={1, 5})
    assert list(opponents.members) == list(opponents.weights) == [1, 4, 5]
    assert opponents.probabilities("uniform") == {4: 0.5, 5: 0.5}
    opponents.prune(playing={5})
    assert list(opponents.members) == [4, 5]
    assert opponents.add({}, 9) == 6


def test_win_rate_sampling_prefers_hard_versions_and_forgets_none():
    opponents, random = pool_of(3, 3), np.random.default_rng(0)
    for _ in range(300):
        for version, score in {1: 1, 2: 0, 3: -1}.items():
            opponents.record(version, score, -score)
    results = [(each.wins, each.draws, each.losses) for each in opponents.members.values()]
    assert results == [(300, 0, 0), (0, 300, 0), (0, 0, 300)]
    for sampling, weights in {"win-rate": [0.01, 0.26, 1.01], "uniform": [1, 1, 1]}.items():
        counts = np.bincount([opponents.draw(sampling, random) for _ in range(1500)])[1:]
        assert counts.min() > 0
        assert counts / 1500 == pytest.approx(np.divide(weights, sum(weights)), abs=0.04)


def test_winning_three_games_of_four_is_worth_191_elo_which_a_frozen_version_keeps():
    opponents = pool_of(4, 1)
    for game in range(2000):
        opponents.record(1, game % 4, 0.5)
    assert opponents.learner_elo == pytest.approx(INITIAL_ELO + 191, abs=5)
    assert opponents.members[1].recent_win_rate == pytest.approx(0.75, abs=0.01)
    reached = opponents.learner_elo
    opponents.record(opponents.add({}, 0), 0, 1)
    assert [each.elo for each in opponents.members.values()] == [INITIAL_ELO, reached]
    assert opponents.learner_elo == pytest.approx(reached - 2)


@pytest.mark.parametrize(
    ("share", "rivals"),
    [(0, [0, 0, 0, 0]), (0.01, [1, 0, 0, 0]), (0.5, [1, 2, 0, 0]), (1, [1, 2, 1, 2])],
)
def test_a_share_of_the_envs_plays_past_versions(share, rivals):
    policies = policies_for(SelfPlaySettings(opponent_share=share, opponent_slots=2), 4, 3)
    assert policies == [[0, rival, rival] for rival in rivals]


def test_a_bad_setting_is_refused_by_its_flag():
    with pytest.raises(envwire.Error, match="--opponent-share must be from 0 to 1"):
        SelfPlaySettings(opponent_share=50)
    with pytest.raises(envwire.Error, match="--swap-mode must be one of"):
        SelfPlaySettings(swap_mode="later")


def test_the_interval_of_a_win_share_is_wilsons():
    assert wilson_interval(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert wilson_interval(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)


def advantages_by_rollout(events, rewards, values, steps):
    """Feed (time, row) events to the buffer. Yield {(time, row): advantage} for each rollout."""
    rows = events.shape[1]

    def entries(time):
        zeros = torch.zeros(rows)
        return PolicyStep(
            obs=[zeros + time],
            legal=None,
            first=zeros.bool(),
            memory=zeros + time,
            actions=zeros,
            log_probs=zeros,
            values=torch.tensor(values[time], dtype=torch.float32),
        )

    decisions = DecisionBuffer(steps, rows, entries(0))
    for time, now in enumerate(events):
        outcomes = Outcomes(
            rewards[time], now == "end", (now == "cut") | (now == "fault"), now == "fault"
        )
        decisions.add(slice(0, rows), entries(time), now == "move", outcomes)
        if decisions.full or time == len(events) - 1:
            x = decisions.drain()
            assert torch.equal(x.memory[x.valid[0]], x.obs[0][0][x.valid[0]])
            flags = x.terminated, x.truncated, x.valid
            found = maths.estimate_advantages(x.rewards, x.values, *flags, GAMMA, LAMBDA)
            yield {
                (int(x.obs[0][at, row]), row): float(found[at, row])
                for at, row in x.valid.nonzero().tolist()
            }


def test_a_loss_on_the_rivals_move_reaches_the_seats_last_decision():
    events = np.array(["wait", "move", "wait", "move", "wait", "end", "wait"])[:, None]
    rewards = np.array([7, 0, 0.25, 0.5, 0, -1, 0])[:, None]
    values = np.array([9, 0.1, 9, 0.2, 9, 9, 9])[:, None]
    (found,) = advantages_by_rollout(events, rewards, values, 8)
    last = -1 - 0.2
    before = 0.75 + GAMMA * 0.2 - 0.1 + GAMMA * LAMBDA * last
    assert found == pytest.approx({(1, 0): before, (3, 0): last}, abs=1e-6)


@settings(max_examples=40)
@given(st.integers(0, 2**32), st.integers(2, 6))
def test_each_decision_is_learned_from_once_with_the_advantage_of_a_plain_loop(seed, steps):
    random = np.random.default_rng(seed)
    kinds, shares = ["move", "wait", "end", "cut", "fault"], [0.4, 0.4, 0.08, 0.08, 0.04]
    events = random.choice(kinds, (30, 3), p=shares)
    rewards, values = random.normal(size=(2, 30, 3))
    deltas, successors = {}, {}
    for time, row in np.argwhere(events == "move").tolist():
        then = next((t for t in range(time + 1, 30) if events[t, row] != "wait"), None)
        if then is not None and events[then, row] != "fault":
            future = 0 if events[then, row] == "end" else GAMMA * values[then, row]
            deltas[time, row] = rewards[time + 1 : then + 1, row].sum() + future - values[time, row]
            successors[time, row] = (then, row)

    rollouts = list(advantages_by_rollout(events, rewards, values, steps))
    assert sorted(key for found in rollouts for key in found) == sorted(deltas)
    for found in rollouts:
        expected = {}
        for key in sorted(found, reverse=True):
            expected[key] = deltas[key] + GAMMA * LAMBDA * expected.get(successors[key], 0)
        assert found == pytest.approx(expected, abs=1e-4)
