"""The multi-agent pool: rows, groups and swaps, as a face on the core.

Every method checks all its input first, so a refused call changes nothing.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from envwire.client.multi_agent import file_format, versions
from envwire.client.multi_agent.results import AgentBatch, Swap
from envwire.client.multi_agent.seating import Seating
from envwire.client.state import formats, pool_file
from envwire.client.state.env_state import UNSTARTED
from envwire.client.state.selection import Selection
from envwire.client.state.snapshot import Snapshot
from envwire.client.stepping.core import PoolCore, ResetPlan
from envwire.client.stepping.engine import Infos
from envwire.protocol import checks, spaces
from envwire.protocol.actions import ActionFormat
from envwire.protocol.errors import UsageError
from envwire.protocol.rows import masked_actions
from envwire.system.files import write_atomically

_NONE = np.zeros(0, np.int64)


class MultiAgentPool:
    """Multi-agent envs with one row per agent. Made by `envwire.make_multi_agent`.

    One thread may use it at a time. docs/multi-agent.md has the rules.
    """

    def __init__(self, core: PoolCore) -> None:
        pipeline, seating = core.pipeline, core.pipeline.scores
        assert isinstance(seating, Seating)
        self._core, self._state, self._seating = core, core.state, seating
        self._observations = pipeline.observations
        self._actions = ActionFormat(pipeline.actions.space)
        self._doing = core.episodes.doing  # By env: nonzero while a step is in flight.

        self.lineup = lineup = seating.lineup
        self.num_envs, self.num_seats = core.count, len(seating.names)
        self.seat_names = tuple(seating.names)
        self.turn_based = bool(core.engine.envs[0].metadata.get("turn_based"))
        self.single_observation_space = pipeline.observations.space
        self.single_action_space = pipeline.actions.space
        self.action_meanings, self.render_mode = pipeline.actions.meanings, core.render_mode
        self._all_rows, self._all_envs = np.arange(lineup.num_rows), np.arange(self.num_envs)
        self._due = np.zeros(lineup.groups, np.bool_)  # Groups that `recv` has something for.

    # Stepping

    def step(self, actions: Any, group: int | None = None) -> AgentBatch:
        """Advance all envs or one group, with one action per row. Only `acting` rows' count."""
        self.send(actions, group)
        return self.recv(group)

    def send(self, actions: Any, group: int | None = None) -> None:
        """Start a step, and return at once. `recv` gets the results."""
        groups, rows = self._group(group)
        envs = self._all_envs if group is None else self._all_envs[group :: self.lineup.groups]
        if np.count_nonzero(self._doing[envs]):
            busy = envs[self._doing[envs] != 0][0] % self.lineup.groups
            raise UsageError(f"Group {busy} is stepping. recv() it first.")
        leaves = self._actions.from_user(actions, (len(rows),))
        where = self._places(rows)
        self._refuse_illegal(leaves[0], rows, where)
        places = (where[0] if group is None else where[0] // self.lineup.groups, where[1])
        seated = []
        for leaf in leaves:
            seated.append(np.empty((len(envs), self.num_seats, *leaf.shape[1:]), leaf.dtype))
            seated[-1][places] = leaf
        self._core.send(self._core.ready(None if group is None else envs), seated)
        self._due[groups] = True

    def recv(self, group: int | None = None) -> AgentBatch:
        """Wait for a group's step, or for all. After `reset`, each group delivers that once."""
        groups, rows = self._group(group)
        if not self._due[groups].all():
            idle = np.argmin(self._due) if group is None else group
            raise UsageError(f"Group {idle} is not stepping. send() it actions first.")
        envs = self._all_envs if group is None else self._all_envs[group :: self.lineup.groups]
        self._due[groups] = False
        infos = self._finish(envs)
        self._core.ready(envs)  # An error or an interrupt may have left some without a game.
        return self._batch(rows, infos, games=True)

    def _finish(self, envs: np.ndarray) -> Infos:
        """Wait for those of `envs` that are in flight. A reset may have overtaken the others."""
        flying = envs[self._doing[envs] != 0]
        if not len(flying):
            return {}
        self._core.guard.open(self._core.under_way())
        infos = self._core.episodes.finish(Selection(flying, self.num_envs))
        self._core.guard.close()
        return infos

    def _group(self, group: int | None) -> tuple[Any, np.ndarray]:
        self._core.guard.check_usable()
        if group is None:
            return slice(None), self._all_rows
        return group, self._all_rows[self.lineup.rows(group)]

    def _places(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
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

    def _batch(self, rows: np.ndarray, infos: Infos, games: bool = False) -> AgentBatch:
        """Read rows from the env state. `infos` are what the envs have just told."""
        seating, state = self._seating, self._state
        envs, seats = where = self._places(rows)
        finished = seating.finished if games else {}
        leaves = iter(self._observations.of_seats(envs, seats))
        batch = AgentBatch(
            rows=rows.copy(),
            obs=spaces.join(self.single_observation_space, leaves),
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
            games=[finished.pop(env) for env in sorted(finished.keys() & envs.tolist())],
            infos=self._own_infos(rows, envs, seats),
        )
        if np.count_nonzero(batch.error_code):
            struck = (batch.error_code != 0) & batch.truncated
            batch.reward[struck] = state.reward[envs[struck]]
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

    def _own_infos(self, rows: np.ndarray, envs: np.ndarray, seats: np.ndarray) -> Infos:
        """Return what the pool has to add to the envs' infos, by row."""
        if extras := self._core.pipeline.extras:
            return {
                row: {name: extra[env].copy() for name, extra in extras.items()}
                for row, env in zip(rows.tolist(), envs.tolist(), strict=True)
            }
        illegal = self._state.arrays.get("illegal")
        if illegal is None or self._core.settings.illegal_action in ("allow", "refuse"):
            return {}
        struck = rows[illegal[envs, seats] & self._seating.acted[envs, seats]]
        return {row: {"illegal_action": True} for row in struck.tolist()}

    # Swaps

    def swap(self, policy: int, version: int, when: str = "now") -> Swap:
        """Let `version` play for `policy`: "now", cutting its games, or at each "episode_end"."""
        self._core.guard.check_usable()
        envs, seating = self.lineup.envs_of(policy), self._seating
        policy, version = int(policy), versions.checked(version)
        if checks.choice("when", when, ("now", "episode_end")) == "episode_end":
            seating.versions.enqueue(policy, version)
            seating.advance()
            nothing = self._batch(_NONE, {})
            return Swap(envs=_NONE.copy(), rows=_NONE.copy(), final=nothing, fresh=nothing)

        envs = envs[(self._state.phase[envs] != UNSTARTED)]
        rows = np.flatnonzero(np.isin(self.lineup.env, envs))
        flying = self._doing[envs] != 0
        infos = self._finish(envs)
        seating.after_idle(envs[~flying])  # The caller has had these.
        final = self._batch(rows, infos, games=True)
        # A game that the step in flight has only just begun was never shown, so nothing is cut.
        unseen = final.first & np.isin(self.lineup.env[rows], envs[flying])
        final.truncated |= final.alive & ~unseen
        final.alive[:] = final.acting[:] = False
        seating.versions.replace(policy, version)
        try:
            infos = self._reset(self._core.plan_reset_indices(envs, None))
        finally:
            seating.advance()
        return Swap(envs=envs, rows=rows, final=final, fresh=self._batch(rows, infos))

    def serving(self, policy: int) -> tuple[int, ...]:
        """Return the versions that a policy's rows may have: one, or the old and the new."""
        return self._seating.versions.serving(self.lineup._checked(policy))

    def queued(self, policy: int) -> tuple[int, ...]:
        """Return the versions that wait for a change-over to end, oldest first."""
        return tuple(self._seating.versions.queues[self.lineup._checked(policy)])

    # Resets. Each returns all rows, and leaves the other envs as they are.

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> AgentBatch:
        """Reset all envs, or those in `options["reset_mask"]`. Other options go to the envs."""
        batch = self._reset_rows(self._core.plan_reset(seed, options))
        if "reset_mask" not in (options or {}):
            self._due[:] = True
        return batch

    def reset_indices(self, envs: Any, seeds: Any = None) -> AgentBatch:
        """Reset these envs, each with its seed if given. Their games are not reported."""
        return self._reset_rows(self._core.plan_reset_indices(envs, seeds))

    def reset_done(self, mask: Any) -> AgentBatch:
        """Reset where `mask`, with one flag per env, is set."""
        return self._reset_rows(self._core.plan_reset_done(mask))

    def reset_faulted(self) -> AgentBatch:
        """Reset the envs that a fault has struck."""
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
        for env in begun.slots:
            self._seating.finished.pop(env, None)
        return self._batch(self._all_rows, infos)

    # Snapshots

    def clone_state(self, envs: Any = None) -> list[Snapshot]:
        """Return one snapshot per env, with its seats, versions and returns so far."""
        return self._core.clone(envs)

    def restore_state(
        self,
        snapshots: Snapshot | Sequence[Snapshot],
        envs: Any = None,
        *,
        seeds: Any = None,
        strict: bool = True,
    ) -> AgentBatch:
        """Put one snapshot into each of `envs`, or a single one into all of them.

        A game goes on only with the policies and versions that began it, unless `strict` is off.
        Returns all rows; the restored ones have no reward and no flags but `first`.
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
        """Return all envs, with the versions that serve and those that are queued."""
        return file_format.pack(self._seating.versions, self.clone_state())

    def restore_all(self, data: bytes) -> AgentBatch:
        """Go on from `clone_all` of a pool with the same envs and policies, as after `reset`."""
        return self._restore_all(data, "This")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write what `clone_all` returns to a file, atomically."""
        write_atomically(path, self.clone_all())

    def load(self, path: str | os.PathLike[str]) -> AgentBatch:
        """Go on from a file that `save` wrote, as `restore_all` does."""
        data = pool_file.read_if_magic(path, formats.MULTI_AGENT_POOL.magic)
        return self._restore_all(data, repr(os.fspath(path)))

    def _restore_all(self, data: bytes, name: str) -> AgentBatch:
        self._core.guard.check_usable()
        seating, before = self._seating, self._seating.versions
        theirs, snapshots = file_format.unpack(data, name, self.num_envs, self.lineup.num_policies)
        for env, snapshot in enumerate(snapshots):
            self._core.cloning.check(env, snapshot, strict=True)
        seating.versions = theirs
        try:
            for env, snapshot in enumerate(snapshots):
                seating.check_snapshot(env, snapshot, strict=True)
        except BaseException:
            seating.versions = before
            raise
        batch = self.restore_state(snapshots)
        self._due[:] = True
        return batch

    # Looking inside

    def render(self, envs: Any = None) -> tuple[Any, ...]:
        """Return one frame per env."""
        return self._core.render(envs)

    def counters(self, clear: bool = False) -> dict[str, int]:
        """Count recovered workers, truncating faults and `reset_faulted` envs."""
        return self._core.counters(clear) | {"overflows": 0}

    @property
    def worker_pids(self) -> list[int]:
        """Each env's process id on its worker's host; 0 while it has no worker."""
        return self._core.worker_pids()

    @property
    def config(self) -> dict[str, Any]:
        """All resolved settings and versions, as JSON data."""
        config = self._core.config()
        for name in ("batch_size", "layout", "copy"):
            del config[name]
        return config | {
            "seat_names": list(self.seat_names),
            "policies": self._seating.policies.tolist(),
            "groups": self.lineup.groups,
            "shuffle_seats": self._seating.shuffle,
        }

    def close(self) -> None:
        """End the workers, and the server if it is the pool's own."""
        self._core.close()

    def __enter__(self) -> MultiAgentPool:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"MultiAgent{self._core!r}"
