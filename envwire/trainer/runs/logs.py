"""A training run's logs: progress.csv, TensorBoard events and curve.png."""

from __future__ import annotations

import csv
import io
from pathlib import Path
from typing import Any

from envwire.protocol.errors import printable
from envwire.system.files import replace_file

CSV_NAME = "progress.csv"


class CsvLog:
    """A CSV file that a resumed run continues.

    `steps` is the step count that the run resumes from. Rows beyond it were logged after the
    checkpoint was saved, and are dropped, because that work will be repeated. `earlier` holds the
    remaining rows until the first `add` rewrites the file with them.
    """

    def __init__(self, path: Path, steps: int, number_column: str) -> None:
        self._path, self._started = path, False
        self.earlier = _read_rows(path, steps, number_column)

    def add(self, row: dict[str, Any]) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, list(row), extrasaction="ignore", lineterminator="\n")
        if not self._started:
            writer.writeheader()
            writer.writerows(self.earlier)
        writer.writerow({k: f"{v:.7g}" if type(v) is float else v for k, v in row.items()})
        if self._started:
            with self._path.open("a", encoding="utf-8") as file:
                file.write(text.getvalue())
        else:
            replace_file(self._path, text.getvalue().encode())
        self._started, self.earlier = True, []


class Logs:
    """Writes each iteration's row to all logs. A failed write raises OSError.

    `column` names the value that the curve and the progress bar show, and `label` describes it.
    """

    column, label = "return", "mean score of the last 100 games"

    def __init__(self, folder: Path, title: str, steps: int) -> None:
        from envwire.trainer.runs.events import EventLog  # TensorBoard is an optional dependency.

        self._folder, self._title = folder, title
        self._progress = CsvLog(folder / CSV_NAME, steps, self.column)
        self._curve = [(row["steps"], row[self.column]) for row in self._progress.earlier]
        self.events = EventLog(folder, steps)

    def add(self, row: dict[str, Any]) -> None:
        self._progress.add(row)
        known = {name: each for name, each in row.items() if each is not None and name != "steps"}
        scalars = {name.replace("share_", "share/"): value for name, value in known.items()}
        self.events.add(scalars, row["steps"])
        self._curve.append((row["steps"], row[self.column]))

    def draw(self) -> None:
        """Redraw curve.png."""
        from matplotlib.figure import Figure
        from matplotlib.ticker import EngFormatter

        points = [(int(x), float(y)) for x, y in self._curve if y not in (None, "")]
        figure = Figure(figsize=(6.4, 3.6), layout="constrained")
        axes = figure.subplots()
        axes.plot([x for x, _ in points], [y for _, y in points])
        axes.set_title(printable(self._title), parse_math=False)
        axes.set(xlabel="env steps", ylabel=self.label)
        axes.xaxis.set_major_formatter(EngFormatter())
        axes.grid(alpha=0.3)
        image = io.BytesIO()
        figure.savefig(image, format="png", dpi=100)
        replace_file(self._folder / "curve.png", image.getvalue())


def _read_rows(path: Path, steps: int, number_column: str) -> list[dict[str, Any]]:
    """Return the rows up to `steps`. A file that cannot be parsed is renamed, and gives no rows.

    A file also counts as unparsable if `number_column` holds anything that `float` rejects, as it
    may after a spreadsheet program has reformatted the numbers.
    """
    if not path.is_file():
        return []
    try:
        with path.open(newline="", encoding="utf-8-sig") as file:
            # A crash may have cut the last line short, and a spreadsheet adds empty ones.
            reader = csv.DictReader(file)
            rows = [row for row in reader if None not in row.values() and row["steps"]]
        for row in rows:
            float(row[number_column] or 0)
        return [row for row in rows if int(row["steps"]) <= steps]
    except (ValueError, KeyError, csv.Error):
        path.replace(path.with_name(f"{path.stem}-before-{steps}.csv"))
        return []
