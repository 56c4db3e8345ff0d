"""The state of a run, one iteration of it, and its way into and out of a checkpoint."""

from __future__ import annotations

import dataclasses
import statistics
import time
import warnings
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
from envwire.trainer.ppo.experience import Experience, RewardScaler, judged_anew, note_inputs
from envwire.trainer.ppo.rollout import Rollout, Stacking, Stopwatch
from envwire.trainer.runs import checkpoint_keys as keys
from envwire.trainer.runs.checkpoint import Checkpoint, Counters
from envwire.trainer.runs.hardware import devices
from envwire.trainer.runs.hardware.cuda_graphs import CudaGraphs
from envwire.trainer.runs.hardware.ranks import Ranks
from envwire.trainer.runs.logs import Logs
from envwire.trainer.runs.settings import TrainSettings

ACTIVITIES = ("waiting", "copying", "acting", "learning")
_RECENT_GAMES = 100
_MAX_RECORDED_PASSES = 2048  # Through the network or the LSTM, in the graph of one update.


class Collecting(Protocol):
    """Where a learner's experience comes from. The counts are those of the last rollout."""

    stopwatch: Stopwatch
    games: list[tuple[float, int]]
    faults: int
    env_steps: int

    def collect(self, generator: torch.Generator) -> None: ...

    def experience(self) -> Experience: ...


class Played(NamedTuple):
    """What is told of the rollout that was learned from."""

    games: list[tuple[float, int]]
    faults: int
    env_steps: int


