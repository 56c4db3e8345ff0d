"""Snapshots continue byte for byte anywhere, and bad ones are refused by name."""

import os

import gymnasium
import numpy as np
import pytest
import sample_envs
from helpers import ALL_GAMES, FIXTURES, assert_same, digest, play, random_actions

import envwire
from envwire import Snapshot, SnapshotError
from envwire.atari.games.roms import bundled_roms

TROUBLESOME = [
    "qbert",
    "tetris",
    "amidar",
    "koolaid",
    "trondead",
    "tic_tac_toe_3d",
    "assault",
    "berzerk",
]
SAMPLE = ["pong", "montezuma_revenge", "pitfall2", "video_cube"]


def through_bytes(snapshots):
    return [Snapshot.from_bytes(snapshot.to_bytes()) for snapshot in snapshots]


def check_restores(source, target, steps, moments, follow):
    """Clone at each moment and each episode's end, then go on from there in `target`."""
    actions = random_actions(source, steps + follow)
    obs, ended, saved, results = source.reset(seed=2)[0], False, {}, []
    for step, action in enumerate(actions):
        if step < steps and (step in moments or ended):
            saved[step] = (through_bytes(source.clone_state()), obs, source.render(), ended)
        results.append(source.step(action))
        obs, ended = results[-1][0], results[-1][2][0] or results[-1][3][0]
    for step, (snapshots, obs, screen, _) in reversed(saved.items()):
        assert_same(target.restore_state(snapshots)[0], obs)
        assert_same(target.render(), screen)
        assert_same(play(target, actions[step : step + follow]), results[step : step + follow])
    assert any(ended for *_, ended in saved.values())


@pytest.mark.parametrize("game", list(bundled_roms()) if ALL_GAMES else TROUBLESOME + SAMPLE)
def test_a_game_continues_in_another_process_through_a_reset(make, game):
    source, target = (make(game, max_episode_frames=160) for _ in range(2))
    assert source.worker_pids != target.worker_pids
    check_restores(source, target, 43, moments={0, 1, 25, 41}, follow=45)
    # Turmoil's screen is the one that compresses so badly; docs/snapshots.md names it.
    assert len(source.clone_state()[0].to_bytes()) < (12_000 if game == "turmoil" else 10_000)


@pytest.mark.parametrize("preset", ["machado", "thrust", "envpool", "sb3"])
def test_every_preset_continues_from_a_real_terminal_step(make, tcp, preset):
    source = make("breakout", preset=preset, autoreset_mode="NextStep")
    target = make("breakout", preset=preset, address=tcp)
    check_restores(
        source, target, 330 if preset in ("machado", "envpool") else 70, {0, 30}, follow=40
    )
    assert len(source.clone_state()[0].to_bytes()) < 10_000


def test_5000_restores_of_qberts_first_state_do_no_harm(make):
    pool = make("qbert", on_fault="raise")
    pool.reset(seed=0)
    first, actions = pool.clone_state(), random_actions(pool, 100)
    expected = digest(play(pool, actions))
    for count in range(5000):
        pool.restore_state(first)
        if count % 10 == 0:
            pool.step([0])
    pool.restore_state(first)
    assert digest(play(pool, actions)) == expected


@pytest.mark.parametrize("name", ["mock", "Taxi-v4", "walk", "native"])
def test_one_snapshot_fills_many_slots_alike_or_with_new_streams(make, name):
    envs = {"walk": sample_envs.Walk, "native": sample_envs.NativeWalk}
    options = (
        {"max_episode_steps": 5} if name == "Taxi-v4" else {"address": None} if name in envs else {}
    )
    options |= {"sticky_per": "step"} if name == "mock" else {}
    pool = make(envs.get(name, name), 3, envs_per_worker=2, **options)
    actions = np.repeat(random_actions(pool, 30)[:, :1], 3, axis=1)
    pool.reset(seed=0)
    play(pool, actions[:2])
    (root,) = pool.clone_state([1])

    def futures(**keywords):
        start = pool.restore_state(root, **keywords)[0]
        assert (start == start[0]).all()
        pool.step(actions[0])
        pool.restore_state(through_bytes(pool.clone_state()))  # A new stream is part of the state.
        steps = play(pool, actions)
        return [digest([step[0][slot] for step in steps]) for slot in range(3)]

    (same,) = set(futures())
    varied = futures(seeds=[5, 6, 5])
    assert varied[0] == varied[2]
    assert len({same, *varied}) == 3


def limited_native():
    return gymnasium.wrappers.TimeLimit(sample_envs.NativeWalk(length=100), 5)


