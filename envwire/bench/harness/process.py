"""Runs a contender in its own forked process.

This lets contenders start in parallel, keeps their threads and garbage collection apart, and makes
it possible to measure each one's memory and CPU time.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import operator
import signal
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, cast

from envwire.bench.harness.players import Contender
from envwire.bench.harness.slices import Slice
from envwire.protocol.errors import Error
from envwire.system import host

_CLOSE_TIMEOUT_S = 20.0


class ContenderProcess:
    """A handle on a contender in a child process.

    The constructor returns without waiting for the contender to start. The first `recv` waits for
    that, and returns the start-up time in seconds.
    """

    def __init__(self, start: Callable[[], Contender]) -> None:
        context = multiprocessing.get_context("fork")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(start, theirs))
        self._process.start()
        assert self._process.pid is not None
        self.pid = self._process.pid
        theirs.close()
        self._idle = False

    def send(self, work: Callable[[Any], Any]) -> None:
        """Have the child call `work(contender)`, without waiting. `work` must be picklable."""
        self._idle = False
        with contextlib.suppress(OSError):  # The child has died, which `recv` reports.
            self._pipe.send(work)

    def recv(self) -> Any:
        """Wait for the child's next result. Raise `Error` if the child failed or died."""
        try:
            # A contender's own children may keep the pipe open after its death.
            while not self._pipe.poll(1.0):
                if not self._process.is_alive():
                    raise EOFError
            answer = self._pipe.recv()
        except (EOFError, OSError):
            raise Error(
                "A contender's process ended during the run. If memory ran out, use a smaller "
                "--num-envs or --large-envs."
            ) from None
        if isinstance(answer, Error):
            raise answer
        self._idle = True
        return answer

    def call(self, work: Callable[[Any], Any]) -> Any:
        self.send(work)
        return self.recv()

    def play(self, seconds: float) -> Slice:
        return cast(Slice, self.call(operator.methodcaller("play", seconds)))

    def close(self) -> None:
        """Close the contender if it is idle, then kill the child. Safe to call twice."""
        if self._idle:
            self.send(operator.methodcaller("close"))
            self._pipe.poll(_CLOSE_TIMEOUT_S)
        self._process.kill()
        self._process.join()
        self._pipe.close()


def _serve(start: Callable[[], Contender], pipe: Connection[Any, Any]) -> None:
    """In the child: start the contender, then run each function that the parent sends."""
    die_with_parent()
    try:
        began = time.perf_counter()
        contender = start()
        pipe.send(time.perf_counter() - began)
        while True:
            pipe.send(pipe.recv()(contender))
    except Error as error:
        pipe.send(Error(str(error)))
    except Exception as error:
        traceback.print_exc()
        pipe.send(Error(f"A contender failed: {error!r:.200}. Leave it out with --contenders."))


def die_with_parent() -> None:
    """Have this process killed when its parent dies. Ignore Ctrl-C, which the parent handles."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    host.signal_at_parents_death(signal.SIGKILL)
