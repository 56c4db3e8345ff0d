"""`kill -9` a trainer, its private server or both, and check that nothing is left.

In every second round, a worker is first stopped with SIGSTOP. Exits with 1 as soon as a process or
a file is left behind.
"""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

VICTIMS = ("trainer", "server", "both")
TIMEOUT_S = 30
TRAINER = """
import select, sys, warnings
import envwire
warnings.simplefilter("ignore")
with envwire.make(sys.argv[1], 3, obs_type="ram") as pool:
    pool.reset(seed=0)
    print(*pool.worker_pids, flush=True)
    while not select.select([sys.stdin], [], [], 0)[0]:
        pool.step(pool.action_space.sample())
    pool.step(pool.action_space.sample())
"""


def stat_of(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def is_running(pid):
    try:
        return stat_of(pid)[0] not in "ZX"
    except OSError:
        return False


def one_round(game, victim, stop_a_worker, runtime):
    """Start a trainer, kill the victim, and return the seconds until all processes had ended."""
    with subprocess.Popen(
        [sys.executable, "-P", "-c", TRAINER, game],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"XDG_RUNTIME_DIR": runtime},
    ) as trainer:
        workers = [int(pid) for pid in trainer.stdout.readline().split()]
        template = int(stat_of(workers[0])[1])
        server = int(stat_of(template)[1])
        pids = [server, template, *workers]
        if len(folders := list(Path(runtime).glob("envwire-*/run-*"))) != 1:
            sys.exit(f"A new start left stale socket folders: {folders}")
        for pid in (trainer.pid, *pids):
            if "/dev/shm/" in Path(f"/proc/{pid}/maps").read_text():
                sys.exit(f"Process {pid} uses named shared memory, which would outlive it.")

        time.sleep(random.uniform(0, 0.2))
        if stop_a_worker:
            os.kill(random.choice(workers), signal.SIGSTOP)
        if victim != "trainer":
            os.kill(server, signal.SIGKILL)
        if victim != "server":
            trainer.kill()
        killed = time.monotonic()
        while left := [pid for pid in pids if is_running(pid)]:
            if time.monotonic() > killed + TIMEOUT_S:
                for pid in left:
                    os.kill(pid, signal.SIGKILL)
                trainer.kill()
                sys.exit(f"Processes {left} outlived a kill of the {victim}.")
            time.sleep(0.005)
        took_s = time.monotonic() - killed
    if victim == "server" and trainer.returncode != 0:
        sys.exit("The trainer did not survive its server.")
    return took_s


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20, help="for each victim")
    parser.add_argument("--game", default="pong")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir="/tmp") as runtime:
        for victim in VICTIMS:
            times = [
                one_round(arguments.game, victim, number % 2 == 0, runtime)
                for number in range(arguments.rounds)
            ]
            print(f"{victim}: {len(times)} kills, all processes gone within {max(times):.2f} s")
        one_round(arguments.game, "server", False, runtime)  # This trainer closes its pool.
        if left := list(Path(runtime).glob("envwire-*/*")):
            sys.exit(f"Files are left: {left}")
    print("Nothing is left.")


if __name__ == "__main__":
    main()
