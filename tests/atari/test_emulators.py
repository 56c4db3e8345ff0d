"""Both emulators against real ALE and Gymnasium. ENVWIRE_ALL_GAMES=1 covers all 104 games."""

import hashlib
import os
import random
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from ale_py import AtariEnv, roms
from format1_console import clone_in_format_1
from helpers import ALL_GAMES, SUPPORT

from envwire.atari import emulators
from envwire.atari.ale import ale_memory
from envwire.atari.ale.plain import PlainAle
from envwire.atari.console.machine import Machine
from envwire.atari.console.states import format1, format2
from envwire.protocol.errors import Error, SnapshotError, UsageError

UNLOADABLE = ["combat", "joust", "maze_craze", "warlords"]
GAMES = [
    *["qbert", "tetris"],  # Start in the middle of a frame.
    *["amidar", "koolaid", "trondead", "tic_tac_toe_3d"],  # Show rows of older frames.
    "montezuma_revenge",  # Maps ROM slices.
    *["miniature_golf", "pitfall2"],  # Have fields that ALE does not save.
    *["assault", "berzerk"],  # Depend on the play before a reset.
    "elevator_action",  # Fills extra RAM from the console's generator.
    "air_raid",  # PAL, and 250 rows high.
    "backgammon",  # Paddles, and a default difficulty that is not on offer.
]
if ALL_GAMES:
    GAMES = sorted(set(roms.get_all_rom_ids()) - set(UNLOADABLE))


def load(game, kind="console", **settings):
    path = roms.get_rom_path(game) if isinstance(game, str) else game
    return emulators.open_emulator(emulators.load_rom(path), kind, **settings)


@pytest.fixture(scope="module", params=["console", "ale"])
def kind(request):
    return request.param


def set_ram(emulator, index, value):
    if isinstance(emulator, PlainAle):
        emulator.ale.setRAM(index, value)
    else:
        emulator.driver.machine.memory[index] = value


class Reference:
    """Gymnasium's env, never cloned or restored, which holds an emulator to what it does."""

    def __init__(self, game, **settings):
        self.env = AtariEnv(game, frameskip=1, repeat_action_probability=0.0, **settings)
        self.ale = self.env.ale

    def restart(self, emulator, seed=None):
        self.env.reset(seed=seed)
        emulator.restart(fresh=seed is not None)
        self.assert_shown_by(emulator)

    def play(self, emulator, codes):
        reward, shown = 0, []
        for code in codes:
            if self.ale.game_over():
                break
            reward += self.ale.act(code)
            shown.append(self.ale.getScreen())
        over = self.ale.game_over()
        screens = np.full((2, *emulator.screen_shape), 255, np.uint8)
        assert emulator.play(codes, screens) == (reward, len(shown), over)
        assert np.array_equal(screens[1], self.ale.getScreen())
        assert np.array_equal(screens[0], screens[1] if over else shown[-2:][0])
        self.assert_shown_by(emulator)
        return over

    def assert_shown_by(self, emulator):
        screen, ram = np.empty(emulator.screen_shape, np.uint8), np.empty(128, np.uint8)
        emulator.screen(screen)
        emulator.ram(ram)
        assert np.array_equal(screen, self.ale.getScreen())
        assert np.array_equal(ram, self.ale.getRAM())
        assert emulator.lives() == self.ale.lives()


class Pair:
    """Two games of one ROM that trade emulators, so each restore meets a foreign history.

    One emulator is ALE and the other our console, so each state changes its format too.
    """

    def __init__(self, game, first=None, second=None):
        settings = [first or {}, second or {}]
        self.references = [Reference(game, **each) for each in settings]
        self.emulators = [load(game, "console", **settings[0]), load(game, "ale", **settings[1])]

    def __iter__(self):
        return zip(self.references, self.emulators, strict=True)

    def trade(self):
        states = [emulator.clone() for emulator in self.emulators]
        self.emulators.reverse()
        for (reference, emulator), state in zip(self, states, strict=True):
            emulator.restore(state)
            emulator.restore(again := emulator.clone())
            assert emulator.clone() == again
            reference.assert_shown_by(emulator)


