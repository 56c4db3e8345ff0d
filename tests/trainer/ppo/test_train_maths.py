"""The trainer's parts, without a process."""

import copy
import dataclasses

import numpy as np
import pytest
import torch
from gymnasium import spaces

import envwire
from envwire.trainer.networks.agent import Agent
from envwire.trainer.networks.encoders import MLP, NatureCNN
from envwire.trainer.networks.heads import Categorical, Gaussian, head_for
from envwire.trainer.ppo import maths
from envwire.trainer.ppo.experience import Experience
from envwire.trainer.runs.settings import TrainSettings, settings_for

VECTOR = spaces.Box(-1, 1, (2,))


@pytest.fixture(autouse=True)
def seeded():
    torch.set_num_threads(1)
    torch.manual_seed(0)


# Rewards 1, 2, 3; values 4, 8, 12, 16; gamma and lambda 1/2. Unbroken, the deltas are 1, 0, -1.
@pytest.mark.parametrize(
    ("terminated", "truncated", "valid", "expected"),
    [
        pytest.param([0, 0, 0], [0, 0, 0], [1, 1, 1], [0.9375, -0.25, -1], id="unbroken"),
        pytest.param([0, 1, 0], [0, 0, 0], [1, 1, 0], [-0.5, -6, 0], id="termination"),
        pytest.param([0, 0, 0], [0, 1, 0], [1, 1, 0], [1, 0, 0], id="truncation"),
        pytest.param([0, 1, 0], [0, 1, 0], [1, 1, 0], [-0.5, -6, 0], id="both"),
        pytest.param([1, 0, 0], [0, 0, 0], [1, 0, 1], [-3, 0, -1], id="next episode"),
        pytest.param([0, 0, 0], [0, 1, 0], [1, 1, 1], [1, 0, -1], id="truncation cuts the sum"),
        pytest.param([0, 0, 0], [0, 0, 1], [1, 1, 0], [1, 0, 0], id="fault"),
    ],
)
def test_gae_matches_cases_worked_out_on_paper(terminated, truncated, valid, expected):
    flags = (torch.tensor(each).bool()[:, None] for each in (terminated, truncated, valid))
    rewards, values = torch.tensor([[1.0], [2], [3]]), torch.tensor([[4.0], [8], [12], [16]])
    assert maths.estimate_advantages(rewards, values, *flags, 0.5, 0.5)[:, 0].tolist() == expected


def test_the_losses_match_a_case_worked_out_on_paper():
    ratios, advantages = torch.tensor([2.0, 1.1, 50]), torch.tensor([5.0, 1, 99])
    errors, entropies = torch.tensor([2.0, 4, 99]), torch.tensor([1.0, 2, 99])
    valid = torch.tensor([True, True, False])
    metrics = maths.ppo_losses(ratios.log(), advantages, errors, entropies, valid, 0.2)
    # The advantages normalize to 1 and -1, and only the first ratio is clipped.
    assert metrics.tolist() == pytest.approx(
        [-(1.2 - 1.1) / 2, 5, 1.5, (1.1 - np.log(2.2)) / 2, 0.5]
    )


@pytest.mark.parametrize("lstm", [False, True])
def test_nothing_of_an_invalid_step_reaches_the_weights(lstm):
    agent, no = Agent(VECTOR, spaces.Discrete(3), 8, lstm), torch.zeros(6, 2, dtype=torch.bool)
    at = [torch.arange(6)[:, None].expand(6, 2) == step for step in range(6)]
    experience = Experience(
        obs=[torch.randn(6, 2, 2)],
        legal=torch.ones(6, 2, 3, dtype=torch.bool),
        first=at[3],
        memory=agent.new_memory(2),
        actions=torch.randint(3, (6, 2)),
        log_probs=torch.full((6, 2), -1.1),
        values=torch.randn(7, 2),
        rewards=torch.randn(6, 2),
        terminated=no,
        truncated=at[1],
        valid=~at[2],
    )

    def weights_after(spoiled):
        changed = dataclasses.replace(
            experience,
            obs=[experience.obs[0] + spoiled[..., None]],
            rewards=experience.rewards + 1000 * spoiled,
            log_probs=experience.log_probs - 1000 * (spoiled & at[2]),
            actions=(experience.actions + spoiled) % 3,
        )
        own, settings = copy.deepcopy(agent), TrainSettings(lstm=lstm, minibatches=2)
        optimizer, generator = torch.optim.SGD(own.parameters(), 0.1), torch.Generator()
        maths.update(own, optimizer, changed, settings, generator.manual_seed(0), lambda _: None)
        return torch.nn.utils.parameters_to_vector(own.parameters())

    assert torch.equal(weights_after(at[2]), weights_after(no))
    assert not torch.equal(weights_after(at[4]), weights_after(no))


