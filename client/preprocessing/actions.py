"""Encodes agents' actions for workers: unchanged, or for Atari as a sticky ALE code per frame."""

from __future__ import annotations

import copy
from collections.abc import Callable

import numpy as np
from gymnasium import spaces as gym_spaces

from envwire.client.preprocessing.action_sets import (
    CODES,
    CONTINUOUS_SPACE,
    NOOP,
    ActionSets,
    read_continuous,
)
from envwire.client.preprocessing.presets import AtariSettings
from envwire.client.preprocessing.stickiness import Stickiness
from envwire.client.state import rng
from envwire.client.state.env_state import Arrays, EnvState, Index
from envwire.protocol import messages as m
from envwire.protocol import spaces
from envwire.protocol.errors import UsageError


class Actions:
    """The base class, used as it is for envs other than Atari: passes actions on unchanged.

    Actions are lists with one array for each leaf (innermost space) of the action space. `at`
    selects the envs. The encoders return new arrays, because the recovery journal keeps them, and
    the caller may overwrite its own.
    """

    meanings: list[str] | None = None
    sets: ActionSets | None = None
    takes_reset_options = True

    def __init__(self, space: spaces.Space) -> None:
        self.space = space  # The action space of one agent.

    def encode(self, at: Index, actions: list[np.ndarray]) -> list[np.ndarray]:
        """Return the arrays of a Step request, given actions shaped `(envs, ...)`."""
        return [leaf.copy() for leaf in actions]

    def for_tasks(self, at: Index, actions: list[np.ndarray]) -> list[np.ndarray]:
        """Return the actions as the compiled pipeline's `prepare` takes them. It copies them."""
        return actions

    def prepare_reset(self, at: np.ndarray, request: m.Reset, same_game: np.ndarray) -> None:
        """Add to a Reset request the frames to play before the first observation.

        `same_game` marks the envs that continue their game after a lost life.
        """

    def after_step(self, at: Index) -> None:
        """Update the state of envs that have played a step."""

    def after_reset(self, at: np.ndarray) -> None:
        """Update the state of envs that have been reset."""

    def after_idle(self, at: np.ndarray) -> None:
        """Update the state of envs that were asked to step, but played nothing."""

    def transition_info(self) -> dict[str, np.ndarray]:
        """Return this part's `info` entries about the latest step, as whole-pool arrays."""
        return {}


class _AtariActions(Actions):
    """The base class for Atari envs, which has the action sets and builds a reset's prologue.

    The prologue is the frames of no-ops and FIRE that a reset plays before its first observation.
    """

    takes_reset_options = False
    sets: ActionSets

    def __init__(self, state: EnvState, envs: list[m.Description], atari: AtariSettings) -> None:
        self.sets = sets = ActionSets(envs, atari)
        super().__init__(gym_spaces.Discrete(sets.mask.shape[1]))
        self.meanings = sets.of(0).meanings if len(sets.distinct) == 1 else None
        self._stream, self.atari = state.stream, atari
        self.sticky = Stickiness(atari.sticky_p, atari.sticky_per, atari.frame_skip)
        # For an adapter that must match another library's random draws. Snapshots hold neither.
        # This returns an env's prologue, in place of the usual one. It needs resets as requests.
        self.prologue_of: Callable[[int], list[int]] | None = None
        # How many frames of each env's next step are sticky. -1 means that this is drawn as usual.
        self.planned_sticks = np.full(state.count, -1, np.int64)
        # Whether the reset after a lost life plays one step of NOOP, as Baselines does, instead of
        # a random number of no-ops.
        self.idles_after_life = atari.fire_on_reset != "frame" and atari.life_loss != "resume"

    def prepare_reset(self, at: np.ndarray, request: m.Reset, same_game: np.ndarray) -> None:
        atari, drawn = self.atari, np.zeros(len(at), np.int64)
        if atari.noop_max:
            drawn[:] = rng.peek(self._stream[at], 1)[:, 0] % np.uint64(atari.noop_choices)
            drawn += atari.noop_min
            self._stream[at] += rng.stride(1)
        prologues, request.keep_game = [], same_game.tolist()
        sets = [*map(self.sets.of, at.tolist())]
        for own, count, continues in zip(sets, drawn.tolist(), request.keep_game, strict=True):
            idles = continues and self.idles_after_life
            noops = [NOOP] * (atari.frame_skip if idles else count - own.noops_saved)
            first = atari.fire_on_reset == "first"
            prologues.append(own.presses + noops if first else noops + own.presses)
        if self.prologue_of is not None:
            prologues = [*map(self.prologue_of, at.tolist())]
        if self.idles_after_life:
            presses = [bool(own.presses) and atari.fire_on_reset is True for own in sets]
            request.pool_prologue = (same_game | presses).tolist()
        if width := max(map(len, prologues)):
            request.prologue = np.full((len(at), width), m.NO_FRAME, np.uint8)
            for row, codes in zip(request.prologue, prologues, strict=True):
                row[: len(codes)] = codes


