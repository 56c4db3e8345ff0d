"""`PoolCore`: what the single-agent and the multi-agent pool have in common."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from envwire.client.engine.balancer import Balancer
from envwire.client.engine.engine import Build, Engine
from envwire.client.engine.latest_infos import Infos
from envwire.client.preprocessing.pipeline import Pipeline
from envwire.client.state import selection
from envwire.client.state.env_state import EnvState
from envwire.client.state.selection import Selection
from envwire.client.state.snapshot import Snapshot
from envwire.client.stepping.call_guard import CallGuard
from envwire.client.stepping.cloning import Cloning
from envwire.client.stepping.episodes import Episodes
from envwire.client.stepping.stepper import Stepper
from envwire.client.transport.servers import ServerConnection
from envwire.protocol import checks, values
from envwire.protocol import messages as m
from envwire.protocol.addresses import Address
from envwire.protocol.errors import UsageError, UsageTypeError
from envwire.protocol.keys import Keys
from envwire.steppath.ring import Batch
from envwire.system.processes import pickles

_KEPT_SELECTIONS = 64  # Trainers step the same few groups in turn.


@dataclasses.dataclass(frozen=True, slots=True)
class ResetPlan:
    """A reset whose arguments are checked. Lists follow the ascending slots."""

    chosen: Selection
    seeds: list[int | None] | None = None
    options: dict[str, Any] | None = None
    resume: bool = False  # After a lost life, the game may go on.


@dataclasses.dataclass(frozen=True, slots=True)
class RestorePlan:
    chosen: Selection
    snapshots: list[Snapshot]
    seeds: list[int | None]
    foreign: list[bool]  # Whether a snapshot was taken with other settings.


class PoolCore:
    """Resets, clones, restores and queries whole envs, whatever shape the pool gives the results.

    The `plan_` methods check a call's arguments, and change nothing. `reset` and `restore` then
    open the call at the `guard`. The pool reads the results from `state`, and closes the call,
    which raises any faults.
    """

    def __init__(
        self,
        engine: Engine,
        state: EnvState,
        pipeline: Pipeline,
        stepper: Stepper,
        balancer: Balancer,
        config: Callable[[], dict[str, Any]],
        shut_down: Callable[[], None],
    ) -> None:
        self.engine, self.state, self.pipeline = engine, state, pipeline
        self.settings = engine.settings
        self.stepper, self.balancer, self.config = stepper, balancer, config
        self.episodes = Episodes(engine, state, pipeline, stepper, balancer)
        self.cloning = Cloning(engine, state, pipeline)
        self.guard = CallGuard(engine, state, self.episodes)
        self.count = state.count
        self.all = selection.by_indices(range(self.count), self.count)
        self.render_mode: str | None = config()["render_mode"]
        self.fault_resets = 0
        count = self.count
        self._selection_of = functools.lru_cache(_KEPT_SELECTIONS)(
            lambda raw, dtype: selection.by_indices(np.frombuffer(raw, dtype), count)
        )
        self._shut_down = weakref.finalize(self, shut_down)

    def select(self, indices: Any) -> Selection:
        if indices is None:
            return self.all
        if type(indices) is not np.ndarray or indices.ndim != 1 or indices.dtype.kind not in "iu":
            return selection.by_indices(indices, self.count)
        return self._selection_of(indices.tobytes(), indices.dtype)

    def ready(self, indices: Any, started: bool = True) -> Selection:
        """Select envs that are not stepping, and that have an episode if `started`."""
        self.guard.check_usable()
        chosen = self.select(indices)
        self.guard.check_idle(chosen, started)
        return chosen

    # Steps

    def send(
        self, chosen: Selection, actions: list[np.ndarray], batch: Batch | None = None
    ) -> None:
        """Start a step, and leave it in flight. Its observations go to `batch`, if there is one."""
        self.guard.open(chosen.slots)
        self.episodes.in_flight.add(chosen, batch)
        self.episodes.begin(chosen, actions, batch)
        self.guard.close()

    def in_flight(self) -> list[int]:
        """Return the envs that were sent a step which is not yet received."""
        self.guard.check_usable()
        return np.flatnonzero(self.episodes.doing).tolist()

    # Resets

    def plan_reset(self, seed: Any, options: Any) -> ResetPlan:
        if not isinstance(options, dict | None):
            raise UsageTypeError(f"options must be a dict, not {options!r:.80}.")
        options, chosen = dict(options or {}), self.all
        if "reset_mask" in options:
            chosen = selection.by_mask(options.pop("reset_mask"), self.count)
        if not self.pipeline.actions.takes_reset_options:
            checks.keywords("An Atari reset", options, ["reset_mask"])
        seeds = selection.seeds_for(seed, self.count)
        return ResetPlan(chosen, [seeds[slot] for slot in chosen.slots], sendable(options))

    def plan_reset_indices(self, indices: Any, seeds: Any) -> ResetPlan:
        chosen = selection.by_indices(indices, self.count)
        return ResetPlan(chosen, chosen.sort(selection.seeds_for(seeds, len(chosen))))

    def plan_reset_done(self, mask: Any) -> ResetPlan:
        return ResetPlan(selection.by_mask(mask, self.count), resume=True)

    def plan_reset_faulted(self) -> ResetPlan:
        faulted = {*np.flatnonzero(self.state.error_code).tolist(), *self.engine.recovery.lost}
        return ResetPlan(selection.by_indices(faulted, self.count))

    def reset(self, plan: ResetPlan) -> Infos:
        self.guard.check_usable()
        self.guard.open(plan.chosen.slots)
        if not len(plan.chosen):
            return {}
        self.episodes.discard(plan.chosen)
        self.episodes.reset(plan.chosen.ascending, plan.seeds, plan.options, plan.resume)
        return self.engine.infos.take(plan.chosen.ascending)

    # Snapshots

    def clone(self, indices: Any) -> list[Snapshot]:
        chosen = self.ready(indices)
        self.guard.open([])
        snapshots, failed = self.cloning.clone(chosen)
        self.guard.close(failed)
        return [snapshots[slot] for slot in chosen.given.tolist()]

    def plan_restore(
        self, snapshots: Snapshot | Sequence[Snapshot], indices: Any, seeds: Any, strict: bool
    ) -> RestorePlan:
        self.guard.check_usable()
        chosen = self.select(indices)
        listed: list[Any] = list(snapshots) if isinstance(snapshots, list | tuple) else [snapshots]
        if len(listed) not in (1, len(chosen)):
            raise UsageError(
                f"Got {len(listed)} snapshots for {len(chosen)} envs. Pass one for each of "
                "`indices`, or one for all."
            )
        ordered = listed * len(chosen) if len(listed) == 1 else chosen.sort(listed)
        strict = checks.flag("strict", strict)
        foreign = [
            self.cloning.check(*pair, strict) for pair in zip(chosen.slots, ordered, strict=True)
        ]
        seeds = chosen.sort(selection.seeds_for(seeds, len(chosen)))
        return RestorePlan(chosen, ordered, seeds, foreign)

    def restore(self, plan: RestorePlan) -> None:
        self.guard.open(plan.chosen.slots)
        self.episodes.discard(plan.chosen)
        failed = self.cloning.restore(plan.chosen, plan.snapshots, plan.seeds, plan.foreign)
        self.episodes.note_break(plan.chosen.slots)
        if failed:
            self.episodes.fail_restores(failed)

    # Queries

    def query(self, chosen: Selection, build: Build) -> tuple[Any, ...]:
        """Send a request that changes no episode. Return the answers in the caller's order."""
        self.guard.open([])
        answers, failed = self.engine.ask(chosen.slots, build)
        self.guard.close(failed)
        return tuple(self._received(answers.get(slot)) for slot in chosen.given.tolist())

    def sendable(self, value: Any) -> Any:
        """Like the function `sendable`, but for a private server, pickle what is not plain data."""
        if self.engine.takes_objects and not values.is_plain(value):
            return pickles.dump(value)
        return sendable(value)

    def _received(self, value: Any) -> Any:
        if type(value) is values.Pickled and self.engine.takes_objects:
            return pickles.load(value)
        return value.copy() if isinstance(value, np.ndarray) else value

    def render(self, indices: Any) -> tuple[Any, ...]:
        chosen = self.ready(indices)
        if self.render_mode is None:
            raise UsageError("This env does not render. Make it with render_mode='rgb_array'.")
        return self.query(chosen, lambda envs, _: m.Render(envs=envs))

    def add_server(self, address: Address, keys: Keys | None) -> None:
        self.guard.check_usable()
        if self.engine.takes_objects:
            raise UsageError(
                "This pool's envs run on a private server, which can do what a daemon cannot. Make "
                "the pool with the `address` of a daemon."
            )
        if any(server.address == address for server in self.balancer.servers):
            raise UsageError(f"This pool already has {address}. Add each daemon once.")
        server = ServerConnection(address, keys, self.settings.connect_timeout_s)
        self.engine.on_close.append(server.close)
        if not server.is_server:
            raise UsageError(f"{address} is a single worker. Add a daemon from `envwire serve`.")
        self.balancer.add(server)

    def counters(self, clear: bool) -> dict[str, int]:
        counts = {
            "recoveries": self.engine.recovery.count,
            "faults": self.guard.faults,
            "fault_resets": self.fault_resets,
        }
        if clear:
            self.engine.recovery.count = self.guard.faults = self.fault_resets = 0
        return counts

    def worker_pids(self) -> list[int]:
        leases = [worker.lease for worker in self.engine.workers for _ in worker.slots]
        return [lease.pid if lease else 0 for lease in leases]

    def close(self) -> None:
        self.guard.closed = True
        self._shut_down()

    def __repr__(self) -> str:
        return f"Pool({', '.join(dict.fromkeys(self.engine.names))}, num_envs={self.count})"

    def __reduce__(self) -> Any:
        raise UsageTypeError("A pool cannot be pickled or copied. Make another, and use snapshots.")


def sendable(value: Any) -> Any:
    """Return a copy that the journal can keep, or refuse what no worker could receive."""
    return values.from_blob(values.to_blob(value))
