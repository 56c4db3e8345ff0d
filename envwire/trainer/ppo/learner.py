"""The learner: an agent and its optimizer, one training iteration, and saving and restoring."""

from __future__ import annotations

import dataclasses
import statistics
import time
import warnings
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from envwire.protocol import spaces
from envwire.protocol.errors import Error, SnapshotError
from envwire.system import host
from envwire.trainer.batches.consumer import Batches
from envwire.trainer.networks.agent import Agent, new_agent
from envwire.trainer.networks.encoders import is_image
from envwire.trainer.networks.heads import EpsilonGreedy
from envwire.trainer.networks.weights import interface_of, load_into, to_numpy
from envwire.trainer.ppo import maths
from envwire.trainer.ppo.experience import (
    Experience,
    RewardScaler,
    reevaluate,
    update_input_moments,
)
from envwire.trainer.ppo.rollout import DeviceFrameStack, SingleAgentRollout, Stopwatch
from envwire.trainer.runs import checkpoint_keys as keys
from envwire.trainer.runs.checkpoint import Checkpoint, Counters
from envwire.trainer.runs.hardware import devices
from envwire.trainer.runs.hardware.cuda_graphs import CudaGraphs
from envwire.trainer.runs.hardware.ranks import Ranks
from envwire.trainer.runs.logs import Logs
from envwire.trainer.runs.plan import RunPlan
from envwire.trainer.runs.settings import TrainSettings

# The stopwatch's names for waiting for envs, uploading, choosing actions, and updating.
ACTIVITIES = ("waiting", "copying", "acting", "learning")
_RECENT_GAMES = 100  # The logged score is the mean over this many games.
# An update is captured as a CUDA graph only if it has at most this many passes through the network:
# epochs times minibatches, and with an LSTM times the rollout's steps.
_MAX_CAPTURED_PASSES = 2048


class RolloutSource(Protocol):
    """Collects rollouts. `games`, `faults` and `env_steps` describe the latest rollout."""

    stopwatch: Stopwatch
    games: list[tuple[float, int]]
    faults: int
    env_steps: int

    def collect(self, generator: torch.Generator) -> None: ...

    def experience(self) -> Experience: ...


class RolloutStats(NamedTuple):
    """What happened in one rollout, for the logs."""

    games: list[tuple[float, int]]  # The score and length of each game that ended.
    faults: int
    env_steps: int