@pytest.mark.parametrize(("lstm", "shape"), [(False, (4, 36, 36)), (True, ())])
def test_an_update_stays_on_its_device_and_reads_nothing_back(lstm, shape):
    """The meta device has no data, so it fails wherever a GPU would have to be waited for."""
    space = spaces.Box(0, 255, shape, np.uint8) if shape else spaces.Discrete(3)
    agent, steps = Agent(space, spaces.Discrete(3), 8, lstm).to("meta"), []
    floats = torch.zeros(2, 2, device="meta")
    flags = dict.fromkeys(("first", "terminated", "truncated", "valid"), floats.bool())
    experience = Experience(
        obs=[floats.new_zeros(2, 2, *shape).byte()],
        legal=floats.new_zeros(2, 2, 3).bool(),
        memory=agent.new_memory(2),
        actions=floats.long(),
        log_probs=floats,
        values=floats.new_zeros(3, 2),
        rewards=floats,
        **flags,
    )
    optimizer = torch.optim.SGD(agent.parameters(), 0.1)
    optimizer.register_step_post_hook(lambda *_: steps.append(1))
    settings = TrainSettings(lstm=lstm, epochs=1, minibatches=2)
    means = maths.update(agent, optimizer, experience, settings, torch.Generator(), lambda _: None)
    assert (len(steps), means.is_meta) == (2, True)


def test_the_lstm_forgets_at_an_episode_start_and_only_there():
    agent, obs = Agent(VECTOR, VECTOR, 8, lstm=True), torch.randn(3, 2, 2)
    first = torch.tensor([[False, False], [True, False], [False, False]])
    memories = agent.new_memory(2), torch.randn(2, 2, 8)
    blank, full = (agent([obs.flatten(0, 1)], None, first.flatten(), m)[1] for m in memories)
    assert (blank == full).view(3, 2).tolist() == [[False, False], [True, False], [True, False]]

    memory, stepwise = memories[1], []
    for step in range(3):
        _, values, memory = agent([obs[step]], None, first[step], memory)
        stepwise.append(values)
    torch.testing.assert_close(torch.cat(stepwise), full)


def test_discrete_actions_follow_their_probabilities_and_the_mask():
    head, legal = Categorical(spaces.Discrete(4), 1), torch.tensor([True, False, True, True])
    head.logits.bias.data = torch.tensor([0.1, 50, 0.3, 0.6]).log()
    policy = head(torch.zeros(20_000, 1), legal).detach()
    actions = head.sample(policy, torch.Generator().manual_seed(0))
    counts = actions.bincount()
    assert counts[1] == 0
    assert (counts / 20_000).tolist() == pytest.approx([0.1, 0, 0.3, 0.6], abs=0.015)
    reference = torch.distributions.Categorical(torch.tensor([0.1, 0, 0.3, 0.6]))
    torch.testing.assert_close(head.log_prob(policy, actions), reference.log_prob(actions))
    torch.testing.assert_close(head.entropy(policy)[0], reference.entropy())
    assert head.sample(policy, None).unique().tolist() == [3]
    assert head.entropy(head(torch.zeros(1, 1), legal & False)).isfinite().all()


def test_real_actions_are_normal():
    head = Gaussian(VECTOR, 1)
    head.log_std.data = torch.tensor([-1.0, 0.5])
    means = torch.tensor([3.0, -2]).expand(20_000, 2)
    actions = head.sample(means, torch.Generator().manual_seed(0)).detach()
    reference = torch.distributions.Normal(means, head.log_std.exp())
    torch.testing.assert_close(actions.std(0), reference.stddev[0], rtol=0.03, atol=0)
    torch.testing.assert_close(head.log_prob(means, actions), reference.log_prob(actions).sum(1))
    torch.testing.assert_close(head.entropy(means), reference.entropy().sum(1))


