"""Check that memory and descriptors stay flat over many steps and many connect/close cycles.

Each process is measured after the first fifth of the work, and at the end. Exits with 1 on growth.
"""

import argparse
import contextlib
import gc
import os
import sys
import time
from pathlib import Path

import envwire
from envwire.testing import server_process

MAX_GROWTH_MIB = 4  # The allocator and the recovery journal rise and fall by less than this.


def usage(pid):
    """Return a process's resident MiB and its number of open descriptors.

    The number is the lowest of several samples, which ignores descriptors that are open briefly.
    """
    samples = []
    for _ in range(5):
        time.sleep(0.04)
        samples.append(len(os.listdir(f"/proc/{pid}/fd")))
    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGESIZE") / 2**20, min(samples)


def child_of(parent):
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == parent:
                return int(stat.parent.name)
    raise LookupError(f"Process {parent} has no child.")


def stays_flat(title, act, count, pids):
    measured = []
    for repeats in (count // 5, count - count // 5):
        for _ in range(repeats):
            act()
        gc.collect()
        measured.append({name: usage(pid) for name, pid in pids.items()})
    print(title)
    flat = True
    for name in pids:
        (early_mib, early_files), (late_mib, late_files) = (each[name] for each in measured)
        grew = late_mib - early_mib > MAX_GROWTH_MIB or late_files > early_files
        flat = flat and not grew
        print(
            f"  {name:9}{early_mib:7.1f} -> {late_mib:6.1f} MiB, {early_files:3} -> {late_files:3} "
            f"descriptors{'  GREW' * grew}",
            flush=True,
        )
    return flat


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000, help="summed over the envs")
    parser.add_argument("--cycles", type=int, default=500, help="for each transport")
    parser.add_argument("--game", default="pong")
    parser.add_argument("--envs", type=int, default=4, help="half on each transport")
    arguments = parser.parse_args()
    envs = arguments.envs
    with contextlib.ExitStack() as cleanup:
        pids, addresses = {"client": os.getpid()}, []
        for name, bind in (("ipc", None), ("tcp", "tcp://127.0.0.1:0")):
            daemon = cleanup.enter_context(server_process(bind=bind))
            pids[f"{name} main"] = pid = daemon.process.pid
            pids[f"{name} fork"] = child_of(pid)
            addresses.append(daemon.address)

        def cycle():
            for address in addresses:
                with envwire.make(arguments.game, 2, address=address) as pool:
                    pool.reset(seed=0)
                    pool.step(pool.action_space.sample())

        flat = stays_flat(f"{arguments.cycles:,} cycles", cycle, arguments.cycles, pids)
        # One worker with half of the envs on each daemon, so that both transports are covered.
        with envwire.make(
            arguments.game, envs, address=addresses, envs_per_worker=envs // 2
        ) as pool:
            pool.reset(seed=0)
            pids |= {"ipc work": pool.worker_pids[0], "tcp work": pool.worker_pids[-1]}

            def step():
                pool.step(pool.action_space.sample())

            flat &= stays_flat(f"{arguments.steps:,} steps", step, arguments.steps // envs, pids)
    sys.exit(0 if flat else 1)


if __name__ == "__main__":
    main()
