"""Writes each kind of file that users keep, or goes on from those in a folder.

Usage: python -m compat.files REPORT write|go_on FOLDER
"""

import functools
import sys
from pathlib import Path

import envwire
from compat import checkpoints, pickles
from compat.envs import counter_class
from compat.moves import command, play, play_seats
from compat.reports import write_report
from envwire.testing import server_process

_POOLS = {
    "Atari": {"env": "breakout", "preset": "sb3"},
    "mock": {"env": "mock", "episode_length": 20},
    "Gymnasium": {"env": "CartPole-v1"},
    "CloneableEnv": {"env": counter_class()},
}
_GAMES = ("tictactoe_v3", "boxing_v2")


def write_pool(name, folder):
    with envwire.make(num_envs=2, seed=0, **_POOLS[name]) as pool:
        if name == "Gymnasium":
            pool.set_attr("gravity", [3.7, 24.8])
        pool.reset()
        play(pool, 50)
        pool.save(folder / f"{name}.pool")
        (folder / f"{name}.snapshot").write_bytes(pool.clone_state([1])[0].to_bytes())


def go_on_from_pool(name, folder):
    snapshot = envwire.Snapshot.from_bytes((folder / f"{name}.snapshot").read_bytes())
    with envwire.make(num_envs=2, seed=1, envs_per_worker=2, **_POOLS[name]) as pool:
        return {
            "load": pool.load(folder / f"{name}.pool"),
            "steps after the load": play(pool, 80),
            "restore": pool.restore_state(snapshot, [0]),
            "steps after the restore": play(pool, 80),
        }


def write_seats(game, folder):
    with _seats(game, seed=0) as pool:
        play_seats(pool, pool.reset(), 14)
        for version in (1, 2):  # One swap is under way, and one waits.
            pool.swap(1, version, when="episode_end")
        pool.save(folder / f"{game}.seats")


def go_on_from_seats(game, folder):
    with _seats(game, seed=1) as pool:
        batch = pool.load(folder / f"{game}.seats")
        return {"swaps": (pool.serving(1), pool.queued(1)), "steps": play_seats(pool, batch, 40)}


def _seats(game, seed):
    return envwire.make_multi_agent(game, 2, policies=[0, 1], shuffle_seats=True, seed=seed)


def write_keys(name, folder):
    for side in ("server", "client"):
        command("keygen", folder / side)


def go_on_with_keys(name, folder):
    flags = ["--key", f"{folder}/server.key_secret", "--allow-client", f"{folder}/client.key"]
    keys = {"key": folder / "client.key_secret", "server_key": folder / "server.key"}
    with (
        server_process(*flags, bind="tcp://127.0.0.1:0") as daemon,
        envwire.make("mock", seed=0, address=daemon.address, **keys) as pool,
    ):
        return {"reset": pool.reset()}


# For each kind of file: its cases, what writes one, and what goes on from it.
_KINDS = {
    "snapshot and saved pool": (_POOLS, write_pool, go_on_from_pool),
    "saved multi-agent pool": (_GAMES, write_seats, go_on_from_seats),
    "keys": (["from keygen"], write_keys, go_on_with_keys),
    "pickle": (pickles.PICKLES, pickles.write, pickles.go_on),
    "checkpoint": (checkpoints.RUNS, checkpoints.write, checkpoints.go_on),
}


def main(report, action, folder):
    checks = {}
    for kind, (cases, write, go_on) in _KINDS.items():
        function = {"write": write, "go_on": go_on}[action]
        checks |= {
            f"{kind}, {case}": functools.partial(function, case, Path(folder)) for case in cases
        }
    write_report(report, checks)


if __name__ == "__main__":
    main(*sys.argv[1:])
