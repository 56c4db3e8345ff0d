"""What a checkpoint keeps of a run's env and settings, and what a later start may change."""

from __future__ import annotations

import dataclasses
import json
import logging
import os
from collections.abc import Iterable
from typing import Any

from envwire.client.preprocessing import presets
from envwire.protocol.errors import UsageError
from envwire.trainer.runs.checkpoint import Checkpoint
from envwire.trainer.runs.env_factory import EnvFactory
from envwire.trainer.runs.settings import FIXED, PASSING, TrainSettings, flag_of

# Keywords of `make` that say where and how envs run. Results do not depend on them, and a
# checkpoint neither keeps nor supplies them.
_PLACEMENT = (
    *("address", "key", "server_key", "rom_dir", "envs_per_worker", "preprocess_at", "on_fault"),
    *("max_restarts", "step_timeout_s", "connect_timeout_s", "reconnect_timeout_s", "timeout_s"),
    *("emulator", "transport", "close_timeout_s"),
)
# Keywords of `make` that the trainer sets itself.
RESERVED_OPTIONS = (
    "env",
    "num_envs",
    "seed",
    "groups",
    "autoreset_mode",
    "batch_size",
    "layout",
    "slots",
)
_NEW_RUN = "Leave it out, or start a new run."


def options_to_save(options: dict[str, Any]) -> dict[str, Any]:
    return dict(
        _as_json({name: value for name, value in options.items() if name not in _PLACEMENT})
    )


def merge_with_checkpoint(
    factory: EnvFactory,
    checkpoint: Checkpoint,
    env: str | None,
    options: dict[str, Any],
    given: dict[str, Any],
) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """Return the env, options and settings to go on with."""
    saved = saved_options(checkpoint)
    for name, value in options.items():
        if name not in _PLACEMENT:
            checkpoint.check_same(f"the option {name}", saved.get(name), _as_json(value), _NEW_RUN)
    settings = dataclasses.asdict(checkpoint.settings)
    check_unchanged(checkpoint, FIXED, settings, given)
    if env is not None and not os.path.isabs(factory.canonical_name(env)):  # A ROM may have moved.
        checkpoint.check_same("the env", checkpoint.task.env, factory.canonical_name(env), _NEW_RUN)
    if env is not None and factory.is_atari(env):
        _warn_of_other_rules(env, factory.settings_of_id(env, options), saved)
        env = factory.canonical_name(env)  # The plain name brings no rules of its own.
    inherited = {name: value for name, value in settings.items() if name not in PASSING}
    return (
        env or trusted_env(factory, checkpoint, "after `train`"),
        saved | options,
        inherited | given,
    )


def _warn_of_other_rules(env: str, of_id: dict[str, Any], saved: dict[str, Any]) -> None:
    """No error: in version 0.1 an id set no rules, and its runs go on under the same command."""
    chosen = {name: value for name, value in saved.items() if name in presets.FIELDS}
    played = presets.atari_settings(saved.get("preset") or "machado", chosen)
    for name, value in of_id.items():
        if (kept := getattr(played, name)) != value:
            logging.getLogger("envwire.trainer").warning(
                "The run keeps its %s=%r, although %r stands for %r.", name, kept, env, value
            )


def saved_precision(checkpoint: Checkpoint, device_type: str) -> str:
    """Version 0.1 stored "auto" itself, which then meant float32 on every CPU."""
    saved = checkpoint.settings.precision
    return "float32" if (saved, device_type) == ("auto", "cpu") else saved


def check_unchanged(
    checkpoint: Checkpoint, names: Iterable[str], saved: dict[str, Any], given: dict[str, Any]
) -> None:
    """Refuse a flag that gives one of these settings another value than the saved one."""
    for name in names:
        checkpoint.check_same(flag_of(name), saved[name], given.get(name, saved[name]), _NEW_RUN)


def check_resumable(checkpoint: Checkpoint, settings: TrainSettings, ranks: int) -> None:
    remedy = "Resume with as many ranks as it was trained with."
    checkpoint.check_same("a world size of", checkpoint.task.ranks, ranks, remedy)
    if checkpoint.counters.steps >= settings.total_steps:
        raise UsageError(
            f"This run already has {checkpoint.counters.steps:,} steps. Pass a higher "
            "--total-steps to train on."
        )


def saved_options(checkpoint: Checkpoint) -> dict[str, Any]:
    """A checkpoint from somebody else must not choose the hosts that we connect to."""
    return {
        k: v
        for k, v in checkpoint.task.options.items()
        if k not in (*_PLACEMENT, *RESERVED_OPTIONS)
    }


def trusted_env(factory: EnvFactory, checkpoint: Checkpoint, where: str) -> str:
    env = checkpoint.task.env
    if ":" in env and not factory.is_atari(env):
        raise UsageError(
            f"The checkpoint's env {env!r:.200} imports a module, which a file may not ask for. If "
            f"you trust it, name the env yourself {where}."
        )
    return env


def _as_json(value: Any) -> Any:
    try:
        return json.loads(json.dumps(value))
    except (TypeError, ValueError):
        raise UsageError(
            f"A checkpoint cannot keep the options {value!r:.200}. Use numbers, text and lists."
        ) from None
