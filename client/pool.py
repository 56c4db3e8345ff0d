"""`Pool`, the Gymnasium vector env that `envwire.make` returns.

The work is done by a `PoolCore`, which the multi-agent pool shares. This class validates the
arguments and shapes the results. Every method checks all its input before it changes anything.
"""

from __future__ import annotations

import operator
import os
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import ArrayLike

from envwire.client import xla
from envwire.client.engine.latest_infos import Infos
from envwire.client.fixed_results import FixedResults
from envwire.client.planning.common_methods import CommonMethods
from envwire.client.planning.rollouts import Played, Rollout
from envwire.client.preprocessing.presets import plays_atari
from envwire.client.state import pool_file
from envwire.client.state.env_state import DONE, RUNNING
from envwire.client.state.layout import Buffers, Layout, Out
from envwire.client.state.selection import Selection, seeds_for
from envwire.client.state.snapshot import Snapshot
from envwire.client.state.type_aliases import ActionBatch, EnvIds, ResetResult, Seeds, StepResult
from envwire.client.stepping.core import PoolCore, ResetPlan
from envwire.client.stepping.output import Output, Target, columns_of
from envwire.client.stepping.results import Info, ResultBuilder
from envwire.protocol import checks
from envwire.protocol import messages as m
from envwire.protocol.actions import ActionFormat
from envwire.protocol.addresses import parse_address
from envwire.protocol.errors import UsageError
from envwire.protocol.keys import KeyFile, load_keys
from envwire.steppath.ring import Batch


