"""Running moments, the adapted rate, the judging of a stale rollout, and PQN's parts."""

import copy
import dataclasses

import numpy as np
import pytest
import torch
from gymnasium import spaces

from envwire.trainer.networks.agent import Agent
from envwire.trainer.networks.heads import EpsilonGreedy
from envwire.trainer.networks.moments import Moments
from envwire.trainer.ppo import experience, maths
from envwire.trainer.runs.recipes import with_recipe
from envwire.trainer.runs.settings import settings_for

VECTOR, IMAGE = spaces.Box(-9, 9, (2,)), spaces.Box(0, 255, (2, 36, 36), np.uint8)


def alone(_):
    pass


def played_by(agent, space, steps=5, envs=3):
    generator = torch.manual_seed(0)
    obs = torch.as_tensor(np.array([space.sample() for _ in range(steps * envs)]))
    first, legal = torch.rand(steps * envs) < 0.3, torch.ones(steps * envs, 3, dtype=torch.bool)
    with torch.no_grad():
        policy, values, _ = agent([obs], legal, first, memory := agent.new_memory(envs))
    actions = agent.head.sample(policy, generator)
    flat = {
        "legal": legal,
        "first": first,
        "actions": actions,
        "rewards": torch.randn(steps * envs),
    }
    flat |= {"log_probs": agent.head.log_prob(policy, actions), "valid": ~first.roll(-envs)}
    flat |= {"terminated": first & False, "truncated": first & False}
    return experience.Experience(
        obs=[obs.unflatten(0, (steps, envs))],
        memory=memory,
        values=torch.cat([values.view(steps, envs), torch.zeros(1, envs)]),
        **{name: each.unflatten(0, (steps, envs)) for name, each in flat.items()},
    )


def test_moments_are_those_of_all_valid_samples():
    torch.manual_seed(0)
    parts, moments = [torch.randn(n, 3) * n + n for n in (5, 40, 1, 9)], Moments((3,))
    masks = [torch.arange(len(part)) % 3 != 0 for part in parts]
    for part, valid in zip(parts, masks, strict=True):
        moments.add(part, valid, alone)
    every = torch.cat(parts)[torch.cat(masks)]
    torch.testing.assert_close(
        (moments.variance, moments.mean), torch.var_mean(every, 0, correction=0)
    )
    torch.testing.assert_close(moments(every).std(0, correction=0), torch.ones(3))
    assert moments(every + 1e6).unique().tolist() == [5]


def test_a_normalising_cnn_is_the_plain_one_on_standardised_pixels():
    agent = Agent(IMAGE, spaces.Discrete(3), 8, normalize_obs=True)
    x = played_by(agent, IMAGE, steps=20)
    experience.update_input_moments(agent, x, 3, alone)
    images = x.obs[0][x.valid]
    variance, mean = torch.var_mean(images / 255, 0, correction=0)
    maps = agent.encoder.convolutions((images / 255 - mean) / (variance + 1e-5).sqrt())
    expected = agent.encoder.dense(maps.permute(0, 2, 3, 1).flatten(1)).relu()
    found = agent.encoder([images], agent.input_moments)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("lstm", [False, True])
def test_a_rollout_is_judged_as_by_the_newer_agent(lstm):
    old = Agent(VECTOR, spaces.Discrete(3), 8, lstm)
    x, new = played_by(old, VECTOR), copy.deepcopy(old)
    same = experience.reevaluate(old, x, 2)
    torch.testing.assert_close((same.log_probs, same.values), (x.log_probs, x.values))
    with torch.no_grad():
        new.head.logits.bias += torch.tensor([0.5, 0, 0])
        new.value.bias += 1
    judged = experience.reevaluate(new, x, 2)
    assert torch.equal(judged.importance > 1, x.actions == 0)
    torch.testing.assert_close(judged.importance * x.log_probs.exp(), judged.log_probs.exp())
    torch.testing.assert_close(judged.values[:-1], x.values[:-1] + 1)


def test_rewards_are_divided_by_the_spread_of_their_sums_within_episodes():
    x, scaler = (
        played_by(Agent(VECTOR, spaces.Discrete(3), 8), VECTOR),
        experience.RewardScaler(3, 0.5),
    )
    sums, seen = np.zeros(3), []
    for _ in range(2):
        for rewards, first, valid in zip(
            x.rewards.numpy(), x.first.numpy(), x.valid.numpy(), strict=True
        ):
            sums = valid * (rewards + 0.5 * sums * ~first)
            seen += sums[valid].tolist()
        scaled = scaler(x, alone).rewards
        torch.testing.assert_close(scaled, x.rewards * x.valid / float(np.std(seen)))


@pytest.mark.parametrize(
    ("rate", "kl", "expected"),
    [
        (3e-4, 0.021, 2e-4),
        (3e-4, 0.019, 3e-4),
        (3e-4, 0.004, 4.5e-4),
        (9e-3, 0, 1e-2),
        (1e-6, 1, 1e-6),
    ],
)
def test_the_rate_follows_the_kl_within_its_bounds(rate, kl, expected):
    maths.adapt_rate(rate := torch.tensor(rate), torch.tensor(kl), 0.01)
    assert rate.item() == pytest.approx(expected)


def test_pqn_explores_evenly_among_legal_actions_and_is_otherwise_greedy():
    head = EpsilonGreedy(spaces.Discrete(4), 1)
    head.logits.bias.data, head.epsilon[...] = torch.tensor([9.0, 2, 1, 0]), 0.3
    values = head(torch.zeros(20_000, 1), torch.tensor([False, True, True, True]))
    shares = head.sample(values, torch.manual_seed(0)).bincount() / 20_000
    assert shares.tolist() == pytest.approx([0, 0.8, 0.1, 0.1], abs=0.01)


def test_pqn_learns_towards_the_returns_of_q_lambda():
    agent = Agent(VECTOR, spaces.Discrete(3), 8, q_learning=True)
    x = played_by(agent, VECTOR)
    x = dataclasses.replace(x, valid=x.valid | True)
    settings = settings_for({"algorithm": "pqn", "epochs": 1, "minibatches": 1}, False, False)
    target, errors = x.values[-1], []
    for step in reversed(range(5)):
        target = x.rewards[step] + 0.99 * (0.65 * target + 0.35 * x.values[step + 1])
        errors.append(x.log_probs[step] - target)
    optimizer = torch.optim.SGD(agent.parameters(), 0)
    loss, _ = maths.update(agent, optimizer, x, settings, torch.Generator(), alone)
    torch.testing.assert_close(loss, torch.cat(errors).square().mean() / 2)


def test_flags_and_options_override_a_recipe():
    given, options = with_recipe({"recipe": " CleanRL", "num_envs": 2}, {"sticky_p": 0.1}, True)
    assert (given["num_envs"], given["clip"]) == (2, 0.1)
    assert options == {"preset": "sb3", "sticky_p": 0.1}
    with pytest.raises(ValueError, match="for Atari games"):
        with_recipe({"recipe": "ram"}, {}, False)
