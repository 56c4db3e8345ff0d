"""`MultiAgentPool`, which `envwire.make_multi_agent` returns.

The work is done by a `PoolCore`, as for `Pool`. The core's arrays are shaped `(envs, seats)`, and
this class converts between those and rows. Every method checks all its input before it changes
anything.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from envwire.client.engine.latest_infos import Infos
from envwire.client.multi_agent import file_format, versions
from envwire.client.multi_agent.results import AgentBatch, AgentRollout, Swap
from envwire.client.multi_agent.seating import Seating
from envwire.client.planning.common_methods import CommonMethods
from envwire.client.planning.rollouts import Played, Rollout
from envwire.client.state import formats, pool_file
from envwire.client.state.env_state import UNSTARTED
from envwire.client.state.selection import Selection, seeds_for
from envwire.client.state.snapshot import Snapshot
from envwire.client.state.type_aliases import ActionBatch, EnvIds, Seeds
from envwire.client.stepping.core import PoolCore, ResetPlan
from envwire.protocol import checks, spaces
from envwire.protocol.actions import ActionFormat
from envwire.protocol.errors import UsageError
from envwire.protocol.rows import masked_actions
from envwire.steppath.ring import Batch
from envwire.system.files import write_atomically

_NO_ROWS = np.zeros(0, np.int64)


class _Group(NamedTuple):
    """The envs and rows of one group, or of all groups."""

    numbers: int | slice  # Indexes an array that has an entry for each group.
    envs: Selection
    rows: np.ndarray
    positions: np.ndarray  # For each row, its env's position in `envs`.


class MultiAgentPool(CommonMethods):
    """Multi-agent envs in worker processes, with one row per agent in every batch.

    Create one with `envwire.make_multi_agent`, and use it as a context manager or call `close()`.
    One thread may use it at a time. A method that raises `UsageError` for its arguments has changed
    nothing. docs/multi-agent.md explains rows, groups and swaps.

    Attributes:
        lineup (Lineup): Which env, seat and policy each row belongs to.
        num_envs (int): The number of envs.
        num_seats (int): The number of seats in each env.
        seat_names (tuple[str, ...]): The env's name for each seat.
        turn_based (bool): Whether the seats move in turns.
        single_observation_space (gymnasium.Space): One seat's observation space.
        single_action_space (gymnasium.Space): One seat's action space.
        action_meanings (list[str] | None): For Atari games, the name of each action.

    Examples:
        >>> import envwire, numpy as np
        >>> with envwire.make_multi_agent("mock", num_envs=2, seats=3) as pool:
        ...     batch = pool.reset(seed=0)
        ...     batch = pool.step(np.zeros(pool.lineup.num_rows, int))
        >>> batch.reward.shape
        (6,)
    """

    def __init__(self, core: PoolCore) -> None:
        pipeline, seating = core.pipeline, core.pipeline.scores
        assert isinstance(seating, Seating)
        self._core, self._state, self._seating = core, core.state, seating
        self._observations = pipeline.observations
        self._actions = ActionFormat(pipeline.actions.space)
        self._doing = core.episodes.doing  # For each env: nonzero while a step is in flight.

        self.lineup = lineup = seating.lineup
        self.num_envs, self.num_seats = core.count, len(seating.names)
        self.seat_names = tuple(seating.names)
        self.turn_based = bool(core.engine.envs[0].metadata.get("turn_based"))
        self.single_observation_space = pipeline.observations.space
        self.single_action_space = pipeline.actions.space
        self.action_meanings, self.render_mode = pipeline.actions.meanings, core.render_mode
        self._all_rows = np.arange(lineup.num_rows)
        self._everyone = self._group_of(None)
        self._groups = [*map(self._group_of, range(lineup.groups))]
        # For each group: whether a step or reset is waiting to be received.
        self._receivable = np.zeros(lineup.groups, np.bool_)

    # Stepping

    def step(self, actions: ActionBatch, group: int | None = None) -> AgentBatch:
        """Advance all envs or one group by a step, and wait: `send` and `recv` in one.

        In a turn-based game, a step is one move.

        Args:
            actions: One action per row of the pool, or of the group. The actions of rows that are
                not `acting` are ignored, but must be inside the action space.
            group: The group to advance. All envs by default.

        Returns:
            The results of those rows.

        Raises:
            UsageError: An action is outside the action space, or the envs have not been reset, or
                are still stepping.
        """
        chosen, seated = self._checked_step(actions, group)
        self._core.send(chosen.envs, seated, self._core.stepper.lend(len(chosen.rows)))
        return self._receive(chosen)

    def send(self, actions: ActionBatch, group: int | None = None) -> None:
        """Start a step, and return without waiting. `recv` gets the results.

        Args:
            actions: As for `step`.
            group: The group to advance. All envs by default.

        Raises:
            UsageError: As for `step`.
        """
        chosen, seated = self._checked_step(actions, group)
        stepper = self._core.stepper
        stepper.back_up_history(chosen.envs)
        self._core.send(chosen.envs, seated, stepper.lend(len(chosen.rows)))
        self._receivable[chosen.numbers] = True

    def _checked_step(self, actions: Any, group: int | None) -> tuple[_Group, list[np.ndarray]]:
        """Check a step's arguments. Return its group, and the actions shaped `(envs, seats)`."""
        chosen = self._group(group)
        if np.count_nonzero(doing := self._doing[chosen.envs.at]):
            busy = chosen.envs.ascending[doing != 0][0] % self.lineup.groups
            raise UsageError(f"Group {busy} is stepping. recv() it first.")
        leaves = self._actions.from_user(actions, (len(chosen.rows),))
        where = self._envs_and_seats(chosen.rows)
        self._refuse_illegal(leaves[0], chosen.rows, where)
        self._core.guard.check_idle(chosen.envs, True)
        seated = []
        for leaf in leaves:
            seated.append(np.empty((len(chosen.envs), self.num_seats, *leaf.shape[1:]), leaf.dtype))
            seated[-1][chosen.positions, where[1]] = leaf
        return chosen, seated

    def recv(self, group: int | None = None) -> AgentBatch:
        """Wait for the step that `send` started, and return its results.

        After `reset`, each group can also receive that reset once, so a loop can begin with `recv`.

        Args:
            group: The group to wait for. All envs by default.

        Returns:
            The results of the group's rows, or of all rows.

        Raises:
            UsageError: The group has nothing to receive.
        """
        chosen = self._group(group)
        if not self._receivable[chosen.numbers].all():
            idle = np.argmin(self._receivable) if group is None else group
            raise UsageError(f"Group {idle} is not stepping. send() it actions first.")
        return self._receive(chosen)

    def _receive(self, chosen: _Group) -> AgentBatch:
        self._receivable[chosen.numbers] = False
        infos, stacked = self._finish(chosen.envs)
        # This raises if an error or an interrupt has left an env without a game.
        self._core.guard.check_idle(chosen.envs, True)
        return self._batch(chosen.rows, infos, games=True, stacked=stacked)

    def _finish(self, envs: Selection) -> tuple[Infos, Batch | None]:
        """Wait for the steps in flight among `envs`. An env that was reset since has none.

        Also returns a batch of the ring, if that holds the observations of just these envs.
        """
        core, whole = self._core, envs
        if np.count_nonzero(doing := self._doing[envs.at]) < len(envs):
            envs = Selection(envs.ascending[doing != 0], self.num_envs)
        if not len(envs):
            return {}, None
        core.guard.open(core.in_flight())
        # `_keep_alive` stops the ring from reusing these envs' batches before they have finished.
        batch, _keep_alive = core.episodes.in_flight.take(envs)
        is_a_group = envs is whole and envs.batch_rows is not envs.order
        core.episodes.finish(envs, batch := batch if is_a_group else None)
        infos = core.engine.infos.take(envs.ascending)
        core.guard.close()
        return infos, batch if batch and batch.filled else None

    def _group(self, group: int | None) -> _Group:
        self._core.guard.check_usable()
        if group is None:
            return self._everyone
        return self._groups[checks.integer("group", group, 0, self.lineup.groups - 1)]

    def _group_of(self, group: int | None) -> _Group:
        lineup, every = self.lineup, 1 if group is None else self.lineup.groups
        envs = Selection(np.arange(group or 0, self.num_envs, every), self.num_envs)
        rows = self._all_rows if group is None else self._all_rows[lineup.rows(group)]
        envs.batch_rows = lineup._first_rows[envs.at] - rows[0]
        return _Group(
            slice(None) if group is None else group, envs, rows, lineup.env[rows] // every
        )

    def _envs_and_seats(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        envs = self.lineup.env[rows]
        return envs, self._seating.seat[envs, self.lineup._agent[rows]]

    def _refuse_illegal(self, actions: np.ndarray, rows: np.ndarray, where: Any) -> None:
        mask = self._observations.mask
        if self._core.settings.illegal_action == "refuse" and mask is not None:
            legal = mask[*where, actions - getattr(self.single_action_space, "start", 0)]
            for at in np.flatnonzero(~legal & self._seating.acting[where])[:1]:
                raise UsageError(
                    f"The action {actions[at]} is not legal for row {rows[at]} (env {where[0][at]}"
                    f", seat {where[1][at]}) now. Choose one that its mask allows, or set "
                    "illegal_action='replace'."
                )

    def _batch(
        self, rows: np.ndarray, infos: Infos, games: bool = False, stacked: Batch | None = None
    ) -> AgentBatch:
        """Copy these rows out of the env state, with the `infos` that the envs just returned.

        With `games`, these envs' finished games move into the batch, so each is reported only once.
        `stacked` already holds the rows' observations.
        """
        seating, state = self._seating, self._state
        envs, seats = where = self._envs_and_seats(rows)
        finished = seating.finished if games else {}
        if stacked is None:
            leaves = self._observations.of_seats(envs, seats, self._core.stepper.history_before())
        else:
            leaves = stacked.leaves
        batch = AgentBatch(
            rows=rows.copy(),
            obs=spaces.join(self.single_observation_space, iter(leaves)),
            reward=seating.reward[where],
            terminated=seating.terminated[where],
            truncated=seating.truncated[where],
            first=seating.first[envs],
            acted=seating.acted[where],
            acting=seating.acting[where],
            alive=seating.alive[where],
            legal_mask=self._legal_mask(envs, seats),
            seat=seats,
            version=seating.version[envs, self.lineup._agent[rows]],
            error_code=state.error_code[envs],
            games=[
                finished.pop(env) for env in sorted(finished and finished.keys() & envs.tolist())
            ],
            infos=self._pool_infos(rows, envs, seats),
        )
        if np.count_nonzero(batch.error_code):
            faulted = (batch.error_code != 0) & batch.truncated
            batch.reward[faulted] = state.reward[envs[faulted]]  # The `fault_reward`.
        if infos:
            row_of = self.lineup.row.tolist()
            for env, info in sorted(infos.items()):
                for seat, own in info.get("seats", ()):
                    batch.infos[row_of[env][seat]] = own | batch.infos.get(row_of[env][seat], {})
        return batch

    def _legal_mask(self, envs: np.ndarray, seats: np.ndarray) -> np.ndarray | None:
        if (mask := self._observations.mask) is not None:
            return mask[envs, seats]  # type: ignore[no-any-return]
        actions = masked_actions(self.single_action_space)
        return np.ones((len(envs), actions), np.bool_) if actions else None

    def _pool_infos(self, rows: np.ndarray, envs: np.ndarray, seats: np.ndarray) -> Infos:
        """Return the `infos` entries that the pool adds, by row: Atari extras, illegal actions."""
        if extras := self._core.pipeline.extras:
            return {
                row: {name: extra[env].copy() for name, extra in extras.items()}
                for row, env in zip(rows.tolist(), envs.tolist(), strict=True)
            }
        illegal = self._state.arrays.get("illegal")
        if illegal is None or self._core.settings.illegal_action in ("allow", "refuse"):
            return {}
        offenders = rows[illegal[envs, seats] & self._seating.acted[envs, seats]]
        return {row: {"illegal_action": True} for row in offenders.tolist()}

    # Planning

    def rollout(
        self,
        actions: ActionBatch,
        *,
        lengths: ArrayLike | None = None,
        trajectory: Sequence[str] = (),
    ) -> AgentRollout:
        """Play a fixed sequence of actions in all envs. Each stops where its game ends.

        No env is reset. For turn-based games a fixed sequence is of little use, because the legal
        moves depend on the play so far.

        Args:
            actions: Shaped `(steps, rows, *single_action_space.shape)`, for up to 4,096 steps.
            lengths: How many of the steps each env plays, from 0. All by default.
            trajectory: What to return of every step: `"obs"`, `"ram"`, or both.

        Returns:
            The rewards of all steps, and the rows after each env's last step.

        Raises:
            UsageError: As for `step`, or the pool has `illegal_action="refuse"`.
        """
        chosen = self._core.ready(None)
        rollout, leaves = self._checked_rollout(actions, lengths, trajectory)
        self._core.guard.open(chosen.slots)
        return self._finish_rollout(rollout, self._play(rollout, leaves), None)

    def branch(
        self,
        states: ArrayLike,
        actions: ActionBatch,
        *,
        seeds: Seeds = None,
        lengths: ArrayLike | None = None,
        trajectory: Sequence[str] = (),
    ) -> AgentRollout:
        """Restore kept states in all envs, play a `rollout`, and keep the states that it ends in.

        A state's agents keep their seats. If other policies or versions began its game, the env's
        own take over, as under `restore_state(strict=False)`.

        Args:
            states: Handles from `keep_states`, `states_of` or a branch: one per env, or one for
                all.
            actions: As for `rollout`.
            seeds: Seeds as for `reset_indices`, which give the envs new random streams.
            lengths: As for `rollout`.
            trajectory: As for `rollout`.

        Returns:
            The same as `rollout`, with the handles of the final states.

        Raises:
            UsageError: As for `rollout`, or a handle was dropped or is from another pool.
        """
        chosen = self._core.ready(None, started=False)
        sources = self._branching.sources(states, chosen)
        rollout, leaves = self._checked_rollout(actions, lengths, trajectory)
        new_seeds = None if seeds is None else seeds_for(seeds, self.num_envs)

        def play() -> Played:
            self._seating.after_restore()
            self._seating.finished.clear()
            return self._play(rollout, leaves)

        return self._finish_rollout(
            rollout, *self._branching.branch(chosen, sources, new_seeds, play)
        )

    def _checked_rollout(
        self, actions: Any, lengths: Any, trajectory: Any
    ) -> tuple[Rollout, list[np.ndarray]]:
        if self._core.settings.illegal_action == "refuse" and self._observations.mask is not None:
            raise UsageError("A rollout cannot refuse an action. Set illegal_action='replace'.")
        leaves, seating = (
            self._actions.sequence_from_user(actions, len(self._all_rows)),
            self._seating,
        )
        kept = {name: getattr(seating, name) for name in ("reward", "terminated", "truncated")}
        return Rollout(
            self._core, self._core.all, len(leaves[0]), lengths, trajectory, kept
        ), leaves

    def _play(self, rollout: Rollout, leaves: list[np.ndarray]) -> Played:
        return rollout.play([leaf[:, self.lineup.row] for leaf in leaves])

    def _finish_rollout(
        self, rollout: Rollout, played: Played, states: np.ndarray | None
    ) -> AgentRollout:
        infos = self._core.engine.infos.take(self._core.all.ascending)
        self._core.guard.close()
        self._receivable[:] = False
        last, (envs, seats) = (
            self._batch(self._all_rows, infos, True),
            self._envs_and_seats(self._all_rows),
        )
        last.terminated |= played.by_step["terminated"][:, envs, seats].any(axis=0)
        last.truncated |= played.by_step["truncated"][:, envs, seats].any(axis=0)
        shared = self._core.engine.workers[0].has_atari_envs  # All seats see the same.
        return AgentRollout(
            last=last,
            rewards=played.by_step["reward"][:, envs, seats],
            steps=played.steps,
            trajectory=rollout.trajectory(
                played, lambda a: a[:, envs] if shared else a[:, envs, seats]
            ),
            states=states,
        )

    def _check_snapshot(self, slot: int, snapshot: Snapshot) -> None:
        super()._check_snapshot(slot, snapshot)
        self._seating.check_snapshot(slot, snapshot, strict=False)

    # Swaps

    def swap(self, policy: int, version: int, when: str = "now") -> Swap:
        """Let another version play for a policy, without mixing two versions in one game.

        The pool only keeps the version numbers: the weights are yours. A swap is allowed while
        groups are stepping. See docs/multi-agent.md#swaps.

        Args:
            policy: The policy's id.
            version: The new version: a number of your choice, from 0.
            when: `"now"` resets every env that has the policy, once its step in flight has
                finished, and drops the policy's queued swaps. `"episode_end"` lets each env finish
                its game with the old version.

        Returns:
            The rows that were reset, before and after. With `"episode_end"` there are none.

        Raises:
            UsageError: There is no such policy, or 1,024 of its swaps are already queued.

        Examples:
            >>> import envwire
            >>> with envwire.make_multi_agent("mock", 2, policies=[[0, 0, 0], [0, 0, 1]]) as pool:
            ...     batch = pool.reset()
            ...     swap = pool.swap(policy=1, version=7)
            >>> swap.envs, swap.fresh.version
            (array([1]), array([0, 0, 7]))
        """
        self._core.guard.check_usable()
        envs, seating = self.lineup.envs_of(policy), self._seating
        policy, version = int(policy), versions.checked(version)
        if checks.choice("when", when, ("now", "episode_end")) == "episode_end":
            seating.versions.enqueue(policy, version)
            seating.advance()
            nothing = self._batch(_NO_ROWS, {})
            return Swap(envs=_NO_ROWS.copy(), rows=_NO_ROWS.copy(), final=nothing, fresh=nothing)

        envs = envs[(self._state.phase[envs] != UNSTARTED)]
        rows = np.flatnonzero(np.isin(self.lineup.env, envs))
        in_flight = self._doing[envs] != 0
        infos, _ = self._finish(Selection(envs, self.num_envs))
        # The caller has already received the last rewards and flags of the envs with no step in
        # flight. Clear those values, so that `final` does not report them again.
        seating.after_idle(envs[~in_flight])
        final = self._batch(rows, infos, games=True)
        # If the step in flight was a reset, the caller never saw the new game, so there is nothing
        # to truncate.
        unseen = final.first & np.isin(self.lineup.env[rows], envs[in_flight])
        final.truncated |= final.alive & ~unseen
        final.alive[:] = final.acting[:] = False
        seating.versions.replace(policy, version)
        try:
            infos = self._reset(self._core.plan_reset_indices(envs, None))
        finally:
            seating.advance()
        return Swap(envs=envs, rows=rows, final=final, fresh=self._batch(rows, infos))

    def serving(self, policy: int) -> tuple[int, ...]:
        """List the versions that a policy's rows may have now.

        Args:
            policy: The policy's id.

        Returns:
            One version, or the old and the new during a swap at episode end.
        """
        return self._seating.versions.serving(self.lineup._checked(policy))

    def queued(self, policy: int) -> tuple[int, ...]:
        """List a policy's swaps at episode end that wait for an earlier swap to finish.

        Args:
            policy: The policy's id.

        Returns:
            Their versions, oldest first.
        """
        return tuple(self._seating.versions.queues[self.lineup._checked(policy)])

    # Resets

    def reset(self, *, seed: Seeds = None, options: dict[str, Any] | None = None) -> AgentBatch:
        """Start a new game in all envs, or in those of a mask.

        Args:
            seed: An integer, so that env `i` gets `seed + i`, or one seed or None per env.
            options: `{"reset_mask": mask}` resets only the envs where the bool array `mask` is set.
                Other keys go to the envs.

        Returns:
            All rows. As in every reset and restore, the other envs are left as they are.

        Raises:
            UsageError: The seeds or the mask do not fit.
        """
        batch = self._reset_rows(self._core.plan_reset(seed, options))
        if "reset_mask" not in (options or {}):
            self._receivable[:] = True
        return batch

    def reset_indices(self, envs: EnvIds, seeds: Seeds = None) -> AgentBatch:
        """Start a new game in the listed envs. The games that this cuts short are not reported.

        Args:
            envs: The envs to reset.
            seeds: One seed or None for each of `envs`, or an integer to count up from.

        Returns:
            All rows.

        Raises:
            UsageError: An index is out of range or repeated, or the seeds do not fit.
        """
        return self._reset_rows(self._core.plan_reset_indices(envs, seeds))

    def reset_done(self, mask: ArrayLike) -> AgentBatch:
        """Start a new game in the envs of a mask.

        Args:
            mask: A bool array shaped `(num_envs,)`: one flag per env, not per row.

        Returns:
            All rows.

        Raises:
            UsageError: The mask has another dtype or shape.
        """
        return self._reset_rows(self._core.plan_reset_done(mask))

    def reset_faulted(self) -> AgentBatch:
        """Reset the envs whose game a fault has ended. See docs/faults.md.

        Returns:
            All rows.
        """
        plan = self._core.plan_reset_faulted()
        batch = self._reset_rows(plan)
        self._core.fault_resets += len(plan.chosen)
        return batch

    def _reset(self, plan: ResetPlan) -> Infos:
        infos = self._core.reset(plan)
        self._core.guard.close()
        return infos

    def _reset_rows(self, plan: ResetPlan) -> AgentBatch:
        return self._all_rows_after(plan.chosen, self._reset(plan))

    def _all_rows_after(self, begun: Selection, infos: Infos) -> AgentBatch:
        """Return all rows, after the envs `begun` were reset or restored.

        Any finished game of those envs that is not yet reported is dropped.
        """
        for env in begun.slots:
            self._seating.finished.pop(env, None)
        return self._batch(self._all_rows, infos)

    # Snapshots

    def clone_state(self, envs: EnvIds = None) -> list[Snapshot]:
        """Take snapshots, which also hold the seats, the versions and the returns so far.

        Args:
            envs: The envs to clone. All by default.

        Returns:
            One `Snapshot` per env, in the order of `envs`.

        Raises:
            UsageError: An env has not been reset, or is still stepping.
        """
        return self._core.clone(envs)

    def restore_state(
        self,
        snapshots: Snapshot | Sequence[Snapshot],
        envs: EnvIds = None,
        *,
        seeds: Seeds = None,
        strict: bool = True,
    ) -> AgentBatch:
        """Put envs in the states of snapshots.

        Args:
            snapshots: One snapshot for each of `envs`, or a single one for all of them.
            envs: The envs to restore. All by default.
            seeds: Seeds as for `reset_indices`, which give the envs new random streams.
            strict: False also accepts other settings, as in `Pool.restore_state`, and a game that
                was begun by other policies or versions. The env's current policies and versions
                then finish that game, which is not reported in `games`.

        Returns:
            All rows. The restored ones have no reward, and are not terminated or truncated.

        Raises:
            SnapshotError: A snapshot is damaged, is of another env, or has other policies or a
                version that no longer plays. No env has changed.
        """
        plan = self._core.plan_restore(snapshots, envs, seeds, strict)
        for env, snapshot in zip(plan.chosen.slots, plan.snapshots, strict=True):
            self._seating.check_snapshot(env, snapshot, strict)
        try:
            self._core.restore(plan)
            self._core.guard.close()
        finally:
            self._seating.after_restore()
        self._seating.after_idle(plan.chosen.at)
        return self._all_rows_after(plan.chosen, {})

    def clone_all(self) -> bytes:
        """Serialize the whole pool, for `restore_all`.

        Returns:
            Snapshots of all envs, with the versions that are playing and those that are queued.

        Raises:
            UsageError: An env has not been reset, or is still stepping.
        """
        return file_format.pack(self._seating.versions, self.clone_state())

    def restore_all(self, data: bytes) -> AgentBatch:
        """Restore all envs, versions and queued swaps.

        Args:
            data: The bytes from `clone_all` of a pool with the same envs and policies.

        Returns:
            All rows. As after `reset`, each group can also `recv` them once.

        Raises:
            SnapshotError: The data is damaged, or is of other envs or policies.
        """
        return self._restore_all(data, "This")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the bytes of `clone_all` to a file, for `load`.

        Args:
            path: The file. It is replaced atomically.
        """
        write_atomically(path, self.clone_all())

    def load(self, path: str | os.PathLike[str]) -> AgentBatch:
        """Like `restore_all`, from a file that `save` wrote.

        Args:
            path: The file.

        Returns:
            All rows.

        Raises:
            SnapshotError: The file is damaged, or is of other envs or policies.
            UsageError: The file cannot be read.
        """
        data = pool_file.read_if_magic(path, formats.MULTI_AGENT_POOL.magic)
        return self._restore_all(data, repr(os.fspath(path)))

    def _restore_all(self, data: bytes, name: str) -> AgentBatch:
        self._core.guard.check_usable()
        seating, before = self._seating, self._seating.versions
        saved, snapshots = file_format.unpack(data, name, self.num_envs, self.lineup.num_policies)
        for env, snapshot in enumerate(snapshots):
            self._core.cloning.check(env, snapshot, strict=True)
        seating.versions = saved
        try:
            for env, snapshot in enumerate(snapshots):
                seating.check_snapshot(env, snapshot, strict=True)
        except BaseException:
            seating.versions = before
            raise
        batch = self.restore_state(snapshots)
        self._receivable[:] = True
        return batch

    # Looking inside

    def render(self, envs: EnvIds = None) -> tuple[Any, ...]:
        """Render the envs' current frames.

        Args:
            envs: The envs to render. All by default.

        Returns:
            One frame per env, as from `Pool.render`.
        """
        return self._core.render(envs)

    def counters(self, clear: bool = False) -> dict[str, int]:
        """Return the counts of faults and recoveries.

        Args:
            clear: Whether to set the counts to zero after reading them.

        Returns:
            A dict with the keys of `Pool.counters`. `"overflows"` is always 0.
        """
        return self._core.counters(clear) | {"overflows": 0}

    @property
    def worker_pids(self) -> list[int]:
        """For each env, its worker's process id on the worker's host; 0 while it has none."""
        return self._core.worker_pids()

    @property
    def config(self) -> dict[str, Any]:
        """All resolved settings and versions, as JSON data."""
        config = self._core.config()
        for name in ("batch_size", "layout", "copy", "episode_flags"):
            del config[name]
        return config | {
            "seat_names": list(self.seat_names),
            "policies": self._seating.policies.tolist(),
            "groups": self.lineup.groups,
            "shuffle_seats": self._seating.shuffle,
        }

    def close(self) -> None:
        """End the workers, and the private server if there is one."""
        self._core.close()

    def __enter__(self) -> MultiAgentPool:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"MultiAgent{self._core!r}"
