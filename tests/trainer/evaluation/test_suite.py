"""Scores over a suite."""

import numpy as np
import pytest
from scipy import stats

import envwire
from envwire.atari.games import roms
from envwire.trainer.evaluation.suite import summarize

FIVE = envwire.SUITES["atari5"]


def run_of(*returns):
    mean = float(np.mean(returns))
    return envwire.Evaluation(
        mean=mean, interval=None, returns=list(returns), lengths=[], cut_off=0
    )


def at(game, share):
    random, human = envwire.BASELINES[game]
    return random + share * (human - random)


def test_the_suites_hold_games_that_have_baselines():
    assert [*map(len, map(set, envwire.SUITES.values()))] == [57, 26, 5]
    for games in envwire.SUITES.values():
        assert set(games) <= envwire.BASELINES.keys() <= roms.bundled_roms().keys()
    assert all(each.random < each.human for each in envwire.BASELINES.values())


def test_the_summary_of_several_runs_is_as_defined():
    shares = np.random.default_rng(0).lognormal(size=(5, 7))
    runs = {g: [run_of(at(g, s)) for s in own] for g, own in zip(FIVE, shares, strict=True)}
    result = summarize("atari5", runs, 0)
    expected = np.median(shares.mean(1)), stats.trim_mean(shares, 0.25, axis=None), shares.mean()
    assert (result.median.value, result.iqm.value, result.mean.value) == pytest.approx(expected)

    def iqm(*by_game):
        return stats.trim_mean(np.concatenate(by_game), 0.25)

    theirs = stats.bootstrap(tuple(shares), iqm, n_resamples=2000, method="percentile", rng=1)
    assert (result.iqm.low, result.iqm.high) == pytest.approx(theirs.confidence_interval, rel=0.05)


def test_a_game_that_was_played_more_often_counts_no_more():
    runs = {game: [run_of(at(game, 0.5), at(game, 1.5))] for game in FIVE}
    runs["qbert"] = [run_of(*[at("qbert", 11)] * 100)]
    result = summarize("atari5", runs, 0)
    assert (result.median.value, result.iqm.value, result.mean.value) == pytest.approx((1, 1, 3))
    phoenix = result.games["phoenix"].normalised
    assert (phoenix.low, phoenix.high) == pytest.approx((0.5, 1.5))


def test_policies_by_game_play_each_game_as_they_would_alone(ipc):
    def fire(obs, info):
        return np.ones(len(obs), int)

    options = {"games": 2, "max_steps": 150, "address": ipc}
    policies = dict.fromkeys(FIVE[:-1]) | {"Q-bert": fire}
    result = envwire.evaluate(policies, suite="Atari-5", **options)
    assert result.games["qbert"].runs == [envwire.evaluate(fire, "qbert", **options)]
    assert result.games["phoenix"].runs == [envwire.evaluate(None, "phoenix", **options)]
    assert "cut off, and count with their score so far: 10" in str(result)
    for given, told in [
        ({"qbert": fire}, "battle_zone, double"),
        (policies | {"phoenix": [fire] * 2}, "has 2"),
    ]:
        with pytest.raises(envwire.UsageError, match=told):
            envwire.evaluate(given, suite="atari5")
    with pytest.raises(envwire.UsageError, match="atari57, atari100k, atari5"):
        envwire.evaluate(None, suite="atari6")
