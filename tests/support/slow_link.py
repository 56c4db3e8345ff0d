"""Plays two half batches over a link with delay; test_network.py runs it in a network namespace."""

import json
import time

import numpy as np
from helpers import digest
from link_delay import delayed_daemon

import envwire


def play(**options):
    """Return the results' hash, and the time that the fastest whole step took."""
    halves, actions = (
        np.arange(8).reshape(-1, 2).T,
        np.random.default_rng(0).integers(4, size=(60, 4)),
    )
    with envwire.make("breakout", 8, seed=0, envs_per_worker="auto", **options) as pool:
        seen, times = [pool.reset()], []
        pool.send(actions[0], halves[0])
        for step, each in enumerate(actions[1:], 1):
            pool.send(each, halves[step % 2])
            seen.append(pool.recv(halves[1 - step % 2]))
        seen.append(pool.recv(halves[step % 2]))
        for _ in range(5):
            began = time.perf_counter()
            seen.append(pool.step(np.ones(8, int)))
            times.append(time.perf_counter() - began)
    return digest(seen), min(times)


if __name__ == "__main__":
    found = {"local": play()}
    with delayed_daemon() as (connection, delay_s):
        for delay_ms in (1, 10):
            delay_s.value = delay_ms / 1000
            found[delay_ms] = play(connect_timeout_s=60, **connection)
    print(json.dumps(found))