def random_codes(rng, most=4):
    return bytes(rng.choices(range(18), k=rng.randint(1, most)))


def trace(emulator, seed=0):
    """Return a digest of some play with resets in between."""
    rng, digest = random.Random(seed), hashlib.sha256()
    screens = np.empty((2, *emulator.screen_shape), np.uint8)
    for step in range(30):
        digest.update(repr(emulator.play(random_codes(rng), screens)).encode() + screens.tobytes())
        if step % 10 == 9:
            emulator.restart(fresh=False)
    digest.update(emulator.clone())
    return digest.hexdigest()


@pytest.mark.parametrize("game", GAMES)
def test_play_and_resets_equal_gymnasium_when_restored_at_every_moment(game):
    rng, pair = random.Random(game), Pair(game)
    for reference, emulator in pair:
        reference.restart(emulator)
    for step in range(80):
        pair.trade()
        if step % 40 == 0:
            pair.trade()
        for side, (reference, emulator) in enumerate(pair):
            if step in [(20, 70), (1, 35, 36)][side]:
                reference.restart(emulator)
            elif (step, side) == (55, 1):
                reference.restart(emulator, seed=rng.randrange(1000))
            else:
                reference.play(emulator, random_codes(rng, most=1 if step < 10 else 6))

    for reference, emulator in pair:
        assert emulator.screen_shape == reference.ale.getScreenDims()
        assert emulator.minimal_actions == tuple(a.value for a in reference.env._action_set)
        screen = reference.ale.getScreen()
        assert np.array_equal(emulator.rgb_palette[screen], reference.ale.getScreenRGB())
        assert np.array_equal(emulator.gray_palette[screen], reference.ale.getScreenGrayscale())
        state = emulator.clone()
        assert len(zlib.compress(state) if isinstance(emulator, PlainAle) else state) < 4000


@pytest.mark.parametrize(
    ("game", "mode", "ram"),
    [
        ("chopper_command", 2, {0x64: 0}),  # No lives left.
        ("hangman", None, {0x71: 255}),  # The idle timer is about to wrap.
        ("miniature_golf", None, {0x07: 0x07, 0x2F: 0}),  # Seven strokes, and the last hole done.
        ("video_checkers", 11, dict.fromkeys(range(35), 0)),  # An empty board, which wins here.
        ("video_cube", None, {0x5B: 255}),  # The idle timer is about to wrap.
    ],
)
def test_restores_around_game_over_keep_the_end_and_its_reward(game, mode, ram):
    rng, pair = random.Random(0), Pair(game, {"mode": mode})
    for reference, emulator in pair:
        reference.restart(emulator)
    reference, bystander = pair.references
    assert not reference.play(pair.emulators[0], bytes(rng.choices(range(18), k=200)))
    for index, value in ram.items():  # Honest play would take minutes to get there.
        reference.ale.setRAM(index, value)
        set_ram(pair.emulators[0], index, value)

    for _ in range(400):
        pair.trade()
        bystander.play(pair.emulators[1], b"\0")
        if reference.play(pair.emulators[0], b"\0"):
            break
    pair.trade()
    assert reference.play(pair.emulators[0], b"\0\0")
    reference.restart(pair.emulators[0])
    assert not reference.play(pair.emulators[0], b"\0\0")


def test_a_restore_brings_back_the_lives_of_atlantis2(kind):
    emulator = load("atlantis2", kind)
    emulator.restart(fresh=True)
    state, lives = emulator.clone(), emulator.lives()
    emulator.play(bytes(2000), np.empty((2, *emulator.screen_shape), np.uint8))
    assert emulator.lives() < lives
    emulator.restore(state)
    assert emulator.lives() == lives


def test_play_stops_at_game_over_and_shows_only_the_last_frame(kind):
    reference, emulator = Reference("breakout"), load("breakout", kind)
    reference.restart(emulator)
    assert reference.play(emulator, bytes(random.Random(0).choices(range(18), k=5000)))


