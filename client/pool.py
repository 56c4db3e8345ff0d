"""The pool: Gymnasium's vector interface, as a face on the core.

Every method checks all its input first, so a refused call changes nothing.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from envwire.client import xla
from envwire.client.fixed_results import FixedResults
from envwire.client.planning.branching import Branching
from envwire.client.preprocessing.presets import plays_atari
from envwire.client.state import pool_file
from envwire.client.state.env_state import DONE, RUNNING
from envwire.client.state.layout import Buffers, Layout
from envwire.client.state.selection import Selection, seeds_for
from envwire.client.state.snapshot import Snapshot
from envwire.client.stepping.core import Lend, PoolCore, ResetPlan
from envwire.client.stepping.engine import Infos
from envwire.client.stepping.output import Output, Target
from envwire.client.stepping.results import Info, ResultBuilder, Stepped
from envwire.client.stepping.rollouts import Played
from envwire.client.stepping.usual_step import UsualStep
from envwire.protocol import checks, ragged, rows
from envwire.protocol import messages as m
from envwire.protocol.actions import ActionFormat
from envwire.protocol.errors import UsageError
from envwire.steppath.ring import Batch

Observed = tuple[Any, Info]


class Pool(VectorEnv[Any, Any, np.ndarray]):
    """Envs in worker processes. Made by `envwire.make`; one thread may use it at a time.

    Results are yours to keep, except with `copy=False` or `out=`: then the next call overwrites
    them, `info`'s arrays too.
    """

    def __init__(self, core: PoolCore) -> None:
        self._core, self._settings = core, core.settings
        state, pipeline, settings = core.state, core.pipeline, core.settings
        shown = core.engine.schema.declared_observation_space
        self._output = Output(
            state,
            pipeline,
            shown if ragged.has_any(shown) else None,
            settings.layout,
            settings.copy,
        )
        self._parts = (state, pipeline, self._output)
        self._actions = ActionFormat(pipeline.actions.space)
        self._usual = UsualStep(core)

        self.num_envs = state.count
        self.batch_size = settings.batch_size or state.count
        self.single_observation_space = self._output.observation_space
        self.single_action_space = pipeline.actions.space
        self.observation_space = batch_space(self.single_observation_space, state.count)
        self.action_space = batch_space(self.single_action_space, state.count)
        self.action_meanings: list[str] | None = pipeline.actions.meanings
        sets, slots = pipeline.actions.sets, range(state.count)
        self.action_sets = sets and [list(sets.of(slot).meanings) for slot in slots]
        """For Atari, the names of each env's actions. Games may differ in them."""
        self.action_mask = sets and sets.mask.copy()
        """For Atari, which actions each env has, shaped (envs, actions)."""
        self.render_mode = core.render_mode
        self.metadata = {
            "render_modes": [self.render_mode] if self.render_mode else [],
            "render_fps": core.config()["render_fps"],
            **core.engine.schema.metadata,
            "autoreset_mode": settings.autoreset_mode,
        }
        self.autoreset_mode, self.copy = settings.autoreset_mode, settings.copy
        self.observation_mode = "same"

    # Stepping

    def step(self, actions: Any, env_ids: Any = None, *, out: Any = None) -> Stepped:
        """Advance all envs, or only `env_ids`: then rows follow them, and `info` has `env_id`."""
        core, usual, with_ids = self._core, self._usual, env_ids is not None
        core.guard.check_usable()
        chosen, target = core.select(env_ids), None
        if out is not None or (batch := usual.begin(chosen, actions)) is None:
            core.guard.check_idle(chosen, started=True)
            leaves = self._checked_actions(actions, chosen)
            batch = self._lend(chosen) if out is None else None
            # Allocated before the step, so that a MemoryError loses no episode.
            target = None if batch else self._output.target(out, len(chosen))
            core.guard.open(chosen.slots)
            core.episodes.begin(chosen, leaves, batch)
        return self._finish_step(chosen, batch, target, with_ids)

    def send(self, actions: Any, env_ids: Any = None) -> None:
        """Start a step of all envs or `env_ids`, and return at once. `recv` gets the results."""
        self._core.guard.check_usable()
        chosen = self._core.select(env_ids)
        self._core.episodes.quick.set_aside(chosen)
        self._send_to(chosen, actions)

    def _send_to(self, chosen: Selection, actions: Any, lend: Lend | None = None) -> None:
        """`lend` gives the batch for the results, if that is not to be any free one."""
        core = self._core
        if batch := self._usual.begin(chosen, actions, lend):
            core.episodes.under_way.add(chosen, batch)
            core.guard.close()
        else:
            core.guard.check_idle(chosen, started=True)
            core.send(chosen, self._checked_actions(actions, chosen), lend or self._lend)

    def recv(self, env_ids: Any = None, *, out: Any = None) -> Stepped:
        """Return the first `batch_size` envs to finish, or wait for exactly `env_ids`."""
        core, episodes = self._core, self._core.episodes
        core.guard.check_usable()
        if env_ids is None:
            count, under_way = self.batch_size, episodes.doing.nonzero()[0]
            if len(under_way) < count:
                raise UsageError(
                    f"recv() returns {count} envs, and only {len(under_way)} are stepping. "
                    "send() more first, or name them with recv(env_ids)."
                )
        else:
            count = (chosen := core.select(env_ids)).count
            if np.count_nonzero(doing := episodes.doing[chosen.at]) < count:
                idle = chosen.ascending[doing == 0][0]
                raise UsageError(f"Env {idle} is not stepping. send() it an action first.")
        target = None if out is None else self._output.target(out, count)
        if env_ids is None:
            core.guard.open([])
            finished = core.engine.finished(under_way, count)
            chosen = core.select(episodes.under_way.oldest(finished, count))
        core.guard.open(chosen.slots)
        batch, _kept = episodes.under_way.take(chosen)
        return self._finish_step(chosen, batch, target, with_ids=True)

    def rollout(self, actions: Any, env_ids: Any = None, *, out: Any = None) -> Stepped:
        """Play `actions`, shaped (steps, envs, ...), in one round trip per remote worker.

        Each env stops where its episode ends, and none is reset. Returns as `step` does for the
        last step played, but with rewards shaped (steps, envs); `info["steps"]` counts them.
        """
        core = self._core
        chosen = core.ready(env_ids)
        leaves = self._checked_sequence(actions, chosen)
        self._refuse_illegal(leaves[0][0], chosen)
        builder = ResultBuilder(self._parts, self._output.target(out, len(chosen)), chosen)
        core.guard.open(chosen.slots)
        return self._finish_rollout(
            builder, core.rollouts.play(chosen, leaves), env_ids is not None
        )

    def xla(self) -> xla.Functions:
        """Return `handle, recv, send, step`, for JAX programs under `jit` and `lax.scan`.

        Each function takes the handle first and returns a new one, as EnvPool's do.
        """
        fixed, is_async = self._fixed_results("xla()"), self.batch_size < self.num_envs

        def step(actions: Any, env_ids: Any) -> Stepped:
            if not is_async:
                return fixed.of(self.step(actions, env_ids))
            self.send(actions, env_ids)
            return fixed.of(self.recv())

        def example(rows: int | None) -> Stepped:
            return fixed.example(self.batch_size if rows is None or is_async else rows)

        return xla.functions(lambda: fixed.of(self.recv()), self.send, step, example)

    def _fixed_results(self, user: str) -> FixedResults:
        return FixedResults(self._core, self.buffers(rows=1), user)

    def _checked_sequence(self, actions: Any, chosen: Selection) -> list[np.ndarray]:
        leaves, workers = (
            self._actions.sequence_from_user(actions, len(chosen)),
            self._core.engine.workers,
        )
        most = min(rows.rollout_limit(w.schema.row, len(w.envs)) for w in workers)
        checks.integer("A rollout's number of steps", len(leaves[0]), 1, most)
        return [leaf[:, chosen.order] for leaf in leaves]

    def _finish_rollout(self, builder: ResultBuilder, played: Played, with_ids: bool) -> Stepped:
        builder.add_transition()
        builder.add("steps", played.steps)
        obs, _, terminated, truncated, info = self._complete(builder, played.infos, with_ids)
        return obs, played.rewards[:, builder.rows.rows], terminated, truncated, info

    def _lend(self, chosen: Selection) -> Batch | None:
        return self._core.episodes.quick.lend(chosen) if self._output.lends else None

    def _finish_step(
        self, chosen: Selection, batch: Batch | None, target: Target | None, with_ids: bool
    ) -> Stepped:
        if batch and not target and (stepped := self._usual.finish(chosen, batch, with_ids)):
            return stepped
        episodes, phase = self._core.episodes, self._core.state.phase
        infos = episodes.finish(chosen, batch)
        target = self._output.with_batch(target, chosen.count, batch)
        builder = ResultBuilder(self._parts, target, chosen)
        builder.add_transition()
        if self._settings.autoreset_mode is AutoresetMode.SAME_STEP:
            ended = chosen.ascending[phase[chosen.at] == DONE]
            if len(ended):
                builder.add_finals(ended.tolist(), infos)
                infos |= episodes.autoreset(Selection(ended, self.num_envs))
                if len(failed := ended[phase[ended] == DONE]):
                    builder.add_failed_resets(failed.tolist())
                    infos |= episodes.reset(failed)  # Or the next action would be lost to a reset.
                builder.refresh(ended)
        return self._complete(builder, infos, with_ids)

    def _complete(self, builder: ResultBuilder, infos: Infos, with_ids: bool = False) -> Stepped:
        obs, arrays = builder.complete(infos, with_ids), builder.arrays
        self._core.guard.close(notices=builder.notices)
        return obs, arrays["reward"], arrays["terminated"], arrays["truncated"], builder.info

    def _checked_actions(self, actions: Any, chosen: Selection) -> list[np.ndarray]:
        leaves = self._actions.from_user(actions, (len(chosen),))
        if not chosen.in_order:
            leaves = [leaf[chosen.order] for leaf in leaves]
        self._refuse_illegal(leaves[0], chosen)
        return leaves

    def _refuse_illegal(self, actions: np.ndarray, chosen: Selection) -> None:
        if self._settings.illegal_action == "refuse":
            running = self._core.state.phase[chosen.at] == RUNNING
            legal = self._core.pipeline.allows(chosen.ascending, actions)
            for place in np.flatnonzero(~legal & running)[:1]:
                raise UsageError(
                    f"The action {actions[place]} is not legal in env {chosen.slots[place]} now. "
                    "Choose one that its mask allows, or set illegal_action='replace'."
                )

    # Resets. Each returns the whole batch, and leaves the other envs as they are.

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None, out: Any = None
    ) -> Observed:
        """Reset all envs, or those in `options["reset_mask"]`. Other options go to the envs."""
        return self._reset(self._core.plan_reset(seed, options), out)

    def reset_indices(self, indices: Any, seeds: Any = None, *, out: Any = None) -> Observed:
        """Reset these envs, each with its seed if given. A seed forgets all history."""
        return self._reset(self._core.plan_reset_indices(indices, seeds), out)

    def reset_done(self, mask: Any, *, out: Any = None) -> Observed:
        """Reset where `mask` is set, as autoreset would: after a lost life, the game may go on."""
        return self._reset(self._core.plan_reset_done(mask), out)

    def reset_faulted(self, *, out: Any = None) -> Observed:
        """Reset the envs that a fault has struck. `info["reset_count"]` says how many."""
        plan = self._core.plan_reset_faulted()
        stepped = self._reset(plan, out, {"reset_count": len(plan.chosen)})
        self._core.fault_resets += len(plan.chosen)
        return stepped

    def _reset(self, plan: ResetPlan, out: Any, more: Info | None = None) -> Observed:
        target = None if out is None else self._output.target(out, self.num_envs)
        return self._whole_batch(target, plan.chosen, self._core.reset(plan), more)

    def _whole_batch(
        self, target: Target | None, asked: Selection, infos: Infos, more: Info | None = None
    ) -> Observed:
        history = self._core.episodes.quick.history_before()
        if self._usual.can_show_all and not (target or history or infos or more):
            return self._usual.show_all(asked)
        target = target or self._output.target(None, self.num_envs)
        target.history = history
        builder = ResultBuilder(self._parts, target, self._core.all, asked)
        builder.info.update(more or {})
        builder.add_transition()
        obs, *_, info = self._complete(builder, infos)
        return obs, info

    # Snapshots

    def clone_state(self, indices: Any = None) -> list[Snapshot]:
        """Return a snapshot of each env, or of those in `indices`, in that order."""
        return self._core.clone(indices)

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
        plan = self._core.plan_restore(snapshots, indices, seeds, strict)
        target = None if out is None else self._output.target(out, self.num_envs)
        self._core.restore(plan)
        return self._whole_batch(target, plan.chosen, {})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write all envs to one file, atomically."""
        pool_file.write_pool(path, self.clone_state())

    def load(
        self, path: str | os.PathLike[str], *, strict: bool = True, out: Any = None
    ) -> Observed:
        """Continue from a saved pool of the same envs, whatever its packing or transport was."""
        return self.restore_state(pool_file.read_pool(path, self.num_envs), strict=strict, out=out)

    # Planning

    def keep_states(self, indices: Any = None) -> np.ndarray:
        """Like `clone_state`, but return integer handles for `branch`, valid in this pool."""
        return self._branching.keep(self._core.ready(indices))

    def branch(
        self, states: Any, actions: Any, env_ids: Any = None, *, seeds: Any = None, out: Any = None
    ) -> Stepped:
        """Restore a kept state into each env, or one into all, and `rollout` these actions.

        Returns as `rollout` does. The states reached are kept too: `info["state"]` has their
        handles. With `seeds`, each env goes on with a new random stream.
        """
        self._core.guard.check_usable()
        chosen = self._core.select(env_ids)
        sources, leaves = (
            self._branching.sources(states, chosen),
            self._checked_sequence(actions, chosen),
        )
        seeds = seeds if seeds is None else chosen.sort(seeds_for(seeds, len(chosen)))
        builder = ResultBuilder(self._parts, self._output.target(out, len(chosen)), chosen)
        played, handles = self._branching.branch(chosen, sources, seeds, leaves)
        builder.add("state", handles)
        return self._finish_rollout(builder, played, env_ids is not None)

    def drop_states(self, states: Any) -> None:
        """Free kept states, which otherwise last as long as the pool."""
        self._core.guard.check_usable()
        self._branching.drop(states)

    def snapshots_of(self, states: Any) -> list[Snapshot]:
        """Return kept states as snapshots, which can be stored or restored anywhere."""
        self._core.guard.check_usable()
        return self._branching.snapshots_of(states)

    @functools.cached_property
    def _branching(self) -> Branching:
        return Branching(self._core)

    # Looking inside

    def render(self, indices: Any = None) -> tuple[Any, ...]:
        """Return one frame per env; for Atari, the RGB screen."""
        return self._core.render(indices)

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of each Gymnasium env, or read an attribute. Daemons take plain data."""
        return self.call_at(None, name, *args, **kwargs)

    def call_at(self, indices: Any, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Like `call`, for these envs only."""
        listed = [*map(self._core.sendable, args)]
        named = {key: self._core.sendable(value) for key, value in kwargs.items()}
        return self._core.query(
            self._core.ready(indices, started=False),
            lambda envs, _: m.Call(envs=envs, name=str(name), args=listed, kwargs=named),
        )

    def get_attr(self, name: str, indices: Any = None) -> tuple[Any, ...]:
        """Return an attribute of each Gymnasium env, or of those in `indices`."""
        return self.call_at(indices, name)

    def set_attr(self, name: str, values: Any, indices: Any = None) -> None:
        """Set an attribute of the envs to one value, or from a list or tuple with one each."""
        chosen = self._core.ready(indices, started=False)
        given = list(values) if isinstance(values, list | tuple) else [values] * len(chosen)
        if len(given) != len(chosen):
            raise UsageError(f"Got {len(given)} values for {len(chosen)} envs. Pass one for each.")
        each = [*map(self._core.sendable, chosen.sort(given))]
        self._core.query(
            chosen, lambda envs, part: m.SetAttr(envs=envs, name=str(name), values=each[part])
        )

    def buffers(self, layout: Layout | None = None, rows: int | None = None) -> Buffers:
        """Allocate arrays for `out=`, for `rows` envs (all by default)."""
        count = self.num_envs if rows is None else checks.integer("rows", rows, 0, self.num_envs)
        return self._output.buffers(layout, count)

    def counters(self, clear: bool = False) -> dict[str, int]:
        """Count recovered workers, truncating faults, `reset_faulted` envs and clamped values."""
        counts = self._core.counters(clear) | {"overflows": self._output.overflows}
        if clear:
            self._output.overflows = 0
        return counts

    @property
    def np_random_seed(self) -> Any:
        """That of each Gymnasium env, as in `SyncVectorEnv`."""
        if plays_atari(self.config):
            return super().np_random_seed
        return self.get_attr("np_random_seed")

    @property
    def envs(self) -> NoReturn:
        """Unlike `SyncVectorEnv`, a pool cannot show them."""
        raise AttributeError(
            "A pool's envs are in other processes. Use call, get_attr or set_attr."
        )

    @property
    def worker_pids(self) -> list[int]:
        """Each env's process id on its worker's host; 0 while it has no worker."""
        return self._core.worker_pids()

    @property
    def config(self) -> dict[str, Any]:
        """All resolved settings and versions, as JSON data."""
        return self._core.config()

    def close_extras(self, **kwargs: Any) -> None:
        """End the workers, and the server if it is the pool's own. `close` calls this."""
        self._core.close()

    def __enter__(self) -> Pool:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return repr(self._core)

    def __reduce__(self) -> Any:
        return self._core.__reduce__()
