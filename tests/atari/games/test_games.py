"""Each game's description, beside ALE itself."""

import hashlib
import random
import re
import struct

import pytest
from helpers import ALL_GAMES
from memory_search import MemorySearch
from opened_ale import OpenedAle

from envwire.atari.games.actions import NAMES, NOOP, RESET
from envwire.atari.games.expressions import evaluate
from envwire.atari.games.game import game_named, game_names, game_of
from envwire.atari.games.menu import select_mode
from envwire.atari.games.roms import bundled_roms

SOFT_RESET_FRAMES = 4
# Between them, these have every kind of menu step, and counters that depend on the mode.
MENU_SAMPLE = {"adventure": 1, "double_dunk": 6, "pong": 1, "video_checkers": 11, "video_cube": 201}


@pytest.fixture(scope="module", params=game_names())
def opened(request):
    return OpenedAle(game_named(request.param))


def test_every_bundled_rom_is_found_by_its_digest():
    assert game_names() == list(bundled_roms())
    for name, path in bundled_roms().items():
        assert game_of(hashlib.md5(path.read_bytes()).hexdigest()).name == name
    assert game_of("0" * 32) is None
    assert game_of("") is None


def test_choices_are_ales(opened):
    game, ale = opened.game, opened.ale
    assert game.actions == tuple(action.value for action in ale.getMinimalActionSet())
    assert [NAMES[code] for code in range(18) if game.played_as(code) == code] == [
        action.name for action in ale.getLegalActionSet()
    ]
    assert game.modes == tuple(ale.getAvailableModes())
    assert game.default_mode == ale.cloneState().getCurrentMode()
    assert game.difficulties == tuple(ale.getAvailableDifficulties())


def test_machine_is_ales(opened):
    game, state = opened.game, opened.state()
    assert (game.height, 160) == tuple(opened.ale.getScreenDims())
    assert re.search(rb"Cartridge" + game.cartridge.name.encode() + rb"(?!SC)", state)
    began, top = struct.unpack_from("<2i", state, state.index(b"TIA") + 3)
    assert top - began == 228 * game.first_line
    assert game.paddle_max == struct.unpack("<i", state[-4:])[0]
    opened.play_uncounted(NAMES.index("LEFT"))
    assert game.uses_paddles == (opened.state()[:4] != state[:4])


def test_rules_are_ales_whatever_the_ram_holds(opened):
    game, rules, rng = opened.game, opened.game.rules, random.Random(0)
    search = MemorySearch(game, rng)
    modes = game.modes if ALL_GAMES else game.modes[:1]
    for mode in modes:
        if ALL_GAMES:
            restart(opened, mode)
        frames_left = 20_000 // len(modes) if ALL_GAMES else 300 + search.hinted_frames
        # ALE's rules forget their cube at a reset, until the menu that this test skips sets it.
        start = rules.start(0 if game.name == "video_cube" else mode)
        while frames_left > 0:
            frames_left -= play_memories(opened, search, start, rng)
    if ALL_GAMES:
        assert not search.unseen, f"{len(search.unseen)} of {search.outcomes} outcomes never came"


def restart(opened, mode):
    """Start a game from a new console's state, since a menu may hang on random RAM."""
    if not hasattr(opened, "loaded"):
        opened.loaded = opened.ale.cloneState()
    opened.ale.restoreState(opened.loaded)
    opened.ale.setMode(mode)
    opened.ale.reset_game()


def play_memories(opened, search, counters, rng):
    """Run both sets of rules from a reset to some time after the game's end. Count the frames."""
    rules = opened.game.rules
    opened.reset_rules()
    for frame in range(1, 200):
        memory = search.next_memory()
        opened.set_memory(memory)
        opened.run_rules()
        before, counters = counters, rules.after_frame(counters, memory)
        if frame >= SOFT_RESET_FRAMES:  # Until then a reset is still going on, and no one can look.
            search.note(before)
            opened.assert_rules_agree(counters)
            if counters["over"] and rng.random() < 0.1:
                break
    return frame


class OurRules:
    """A `Console` with ALE's chips and our counters."""

    def __init__(self, game):
        self.game, self.chips, self.counters = game, OpenedAle(game), game.rules.start(0)
        self.memory, self.random_word = self.chips.memory, self.chips.random_word

    def reset(self, mode):
        self.chips.reset_hardware()
        for _ in range(60):
            self.play_uncounted(NOOP)
        self.soft_reset()
        self.chips.reset_rules()
        self.counters = self.game.rules.start(mode)
        select_mode(self.game.menu, mode, self)
        self.soft_reset()
        for action in self.game.opening:
            self.play_uncounted(action)

    def play_uncounted(self, action):
        self.chips.play_uncounted(action)
        self.run_rules()

    def press_select(self, frames):
        self.chips.press_select(frames)
        self.run_rules()

    def soft_reset(self):
        for _ in range(SOFT_RESET_FRAMES):
            self.play_uncounted(RESET)

    def act(self, action):
        was_over = evaluate(self.game.rules.over, (), self.counters)
        self.chips.ale.act(self.game.played_as(action))
        if not was_over:
            self.run_rules()

    def run_rules(self):
        self.counters = self.game.rules.after_frame(self.counters, self.memory())


def without_rules(opened):
    state = opened.state()
    return state[: -12 - 4 * len(opened.game.rules.saved)], opened.state(True)[len(state) - 12 :]


@pytest.mark.parametrize("name", game_names() if ALL_GAMES else MENU_SAMPLE)
def test_resets_and_random_play_are_ales(name):
    game, rng = game_named(name), random.Random(0)
    ours, theirs = OurRules(game), OpenedAle(game)
    modes = game.modes if ALL_GAMES else [MENU_SAMPLE[name]]
    for mode in modes:
        difficulty = rng.choice(game.difficulties)
        for ale in (ours.chips.ale, theirs.ale):
            ale.setMode(mode)
            ale.setDifficulty(difficulty)
        frames_left = max(200, 3000 // len(modes)) if ALL_GAMES else 50
        while frames_left > 0:
            ours.reset(mode)
            theirs.ale.reset_game()
            assert without_rules(ours.chips) == without_rules(theirs), f"mode {mode}"
            theirs.assert_rules_agree(ours.counters)
            while (frames_left := frames_left - 1) > 0 and not theirs.ale.game_over():
                action = rng.randrange(18)
                ours.act(action)
                assert theirs.ale.act(action) == ours.counters["reward"]
                theirs.assert_rules_agree(ours.counters)
            frames_left -= 50  # Some modes are over as soon as they begin.
