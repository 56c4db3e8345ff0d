"""Maps agents' Atari actions to ALE codes. The games of one pool may have different action sets.

An "action" is an index into a game's action set. A "code" is ALE's number for one of the 18
joystick inputs, and means the same in every game.
"""

from __future__ import annotations

import numpy as np
from gymnasium import spaces as gym_spaces

from envwire.client.preprocessing.presets import AtariSettings
from envwire.protocol import messages as m

NOOP, FIRE = 0, 1
CODES = len(m.ACTION_MEANINGS)
# A continuous action: the joystick's distance from the centre, its angle, and the fire button.
CONTINUOUS_SPACE = gym_spaces.Box(
    np.array([0, -np.pi, 0], np.float32), np.array([1, np.pi, 1], np.float32)
)
# The ALE code for each horizontal position, vertical position and button state.
_BY_POSITION = np.array(
    [
        m.ACTION_MEANINGS.index(height + side + button or "NOOP")
        for side in ("LEFT", "", "RIGHT")
        for height in ("DOWN", "", "UP")
        for button in ("", "FIRE")
    ],
    np.uint8,
).reshape(3, 3, 2)


class ActionSet:
    """One game's actions, and the inputs that `fire_on_reset` makes its reset play.

    Attributes:
        codes: The ALE code of each action.
        meanings: The name of each action.
        presses: The ALE codes, one per frame, that a reset plays besides its no-ops.
        noops_saved: How many of the reset's no-ops those presses replace: 0 or 1.
    """

    def __init__(self, codes: tuple[int, ...], atari: AtariSettings) -> None:
        self.codes, self.meanings = codes, [m.ACTION_MEANINGS[code] for code in codes]
        self.presses: list[int] = []
        self.noops_saved = int(atari.fire_on_reset in ("frame", "first") and FIRE in codes)
        if self.noops_saved:  # As in EnvPool, and in ALE's vector env.
            self.presses = [FIRE]
        elif atari.fire_on_reset is True and codes[1:2] == (FIRE,):  # As in Baselines.
            self.presses = np.repeat(codes[1:3], atari.frame_skip).tolist()


class ActionSets:
    """The action sets of all envs of a pool, as lookup tables.

    Attributes:
        distinct: The different action sets.
        number: For each slot, the index of its action set in `distinct`.
        codes: `codes[set, action]` is an ALE code. An action beyond the set's size is NOOP.
        actions: The inverse: `actions[set, code]` is an action, or -1 if the set lacks the code.
        mask: `mask[slot, action]` is whether that env has the action.
    """

    def __init__(self, envs: list[m.Description], atari: AtariSettings) -> None:
        full = tuple(range(CODES)) if atari.full_action_space or atari.continuous else None
        by_env = [full or tuple(each.console.actions) for each in envs if each.console]
        numbers = {codes: number for number, codes in enumerate(dict.fromkeys(by_env))}
        self.distinct = [ActionSet(codes, atari) for codes in numbers]
        self.number = np.array([numbers[codes] for codes in by_env], np.int64)
        self.codes = np.full((len(numbers), CODES), NOOP, np.uint8)
        self.actions = np.full((len(numbers), CODES), -1, np.int8)
        for codes, number in numbers.items():
            self.codes[number, : len(codes)] = codes
            self.actions[number, list(codes)] = range(len(codes))
        sizes = np.array([*map(len, by_env)])
        self.mask = np.arange(sizes.max()) < sizes[:, None]

    def of(self, slot: int) -> ActionSet:
        return self.distinct[int(self.number[slot])]


def read_continuous(actions: np.ndarray, threshold: float) -> list[np.ndarray]:
    """Convert continuous actions to two arrays: ALE codes, and paddle strengths.

    The arithmetic is in float32, so that values near the threshold fall on the same side as in ALE.
    """
    radius, angle, button = np.moveaxis(np.nan_to_num(actions.astype(np.float32)), -1, 0)
    across, up = (
        1 + (x > threshold).astype(np.intp) - (x < -threshold)
        for x in (radius * np.cos(angle), radius * np.sin(angle))
    )
    codes = _BY_POSITION[across, up, (button > threshold).astype(np.intp)]
    return [codes, np.minimum(np.abs(radius), m.MAX_STRENGTH)]