class BaseLearner:
    """The part of a learner that single-agent training and self-play share.

    With several ranks, the methods exchange data, so every rank must make the same calls.
    """

    rollout: RolloutSource  # A subclass sets it.
    has_pending_rollout = False  # A rollout was collected ahead, and is not yet learned from.

    def __init__(
        self,
        input_space: spaces.Space,
        actions: spaces.Space,
        settings: TrainSettings,
        device: torch.device,
        ranks: Ranks | None = None,
        graphs: bool = False,
    ) -> None:
        """Build the agent and its optimizer.

        With `graphs`, the update is captured as a CUDA graph. `rollout.experience()` must then
        return views of the same tensors each time.
        """
        self._ranks = ranks or Ranks()
        # Only the CNN can use bfloat16. "auto" is resolved here, so that the checkpoint stores the
        # actual precision and a resumed run keeps it.
        precision = settings.precision if is_image(input_space) else "float32"
        precision = devices.choose_precision(precision, device)
        settings = dataclasses.replace(settings, precision=precision)
        self.settings, self.counters = settings, Counters()
        self._spaces, self._device = (input_space, actions), device
        # On a CPU the update uses this rank's share of the cores, or half of that while the envs
        # step too. On a GPU it needs one thread, and the cores are left to the envs.
        cores = max(host.usable_cores() // self._ranks.local_size, 1)
        cores = max(cores // 2, 1) if settings.overlap else cores
        self._threads = settings.threads or (cores if device.type == "cpu" else 1)
        torch.set_num_threads(1)  # The initial weights must not depend on the number of cores.
        if device.type == "cpu":
            devices.keep_freed_memory()
        self.interface = interface_of(input_space, actions)
        self.agent = new_agent(input_space, actions, settings, device)
        # Make every rank start from the same weights.
        self._ranks.average([weights.data for weights in self.agent.parameters()])
        self._optimizer = torch.optim.Adam(self.agent.parameters(), eps=1e-5, fused=True)
        self._generator = torch.Generator(device)
        self._learning_rate = torch.full((), settings.learning_rate, device=device)
        self._reward_scaler: RewardScaler | None = None
        self._last_metrics: dict[str, float] = {}
        self._metrics = torch.zeros(len(maths.METRICS[settings.algorithm]), device=device)
        unrolled = settings.rollout_steps if settings.lstm else 1
        passes = settings.epochs * settings.minibatches * unrolled
        # The exchange of gradients between ranks is not captured in a graph.
        can_capture = self._ranks.size == 1 and passes <= _MAX_CAPTURED_PASSES
        self._cuda_graphs = CudaGraphs(device, graphs and can_capture)

    def iterate(self, last: bool = False) -> dict[str, Any]:
        """Collect one rollout, update the agent, and return a row for the logs.

        `last` tells an `OverlappingLearner` not to collect the next rollout during this update. A
        checkpoint can be saved only while no rollout is pending.
        """
        began, before = time.perf_counter(), self.rollout.stopwatch.seconds.copy()
        self._apply_schedules()
        stats = self._collect_and_update(last)
        return self._log_row(stats, began, before)

    def _apply_schedules(self) -> None:
        """Set the learning rate and PQN's epsilon for this iteration.

        Both are tensors that change in place, because a CUDA graph would freeze a Python number.
        """
        settings = self.settings
        done = self.counters.steps / settings.total_steps
        if not settings.target_kl:  # With `target_kl`, the update adapts the rate itself.
            self._learning_rate.fill_(settings.learning_rate * (1 - done if settings.anneal else 1))
        self._optimizer.param_groups[0]["lr"] = self._learning_rate
        if isinstance(head := self.agent.head, EpsilonGreedy):
            left = 1 - done / settings.exploration if done < settings.exploration else 0
            head.epsilon.fill_(settings.final_epsilon + (1 - settings.final_epsilon) * left)

    def _collect_and_update(self, last: bool) -> RolloutStats:
        rollout = self.rollout
        self._seed(self._generator, self.counters.updates)
        torch.set_num_threads(1)  # More threads would compete with the stepping envs for cores.
        rollout.collect(self._generator)
        self._update()
        return RolloutStats(rollout.games, rollout.faults, rollout.env_steps)

    def _seed(self, generator: torch.Generator, *numbers: int) -> None:
        """Seed `generator` from the run's seed, the rank and `numbers`.

        Each iteration seeds afresh, so a checkpoint need not store any generator's state.
        """
        entropy = np.random.SeedSequence([self.settings.seed, self._ranks.rank, *numbers])
        generator.manual_seed(int(entropy.generate_state(1, np.uint64)[0]) >> 1)

    def _update(self) -> None:
        """Run `_learn`, as a CUDA graph if possible, and fetch its metrics."""
        with self.rollout.stopwatch.timing("learning"):
            torch.set_num_threads(self._threads)
            self._cuda_graphs.run(self._learn, self._generator)
            names = maths.METRICS[self.settings.algorithm]
            self._last_metrics = dict(zip(names, self._metrics.tolist(), strict=True))

    def _learn(self, generator: torch.Generator) -> None:
        """Preprocess the rollout and train on it. This must not synchronize with the GPU."""
        # `capturable` must be True exactly while a graph is being captured, or Adam warns or
        # raises. The setting does not change what fused Adam computes.
        capturing = self._metrics.is_cuda and torch.cuda.is_current_stream_capturing()
        self._optimizer.param_groups[0]["capturable"] = capturing
        experience, average, settings = self._experience(), self._ranks.average, self.settings
        if settings.normalize_obs:
            update_input_moments(self.agent, experience, settings.minibatches, average)
        if settings.normalize_obs or settings.overlap:
            experience = reevaluate(self.agent, experience, settings.minibatches)
        if self._reward_scaler is not None:
            experience = self._reward_scaler(experience, average)
        means = maths.update(self.agent, self._optimizer, experience, settings, generator, average)
        self._metrics.copy_(means)

    def _experience(self) -> Experience:
        return self.rollout.experience()

    def _log_row(self, stats: RolloutStats, began: float, before: Counter[str]) -> dict[str, Any]:
        """Combine all ranks' results, advance the counters, and return the row for the logs.

        `began` and `before` are the clock and the stopwatch at the start of the iteration.
        """
        counters, rollout = self.counters, self.rollout
        with rollout.stopwatch.timing("learning"):
            reports = self._ranks.gather((stats, self._last_metrics))
        all_stats, metrics = [each for each, _ in reports], self._last_metrics
        metrics = {name: sum(r[1][name] for r in reports) / len(reports) for name in metrics}
        if not np.isfinite(list(metrics.values())).all():
            raise Error(
                f"The loss is no longer finite after {counters.steps:,} steps, and the last "
                "checkpoint is kept. Look for NaN in the env's output, or lower --learning-rate."
            )

        seconds = time.perf_counter() - began
        steps = sum(each.env_steps for each in all_stats)
        self._count(steps, seconds, [game for each in all_stats for game in each.games])
        spent = rollout.stopwatch.seconds
        return {
            "steps": counters.steps,
            "seconds": counters.seconds,
            "steps_per_second": steps / seconds,
            "games": counters.games,
            "return": _mean(counters.recent_returns),
            "game_length": _mean(counters.recent_lengths),
            "faults": sum(each.faults for each in all_stats),
            "learning_rate": self._learning_rate.item(),
            **metrics,
            **{f"share_{name}": (spent[name] - before[name]) / seconds for name in ACTIVITIES},
        }

    def _count(self, steps: int, seconds: float, games: list[tuple[float, int]]) -> None:
        counters = self.counters
        counters.updates += 1
        counters.steps += steps
        counters.seconds += seconds
        counters.games += len(games)
        counters.recent_returns += [score for score, _ in games]
        counters.recent_lengths += [length for _, length in games]
        del counters.recent_returns[:-_RECENT_GAMES], counters.recent_lengths[:-_RECENT_GAMES]

    def open_logs(self, folder: Path, title: str) -> Logs:
        return Logs(folder, title, self.counters.steps)

    def describe_performance(self) -> str:
        """Describe how well the agent plays, for the summary at the end of a run."""
        if recent := self.counters.recent_returns:
            return f"mean score {_mean(recent):.2f} over the last {len(recent)} games"
        return "no game has ended yet"

    def arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays for a training checkpoint."""
        arrays = to_numpy(keys.AGENT, self.agent.state_dict())
        for name, weights in self.agent.named_parameters():
            arrays |= to_numpy(keys.ADAM.format(name), self._optimizer.state[weights])
        if self.settings.target_kl:
            arrays[keys.RATE] = self._learning_rate.cpu().numpy().copy()
        return arrays

    def restore(self, checkpoint: Checkpoint) -> None:
        """Load a checkpoint. Call before iterating: it replaces tensors used by CUDA graphs."""
        self.counters = checkpoint.counters
        load_into(self.agent.state_dict(), checkpoint, keys.AGENT)
        adam = self._optimizer.state_dict()
        for index, (name, weights) in enumerate(self.agent.named_parameters()):
            moments = {key: torch.zeros_like(weights) for key in ("exp_avg", "exp_avg_sq")}
            adam["state"][index] = moments | {"step": torch.zeros(())}
            load_into(adam["state"][index], checkpoint, keys.ADAM.format(name))
        self._optimizer.load_state_dict(adam)
        same_initial_rate = self.settings.learning_rate == checkpoint.settings.learning_rate
        if self.settings.target_kl and same_initial_rate and keys.RATE in checkpoint.arrays:
            self._learning_rate.fill_(float(checkpoint.array(keys.RATE, ())))


class Learner(BaseLearner):
    """The single-agent learner, which steps its envs through shared-memory batches.

    Its checkpoints also hold the envs of every rank, so that a resumed run continues their games.
    """

    rollout: SingleAgentRollout

    def __init__(self, batches: Batches, plan: RunPlan, stacking: DeviceFrameStack | None) -> None:
        settings, device = plan.settings, plan.device
        space, steps = batches.single_observation_space, settings.rollout_steps
        input_space = stacking.space(space) if stacking else space
        actions = batches.single_action_space
        super().__init__(input_space, actions, settings, device, plan.ranks, settings.graphs)
        self._batches = batches
        self.rollout = SingleAgentRollout(
            batches, self._new_actor(), steps, stacking, device, settings.graphs
        )
        if settings.normalize_rewards:
            self._reward_scaler = RewardScaler(batches.num_envs, settings.gamma).to(device)

    def _new_actor(self) -> Agent:
        """Return the network that collects the rollouts."""
        return self.agent

    def arrays(self) -> dict[str, np.ndarray]:
        rank = self._ranks.rank
        of_rank = to_numpy(keys.RANK.format(rank), self.rollout.carried_state())
        if self._reward_scaler is not None:
            of_rank |= to_numpy(keys.REWARD_SCALER.format(rank), self._reward_scaler.state_dict())
        try:
            for env, state in enumerate(self._batches.clone_state()):
                of_rank[keys.RANK_ENV.format(rank, env)] = np.frombuffer(state, np.uint8)
        except SnapshotError as error:
            warnings.warn(f"The checkpoint holds no envs. {error}", RuntimeWarning, stacklevel=1)
        envs = {name: array for part in self._ranks.gather(of_rank) for name, array in part.items()}
        return super().arrays() | envs

    def restore(self, checkpoint: Checkpoint) -> None:
        super().restore(checkpoint)
        rank, count = self._ranks.rank, self._batches.num_envs
        if self._reward_scaler is not None:
            load_into(self._reward_scaler.state_dict(), checkpoint, keys.REWARD_SCALER.format(rank))
        try:
            if keys.RANK_ENV.format(rank, 0) not in checkpoint.arrays:
                raise SnapshotError("The checkpoint holds no envs.")
            names = [keys.RANK_ENV.format(rank, env) for env in range(count)]
            self._batches.restore_state([checkpoint.array(name).tobytes() for name in names])
        except SnapshotError as error:
            warnings.warn(f"The envs start new episodes. {error}", RuntimeWarning, stacklevel=1)
            self._batches.reset(self.settings.seed + self.counters.steps + rank * count)
            self.rollout.take_initial_batches()
        else:
            self.rollout.take_initial_batches()
            load_into(self.rollout.carried_state(), checkpoint, keys.RANK.format(rank))


def _mean(values: list[Any]) -> float | None:
    return statistics.fmean(values) if values else None
