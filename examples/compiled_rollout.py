"""Compiles a policy together with its env steps into one graph, with `torch.compile`.

The script plays Pong from RAM with a fixed random policy, first uncompiled and then compiled. Both
print the same result.
"""

import torch

import envwire
from envwire.compat.torch import TorchPool

STEPS = 4
torch.manual_seed(0)
policy = torch.nn.Linear(4 * 128, 6)


def rollout(envs, obs):
    rewards = []
    for _ in range(STEPS):
        actions = policy(obs.flatten(1) / 255 - 0.5).argmax(1)
        obs, reward, _terminated, _truncated, _info = envs.step(actions)
        rewards.append(reward)
    return obs, torch.stack(rewards)


with envwire.make("pong", 8, obs_type="ram", envs_per_worker="auto") as pool, torch.no_grad():
    envs = TorchPool(pool)
    for name, play in {
        "plain": rollout,
        "compiled": torch.compile(rollout, fullgraph=True),
    }.items():
        obs, points = envs.reset(seed=0)[0], 0
        for _ in range(50):
            obs, rewards = play(envs, obs)
            points += rewards.sum()
        print(f"{name}: {points:g} points, and the last RAM sums to {obs.sum()}")
