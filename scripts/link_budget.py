"""Work out how many remote cores one trainer can drive: python scripts/link_budget.py [GAME ...]

It counts bytes and CPU time over loopback TCP with keys, and prints the tables of docs/clusters.md.
"""

import sys
import time

import numpy as np

import envwire
from envwire.bench.cases.remote import keyed_daemon
from envwire.bench.harness import usage

ENVS, OPTIONS = 256, {"seed": 0, "envs_per_worker": 128}
WARM_STEPS, STEPS = 100, 288  # STEPS spans three recovery checkpoints.
RELAYS = 8  # The relay threads of a client with 16 cores.
LINKS_GBIT = (1, 10, 100)
PAYLOAD_SHARE = 0.9  # The share of a link's bits left after Ethernet, IP and TCP headers.


def measure(game, **connection):
    """Return per env step: TCP bytes, and CPU seconds of the caller, other threads and workers."""
    with envwire.make(game, ENVS, **OPTIONS, **connection) as pool:
        workers, readings = sorted(set(pool.worker_pids)), []
        rng = np.random.default_rng(0)
        pool.reset()
        for steps in (WARM_STEPS, STEPS):
            for actions in rng.integers(pool.single_action_space.n, size=(steps, ENVS)):
                pool.step(actions)
            caller = time.thread_time()
            others = time.process_time() - caller
            readings.append([usage.tcp_bytes(), caller, others, usage.cpu_seconds(workers)])
    return np.subtract(readings[1], readings[0]) / (STEPS * ENVS)


def print_table(titles, rows):
    for cells in (titles, ["---"] * len(titles), *rows):
        print("|", " | ".join(cells), "|")
    print()


def main(games):
    with keyed_daemon() as connection:
        found = {game: measure(game, **connection) for game in games}

    inputs, limits = [], []
    for game, (size, caller_s, others_s, worker_s) in found.items():
        times = [f"{seconds * 1e6:.1f}" for seconds in (worker_s, caller_s, others_s)]
        inputs.append([game, f"{size:,.0f}", *times])
        by_client = worker_s / max(caller_s, others_s / RELAYS)
        by_link = [worker_s * gbit * 1e9 * PAYLOAD_SHARE / (8 * size) for gbit in LINKS_GBIT]
        cells = [f"**{min(cores, by_client):,.0f}** ({cores:,.0f})" for cores in by_link]
        limits.append([game, *cells])
    print_table(["game", "B, bytes", "w, µs", "c, µs", "z, µs"], inputs)
    print_table(["game", *(f"{gbit} Gbit/s" for gbit in LINKS_GBIT)], limits)


if __name__ == "__main__":
    main(sys.argv[1:] or ["pong", "seaquest"])
