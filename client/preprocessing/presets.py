"""The Atari settings, and the presets: named sets of values for them.

docs/pool.md#presets explains each setting.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

from envwire.client.state import formats
from envwire.protocol import checks, reduction
from envwire.protocol import messages as m
from envwire.protocol.errors import UsageError, UsageTypeError

INFO_KEYS = ("ram", "screen", "frame_actions")  # Optional fields of a row, and entries of `info`.


@dataclass(frozen=True, slots=True, kw_only=True)
class AtariSettings:
    """Validated settings. The defaults are Machado et al. (2018), as in ALE v5 and Dopamine."""

    frame_skip: int = 4
    max_pool: bool = True
    frame_stack: int = 4
    stack_padding: str = "first"
    sticky_p: float = 0.25
    sticky_per: str = "frame"
    noop_min: int = 1
    noop_max: int = 0
    fire_on_reset: bool | str = False
    life_loss: str = "ignore"
    reward_clip: bool = False
    max_episode_frames: int | None = 108_000
    count_prologue: bool = True
    full_action_space: bool = False
    continuous: bool = False
    continuous_action_threshold: float = 0.5
    obs_type: str = "pixels"
    screen_size: tuple[int, int] | None = (84, 84)
    screen_rows: int | None = None
    grayscale: bool = True
    gray: str = "ale"
    resize: str = "area"
    obs_dtype: str = "uint8"
    mode: int | None = None
    difficulty: int | None = None
    info_keys: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        def validate(name: str, check: Any, *bounds: Any, optional: bool = False) -> None:
            if not (optional and getattr(self, name) is None):
                object.__setattr__(self, name, check(name, getattr(self, name), *bounds))

        validate("frame_skip", checks.count, 1, 64)
        validate("frame_stack", checks.count, 1, 64)
        validate("stack_padding", checks.choice, ("first", "zero"))
        validate("sticky_p", checks.number, 0, 1)
        validate("sticky_per", checks.choice, ("frame", "step"))
        validate("noop_max", checks.count, 0, 512)
        validate("noop_min", checks.count, 0, max(self.noop_max, 1))
        if self.fire_on_reset not in ("frame", "first"):
            validate("fire_on_reset", checks.flag)
        validate("life_loss", checks.choice, ("ignore", "restart", "continue", "resume", "stop"))
        for flag in (field.name for field in dataclasses.fields(self) if field.type == "bool"):
            validate(flag, checks.flag)
        validate("continuous_action_threshold", checks.number, 0, 1)
        validate("max_episode_frames", checks.count, 1, 2**62, optional=True)
        validate("obs_type", checks.choice, ("pixels", "ram"))
        validate("screen_size", _size, optional=True)
        validate("screen_rows", checks.count, 1, reduction.MAX_SIDE, optional=True)
        validate("gray", checks.choice, [color for color in reduction.COLORS if color != "rgb"])
        validate("resize", checks.choice, reduction.RESIZES)
        validate("obs_dtype", checks.choice, reduction.DTYPES)
        validate("mode", checks.count, 0, 255, optional=True)
        validate("difficulty", checks.count, 0, 255, optional=True)
        validate("info_keys", _info_keys)
        reduction.Reduction(**self.reduction)

    @property
    def noop_choices(self) -> int:
        """How many different no-op counts a reset can draw."""
        return self.noop_max - self.noop_min + 1

    @property
    def most_frames(self) -> int:
        """The most frames that a step or a reset's no-ops and presses can have."""
        presses = 2 * self.frame_skip if self.fire_on_reset else 0
        return max(self.frame_skip, self.noop_max) + presses

    @property
    def restarts_at_life(self) -> bool:
        """Whether the reset after a lost life starts a new game."""
        return self.life_loss in ("restart", "stop")

    @property
    def conventions(self) -> list[str]:
        """The names of the non-default stepping rules that the Open request asks a worker for."""
        wanted = {
            m.UNPOOLED: not self.max_pool,
            m.STOP_AT_LIFE: self.life_loss == "stop",
            m.CAP_AFTER_PROLOGUE: not self.count_prologue,
            m.STRENGTHS: self.continuous,
        }
        return [name for name, is_wanted in wanted.items() if is_wanted]

    def stored(self, screen_height: int) -> dict[str, Any]:
        """Return the settings to store in a snapshot of a game with this screen height.

        `screen_rows` is stored as None unless it crops this game's screen, so that settings with
        equal results compare as equal.
        """
        rows = self.obs_type == "pixels" and self.screen_size and self.screen_rows
        stored = {name: getattr(self, name) for name in formats.ATARI_SETTINGS}
        for name, usual in formats.ADDED_SETTINGS.items():
            if getattr(self, name) != usual:
                stored[name] = getattr(self, name)
        return stored if rows and rows < screen_height else stored | {"screen_rows": None}

    @property
    def reduction(self) -> dict[str, Any]:
        """The keywords of the `Reduction` that turns screens into an observation's frame."""
        color = self.gray if self.grayscale else "rgb"
        size = self.screen_size and list(self.screen_size)
        keys = {"size": size, "color": color, "resize": self.resize, "dtype": self.obs_dtype}
        return keys if self.screen_rows is None else keys | {"rows": self.screen_rows}


