"""Self-play's logs: the curve shows Elo, and opponents.csv the results against past versions."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from envwire.trainer.runs.logs import CsvLog, Logs
from envwire.trainer.selfplay.opponents import INITIAL_ELO, Opponents


class SelfPlayLogs(Logs):
    column, label = "elo", f"Elo; the untrained agent has {INITIAL_ELO:.0f}"

    def __init__(self, folder: Path, title: str, steps: int, opponents: Opponents) -> None:
        super().__init__(folder, title, steps)
        self._opponents = opponents
        self._table = CsvLog(folder / "opponents.csv", steps, "elo")
        listed = {row.get("version") for row in self._table.earlier}
        self._games = {  # Each version's number of games when its last line was written.
            each.version: each.games
            for each in opponents.members.values()
            if str(each.version) in listed
        }

    def add(self, row: dict[str, Any]) -> None:
        """Log `row`, and a line for each version that is new or has played since its last line."""
        super().add(row)
        members = self._opponents.members.values()
        for each in members:
            if self._games.get(each.version) != each.games:
                results = {"win_rate": each.recent_win_rate, "elo": each.elo}
                counts = ("version", "frozen_at", "wins", "draws", "losses")
                line = {"steps": row["steps"]} | {name: getattr(each, name) for name in counts}
                self._table.add(line | results)
                scalars = {f"opponent_{k}/version_{each.version}": v for k, v in results.items()}
                self.events.add(scalars, row["steps"])
        self._games = {each.version: each.games for each in members}