@pytest.mark.parametrize(
    ("game", "settings"),
    [
        ("adventure", {"mode": 1}),  # These two draw from ALE's own generator.
        ("adventure", {"mode": 2, "difficulty": 3}),
        ("demon_attack", {"mode": 3, "difficulty": 1}),  # Is over as soon as it starts.
        ("space_invaders", {"mode": 5, "difficulty": 1}),
    ],
)
def test_a_state_brings_its_mode_along_until_a_fresh_restart(game, settings):
    rng, pair = random.Random(0), Pair(game, settings)
    for reference, emulator in pair:
        reference.restart(emulator, seed=0)
    for step in range(21):
        pair.trade()
        for reference, emulator in pair:
            if step % 8 == 7:
                reference.restart(emulator)
            else:
                reference.play(emulator, random_codes(rng))

    pair.emulators.reverse()  # After an odd number of trades, each holds the other's mode.
    for reference, emulator in pair:
        reference.restart(emulator, seed=0)
        reference.play(emulator, random_codes(rng, most=50))


def test_a_restore_maps_the_rom_slices_of_the_state():
    reference, emulator = Reference("montezuma_revenge"), load("montezuma_revenge", "ale")
    reference.restart(emulator)
    state, internals = emulator.clone(), emulator._internals
    for map_slice in internals._slice_mappers:  # As after a frame that was cut short.
        map_slice(internals._cartridge, 5)
    assert emulator.clone() != state
    emulator.restore(state)
    reference.play(emulator, bytes(10))


def test_a_restore_keeps_the_console_generator_through_its_refills():
    reference, emulator = Reference("elevator_action"), load("elevator_action", "ale")
    for _ in range(12):  # Each reset draws 129 of the generator's 624 words.
        emulator.restore(emulator.clone())
        reference.restart(emulator)
        assert emulator.ale.cloneState().serialize() == reference.ale.cloneState().serialize()


def test_a_first_unseeded_restart_equals_gymnasiums(kind):
    reference, emulator = Reference("berzerk", mode=2), load("berzerk", kind, mode=2)
    reference.restart(emulator)
    reference.play(emulator, random_codes(random.Random(0), most=200))


def test_palettes_cover_the_odd_indices_of_a_pal_game(kind):
    reference, emulator = Reference("air_raid"), load("air_raid", kind)
    reference.restart(emulator)
    seen = set()
    for _ in range(5):
        screen = reference.ale.getScreen()
        seen.update(np.unique(screen).tolist())
        assert np.array_equal(emulator.rgb_palette[screen], reference.ale.getScreenRGB())
        assert np.array_equal(emulator.gray_palette[screen], reference.ale.getScreenGrayscale())
        reference.play(emulator, b"\0")
    assert any(index % 2 for index in seen)


def test_a_state_continues_in_another_process(tmp_path):
    emulator = load("montezuma_revenge")
    trace(emulator, seed=1)
    (tmp_path / "state").write_bytes(emulator.clone())
    script = (
        "import pathlib, runpy, sys; sys.path.append(sys.argv[3]);"
        "tests = runpy.run_path(sys.argv[1]);"
        "emulator = tests['load']('montezuma_revenge');"
        "emulator.restore(pathlib.Path(sys.argv[2]).read_bytes()); print(tests['trace'](emulator))"
    )
    command = [sys.executable, "-c", script, __file__, tmp_path / "state", SUPPORT]
    done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60)
    assert (done.stdout, done.stderr) == (trace(emulator) + "\n", "")  # And no banner.


def test_thousands_of_restores_of_a_half_drawn_frame_do_no_harm(kind):
    emulator = load("qbert", kind)
    emulator.restart(fresh=True)
    state, expected = emulator.clone(), trace(emulator)
    screens = np.empty((2, *emulator.screen_shape), np.uint8)
    for _ in range(2000):
        emulator.restore(state)
        emulator.play(b"\0", screens)
    emulator.restore(state)
    assert trace(emulator) == expected


@pytest.fixture(scope="module")
def pong(kind):
    return load("pong", kind)


