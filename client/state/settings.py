"""The settings of `envwire.make` that apply to every kind of env, validated."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from gymnasium.vector import AutoresetMode

from envwire.client.state.layout import Layout
from envwire.protocol import checks, limits
from envwire.protocol.actions import ILLEGAL_ACTION_POLICIES
from envwire.protocol.errors import UsageTypeError
from envwire.protocol.messages import EMULATORS

_MAX_WAIT_S = 1e9


@dataclass(frozen=True, slots=True, kw_only=True)
class PoolSettings:
    """Checks and normalizes its fields on creation. `envwire.make` documents each of them."""

    num_envs: int
    batch_size: int | None = None
    envs_per_worker: int | str = 1
    preprocess_at: str | None = None
    transport: str = "auto"
    emulator: str = EMULATORS[0]
    autoreset_mode: AutoresetMode = AutoresetMode.NEXT_STEP
    illegal_action: str = "allow"
    layout: Layout = field(default_factory=Layout)
    copy: bool = True
    episode_flags: bool = False
    on_fault: str = "recover"
    fault_reward: float = 0.0
    max_restarts: int = 10
    step_timeout_s: float = 60.0
    connect_timeout_s: float = 10.0
    reconnect_timeout_s: float = 60.0
    close_timeout_s: float = 30.0

    def __post_init__(self) -> None:
        def validate(name: str, check: Any, *bounds: Any) -> None:
            object.__setattr__(self, name, check(name, getattr(self, name), *bounds))

        validate("num_envs", checks.count, 1, limits.MAX_ENVS_PER_POOL)
        if self.batch_size is not None:
            validate("batch_size", checks.count, 1, self.num_envs)
        if isinstance(self.envs_per_worker, str):
            validate("envs_per_worker", checks.choice, ["auto"])
        else:
            validate("envs_per_worker", checks.count, 1, limits.MAX_ENVS_PER_WORKER)
        if self.preprocess_at is not None:
            validate("preprocess_at", checks.choice, ("client", "worker"))
        validate("transport", checks.choice, ("auto", "zmq"))
        validate("emulator", checks.choice, EMULATORS)
        validate("autoreset_mode", lambda _, mode: autoreset_mode_of(mode))
        validate("illegal_action", checks.choice, ILLEGAL_ACTION_POLICIES)
        validate("copy", checks.flag)
        validate("episode_flags", checks.flag)
        validate("on_fault", checks.choice, ("recover", "truncate", "raise"))
        validate("fault_reward", checks.number, -1e30, 1e30)
        validate("max_restarts", checks.count, 0, 10**6)
        validate("step_timeout_s", checks.number, 0.001, _MAX_WAIT_S)
        validate("connect_timeout_s", checks.number, 0.001, _MAX_WAIT_S)
        validate("reconnect_timeout_s", checks.number, 0, _MAX_WAIT_S)
        validate("close_timeout_s", checks.number, 0, _MAX_WAIT_S)
        validate("layout", _layout)


def _layout(name: str, value: Any) -> Layout:
    if value is None:
        return Layout()
    if isinstance(value, Mapping):  # `pool.config` records a layout as a dict.
        checks.keywords(name, value, [each.name for each in fields(Layout)])
        return Layout(**value)
    if not isinstance(value, Layout):
        raise UsageTypeError(f"{name} must be an envwire.Layout, not {value!r:.80}.")
    return value


def autoreset_mode_of(value: AutoresetMode | str) -> AutoresetMode:
    if isinstance(value, AutoresetMode):
        return value
    modes = [mode.value for mode in AutoresetMode]
    return AutoresetMode(checks.choice("autoreset_mode", value, modes))
