"""What workers are told to play: agents' own actions, or a console's ALE codes for each frame."""

from __future__ import annotations

import numpy as np
from gymnasium import spaces as gym_spaces

from envwire.client.preprocessing.presets import AtariSettings
from envwire.client.preprocessing.stickiness import Stickiness
from envwire.client.state import rng
from envwire.client.state.env_state import EnvState, Index
from envwire.protocol import messages as m
from envwire.protocol import spaces
from envwire.protocol.errors import UsageError

_NOOP, _FIRE = 0, 1


class Actions:
    """Passes actions on as they are. What it returns is the journal's, so never the caller's."""

    meanings: list[str] | None = None
    takes_reset_options = True

    def __init__(self, space: spaces.Space) -> None:
        self.space = space  # Of one agent.

    def encode(self, at: Index, actions: list[np.ndarray]) -> list[np.ndarray]:
        """Return the actions of a Step."""
        return [leaf.copy() for leaf in actions]

    def encode_rollout(self, at: Index, actions: list[np.ndarray]) -> list[np.ndarray]:
        """Likewise of a Rollout, from (steps, envs, ...) to (envs, steps, ...)."""
        return [leaf.swapaxes(0, 1).copy() for leaf in actions]

    def prepare_reset(self, at: np.ndarray, request: m.Reset, same_game: np.ndarray) -> None:
        """Add what is played before the first observation."""

    def after_step(self, at: Index) -> None:
        """Note what was played."""

    def after_reset(self, at: np.ndarray) -> None:
        """Forget it."""

    def after_idle(self, at: np.ndarray) -> None:
        """Note that nothing was."""

    def transition_info(self) -> dict[str, np.ndarray]:
        return {}


class _ConsoleActions(Actions):
    """The action set, and the no-ops and FIRE of a reset."""

    takes_reset_options = False

    def __init__(self, state: EnvState, envs: list[m.Description], atari: AtariSettings) -> None:
        codes = _action_codes(envs, atari.full_action_space)
        super().__init__(gym_spaces.Discrete(len(codes)))
        self.meanings = [m.ACTION_MEANINGS[code] for code in codes]
        self.codes = np.array(codes, np.uint8)
        self._stream, self.atari = state.stream, atari
        self.sticky = Stickiness(atari.sticky_p, atari.sticky_per, atari.frame_skip)
        self.presses: list[int] = []  # What a reset plays after its no-ops.
        self.noops_saved = int(atari.fire_on_reset == "frame" and _FIRE in codes)  # As in EnvPool.
        if self.noops_saved:
            self.presses = [_FIRE]
        elif atari.fire_on_reset is True and codes[1:2] == [_FIRE]:
            self.presses = self.codes[1:3].repeat(atari.frame_skip).tolist()  # As in Baselines.
        # One idle step leaves a lost life behind.
        self.idles_after_life = atari.fire_on_reset != "frame" and atari.life_loss != "resume"

    def prepare_reset(self, at: np.ndarray, request: m.Reset, same_game: np.ndarray) -> None:
        atari, noops, presses = self.atari, np.zeros(len(at), np.int64), self.presses
        if atari.noop_max:
            noops[:] = rng.peek(self._stream[at], 1)[:, 0] % np.uint64(atari.noop_max) + 1
            noops -= self.noops_saved
            self._stream[at] += rng.stride(1)
        if self.idles_after_life:
            noops[same_game] = atari.frame_skip
            request.pool_prologue = (same_game | bool(presses)).tolist()
        request.keep_game = same_game.tolist()
        if width := int(noops.max()) + len(presses):
            request.prologue = np.full((len(at), width), m.NO_FRAME, np.uint8)
            for row, count in zip(request.prologue, noops.tolist(), strict=True):
                row[: count + len(presses)] = [_NOOP] * count + presses


class StickyActions(_ConsoleActions):
    """One player's. `played` holds the code of each env's latest frame."""

    def __init__(
        self, state: EnvState, played: np.ndarray, envs: list[m.Description], atari: AtariSettings
    ) -> None:
        super().__init__(state, envs, atari)
        self._played = played
        self.of_code = np.full(256, -1, np.int64)  # From an ALE code back to an action.
        self.of_code[self.codes] = range(len(self.codes))
        self._previous, self._executed = state.add("previous_action"), state.add("executed_action")

    def encode(self, at: Index, actions: list[np.ndarray]) -> list[np.ndarray]:
        stuck = self.sticky.next_step(self._stream[at])
        return [np.where(stuck, self._previous[at, None], self.codes.take(actions[0])[:, None])]

    def encode_rollout(self, at: Index, actions: list[np.ndarray]) -> list[np.ndarray]:
        """The draws are used up later, by `after_step`, for the steps that were really played."""
        previous, windows = self._previous[at, None], []
        draws = self.sticky.steps(self._stream[at], len(actions[0]))
        for stuck, chosen in zip(draws, self.codes.take(actions[0]), strict=True):
            windows.append(np.where(stuck, previous, chosen[:, None]))
            previous = windows[-1][:, -1:]
        return [np.stack(windows, axis=1)]

    def after_step(self, at: Index) -> None:
        self._stream[at] += self.sticky.stride
        self._previous[at] = code = self._played[at]
        self._executed[at] = self.of_code.take(code)

    def after_reset(self, at: np.ndarray) -> None:
        self._previous[at] = _NOOP
        self.after_idle(at)

    def after_idle(self, at: np.ndarray) -> None:
        self._executed[at] = -1

    def transition_info(self) -> dict[str, np.ndarray]:
        return {"executed_action": self._executed}


class StickySeatActions(_ConsoleActions):
    """Several players', each sticking by itself. Actions and `played` have a seat axis."""

    def __init__(
        self, state: EnvState, played: np.ndarray, envs: list[m.Description], atari: AtariSettings
    ) -> None:
        super().__init__(state, envs, atari)
        self._played, self._seats = played, played.shape[1]
        self._previous = state.add("seat_action", (self._seats,))

    def encode(self, at: Index, actions: list[np.ndarray]) -> list[np.ndarray]:
        previous = self._previous[at]
        own_streams = rng.peek(self._stream[at], self._seats).ravel()
        stuck = self.sticky.steps(own_streams, 1).reshape(*previous.shape, -1)
        return [np.where(stuck, previous[..., None], self.codes.take(actions[0])[..., None])]

    def after_step(self, at: Index) -> None:
        self._stream[at] += rng.stride(self._seats)
        self._previous[at] = self._played[at]

    def after_reset(self, at: np.ndarray) -> None:
        self._previous[at] = _NOOP


def _action_codes(envs: list[m.Description], full: bool) -> list[int]:
    sets = {tuple(each.console.actions): each.name for each in envs if each.console}
    if full:
        return list(range(len(m.ACTION_MEANINGS)))
    if len(sets) > 1:
        raise UsageError(
            f"The games {sorted(sets.values())} have different action sets. Pass "
            "full_action_space=True to mix them."
        )
    return list(next(iter(sets)))
