"""The mock: a scripted Atari env for tests, with no emulator. docs/testing.md has its options."""

from __future__ import annotations

import dataclasses
import struct
import zlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from envwire.protocol import checks, limits, values
from envwire.protocol.errors import SnapshotError, UsageError, UsageTypeError
from envwire.protocol.messages import EnvSpec, Open, Reset
from envwire.protocol.reduction import MAX_SIDE
from envwire.workers.backends import names
from envwire.workers.backends.atari_backend import AtariBackend

_FAULTS = ("raise", "hang", "crash", "garbage")
_MOMENTS = ("step", "reset", "clone", "restore")
# b"mock", games, steps, frames, and the last step's codes with their count.
_STATE = struct.Struct("<4sQQQB64s")


class ScriptedFault(BaseException):
    """Tells the worker loop to hang, crash or send garbage.

    It is a BaseException so that EnvGroup does not catch it as an ordinary error of the env.
    """


@dataclass(frozen=True, slots=True, kw_only=True)
class _Fault:
    """One scripted fault of this `kind`. It happens in call number `at` of the method `during`.

    `envs` and `generations` list the envs and the worker generations to which the fault applies.
    None means all.
    """

    kind: str
    at: int = 1
    during: str = "step"
    envs: list[int] | None = None
    generations: list[int] | None = dataclasses.field(default_factory=lambda: [0])

    def __post_init__(self) -> None:
        checks.choice("A fault's kind", self.kind, _FAULTS)
        checks.choice("A fault's 'during'", self.during, _MOMENTS)
        checks.integer("A fault's step", self.at, 1, 2**62)
        for name in ("envs", "generations"):
            if getattr(self, name) is not None:
                for each in as_list(name, getattr(self, name)):
                    checks.integer(f"A fault's {name}", each, 0, 2**62)


class _MockGame:
    """Implements the `Emulator` interface by following the script in its arguments."""

    def __init__(
        self,
        episode_length: int = 100,
        rewards: Any = 1.0,
        lives: Any = 0,
        frames: Any = None,
        num_actions: int = 6,
        echo: bool = False,
    ) -> None:
        self._length = checks.integer("episode_length", episode_length, 1, 2**62)
        rewards = as_list("rewards", rewards)
        self._rewards = [checks.number("rewards", each, -1e30, 1e30) for each in rewards]
        self._lives = [checks.integer("lives", n, 0, 255) for n in as_list("lives", lives)]
        self._pictures = None if frames is None else _checked_frames(frames)
        self._echo = checks.flag("echo", echo)
        self.minimal_actions = tuple(range(checks.integer("num_actions", num_actions, 1, 18)))
        height, width = (210, 160) if self._pictures is None else self._pictures.shape[1:]
        self.screen_shape = (height, width)
        self.gray_palette = np.arange(256, dtype=np.uint8)
        self.rgb_palette = np.repeat(self.gray_palette[:, None], 3, axis=1)
        script = (self._length, self._rewards, self._lives, self._pictures, self._echo)
        self.identity = f"mock:{zlib.crc32(values.to_blob(script)):08x}"
        self.counting = False  # False during a reset's prologue, which does not advance the script.
        self.steps = self._games = self._frames = 0
        self._last_codes = b""

    def restart(self, fresh: bool) -> None:
        self._games = 0 if fresh else self._games + 1
        self.steps = self._frames = 0
        self._last_codes = b""

    def play(
        self, codes: bytes, screens: np.ndarray, strength: float = 1.0
    ) -> tuple[float, int, bool]:
        reward = 0.0
        if self.counting:
            reward = codes[-1] if self._echo else self._rewards[self.steps % len(self._rewards)]
            self.steps += 1
        self._frames += len(codes)
        self._last_codes = codes[-64:]
        self.screen(screens[1])
        screens[0] = screens[1]
        return reward, len(codes), self.steps >= self._length

    def screen(self, out: np.ndarray) -> None:
        if self._pictures is not None:
            out[:] = self._pictures[self.steps % len(self._pictures)]
            return
        out[:70] = self.steps % 256
        out[70:140] = 10 * self._last_codes[-1] if self._last_codes else 0
        out[140:] = self._games % 256

    def ram(self, out: np.ndarray) -> None:
        counts = struct.pack("<3Q", self._games, self.steps, self._frames)
        content = self._last_codes.ljust(64, b"\xff") + counts.ljust(64, b"\0")
        out[:] = np.frombuffer(content, np.uint8)

    def frame_number(self) -> int:
        return self._frames

    def set_ram(self, values: Mapping[int, int]) -> None:
        raise UsageError("The mock's RAM follows from its script, and cannot be set.")

    hold_ram = set_ram

    def lives(self) -> int:
        return self._lives[min(self.steps, len(self._lives) - 1)]

    def clone(self) -> bytes:
        counts = (self._games, self.steps, self._frames)
        return _STATE.pack(b"mock", *counts, len(self._last_codes), self._last_codes)

    def restore(self, state: bytes) -> None:
        if len(state) != _STATE.size or not state.startswith(b"mock"):
            raise SnapshotError("This is no state of a mock. Use what CloneState returned.")
        _, self._games, self.steps, self._frames, count, codes = _STATE.unpack(state)
        self._last_codes = codes[:count]


