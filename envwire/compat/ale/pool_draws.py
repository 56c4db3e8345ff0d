"""Makes a pool draw its no-ops and sticky actions as ALE's vector env does."""

from __future__ import annotations

import secrets

import numpy as np

from envwire.atari.console.states import rng
from envwire.atari.games.actions import NOOP
from envwire.atari.games.game import game_of
from envwire.client.preprocessing.actions import StickyActions
from envwire.client.stepping.core import PoolCore
from envwire.compat.ale.sticky import threshold_of

_WINDOW = 4096  # The number of frames whose sticky draws are made at once.
_JUST_RESET = -1


class PoolDraws:
    """ALE's two random generators for each env of a pool: one for no-ops, and one for sticking.

    Each frame that ALE plays takes one place in the second generator's sequence. An env's place
    therefore follows from the frame numbers that the pool reports.

    Attributes:
        prologue_frames: How many frames of FIRE and no-ops each env's latest reset has played.
    """

    def __init__(self, core: PoolCore) -> None:
        actions, count = core.pipeline.actions, core.count
        assert isinstance(actions, StickyActions)
        self._actions, atari = actions, actions.atari
        self._threshold = threshold_of(atari.sticky_p)
        self._frame_numbers = core.state.arrays["frame_number"]
        self._previous_actions = core.state.arrays["previous_action"]
        self._noop_rngs = [np.random.RandomState() for _ in range(count)]
        self._twisters = [np.random.MT19937() for _ in range(count)]
        # Whether each frame of the env's window sticks, and the place of its next frame there.
        self._sticks = np.zeros((count, _WINDOW + atari.most_frames), np.bool_)
        self._places, self._counted, self._last_codes = np.zeros((3, count), np.int64)
        self.prologue_frames = np.zeros(count, np.int64)
        # Some games' resets play actions in their menu, which take places too.
        game = game_of(core.engine.envs[0].identity.removeprefix("rom:"))
        self._menu_acts = sum(
            len(step.act) for step in (game.menu if game else ()) if not step.until
        )
        for env in range(count):
            self.seed(env, secrets.randbits(32))
        actions.prologue_of = self._prologue_of
        core.stepper.send_resets_as_requests()

    def seed(self, env: int, seed: int) -> None:
        """Seed both generators. ALE then loads the ROM again, which is one more reset."""
        self._noop_rngs[env].seed(seed)
        rng.advanced(rng.seeded(seed), 0, self._twisters[env])
        self._sticks[env] = self._draw(env, self._sticks.shape[1])
        self._places[env], self._counted[env] = self._menu_acts, _JUST_RESET

    def plan_step(self, envs: np.ndarray) -> None:
        """Tell the pool how many frames of these envs' next step are sticky."""
        if self._threshold:
            new = envs[self._counted[envs] == _JUST_RESET]
            self._previous_actions[new] = self._last_codes[new]
            self._catch_up(envs)
            self._actions.planned_sticks[envs] = self._stuck(envs, self._actions.atari.frame_skip)

    def _prologue_of(self, env: int) -> list[int]:
        """Return the action codes that a reset plays. A FIRE press replaces one of the no-ops."""
        envs, presses = np.array([env]), self._actions.sets.of(env).presses
        codes = presses + [NOOP] * (self._draw_noops(env) - len(presses))
        self._places[env] += self._menu_acts
        self._catch_up(envs)
        if presses and self._stuck(envs, 1)[0]:
            codes[0] = NOOP
        elif presses:  # FIRE stays pressed while the no-ops after it stick.
            held = 1 + self._stuck(envs, len(codes) - 1, skipped=1)[0]
            codes[:held] = presses * held
        self._places[env] += len(codes)
        self._counted[env], self._last_codes[env] = _JUST_RESET, codes[-1] if codes else NOOP
        self.prologue_frames[env] = len(codes)
        return codes

    def _catch_up(self, envs: np.ndarray) -> None:
        """Count the frames that these envs have played since the last call."""
        now, before = self._frame_numbers[envs], self._counted[envs]
        self._places[envs] += np.where(before == _JUST_RESET, 0, now - before)
        self._counted[envs] = now
        for env in envs[self._places[envs] >= _WINDOW].tolist():
            self._sticks[env] = np.append(self._sticks[env, _WINDOW:], self._draw(env, _WINDOW))
            self._places[env] -= _WINDOW

    def _stuck(self, envs: np.ndarray, frames: int, skipped: int = 0) -> np.ndarray:
        """Return how many of each env's next `frames` frames stick in a row."""
        places = self._places[envs, None] + np.arange(skipped, skipped + frames)
        in_a_row = np.logical_and.accumulate(self._sticks[envs[:, None], places], axis=1)
        return in_a_row.sum(axis=1)  # type: ignore[no-any-return]

    def _draw(self, env: int, frames: int) -> np.ndarray:
        draws = self._twisters[env].random_raw(rng.DRAWS_PER_FRAME * frames)
        return draws[:: rng.DRAWS_PER_FRAME] < self._threshold

    def _draw_noops(self, env: int) -> int:
        """ALE's build for Linux maps a twister's output to the range by Lemire's method."""
        choices, generator = self._actions.atari.noop_choices, self._noop_rngs[env]
        while True:
            high, low = divmod(int(generator.randint(2**32, dtype=np.uint32)) * choices, 2**32)
            if low >= 2**32 % choices:
                return high