def test_a_native_clone_needs_no_replay_and_keeps_the_time_limit():
    with envwire.make(limited_native) as source, envwire.make(limited_native) as target:
        check_restores(source, target, 12, moments={0, 3}, follow=9)
        before = target.get_attr("computed")
        target.restore_state(source.clone_state())
        assert target.get_attr("computed") == before


def test_nested_actions_replay_in_another_pool():
    with (
        envwire.make(sample_envs.Nested, 2) as source,
        envwire.make(sample_envs.Nested, 2) as target,
    ):
        source.action_space.seed(0)
        actions = [source.action_space.sample() for _ in range(40)]
        source.reset(seed=0, options={"shift": 2})
        for cut in (2, 15):
            play(source, actions[:cut])
            target.restore_state(through_bytes(source.clone_state()))
            assert_same(play(target, actions), play(source, actions))


def test_an_env_that_is_not_deterministic_says_so(make):
    pool = make(sample_envs.Wild, address=None)
    pool.reset()
    pool.step([0])
    with pytest.raises(SnapshotError, match=r"Env 0 \(Wild\).*not deterministic.*np_random"):
        pool.restore_state(pool.clone_state())
    with pytest.raises(ValueError, match="reset"):
        pool.step([0])
    pool.reset()
    assert pool.step([1])[1][0] == 1


def test_an_episode_past_the_logs_cap_is_restored_unless_it_needs_a_replay(make):
    pool = make([sample_envs.Wide, sample_envs.WideAndOpaque], address=None)
    pool.reset()
    play(pool, np.zeros((15, 2, 10_000)))
    plain, opaque = pool.clone_state()
    pool.step(np.zeros((2, 10_000)))
    pool.restore_state(plain, [0])
    with pytest.raises(SnapshotError, match="past the cap"):
        pool.restore_state(opaque, [1])
    assert pool.step(np.zeros((2, 10_000)))[0][:, 1].tolist() == [-16, -17]


@pytest.fixture(scope="module")
def pong_bytes(ipc):
    with envwire.make("pong", address=ipc) as pool:
        pool.reset(seed=0)
        play(pool, random_actions(pool, 30))
        return pool.clone_state()[0].to_bytes()


def test_a_snapshot_names_its_game_rom_and_settings(pong_bytes):
    snapshot = Snapshot.from_bytes(pong_bytes)
    assert (snapshot.env, snapshot.identity) == ("pong", "rom:60e0ea3cbe0913d39803477945e9e5ec")
    assert (snapshot.settings["sticky_p"], snapshot.settings["screen_size"]) == (0.25, (84, 84))


def test_truncated_or_damaged_bytes_are_refused(pong_bytes):
    for size in range(len(pong_bytes)):
        with pytest.raises(SnapshotError, match="truncated"):
            Snapshot.from_bytes(pong_bytes[:size])
    for place in range(len(pong_bytes)):
        flipped = bytearray(pong_bytes)
        flipped[place] ^= 4
        with pytest.raises(SnapshotError, match=r"damaged|truncated|no envwire snapshot"):
            Snapshot.from_bytes(flipped)
    with pytest.raises(SnapshotError, match="damaged"):
        Snapshot.from_bytes(pong_bytes + b"\n")
    with pytest.raises(SnapshotError, match="format 2"):
        Snapshot.from_bytes(pong_bytes[:8] + b"\2" + pong_bytes[9:])


@pytest.mark.parametrize(
    ("name", "options", "strict", "said"),
    [
        ("breakout", {}, False, "foreign: it is of 'pong'.*'breakout'"),
        ("CartPole-v1", {}, False, "foreign: it is of 'pong'"),
        ("pong", {"frame_stack": 2}, True, r"frame_stack=4 \(here 2\).*strict=False"),
        ("pong", {"mode": 1}, True, "mode=None"),
    ],
)
def test_a_foreign_snapshot_is_refused_and_no_env_changes(
    make, pong_bytes, name, options, strict, said
):
    pool = make(name, 2, **options)
    pool.reset(seed=0)
    start, actions = pool.clone_state(), random_actions(pool, 5)
    expected = play(pool, actions)
    later = pool.clone_state([0])
    pool.restore_state(start)
    with pytest.raises(SnapshotError, match=said):
        pool.restore_state([*later, Snapshot.from_bytes(pong_bytes)], strict=strict)
    assert_same(play(pool, actions), expected)


