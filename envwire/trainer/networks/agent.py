"""The agent: an encoder, an optional LSTM, and heads for the policy and the value."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from envwire.protocol import spaces
from envwire.trainer.networks.encoders import MLP, NatureCNN, is_image, orthogonal
from envwire.trainer.networks.heads import EpsilonGreedy, head_for
from envwire.trainer.networks.moments import Moments
from envwire.trainer.runs.hardware import devices
from envwire.trainer.runs.settings import TrainSettings


class Agent(nn.Module):
    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        size: int,
        lstm: bool = False,
        bfloat16: bool = False,
        *,
        q_learning: bool = False,
        normalize_obs: bool = False,
        normalize_values: bool = False,
    ) -> None:
        super().__init__()
        seen, image = observation_space, is_image(observation_space)
        self.encoder = (
            NatureCNN(seen, size, bfloat16, q_learning) if image else MLP(seen, size, q_learning)
        )
        self.input_moments = self.encoder.new_moments() if normalize_obs else None
        self.value_moments = Moments() if normalize_values else None
        # In a small shared network the value's large gradients drown the policy's.
        self.value_encoder = None if image or lstm or q_learning else MLP(seen, size)
        self.lstm = nn.LSTMCell(size, size) if lstm else None
        if self.lstm is not None:
            for name, weights in self.lstm.named_parameters():
                nn.init.zeros_(weights) if "bias" in name else nn.init.orthogonal_(weights)
        self.head = (EpsilonGreedy if q_learning else head_for)(action_space, size)
        self.value = None if q_learning else orthogonal(nn.Linear(size, 1), 1.0)

    def new_memory(self, count: int) -> Tensor:
        """Return the LSTM's state for `count` envs, (count, 2, size); without one, size is 0."""
        return next(self.parameters()).new_zeros(
            count, 2, self.lstm.hidden_size if self.lstm else 0
        )

    def forward(
        self, obs: list[Tensor], legal: Tensor | None, first: Tensor, memory: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the policy's parameters, the values, and the memory afterwards.

        Rows are samples. With an LSTM they are whole time steps, one after the other, of the envs
        that `memory` belongs to; an env's memory is cleared where `first` is set.
        """
        features = self.encoder(obs, self.input_moments)
        if self.lstm is not None:
            state, outputs, envs = memory.unbind(1), [], len(memory)
            steps = torch.split(features, envs)
            for step, begins in zip(steps, torch.split(first[:, None], envs), strict=True):
                state = self.lstm(step, tuple(part.masked_fill(begins, 0) for part in state))
                outputs.append(state[0])
            features, memory = torch.cat(outputs), torch.stack(state, dim=1)
        policy = self.head(features, legal)
        if self.value is None:
            return policy, policy.amax(-1), memory
        if self.value_encoder is not None:
            features = self.value_encoder(obs, self.input_moments)
        return policy, self._values(features), memory

    def policy_alone(self, obs: list[Tensor], legal: Tensor | None) -> Tensor:
        """With a `value_encoder`, this and `values_alone` are the two halves of `forward`."""
        return self.head(self.encoder(obs, self.input_moments), legal)  # type: ignore[no-any-return]

    def values_alone(self, obs: list[Tensor]) -> Tensor:
        assert self.value_encoder is not None
        return self._values(self.value_encoder(obs, self.input_moments))

    def _values(self, features: Tensor) -> Tensor:
        assert self.value is not None
        values: Tensor = self.value(features)[:, 0]
        if self.value_moments is not None:
            values = torch.addcmul(self.value_moments.mean, values, self.value_moments.spread)
        return values


def new_agent(
    observation_space: spaces.Space,
    action_space: spaces.Space,
    settings: TrainSettings,
    device: torch.device,
) -> Agent:
    """The first weights depend only on the seed, not on the device.

    The learner has settled `settings.precision` by now: it is no longer "auto".
    """
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings.seed)
        agent = Agent(
            observation_space,
            action_space,
            settings.hidden_size,
            settings.lstm,
            settings.precision == "bfloat16",
            q_learning=settings.algorithm == "pqn",
            normalize_obs=settings.normalize_obs,
            normalize_values=settings.normalize_values,
        )
    agent.to(device)
    if settings.compile and devices.can_compile(device):
        agent.encoder.compile(dynamic=False)
    return agent