@pytest.mark.parametrize(
    ("shape", "channels"),
    [
        ((4, 40, 36), 4),
        ((36, 40), 1),
        ((36, 36, 1), 1),
        ((40, 36, 3), 3),
        ((2, 36, 36, 3), 6),
        ((4, 128), None),
    ],
)
def test_images_in_any_usual_shape_get_the_cnn(shape, channels):
    agent = Agent(spaces.Box(0, 255, shape, np.uint8), VECTOR, 8)
    assert type(agent.encoder) is (NatureCNN if channels else MLP)
    assert not channels or agent.encoder.convolutions[0].in_channels == channels
    assert agent.encoder([torch.zeros(5, *shape, dtype=torch.uint8)]).shape == (5, 8)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
@pytest.mark.parametrize(("count", "shape"), [(3, (4, 36, 36)), (1, (1, 39, 45)), (2, (3, 36, 38))])
def test_the_cnn_computes_what_its_plain_layers_do(count, shape, dtype):
    cnn = NatureCNN(spaces.Box(0, 255, shape, np.uint8), 16, False)
    images = torch.randint(256, (count, *shape), dtype=dtype)
    plain = cnn.dense(cnn.convolutions(images / 255).permute(0, 2, 3, 1).flatten(1)).relu()
    torch.testing.assert_close(cnn([images]), plain)


def test_the_cnn_leaves_its_input_alone_and_bfloat16_stays_close():
    space, images = spaces.Box(0, 255, (1, 36, 36), np.uint8), torch.rand(4, 1, 36, 36) * 255
    exact, rough, before = NatureCNN(space, 16, False), NatureCNN(space, 16, True), images.clone()
    rough.load_state_dict(exact.state_dict())
    torch.testing.assert_close(rough([images]), exact([images]), atol=0.05, rtol=0)
    assert not torch.equal(rough([images]), exact([images]))
    assert torch.equal(images, before)
    rough([images]).sum().backward()
    assert rough.dense.weight.grad.dtype == torch.float32


@pytest.mark.parametrize(
    ("space", "counts"),
    [
        (spaces.MultiDiscrete([[2, 4], [1, 3]], start=[[5, -1], [0, 0]]), [2, 4, 1, 3]),
        (spaces.MultiBinary([1, 3]), [2, 2, 2]),
    ],
)
def test_each_part_of_an_action_has_a_distribution_of_its_own(space, counts):
    head = head_for(space, 1)
    logits = head.logits.bias.data.normal_().view(len(counts), -1)
    policy = head(torch.zeros(200, 1), None).detach()
    actions = head.sample(policy, torch.Generator().manual_seed(0))
    assert all(action in space for action in head.for_env(actions))
    assert [len(part.unique()) for part in actions.T] == counts
    parts = [torch.distributions.Categorical(logits=logits[i, :n]) for i, n in enumerate(counts)]
    log_probs = sum(part.log_prob(actions[:, i]) for i, part in enumerate(parts))
    torch.testing.assert_close(head.log_prob(policy, actions), log_probs)
    torch.testing.assert_close(head.entropy(policy)[0], sum(part.entropy() for part in parts))


@pytest.mark.parametrize(
    "space", [spaces.Tuple([VECTOR]), spaces.Box(0, 9, (2,), int), spaces.MultiDiscrete([9, 2**40])]
)
def test_other_action_spaces_are_refused(space):
    with pytest.raises(envwire.UsageError, match="Discrete actions"):
        Agent(VECTOR, space, 8)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"gamma": 1.5}, "--gamma must be from 0 to 1"),
        ({"learning_rate": float("nan")}, "--learning-rate"),
        ({"num_envs": 0}, "--num-envs"),
        ({"num_envs": 6, "groups": 4}, "equal groups"),
        ({"lstm": True, "num_envs": 2}, "2 sequences"),
        ({"precision": "bf16"}, "bfloat16"),
        ({"device": "tpu"}, "--device"),
        ({"epoch": 1}, "Did you mean 'epochs'"),
    ],
)
def test_bad_settings_are_named(given, words):
    with pytest.raises(envwire.UsageError, match=words):
        settings_for(given, atari=False, gpu=False)


def test_defaults_follow_the_env_and_the_device_and_yield_to_what_is_given():
    assert settings_for({}, atari=False, gpu=True) == TrainSettings()
    assert settings_for({}, atari=True, gpu=False).hidden_size == 512
    assert settings_for({}, atari=True, gpu=True).num_envs == 256
    odd = settings_for({"num_envs": 3}, atari=True, gpu=True)
    assert (odd.num_envs, odd.groups) == (3, 1)
