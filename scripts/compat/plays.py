"""What a client does with daemons of either version. Each play returns all that it saw.

Usage: python -m compat.plays REPORT PLACES. PLACES is JSON: for each way to reach a daemon, the
keywords of `make` that do so.
"""

import functools
import json
import os
import signal
import sys

import envwire
from compat.moves import command, play, play_seats, random_actions
from compat.reports import write_report


def atari(place):
    with envwire.make("breakout", 2, seed=0, info_keys=("ram",), **place) as pool:
        return _tour(pool) | {"render": pool.render()}


def packed_atari(place):
    options = {"preset": "sb3", "envs_per_worker": 2, "autoreset_mode": "SameStep"}
    with envwire.make("breakout", 4, seed=0, **options, **place) as pool:
        return _tour(pool)


def mock(place):
    script = {"episode_length": 7, "lives": [2, 2, 1], "echo": True}
    faults = {"raise_at": 5, "fault_envs": [1], "on_fault": "truncate"}
    layout = envwire.Layout(legal="mask")
    with envwire.make("mock", 3, seed=0, layout=layout, **script, **faults, **place) as pool:
        seen = {"reset": pool.reset(), "steps": play(pool, 20)}
        pool.send([1, 2], [0, 2])
        return seen | {"received": pool.recv([0, 2]), "partly reset": pool.reset_indices([0], [5])}


def gymnasium_env(place):
    with envwire.make("CartPole-v1", 3, seed=0, envs_per_worker=2, **place) as pool:
        pool.set_attr("gravity", [3.7, 9.8, 24.8])
        return _tour(pool) | {"gravity": pool.get_attr("gravity")}


def continuous_actions(place):
    with envwire.make("Pendulum-v1", 2, seed=0, max_episode_steps=25, **place) as pool:
        return _tour(pool)


def cloneable_env(place):
    with envwire.make("Counter-v0", 2, seed=0, **place) as pool:
        return _tour(pool)


def multi_agent(place):
    seen, options = {}, {"policies": [0, 1], "shuffle_seats": True, "seed": 0} | place
    for game in ("tictactoe_v3", "boxing_v2"):
        with envwire.make_multi_agent(game, 2, **options) as pool:
            before = play_seats(pool, pool.reset(), 12)
            swap = pool.swap(1, version=3)
            saved = pool.clone_all()
            after = play_seats(pool, swap.fresh, 12)
            seen[game] = before, swap, after, play_seats(pool, pool.restore_all(saved), 12)
    return seen


def killed_worker(place):
    seen = {}
    for env in ("breakout", "CartPole-v1"):
        with envwire.make(env, 2, seed=0, **place) as pool:
            pool.reset()
            before = play(pool, 30)
            os.kill(pool.worker_pids[1], signal.SIGKILL)
            seen[env] = before, play(pool, 30), pool.counters()
            assert pool.counters()["recoveries"] == 1, pool.counters()
    return seen


def refusal(place):
    try:
        envwire.make("Acrobot-v1", **place).close()
    except envwire.Error as error:
        return {"type": type(error).__name__, "code": int(error.code)}
    raise AssertionError("The daemon served an env that it does not allow.")


def status(place):
    flags = []
    if "key" in place:
        flags = ["--key", place["key"], "--server-key", place["server_key"]]
    report = json.loads(command("status", place["address"], "--json", *flags))
    return dict.fromkeys(report, "present")


def own_env(place):
    """`envwire worker` brings the env, so the client names none."""
    with envwire.make(seed=0, **place) as pool:
        return _tour(pool)


SERVER_PLAYS = (
    *(atari, packed_atari, mock, gymnasium_env, continuous_actions, cloneable_env, multi_agent),
    *(killed_worker, refusal, status),
)


def _tour(pool):
    """Step, roll out, and go on from a clone, which has been bytes meanwhile, in other slots."""
    seen = {"reset": pool.reset(), "steps": play(pool, 60)}
    stored = [each.to_bytes() for each in pool.clone_state()]
    seen["rollout"] = pool.rollout(random_actions(pool, 20))
    seen["restore"] = pool.restore_state(list(map(envwire.Snapshot.from_bytes, stored[::-1])))
    return seen | {"steps after the restore": play(pool, 30)}


def main(report, places):
    checks = {}
    for way, place in json.loads(places).items():
        for each in [own_env] if way.startswith("worker") else SERVER_PLAYS:
            checks[f"{way}, {each.__name__.replace('_', ' ')}"] = functools.partial(each, place)
    write_report(report, checks)


if __name__ == "__main__":
    main(*sys.argv[1:])
