"""`envwire.evaluate`."""

import subprocess

import imageio_ffmpeg
import numpy as np
import pytest

import envwire
from envwire.trainer.evaluation.single_agent import confidence_interval


@pytest.fixture
def evaluate(ipc):
    return lambda *args, **kwargs: envwire.evaluate(*args, **{"address": ipc} | kwargs)


def balance(obs, info):
    return (obs[:, 2] + obs[:, 3] > 0).astype(int)


def test_each_env_plays_its_quota_however_short_the_others_games_are(evaluate):
    def one_good_one_bad(obs, info):
        return balance(obs, info) * [1, 0]

    result = evaluate(one_good_one_bad, "CartPole-v1", 5, num_envs=2, max_episode_steps=100)
    assert result.returns[:3] == [100] * 3
    assert [score < 15 for score in result.returns[3:]] == [True, True]
    assert result.lengths == result.returns
    assert result.mean == pytest.approx(np.mean(result.returns))
    assert result.interval == confidence_interval(result.returns)
    assert "over 5 games, 95% interval" in str(result)


@pytest.mark.parametrize("life_loss", ["ignore", "continue", "restart"])
def test_scores_are_unclipped_and_cover_all_lives(evaluate, life_loss):
    game = {"rewards": 7, "episode_length": 6, "lives": [3, 3, 2], "reward_clip": True}
    result = evaluate(None, "mock", 3, num_envs=2, life_loss=life_loss, **game)
    assert (result.returns, result.lengths) == ([42] * 3, [6] * 3)


@pytest.mark.parametrize(
    ("count", "t"), [(2, 12.7062), (3, 4.3027), (30, 2.0452), (10_001, 1.9602)]
)
def test_the_interval_is_students(count, t):
    scores = np.random.default_rng(0).normal(size=count)
    margin = t * scores.std(ddof=1) / count**0.5
    expected = (scores.mean() - margin, scores.mean() + margin)
    assert confidence_interval(scores.tolist()) == pytest.approx(expected, abs=margin * 1e-4)


def test_a_seed_repeats_random_play(evaluate):
    first, again, other = (evaluate(None, "Pendulum-v1", 1, seed=seed) for seed in (1, 1, 2))
    assert first == again != other
    assert first.interval is None


def test_random_play_keeps_to_legal_actions(evaluate):
    assert evaluate(None, "Taxi-v4", 2, illegal_action="refuse", max_episode_steps=30).mean < 0


def test_the_policy_is_told_where_episodes_begin_and_endless_games_are_cut(evaluate):
    firsts = []

    def policy(obs, info):
        firsts.append(bool(info["first"][0]))
        return [0]

    evaluate(policy, "mock", 2, num_envs=1, episode_length=2)
    assert firsts == [True, False, False, True, False]
    firsts.clear()
    result = evaluate(policy, "mock", 2, num_envs=1, max_steps=2, rewards=5, reward_clip=True)
    assert (result.returns, result.cut_off) == ([10, 10], 2)
    assert firsts == [True, False, True, False]


@pytest.mark.filterwarnings("ignore::envwire.FaultWarning")
def test_a_faulted_game_is_played_again_but_not_for_ever(evaluate):
    options = {"episode_length": 5, "on_fault": "truncate"}
    assert evaluate(None, "mock", 2, num_envs=1, crash_at=3, **options).returns == [5, 5]
    with pytest.raises(envwire.WorkerError, match="games in a row"):
        evaluate(
            None, "mock", 1, faults=[{"kind": "raise", "at": 2, "generations": None}], **options
        )


@pytest.mark.parametrize("name", ["-a game.MP4", "rtp:%d.gif"])
def test_the_video_shows_one_whole_game(evaluate, tmp_path, name):
    result = evaluate(None, "pong", 2, num_envs=1, max_episode_frames=40, video=tmp_path / name)
    assert [path.name for path in tmp_path.iterdir()] == [name]
    decode = [imageio_ffmpeg.get_ffmpeg_exe(), "-i", (tmp_path / name).rename(tmp_path / "video")]
    decode += ["-fps_mode", "passthrough", "-f", "rawvideo", "-pix_fmt", "rgb24", "-"]
    pixels = subprocess.run(decode, capture_output=True, check=True, timeout=60).stdout
    frames = np.frombuffer(pixels, np.uint8).reshape(-1, 210, 160, 3)
    assert len(frames) == result.lengths[0] + 1
    assert frames[-1, 100, 80].tolist() == pytest.approx([144, 72, 17], abs=6)  # Pong's brown.


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"policy": lambda obs: 0}, r"policy\(obs, info\)"),
        ({"policy": "pong"}, "and then the env"),
        ({"games": 0}, "games must be"),
        ({"autoreset_mode": "SameStep"}, "sets autoreset_mode itself"),
        ({"video": "missing/game.mp4"}, "folder that exists"),
    ],
)
def test_mistakes_are_refused_before_anything_starts(arguments, words):
    with pytest.raises(envwire.UsageError, match=words):
        envwire.evaluate(**{"policy": None, "env": "pong"} | arguments)
