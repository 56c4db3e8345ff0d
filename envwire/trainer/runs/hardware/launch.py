"""Starts several ranks under torchrun, such that a Ctrl-C ends them cleanly.

torchrun itself answers that signal with a traceback and status 1, whatever its ranks do. So it
runs in a session of its own, and the ranks are told directly.
"""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
from typing import NamedTuple

from envwire.protocol.errors import Error
from envwire.system import host, meters


class Launch(NamedTuple):
    """So many ranks on this host, each of which runs `envwire` with these arguments."""

    ranks: int
    arguments: list[str]

    def run(self) -> None:
        command = [
            sys.executable,
            "-m",
            __name__,
            str(os.getpid()),
            f"--nproc-per-node={self.ranks}",
        ]
        command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        with subprocess.Popen(
            [*command, "-m", "envwire", *self.arguments],
            env={"OMP_NUM_THREADS": "1"} | dict(os.environ),  # Or torchrun warns that it sets this.
            start_new_session=True,
        ) as torchrun:

            def pass_on(number: int, _: object) -> None:
                ranks = [pid for pid, parent in meters.parents().items() if parent == torchrun.pid]
                for pid in ranks or [torchrun.pid]:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, number)

            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, pass_on)
            torchrun.wait()
        if torchrun.returncode:
            raise Error("A rank has failed or was interrupted. The output above says why.")


def _be_torchrun(launcher: int, arguments: list[str]) -> None:
    """Run torchrun in this process, and have it stop its ranks if the launcher dies."""
    # Only now, after the exec: on macOS this starts a thread, which an exec would end.
    host.signal_at_parents_death(signal.SIGTERM)
    if os.getppid() != launcher:
        sys.exit(1)

    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    try:
        run.run(run.parse_args(arguments))  # type: ignore[no-untyped-call]
    except ChildFailedError:  # The rank has said why, and torchrun has logged its exit status.
        sys.exit(1)


if __name__ == "__main__":
    _be_torchrun(int(sys.argv[1]), sys.argv[2:])
