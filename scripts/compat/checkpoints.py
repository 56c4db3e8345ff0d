"""Short training runs, which one version writes, and another evaluates and resumes."""

import json

import numpy as np

from compat.play import command

_ON_CPU = ("--device", "cpu")
_SMALL = "--num-envs 4 --rollout-steps 8 --hidden-size 16 --epochs 1 --minibatches 2"
_SELF_PLAY = "--self-play --freeze-every 1 --swap-every 1 --opponents 3"
_STEPS = 128
RUNS = {
    "PPO on Atari": f"breakout {_SMALL} -o screen_size=40",
    "PPO with an LSTM": f"CartPole-v1 {_SMALL} --lstm",
    "self-play": f"tictactoe {_SMALL} {_SELF_PLAY}",
}


def write(name, folder):
    _train(*RUNS[name].split(), "--out", folder / name, "--total-steps", _STEPS)


def resume(name, folder):
    run = folder / name
    observed = {"evaluation": _evaluate(run)}
    before = _weights(run)
    _train("--resume", run, "--total-steps", 3 * _STEPS)
    after = _weights(run)
    assert any((before[key] != after[key]).any() for key in before), "Resuming learned nothing."
    return observed | {"weights after resuming": after, "evaluation after resuming": _evaluate(run)}


def _train(*words):
    command("train", *words, *_ON_CPU, "--threads", 1)


def _evaluate(run):
    return json.loads(command("eval", run, "--games", 2, "--max-steps", 150, "--json", *_ON_CPU))


def _weights(run):
    """Return the arrays of the network and the optimizer from a run's training checkpoint.

    The other entries cannot be compared: they hold times, and snapshots in a version's own format.
    """
    with np.load(run / "checkpoint.npz") as entries:
        return {key: entries[key] for key in entries if key.startswith(("agent/", "adam/"))}
