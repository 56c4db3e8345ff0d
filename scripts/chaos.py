"""Kill and stop random workers at random moments while Breakout is played.

The trajectory must hash to the same value as an undisturbed one: python scripts/chaos.py [FAULTS]
"""

import contextlib
import hashlib
import os
import random
import signal
import sys
import threading
import warnings

import numpy as np

import envwire

OPTIONS = {"seed": 0, "envs_per_worker": 2, "noop_max": 5, "life_loss": "continue"}
ENVS = 4
MAX_IN_A_ROW = 2  # Strikes within one step. Ones that outrun recovery would stop all play.
STOP_SHARE = 0.1  # A stop costs a whole timeout, so they are the rarer kind.


def play(pool, keep_going):
    """Step, clone, restore and reset. Return the trajectory's hash and its length."""
    rng, digest, step = np.random.default_rng(0), hashlib.sha256(), 0
    pool.reset()
    while keep_going(step):
        step += 1
        obs, reward, terminated, truncated, info = pool.step(rng.integers(4, size=ENVS))
        for array in (obs, reward, terminated, truncated, info["lives"], info["executed_action"]):
            digest.update(array.tobytes())
        if step % 20 == 0:
            source, target = rng.integers(ENVS, size=2)
            digest.update(pool.restore_state(pool.clone_state([source]), [target])[0].tobytes())
        if step % 70 == 0:
            digest.update(pool.reset_indices([rng.integers(ENVS)])[0].tobytes())
    return digest.hexdigest(), step


def strike(pool, faults, struck, stepped, done):
    chance, in_a_row = random.Random(0), 0
    while len(struck) < faults and not done.wait(chance.expovariate(1 / 0.15)):
        if stepped.is_set():
            stepped.clear()
            in_a_row = 0
        pid = chance.choice(pool.worker_pids)  # 0 while the worker is being replaced.
        if pid and pid not in struck and in_a_row < MAX_IN_A_ROW:
            kind = signal.SIGSTOP if chance.random() < STOP_SHARE else signal.SIGKILL
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, kind)
                struck[pid] = kind
                in_a_row += 1


def run(faults, timeout_s=1.0):
    """Return the two hashes, the steps played, the signals sent and the recoveries counted."""
    struck, stepped, done = {}, threading.Event(), threading.Event()

    def keep_going(step):
        stepped.set()
        return striker.is_alive() or step % 10

    with envwire.make("breakout", ENVS, step_timeout_s=timeout_s, **OPTIONS) as pool:
        striker = threading.Thread(target=strike, args=(pool, faults, struck, stepped, done))
        striker.start()
        try:
            with warnings.catch_warnings(action="ignore", category=envwire.FaultWarning):
                disturbed, steps = play(pool, keep_going)
        finally:
            done.set()
            striker.join()
        recoveries = pool.counters()["recoveries"]
    with envwire.make("breakout", ENVS, on_fault="raise", **OPTIONS) as pool:
        calm, _ = play(pool, lambda step: step < steps)
    return disturbed, calm, steps, list(struck.values()), recoveries


if __name__ == "__main__":
    disturbed, calm, steps, signals, recoveries = run(int(sys.argv[1]) if sys.argv[1:] else 1000)
    print(f"{signals.count(signal.SIGKILL)} kills and {signals.count(signal.SIGSTOP)} stops")
    print(f"{recoveries} recoveries in {steps} steps of {ENVS} envs")
    print(f"disturbed   {disturbed}\nundisturbed {calm}")
    sys.exit(disturbed != calm)