class Pool(CommonMethods, VectorEnv[Any, Any, np.ndarray]):
    """A Gymnasium vector env whose envs run in worker processes. Create one with `envwire.make`.

    Use a pool as a context manager, or call `close()`. One thread may use it at a time, in the
    process that made it.

    Returned arrays are yours to keep. The exceptions are `copy=False` and `out=`: then the next
    call overwrites them, including the arrays in `info`. docs/pool.md#info lists the keys of
    `info`.

    A method that raises `UsageError` for its arguments has changed nothing. Any method that reaches
    the workers can raise `WorkerError`, as docs/faults.md explains.

    Attributes:
        num_envs (int): The number of envs.
        batch_size (int): How many envs `recv()` returns.
        single_observation_space (gymnasium.Space): One env's observation space.
        single_action_space (gymnasium.Space): One env's action space.
        observation_space (gymnasium.Space): The observation space of a batch of all envs.
        action_space (gymnasium.Space): The action space of a batch of all envs.
        action_meanings (list[str] | None): The name of each action, for Atari envs that all have
            the same action set.
        action_sets (list[list[str]] | None): For Atari envs, the names of each env's actions.
        action_mask (np.ndarray | None): For Atari envs, which actions each env has: bool, shaped
            `(num_envs, actions)`.

    Examples:
        >>> import envwire
        >>> with envwire.make("pong", num_envs=2, seed=0) as pool:
        ...     obs, info = pool.reset()
        ...     obs, reward, terminated, truncated, info = pool.step(pool.action_space.sample())
        >>> obs.shape, obs.dtype
        ((2, 4, 84, 84), dtype('uint8'))
    """

    def __init__(self, core: PoolCore) -> None:
        self._core, self._settings = core, core.settings
        state, pipeline, settings = core.state, core.pipeline, core.settings
        self._output = Output(core)
        self._actions = ActionFormat(pipeline.actions.space)
        self._resets_in_step = settings.autoreset_mode is AutoresetMode.SAME_STEP

        self.num_envs = state.count
        self.batch_size = settings.batch_size or state.count
        self.single_observation_space = self._output.observation_space
        self.single_action_space = pipeline.actions.space
        self.observation_space = batch_space(self.single_observation_space, state.count)
        self.action_space = batch_space(self.single_action_space, state.count)
        self.action_meanings: list[str] | None = pipeline.actions.meanings
        sets, slots = pipeline.actions.sets, range(state.count)
        self.action_sets = sets and [list(sets.of(slot).meanings) for slot in slots]
        self.action_mask = sets and sets.mask.copy()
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

    def step(self, actions: ActionBatch, env_ids: EnvIds = None, *, out: Out = None) -> StepResult:
        """Advance the envs by one step, and wait for their results.

        With the default `autoreset_mode`, an env whose episode ended in its previous step ignores
        its action and resets.

        Args:
            actions: One action per env, shaped `(n, *single_action_space.shape)`.
            env_ids: The envs to advance, in the order of the rows of `actions` and of the result.
                All by default. If given, `info["env_id"]` repeats them.
            out: `Buffers` to write the results to, or just an array for the observations.

        Returns:
            `(obs, reward, terminated, truncated, info)`, with `n` rows each. Rewards are float64.

        Raises:
            UsageError: An action is outside the action space, or an env has not been reset, or is
                still stepping after `send`.

        Examples:
            >>> import envwire
            >>> with envwire.make("breakout", num_envs=4) as pool:
            ...     obs, info = pool.reset()
            ...     obs, reward, terminated, truncated, info = pool.step([1, 0], env_ids=[3, 1])
            >>> obs.shape, info["env_id"]
            ((2, 4, 84, 84), array([3, 1]))
        """
        core, output = self._core, self._output
        chosen, leaves = self._checked_step(actions, env_ids)
        batch = core.stepper.lend(chosen.count) if out is None and output.lends else None
        # Allocated before the step, so that a MemoryError loses no episode.
        target = output.target(out, chosen.count, batch)
        core.guard.open(chosen.slots)
        core.episodes.begin(chosen, leaves, batch)
        return self._finish_step(chosen, batch, target, env_ids is not None)

    def send(self, actions: ActionBatch, env_ids: EnvIds = None) -> None:
        """Start a step, and return without waiting. `recv` gets the results.

        A reset or restore of an env discards the result of its step in flight.

        Args:
            actions: One action per env, shaped `(n, *single_action_space.shape)`.
            env_ids: The envs to advance, in the order of the rows of `actions`. All by default.

        Raises:
            UsageError: An action is outside the action space, or an env has not been reset, or is
                already stepping.
        """
        chosen, leaves = self._checked_step(actions, env_ids)
        stepper = self._core.stepper
        stepper.back_up_history(chosen)
        self._core.send(chosen, leaves, stepper.lend(chosen.count) if self._output.lends else None)

    def recv(self, env_ids: EnvIds = None, *, out: Out = None) -> StepResult:
        """Wait for steps that `send` started, and return their results.

        Args:
            env_ids: The envs to wait for, in the order of the result's rows. By default, any
                `batch_size` envs that have finished. Those sent earliest come first, so that no env
                starves.
            out: `Buffers` to write the results to, or just an array for the observations.

        Returns:
            The same as `step`. `info["env_id"]` has the env of each row.

        Raises:
            UsageError: Fewer than `batch_size` envs are stepping, or one of `env_ids` is not.

        Examples:
            >>> import envwire
            >>> with envwire.make("breakout", num_envs=4, batch_size=2) as pool:
            ...     obs, info = pool.reset()
            ...     pool.send([0, 0, 0, 0])
            ...     obs, reward, terminated, truncated, info = pool.recv()
            >>> len(obs), len(info["env_id"])
            (2, 2)
        """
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
            chosen = core.select(episodes.in_flight.oldest(finished, count))
        core.guard.open(chosen.slots)
        # `_keep_alive` stops the ring from reusing these envs' batches before they have finished.
        batch, _keep_alive = episodes.in_flight.take(chosen)
        target = target or self._output.target(None, count, batch)
        return self._finish_step(chosen, batch, target, with_ids=True)

    def rollout(
        self,
        actions: ActionBatch,
        env_ids: EnvIds = None,
        *,
        lengths: ArrayLike | None = None,
        trajectory: Sequence[str] = (),
        out: Out = None,
    ) -> StepResult:
        """Play a fixed sequence of actions, and by default return only the last observation.

        Each env stops where its episode ends, and none is reset. A finished env's next step is then
        its reset, under both `"NextStep"` and `"SameStep"` autoreset.

        Args:
            actions: Shaped `(steps, n, *single_action_space.shape)`. A rollout can have at most
                4,096 steps.
            env_ids: The envs to advance, in the order of the result's rows. All by default.
            lengths: How many of the steps each env plays, from 0. All by default.
            trajectory: What to return of every step, in `info["trajectory"]`: any of `"obs"`,
                `"ram"` and the pool's own keys of `info`, such as `"lives"`. Each is shaped
                `(steps, n, ...)`, and is zero after an env's last step.
            out: `Buffers` to write the results to, or just an array for the observations.

        Returns:
            The same as `step`, for each env's last step, except that the rewards are shaped
            `(steps, n)`. `info["steps"]` has the number of steps that each env played.

        Raises:
            UsageError: As for `step`, or the rollout is too long.

        Examples:
            >>> import envwire, numpy as np
            >>> with envwire.make("breakout", num_envs=2) as pool:
            ...     obs, info = pool.reset()
            ...     obs, rewards, *_, info = pool.rollout(np.zeros((10, 2), int))
            >>> rewards.shape, info["steps"]
            ((10, 2), array([10, 10]))
        """
        core = self._core
        chosen = core.ready(env_ids)
        rollout, leaves = self._checked_rollout(actions, chosen, lengths, trajectory)
        self._refuse_illegal(leaves[0][0], chosen)
        target = self._output.target(out, len(chosen))
        core.guard.open(chosen.slots)
        played = rollout.play(leaves)
        return self._finish_rollout(chosen, target, rollout, played, env_ids is not None)

    def xla(self) -> xla.Functions:
        """Return functions that step this pool from JAX, under `jit` and `lax.scan`.

        docs/integrations.md has an example.

        Returns:
            `(handle, recv, send, step)`, as in EnvPool. Each function takes the handle first and
            returns a new one: `step(handle, actions, env_id=None)` and `recv(handle)` return
            `(handle, results)`, and `send(handle, actions, env_id=None)` returns the handle.

        Raises:
            UsageError: The pool's observations, actions or legal actions have no fixed size.
        """
        fixed, is_async = self._fixed_results("xla()"), self.batch_size < self.num_envs

        def step(actions: ActionBatch, env_ids: EnvIds) -> StepResult:
            if not is_async:
                return fixed.of(self.step(actions, env_ids))
            self.send(actions, env_ids)
            return fixed.of(self.recv())

        def example(rows: int | None) -> StepResult:
            return fixed.example(self.batch_size if rows is None or is_async else rows)

        return xla.functions(lambda: fixed.of(self.recv()), self.send, step, example)

    def _fixed_results(self, user: str) -> FixedResults:
        return FixedResults(self._core, self.buffers(rows=1), user)

    def _checked_rollout(
        self, actions: Any, chosen: Selection, lengths: Any, trajectory: Any
    ) -> tuple[Rollout, list[np.ndarray]]:
        """Like `_checked_step`, for a rollout, whose actions are shaped `(steps, envs, ...)`."""
        leaves = self._actions.sequence_from_user(actions, len(chosen))
        rewards = {"reward": self._core.state.reward}
        rollout = Rollout(self._core, chosen, len(leaves[0]), lengths, trajectory, rewards)
        return rollout, [leaf[:, chosen.order] for leaf in leaves]

    def _finish_rollout(
        self,
        chosen: Selection,
        target: Target,
        rollout: Rollout,
        played: Played,
        with_ids: bool,
        **more: np.ndarray,
    ) -> StepResult:
        """Return a rollout's results. `more` are further arrays for `info`, indexed by slot."""
        builder = ResultBuilder(self._output, target, chosen)
        builder.add(columns_of(more | {"steps": played.steps}))
        obs, _, terminated, truncated, info = builder.complete(None, with_ids)
        if trajectory := rollout.trajectory(played, lambda array: _columns(array, chosen)):
            info["trajectory"] = trajectory
        self._core.guard.close(notices=builder.notices)
        return obs, _columns(played.by_step["reward"], chosen), terminated, truncated, info

    def _finish_step(
        self, chosen: Selection, batch: Batch | None, target: Target, with_ids: bool
    ) -> StepResult:
        """Wait for a step, do any same-step resets, and return the results."""
        self._core.episodes.finish(chosen, batch)
        if batch is not None:
            target.observed = batch.filled and all(map(operator.is_, target.leaves, batch.leaves))
        builder = ResultBuilder(self._output, target, chosen)
        stepped = builder.complete(
            self._reset_ended(builder) if self._resets_in_step else None, with_ids
        )
        self._core.guard.close(notices=builder.notices)
        return stepped

    def _reset_ended(self, builder: ResultBuilder) -> Infos | None:
        """Do the same-step resets. Return all the envs' infos, or None if no episode has ended."""
        core, chosen, phase = self._core, builder.rows, self._core.state.phase
        if not len(ended := chosen.ascending[phase[chosen.at] == DONE]):
            return None
        infos = core.engine.infos.take(chosen.ascending)
        builder.add_finals(ended.tolist(), infos)
        core.episodes.begin(resetting := Selection(ended, self.num_envs), [])
        core.episodes.finish(resetting)
        if len(failed := ended[phase[ended] == DONE]):
            builder.add_failed_resets(failed.tolist())
            core.episodes.reset(failed)  # Or the env would spend its next action on a reset.
        builder.refresh(ended)
        return infos | core.engine.infos.take(ended)

    def _checked_step(self, actions: Any, env_ids: EnvIds) -> tuple[Selection, list[np.ndarray]]:
        """Check a step's arguments. Return its envs, and their actions in ascending order."""
        chosen = self._core.ready(env_ids)
        leaves = self._actions.from_user(actions, (chosen.count,))
        if not chosen.in_order:
            leaves = [leaf[chosen.order] for leaf in leaves]
        self._refuse_illegal(leaves[0], chosen)
        return chosen, leaves

    def _refuse_illegal(self, actions: np.ndarray, chosen: Selection) -> None:
        if self._settings.illegal_action == "refuse":
            running = self._core.state.phase[chosen.at] == RUNNING
            legal = self._core.pipeline.allows(chosen.ascending, actions)
            for place in np.flatnonzero(~legal & running)[:1]:
                raise UsageError(
                    f"The action {actions[place]} is not legal in env {chosen.slots[place]} now. "
                    "Choose one that its mask allows, or set illegal_action='replace'."
                )

    # Resets

    def reset(
        self, *, seed: Seeds = None, options: dict[str, Any] | None = None, out: Out = None
    ) -> ResetResult:
        """Start a new episode in all envs, or in those of a mask.

        Like every reset and restore, this returns the whole batch. Envs that are not reset keep
        their state, random stream, observation and running score.

        Args:
            seed: An integer, so that env `i` gets `seed + i`, or one seed or None per env. A seeded
                reset does not depend on earlier play. Without a seed, the first reset uses the seed
                of `make`, and later ones continue the env's random stream.
            options: `{"reset_mask": mask}` resets only the envs where the bool array `mask` is set.
                Other keys go to Gymnasium envs.
            out: `Buffers` to write the results to, or just an array for the observations.

        Returns:
            `(obs, info)`, with `num_envs` rows each.

        Raises:
            UsageError: The seeds or the mask do not fit, or an Atari env was given other options.

        Examples:
            >>> import envwire
            >>> with envwire.make("breakout", num_envs=2) as pool:
            ...     obs, info = pool.reset(seed=0)
            >>> info["lives"]
            array([5, 5])
        """
        return self._reset(self._core.plan_reset(seed, options), out)

    def reset_indices(
        self, indices: EnvIds, seeds: Seeds = None, *, out: Out = None
    ) -> ResetResult:
        """Start a new episode in the listed envs.

        Args:
            indices: The envs to reset. The list may be empty.
            seeds: One seed or None for each of `indices`, or an integer to count up from. A seed is
                any unsigned 64-bit value.
            out: `Buffers` to write the results to, or just an array for the observations.

        Returns:
            `(obs, info)` for all `num_envs` envs. The masks in `info` mark those that were reset.

        Raises:
            UsageError: An index is out of range or repeated, or the seeds do not fit.

        Examples:
            >>> import envwire
            >>> with envwire.make("breakout", num_envs=3) as pool:
            ...     obs, info = pool.reset()
            ...     obs, info = pool.reset_indices([2], seeds=[7])
            >>> len(obs), info["_lives"].tolist()
            (3, [False, False, True])
        """
        return self._reset(self._core.plan_reset_indices(indices, seeds), out)

    def reset_done(self, mask: ArrayLike, *, out: Out = None) -> ResetResult:
        """Reset the envs of a mask the way autoreset would.

        This differs from `reset` only after a lost life: with `life_loss="continue"` or `"resume"`,
        the same game goes on.

        Args:
            mask: A bool array shaped `(num_envs,)`, usually `terminated | truncated`.
            out: `Buffers` to write the results to, or just an array for the observations.

        Returns:
            `(obs, info)` for all `num_envs` envs.

        Raises:
            UsageError: The mask has another dtype or shape.
        """
        return self._reset(self._core.plan_reset_done(mask), out)

    def reset_faulted(self, *, out: Out = None) -> ResetResult:
        """Reset the envs whose episode a fault has ended. See docs/faults.md.

        Args:
            out: `Buffers` to write the results to, or just an array for the observations.

        Returns:
            `(obs, info)` for all `num_envs` envs. `info["reset_count"]` is how many were reset.
        """
        plan = self._core.plan_reset_faulted()
        stepped = self._reset(plan, out, {"reset_count": len(plan.chosen)})
        self._core.fault_resets += len(plan.chosen)
        return stepped

    def _reset(self, plan: ResetPlan, out: Any, more: Info | None = None) -> ResetResult:
        target = None if out is None else self._output.target(out, self.num_envs)
        return self._whole_batch(target, plan.chosen, self._core.reset(plan), more)

    def _whole_batch(
        self, target: Target | None, asked: Selection, infos: Infos, more: Info | None = None
    ) -> ResetResult:
        """Return all envs' observations after a reset or restore of the envs `asked`.

        Envs that are still stepping show the observation from before their step. `more` has extra
        entries for `info`.
        """
        target = target or self._output.target(None, self.num_envs)
        target.history = self._core.stepper.history_before()
        builder = ResultBuilder(self._output, target, self._core.all, asked)
        builder.info.update(more or {})
        obs, *_, info = builder.complete(infos, with_ids=False)
        self._core.guard.close(notices=builder.notices)
        return obs, info

    # Snapshots

    def clone_state(self, indices: EnvIds = None) -> list[Snapshot]:
        """Take snapshots, from which `restore_state` continues byte for byte.

        Args:
            indices: The envs to clone. All by default.

        Returns:
            One `Snapshot` per env, in the order of `indices`.

        Raises:
            UsageError: An env has not been reset, or is still stepping.
        """
        return self._core.clone(indices)

    def restore_state(
        self,
        snapshots: Snapshot | Sequence[Snapshot],
        indices: EnvIds = None,
        *,
        seeds: Seeds = None,
        strict: bool = True,
        out: Out = None,
    ) -> ResetResult:
        """Put envs in the states of snapshots.

        Args:
            snapshots: One snapshot for each of `indices`, or a single one for all of them.
            indices: The envs to restore. All by default.
            seeds: Seeds as for `reset_indices`, which give the envs new random streams. By default
                each env continues its snapshot's stream.
            strict: False also accepts a snapshot of the same game that was taken with other
                settings. The frame stack then starts again from the restored screen.
            out: `Buffers` to write the results to, or just an array for the observations.

        Returns:
            `(obs, info)` for all `num_envs` envs. A restored env shows the observation that it had
            when it was cloned, and `render` shows that moment too.

        Raises:
            SnapshotError: A snapshot is damaged, or is of another env or other settings. No env has
                changed.

        Examples:
            >>> import envwire, numpy as np
            >>> with envwire.make("breakout", num_envs=2, seed=0) as pool:
            ...     start, info = pool.reset()
            ...     snapshots = pool.clone_state()
            ...     results = pool.step([1, 1])
            ...     obs, info = pool.restore_state(snapshots)
            >>> np.array_equal(obs, start)
            True
        """
        plan = self._core.plan_restore(snapshots, indices, seeds, strict)
        target = None if out is None else self._output.target(out, self.num_envs)
        self._core.restore(plan)
        return self._whole_batch(target, plan.chosen, {})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write snapshots of all envs to one file, for `load`.

        Args:
            path: The file. It is replaced atomically.

        Raises:
            UsageError: An env has not been reset, or is still stepping.
        """
        pool_file.write_pool(path, self.clone_state())

    def load(
        self, path: str | os.PathLike[str], *, strict: bool = True, out: Out = None
    ) -> ResetResult:
        """Restore all envs from a file that `save` wrote.

        The saved pool must have had the same envs. Its transport and `envs_per_worker` may differ.

        Args:
            path: The file.
            strict: As for `restore_state`.
            out: `Buffers` to write the results to, or just an array for the observations.

        Returns:
            `(obs, info)`, as they were when the pool was saved.

        Raises:
            SnapshotError: The file is damaged, or is of other envs or another number of envs.
            UsageError: The file cannot be read.
        """
        return self.restore_state(pool_file.read_pool(path, self.num_envs), strict=strict, out=out)

    # Planning

    def branch(
        self,
        states: ArrayLike,
        actions: ActionBatch,
        env_ids: EnvIds = None,
        *,
        seeds: Seeds = None,
        lengths: ArrayLike | None = None,
        trajectory: Sequence[str] = (),
        out: Out = None,
    ) -> StepResult:
        """Restore kept states, play a `rollout` from them, and keep the states that it ends in.

        The envs stay in those final states.

        Args:
            states: Handles from `keep_states`, `states_of` or a branch: one for each of `env_ids`,
                or a single one for all of them.
            actions: Shaped `(steps, n, *single_action_space.shape)`, as for `rollout`.
            env_ids: The envs to play in, in the order of the result's rows. All by default.
            seeds: Seeds as for `reset_indices`, which give the envs new random streams. By default
                each env continues its state's stream.
            lengths: As for `rollout`.
            trajectory: As for `rollout`.
            out: `Buffers` to write the results to, or just an array for the observations.

        Returns:
            The same as `rollout`. `info["state"]` has the handles of the final states.

        Raises:
            UsageError: A handle was dropped or is from another pool, or the actions do not fit.
            SnapshotError: A state is of another game than the env that should play it.

        Examples:
            >>> import envwire
            >>> with envwire.make("breakout", num_envs=4) as pool:
            ...     obs, info = pool.reset()
            ...     root = pool.keep_states([0])
            ...     obs, rewards, *_, info = pool.branch(root, [[0, 1, 2, 3]])  # Try each action.
            >>> info["state"].shape
            (4,)
        """
        self._core.guard.check_usable()
        chosen = self._core.select(env_ids)
        sources = self._branching.sources(states, chosen)
        rollout, leaves = self._checked_rollout(actions, chosen, lengths, trajectory)
        new_seeds = None if seeds is None else chosen.sort(seeds_for(seeds, len(chosen)))
        target = self._output.target(out, len(chosen))
        played, handles = self._branching.branch(
            chosen, sources, new_seeds, lambda: rollout.play(leaves)
        )
        with_ids = env_ids is not None
        return self._finish_rollout(chosen, target, rollout, played, with_ids, state=handles)

    # Looking inside

    def render(self, indices: EnvIds = None) -> tuple[Any, ...]:
        """Render the envs' current frames.

        Args:
            indices: The envs to render. All by default.

        Returns:
            One frame per env. For an Atari env it is the RGB screen, uint8 `(height, width, 3)`.
            For a Gymnasium env it is whatever its `render` returns.

        Raises:
            UsageError: The envs have no `render_mode`, have not been reset, or are still stepping.
        """
        return self._core.render(indices)

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of every Gymnasium env, as `SyncVectorEnv.call` does.

        With a daemon, arguments and results must be plain data: see docs/environments.md.

        Args:
            name: The method's name. If the attribute is not callable, its value is returned.
            *args: The method's positional arguments.
            **kwargs: The method's keyword arguments.

        Returns:
            One result per env.

        Raises:
            UsageError: An env is still stepping, or an argument cannot be sent to the workers.
        """
        return self.call_at(None, name, *args, **kwargs)

    def call_at(self, indices: EnvIds, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Like `call`, for some of the envs.

        Args:
            indices: The envs to call, or None for all.
            name: The method's name.
            *args: The method's positional arguments.
            **kwargs: The method's keyword arguments.

        Returns:
            One result per env, in the order of `indices`.
        """
        listed = [*map(self._core.sendable, args)]
        named = {key: self._core.sendable(value) for key, value in kwargs.items()}
        chosen = self._core.ready(indices, started=False)
        self._core.episodes.note_edit(chosen.slots)
        return self._core.query(
            chosen,
            lambda envs, _: m.Call(envs=envs, name=str(name), args=listed, kwargs=named),
        )

    def get_attr(self, name: str, indices: EnvIds = None) -> tuple[Any, ...]:
        """Read an attribute of Gymnasium envs. As in Gymnasium, a callable one is called.

        Args:
            name: The attribute's name.
            indices: The envs to read. All by default.

        Returns:
            One value per env, in the order of `indices`.
        """
        return self.call_at(indices, name)

    def set_attr(self, name: str, values: object, indices: EnvIds = None) -> None:
        """Set an attribute of Gymnasium envs.

        Args:
            name: The attribute's name.
            values: A list or tuple with one value per env. Any other value is given to all.
            indices: The envs to change. All by default.

        Raises:
            UsageError: The number of values is wrong, or one cannot be sent to the workers.

        Examples:
            >>> import envwire
            >>> with envwire.make("Pendulum-v1", num_envs=2) as pool:
            ...     pool.set_attr("g", [9.8, 1.6])
            ...     pool.get_attr("g")
            (9.8, 1.6)
        """
        chosen = self._core.ready(indices, started=False)
        given = list(values) if isinstance(values, list | tuple) else [values] * len(chosen)
        if len(given) != len(chosen):
            raise UsageError(f"Got {len(given)} values for {len(chosen)} envs. Pass one for each.")
        each = [*map(self._core.sendable, chosen.sort(given))]
        self._core.episodes.note_edit(chosen.slots)
        self._core.query(
            chosen, lambda envs, part: m.SetAttr(envs=envs, name=str(name), values=each[part])
        )

    def buffers(self, layout: Layout | None = None, rows: int | None = None) -> Buffers:
        """Allocate a full set of arrays for the `out` argument of steps, resets and restores.

        Args:
            layout: Which arrays to allocate. The pool's own layout by default.
            rows: How many envs the call will return. All by default.

        Returns:
            `Buffers` filled with zeros.

        Raises:
            UsageError: The layout does not fit the env's spaces.
        """
        count = self.num_envs if rows is None else checks.integer("rows", rows, 0, self.num_envs)
        return self._output.buffers(layout, count)

    def add_server(
        self, address: str, *, key: KeyFile | None = None, server_key: KeyFile | None = None
    ) -> None:
        """Connect to a further daemon, which takes its share of the envs before the next step.

        No result changes. docs/clusters.md#balancing says which envs can move.

        Args:
            address: The daemon's address, as for `envwire.make`.
            key: This client's secret key file, if the daemon uses keys.
            server_key: The daemon's public key file.

        Raises:
            UsageError: The pool already has this address, the address is not a daemon's, or the
                pool's Gymnasium envs run on a private server.
            ConnectError: The daemon cannot be reached.

        Examples:
            >>> import envwire, envwire.testing
            >>> with envwire.testing.server_process() as daemon:
            ...     with envwire.make("pong", num_envs=8, envs_per_worker="auto") as pool:
            ...         pool.add_server(daemon.address)
            ...         obs, info = pool.reset()
            ...         results = pool.step(pool.action_space.sample())
            ...         len({worker["address"] for worker in pool.config["workers"]})
            2
        """
        if (key is None) != (server_key is None):
            raise UsageError("key and server_key go together. Pass both, or neither.")
        keys = load_keys(key, [server_key]) if key is not None and server_key is not None else None
        self._core.add_server(parse_address(address), keys)

    def counters(self, clear: bool = False) -> dict[str, int]:
        """Return the counts of faults and other rare events.

        Args:
            clear: Whether to set the counts to zero after reading them.

        Returns:
            A dict with `"recoveries"` (workers that were replaced and replayed), `"faults"`
            (episodes that a fault truncated), `"fault_resets"` (envs reset by `reset_faulted`) and
            `"overflows"` (values clamped by `Layout(obs="int16")`).
        """
        counts = self._core.counters(clear) | {"overflows": self._output.overflows}
        if clear:
            self._output.overflows = 0
        return counts

    @property
    def np_random_seed(self) -> Any:
        """For Gymnasium envs, a tuple of each env's `np_random_seed`, as in `SyncVectorEnv`."""
        if plays_atari(self.config):
            return super().np_random_seed
        return self.get_attr("np_random_seed")

    @property
    def envs(self) -> NoReturn:
        """Raises AttributeError: unlike a `SyncVectorEnv`'s, the envs are in other processes."""
        raise AttributeError(
            "A pool's envs are in other processes. Use call, get_attr or set_attr."
        )

    @property
    def worker_pids(self) -> list[int]:
        """For each env, its worker's process id on the worker's host; 0 while it has none."""
        return self._core.worker_pids()

    @property
    def config(self) -> dict[str, Any]:
        """All resolved settings and versions, as JSON data.

        `make` accepts each setting in the form in which it is recorded here. `"stepper"` is
        `"compiled"` or `"reference"`, and `"stepper_reason"` says why (docs/step-path.md).
        `"workers"` describes each worker as it is now.
        """
        return self._core.config()

    def close_extras(self, **kwargs: Any) -> None:
        """End the workers, and the private server if there is one. Call `close`, not this.

        Args:
            **kwargs: Ignored. Gymnasium's `close` passes its keywords on.
        """
        self._core.close()

    def __enter__(self) -> Pool:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return repr(self._core)

    def __reduce__(self) -> Any:
        return self._core.__reduce__()


def _columns(by_step: np.ndarray, chosen: Selection) -> np.ndarray:
    """Return the chosen envs' part of an array that is shaped (steps, envs of the pool, ...)."""
    return by_step if chosen.is_all else by_step[:, chosen.given]
