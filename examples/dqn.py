"""Double DQN with n-step returns, on envwire's replay buffer.

    python examples/dqn.py CartPole-v1
    python examples/dqn.py pong --steps 8000000 --envs 64 --batch 256 --hidden 256 \\
        --learning-rate 5e-4 --target-every 200

An Atari game is learned from its RAM.
"""

import argparse
import collections
import copy
import time

import numpy as np
import torch
from torch import nn

import envwire

GAMMA, N_STEP = 0.99, 5


def train(env, steps, envs, batch, hidden, learning_rate, target_every, seed=0):
    """Return the mean score of the last 50 games."""
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    random, scores = np.random.default_rng(seed), collections.deque([np.nan], maxlen=50)
    atari = {"obs_type": "ram", "frame_stack": 2, "reward_clip": True} if env.islower() else {}
    with envwire.make(env, envs, seed=seed, envs_per_worker="auto", **atari) as pool:
        buffer = envwire.ReplayBuffer(pool, 500_000, N_STEP, GAMMA, seed=seed)
        obs, _ = pool.reset()
        while len(buffer) < steps // 100:
            obs, *_ = pool.step(random.integers(pool.single_action_space.n, size=envs))

        # Standardise the inputs by the moments of that random play.
        seen = torch.from_numpy(buffer.sample(10_000).obs).float().flatten(1)
        mean, std = seen.mean(0), seen.std(0) + (8 if atari else 0.01)
        online = nn.Sequential(
            *(nn.Linear(len(mean), hidden), nn.LayerNorm(hidden), nn.ReLU()),
            *(nn.Linear(hidden, hidden), nn.LayerNorm(hidden), nn.ReLU()),
            nn.Linear(hidden, pool.single_action_space.n),
        )
        target = copy.deepcopy(online)
        optimizer = torch.optim.Adam(online.parameters(), learning_rate, fused=True)

        def q(network, obs):
            return network((torch.from_numpy(obs).flatten(1) - mean) / std)

        updates, running, began = steps // envs, np.zeros(envs), time.monotonic()
        for update in range(1, updates + 1):
            with torch.no_grad():
                actions = q(online, obs).argmax(1).numpy()
            explores = random.random(envs) < max(1 - 10 * update / updates, 0.01)
            actions[explores] = random.integers(pool.single_action_space.n, size=explores.sum())
            pool.send(actions)  # The envs step while the network learns.

            sample = buffer.sample(batch)
            with torch.no_grad():
                best = q(online, sample.next_obs).argmax(1, keepdim=True)
                values = q(target, sample.next_obs).gather(1, best)[:, 0].numpy()
            goals = torch.from_numpy(sample.rewards + sample.discounts * values)
            chosen = q(online, sample.obs).gather(1, torch.from_numpy(sample.actions)[:, None])
            optimizer.zero_grad()
            nn.functional.smooth_l1_loss(chosen[:, 0], goals).backward()
            optimizer.param_groups[0]["lr"] = learning_rate * (1 - update / updates)
            optimizer.step()
            if update % target_every == 0:
                target.load_state_dict(online.state_dict())

            obs, reward, terminated, truncated, info = pool.recv()
            running += info.get("raw_reward", reward)
            scores.extend(running[terminated | truncated])
            running[terminated | truncated] = 0
            if update % (updates // 20) == 0:
                seconds = time.monotonic() - began
                print(
                    f"{update * envs:,} steps, {seconds:.0f} s: {np.nanmean(scores):.1f}",
                    flush=True,
                )
    return np.nanmean(scores)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("env", help="An Atari game's plain name, or a Gymnasium id.")
    parser.add_argument("--steps", type=int, default=80_000)
    parser.add_argument("--envs", type=int, default=32)
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--hidden", type=int, default=64)
    parser.add_argument("--learning-rate", type=float, default=2e-3)
    parser.add_argument("--target-every", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    train(**vars(parser.parse_args()))
