"""Trains CartPole by the cross-entropy method in numpy, on batches from `envwire.open_batches`.

The envs are split into two groups, so that one group steps while the learner chooses the other's
actions.

Usage: python examples/own_learner.py [DAEMON_ADDRESS]
"""

import sys

import numpy as np

import envwire

NUM_ENVS, ELITE, STEPS = 32, 6, 100

random = np.random.default_rng(0)
mean, spread = np.zeros(4), np.ones(4)
address = sys.argv[1] if len(sys.argv) > 1 else None

with envwire.open_batches(
    "CartPole-v1", NUM_ENVS, seed=0, address=address, envs_per_worker="auto"
) as batches:
    for generation in range(3):
        # Each env tries one linear policy, and is scored by its first game.
        weights = random.normal(mean, spread, (NUM_ENVS, 4))
        scores, playing = np.zeros(NUM_ENVS), np.ones(NUM_ENVS, bool)
        for step in range(STEPS + 1):
            for _ in range(batches.groups):  # `take` returns the groups in turn.
                with batches.take() as batch:
                    data, envs = batch.arrays(), batches.env_ids[batch.group]
                    scores[envs] += data.reward * playing[envs]
                    playing[envs] &= ~data.game_ended
                    if step < STEPS:
                        pushes = (data.obs * weights[envs]).sum(axis=1) > 0
                        batches.send(batch.group, pushes.astype(int))
        best = weights[np.argsort(scores)[-ELITE:]]
        mean, spread = best.mean(axis=0), best.std(axis=0) + 0.02
        print(f"generation {generation}: mean score {scores.mean():.1f}")
        batches.reset()