def test_strict_false_admits_other_settings_of_the_same_rom(make, pong_bytes):
    snapshot = Snapshot.from_bytes(pong_bytes)
    same, other = make("pong"), make("pong", screen_size=None, grayscale=False, frame_stack=2)
    same.restore_state(snapshot)
    obs, _ = other.restore_state(snapshot, strict=False)
    assert np.array_equal(obs[0], same.render() * 2)
    for action in random_actions(same, 20):
        assert_same(other.step(action)[1:], same.step(action)[1:])
    assert_same(other.render(), same.render())


@pytest.mark.parametrize("name", ["seaquest", "CartPole-v1"])
def test_a_saved_pool_loads_with_another_packing_and_transport(make, tcp, tmp_path, name):
    source, target = make(name, 3), make(name, 3, address=tcp, envs_per_worker=2)
    actions = random_actions(source, 40)
    source.reset()
    obs = play(source, actions)[-1][0]
    source.save(tmp_path / "my pöol")
    assert_same(target.load(str(tmp_path / "my pöol"))[0], obs)
    assert_same(play(target, actions), play(source, actions))


def test_a_failed_save_keeps_the_old_file_and_a_bad_file_is_refused(make, tmp_path, monkeypatch):
    pool, path = make("mock", 2), tmp_path / "pool"
    pool.reset()
    pool.save(path)
    old = path.read_bytes()
    pool.step([0, 0])

    def full(_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(envwire.Error, match="No space left"):
            pool.save(path)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (old, [path])
    with pytest.raises(SnapshotError, match="holds 2 envs, not 3"):
        make("mock", 3).load(path)
    for content, said in [
        (old[:-9], "env 1.*truncated"),
        (old + b"x", "damaged"),
        (b"", "no saved pool"),
    ]:
        path.write_bytes(content)
        with pytest.raises(SnapshotError, match=said):
            pool.load(path)
    assert pool.step([0, 0])[4]["frame_number"].tolist() == [8, 8]


def continuation(pool):
    """Hash 300 steps of fixed actions, which take both stored envs through a reset."""
    actions = np.arange(300 * pool.num_envs).reshape(300, -1) * 7 // 3 % pool.single_action_space.n
    steps = play(pool, actions)
    assert any(step[2].any() or step[3].any() for step in steps)
    return digest([step[:4] for step in steps])[:16]


@pytest.mark.parametrize("emulator", ["console", "ale"])
@pytest.mark.released_files
def test_a_stored_snapshot_of_format_1_continues_as_it_did(make, emulator):
    pool = make("breakout", emulator=emulator)
    pool.restore_state(Snapshot.from_bytes((FIXTURES / "breakout.format1.snapshot").read_bytes()))
    assert continuation(pool) == "c26e87ca49e911c9"


@pytest.mark.parametrize("emulator", ["console", "ale"])
@pytest.mark.parametrize(
    ("game", "options", "shown", "continued"),
    [
        ("breakout", {}, "17bdbfda6e02dba6", "b477e70266faf9bc"),
        # This one has a random generator, and compressed origins.
        (
            "adventure",
            {"mode": 2, "max_episode_frames": 800},
            "64f079588fdeb602",
            "9d62774f83c01069",
        ),
    ],
)
@pytest.mark.released_files
def test_a_stored_snapshot_with_a_state_of_format_2_continues_as_it_did(
    make, emulator, game, options, shown, continued
):
    pool = make(game, emulator=emulator, **options)
    stored = Snapshot.from_bytes((FIXTURES / f"{game}.state2.snapshot").read_bytes())
    assert digest([pool.restore_state(stored)[0], pool.render()])[:16] == shown
    assert continuation(pool) == continued


@pytest.mark.released_files
def test_a_stored_pool_of_format_1_continues_as_it_did(make):
    pool = make("Taxi-v4", 2)
    pool.load(FIXTURES / "taxi.format1.pool")
    assert continuation(pool) == "93457b3f9401f0ad"


def test_screen_rows_sets_apart_only_the_snapshots_that_it_changes(make):
    options = {"preset": "envpool", "full_action_space": True}
    mixed, pong = (
        make(["pong", "air_raid"], 2, **options),
        make("pong", screen_rows=None, **options),
    )
    expected = mixed.reset()[0][0]
    assert np.array_equal(pong.restore_state(mixed.clone_state([0]))[0][0], expected)


@pytest.mark.released_files
def test_a_stored_snapshot_of_a_tall_game_from_before_screen_rows_opens_whole(make):
    stored = Snapshot.from_bytes((FIXTURES / "air_raid.envpool.format1.snapshot").read_bytes())
    obs, info = make("air_raid", preset="envpool").restore_state(stored)
    assert (info["frame_number"][0], obs.sum()) == (144, 2013768)
