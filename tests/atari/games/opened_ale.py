"""ALE with its parts laid open, so that a test can run a game's rules or a reset piece by piece."""

import ctypes
import struct
from ctypes import CFUNCTYPE, c_float, c_int, c_size_t, c_uint32, c_void_p

from ale_py import ALEInterface, ALEState, LoggerMode

from envwire.atari.ale.ale_layout import symbol
from envwire.atari.ale.ale_memory import AleInternals, without_blend_tables
from envwire.atari.games.expressions import RAM_BYTES, evaluate
from envwire.atari.games.roms import bundled_roms

BOOLEANS = {True: struct.pack("<I", 0xFAB1FAB2), False: struct.pack("<I", 0xBAD1BAD2)}
SECOND_PLAYER_NOOP = 18
# Places in the method table of a game's rules.
RESET_METHOD, REWARD_METHOD, STEP_METHOD = 2, 5, 10


def pointer_at(address):
    return c_size_t.from_address(address).value


def call(name, owner, *arguments, result=None):
    """Call the method that the linker knows as `_ZN3ale` + `name`."""
    method = CFUNCTYPE(result, c_void_p, *map(type, arguments))(symbol("_ZN3ale" + name))
    return method(owner, *arguments)


class OpenedAle:
    def __init__(self, game):
        self.game = game
        ALEInterface.setLoggerMode(LoggerMode.Error)
        self.ale = ale = ALEInterface()
        ale.setFloat("repeat_action_probability", 0.0)
        ale.setInt("random_seed", 1)
        with without_blend_tables():
            ale.loadROM(bundled_roms()[game.name])
        self.internals = AleInternals(ale, game.name)
        interface = id(ale) + ctypes.c_int32.from_address(id(ale) + object.__basicsize__).value
        self._events = pointer_at(pointer_at(interface))
        self._rules, self._environment = pointer_at(interface + 16), pointer_at(interface + 24)
        self._system = self.internals.tia.system

    def state(self, with_generator=False):
        return self.ale.cloneState(include_rng=with_generator).serialize()

    def memory(self):
        ram = self.ale.getRAM().tobytes()
        if not self.game.cartridge.ram_bytes:
            return ram
        state = self.state()
        return ram + bytes(struct.unpack_from("<128i", state, self._cartridge_ram_at(state)))

    def set_memory(self, memory):
        if any(memory[RAM_BYTES:]) or any(self.memory()[RAM_BYTES:]):
            state = bytearray(self.state())
            struct.pack_into("<128i", state, self._cartridge_ram_at(state), *memory[RAM_BYTES:])
            self.ale.restoreState(ALEState(bytes(state)))
        for address, (old, new) in enumerate(
            zip(self.ale.getRAM().tobytes(), memory, strict=False)
        ):
            if old != new:
                self.ale.setRAM(address, new)

    def _cartridge_ram_at(self, state):
        name = b"Cartridge" + self.game.cartridge.name.encode()
        return state.rindex(name) + len(name) + 8  # After the bank and the RAM's size.

    def assert_rules_agree(self, counters):
        """Require that our counters give all that ALE reports, saves and leaves unsaved."""
        rules, ale = self.game.rules, self.ale
        ours = [evaluate(tree, (), counters) for tree in (rules.reward, rules.lives, rules.over)]
        theirs = [self._rules_method(REWARD_METHOD, c_int)(self._rules), ale.lives()]
        assert ours == [*theirs, ale.game_over()], (counters, self.memory().hex())

        saved = b"".join(
            BOOLEANS[bool(counters[name])] if is_bool else struct.pack("<i", counters[name])
            for name, is_bool in rules.saved
        )
        assert self.state()[:-12].endswith(saved), (counters, self.memory().hex())

        if not self.game.cartridge.has_dpc:  # There, what is unsaved belongs to the cartridge.
            unsaved = (struct.pack("<B" if b else "<i", counters[n]) for n, b in rules.unsaved)
            assert b"".join(unsaved) == self.internals.unsaved.tobytes(), counters

    def reset_rules(self):
        self._rules_method(RESET_METHOD, None)(self._rules)

    def run_rules(self):
        """Run the rules without a frame, in which the game could overwrite its RAM."""
        self._rules_method(STEP_METHOD, None, c_void_p)(self._rules, self._system)

    def _rules_method(self, place, result, *arguments):
        method = pointer_at(pointer_at(self._rules) + 8 * place)
        return CFUNCTYPE(result, c_void_p, *arguments)(method)

    def reset_hardware(self):
        """Zero the episode's frame number, center the paddles, and reset the chips."""
        get_state = CFUNCTYPE(c_void_p, c_void_p)(symbol("_ZNK3ale17StellaEnvironment8getStateEv"))
        state = get_state(self._environment)
        call("8ALEState23resetEpisodeFrameNumberEv", state)
        call("8ALEState12resetPaddlesEPNS_6stella5EventE", state, c_void_p(self._events))
        call("6stella6System5resetEv", self._system)

    def play_uncounted(self, action):
        players = c_int(action), c_int(SECOND_PLAYER_NOOP), c_float(1), c_float(1)
        name = "17StellaEnvironment7emulateENS_6ActionES1_ffm"
        call(name, self._environment, *players, c_size_t(1))

    def press_select(self, frames):
        call("17StellaEnvironment11pressSelectEm", self._environment, c_size_t(frames))

    def random_word(self):
        wrapper = ctypes.byref(c_void_p(self._environment))
        name = "24StellaEnvironmentWrapper17getEnvironmentRNGEv"
        return call("6stella6Random4nextEv", call(name, wrapper, result=c_void_p), result=c_uint32)
