"""Writes each kind of file that users store to a folder, or resumes from the files in a folder.

Usage: python -m compat.files REPORT write|resume FOLDER

REPORT receives JSON. Its "outcomes" hold, for each case, the fingerprint of the results or else the
error. Its "origins" are the paths from which this process and a worker imported envwire.
"""

import json
import sys
import traceback
from pathlib import Path

import envwire
from compat import checkpoints, pickles
from compat.envs import counter_class, make_counter
from compat.fingerprints import fingerprint
from compat.play import command, play, play_multi_agent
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


def resume_pool(name, folder):
    snapshot = envwire.Snapshot.from_bytes((folder / f"{name}.snapshot").read_bytes())
    with envwire.make(num_envs=2, seed=1, envs_per_worker=2, **_POOLS[name]) as pool:
        return {
            "load": pool.load(folder / f"{name}.pool"),
            "steps after the load": play(pool, 80),
            "restore": pool.restore_state(snapshot, [0]),
            "steps after the restore": play(pool, 80),
        }


def write_multi_agent(game, folder):
    with _make_multi_agent(game, seed=0) as pool:
        play_multi_agent(pool, pool.reset(), 14)
        for version in (1, 2):  # One swap is in progress, and the second is queued.
            pool.swap(1, version, when="episode_end")
        pool.save(folder / f"{game}.seats")


def resume_multi_agent(game, folder):
    with _make_multi_agent(game, seed=1) as pool:
        batch = pool.load(folder / f"{game}.seats")
        return {
            "swaps": (pool.serving(1), pool.queued(1)),
            "steps": play_multi_agent(pool, batch, 40),
        }


def _make_multi_agent(game, seed):
    return envwire.make_multi_agent(game, 2, policies=[0, 1], shuffle_seats=True, seed=seed)


def write_keys(name, folder):
    for side in ("server", "client"):
        command("keygen", folder / side)


def use_keys(name, folder):
    flags = ["--key", f"{folder}/server.key_secret", "--allow-client", f"{folder}/client.key"]
    keys = {"key": folder / "client.key_secret", "server_key": folder / "server.key"}
    with (
        server_process(*flags, bind="tcp://127.0.0.1:0") as daemon,
        envwire.make("mock", seed=0, address=daemon.address, **keys) as pool,
    ):
        return {"reset": pool.reset()}


# For each kind of file: its cases, the function that writes one, and the one that resumes.
_KINDS = {
    "snapshot and saved pool": (_POOLS, write_pool, resume_pool),
    "saved multi-agent pool": (_GAMES, write_multi_agent, resume_multi_agent),
    "keys": (["from keygen"], write_keys, use_keys),
    "pickle": (pickles.PICKLES, pickles.write, pickles.resume),
    "training checkpoint": (checkpoints.RUNS, checkpoints.write, checkpoints.resume),
}


def outcome_of(function, case, folder):
    try:
        return {"fingerprint": fingerprint(function(case, folder))}
    except Exception:
        return {"error": traceback.format_exc()}


def main(report, action, folder):
    outcomes = {}
    for kind, (cases, write, resume) in _KINDS.items():
        function = {"write": write, "resume": resume}[action]
        for case in cases:
            outcomes[f"{kind}, {case}"] = outcome_of(function, case, Path(folder))
    with envwire.make(make_counter) as pool:
        origins = [envwire.__file__, *pool.get_attr("origin")]
    Path(report).write_text(json.dumps({"origins": origins, "outcomes": outcomes}))


if __name__ == "__main__":
    main(*sys.argv[1:])