class BaseLearner:
    """An agent and its optimizer. Under torchrun, every rank must make the same calls."""

    rollout: Collecting  # A subclass sets it.
    is_ahead = False  # Whether it holds a rollout that it has yet to learn from.

    def __init__(
        self,
        seen: spaces.Space,
        actions: spaces.Space,
        settings: TrainSettings,
        device: torch.device,
        ranks: Ranks | None = None,
        graphs: bool = False,
    ) -> None:
        """`graphs` needs a `rollout.experience` that only reads tensors which stay in place."""
        self._ranks = ranks or Ranks()
        # Only the CNN has a precision. The checkpoint stores the choice, so a resumed run keeps it.
        chosen = (
            devices.choose_precision(settings.precision, device) if is_image(seen) else "float32"
        )
        settings = dataclasses.replace(settings, precision=chosen)
        self.settings, self.counters = settings, Counters()
        self._spaces, self._device = (seen, actions), device
        # A GPU's host has nothing to share out, and its cores belong to the envs.
        cores = max(host.usable_cores() // self._ranks.local_size, 1)
        cores = max(cores // 2, 1) if settings.overlap else cores
        self._threads = settings.threads or (cores if device.type == "cpu" else 1)
        torch.set_num_threads(1)  # So that the first weights do not depend on the cores.
        if device.type == "cpu":
            devices.keep_freed_memory()
        self.interface = interface_of(seen, actions)
        self.agent = new_agent(seen, actions, settings, device)
        self._ranks.average([weights.data for weights in self.agent.parameters()])
        self._optimizer = torch.optim.Adam(self.agent.parameters(), eps=1e-5, fused=True)
        self._generator = torch.Generator(device)
        self._rate = torch.full((), settings.learning_rate, device=device)
        self._scaler: RewardScaler | None = None
        self._reported: dict[str, float] = {}
        self._metrics = torch.zeros(len(maths.METRICS[settings.algorithm]), device=device)
        unrolled = settings.rollout_steps if settings.lstm else 1
        passes = settings.epochs * settings.minibatches * unrolled
        # Several ranks exchange gradients in the middle of an update, and that is not recorded.
        recordable = self._ranks.size == 1 and passes <= _MAX_RECORDED_PASSES
        self._cuda_graphs = CudaGraphs(device, graphs and recordable)

    def iterate(self, last: bool = False) -> dict[str, Any]:
        """Learn from one more rollout, and return a row for the logs.

        A learner that `is_ahead` can be saved only after a `last` iteration.
        """
        counters, rollout = self.counters, self.rollout
        began, before = time.perf_counter(), rollout.stopwatch.seconds.copy()
        self._follow_schedules()
        played = self._play_and_learn(last)
        with rollout.stopwatch.timing("learning"):
            reports = self._ranks.gather((played, self._reported))
        all_played, metrics = [each for each, _ in reports], self._reported
        metrics = {name: sum(r[1][name] for r in reports) / len(reports) for name in metrics}
        if not np.isfinite(list(metrics.values())).all():
            raise Error(
                f"The loss is no longer finite after {counters.steps:,} steps, and the last "
                "checkpoint is kept. Look for NaN in the env's output, or lower --learning-rate."
            )

        seconds = time.perf_counter() - began
        steps = sum(each.env_steps for each in all_played)
        self._count(steps, seconds, [game for each in all_played for game in each.games])
        spent = rollout.stopwatch.seconds
        return {
            "steps": counters.steps,
            "seconds": counters.seconds,
            "steps_per_second": steps / seconds,
            "games": counters.games,
            "return": _mean(counters.recent_returns),
            "game_length": _mean(counters.recent_lengths),
            "faults": sum(each.faults for each in all_played),
            "learning_rate": self._rate.item(),
            **metrics,
            **{f"share_{name}": (spent[name] - before[name]) / seconds for name in ACTIVITIES},
        }

    def open_logs(self, folder: Path, title: str) -> Logs:
        return Logs(folder, title, self.counters.steps)

    def standing(self) -> str:
        """Say in a few words how well the agent plays."""
        if recent := self.counters.recent_returns:
            return f"mean score {_mean(recent):.2f} over the last {len(recent)} games"
        return "no game has ended yet"

    def _follow_schedules(self) -> None:
        """A graph would keep a number as it was when recorded, but reads a tensor anew."""
        settings = self.settings
        done = self.counters.steps / settings.total_steps
        if not settings.target_kl:
            self._rate.fill_(settings.learning_rate * (1 - done if settings.anneal else 1))
        self._optimizer.param_groups[0]["lr"] = self._rate
        if isinstance(head := self.agent.head, EpsilonGreedy):
            left = 1 - done / settings.exploration if done < settings.exploration else 0
            head.epsilon.fill_(settings.final_epsilon + (1 - settings.final_epsilon) * left)

    def _play_and_learn(self, last: bool) -> Played:
        rollout = self.rollout
        self._seed(self._generator, self.counters.updates)
        torch.set_num_threads(1)  # More would fight the envs that step meanwhile for their cores.
        rollout.collect(self._generator)
        self._update()
        return Played(rollout.games, rollout.faults, rollout.env_steps)

    def _seed(self, generator: torch.Generator, *numbers: int) -> None:
        """Seeded anew each time, so that a checkpoint needs no generator's state."""
        entropy = np.random.SeedSequence([self.settings.seed, self._ranks.rank, *numbers])
        generator.manual_seed(int(entropy.generate_state(1, np.uint64)[0]) >> 1)

    def _update(self) -> None:
        with self.rollout.stopwatch.timing("learning"):
            torch.set_num_threads(self._threads)
            self._cuda_graphs.run(self._learn, self._generator)
            names = maths.METRICS[self.settings.algorithm]
            self._reported = dict(zip(names, self._metrics.tolist(), strict=True))

    def _experience(self) -> Experience:
        return self.rollout.experience()

    def _learn(self, generator: torch.Generator) -> None:
        # Fused Adam computes the same either way, but complains unless this matches.
        recording = self._metrics.is_cuda and torch.cuda.is_current_stream_capturing()
        self._optimizer.param_groups[0]["capturable"] = recording
        experience, share, settings = self._experience(), self._ranks.average, self.settings
        if settings.normalize_obs:
            note_inputs(self.agent, experience, settings.minibatches, share)
        if settings.normalize_obs or settings.overlap:
            experience = judged_anew(self.agent, experience, settings.minibatches)
        if self._scaler is not None:
            experience = self._scaler(experience, share)
        self._metrics.copy_(
            maths.update(self.agent, self._optimizer, experience, self.settings, generator, share)
        )

    def _count(self, steps: int, seconds: float, games: list[tuple[float, int]]) -> None:
        counters = self.counters
        counters.updates += 1
        counters.steps += steps
        counters.seconds += seconds
        counters.games += len(games)
        counters.recent_returns += [score for score, _ in games]
        counters.recent_lengths += [length for _, length in games]
        del counters.recent_returns[:-_RECENT_GAMES], counters.recent_lengths[:-_RECENT_GAMES]

    def arrays(self) -> dict[str, np.ndarray]:
        """Return what a checkpoint holds."""
        arrays = to_numpy(keys.AGENT, self.agent.state_dict())
        for name, weights in self.agent.named_parameters():
            arrays |= to_numpy(keys.ADAM.format(name), self._optimizer.state[weights])
        if self.settings.target_kl:
            arrays[keys.RATE] = self._rate.cpu().numpy().copy()
        return arrays

    def restore(self, checkpoint: Checkpoint) -> None:
        """Call this before the first iteration: it replaces tensors that a graph would hold."""
        self.counters = checkpoint.counters
        load_into(self.agent.state_dict(), checkpoint, keys.AGENT)
        adam = self._optimizer.state_dict()
        for index, (name, weights) in enumerate(self.agent.named_parameters()):
            moments = {key: torch.zeros_like(weights) for key in ("exp_avg", "exp_avg_sq")}
            adam["state"][index] = moments | {"step": torch.zeros(())}
            load_into(adam["state"][index], checkpoint, keys.ADAM.format(name))
        self._optimizer.load_state_dict(adam)
        same_start = self.settings.learning_rate == checkpoint.settings.learning_rate
        if self.settings.target_kl and same_start and keys.RATE in checkpoint.arrays:
            self._rate.fill_(float(checkpoint.array(keys.RATE, ())))


class Learner(BaseLearner):
    """Learns from shared-memory batches. Its checkpoints also hold every rank's envs."""

    rollout: Rollout

    def __init__(
        self,
        batches: Batches,
        settings: TrainSettings,
        device: torch.device,
        stacking: Stacking | None = None,
        ranks: Ranks | None = None,
    ) -> None:
        seen, actions = batches.single_observation_space, batches.single_action_space
        seen, steps = stacking.space(seen) if stacking else seen, settings.rollout_steps
        super().__init__(seen, actions, settings, device, ranks, settings.graphs)
        self._batches = batches
        self.rollout = Rollout(batches, self._new_actor(), steps, stacking, device, settings.graphs)
        if settings.normalize_rewards:
            self._scaler = RewardScaler(batches.num_envs, settings.gamma).to(device)

    def _new_actor(self) -> Agent:
        """Return the network that plays."""
        return self.agent

    def arrays(self) -> dict[str, np.ndarray]:
        rank = self._ranks.rank
        own = to_numpy(keys.RANK.format(rank), self.rollout.carried())
        if self._scaler is not None:
            own |= to_numpy(keys.REWARD_SCALER.format(rank), self._scaler.state_dict())
        try:
            for env, state in enumerate(self._batches.clone_state()):
                own[keys.RANK_ENV.format(rank, env)] = np.frombuffer(state, np.uint8)
        except SnapshotError as error:
            warnings.warn(f"The checkpoint holds no envs. {error}", RuntimeWarning, stacklevel=1)
        envs = {name: array for part in self._ranks.gather(own) for name, array in part.items()}
        return super().arrays() | envs

    def restore(self, checkpoint: Checkpoint) -> None:
        super().restore(checkpoint)
        rank, count = self._ranks.rank, self._batches.num_envs
        if self._scaler is not None:
            load_into(self._scaler.state_dict(), checkpoint, keys.REWARD_SCALER.format(rank))
        try:
            if keys.RANK_ENV.format(rank, 0) not in checkpoint.arrays:
                raise SnapshotError("The checkpoint holds no envs.")
            states = [
                checkpoint.array(keys.RANK_ENV.format(rank, env)).tobytes() for env in range(count)
            ]
            self._batches.restore_state(states)
        except SnapshotError as error:
            warnings.warn(f"The envs start new episodes. {error}", RuntimeWarning, stacklevel=1)
            self._batches.reset(self.settings.seed + self.counters.steps + rank * count)
            self.rollout.catch_up()
        else:
            self.rollout.catch_up()
            load_into(self.rollout.carried(), checkpoint, keys.RANK.format(rank))


def _mean(values: list[Any]) -> float | None:
    return statistics.fmean(values) if values else None
