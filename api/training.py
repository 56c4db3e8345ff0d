"""Joins the collector, the trainer and checkpoints, for `envwire train` and `envwire eval`."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import json
import os
import re
import shlex
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from envwire import self_play
from envwire.collecting import open_batches
from envwire.evaluation import Evaluation, evaluate_in_pool, refuse_options
from envwire.protocol import checks
from envwire.protocol.errors import UsageError, printable
from envwire.protocol.messages import CONSOLE_KINDS
from envwire.system.extras import require
from envwire.trainer.runs.checkpoint import FILE_NAME, Checkpoint, Task, read_checkpoint
from envwire.trainer.runs.logs import CSV_NAME
from envwire.trainer.runs.settings import FIXED, PASSING, TrainSettings, flag_of, settings_for
from envwire.trainer.selfplay.match import Match
from envwire.trainer.selfplay.stored import is_self_play
from envwire.workers.backends import names

if TYPE_CHECKING:
    from envwire.trainer.ppo.learner import BaseLearner, Learner
    from envwire.trainer.runs.devices import Device
    from envwire.trainer.runs.ranks import Ranks

# Keywords of `make` that say where and how envs run. Results do not depend on them, and a
# checkpoint neither keeps nor supplies them.
_PLACEMENT = (
    *("address", "key", "server_key", "rom_dir", "envs_per_worker", "preprocess_at", "on_fault"),
    *("max_restarts", "step_timeout_s", "connect_timeout_s", "reconnect_timeout_s", "timeout_s"),
)
_OURS = ("env", "num_envs", "seed", "groups", "autoreset_mode", "batch_size", "layout", "slots")
_NEW_RUN = "Leave it out, or start a new run."


def train(
    env: str | None,
    options: dict[str, Any],
    given: dict[str, Any],
    *,
    out: Path | None = None,
    resume: Path | None = None,
    against_itself: bool = False,
) -> Path:
    """Train with `options` for `make` and the `given` settings. Return the run's folder."""
    require("train", "Training", "torch", "tensorboard", "matplotlib")
    refuse_options("Training", options, *_OURS)
    checkpoint = None if resume is None else read_checkpoint(resume)
    rivalry, given = self_play.split_settings(against_itself, given, env, checkpoint)
    is_atari = _is_atari if rivalry is None else self_play.is_atari
    if env is not None and rivalry is not None:
        env = self_play.full_name(env)
    if checkpoint is not None:
        env, options, given = _resumed(checkpoint, env, options, given)
    elif env is None:
        raise UsageError("Name an env, as in `envwire train pong`, or a run to --resume.")
    elif is_atari(env):
        options = {"reward_clip": True} | options
    kept = _as_json({name: value for name, value in options.items() if name not in _PLACEMENT})

    from envwire.trainer.ppo.run import run, summary
    from envwire.trainer.runs.devices import choose_device
    from envwire.trainer.runs.ranks import Ranks

    ranks = Ranks()
    device = choose_device(given.get("device", "auto"), ranks.local_rank)
    settings = settings_for(given, is_atari(env), device.type == "cuda")
    if checkpoint is not None:
        _check_resumable(checkpoint, settings, ranks.size)
    folder = _folder(env, out, checkpoint)
    with contextlib.ExitStack() as cleanup:
        if ranks.rank == 0:
            cleanup.enter_context(_claimed(folder, checkpoint))
        cleanup.enter_context(ranks.joined(device))
        learner: BaseLearner
        start = (env, options, settings, device, ranks)
        if rivalry is None:
            learner, identity = cleanup.enter_context(started(*start))
        else:
            learner, identity = cleanup.enter_context(self_play.started(*start, rivalry))
        task = Task(
            env=_lasting_name(env),
            options=kept,
            identity=identity,
            interface=learner.interface,
            ranks=ranks.size,
        )
        if checkpoint is not None:
            remedy = "Use the same env, or the same ROM."
            checkpoint.check_same("the env", checkpoint.task.identity, identity, remedy)
            learner.restore(checkpoint)
        before = learner.counters.steps, learner.counters.seconds
        learner.rollout.stopwatch.seconds.clear()
        if ranks.rank == 0:
            envs = settings.num_envs * ranks.size
            told = f"Training {env} with {envs} envs on {device}, into {folder}"
            print(printable(told), file=sys.stderr)
        run(learner, task, folder, ranks)
    if ranks.rank == 0:
        done = learner.counters.steps >= settings.total_steps
        command = "eval" if done else "train --resume"
        print(summary(learner, *before))
        print(printable(f"Saved. Next: envwire {command} {shlex.quote(_as_argument(folder))}"))
    return folder


@contextlib.contextmanager
def started(
    env: str, options: dict[str, Any], settings: TrainSettings, device: Device, ranks: Ranks
) -> Iterator[tuple[Learner, str]]:
    """Yield a new learner with a collector of its own, and the env's identity."""
    from envwire.trainer.ppo.learner import Learner
    from envwire.trainer.ppo.rollout import Stacking

    options, depth = {"envs_per_worker": "auto"} | options, 0
    if _is_atari(env):  # Only the newest frame travels.
        depth = checks.integer("frame_stack", options.get("frame_stack", 4), 1, 64)
        options["frame_stack"] = 1
    seed = settings.seed + ranks.rank * settings.num_envs
    with open_batches(
        env, settings.num_envs, groups=settings.groups, seed=seed, **options
    ) as batches:
        stacking = Stacking(depth, batches.config["stack_padding"] == "zero") if depth else None
        yield Learner(batches, settings, device, stacking, ranks), batches.config["identities"][0]