class MockBackend(AtariBackend):
    """The mock's back end, which adds the scripted faults."""

    def __init__(self, spec: EnvSpec, request: Open, generation: int) -> None:
        options = spec.options
        checks.keywords("The mock", options, names.MOCK_OPTIONS)
        script = {name: options[name] for name in names.MOCK_SCRIPT if name in options}
        self._mock = _MockGame(**script)
        self._faults = FaultScript(spec, generation)
        super().__init__(self._mock, "mock", self._mock.identity, request)

    def reset(self, request: Reset, position: int) -> None:
        self._trigger("reset")
        self._mock.counting = False
        super().reset(request, position)

    def _play_frame_by_frame(
        self, codes: bytes, strengths: np.ndarray | None
    ) -> tuple[float, int, bool]:
        return self._play(codes)  # The mock has no paddle, and its script counts whole steps.

    def step(self, action: Any) -> None:
        self._trigger("step")
        self._mock.counting = True
        super().step(action)

    def clone(self) -> bytes:
        self._trigger("clone")
        return super().clone()

    def restore(self, state: bytes, seed: int | None) -> None:
        self._trigger("restore")
        super().restore(state, seed)

    def _trigger(self, moment: str) -> None:
        self._faults.trigger(moment, self._mock.steps)


class FaultScript:
    """The scripted faults that apply to one env in one generation of its worker.

    Steps are counted within the episode. Resets, clones and restores are counted since the env was
    built.
    """

    def __init__(self, spec: EnvSpec, generation: int) -> None:
        self._faults = [
            fault
            for fault in _read_faults(spec.options)
            if (fault.envs is None or spec.index in as_list("envs", fault.envs))
            and (fault.generations is None or generation in as_list("", fault.generations))
        ]
        self._calls: Counter[str] = Counter()

    def trigger(self, moment: str, steps: int) -> None:
        """Raise any fault that is due at this "step", "reset", "clone" or "restore".

        `steps` is the number of steps already played in the episode.
        """
        self._calls[moment] += 1
        count = steps + 1 if moment == "step" else self._calls[moment]
        for fault in self._faults:
            if (fault.during, fault.at) == (moment, count):
                if fault.kind == "raise":
                    raise RuntimeError(f"scripted fault in {moment} {count}")
                raise ScriptedFault(fault.kind)


def check_script(options: dict[str, Any]) -> None:
    """Limit the length of array options. They become lists, which take forty times the memory."""
    for name, value in options.items():
        if name != "frames" and isinstance(value, np.ndarray):
            what = f"The length of {name!r:.40}"
            checks.integer(what, value.size, 0, limits.MAX_CONTAINER_LENGTH)


def _read_faults(options: dict[str, Any]) -> list[_Fault]:
    envs, listed = options.get("fault_envs"), options.get("faults")
    faults = [
        _Fault(kind=kind, at=checks.integer(f"{kind}_at", at, 1, 2**62), envs=envs)
        for kind in _FAULTS
        if (at := options.get(f"{kind}_at")) is not None
    ]
    if envs is not None and not faults:
        raise UsageError(
            "fault_envs goes with raise_at, hang_at, crash_at or garbage_at. In faults, give each "
            "its own 'envs'."
        )
    for fault in listed if isinstance(listed, list | tuple) else [listed] * (listed is not None):
        if not isinstance(fault, dict) or "kind" not in fault:
            raise UsageTypeError("Each of faults is a dict such as {'kind': 'hang', 'at': 3}.")
        checks.keywords("A fault", fault, [field.name for field in dataclasses.fields(_Fault)])
        faults.append(_Fault(**fault))
    return faults


def as_list(name: str, value: Any) -> list[Any]:
    """Return an option that is a single value, a sequence or an array as a non-empty list."""
    value = value.tolist() if isinstance(value, np.ndarray) else value
    items = list(value) if isinstance(value, list | tuple) else [value]
    if not items:
        raise UsageError(f"{name} is empty. Give at least one value, or leave it out.")
    return items


def _checked_frames(frames: Any) -> np.ndarray:
    try:
        pictures = np.array(frames)
    except ValueError:
        pictures = np.empty(0)
    fits = pictures.ndim == 3 and pictures.size and max(pictures.shape[1:]) <= MAX_SIDE
    if not (fits and pictures.dtype.kind in "iu" and 0 <= pictures.min() <= pictures.max() < 256):
        raise UsageError(
            "frames must be integer gray levels from 0 to 255, shaped (steps, height, width), "
            f"with sides up to {MAX_SIDE}."
        )
    return pictures.astype(np.uint8)