def test_a_damaged_state_is_refused_and_changes_nothing(pong):
    pong.restart(fresh=True)
    state = pong.clone()
    trace(pong)
    before = pong.clone()
    damaged = [state[:size] for size in (0, 10, 67, 68, 500, len(state) - 1)] + [state + b"\0"]
    for at in [*range(1200), *range(1200, len(state), len(state) // 70), len(state) - 1]:
        damaged.append(state[:at] + bytes([state[at] ^ 1 << at % 8]) + state[at + 1 :])
    for each in damaged:
        with pytest.raises(SnapshotError):
            pong.restore(each)
    assert pong.clone() == before


@pytest.mark.parametrize(
    ("at", "value"), [(18, 99), (18, 1), (22, 9), (30, 1), (36, 50_000), (40, 10**6), (60, -2)]
)
def test_values_out_of_range_are_refused_despite_a_good_checksum(pong, at, value):
    pong.restart(fresh=True)
    state = bytearray(clone_in_format_1(pong))
    struct.pack_into("<i", state, at, value)
    pixels_at = len(state) - 4 - 2 * 210 * 160
    pixels = np.frombuffer(state[pixels_at:-4], np.uint8)
    state[-4:] = format1._checksum(state[:pixels_at], pixels)
    with pytest.raises(SnapshotError, match="out of range"):
        pong.restore(bytes(state))


def test_a_state_of_another_rom_or_format_is_refused_by_name(pong):
    with pytest.raises(SnapshotError, match="not of this cartridge of pong"):
        pong.restore(load("boxing").clone())
    with pytest.raises(SnapshotError, match="format 3"):
        pong.restore(b"\3" + pong.clone()[1:])


@pytest.mark.parametrize("codes", [b"", b"\0\x12", b"\x28"])
def test_bad_action_codes_are_refused_before_any_is_played(pong, codes):
    before = pong.clone()
    with pytest.raises(UsageError, match="0 to 17"):
        pong.play(codes, np.empty((2, 210, 160), np.uint8))
    assert pong.clone() == before


@pytest.mark.parametrize(
    ("settings", "offered"),
    [({"mode": 7}, r"no mode 7.*\[0, 1\]"), ({"difficulty": -1}, r"\[0, 1, 2, 3\]")],
)
def test_a_missing_mode_or_difficulty_lists_the_available_ones(kind, settings, offered):
    with pytest.raises(UsageError, match=offered):
        load("pong", kind, **settings)


@pytest.mark.parametrize("name", ["my pöng 游戏.a26", "PONG.BIN", "breakout.bin"])
def test_a_rom_loads_under_any_name(pong, kind, tmp_path, name):
    image = roms.get_rom_path("pong").read_bytes()
    (tmp_path / name).write_bytes(image)
    copy = load(tmp_path / name, kind)
    assert emulators.load_rom(tmp_path / name).md5 == hashlib.md5(image).hexdigest()
    copy.restart(fresh=True)
    pong.restart(fresh=True)
    assert trace(copy) == trace(pong)


@pytest.mark.parametrize("game", UNLOADABLE)
def test_games_that_would_exit_the_process_are_refused(game):
    with pytest.raises(UsageError, match="no one-player mode"):
        load(game)


def test_files_that_are_no_rom_are_refused_without_showing_their_content(tmp_path):
    secret = b"hunter2 " * 256
    (tmp_path / "notes.bin").write_bytes(secret)
    (tmp_path / "pong.bin").write_bytes(secret)
    (tmp_path / "boxing.bin").write_bytes(secret[:1000])
    (tmp_path / "empty.bin").touch()
    os.mkfifo(tmp_path / "pipe.bin")
    causes = {
        "notes.bin": "none of the",
        "pong.bin": "menu did not reach",
        "boxing.bin": "has 1,000 bytes",
        "empty.bin": "is empty",
        "pipe.bin": "not a regular file",
        ".": "not a regular file",
        "missing.bin": "does not exist",
    }
    for name, cause in causes.items():
        with pytest.raises(UsageError, match=cause) as refusal:
            load(tmp_path / name)
        assert "hunter2" not in str(refusal.value)
        assert hashlib.md5(secret).hexdigest() not in str(refusal.value)


def test_an_unknown_build_of_ale_is_an_error_and_no_crash():
    with pytest.raises(Error, match=r"ale-py==0\.12\.1"):
        ale_memory._pointer_at(8)


def test_on_a_later_ale_the_reference_plays_and_says_why_it_has_no_snapshots(monkeypatch):
    monkeypatch.setattr("ale_py.__version__", "0.12.9")
    reference, later, console = (
        Reference("berzerk", mode=2),
        load("berzerk", "ale", mode=2),
        load("berzerk"),
    )
    for seed in (None, 0, None):
        reference.restart(later, seed)
        reference.play(later, random_codes(random.Random(0), most=200))
    for refused in (later.clone, lambda: later.restore(console.clone())):
        with pytest.raises(UsageError, match=r"ale-py 0\.12\.9.*ale-py==0\.12\.1"):
            refused()


def test_a_game_that_only_ale_knows_runs_on_ale(monkeypatch):
    monkeypatch.setattr("envwire.atari.games.rom_file.game_of", lambda md5: None)
    for game in ("pong", "air_raid"):
        reference, emulator = Reference(game), load(game)
        assert type(emulator) is PlainAle
        reference.restart(emulator)
        shown = emulator.rgb_palette[reference.ale.getScreen()]
        assert np.array_equal(shown, reference.ale.getScreenRGB())


@pytest.mark.parametrize("game", ["pong", "air_raid"])
def test_all_256_colors_are_ales(game):
    emulator, indices = load(game, "ale"), np.arange(256)
    # A half-drawn frame of a jammed processor is shown as it is.
    state = format1.parse(emulator.rom.game, emulator.clone())[1]
    state.machine.cpu.halted, state.machine.tia.half_drawn, state.machine.tia.grayed = 2, 1, 1
    shown = state.screens[0]._replace(tail=bytes(range(256)))
    emulator.restore(format2.write(emulator.rom.game, state._replace(screens=(shown, shown))))
    emulator.ale.act(0)
    assert np.array_equal(emulator.ale.getScreen().ravel()[:256], indices)
    assert np.array_equal(emulator.ale.getScreenRGB().reshape(-1, 3)[:256], emulator.rgb_palette)
    count = 255 + emulator.rom.game.pal  # For the last, which NTSC lacks, ALE has no gray.
    assert np.array_equal(
        emulator.ale.getScreenGrayscale().ravel()[:count], emulator.gray_palette[:count]
    )


def forge(change):
    emulator = load("pong")
    state = format2.read(emulator.game, emulator.clone())
    return format2.write(emulator.game, change(state) or state)


def with_screen(state, **changes):
    return state._replace(screens=(state.screens[0]._replace(**changes), state.screens[1]))


@pytest.mark.parametrize(
    "change",
    [
        lambda state: setattr(state.machine, "mode", 99),
        lambda state: setattr(state.machine, "difficulty", 9),
        lambda state: state._replace(rng_state=state.rng_state._replace(resets=2**40)),
        lambda state: state._replace(rng_state=state.rng_state._replace(twister=b"short")),
        lambda state: with_screen(state, covered=10**6),
        lambda state: with_screen(state, tail=b"\1"),
        lambda state: with_screen(state, action=18),  # ALE would exit the process.
        lambda state: with_screen(state, frame_start=None),
    ],
)
def test_a_forged_small_state_is_refused_despite_a_good_checksum(pong, change):
    before = pong.clone()
    with pytest.raises(SnapshotError, match="out of range"):
        pong.restore(forge(change))
    assert pong.clone() == before


def test_a_small_state_with_an_unknown_flag_is_refused():
    emulator = load("adventure", mode=1)
    body = bytearray(emulator.clone()[:-4])
    assert body[32] == 1  # It is tight.
    body[32] = 2
    with pytest.raises(SnapshotError, match="out of range"):
        emulator.restore(bytes(body) + struct.pack("<I", zlib.crc32(body)))


def test_ale_refuses_a_small_state_whose_screen_it_cannot_safely_draw():
    frame_start, emulator = Machine(), load("pong", "ale")
    frame_start.tia.positions[0], before = 255, emulator.clone()
    with pytest.raises(SnapshotError, match="out of range"):
        emulator.restore(forge(lambda state: with_screen(state, frame_start=frame_start)))
    assert emulator.clone() == before
