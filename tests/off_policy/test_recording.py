"""Recordings, beside the bytes that the live pool returned."""

import os
import signal
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from helpers import ROOT, assert_same, digest, play, random_actions, wait_until
from naive_episodes import EVERYTHING, Driver

import envwire
from envwire import SnapshotError, UsageError, open_recording
from envwire.atari.games.roms import bundled_roms
from envwire.recording import blocks, playback, recorder

FIXTURE = ROOT / "tests" / "fixtures" / "breakout.format1.envrec"
TEN_GAMES = [
    *("pong", "breakout", "ms_pacman", "seaquest", "qbert"),
    *("space_invaders", "beam_rider", "enduro", "phoenix", "montezuma_revenge"),
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "my run é.envrec"


@pytest.fixture(autouse=True)
def frequent_keyframes(monkeypatch):
    for module in (recorder, playback):
        monkeypatch.setattr(module, "KEYFRAME_EVERY", 40)


def assert_replays(driver, path, **keywords):
    driver.pool.close()
    recording = open_recording(path, **keywords)
    assert recording.complete
    for ours, live in zip(recording.episodes(), driver.with_steps(), strict=True):
        cut = not (live.terminations[-1] or live.truncations[-1])
        assert (ours.summary.env, ours.summary.finished) == (live.env, not cut)
        assert_same(np.array(ours.observations), np.array(live.observations))
        assert np.array_equal(ours.actions, live.actions)
        assert ours.rewards.tolist() == live.rewards
        assert ours.terminations.tolist() == live.terminations
        assert ours.truncations.tolist() == [*live.truncations[:-1], live.truncations[-1] or cut]
    return recording


@pytest.mark.parametrize(
    ("env", "options"),
    [
        ("breakout", {"life_loss": "resume", "stack_padding": "zero"}),
        ("breakout", {"preset": "sb3", "autoreset_mode": "SameStep", "transport": "zmq"}),
        ("breakout", {"preset": "thrust", "autoreset_mode": "Disabled", "emulator": "ale"}),
        ("pong", {"continuous": True, "max_episode_frames": 300, "preprocess_at": "client"}),
        (["pong", "seaquest", "breakout"], {"obs_type": "ram", "preset": "envpool"}),
        ("CartPole-v1", {"max_episode_steps": 20}),
        ("Pendulum-v1", {"max_episode_steps": 30, "autoreset_mode": "SameStep"}),
    ],
)
def test_resets_restores_and_async_steps_replay(make, tcp, path, env, options):
    pool = make(env, 3, address=tcp, envs_per_worker=3, record=path, **options)
    calls = EVERYTHING | {"clone": 0} if isinstance(env, list) else EVERYTHING
    assert_replays(Driver(pool).play(300, **calls), path).verify()


@pytest.mark.filterwarnings("ignore::envwire.FaultWarning")
@pytest.mark.parametrize("on_fault", ["recover", "truncate"])
def test_a_run_with_killed_workers_replays(make, path, on_fault):
    driver = Driver(make("breakout", 2, on_fault=on_fault, record=path))
    for _ in range(3):
        driver.play(45)
        os.kill(driver.pool.worker_pids[1], signal.SIGKILL)
    recording = assert_replays(driver.play(45), path)
    assert recording.steps > 340


def test_ram_edits_replay_and_are_told_apart(make, path):
    driver = Driver(pool := make("breakout", 3, record=path)).play(50)
    pool.set_ram([57], [1], [1])
    pool.hold_ram([72], [90], [2])
    driver.play(50)
    driver.begin([0, 1, 2], pool.reset(seed=5)[0])
    recording = assert_replays(driver.play(50), path)
    assert {each.env for each in recording.summaries if each.from_seed} == {0}
    assert all(each.from_seed for each in recording.summaries if each.env == 0)


def test_rollouts_and_branches_replay(make, path):
    pool = make("ms_pacman", 2, seed=0, record=path)
    pool.reset()
    rolled_obs, rewards, *_ = pool.rollout(random_actions(pool, 100))
    branched_obs, *_ = pool.branch(pool.keep_states([0])[[0, 0]], random_actions(pool, 30))
    pool.close()
    first, second, third, fourth = open_recording(path).episodes()
    assert [first.rewards.sum(), third.rewards.sum()] == rewards.sum(axis=0).tolist()
    assert_same(np.array([second.observations[-1], fourth.observations[-1]]), branched_obs)
    assert_same(np.array(fourth.observations[0]), rolled_obs[0])


@pytest.mark.parametrize("env", ["boxing_v2", "connect_four_v3"])
def test_several_players_replay(path, env):
    options = {"max_episode_frames": 400, "obs_type": "ram"} if env == "boxing_v2" else {}
    random, seen = np.random.default_rng(0), []
    with envwire.make_multi_agent(env, 1, record=path, **options) as pool:
        batch = pool.reset(seed=0)
        for _ in range(150):
            mask = np.ones((2, 18)) if batch.legal_mask is None else batch.legal_mask
            seen.append(batch)
            batch = pool.step((random.random(mask.shape) * mask).argmax(axis=1))
    episodes = list(open_recording(path).episodes())
    assert len(episodes) > 1
    live = iter([*seen, batch])
    for episode in episodes:
        batches = [next(live) for _ in range(episode.summary.length + 1)]
        if options:
            assert_same(np.array(episode.observations), np.array([b.obs[0] for b in batches]))
        else:
            boards = np.array([each.obs["observation"] for each in batches])
            assert_same(episode.observations["observation"], boards)
        assert np.array_equal(episode.rewards, [each.reward for each in batches[1:]])
        assert np.array_equal(episode.terminations, [each.terminated for each in batches[1:]])
        assert episode.summary.score == tuple(episode.rewards.sum(axis=0))


@pytest.mark.parametrize(
    "observation",
    [
        {"obs_type": "ram", "frame_stack": 2},
        {"grayscale": False, "screen_size": None, "frame_stack": 1, "max_pool": False},
        {"screen_size": (42, 50), "frame_stack": 6, "stack_padding": "zero", "reward_clip": True},
    ],
)
def test_the_observation_can_be_chosen_anew(make, path, observation):
    options = {"life_loss": "resume", "noop_max": 9}
    with make("ms_pacman", 2, record=path, **options) as pool:
        Driver(pool).play(260, reset=0.005)
    other = Driver(make("ms_pacman", 2, **options | observation)).play(260, reset=0.005)
    assert_replays(other, path, **observation)


def test_any_step_is_reached_from_the_nearest_keyframe(make, path, monkeypatch):
    driver = Driver(make("pong", 1, record=path)).play(400)
    recording, (live,) = assert_replays(driver, path), driver.episodes
    played, burst = [], playback.Replayer._play_burst
    monkeypatch.setattr(
        playback.Replayer, "_play_burst", lambda *a: played.append(burst(*a)) or played[-1]
    )
    part = recording.episode(-1, 322, 325)
    assert_same(np.array(part.observations), np.array(live.observations[322:326]))
    assert (part.actions.tolist(), part.truncations.any()) == (live.actions[322:325], False)
    assert sum(played) < 50
    with pytest.raises(UsageError, match="stop"):
        recording.episode(0, 0, 401)
    with pytest.raises(UsageError, match="episode"):
        recording.episodes([1])


def test_a_shuffled_stream_has_each_transition_once_under_a_data_loader(make, path):
    import torch

    driver = Driver(make("breakout", 2, obs_type="ram", life_loss="resume", record=path))
    episodes = list(assert_replays(driver.play(200, **EVERYTHING), path).episodes())
    expected = [
        digest([np.array(e.observations[i : i + 2]), e.actions[i], e.rewards[i], e.truncations[i]])
        for e in episodes
        for i in range(len(e.actions))
    ]

    def keys(item):
        pairs = np.stack([item["obs"], item["next_obs"]], axis=1)
        columns = (np.asarray(item[name]) for name in ("actions", "rewards", "truncations"))
        return [digest(list(row)) for row in zip(pairs, *columns, strict=True)]

    loader = torch.utils.data.DataLoader(open_recording(path).shuffled(seed=0), 32, num_workers=2)
    first, second = ([key for batch in loader for key in keys(batch)] for _ in range(2))
    assert sorted(first) == sorted(second) == sorted(expected)
    assert expected != first != second

    sequences = open_recording(path).shuffled(length=7, seed=0)
    runs = [keys(item)[: item["mask"].sum()] for item in sequences]
    assert len(runs) == len(sequences)
    assert sorted(key for run in runs for key in run) == sorted(expected)
    assert all(" ".join(run) in " ".join(expected) for run in runs)


WRITER = """
import sys, time, envwire, numpy as np
_, path, address, *games = sys.argv
pool = envwire.make(games, address=address, seed=0, envs_per_worker=10, record=path)
pool.reset()
for step in range(10**9):
    pool.step(np.full(10, step // 3 % 4))
    time.sleep(0.002)
"""


def test_a_killed_writer_leaves_ten_games_that_equal_the_live_bytes(make, ipc, path):
    with subprocess.Popen([sys.executable, "-c", WRITER, path, ipc, *TEN_GAMES]) as writer:
        try:
            wait_until(lambda: path.exists() and path.stat().st_size > 1200)
        finally:
            writer.kill()
    recording, pool = open_recording(path), make(TEN_GAMES, seed=0, envs_per_worker=10)
    assert not recording.complete
    firsts = {each.env: each for each in reversed(recording.summaries)}
    steps = min(each.length for each in firsts.values())
    live = [pool.reset()[0], *(pool.step(np.full(10, t // 3 % 4))[0] for t in range(steps))]
    for env, episode in enumerate(recording.episodes(firsts[env].index for env in range(10))):
        assert_same(np.array(episode.observations[: steps + 1]), np.array(live)[:, env])


@pytest.mark.released_files
@pytest.mark.parametrize("emulator", ["console", "ale"])
def test_a_stored_recording_of_format_1_opens_whole(emulator):
    recording = open_recording(FIXTURE, emulator=emulator)
    played = [[np.array(e.observations), e.actions, e.rewards] for e in recording.episodes()]
    assert (recording.steps, digest(played)[:16]) == (410, "99c21481d2be6689")


def test_a_file_cut_anywhere_opens_and_damage_anywhere_is_named(path):
    data, steps = FIXTURE.read_bytes(), []
    for size in range(700, len(data), 97):
        path.write_bytes(data[:size])
        recording = open_recording(path)
        assert not recording.complete
        steps.append(recording.steps)
    assert steps == sorted(steps)
    assert steps[0] == 0 < steps[-1]
    for at in range(0, len(data), 41):
        path.write_bytes(data[:at] + bytes([data[at] ^ 16]) + data[at + 1 :])
        with pytest.raises(SnapshotError, match=r"damaged: .*at byte|is no recording"):
            open_recording(path)


def rewritten(path, change):
    with FIXTURE.open("rb") as file:
        content = list(blocks.read(file, ""))
    for kind, block in content:
        change(kind, block)
    path.write_bytes(blocks.HEADER.pack() + b"".join(blocks.pack(*each) for each in content))
    return open_recording(path)


@pytest.mark.parametrize(
    ("column", "message"), [("rewards", "`rewards` is"), ("action0", "replay")]
)
def test_an_altered_score_or_action_fails_verification(path, column, message):
    def change(kind, block):
        if kind == blocks.ENTRIES:
            block[column] = (block[column] + 1) % 4

    with pytest.raises(SnapshotError, match=message):
        rewritten(path, change).verify()


@pytest.mark.parametrize(("hidden", "message"), [(0, "out of order"), (blocks.ENDED, "phase")])
def test_episodes_cannot_be_passed_off_as_one(path, hidden, message):
    seen = []  # The first two entries are seeded resets, and stay.

    def change(kind, block):
        if kind == blocks.ENTRIES:
            flags = block["flags"] = block["flags"] & (255 - hidden)
            resets = np.flatnonzero(flags & blocks.KIND == blocks.RESET)
            flags[resets[resets + len(seen) > 1]] ^= blocks.RESET ^ blocks.STEP
            seen.extend(flags)

    with pytest.raises(SnapshotError, match=message):
        rewritten(path, change).verify()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"envs": ["this:Zen-v0"] * 2, "atari": None}, "imports a module"),
        ({"envs": ["this:Zen-v0"] * 2}, "imports a module"),
        ({"options": {"record": "elsewhere"}}, "no recording may"),
        ({"envs": ["pong"] * 2}, "Name the same one"),
    ],
)
def test_a_file_chooses_no_module_no_file_and_no_other_game(path, settings, message):
    recording = rewritten(
        path, lambda kind, block: kind == blocks.SETTINGS and block.update(settings)
    )
    with pytest.raises(envwire.Error, match=message):
        recording.verify()


def test_a_patched_rom_replays_once_its_file_is_named(path):
    image = bundled_roms()["seaquest"].read_bytes()
    (rom := path.with_name("hack.bin")).write_bytes(image[:-1] + bytes([image[-1] ^ 8]))
    driver = Driver(envwire.make(rom, game="seaquest", record=path)).play(20)
    assert_replays(driver, path, env=rom)
    with pytest.raises(UsageError, match="give that file as `env`"):
        open_recording(path).verify()


def test_an_existing_file_is_never_overwritten(make, path):
    path.write_text("mine")
    with pytest.raises(UsageError, match="never overwrites"):
        make("pong", record=path)
    assert path.read_text() == "mine"
    with pytest.raises(UsageError, match="folder that exists"):
        make("pong", record=path.parent / "none" / "run")


def test_what_cannot_be_replayed_is_refused_and_leaves_no_file(make, path):
    with pytest.raises(UsageError, match="callable"):
        envwire.make(lambda: gymnasium.make("CartPole-v1"), record=path)
    with pytest.raises(UsageError, match="cannot be replayed exactly"):
        envwire.make("sample_envs:Wild-v0", record=path)
    with pytest.raises(UsageError):
        make("pong", layout={"legal": "ids"}, obs_type="no", record=path)
    assert not path.exists()


FULL_DISK = """
import resource, sys, envwire
with envwire.make("CartPole-v1", address=sys.argv[2], record=sys.argv[1]) as pool:
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    for _ in range(50):
        pool.reset()
        pool.step([0])
print("went on")
"""


def test_a_full_disk_ends_the_recording_with_a_warning_and_not_the_run(ipc, path):
    done = subprocess.run([sys.executable, "-c", FULL_DISK, path, ipc], capture_output=True)
    assert (done.stdout, b"ends here" in done.stderr) == (b"went on\n", True)
    assert not open_recording(path).complete


def test_recording_changes_no_result(make, path):
    pools = make("breakout", 2, seed=0), make("breakout", 2, seed=0, record=path)
    results = [[pool.reset(), *play(pool, random_actions(pool, 200))] for pool in pools]
    assert digest(results[0]) == digest(results[1])
