"""`ALEInterface` and `register()` beside ale-py. `make sweep` compares them in all games."""

import copy
import functools
import pickle
import random
import subprocess
import sys
from pathlib import Path

import ale_py
import gymnasium
import numpy as np
import pytest
from helpers import assert_same
from interface_sweep import GETTERS, SCREENS, Both
from PIL import Image

import envwire
from envwire.atari.ale.ale_memory import without_blend_tables
from envwire.atari.games.roms import bundled_roms
from envwire.compat import ale
from envwire.workers.backends import names

ROMS = bundled_roms()
STORED = Path(__file__).parents[2] / "fixtures/breakout.ale_state.pickle"


def loaded(game="breakout"):
    interface = ale.ALEInterface()
    interface.setInt("random_seed", 0)
    interface.loadROM(ROMS[game])
    return interface


@pytest.mark.parametrize(
    ("game", "settings"),
    [
        ("pong", {}),
        ("breakout", {"frame_skip": 5, "truncate_on_loss_of_life": True, "paddle_max": 500_000}),
        ("seaquest", {"reward_max": 5, "max_num_frames_per_episode": 300, "frame_skip": 2}),
        ("double_dunk", {"repeat_action_probability": 0.6}),  # Its reset has sticky actions.
        ("adventure", {"system_random_seed": 5}),  # Its reset draws from their generator.
        ("galaxian", {"color_averaging": True, "truncate_on_loss_of_life": True}),
        ("skiing", {"random_seed": -7, "reward_min": -1}),
        ("berzerk", {"frame_skip": 3, "truncate_on_loss_of_life": True}),  # Its menu acts.
    ],
)
def test_play_with_sticky_actions_and_ram_edits_is_ales(game, settings):
    both = Both(ROMS[game], **{"random_seed": 3} | settings)
    both.call("setMode", both.ours.getAvailableModes()[-1])
    both.call("setDifficulty", both.ours.getAvailableDifficulties()[-1])
    both.call("reset_game")
    both.play(400, random.Random(0))


def test_a_crashed_game_finds_the_edited_byte_on_the_bus():
    Both(ROMS["sir_lancelot"], random_seed=1).play(1000, random.Random(0))


def test_every_method_of_ale_py_is_there():
    for ours, theirs in ((ale.ALEInterface, ale_py.ALEInterface), (ale.ALEState, ale_py.ALEState)):
        assert {name for name in dir(theirs) if name[0] != "_"} <= set(dir(ours))


@pytest.mark.parametrize("include_rng", [False, True])
def test_a_restore_does_what_ales_does_to_the_screen_and_the_sticky_actions(include_rng):
    both, rng = Both(ROMS["seaquest"], random_seed=1), random.Random(0)
    both.play(150, rng)
    states = [each.cloneState(include_rng=include_rng) for each in (both.ours, both.theirs)]
    for name in ("getFrameNumber", "getEpisodeFrameNumber", "getCurrentMode", "getDifficulty"):
        assert getattr(states[0], name)() == getattr(states[1], name)()
    copies = [pickle.loads(pickle.dumps(states[0])), copy.deepcopy(states[0])]
    for state in (*copies, ale.ALEState(states[0].serialize())):
        both.play(50, rng)
        both.call("reset_game")
        assert state == states[0] != both.ours.cloneState(include_rng=include_rng)
        both.ours.restoreState(state)
        both.theirs.restoreState(states[1])
        both.compare(GETTERS + SCREENS)


@pytest.mark.released_files
def test_a_stored_state_continues():
    interface, fresh = loaded(), loaded()
    for _ in range(100):
        fresh.act(1)
    interface.restoreState(pickle.loads(STORED.read_bytes()))
    assert interface.cloneSystemState() == fresh.cloneSystemState()


