"""Implements `envwire train`: resolves the env and the settings, starts a learner, and runs it.

Torch is imported only after the cheap checks, so that a mistake or a missing extra is reported at
once. The training loop itself is in `ppo/run.py`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from envwire.protocol.errors import UsageError, printable
from envwire.system.extras import require
from envwire.trainer.evaluation.settings import refuse_options
from envwire.trainer.runs.checkpoint import Checkpoint, TrainingTask, read_checkpoint
from envwire.trainer.runs.env_factory import EnvFactory
from envwire.trainer.runs.folder import choose_folder, locked_folder
from envwire.trainer.runs.hardware.launch import RankLauncher
from envwire.trainer.runs.recipes import with_recipe
from envwire.trainer.runs.resume import (
    RESERVED_OPTIONS,
    check_resumable,
    merge_with_checkpoint,
    options_to_save,
    saved_precision,
)
from envwire.trainer.runs.settings import settings_for
from envwire.trainer.selfplay.settings import SelfPlaySettings
from envwire.trainer.selfplay.start import split_settings, start_self_play

if TYPE_CHECKING:
    from envwire.trainer.ppo.learner import BaseLearner
    from envwire.trainer.runs.plan import RunPlan


def train(
    factory: EnvFactory,
    env: str | None,
    options: dict[str, Any],
    given: dict[str, Any],
    *,
    out: Path | None = None,
    resume: Path | None = None,
    self_play: bool = False,
    record: bool = False,
    launch: RankLauncher | None = None,
) -> Path:
    """Train an agent, or continue training one.

    Args:
        factory: Makes the envs.
        env: The env's name. With `resume` it may be None.
        options: Keywords for `make`.
        given: The settings that the user chose: fields of `TrainSettings` and `SelfPlaySettings`,
            and "recipe". The others come from the checkpoint or from the defaults.
        out: The run's folder. By default the checkpoint's folder, or `runs/ENV-TIME`.
        resume: A checkpoint, or the folder of a run, to continue from.
        self_play: Train in a multi-agent env, against past versions of the agent.
        record: Write a recording to the run's folder: a new one for each rank and each resume.
        launch: If given, this process only checks the arguments. It then starts the ranks, each of
            which calls this function without `launch`.

    Returns:
        The run's folder.
    """
    require("train", "Training", "torch", "tensorboard", "matplotlib")
    refuse_options("Training", options, *RESERVED_OPTIONS)

    # Merge the flags with a recipe or a checkpoint.
    checkpoint = None if resume is None else read_checkpoint(resume)
    if "recipe" in given:
        if resume is not None or env is None:
            raise UsageError("--recipe starts a new run. Name an env, and leave out --resume.")
        atari = factory.is_multi_agent_atari(env) if self_play else factory.is_atari(env)
        given, options = with_recipe(given, options, atari)
    self_play_settings, given = split_settings(factory, self_play, given, env, checkpoint)
    is_atari = factory.is_atari if self_play_settings is None else factory.is_multi_agent_atari
    if env is not None and self_play_settings is not None:
        env = factory.multi_agent_name(env)
    precision_was_given = "precision" in given
    if checkpoint is not None:
        env, options, given = merge_with_checkpoint(factory, checkpoint, env, options, given)
    elif env is None:
        raise UsageError("Name an env, as in `envwire train pong`, or a run to --resume.")
    elif is_atari(env):
        # A checkpoint stores only the game's plain name. So the settings that an id such as
        # PongNoFrameskip-v4 implies are made explicit options, which it does store.
        options = {"reward_clip": True} | factory.settings_of_id(env, options) | options

    from envwire.trainer.runs.hardware.devices import choose_device, find_device
    from envwire.trainer.runs.hardware.ranks import Ranks
    from envwire.trainer.runs.plan import RunPlan

    # Choose the device, on which the remaining defaults depend.
    ranks = Ranks()
    if launch is None:
        device = choose_device(given.get("device", "auto"), ranks.local_rank)
    else:  # The launcher only checks that its last rank has a device.
        device = find_device(given.get("device", "auto"), launch.ranks - 1)
    if checkpoint is not None and not precision_was_given:
        given["precision"] = saved_precision(checkpoint, device.type)
    settings = settings_for(given, is_atari(env), device.type == "cuda")
    if checkpoint is not None:
        check_resumable(checkpoint, settings, launch.ranks if launch else ranks.size)

    # Train in this process, or start the ranks that will.
    folder = choose_folder(factory.canonical_name(env), out, checkpoint)
    plan = RunPlan(factory, env, options, settings, device, ranks)
    if launch is None:
        _train_on_this_rank(plan, self_play_settings, checkpoint, folder, record)
    else:
        with locked_folder(folder, checkpoint):
            if self_play_settings is None:  # Report a bad env once, and not from every rank.
                factory.make(env, 1, **options).close()
        launch.run()
    return folder


def _next_recording(folder: Path) -> Path:
    numbered = (folder.absolute() / f"recording-{number}.envrec" for number in itertools.count(1))
    return next(path for path in numbered if not any(folder.glob(f"{path.stem}.*")))


def _train_on_this_rank(
    plan: RunPlan,
    self_play: SelfPlaySettings | None,
    checkpoint: Checkpoint | None,
    folder: Path,
    record: bool,
) -> None:
    """Start the envs and the learner, restore `checkpoint` if there is one, and run the loop."""
    from envwire.trainer.ppo.run import run, summary
    from envwire.trainer.ppo.start import start_ppo

    settings, ranks, options = plan.settings, plan.ranks, options_to_save(plan.options)
    with contextlib.ExitStack() as cleanup:
        if ranks.rank == 0:
            cleanup.enter_context(locked_folder(folder, checkpoint))
        cleanup.enter_context(ranks.joined(plan.device))
        if record:  # Only rank 0 knows the folder for certain, since its name may have the time.
            first = ranks.gather(_next_recording(folder))[0]
            rank = f".rank{ranks.rank}" * (ranks.rank > 0)
            plan = dataclasses.replace(plan, record=first.with_stem(first.stem + rank))
        learner: BaseLearner
        if self_play is None:
            learner, identity = cleanup.enter_context(start_ppo(plan))
        else:
            learner, identity = cleanup.enter_context(start_self_play(plan, self_play))
        task = TrainingTask(
            env=plan.factory.canonical_name(plan.env),
            options=options,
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
            banner = f"Training {plan.env} with {envs} envs on {plan.device}, into {folder}"
            print(printable(banner), file=sys.stderr)
        run(learner, task, folder, ranks)
    if ranks.rank == 0:
        done = learner.counters.steps >= settings.total_steps
        command = "eval" if done else "train --resume"
        print(summary(learner, *before))
        print(printable(f"Saved. Next: envwire {command} {shlex.quote(_as_argument(folder))}"))


def _as_argument(folder: Path) -> str:
    """Spell `folder` so that a command does not take it for a flag."""
    return f"./{folder}" if str(folder).startswith("-") else str(folder)
