"""Shows a training run's progress: a bar on a terminal, and otherwise a line every 30 seconds."""

from __future__ import annotations

import datetime
import math
import time
from collections import deque
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

_LINE_EVERY_S = 30.0


class ProgressBar:
    """Shows the steps, the speed, the time left, and the log's `column` as the score."""

    def __init__(
        self, steps: int, total_steps: int, time_limit_s: float, column: str = "return"
    ) -> None:
        self._column = column
        self._total, self._console = total_steps, Console(stderr=True)
        self._deadline = time.monotonic() + (time_limit_s or math.inf)
        self._history = deque([(time.monotonic(), steps)], maxlen=20)
        self._line_due = 0.0
        self._bar = Progress(
            BarColumn(bar_width=None),
            TaskProgressColumn(),
            TextColumn("{task.description}"),
            console=self._console,
            refresh_per_second=2,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("starting", total=total_steps, completed=steps)
        self._bar.start()

    def show(self, row: dict[str, Any]) -> None:
        """Show a row of the logs. The speed and the time left come from the last 20 rows."""
        now, steps, (then, before) = time.monotonic(), row["steps"], self._history[0]
        self._history.append((now, steps))
        rate = (steps - before) / (now - then)
        left_s = max(min((self._total - steps) / rate, self._deadline - now, 1e9), 0)
        score = "-" if row[self._column] is None else f"{row[self._column]:.1f}"
        text = f"{steps:,} steps, {rate:,.0f} steps/s, {self._column} {score}, "
        text += f"{datetime.timedelta(seconds=round(left_s))} left"
        self._bar.update(self._task, completed=steps, description=text)
        if self._bar.disable and now >= self._line_due:
            self._line_due = now + _LINE_EVERY_S
            self._console.out(text, highlight=False)

    def close(self) -> None:
        if not self._bar.disable:
            self._bar.stop()
