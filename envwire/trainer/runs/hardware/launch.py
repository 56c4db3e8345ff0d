"""Implements `--ranks`: starts several training processes under torchrun.

torchrun answers Ctrl-C with a traceback and exit status 1, whatever its ranks do. So torchrun runs
in a new session, where the terminal's signals do not reach it. The launcher, which is the process
that the user started, forwards signals directly to the ranks.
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


class RankLauncher(NamedTuple):
    """Runs `envwire` with these `arguments` in `ranks` processes on this host."""

    ranks: int
    arguments: list[str]

    def run(self) -> None:
        command = [sys.executable, "-m", __name__, str(os.getpid())]
        command += [f"--nproc-per-node={self.ranks}"]
        command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        with subprocess.Popen(
            [*command, "-m", "envwire", *self.arguments],
            env={"OMP_NUM_THREADS": "1"} | dict(os.environ),  # torchrun warns if this is unset.
            start_new_session=True,
        ) as torchrun:

            def forward(number: int, _: object) -> None:
                ranks = [pid for pid, parent in meters.parents().items() if parent == torchrun.pid]
                for pid in ranks or [torchrun.pid]:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, number)

            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, forward)
            torchrun.wait()
        if torchrun.returncode:
            raise Error("A rank has failed or was interrupted. The output above says why.")


def _run_torchrun(launcher: int, arguments: list[str]) -> None:
    """Run torchrun in this process, and have it stop its ranks if the launcher dies."""
    # This call is made here, and not between the launcher's fork and exec, because on macOS it
    # starts a thread, which the exec would end.
    host.signal_at_parents_death(signal.SIGTERM)
    if os.getppid() != launcher:
        sys.exit(1)

    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    try:
        run.run(run.parse_args(arguments))  # type: ignore[no-untyped-call]
    except ChildFailedError:  # The rank has printed its error, and torchrun has logged its status.
        sys.exit(1)


if __name__ == "__main__":
    _run_torchrun(int(sys.argv[1]), sys.argv[2:])
