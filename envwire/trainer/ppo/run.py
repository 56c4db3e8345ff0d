"""The training loop: iterate, log, save at intervals, and stop at a limit or a signal."""

from __future__ import annotations

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from envwire.protocol.errors import Error
from envwire.trainer.ppo.learner import ACTIVITIES, BaseLearner
from envwire.trainer.runs.checkpoint import FILE_NAME, Checkpoint, TrainingTask
from envwire.trainer.runs.hardware.ranks import Ranks
from envwire.trainer.runs.progress import ProgressBar

# Two SIGINTs this close together count as one Ctrl-C: a rank may get the signal both from the
# terminal and from its launcher.
_DUPLICATE_SIGINT_S = 0.25


def run(learner: BaseLearner, task: TrainingTask, folder: Path, ranks: Ranks) -> None:
    """Train until `total_steps`, the time limit or a signal. Only rank 0 logs and writes files."""
    settings, counters = learner.settings, learner.counters
    with contextlib.ExitStack() as cleanup:
        signals = cleanup.enter_context(_stop_signals())
        logs = bar = None
        if ranks.rank == 0:
            with _writing_to(folder):
                logs = learner.open_logs(folder, task.env)
            bar = ProgressBar(
                counters.steps, settings.total_steps, settings.time_limit_s, logs.column
            )
            cleanup.callback(bar.close)

        def iterate(last: bool) -> None:
            row = learner.iterate(last)
            if logs and bar:
                with _writing_to(folder):
                    logs.add(row)
                bar.show(row)

        began = saved = time.monotonic()
        stop = False
        while not stop:
            iterate(last=False)
            now = time.monotonic()
            stop = bool(signals) or counters.steps >= settings.total_steps
            stop |= 0 < settings.time_limit_s <= now - began
            due = now - saved >= settings.checkpoint_every_s
            # Clocks and signals differ between ranks. If any rank stops or saves, all must.
            stop, due = map(any, zip(*ranks.gather((stop, due)), strict=True))
            if stop or due:
                if learner.has_pending_rollout:
                    iterate(last=True)
                    stop |= counters.steps >= settings.total_steps
                arrays = learner.arrays()  # Every rank contributes its envs.
                if logs:
                    path = folder / FILE_NAME
                    checkpoint = Checkpoint(
                        path=path, task=task, settings=settings, counters=counters, arrays=arrays
                    )
                    with _writing_to(folder):
                        checkpoint.write()
                        logs.draw()
                saved = time.monotonic()


def summary(learner: BaseLearner, steps_before: int, seconds_before: float) -> str:
    """Describe the run's progress, and its speed and use of time since it started or resumed."""
    counters, spent = learner.counters, learner.rollout.stopwatch.seconds
    seconds = counters.seconds - seconds_before
    shares = ", ".join(f"{name} {spent[name] / seconds:.0%}" for name in ACTIVITIES)
    total, performance = learner.settings.total_steps, learner.describe_performance()
    return (
        f"{counters.steps:,} of {total:,} steps; {performance}.\n"
        f"{(counters.steps - steps_before) / seconds:,.0f} steps/s: {shares}."
    )


@contextlib.contextmanager
def _writing_to(folder: Path) -> Iterator[None]:
    """Turn an OSError from writing any of the run's files into an error with a remedy."""
    try:
        yield
    except OSError as error:
        remedy = (
            "go on from the last checkpoint with --resume"
            if (folder / FILE_NAME).is_file()
            else "start again in a new folder: there is no checkpoint yet"
        )
        raise Error(
            f"Cannot write to {str(folder)!r}: {error.strerror}. Make room, and {remedy}."
        ) from None


@contextlib.contextmanager
def _stop_signals() -> Iterator[list[int]]:
    """Collect SIGINT and SIGTERM in the yielded list, so that the iteration can finish.

    A second Ctrl-C raises KeyboardInterrupt at once.
    """
    received: list[int] = []
    pressed: list[float] = []

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT:
            pressed.append(time.monotonic())
            if pressed[-1] - pressed[0] > _DUPLICATE_SIGINT_S:
                raise KeyboardInterrupt
        received.append(number)

    with contextlib.ExitStack() as cleanup:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                cleanup.callback(signal.signal, number, signal.signal(number, note))
        yield received
