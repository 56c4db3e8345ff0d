"""The settings of a training run. Each field is also a flag of `envwire train`."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, fields
from typing import Any

from envwire.protocol import checks, limits
from envwire.protocol.errors import UsageError


def setting(default: Any, help: str, *allowed: Any) -> Any:
    """Declare a field. `allowed` is a number's lower and upper bound, or a string's choices."""
    return field(default=default, metadata={"help": help, "allowed": allowed})


def check_fields(settings: Any) -> None:
    """Validate and normalise the fields of a dataclass that were declared with `setting`."""
    by_type: dict[type, Any] = {int: checks.integer, float: checks.number, bool: checks.flag}
    for each in fields(settings):
        value, allowed = getattr(settings, each.name), each.metadata["allowed"]
        if check := by_type.get(type(each.default)):
            object.__setattr__(settings, each.name, check(flag_of(each.name), value, *allowed))
        elif allowed:
            checks.choice(flag_of(each.name), value, allowed)


@dataclass(frozen=True, slots=True, kw_only=True)
class TrainSettings:
    """The hyperparameters and other settings of a training run.

    The defaults here suit PPO on small vector observations. `settings_for` replaces some of them
    for Atari and for PQN.
    """

    total_steps: int = setting(500_000, "Env steps to train for, over all ranks.", 1, 10**15)
    time_limit_s: float = setting(0.0, "Save and stop after this long; 0 for never.", 0, 1e9)
    seed: int = setting(0, "Seeds the envs, the weights and the sampling.", 0, 2**32 - 1)
    num_envs: int = setting(16, "Envs per rank.", 1, limits.MAX_ENVS_PER_POOL)
    groups: int = setting(2, "Groups of envs; one steps while another gets its actions.", 1, 16)
    rollout_steps: int = setting(64, "Steps of each env between updates.", 1, 100_000)
    epochs: int = setting(4, "Passes over each rollout.", 1, 1000)
    minibatches: int = setting(4, "Gradient steps in each pass.", 1, 100_000)
    learning_rate: float = setting(1e-3, "Adam's step size.", 0, 10)
    anneal: bool = setting(True, "Lower the learning rate linearly to 0 at total-steps.")
    gamma: float = setting(0.99, "The discount.", 0, 1)
    gae_lambda: float = setting(0.95, "GAE's trade of bias for variance.", 0, 1)
    clip: float = setting(0.2, "PPO's clipping range for the probability ratio.", 0, 10)
    entropy_weight: float = setting(0.01, "The entropy bonus.", 0, 100)
    value_weight: float = setting(0.5, "The weight of the value loss.", 0, 100)
    max_grad_norm: float = setting(0.5, "Gradients are clipped to this norm.", 1e-9, 1e9)
    reward_scale: float = setting(1.0, "Multiplies rewards for learning only.", 1e-9, 1e9)
    algorithm: str = setting("ppo", "ppo, or pqn: Q-learning with no replay buffer.", "ppo", "pqn")
    overlap: bool = setting(False, "Collect the next rollout during each update.")
    normalize_obs: bool = setting(False, "Standardise each input by its running moments.")
    normalize_rewards: bool = setting(False, "Divide rewards by the returns' running std.")
    normalize_values: bool = setting(False, "Let the critic predict standardised returns.")
    target_kl: float = setting(0.0, "Adapt the learning rate to this KL; 0 turns it off.", 0, 10)
    final_epsilon: float = setting(0.001, "PQN's final probability of a random action.", 0, 1)
    exploration: float = setting(0.1, "The fraction of the run in which epsilon decays.", 0, 1)
    hidden_size: int = setting(64, "The width of the dense layers and the LSTM.", 1, 16_384)
    lstm: bool = setting(False, "Put an LSTM after the encoder.")
    device: str = setting("auto", "auto, cpu, cuda or cuda:N.")
    precision: str = setting(
        "auto",
        "The CNN's arithmetic: float32, bfloat16, or auto for bfloat16 on hardware that has it.",
        *("auto", "float32", "bfloat16"),
    )
    compile: bool = setting(False, "Run the encoder through torch.compile.")
    graphs: bool = setting(True, "On a GPU, replay the steps and the update as CUDA graphs.")
    threads: int = setting(0, "Torch's threads for updates; 0 for automatic.", 0, 4096)
    checkpoint_every_s: float = setting(120.0, "Seconds between checkpoints.", 0, 1e9)

    def __post_init__(self) -> None:
        check_fields(self)
        object.__setattr__(self, "device", device_name(self.device))
        if self.num_envs % self.groups:
            raise UsageError(
                f"--num-envs {self.num_envs} does not split into {self.groups} equal groups. "
                "Change it, or --groups."
            )
        if self.algorithm == "pqn" and (self.target_kl or self.normalize_values):
            raise UsageError("--target-kl and --normalize-values are PPO's. Leave them out.")
        # An LSTM learns from whole sequences, so its minibatches are made of envs.
        units = self.num_envs * (1 if self.lstm else self.rollout_steps)
        if self.minibatches > units:
            raise UsageError(
                f"A rollout has {units} {'sequences' if self.lstm else 'samples'}, too few for "
                f"--minibatches {self.minibatches}. Lower it, or raise --num-envs."
            )


# The defaults for Atari: PPO (Schulman et al., 2017) as CleanRL runs it, but with twice the envs
# and half the rollout steps.
ATARI: dict[str, Any] = {
    "total_steps": 10_000_000,
    "learning_rate": 2.5e-4,
    "clip": 0.1,
    "hidden_size": 512,
}
# A GPU needs large batches to amortise the latency of its kernel launches.
ATARI_ON_GPU: dict[str, Any] = {
    "num_envs": 256,
    "rollout_steps": 32,
    "epochs": 3,
    "minibatches": 8,
    "learning_rate": 6e-4,
    "clip": 0.2,
}
# Gallici et al. (2025), "Simplifying Deep Temporal Difference Learning".
PQN: dict[str, Any] = {"gae_lambda": 0.65, "max_grad_norm": 10.0}
PQN_ON_ATARI: dict[str, Any] = {
    "num_envs": 128,
    "rollout_steps": 32,
    "epochs": 2,
    "minibatches": 32,
    "learning_rate": 2.5e-4,
    "anneal": False,
}
# Settings that determine what a checkpoint holds, so a resumed run cannot change them.
FIXED_ON_RESUME = (
    *("seed", "num_envs", "groups", "hidden_size", "lstm", "algorithm", "overlap"),
    *("normalize_obs", "normalize_rewards", "normalize_values"),
)
# Settings that belong to one invocation on one machine, and are not written to a checkpoint.
NOT_SAVED = ("time_limit_s", "device", "compile", "graphs", "threads")


def settings_for(given: dict[str, Any], atari: bool, gpu: bool) -> TrainSettings:
    """Complete the `given` settings with the defaults for this env, device and algorithm."""
    checks.keywords("Training", given, [each.name for each in fields(TrainSettings)])
    defaults = (ATARI if atari else {}) | (ATARI_ON_GPU if atari and gpu else {})
    if given.get("algorithm") == "pqn":
        defaults |= PQN | (PQN_ON_ATARI if atari else {})
    if isinstance(count := given.get("num_envs"), int) and count % 2:
        defaults["groups"] = 1
    return TrainSettings(**defaults | given)


def device_name(text: Any) -> str:
    name = str(text).strip().casefold()
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,2})?", name):
        raise UsageError(f"--device must be auto, cpu, cuda or cuda:N, not {text!r:.80}.")
    return name


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")
