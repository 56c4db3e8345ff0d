"""Compare training steps per second on the CPU: envwire, and the same PPO on AsyncVectorEnv.

Usage: python scripts/compare_training.py [--game pong] [--seconds 200]

Both sides run the same Learner with the settings of `envwire train`. They take turns, one
iteration each, so that the machine's drift hits both alike.
"""

import argparse
import contextlib
import dataclasses
import functools
import itertools
import json
import statistics
import time
import types

import gymnasium
import numpy as np

from envwire.steppath.ring import BlockLayout
from envwire.system import host
from envwire.trainer.batches.consumer import BatchData
from envwire.trainer.runs.settings import settings_for


def gymnasium_game(game):
    """What the default preset plays. The learner stacks the frames, as it does for envwire."""
    import ale_py

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    env = ale_py.AtariEnv(
        game=game, obs_type="grayscale", frameskip=1, max_num_frames_per_episode=108_000
    )
    return gymnasium.wrappers.AtariPreprocessing(env, noop_max=0)


class GymnasiumBatches:
    """An AsyncVectorEnv in the trainer's process, behind as much of Batches as a Learner uses."""

    groups, group = 1, 0

    def __init__(self, game, num_envs):
        makers = [functools.partial(gymnasium_game, game)] * num_envs
        self._envs = gymnasium.vector.AsyncVectorEnv(makers, copy=False, context="fork")
        self.num_envs, self.single_action_space = num_envs, self._envs.single_action_space
        self.single_observation_space = gymnasium.spaces.Box(0, 255, (1, 84, 84), np.uint8)
        dtypes = {"reward": "float32", "game_return": "float64", "game_length": "int64"}
        fields = {
            field.name: (dtypes.get(field.name, "bool"), (num_envs,))
            for field in dataclasses.fields(BatchData)
        }
        fields["obs"] = ("uint8", (num_envs, 1, 84, 84))
        fields["legal_mask"] = ("bool", (num_envs, int(self.single_action_space.n)))
        self._layout = BlockLayout(fields)
        self.slot_bytes = self._layout.size
        self._raw = np.zeros(self.slot_bytes, np.uint8)
        self._data = data = types.SimpleNamespace(**self._layout.views(self._raw))
        data.obs[:, 0], _ = self._envs.reset(seed=0)
        data.first[:] = data.legal_mask[:] = True
        self._stepping = False

    def send(self, group, actions):
        self._envs.step_async(actions)
        self._stepping = True

    def take(self):
        if self._stepping:
            data = self._data
            data.first[:] = data.terminated | data.truncated
            data.valid[:] = ~data.first
            data.obs[:, 0], reward, data.terminated[:], data.truncated[:], _ = (
                self._envs.step_wait()
            )
            data.reward[:] = np.sign(reward)
        return self

    def arrays(self):
        return self._data

    def packed(self):
        import torch

        return torch.from_numpy(self._raw)

    def unpack(self, packed):
        from envwire.trainer.batches.tensors import tensor_views

        return BatchData(**tensor_views(self._layout, packed))

    def close(self):
        self._envs.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass


def compare(game, seconds, given):
    settings = settings_for(given, atari=True, gpu=False)
    with contextlib.ExitStack() as cleanup:
        theirs = cleanup.enter_context(
            contextlib.closing(GymnasiumBatches(game, settings.num_envs))
        )

        import torch  # After Gymnasium's fork, which torch's threads would not survive.

        from envwire.trainer.ppo.learner import ACTIVITIES, Learner
        from envwire.trainer.ppo.rollout import Stacking
        from envwire.trainer.ppo.start import start_ppo
        from envwire.trainer.runs.plan import RunPlan
        from envwire.training import FACTORY

        cpu = torch.device("cpu")
        ours, _ = cleanup.enter_context(
            start_ppo(RunPlan(FACTORY, game, {"reward_clip": True}, settings, cpu))
        )
        baseline = Learner(theirs, settings, cpu, Stacking(4))
        # Gymnasium's envs stand still while the agent acts, so it may gain from all the cores.
        sides = {
            "envwire": (ours, ours.acting_threads),
            "gymnasium, acting on one thread": (baseline, 1),
            "gymnasium, acting on all cores": (baseline, host.usable_cores()),
        }
        ours.iterate(), baseline.iterate()  # To warm up.
        rows, deadline = {name: [] for name in sides}, time.monotonic() + seconds
        orders = itertools.cycle(itertools.permutations(sides))
        while len(rows["envwire"]) < 2 or time.monotonic() < deadline:
            for name in next(orders):
                learner, learner.acting_threads = sides[name]
                rows[name].append(learner.iterate())

    rates = {name: [row["steps_per_second"] for row in own] for name, own in rows.items()}
    means = {name: statistics.harmonic_mean(own) for name, own in rates.items()}
    for name, own in rows.items():
        shares = (
            f"{a} {statistics.fmean(row[f'share_{a}'] for row in own):.0%}" for a in ACTIVITIES
        )
        print(f"{name}: {means[name]:,.0f} steps/s ({', '.join(shares)})")
    best = max(list(sides)[1:], key=means.get)
    ratios = [a / b for a, b in zip(rates["envwire"], rates[best], strict=True)]
    low, _, high = statistics.quantiles(ratios)
    print(
        f"{means['envwire'] / means[best]:.2f}x the faster Gymnasium; the middle half of "
        f"{len(ratios)} rounds lies between {low:.2f} and {high:.2f}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--game", default="pong")
    parser.add_argument("--seconds", type=float, default=200)
    parser.add_argument("--settings", type=json.loads, default={}, help='Such as {"epochs": 2}.')
    flags = parser.parse_args()
    compare(flags.game, flags.seconds, flags.settings)
