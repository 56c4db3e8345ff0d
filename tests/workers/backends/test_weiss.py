"""weiss-sim through the pool, against the library used directly."""

import json
import sys

import numpy as np
import pytest
import weiss_sim
from gymnasium.utils import seeding
from numpy.testing import assert_array_equal

import envwire
from envwire import Layout
from envwire.testing import server_process
from envwire.workers.backends.weiss import make_weiss

SEEDS = [0, 2**64 - 1]
AGGRO = "aggro_deck_5hy_nino_v1"


@pytest.fixture(scope="module")
def daemon():
    allowed = ["deck", "opponent_deck", "max_decisions"]
    flags = [word for option in allowed for word in ("--allow-option", option)]
    with server_process("--allow", "weiss-sim", *flags) as running:
        yield running.address


@pytest.fixture
def weiss(envwire_make, daemon):
    """Make two games in one worker."""
    defaults = {"address": daemon, "envs_per_worker": 2, "layout": Layout(legal="mask")}
    return lambda **options: envwire_make("weiss-sim", 2, **defaults | options)


class Direct:
    """One game in the library's own interface, whose episodes are seeded like a pool's."""

    def __init__(self, seed, **options):
        self.game = weiss_sim.make(legal_repr="both", obs_dtype="i32", num_threads=1, **options)
        self.random = seeding.np_random(seed)[0]
        self.reset(seed)

    def reset(self, seed=None):
        if seed is None:
            seed = int(self.random.integers(2**64, dtype=np.uint64))
        self.game.pool.reset_indices_with_episode_seeds_into(
            [0], [seed], weiss_sim.BatchOutMinimal(1)
        )
        self.batch = self.game.reset(indices=[])  # Resets nothing, and shows the game.

    def step(self, action):
        self.batch = self.game.step([action])
        return self.batch.reward[0], self.batch.terminated[0], self.batch.truncated[0]


def legal_actions(random, masks):
    return np.array([random.choice(np.flatnonzero(mask)) if mask.any() else 0 for mask in masks])


def play(pool, info, steps):
    """Return all that these many legal steps show, and the last info."""
    random, shown = np.random.default_rng(1), []
    for _ in range(steps):
        *results, info = pool.step(legal_actions(random, info["legal_mask"]))
        shown.append([*results, info["legal_mask"]])
    return shown, info


def assert_shows(games, obs, info):
    batches = [game.batch for game in games]
    assert_array_equal(obs, np.concatenate([batch.obs for batch in batches]))
    if "legal_mask" in info:
        assert_array_equal(info["legal_mask"], np.concatenate([b.legal_mask for b in batches]))
        return
    counts = [int(batch.legal_offsets[-1]) for batch in batches]
    assert info["legal_offsets"].tolist() == [0, *np.cumsum(counts)]
    for key, theirs in (("legal_ids", "legal_ids"), ("legal_meta", "legal_action_meta")):
        packed = [getattr(b, theirs)[:count] for b, count in zip(batches, counts, strict=True)]
        assert_array_equal(info[key], np.concatenate(packed))


@pytest.mark.parametrize(
    ("mode", "layout", "options"),
    [
        ("NextStep", Layout(legal="mask"), {}),
        ("SameStep", Layout(legal="ids_meta", obs="int16"), {"opponent_deck": AGGRO}),
    ],
)
def test_pool_equals_the_library_across_autoresets(weiss, mode, layout, options):
    pool = weiss(autoreset_mode=mode, layout=layout, **options)
    games, random = [Direct(seed, **options) for seed in SEEDS], np.random.default_rng(0)
    obs, info = pool.reset(seed=SEEDS)
    ended, episodes = [False, False], np.zeros(2, int)
    while episodes.min() < 2:
        assert_shows(games, obs, info)
        assert obs[:, 3].tolist() == [game.batch.to_play_seat[0] for game in games]
        actions = legal_actions(random, [game.batch.legal_mask[0] for game in games])
        obs, *outcome, info = pool.step(actions)
        for env, game in enumerate(games):
            expected = game.reset() or (0, False, False) if ended[env] else game.step(actions[env])
            assert tuple(each[env] for each in outcome) == expected
            ended[env] = expected[1] or expected[2]
            episodes[env] += ended[env]
            if ended[env] and mode == "SameStep":
                assert_array_equal(info["final_obs"][env], game.batch.obs[0])
                game.reset()
                ended[env] = False
    assert obs.dtype == (np.int16 if layout.obs == "int16" else np.int32)
    assert pool.counters()["overflows"] == 0


