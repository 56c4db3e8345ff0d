"""One pool on two daemons, which may be of different versions.

Usage: python -m compat.mixed REPORT FIRST SECOND. It ends the daemon at the first address.
"""

import functools
import json
import os
import signal
import sys
import time

import envwire
from compat.moves import command, play
from compat.reports import write_report


def states_change_daemons(addresses):
    with envwire.make("breakout", 2, seed=0, address=addresses) as pool:
        pool.reset()
        seen = [play(pool, 30), pool.restore_state(pool.clone_state()[::-1]), play(pool, 100)]
        time.sleep(0.2)  # So that the move below starts from a checkpoint.
        seen.append(play(pool, 40))
        os.kill(json.loads(command("status", addresses[0], "--json"))["pid"], signal.SIGKILL)
        seen.append(play(pool, 30))
        assert pool.counters()["recoveries"] == 1, pool.counters()
        return seen


if __name__ == "__main__":
    check = functools.partial(states_change_daemons, sys.argv[2:])
    write_report(sys.argv[1], {"a restore and a recovery": check})
