"""The state of a run, one iteration of it, and its way into and out of a checkpoint."""

from __future__ import annotations

import statistics
import time
import warnings
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from envwire.protocol import spaces
from envwire.protocol.errors import Error, SnapshotError
from envwire.system import host
from envwire.trainer.batches.consumer import Batches
from envwire.trainer.networks.agent import new_agent
from envwire.trainer.networks.weights import interface_of, load_into, to_numpy
from envwire.trainer.ppo import maths
from envwire.trainer.ppo.rollout import Rollout, Stacking, Stopwatch
from envwire.trainer.runs import checkpoint_keys as keys
from envwire.trainer.runs import devices
from envwire.trainer.runs.checkpoint import Checkpoint, Counters
from envwire.trainer.runs.cuda_graphs import CudaGraphs
from envwire.trainer.runs.logs import Logs
from envwire.trainer.runs.ranks import Ranks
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

    def experience(self) -> maths.Experience: ...


class BaseLearner:
    """An agent and its optimizer. Under torchrun, every rank must make the same calls."""

    rollout: Collecting  # A subclass sets it.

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
        self.settings, self.counters = settings, Counters()
        # A GPU's host has nothing to share out, and its cores belong to the envs.
        cores = max(host.usable_cores() // self._ranks.local_size, 1)
        self._threads = settings.threads or (cores if device.type == "cpu" else 1)
        self.acting_threads = 1  # More would fight the envs that step meanwhile for their cores.
        torch.set_num_threads(1)  # So that the first weights do not depend on the cores.
        if device.type == "cpu":
            devices.keep_freed_memory()
        self.interface = interface_of(seen, actions)
        self.agent = new_agent(seen, actions, settings, device)
        self._ranks.average([weights.data for weights in self.agent.parameters()])
        self._optimizer = torch.optim.Adam(self.agent.parameters(), eps=1e-5, fused=True)
        self._generator = torch.Generator(device)
        self._rate = torch.zeros((), device=device)
        self._metrics = torch.zeros(len(maths.METRICS), device=device)
        unrolled = settings.rollout_steps if settings.lstm else 1
        passes = settings.epochs * settings.minibatches * unrolled
        # Several ranks exchange gradients in the middle of an update, and that is not recorded.
        recordable = self._ranks.size == 1 and passes <= _MAX_RECORDED_PASSES
        self._cuda_graphs = CudaGraphs(device, graphs and recordable)

    def iterate(self) -> dict[str, Any]:
        """Collect one rollout and learn from it. Return a row for the logs."""
        settings, counters, rollout = self.settings, self.counters, self.rollout
        began, before = time.perf_counter(), rollout.stopwatch.seconds.copy()
        # Seeded anew each time, so that a checkpoint needs no generator's state.
        entropy = np.random.SeedSequence([settings.seed, self._ranks.rank, counters.updates])
        self._generator.manual_seed(int(entropy.generate_state(1, np.uint64)[0]) >> 1)
        left = 1 - counters.steps / settings.total_steps if settings.anneal else 1
        rate = settings.learning_rate * left
        # A graph would keep a number as it was when recorded, but reads a tensor anew.
        self._optimizer.param_groups[0]["lr"] = self._rate.fill_(rate)

        torch.set_num_threads(self.acting_threads)
        rollout.collect(self._generator)
        with rollout.stopwatch.timing("learning"):
            torch.set_num_threads(self._threads)
            self._cuda_graphs.run(self._learn, self._generator)
            metrics = dict(zip(maths.METRICS, self._metrics.tolist(), strict=True))
            reports = self._ranks.gather((rollout.games, rollout.faults, metrics))
        metrics = {name: sum(r[2][name] for r in reports) / len(reports) for name in metrics}
        if not np.isfinite(list(metrics.values())).all():
            raise Error(
                f"The loss is no longer finite after {counters.steps:,} steps, and the last "
                "checkpoint is kept. Look for NaN in the env's output, or lower --learning-rate."
            )

        seconds = time.perf_counter() - began
        steps = rollout.env_steps * self._ranks.size
        self._count(steps, seconds, [game for games, _, _ in reports for game in games])
        spent = rollout.stopwatch.seconds
        return {
            "steps": counters.steps,
            "seconds": counters.seconds,
            "steps_per_second": steps / seconds,
            "games": counters.games,
            "return": _mean(counters.recent_returns),
            "game_length": _mean(counters.recent_lengths),
            "faults": sum(faults for _, faults, _ in reports),
            "learning_rate": rate,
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

    def _learn(self, generator: torch.Generator) -> None:
        # Fused Adam computes the same either way, but complains unless this matches.
        recording = self._metrics.is_cuda and torch.cuda.is_current_stream_capturing()
        self._optimizer.param_groups[0]["capturable"] = recording
        experience, share = self.rollout.experience(), self._ranks.average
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
        self.rollout = Rollout(batches, self.agent, steps, stacking, device, settings.graphs)

    def arrays(self) -> dict[str, np.ndarray]:
        rank = self._ranks.rank
        own = to_numpy(keys.RANK.format(rank), self.rollout.carried())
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
