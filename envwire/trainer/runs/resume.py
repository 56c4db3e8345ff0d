"""The rules for resuming: which options and settings are saved, and which of them may change."""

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
from envwire.trainer.runs.settings import FIXED_ON_RESUME, NOT_SAVED, TrainSettings, flag_of

# Keywords of `make` for where and how the envs run. Results do not depend on them, so they are
# neither written to a checkpoint nor accepted from one.
_DEPLOYMENT_OPTIONS = (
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
    "record",
)
_REMEDY = "Leave it out, or start a new run."


def options_to_save(options: dict[str, Any]) -> dict[str, Any]:
    """Return the options that a checkpoint stores, as they will read back from JSON."""
    saved = {name: value for name, value in options.items() if name not in _DEPLOYMENT_OPTIONS}
    return dict(_as_json(saved))


def merge_with_checkpoint(
    factory: EnvFactory,
    checkpoint: Checkpoint,
    env: str | None,
    options: dict[str, Any],
    given: dict[str, Any],
) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """Return the env, options and settings for a resumed run.

    `env`, `options` and `given` (the settings) come from the user, and the checkpoint supplies
    whatever they leave out. Raises UsageError if the user gave a different value for something that
    cannot change.
    """
    saved = saved_options(checkpoint)
    for name, value in options.items():
        if name not in _DEPLOYMENT_OPTIONS:
            checkpoint.check_same(f"the option {name}", saved.get(name), _as_json(value), _REMEDY)
    settings = dataclasses.asdict(checkpoint.settings)
    check_unchanged(checkpoint, FIXED_ON_RESUME, settings, given)
    # A ROM file may have moved, so its path is not compared. `train` later compares its identity.
    if env is not None and not os.path.isabs(factory.canonical_name(env)):
        checkpoint.check_same("the env", checkpoint.task.env, factory.canonical_name(env), _REMEDY)
    if env is not None and factory.is_atari(env):
        _warn_if_id_differs(env, factory.settings_of_id(env, options), saved)
        env = factory.canonical_name(env)  # Unlike an id, the plain name implies no settings.
    inherited = {name: value for name, value in settings.items() if name not in NOT_SAVED}
    env = env or trusted_env(factory, checkpoint, "after `train`")
    return env, saved | options, inherited | given


def _warn_if_id_differs(env: str, of_id: dict[str, Any], saved: dict[str, Any]) -> None:
    """Warn where the settings that an Atari id implies (`of_id`) differ from the `saved` options.

    The run keeps the saved options. A difference is not an error, because version 0.1 ignored an
    id's settings, and its checkpoints must resume under the command that started them.
    """
    chosen = {name: value for name, value in saved.items() if name in presets.FIELDS}
    played = presets.atari_settings(saved.get("preset") or "machado", chosen)
    for name, value in of_id.items():
        if (kept := getattr(played, name)) != value:
            logging.getLogger("envwire.trainer").warning(
                "The run keeps its %s=%r, although %r stands for %r.", name, kept, env, value
            )


def saved_precision(checkpoint: Checkpoint, device_type: str) -> str:
    """Return the checkpoint's precision. Version 0.1 stored "auto", meaning float32 on a CPU."""
    saved = checkpoint.settings.precision
    return "float32" if (saved, device_type) == ("auto", "cpu") else saved


def check_unchanged(
    checkpoint: Checkpoint, names: Iterable[str], saved: dict[str, Any], given: dict[str, Any]
) -> None:
    """Raise UsageError if `given` changes any of the settings `names` from its `saved` value."""
    for name in names:
        checkpoint.check_same(flag_of(name), saved[name], given.get(name, saved[name]), _REMEDY)


def check_resumable(checkpoint: Checkpoint, settings: TrainSettings, ranks: int) -> None:
    remedy = "Resume with as many ranks as it was trained with."
    checkpoint.check_same("a world size of", checkpoint.task.ranks, ranks, remedy)
    if checkpoint.counters.steps >= settings.total_steps:
        raise UsageError(
            f"This run already has {checkpoint.counters.steps:,} steps. Pass a higher "
            "--total-steps to train on."
        )


def saved_options(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the checkpoint's options for `make`.

    Deployment options are never saved, but are removed here again, along with the reserved options:
    an untrusted file must not choose the hosts that we connect to.
    """
    left_out = (*_DEPLOYMENT_OPTIONS, *RESERVED_OPTIONS)
    return {k: v for k, v in checkpoint.task.options.items() if k not in left_out}


def trusted_env(factory: EnvFactory, checkpoint: Checkpoint, where: str) -> str:
    """Return the checkpoint's env. Raises UsageError for a "module:id" name, which imports code.

    `where` tells the user where on the command line to name such an env instead.
    """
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
