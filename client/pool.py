"""The pool: Gymnasium's vector interface, as a face on the stepping engine.

Every method checks all its input first, so a refused call changes nothing.
"""

from __future__ import annotations

import copy
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from envwire.client.preprocessing.pipeline import Pipeline
from envwire.client.state import pool_file, selection
from envwire.client.state.env_state import DONE, RUNNING, EnvState
from envwire.client.state.layout import Buffers, Layout
from envwire.client.state.selection import Selection
from envwire.client.state.settings import PoolSettings
from envwire.client.state.snapshot import Snapshot
from envwire.client.stepping.call_guard import CallGuard
from envwire.client.stepping.cloning import Cloning
from envwire.client.stepping.engine import Engine
from envwire.client.stepping.episodes import Episodes
from envwire.client.stepping.output import Output, Target
from envwire.client.stepping.results import Info, ResultBuilder
from envwire.protocol import checks, rows, values
from envwire.protocol import messages as m
from envwire.protocol.actions import ActionFormat
from envwire.protocol.errors import UsageError, UsageTypeError

Observed = tuple[Any, Info]
Stepped = tuple[Any, np.ndarray, np.ndarray, np.ndarray, Info]


class Pool(VectorEnv[Any, Any, np.ndarray]):
    """Envs in worker processes. Made by `envwire.make`; one thread may use it at a time.

    Results are yours to keep, except with `copy=False` or `out=`: then the next call overwrites
    them, `info`'s arrays too.
    """

    def __init__(
        self,
        engine: Engine,
        state: EnvState,
        pipeline: Pipeline,
        settings: PoolSettings,
        config: dict[str, Any],
        shut_down: Callable[[], None],
    ) -> None:
        self._engine, self._state, self._pipeline = engine, state, pipeline
        self._settings, self._config = settings, config
        self._output = Output(state, pipeline, settings.layout, settings.copy)
        self._parts = (state, pipeline, self._output)
        self._episodes = Episodes(engine, state, pipeline, settings)
        self._cloning = Cloning(engine, state, pipeline)
        self._guard = CallGuard(engine, state, self._episodes)
        self._actions = ActionFormat(pipeline.action_space)
        self._all = selection.by_indices(range(state.count), state.count)
        self._fault_resets = 0
        self._shut_down = weakref.finalize(self, shut_down)

        self.num_envs = state.count
        self.batch_size = settings.batch_size or state.count
        self.single_observation_space = self._output.observation_space
        self.single_action_space = pipeline.action_space
        self.observation_space = batch_space(self.single_observation_space, state.count)
        self.action_space = batch_space(self.single_action_space, state.count)
        self.action_meanings: list[str] | None = getattr(pipeline, "action_meanings", None)
        self.render_mode = config["render_mode"]
        self.metadata = {
            "autoreset_mode": settings.autoreset_mode,
            "render_modes": [self.render_mode] if self.render_mode else [],
            "render_fps": config["render_fps"],
        }

    # Stepping

    def step(self, actions: Any, env_ids: Any = None, *, out: Any = None) -> Stepped:
        """Advance all envs, or only `env_ids`: then rows follow them, and `info` has `env_id`."""
        chosen = self._ready(env_ids)
        leaves = self._checked_actions(actions, chosen)
        target = self._output.target(out, len(chosen))
        self._guard.open(chosen.slots)
        self._episodes.begin(chosen, leaves, queued=False)
        return self._finish_step(chosen, target, with_ids=env_ids is not None)

    def send(self, actions: Any, env_ids: Any = None) -> None:
        """Start a step of all envs or `env_ids`, and return at once. `recv` gets the results."""
        chosen = self._ready(env_ids)
        leaves = self._checked_actions(actions, chosen)
        self._guard.open(chosen.slots)
        self._episodes.begin(chosen, leaves, queued=True)
        self._guard.close()

    def recv(self, env_ids: Any = None, *, out: Any = None) -> Stepped:
        """Return the first `batch_size` envs to finish, or wait for exactly `env_ids`."""
        self._guard.check_usable()
        under_way = np.flatnonzero(self._episodes.doing).tolist()
        chosen = None if env_ids is None else self._select(env_ids)
        if chosen is None and len(under_way) < self.batch_size:
            raise UsageError(
                f"recv() returns {self.batch_size} envs, and only {len(under_way)} are stepping. "
                "send() more first, or name them with recv(env_ids)."
            )
        if chosen is not None and (idle := set(chosen.slots).difference(under_way)):
            raise UsageError(f"Env {min(idle)} is not stepping. send() it an action first.")
        target = self._output.target(out, self.batch_size if chosen is None else len(chosen))
        self._guard.open(under_way)
        if chosen is None:
            chosen = Selection(np.sort(self._engine.first(self.batch_size)), self.num_envs)
        return self._finish_step(chosen, target, with_ids=True)

    def rollout(self, actions: Any, env_ids: Any = None, *, out: Any = None) -> Stepped:
        """Play `actions`, shaped (steps, envs, ...), in one round trip per worker.

        Each env stops where its episode ends, and none is reset. Returns as `step` does for the
        last step played, but with rewards shaped (steps, envs); `info["steps"]` counts them.
        """
        chosen = self._ready(env_ids)
        leaves = self._actions.sequence_from_user(actions, len(chosen))
        most = min(rows.rollout_limit(k.schema.row, len(k.envs)) for k in self._engine.workers)
        checks.integer("A rollout's number of steps", len(leaves[0]), 1, most)
        leaves = [leaf[:, chosen.order] for leaf in leaves]
        self._refuse_illegal(leaves[0][0], chosen)
        builder = ResultBuilder(self._parts, self._output.target(out, len(chosen)), chosen)
        self._guard.open(chosen.slots)
        rewards, played = self._episodes.rollout(chosen, leaves)
        builder.add_transition()
        builder.add("steps", played)
        obs, _, terminated, truncated, info = self._complete(builder, env_ids is not None)
        return obs, rewards[:, chosen.rows], terminated, truncated, info

    def _finish_step(self, chosen: Selection, target: Target, with_ids: bool) -> Stepped:
        self._episodes.finish(chosen)
        builder = ResultBuilder(self._parts, target, chosen)
        builder.add_transition()
        if self._settings.autoreset_mode is AutoresetMode.SAME_STEP:
            ended = chosen.ascending[self._state.phase[chosen.at] == DONE]
            if len(ended):
                builder.add_finals(ended.tolist(), self._engine.infos)
                self._episodes.reset(ended, resume=True)
                if len(failed := ended[self._state.phase[ended] == DONE]):
                    builder.add_failed_resets(failed.tolist())
                    self._episodes.reset(failed)  # Or the next action would be lost to a reset.
        return self._complete(builder, with_ids)

    def _complete(self, builder: ResultBuilder, with_ids: bool = False) -> Stepped:
        obs, arrays = builder.complete(self._engine.infos, with_ids), builder.arrays
        self._engine.notices += builder.notices
        self._guard.close()
        return obs, arrays["reward"], arrays["terminated"], arrays["truncated"], builder.info

    def _checked_actions(self, actions: Any, chosen: Selection) -> list[np.ndarray]:
        leaves = self._actions.from_user(actions, (len(chosen),))
        if not chosen.in_order:
            leaves = [leaf[chosen.order] for leaf in leaves]
        self._refuse_illegal(leaves[0], chosen)
        return leaves

    def _refuse_illegal(self, actions: np.ndarray, chosen: Selection) -> None:
        mask = self._pipeline.mask
        if self._settings.illegal_action == "refuse" and mask is not None:
            legal = mask[chosen.ascending, actions - getattr(self.single_action_space, "start", 0)]
            for place in np.flatnonzero(~legal & (self._state.phase[chosen.at] == RUNNING))[:1]:
                raise UsageError(
                    f"The action {actions[place]} is not legal in env {chosen.slots[place]} now. "
                    "Choose one that its mask allows, or set illegal_action='replace'."
                )

    # Resets. Each returns the whole batch, and leaves the other envs as they are.

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None, out: Any = None
    ) -> Observed:
        """Reset all envs, or those in `options["reset_mask"]`. Other options go to the envs."""
        if not isinstance(options, dict | None):
            raise UsageTypeError(f"options must be a dict, not {options!r:.80}.")
        options = dict(options or {})
        chosen = self._all
        if "reset_mask" in options:
            chosen = selection.by_mask(options.pop("reset_mask"), self.num_envs)
        if self.action_meanings is not None:
            checks.keywords("An Atari reset", options, ["reset_mask"])
        seeds = selection.seeds_for(seed, self.num_envs)
        return self._reset(chosen, [seeds[slot] for slot in chosen.slots], out, _sendable(options))

    def reset_indices(self, indices: Any, seeds: Any = None, *, out: Any = None) -> Observed:
        """Reset these envs, each with its seed if given. A seed forgets all history."""
        chosen = selection.by_indices(indices, self.num_envs)
        return self._reset(chosen, chosen.sort(selection.seeds_for(seeds, len(chosen))), out)

    def reset_done(self, mask: Any, *, out: Any = None) -> Observed:
        """Reset where `mask` is set, as autoreset would: after a lost life, the game may go on."""
        return self._reset(selection.by_mask(mask, self.num_envs), None, out, resume=True)

    def reset_faulted(self, *, out: Any = None) -> Observed:
        """Reset the envs that a fault has struck. `info["reset_count"]` says how many."""
        faulted = {*np.flatnonzero(self._state.error_code).tolist(), *self._engine.lost}
        chosen = selection.by_indices(faulted, self.num_envs)
        obs, info = self._reset(chosen, None, out)
        self._fault_resets += len(chosen)
        return obs, info | {"reset_count": len(chosen)}

    def _reset(
        self,
        chosen: Selection,
        seeds: list[int | None] | None,
        out: Any,
        options: dict[str, Any] | None = None,
        resume: bool = False,
    ) -> Observed:
        self._guard.check_usable()
        target = self._output.target(out, self.num_envs)
        self._guard.open(chosen.slots)
        if len(chosen):
            self._guard.discard_steps(chosen)
            self._episodes.reset(chosen.ascending, seeds, options, resume)
        return self._whole_batch(target, chosen)

    def _whole_batch(self, target: Target, asked: Selection) -> Observed:
        builder = ResultBuilder(self._parts, target, self._all, asked)
        builder.add_transition()
        obs, *_, info = self._complete(builder)
        return obs, info

    # Snapshots

    def clone_state(self, indices: Any = None) -> list[Snapshot]:
        chosen = self._ready(indices)
        self._guard.open([])
        snapshots, failed = self._cloning.clone(chosen.slots)
        self._guard.close(failed)
        return [snapshots[slot] for slot in chosen.given.tolist()]

    def restore_state(
        self,
        snapshots: Snapshot | Sequence[Snapshot],
        indices: Any = None,
        *,
        seeds: Any = None,
        strict: bool = True,
        out: Any = None,
    ) -> Observed:
        """Put one snapshot into each of `indices`, or a single one into all of them.

        With `seeds`, each env goes on with a new random stream. Returns the whole batch.
        """
        self._guard.check_usable()
        chosen = self._select(indices)
        listed: list[Any] = list(snapshots) if isinstance(snapshots, list | tuple) else [snapshots]
        if len(listed) not in (1, len(chosen)):
            raise UsageError(
                f"Got {len(listed)} snapshots for {len(chosen)} envs. Pass one for each of "
                "`indices`, or one for all."
            )
        ordered = listed * len(chosen) if len(listed) == 1 else chosen.sort(listed)
        for slot, snapshot in zip(chosen.slots, ordered, strict=True):
            self._cloning.check(slot, snapshot, checks.flag("strict", strict))
        new_seeds = chosen.sort(selection.seeds_for(seeds, len(chosen)))
        target = self._output.target(out, self.num_envs)
        self._guard.open(chosen.slots)
        self._guard.discard_steps(chosen)
        failed = self._cloning.restore(chosen.slots, ordered, new_seeds)
        self._episodes.fail_restores(failed)
        return self._whole_batch(target, chosen)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write all envs to one file, atomically."""
        pool_file.write_pool(path, self.clone_state())

    def load(
        self, path: str | os.PathLike[str], *, strict: bool = True, out: Any = None
    ) -> Observed:
        """Continue from a saved pool of the same envs, whatever its packing or transport was."""
        return self.restore_state(pool_file.read_pool(path, self.num_envs), strict=strict, out=out)

    # Looking inside

    def render(self, indices: Any = None) -> tuple[Any, ...]:
        """Return one frame per env; for Atari, the RGB screen."""
        chosen = self._ready(indices)
        if self.render_mode is None:
            raise UsageError("This env does not render. Make it with render_mode='rgb_array'.")
        return self._guard.query(chosen, lambda envs, _: m.Render(envs=envs))

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of each Gymnasium env, or read an attribute. Only plain data travels."""
        return self.call_at(None, name, *args, **kwargs)

    def call_at(self, indices: Any, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Like `call`, for these envs only."""
        listed, named = _sendable([list(args), kwargs])
        return self._guard.query(
            self._ready(indices, started=False),
            lambda envs, _: m.Call(envs=envs, name=str(name), args=listed, kwargs=named),
        )

    def get_attr(self, name: str, indices: Any = None) -> tuple[Any, ...]:
        return self.call_at(indices, name)

    def set_attr(self, name: str, values: Any, indices: Any = None) -> None:
        """Set an attribute of the envs to one value, or from a list or tuple with one each."""
        chosen = self._ready(indices, started=False)
        given = list(values) if isinstance(values, list | tuple) else [values] * len(chosen)
        if len(given) != len(chosen):
            raise UsageError(f"Got {len(given)} values for {len(chosen)} envs. Pass one for each.")
        each = _sendable(chosen.sort(given))
        self._guard.query(
            chosen, lambda envs, part: m.SetAttr(envs=envs, name=str(name), values=each[part])
        )

    def buffers(self, layout: Layout | None = None, rows: int | None = None) -> Buffers:
        """Allocate arrays for `out=`, for `rows` envs (all by default)."""
        count = self.num_envs if rows is None else checks.integer("rows", rows, 0, self.num_envs)
        return self._output.buffers(layout, count)

    def counters(self, clear: bool = False) -> dict[str, int]:
        """Count recovered workers, truncating faults, `reset_faulted` envs and clamped values."""
        counts = {
            "recoveries": self._engine.recoveries,
            "faults": self._guard.faults,
            "fault_resets": self._fault_resets,
            "overflows": self._output.overflows,
        }
        if clear:
            self._engine.recoveries = self._guard.faults = 0
            self._fault_resets = self._output.overflows = 0
        return counts

    @property
    def worker_pids(self) -> list[int]:
        """Each env's process id on its worker's host; 0 while it has no worker."""
        leases = [worker.lease for worker in self._engine.workers for _ in worker.slots]
        return [lease.pid if lease else 0 for lease in leases]

    @property
    def config(self) -> dict[str, Any]:
        """All resolved settings and versions, as JSON data."""
        return copy.deepcopy(self._config)

    def close_extras(self, **kwargs: Any) -> None:
        self._guard.closed = True
        self._shut_down()

    def __enter__(self) -> Pool:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Pool({', '.join(dict.fromkeys(self._engine.names))}, num_envs={self.num_envs})"

    def __reduce__(self) -> Any:
        raise UsageTypeError("A pool cannot be pickled or copied. Make another, and use snapshots.")

    def _select(self, indices: Any) -> Selection:
        return self._all if indices is None else selection.by_indices(indices, self.num_envs)

    def _ready(self, indices: Any, started: bool = True) -> Selection:
        self._guard.check_usable()
        chosen = self._select(indices)
        self._guard.check_idle(chosen, started)
        return chosen


def _sendable(value: Any) -> Any:
    """Return a copy that the journal can keep, or refuse what no worker could receive."""
    return values.from_blob(values.to_blob(value))
