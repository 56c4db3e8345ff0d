"""Kill and stop random workers at random moments while Breakout, then CartPole, is played.

Some kills are timed to land while a worker writes its frames to the pool's memory. The trajectory
must hash to the same value as an undisturbed one. CartPole runs under wrappers whose running
statistics outlive its episodes.

Usage: python scripts/chaos.py [FAULTS IN ALL]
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


# A deep frame stack makes a worker's write last long enough for a signal to land in it.
BREAKOUT = {"env": "breakout", "noop_max": 5, "life_loss": "continue", "frame_stack": 64}
CASES = {
    "Breakout": BREAKOUT,
    "Breakout on threads": BREAKOUT | {"envs_per_worker": "auto"},
    "Breakout over ZeroMQ": BREAKOUT | {"transport": "zmq"},
    "CartPole": {"env": normalized},
}
ENVS = 4
MAX_FAULTS_PER_STEP = 2  # If faults came faster than recoveries, no step would ever finish.
STOP_SHARE = 0.1  # Faults that are SIGSTOP, not SIGKILL. Few, as each costs a whole timeout.
AIMED_SHARE = 0.5  # Faults that first wait until the worker is writing frames.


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


def inject_faults(pool, faults, signalled, stepped, done):
    """Signal random workers until `faults` processes are in `signalled`, or `done` is set."""
    rng, in_this_step = random.Random(0), 0
    while len(signalled) < faults and not done.wait(rng.expovariate(1 / 0.15)):
        if stepped.is_set():
            stepped.clear()
            in_this_step = 0
        worker = rng.choice(workers_of(pool, journals=False))
        pid = worker.pid  # 0 while the worker is being replaced.
        if pid and pid not in signalled and in_this_step < MAX_FAULTS_PER_STEP:
            kind = signal.SIGSTOP if rng.random() < STOP_SHARE else signal.SIGKILL
            deadline = time.monotonic() + 0.2 * (rng.random() < AIMED_SHARE)
            while time.monotonic() < deadline and not worker.is_writing():
                os.sched_yield()
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, kind)
                signalled[pid] = kind, worker
                in_this_step += 1


def run(faults, timeout_s=1.0, case="Breakout"):
    """Play once with faults, and once without.

    Return the two trajectories' hashes, the number of steps, the faults and the number of
    recoveries. Each fault is a pair: the signal, and whether it landed in a write.
    """
    signalled, stepped, done = {}, threading.Event(), threading.Event()

    def keep_going(step):
        stepped.set()
        return injector.is_alive() or step % 10

    options = {"num_envs": ENVS, "seed": 0, "envs_per_worker": 2, **CASES[case]}
    with envwire.make(step_timeout_s=timeout_s, **options) as pool:
        injector = threading.Thread(
            target=inject_faults, args=(pool, faults, signalled, stepped, done)
        )
        injector.start()
        try:
            with warnings.catch_warnings(action="ignore", category=envwire.FaultWarning):
                disturbed, steps = play(pool, keep_going)
        finally:
            done.set()
            injector.join()
        recoveries = pool.counters()["recoveries"]
    with envwire.make(on_fault="raise", **options) as pool:
        undisturbed, _ = play(pool, lambda step: step < steps)
    injected = [(kind, worker.is_writing()) for kind, worker in signalled.values()]
    return disturbed, undisturbed, steps, injected, recoveries


def report(case, faults):
    disturbed, undisturbed, steps, injected, recoveries = run(faults, case=case)
    signals, in_writes = zip(*injected, strict=True)
    print(
        f"{case}: {signals.count(signal.SIGKILL)} kills and {signals.count(signal.SIGSTOP)} stops"
    )
    print(f"{sum(in_writes)} of them landed in the middle of a write")
    print(f"{recoveries} recoveries in {steps} steps of {ENVS} envs")
    print(f"disturbed   {disturbed}\nundisturbed {undisturbed}")
    return disturbed == undisturbed


if __name__ == "__main__":
    faults = int(sys.argv[1]) if sys.argv[1:] else 1000
    equal = [report(case, faults // len(CASES)) for case in CASES]
    sys.exit(not all(equal))
