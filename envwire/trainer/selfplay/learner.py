"""The self-play learner.

After each PPO update, the learner adjusts its Elo rating. At intervals it also freezes a copy of
the agent as a new past version, and swaps the versions that it plays against.
"""

from __future__ import annotations

import dataclasses
import itertools
import statistics
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

from envwire.client.multi_agent.pool import MultiAgentPool
from envwire.protocol.errors import SnapshotError
from envwire.trainer.networks.agent import Agent, new_agent
from envwire.trainer.networks.weights import load_into, to_numpy
from envwire.trainer.ppo.learner import BaseLearner
from envwire.trainer.runs import checkpoint_keys as keys
from envwire.trainer.runs.checkpoint import Checkpoint, damaged
from envwire.trainer.runs.hardware.ranks import Ranks
from envwire.trainer.runs.logs import Logs
from envwire.trainer.runs.settings import TrainSettings
from envwire.trainer.selfplay import stored
from envwire.trainer.selfplay.inputs import input_space
from envwire.trainer.selfplay.logs import SelfPlayLogs
from envwire.trainer.selfplay.opponents import Opponents
from envwire.trainer.selfplay.rollout import LEARNER, SelfPlayRollout
from envwire.trainer.selfplay.settings import SelfPlaySettings


class SelfPlayLearner(BaseLearner):
    """Trains policy 0 of a multi-agent pool. The other policies are slots for past versions.

    Each rank has its own pool and draws its own opponents. All ranks keep the same versions and
    ratings.
    """

    rollout: SelfPlayRollout

    def __init__(
        self,
        pool: MultiAgentPool,
        settings: TrainSettings,
        self_play: SelfPlaySettings,
        device: torch.device,
        ranks: Ranks | None = None,
    ) -> None:
        super().__init__(input_space(pool), pool.single_action_space, settings, device, ranks)
        self._pool, self._self_play = pool, self_play
        self._slots = range(1, pool.lineup.num_policies)
        self.networks = {LEARNER: self.agent}  # The networks now playing, by version number.
        self._spare: list[Agent] = []  # Reused, as building a CNN is far slower than loading one.
        self.rollout = SelfPlayRollout(pool, self.networks, settings.rollout_steps)
        self.opponents = Opponents(self_play.opponents)
        self._freeze()
        self._start_games()

    def iterate(self, last: bool = False) -> dict[str, Any]:
        # Old versions are dropped one iteration late, after their last results were logged.
        self.opponents.prune(set[int]().union(*self._ranks.gather(self._versions_in_use())))
        row = super().iterate()
        points = self._rate_games()
        if self.counters.updates % self._self_play.freeze_every == 0:
            self._freeze()
        if self.counters.updates % self._self_play.swap_every == 0:
            self._swap_opponents()
        self._load_serving_networks()
        win_rate = statistics.fmean(points) if points else None
        return row | {"elo": self.opponents.learner_elo, "win_rate": win_rate}

    def open_logs(self, folder: Path, title: str) -> Logs:
        return SelfPlayLogs(folder, title, self.counters.steps, self.opponents)

    def describe_performance(self) -> str:
        if not self.counters.games:
            return "no game against a past version has ended"
        games, elo = self.counters.games, self.opponents.learner_elo
        return f"Elo {elo:.0f} after {games:,} games against past versions"

    def arrays(self) -> dict[str, np.ndarray]:
        of_rank = {}
        try:
            saved_pool = np.frombuffer(self._pool.clone_all(), np.uint8)
            of_rank[self._rank_entry(keys.SELF_PLAY_ENVS)] = saved_pool
        except SnapshotError as error:
            warnings.warn(f"The checkpoint holds no envs. {error}", RuntimeWarning, stacklevel=1)
        for entry, tensors in self.rollout.carried_state().items():
            of_rank |= to_numpy(self._rank_entry(entry), tensors)
        envs = {name: array for part in self._ranks.gather(of_rank) for name, array in part.items()}
        return super().arrays() | stored.to_arrays(self._self_play, self.opponents) | envs

    def _rank_entry(self, entry: str) -> str:
        """Return the name under which this rank stores `entry` in a checkpoint."""
        return keys.RANK_SELF_PLAY.format(self._ranks.rank, entry) if self._ranks.rank else entry

    def restore(self, checkpoint: Checkpoint) -> None:
        super().restore(checkpoint)
        self.opponents = stored.from_checkpoint(checkpoint)[1]
        self.opponents.size = self._self_play.opponents
        self._recycle_networks(keep=set())
        try:
            if (envs := self._rank_entry(keys.SELF_PLAY_ENVS)) not in checkpoint.arrays:
                raise SnapshotError("The checkpoint holds no envs.")
            self._pool.restore_all(checkpoint.array(envs).tobytes())
        except SnapshotError as error:
            warnings.warn(f"The envs start new games. {error}", RuntimeWarning, stacklevel=1)
            self._start_games()
            return
        if not self._versions_in_use() <= set(self.opponents.members):
            raise damaged(checkpoint.path, "an opponent that plays is missing")
        self._load_serving_networks()
        self.rollout.take_initial_batches()
        for entry, tensors in self.rollout.carried_state().items():
            load_into(tensors, checkpoint, self._rank_entry(entry))

    def _start_games(self) -> None:
        for slot, version in self._draw_opponents().items():
            self._pool.swap(slot, version)
        first = self._ranks.rank * self.settings.num_envs
        self._pool.reset(seed=self.settings.seed + self.counters.steps + first)
        self.rollout.take_initial_batches()
        self._load_serving_networks()

    def _rate_games(self) -> list[float]:
        """Update the ratings from all ranks' finished games, and return the learner's points.

        A game gives one result for each pair of a learner's seat and a past version's seat.
        """
        points = []
        for game in itertools.chain(*self._ranks.gather(self.rollout.finished)):
            seats = list(zip(game.policies, game.versions, game.returns, strict=True))
            points += [
                self.opponents.record(version, ours, theirs)
                for policy, _, ours in seats
                if policy == LEARNER
                for other, version, theirs in seats
                if other != LEARNER
            ]
        self.rollout.finished.clear()
        return points

    def _freeze(self) -> None:
        """Add a copy of the agent's current weights as the newest past version."""
        weights = {name: t.cpu().numpy().copy() for name, t in self.agent.state_dict().items()}
        self.opponents.add(weights, self.counters.steps)

    def _draw_opponents(self) -> dict[int, int]:
        """Sample a past version for each slot."""
        entropy = [self.settings.seed, self.counters.updates, self._ranks.rank]
        random = np.random.default_rng(entropy)
        sampling = self._self_play.opponent_sampling
        return {slot: self.opponents.draw(sampling, random) for slot in self._slots}

    def _swap_opponents(self) -> None:
        when = self._self_play.swap_mode.replace("-", "_")
        for slot, version in self._draw_opponents().items():
            serving = self._pool.serving(slot)
            # Skip a slot whose last swap is still under way. If games last longer than the swap
            # interval, swaps would otherwise queue up and become ever more stale.
            if serving != (version,) and (when == "now" or len(serving) == 1):
                self.rollout.swap(slot, version, when)

    def _versions_in_use(self) -> set[int]:
        """Return the past versions that are playing in this rank's pool, or are queued to."""
        pool = self._pool
        return {each for slot in self._slots for each in pool.serving(slot) + pool.queued(slot)}

    def _load_serving_networks(self) -> None:
        """Make `networks` hold exactly the learner and the versions in use."""
        playing = self._versions_in_use()
        self._recycle_networks(keep=playing)
        settings = dataclasses.replace(self.settings, compile=False)
        for version in playing - set(self.networks):
            spare = self._spare
            network = spare.pop() if spare else new_agent(*self._spaces, settings, self._device)
            weights = self.opponents.weights[version]
            network.load_state_dict({name: torch.tensor(a) for name, a in weights.items()})
            self.networks[version] = network

    def _recycle_networks(self, keep: set[int]) -> None:
        """Move the networks of all past versions except `keep` to the spares."""
        for version in set(self.networks) - keep - {LEARNER}:
            self._spare.append(self.networks.pop(version))
