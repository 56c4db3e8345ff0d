"""Kill and stop random workers at random moments while Breakout, then CartPole, is played.

Some kills are timed to land while a worker writes its frames to the pool's memory. The trajectory
must hash to the same value as an undisturbed one. CartPole runs under wrappers whose running
statistics outlive its episodes.

Usage: python scripts/chaos.py [FAULTS]
"""

import contextlib
import os
import random
import signal
import sys
import threading
import time
import warnings
import zlib

import gymnasium
import numpy as np
from gymnasium.wrappers import NormalizeObservation, NormalizeReward

import envwire
from envwire.client.inspection import workers_of


def normalized():
    return NormalizeReward(NormalizeObservation(gymnasium.make("CartPole-v1")))


# A deep stack makes a write take long enough to be hit.
BREAKOUT = {"env": "breakout", "noop_max": 5, "life_loss": "continue", "frame_stack": 64}
CASES = {"Breakout": BREAKOUT, "CartPole": {"env": normalized}}
ENVS = 4
MAX_IN_A_ROW = 2  # Strikes within one step. Ones that outrun recovery would stop all play.
STOP_SHARE = 0.1  # A stop costs a whole timeout, so they are the rarer kind.
AIMED_SHARE = 0.5


def play(pool, keep_going):
    """Step, clone, restore, branch and reset. Return the trajectory's hash and its length."""
    rng, digest, step = np.random.default_rng(0), 0, 0
    choices = pool.single_action_space.n
    pool.reset()
    while keep_going(step):
        step += 1
        obs, reward, terminated, truncated, info = pool.step(rng.integers(choices, size=ENVS))
        extras = [info[key] for key in ("error_code", "lives", "executed_action") if key in info]
        for array in (obs, reward, terminated, truncated, *extras):
            digest = zlib.crc32(array, digest)
        if step % 20 == 0:
            source, target = rng.integers(ENVS, size=2)
            digest = zlib.crc32(pool.restore_state(pool.clone_state([source]), [target])[0], digest)
        if step % 30 == 0:
            states = pool.keep_states()
            obs, *_, info = pool.branch(
                rng.permutation(states), rng.integers(choices, size=(3, ENVS))
            )
            digest = zlib.crc32(obs, digest)
            pool.drop_states([*states, *info["state"]])
        if step % 70 == 0:
            digest = zlib.crc32(pool.reset_indices([rng.integers(ENVS)])[0], digest)
    return f"{digest:08x}", step


def strike(pool, faults, struck, stepped, done):
    chance, in_a_row = random.Random(0), 0
    while len(struck) < faults and not done.wait(chance.expovariate(1 / 0.15)):
        if stepped.is_set():
            stepped.clear()
            in_a_row = 0
        worker = chance.choice(workers_of(pool, journals=False))
        pid = worker.pid  # 0 while the worker is being replaced.
        if pid and pid not in struck and in_a_row < MAX_IN_A_ROW:
            kind = signal.SIGSTOP if chance.random() < STOP_SHARE else signal.SIGKILL
            give_up = time.monotonic() + 0.2 * (chance.random() < AIMED_SHARE)
            while time.monotonic() < give_up and not worker.is_writing():
                os.sched_yield()
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, kind)
                struck[pid] = kind, worker
                in_a_row += 1


def run(faults, timeout_s=1.0, case="Breakout"):
    """Return the two hashes, the steps played, the strikes and the recoveries counted.

    A strike is a signal, and whether it landed in a write.
    """
    struck, stepped, done = {}, threading.Event(), threading.Event()

    def keep_going(step):
        stepped.set()
        return striker.is_alive() or step % 10

    options = {"num_envs": ENVS, "seed": 0, "envs_per_worker": 2, **CASES[case]}
    with envwire.make(step_timeout_s=timeout_s, **options) as pool:
        striker = threading.Thread(target=strike, args=(pool, faults, struck, stepped, done))
        striker.start()
        try:
            with warnings.catch_warnings(action="ignore", category=envwire.FaultWarning):
                disturbed, steps = play(pool, keep_going)
        finally:
            done.set()
            striker.join()
        recoveries = pool.counters()["recoveries"]
    with envwire.make(on_fault="raise", **options) as pool:
        calm, _ = play(pool, lambda step: step < steps)
    strikes = [(kind, worker.is_writing()) for kind, worker in struck.values()]
    return disturbed, calm, steps, strikes, recoveries


def report(case, faults):
    disturbed, calm, steps, strikes, recoveries = run(faults, case=case)
    signals, in_writes = zip(*strikes, strict=True)
    print(
        f"{case}: {signals.count(signal.SIGKILL)} kills and {signals.count(signal.SIGSTOP)} stops"
    )
    print(f"{sum(in_writes)} of them landed in the middle of a write")
    print(f"{recoveries} recoveries in {steps} steps of {ENVS} envs")
    print(f"disturbed   {disturbed}\nundisturbed {calm}")
    return disturbed == calm


if __name__ == "__main__":
    equal = [report(case, int(sys.argv[1]) if sys.argv[1:] else 1000) for case in CASES]
    sys.exit(not all(equal))