def test_arrays_are_filled_and_a_png_is_ales(tmp_path):
    both = Both(ROMS["pong"], random_seed=1)
    both.play(20, random.Random(0))
    for name in ("getRAM", *SCREENS):
        expected = getattr(both.theirs, name)()
        out = np.zeros_like(expected)
        assert getattr(both.ours, name)(out) is None
        assert_same(out, expected)
        for bad in (out[1:], out.astype(int), out[::-1], np.broadcast_to(out, out.shape), []):
            with pytest.raises(envwire.UsageError, match="writable, contiguous uint8"):
                getattr(both.ours, name)(bad)
    both.ours.saveScreenPNG(tmp_path / "ours.png")
    both.theirs.saveScreenPNG(str(tmp_path / "theirs.png"))
    assert_same(*(np.asarray(Image.open(tmp_path / f"{who}.png")) for who in ("ours", "theirs")))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a: a.setBool("display_screen", True), "no window. For display_screen=True"),
        (lambda a: a.setBool("sound", True), "no sound"),
        (lambda a: a.setString("record_screen_dir", "x"), "record_screen_dir"),
        (lambda a: a.getAudio(), "no sound. For getAudio"),
        (lambda a: a.act(18), "0 to 17"),
        (lambda a: a.act("FIRE"), "An action"),
        (lambda a: a.act(0, float("nan")), "paddle_strength"),
        (lambda a: a.setRAM(128, 0), "index"),
        (lambda a: a.setRAM(0, 256), "value"),
        (lambda a: a.setMode(1), "no mode 1"),
        (lambda a: a.loadROM("missing.bin"), "does not exist"),
        (lambda a: a.restoreState(ale_py.ALEState()), "only ale-py can load"),
        (lambda a: a.restoreState(loaded("pong").cloneState()), "not of this cartridge"),
        (lambda a: a.restoreState(ale.ALEState(a.cloneState().serialize()[:-1])), "damaged"),
        (lambda a: ale.ALEInterface().lives(), "loadROM"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name_and_changes_nothing(call, message):
    interface = loaded()
    before = interface.cloneSystemState()
    with pytest.raises(envwire.Error, match=message):
        call(interface)
    assert interface.cloneSystemState() == before


@pytest.fixture
def both_ways(own_registry):
    """Return what a function returns with ale-py's ids, and then after `register()`."""

    def run(function):
        with without_blend_tables():
            theirs = function()
        ale.register()
        return function(), theirs

    return run


def played(env, steps=120):
    env.action_space.seed(0)
    results = [env.reset(seed=4)]
    for _ in range(steps):
        results.append(copy.deepcopy(env.step(env.action_space.sample())))
        if np.ndim(results[-1][2]) == 0 and any(results[-1][2:4]):
            results.append(env.reset())
    return results


def with_gymnasiums_wrappers():
    env = gymnasium.make("ALE/Breakout-v5", frameskip=1)
    env = gymnasium.wrappers.AtariPreprocessing(env, terminal_on_life_loss=True)
    return gymnasium.wrappers.FrameStackObservation(env, 4)


def with_sb3s_wrappers():
    from stable_baselines3.common.atari_wrappers import AtariWrapper

    return AtariWrapper(gymnasium.make("BreakoutNoFrameskip-v4"))


@pytest.mark.parametrize(
    "make",
    [
        functools.partial(gymnasium.make, "Pong-v0", render_mode="rgb_array"),
        functools.partial(gymnasium.make, "ALE/Seaquest-v5", obs_type="ram", difficulty=1),
        functools.partial(gymnasium.make, "ALE/Pong-v5", obs_type="grayscale", continuous=True),
        with_gymnasiums_wrappers,
        with_sb3s_wrappers,
    ],
)
def test_registered_ids_give_ales_results(both_ways, make):
    def run():
        results = played(env := make())
        return type(env.unwrapped.ale), [results, env.render() if env.render_mode else None]

    (ours, results), (theirs, expected) = both_ways(run)
    assert (ours, theirs) == (ale.ALEInterface, ale_py.ALEInterface)
    assert_same(results, expected)


def test_async_vector_envs_run_on_the_console(both_ways):
    def run():
        envs = gymnasium.make_vec("ALE/Pong-v5", 2, vectorization_mode="async")
        try:
            return [spec.entry_point for spec in envs.call("spec")], played(envs, 30)
        finally:
            envs.close()

    (entry_points, results), (_, expected) = both_ways(run)
    assert entry_points == ["envwire.compat.ale:AtariEnv"] * 2
    assert_same(results, expected)


@pytest.mark.filterwarnings("ignore:overflow")  # OCAtari was written for numpy 1.
def test_ocatari_finds_the_same_objects(both_ways):
    from ocatari.core import OCAtari

    def run():
        env, found = OCAtari("ALE/SpaceInvaders-v5", mode="ram", hud=True), []
        env.reset(seed=0)
        for step in range(200):
            if step == 50:
                env.set_ram(73, 1)
            env.step(step // 8 % 6)
            found.append([(each.category, *map(int, each.xywh)) for each in env.objects if each])
        return type(env._ale), found

    (kind, ours), (_, theirs) = both_ways(run)
    assert kind is ale.ALEInterface
    assert ours == theirs
    assert len({name for objects in ours for name, *_ in objects}) > 4


def test_register_covers_every_id_and_leaves_envwires_own_names_alone(both_ways, caplog):
    def ids():
        return [id for id, spec in gymnasium.registry.items() if "ale_py" in str(spec.entry_point)]

    left, before = both_ways(ids)
    assert len(before) > 300
    assert left == []
    assert names.resolve("ALE/Pong-v5").kind == "atari"
    env = pickle.loads(pickle.dumps(gymnasium.make("ALE/Pong-v5").unwrapped))
    assert type(env.ale) is ale.ALEInterface
    assert type(gymnasium.make("ALE/Pong-v5", sound_obs=True).unwrapped.ale) is ale_py.ALEInterface
    assert "no window or sound" in caplog.text


def test_without_machine_code_it_is_ale_pys_interface_with_a_warning(monkeypatch):
    monkeypatch.setenv("ENVWIRE_NO_COMPILE", "1")
    code = "from envwire.compat.ale import ALEInterface; print(type(ALEInterface()).__module__)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.startswith("ale_py")
    assert "in place of envwire's console" in done.stderr