PRESETS: dict[str, dict[str, Any]] = {
    "machado": {},
    "thrust": {
        "sticky_per": "step",
        "life_loss": "restart",
        "gray": "luma",
        "resize": "bilinear",
        "obs_dtype": "float32",
        "max_episode_frames": None,
    },
    "envpool": {"sticky_p": 0.0, "noop_max": 30, "fire_on_reset": "frame", "screen_rows": 210},
    "sb3": {
        "sticky_p": 0.0,
        "noop_max": 30,
        "fire_on_reset": True,
        "life_loss": "continue",
        "reward_clip": True,
        "gray": "opencv",
        "stack_padding": "zero",
    },
    "ale": {
        "sticky_p": 0.0,
        "noop_min": 0,
        "noop_max": 29,
        "fire_on_reset": "first",
        "reward_clip": True,
        "count_prologue": False,
        "stack_padding": "zero",
    },
    "dopamine": {"reward_clip": True, "count_prologue": False, "stack_padding": "zero"},
    "atari100k": {"sticky_p": 0.0, "noop_max": 30, "life_loss": "continue", "reward_clip": True},
    "dreamerv3": {
        "sticky_p": 0.0,
        "noop_min": 0,
        "noop_max": 30,
        "count_prologue": False,
        "frame_stack": 1,
        "screen_size": (64, 64),
        "grayscale": False,
        "resize": "pillow",
    },
}
FIELDS = tuple(field.name for field in dataclasses.fields(AtariSettings))


def atari_settings(preset: str, options: dict[str, Any]) -> AtariSettings:
    """Return a preset's settings, overridden by `options`."""
    return AtariSettings(**PRESETS[checks.choice("preset", preset, PRESETS)] | options)


def plays_atari(config: dict[str, Any]) -> bool:
    """Return whether the pool with this `config` holds Atari envs: games or their mock."""
    return config["preset"] is not None


def _size(name: str, value: Any) -> tuple[int, int]:
    sides = value if isinstance(value, list | tuple) else (value, value)
    if len(sides) != 2:
        raise UsageError(f"{name} must be (height, width), one side, or None; not {value!r:.80}.")
    height, width = (checks.count(name, side, 1, reduction.MAX_SIDE) for side in sides)
    return height, width


def _info_keys(name: str, value: Any) -> tuple[str, ...]:
    keys = value.replace(",", " ").split() if isinstance(value, str) else value
    if not isinstance(keys, list | tuple | set):
        raise UsageTypeError(f"{name} must be a tuple such as ('ram',), not {value!r:.80}.")
    return tuple(sorted({checks.choice(name, key, INFO_KEYS) for key in keys}))