def evaluate_checkpoint(
    path: Path,
    env: str | None = None,
    options: dict[str, Any] | None = None,
    *,
    device: str = "auto",
    greedy: bool = False,
    seed: int = 0,
    games: int = 30,
    num_envs: int | None = None,
    video: Path | None = None,
    max_steps: int = 100_000,
    against: str | None = None,
) -> Evaluation | Match:
    require("train", "Playing a checkpoint", "torch")
    checkpoint = read_checkpoint(path)
    refuse_options("An evaluation", options or {}, *_OURS)
    env = env or _trusted_env(checkpoint, "with --env")
    options = _saved_options(checkpoint) | (options or {})
    if is_self_play(checkpoint):
        return self_play.evaluate_match(
            checkpoint,
            against,
            env,
            options,
            device=device,
            greedy=greedy,
            seed=seed,
            games=games,
            num_envs=num_envs,
            video=video,
            max_steps=max_steps,
        )
    if against is not None:
        raise UsageError(f"{str(checkpoint.path)!r} is no run of self-play. Leave out --against.")
    if _is_atari(env) != _is_atari(checkpoint.task.env):
        checkpoint.check_same("the env", checkpoint.task.env, env, "Name an env of its kind.")

    from envwire.trainer.networks.policy import AgentPolicy
    from envwire.trainer.runs.devices import choose_device

    chosen = choose_device(device)
    return evaluate_in_pool(
        lambda pool: AgentPolicy(checkpoint, pool, chosen, None if greedy else seed),
        env,
        options,
        games=games,
        num_envs=num_envs,
        seed=seed,
        video=video,
        max_steps=max_steps,
    )


def _resumed(
    checkpoint: Checkpoint, env: str | None, options: dict[str, Any], given: dict[str, Any]
) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """Return the env, options and settings to go on with."""
    saved = _saved_options(checkpoint)
    for name, value in options.items():
        if name not in _PLACEMENT:
            checkpoint.check_same(f"the option {name}", saved.get(name), _as_json(value), _NEW_RUN)
    settings = dataclasses.asdict(checkpoint.settings)
    for name in FIXED:
        checkpoint.check_same(
            flag_of(name), settings[name], given.get(name, settings[name]), _NEW_RUN
        )
    if env is not None and not os.path.isabs(_lasting_name(env)):  # A ROM may have moved.
        checkpoint.check_same("the env", checkpoint.task.env, _lasting_name(env), _NEW_RUN)
    inherited = {name: value for name, value in settings.items() if name not in PASSING}
    return env or _trusted_env(checkpoint, "after `train`"), saved | options, inherited | given


def _check_resumable(checkpoint: Checkpoint, settings: TrainSettings, ranks: int) -> None:
    remedy = "Resume with as many ranks as it was trained with."
    checkpoint.check_same("a world size of", checkpoint.task.ranks, ranks, remedy)
    if checkpoint.counters.steps >= settings.total_steps:
        raise UsageError(
            f"This run already has {checkpoint.counters.steps:,} steps. Pass a higher "
            "--total-steps to train on."
        )


def _saved_options(checkpoint: Checkpoint) -> dict[str, Any]:
    """A checkpoint from somebody else must not choose the hosts that we connect to."""
    return {k: v for k, v in checkpoint.task.options.items() if k not in (*_PLACEMENT, *_OURS)}


def _trusted_env(checkpoint: Checkpoint, where: str) -> str:
    env = checkpoint.task.env
    if ":" in env and not _is_atari(env):
        raise UsageError(
            f"The checkpoint's env {env!r:.200} imports a module, which a file may not ask for. If "
            f"you trust it, name the env yourself {where}."
        )
    return env


def _is_atari(env: str) -> bool:
    return names.resolve(env).kind in CONSOLE_KINDS


def _lasting_name(env: str) -> str:
    """One spelling for each env, which also holds in another working directory."""
    return names.resolve(env).name


def _as_json(value: Any) -> Any:
    try:
        return json.loads(json.dumps(value))
    except (TypeError, ValueError):
        raise UsageError(
            f"A checkpoint cannot keep the options {value!r:.200}. Use numbers, text and lists."
        ) from None


def _folder(env: str, out: Path | None, checkpoint: Checkpoint | None) -> Path:
    if out is not None:
        return out.expanduser()
    if checkpoint is not None:
        return checkpoint.path.parent
    name = re.sub(r"[^\w-]+", "_", Path(_lasting_name(env)).name)[:100]
    return Path("runs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}")


def _as_argument(folder: Path) -> str:
    return f"./{folder}" if str(folder).startswith("-") else str(folder)


@contextlib.contextmanager
def _claimed(folder: Path, checkpoint: Checkpoint | None) -> Iterator[None]:
    """Make the folder, refuse to overwrite another run, and keep other trainers out."""
    with contextlib.ExitStack() as cleanup:
        try:
            new = not folder.exists()
            folder.mkdir(parents=True, exist_ok=True)
            if not os.access(folder, os.W_OK):
                raise OSError(0, "it is not writable")
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        except OSError as error:
            raise UsageError(
                f"Cannot use the folder {str(folder)!r}: {error.strerror}. Choose another --out."
            ) from None
        cleanup.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(
                f"Another trainer is writing to {str(folder)!r}. Choose another --out."
            ) from None
        except OSError:  # Some network file systems have no locks.
            pass
        own = checkpoint is not None and checkpoint.path.resolve() == (folder / FILE_NAME).resolve()
        if not own and any((folder / name).exists() for name in (FILE_NAME, CSV_NAME)):
            raise UsageError(
                f"{str(folder)!r} holds another run or checkpoint. Go on with --resume and that "
                "folder, or choose another --out."
            )
        try:
            yield
        finally:
            if new:  # A start that was refused leaves nothing behind.
                with contextlib.suppress(OSError):
                    folder.rmdir()
