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
    """An actor-critic network for PPO, or a Q-network for PQN.

    The names of its submodules and buffers are keys in training checkpoints, and must not change.

    Args:
        observation_space: An image gets the Nature CNN, and any other space an MLP.
        action_space: Chooses the policy head.
        size: The width of the dense layers and of the LSTM.
        lstm: Put an LSTM between the encoder and the heads.
        bfloat16: Run the CNN in bfloat16.
        q_learning: Output Q-values, use layer normalisation, and have no value head.
        normalize_obs: Standardise the inputs by their running moments.
        normalize_values: Let the value head predict standardised returns.
    """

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
        space, image = observation_space, is_image(observation_space)
        self.encoder = (
            NatureCNN(space, size, bfloat16, q_learning) if image else MLP(space, size, q_learning)
        )
        self.input_moments = self.encoder.new_moments() if normalize_obs else None
        self.value_moments = Moments() if normalize_values else None
        # A PPO agent with an MLP and no LSTM has a second encoder for the value. In a small shared
        # network, the large gradients of the value loss would swamp those of the policy loss.
        self.value_encoder = None if image or lstm or q_learning else MLP(space, size)
        self.lstm = nn.LSTMCell(size, size) if lstm else None
        if self.lstm is not None:
            for name, weights in self.lstm.named_parameters():
                nn.init.zeros_(weights) if "bias" in name else nn.init.orthogonal_(weights)
        self.head = (EpsilonGreedy if q_learning else head_for)(action_space, size)
        self.value = None if q_learning else orthogonal(nn.Linear(size, 1), 1.0)

    def new_memory(self, count: int) -> Tensor:
        """Return a zeroed LSTM state ("memory"), (count, 2, size). Without an LSTM, size is 0."""
        size = self.lstm.hidden_size if self.lstm else 0
        return next(self.parameters()).new_zeros(count, 2, size)

    def forward(
        self, obs: list[Tensor], legal: Tensor | None, first: Tensor, memory: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the parameters of the action distribution, the values, and the new memory.

        Args:
            obs: One tensor per leaf of the observation space, shaped (rows, ...). With an LSTM the
                rows are a flattened (steps, envs) sequence.
            legal: The mask of legal actions, (rows, actions), for a `Discrete` action space.
            first: Bool, (rows,). An episode begins here, so the env's memory is cleared first.
            memory: The LSTM state before the first step, (envs, 2, size).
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

    def policy_only(self, obs: list[Tensor], legal: Tensor | None) -> Tensor:
        """Compute only the policy half of `forward`. This needs a separate `value_encoder`."""
        return self.head(self.encoder(obs, self.input_moments), legal)  # type: ignore[no-any-return]

    def values_only(self, obs: list[Tensor]) -> Tensor:
        """Compute only the value half of `forward`. This needs a separate `value_encoder`."""
        assert self.value_encoder is not None
        return self._values(self.value_encoder(obs, self.input_moments))

    def _values(self, features: Tensor) -> Tensor:
        """Apply the value head, and undo the standardisation of returns if there is any."""
        assert self.value is not None
        values: Tensor = self.value(features)[:, 0]
        if self.value_moments is not None:
            values = torch.addcmul(self.value_moments.mean, values, self.value_moments.std)
        return values


def new_agent(
    observation_space: spaces.Space,
    action_space: spaces.Space,
    settings: TrainSettings,
    device: torch.device,
) -> Agent:
    """Build an agent on `device`. Its initial weights depend on the seed, but not on the device.

    The caller must already have replaced a `settings.precision` of "auto" by the actual precision.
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
