"""Builds what a reset or step returns: the observation, the reward and flags, and `info`."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from envwire.client.engine.latest_infos import Infos
from envwire.client.state.env_state import any_set
from envwire.client.state.selection import Selection
from envwire.client.stepping.output import Columns, Output, Target

Info = dict[str, Any]
Stepped = tuple[Any, np.ndarray, np.ndarray, np.ndarray, Info]
ENVS_OWN = "envwire.own"  # The key under which `Output.keeps_infos_apart` lists the envs' infos.
_PACKED = ("legal_ids", "legal_meta")


class _Batcher(VectorEnv[Any, Any, Any]):
    """Gives access to Gymnasium's own rule for batching infos, for any number of rows."""

    def __init__(self, count: int) -> None:
        self.num_envs = count


class ResultBuilder:
    """The results of one call, with a row for each of `rows`.

    The constructor takes the reward, the flags and the other facts of the transition, which a
    same-step reset would clear. `complete` then adds all that belongs to the observation.

    If the rows are all envs and the call was only for some, `asked` has those. The masks in `info`
    then mark just these envs.

    Attributes:
        notices: Warnings for the caller to issue.
    """

    __slots__ = ("_mask", "_outcome", "_output", "_target", "info", "notices", "rows")

    def __init__(
        self, output: Output, target: Target, rows: Selection, asked: Selection | None = None
    ) -> None:
        self._output, self._target, self.rows = output, target, rows
        self._mask = mask = output.array(target, "_", output.all_true, rows.count)
        if asked is not None:
            mask[:] = False
            mask[asked.at] = True
        self.info: Info = {}
        self.notices: list[str] = []
        self._outcome = outcome = self._rows_of(output.outcome_columns)
        del outcome["_"]
        self.add(output.transition_columns)
        if any_set(codes := self.info["error_code"]):
            self.info["fault_id"] = output.state.fault_id[rows.given]
            self.info["_fault_id"] = codes != 0

    def _rows_of(self, columns: Columns) -> Info:
        """Return this call's rows of arrays that are indexed by slot, each followed by its mask."""
        found, target, rows, mask = {}, self._target, self.rows, self._mask
        for name, mask_name, column in columns:
            if target.is_fresh:
                found[name] = column.copy() if rows.is_all else column[rows.given]
            else:
                found[name] = self._output.array(target, name, column[rows.rows], rows.count)
            found[mask_name] = mask
        return found

    def add(self, columns: Columns) -> None:
        self.info |= self._rows_of(columns)

    def add_finals(self, slots: list[int], env_infos: Infos) -> None:
        """Keep the last observation and info of episodes that a same-step reset will replace."""
        output, finals = self._output, {}
        ours = {
            name: column for name, _, column in output.transition_columns + output.state_columns
        }
        for slot in slots:
            own = {k: a[slot].item() if a.ndim == 1 else a[slot].copy() for k, a in ours.items()}
            finals[slot] = {
                "final_obs": output.observation_of(slot, self._target.layout),
                "final_info": self._beside(own, env_infos.pop(slot, {})) | own,
            }
        self.info = self._batch(finals) | self.info

    def add_failed_resets(self, slots: list[int]) -> None:
        """Show the faults of same-step resets, which happen after the transition was taken."""
        state, at = self._output.state, self.rows.rows
        failed, codes = np.isin(self.rows.given, slots), self.info["error_code"]
        self._outcome["reward"][failed & (codes == 0)] += state.reward[at][failed & (codes == 0)]
        codes[failed] = state.error_code[at][failed]
        earlier = self.info.get("fault_id", np.uint64(0))
        self.info["fault_id"] = np.where(failed, state.fault_id[at], earlier)
        self.info["_fault_id"] = codes != 0

    def refresh(self, at: np.ndarray) -> None:
        """Note that same-step resets have changed these envs' observations."""
        rows = self.rows.order[np.searchsorted(self.rows.ascending, at)]
        self._output.refresh(self._target, rows, at)

    def complete(self, env_infos: Infos | None, with_ids: bool) -> Stepped:
        """Return the results. If `env_infos` is None, the envs' latest infos are taken."""
        output, rows, arrays = self._output, self.rows, self._target.arrays
        obs, info = output.write_observation(rows.rows, self._target), self.info
        info |= self._rows_of(output.state_columns)
        if (games := output.pipeline.scores.pop_finished_games(rows.rows)) is not None:
            ended, returns, lengths = games
            info["game"] = {"r": returns, "_r": ended, "l": lengths, "_l": ended}
            info["_game"] = ended
        if arrays:
            self._add_layout_extras(arrays)
        if with_ids:
            info["env_id"], info["_env_id"] = rows.given.copy(), self._mask
        if env_infos or (env_infos is None and output.has_env_infos):
            info = self._with_env_infos(env_infos)
        reward, terminated, truncated = self._outcome.values()
        return obs, reward, terminated, truncated, info

    def _add_layout_extras(self, arrays: dict[str, np.ndarray]) -> None:
        info = self.info
        for name in ("legal_mask", "fingerprint"):
            if name in arrays:
                info[name], info["_" + name] = arrays[name], np.ones(len(self.rows), np.bool_)
        if "legal_offsets" in arrays:
            info["legal_offsets"] = offsets = arrays["legal_offsets"]
            info.update({name: arrays[name][: offsets[-1]] for name in _PACKED if name in arrays})

    def _with_env_infos(self, infos: Infos | None) -> Info:
        output, ours = self._output, self.info
        if infos is None:
            columns = (
                None if output.keeps_infos_apart else output.infos.take_columns(self.rows, ours)
            )
            if columns is not None:
                return columns | ours
            infos = output.infos.take(self.rows.ascending)
        if infos and output.keeps_infos_apart:
            own = [copy.deepcopy(infos.get(slot, {})) for slot in self.rows.given.tolist()]
            return ours | {ENVS_OWN: own}
        return self._batch({slot: self._beside(ours, own) for slot, own in infos.items()}) | ours

    def _beside(self, ours: Info, own: Info) -> Info:
        """Return an env's info, with the keys renamed that the pool uses itself."""
        if ours.keys().isdisjoint(own):
            return own
        for key in sorted((own.keys() & ours.keys()) - self._output.clashes):
            self._output.clashes.add(key)
            self.notices.append(
                f"The pool has an info[{key!r}] of its own, so the env's is in "
                f"info[{'own_' + key!r}]. Rename it in the env to avoid this warning."
            )
        return {f"own_{key}" if key in ours else key: value for key, value in own.items()}

    def _batch(self, infos: Infos) -> Info:
        """Batch the infos of those rows that the call was for."""
        batcher, batched = _Batcher(len(self.rows)), dict[str, Any]()
        for row, slot in enumerate(self.rows.given.tolist()):
            if self._mask[row] and (info := infos.get(slot)):
                for key, value in info.items():
                    try:
                        batched = batcher._add_info(batched, {key: value}, row)
                    except Exception:  # Numpy's errors for a mismatch are of many types.
                        self.notices.append(
                            f"info[{key!r:.80}] is left out for some envs, because its type or "
                            "shape differs between them. Make the envs agree."
                        )
        return batched
