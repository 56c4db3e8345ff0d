"""PPO for Atari in torch, in one file, on EnvPool's interface.

With `import envpool` in place of envwire's import, the same script runs on EnvPool.
"""

import argparse
import time

import torch
from torch import nn
from torch.distributions import Categorical

from envwire.compat import envpool

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--env-id", default="Pong-v5")
for name, default in {"num-envs": 8, "num-steps": 128, "updates": 10_000, "noop-max": 30}.items():
    parser.add_argument(f"--{name}", type=int, default=default)
args = parser.parse_args()
GAMMA, LAMBDA, CLIP, LEARNING_RATE, EPOCHS, MINIBATCHES = 0.99, 0.95, 0.1, 2.5e-4, 4, 4

envs = envpool.make(
    args.env_id,
    env_type="gym",
    num_envs=args.num_envs,
    episodic_life=True,
    reward_clip=True,
    noop_max=args.noop_max,
    seed=1,
)
torch.manual_seed(1)
device = "cuda" if torch.cuda.is_available() else "cpu"
layers = [nn.Conv2d(4, 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU()]
layers += [nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Flatten(), nn.Linear(3136, 512), nn.ReLU()]
network = nn.Sequential(*layers, nn.Linear(512, envs.action_space.n + 1)).to(device)
optimizer = torch.optim.Adam(network.parameters(), LEARNING_RATE, eps=1e-5)


def policy_and_value(obs):
    outputs = network(obs / 255)
    return Categorical(logits=outputs[:, 1:]), outputs[:, 0]


@torch.no_grad()
def rollout(obs):
    """Play `num_steps` steps. Return the last observation, a training batch, and the points won."""
    samples, outcomes, points = [], [], 0
    for _ in range(args.num_steps):
        policy, value = policy_and_value(obs)
        samples.append((obs, actions := policy.sample(), policy.log_prob(actions)))
        *results, info = envs.step(actions.cpu().numpy())
        obs, reward, terminated, truncated = (torch.as_tensor(x, device=device) for x in results)
        outcomes.append((value, reward, terminated | truncated))
        points += info["reward"].sum()
    advantage, next_value = 0, policy_and_value(obs)[1]
    for at, (value, reward, done) in reversed(list(enumerate(outcomes))):
        advantage = reward - value + GAMMA * ~done * (next_value + LAMBDA * advantage)
        samples[at], next_value = (*samples[at], advantage, advantage + value), value
    return obs, [torch.cat(column) for column in zip(*samples, strict=True)], points


def learn(obs, actions, old_log_probs, advantages, returns):
    policy, values = policy_and_value(obs)
    ratios = (policy.log_prob(actions) - old_log_probs).exp()
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    objective = torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
    loss = (0.25 * (values - returns) ** 2 - objective - 0.01 * policy.entropy()).mean()
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(network.parameters(), 0.5)
    optimizer.step()
    return loss.item()


obs, began = torch.as_tensor(envs.reset()[0], device=device), time.perf_counter()
for update in range(1, args.updates + 1):
    obs, batch, points = rollout(obs)
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(batch[0])).chunk(MINIBATCHES):
            loss = learn(*(each[rows] for each in batch))
    rate = update * len(batch[0]) / (time.perf_counter() - began)
    print(f"update {update}: points {points:g}, loss {loss:.6f}; {rate:.0f} steps/s")
envs.close()
