"""The logs of self-play: Elo as the curve, and the results against each past version."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from envwire.trainer.runs.logs import CsvLog, Logs
from envwire.trainer.selfplay.opponents import FIRST_ELO, Opponents


class SelfPlayLogs(Logs):
    column, label = "elo", f"Elo; the untrained agent has {FIRST_ELO:.0f}"

    def __init__(self, folder: Path, title: str, steps: int, opponents: Opponents) -> None:
        super().__init__(folder, title, steps)
        self._opponents = opponents
        self._table = CsvLog(folder / "opponents.csv", steps, "elo")
        self._games = {each.version: each.games for each in opponents.members.values()}

    def add(self, row: dict[str, Any]) -> None:
        """Also give a line to each version that is new, or has played since its last line."""
        super().add(row)
        members = self._opponents.members.values()
        with self.writing():
            for each in members:
                if self._games.get(each.version) != each.games:
                    results = {"win_rate": each.recent_win_rate, "elo": each.elo}
                    counts = ("version", "frozen_at", "wins", "draws", "losses")
                    line = {"steps": row["steps"]} | {name: getattr(each, name) for name in counts}
                    self._table.add(line | results)
                    for name, value in results.items():
                        tag = f"opponent_{name}/version_{each.version}"
                        self.board.add_scalar(tag, value, row["steps"])
        self._games = {each.version: each.games for each in members}