class StickyActions(_AtariActions):
    """Sticky actions for one-player Atari envs.

    `latest` has the fields of the workers' latest rows. Its "action" is the ALE code that each env
    played in its last frame, which the next step may repeat.
    """

    def __init__(
        self, state: EnvState, latest: Arrays, envs: list[m.Description], atari: AtariSettings
    ) -> None:
        super().__init__(state, envs, atari)
        self._latest, self._executed = latest, state.add("executed_action")
        # What a sticky frame repeats, for each array of a Step request.
        self._previous = [state.add("previous_action")]

    def _intended(self, at: Index, actions: np.ndarray) -> list[np.ndarray]:
        """Return what a frame plays if it does not stick: one entry per array of a Step."""
        return [self.sets.codes[self.sets.number[at], actions]]

    def encode(self, at: Index, actions: list[np.ndarray]) -> list[np.ndarray]:
        stuck, planned = self.sticky.next_step(self._stream[at]), self.planned_sticks[at, None]
        stuck = np.where(planned < 0, stuck, np.arange(stuck.shape[1]) < planned)
        pairs = zip(self._previous, self._intended(at, actions[0]), strict=True)
        return [np.where(stuck, previous[at, None], new[:, None]) for previous, new in pairs]

    def after_step(self, at: Index) -> None:
        self._stream[at] += self.sticky.stride
        self._previous[0][at] = code = self._latest["action"][at]
        self._executed[at] = self.sets.actions[self.sets.number[at], code % CODES]

    def after_reset(self, at: np.ndarray) -> None:
        for previous in self._previous:
            previous[at] = 0
        self.after_idle(at)

    def after_idle(self, at: np.ndarray) -> None:
        self._executed[at] = -1

    def transition_info(self) -> dict[str, np.ndarray]:
        return {"executed_action": self._executed}


class ContinuousActions(StickyActions):
    """Continuous Atari actions, each sent as an ALE code and a strength.

    The strength is the joystick's distance from the centre, and scales how far a paddle turns. A
    sticky frame repeats both.
    """

    def __init__(
        self, state: EnvState, latest: Arrays, envs: list[m.Description], atari: AtariSettings
    ) -> None:
        super().__init__(state, latest, envs, atari)
        self.space = copy.deepcopy(CONTINUOUS_SPACE)
        self._previous.append(state.add("strength"))

    def _intended(self, at: Index, actions: np.ndarray) -> list[np.ndarray]:
        return read_continuous(actions, self.atari.continuous_action_threshold)

    def for_tasks(self, at: Index, actions: list[np.ndarray]) -> list[np.ndarray]:
        codes, strengths = self._intended(at, actions[0])
        return [codes.astype(np.int32), strengths]

    def after_step(self, at: Index) -> None:
        super().after_step(at)
        self._previous[1][at] = self._latest["strength"][at]


class MultiAgentStickyActions(_AtariActions):
    """Sticky actions for multi-agent Atari envs, drawn independently for each seat.

    Actions are shaped `(envs, seats)`. So is `played`, the ALE code of each seat's last frame.
    """

    def __init__(
        self, state: EnvState, played: np.ndarray, envs: list[m.Description], atari: AtariSettings
    ) -> None:
        super().__init__(state, envs, atari)
        if len(self.sets.distinct) > 1:
            raise UsageError(
                f"The games {sorted({each.name for each in envs})} have different action sets. "
                "Pass full_action_space=True to mix them."
            )
        self._played, self._seats = played, played.shape[1]
        self._previous = state.add("seat_action", (self._seats,))

    def encode(self, at: Index, actions: list[np.ndarray]) -> list[np.ndarray]:
        previous = self._previous[at]
        own_streams = rng.peek(self._stream[at], self._seats).ravel()
        stuck = self.sticky.steps(own_streams, 1).reshape(*previous.shape, -1)
        return [np.where(stuck, previous[..., None], self.sets.codes[0, actions[0], None])]

    def for_tasks(self, at: Index, actions: list[np.ndarray]) -> list[np.ndarray]:
        return self.encode(at, actions)

    def after_step(self, at: Index) -> None:
        self._stream[at] += rng.stride(self._seats)
        self._previous[at] = self._played[at]

    def after_reset(self, at: np.ndarray) -> None:
        self._previous[at] = NOOP
