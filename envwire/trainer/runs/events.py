"""Writes a TensorBoard event file.

Torch's SummaryWriter is not used, because it writes in a background thread, which prints its own
traceback when the disk is full. Here a failed write is an OSError in the caller's thread.
"""

from __future__ import annotations

import io
import os
import socket
import time
from collections.abc import Mapping
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter


class EventLog:
    def __init__(self, folder: Path, steps: int) -> None:
        """Start a new file. TensorBoard will discard earlier files' events after step `steps`."""
        # TensorBoard reads a folder's files in the order of their names.
        name = f"events.out.tfevents.{time.time():017.6f}.{socket.gethostname()}.{os.getpid()}"
        self._path = folder / name
        self._append(Event(file_version="brain.Event:2"))
        if steps:
            self._append(Event(step=steps + 1, session_log=SessionLog(status=SessionLog.START)))

    def add(self, scalars: Mapping[str, float], steps: int) -> None:
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        self._append(Event(step=steps, summary=Summary(value=values)))

    def _append(self, event: Event) -> None:
        event.wall_time = time.time()
        RecordWriter(record := io.BytesIO()).write(event.SerializeToString())
        with self._path.open("ab") as file:
            file.write(record.getvalue())