def test_reward_belongs_to_the_seat_that_moved():
    env, random, winners = make_weiss(), np.random.default_rng(0), set()
    for seed in range(12):
        obs, terminated = env.reset(seed=seed)[0], False
        while not terminated:
            mover = obs[3]
            obs, reward, terminated, _, _ = env.step(legal_actions(random, [env.action_masks()])[0])
        winner = obs[4] - 1
        winners.add(winner)
        assert reward == (1 if mover == winner else -1)
    assert winners == {0, 1}


def test_snapshot_continues_in_another_pool_across_autoresets(weiss):
    pool, other = weiss(max_decisions=40), weiss(max_decisions=40, envs_per_worker=1)
    shown, info = play(pool, pool.reset(seed=SEEDS)[1], 60)  # Into an episode without a seed.
    stored = [snapshot.to_bytes() for snapshot in pool.clone_state()]
    obs, restored = other.restore_state([envwire.Snapshot.from_bytes(each) for each in stored])
    assert_array_equal(obs, shown[-1][0])
    assert_array_equal(restored["legal_mask"], info["legal_mask"])
    expected, _ = play(pool, info, 80)
    assert sum(truncated.sum() for _, _, _, truncated, _ in expected) >= 4
    np.testing.assert_equal(play(other, restored, 80)[0], expected)


def test_snapshot_fits_the_same_cards_however_named_and_no_others(weiss):
    pool = weiss(deck=AGGRO)
    obs, _ = pool.reset(seed=0)
    cards = Direct(0, deck=AGGRO).game.effective_config()["resolved_decks"]["player"]["ids"]
    assert_array_equal(weiss(deck=cards).restore_state(pool.clone_state())[0], obs)
    with pytest.raises(envwire.SnapshotError):
        weiss().restore_state(pool.clone_state())


@pytest.mark.parametrize("choice", ["allow", "refuse", "replace", "terminate"])
def test_illegal_action_does_what_was_chosen_and_spares_the_other_env(weiss, choice):
    pool, games = weiss(illegal_action=choice), [Direct(seed) for seed in SEEDS]
    start, info = pool.reset(seed=SEEDS)
    legal, illegal = info["legal_mask"].argmax(axis=1), info["legal_mask"].argmin(axis=1)
    actions = [illegal[0], legal[1]]
    if choice == "refuse":
        with pytest.raises(envwire.UsageError, match="not legal in env 0"):
            pool.step(actions)
        actions = legal
    obs, reward, terminated, _, info = pool.step(actions)
    for game, action in zip(games, legal, strict=True):
        game.step(action)
    assert_array_equal(obs[1], games[1].batch.obs[0])
    if choice in ("refuse", "replace"):
        assert_shows(games, obs, info)
        assert not terminated.any()
    else:
        assert (terminated.tolist(), reward[0]) == ([True, False], -1 if choice == "allow" else 0)
        assert np.array_equal(obs[0], start[0]) == (choice == "terminate")


def test_daemon_opens_no_path_for_a_client(weiss, tmp_path):
    path = tmp_path / "deck.json"
    path.write_text(json.dumps(make_weiss().spec.kwargs["resolved_decks"]["player"]["ids"]))
    weiss_sim.make(deck=f"file:{path}")  # The library itself would read it.
    for deck in (f"file:{path}", str(path), "deck.json"):
        with pytest.raises(envwire.UsageError, match="deck must be one of"):
            weiss(deck=deck)
    with pytest.raises(envwire.ConnectError, match=r"db_path.*--allow-option"):
        weiss(db_path=str(path))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dek": AGGRO}, "Did you mean 'deck'"),
        ({"deck": AGGRO[:-1]}, f"Did you mean '{AGGRO}'"),
        ({"deck": [1, 2]}, "50 cards, not 2"),
        ({"deck": {1: 10**15}}, "from 0 to 50"),
        ({"deck": {"no such card": 50}}, "no such card"),
        ({"deck": 5}, "a preset's name"),
        ({"max_decisions": 0}, "max_decisions must be from 1"),
        ({"rules_profile": "loose"}, "rules_profile"),
        ({"db_path": "no such file"}, "weiss-sim refuses"),
        ({"render_mode": "rgb_array"}, "'ansi'"),
    ],
)
def test_bad_option_is_named(options, message):
    with pytest.raises(envwire.UsageError, match=message):
        make_weiss(**options)


def test_step_limit_truncates_and_the_board_renders_as_text():
    env = make_weiss(max_episode_steps=1, render_mode="ansi")
    env.reset(seed=0)
    assert "Mulligan" in env.render()
    assert env.step(0)[3]


def test_missing_extra_is_named_with_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "weiss_sim", None)
    with pytest.raises(envwire.UsageError, match=r"'weiss' with: pip install 'weiss-sim[<>]"):
        make_weiss()
