"""`envwire replay`, `envwire train --record`, and Minari."""

import imageio_ffmpeg
import minari
import numpy as np
import pytest
from daemon_tools import command
from helpers import ROOT, assert_same

import envwire

FIXTURE = ROOT / "tests" / "fixtures" / "breakout.format1.envrec"
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")


@pytest.fixture(autouse=True)
def datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))


def test_it_summarises_verifies_on_ale_and_writes_a_video_and_a_dataset(tmp_path):
    flags = [
        "--emulator=ale",
        "--video",
        tmp_path / "a.mp4",
        "--episode=1",
        "--minari=breakout/mine-v0",
    ]
    done = command("replay", FIXTURE, *flags)
    assert (done.returncode, done.stderr) == (0, "")
    recording = envwire.open_recording(FIXTURE)
    assert f"{len(recording)} episodes and {recording.steps} steps" in done.stdout
    assert "rest on a stored state" in done.stdout
    assert "Verified with emulator=ale" in done.stdout
    frames = imageio_ffmpeg.count_frames_and_secs(str(tmp_path / "a.mp4"))[0]
    assert frames == recording.summaries[1].length + 1

    dataset = minari.load_dataset("breakout/mine-v0")
    for theirs, ours in zip(dataset, recording.episodes(), strict=True):
        for name in ("observations", "actions", "rewards", "terminations", "truncations"):
            assert_same(getattr(theirs, name), np.array(getattr(ours, name)))
    with dataset.recover_environment() as env:
        assert_same(env.reset(seed=0)[0], dataset[0].observations[0])
        assert_same(env.step(dataset[0].actions[0])[0], dataset[0].observations[1])

    again = command("replay", FIXTURE, "--minari=breakout/mine-v0")
    assert (again.returncode, "already has" in again.stderr) == (2, True)
    assert len(minari.load_dataset("breakout/mine-v0")) == len(recording)


def test_minaris_collector_works_on_make_env():
    env = minari.DataCollector(envwire.make_env("pong", obs_type="ram", max_episode_frames=40))
    first, _ = env.reset(seed=3)
    while not env.step(0)[3]:
        pass
    dataset = env.create_dataset("pong/collected-v0")
    env.close()
    assert dataset.total_steps == 10
    with dataset.recover_environment() as recovered:
        assert_same(recovered.reset(seed=3)[0], first)


def test_training_records_each_start_to_a_file_of_its_own(tmp_path):
    flags = ["--record", "--num-envs=4", "--rollout-steps=32"]
    first = command("train", "CartPole-v1", "--out", tmp_path / "r", "--total-steps=256", *flags)
    second = command("train", "--resume", tmp_path / "r", "--total-steps=512", "--record")
    assert (first.returncode, second.returncode) == (0, 0), first.stderr + second.stderr
    for number in (1, 2):
        recording = envwire.open_recording(tmp_path / "r" / f"recording-{number}.envrec")
        assert recording.complete
        assert 200 < recording.steps < 300
    done = command("replay", tmp_path / "r" / "recording-2.envrec", "--video", tmp_path / "a.gif")
    assert (done.returncode, "Verified: all" in done.stdout) == (0, True), done.stderr
    assert (tmp_path / "a.gif").read_bytes().startswith(b"GIF")
