"""Builds what a reset or step returns: the arrays of its layout, and `info` with its masks."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from envwire.client.preprocessing.pipeline import Pipeline
from envwire.client.state.env_state import EnvState, Index
from envwire.client.state.selection import Selection
from envwire.client.stepping.output import Output, Target

Info = dict[str, Any]
Stepped = tuple[Any, np.ndarray, np.ndarray, np.ndarray, Info]
ENVS_OWN = "envwire.own"  # The key of a list of infos that were kept apart.
_PACKED = ("legal_ids", "legal_meta")


def add_fault_ids(info: Info, state: EnvState, at: Index) -> None:
    if np.count_nonzero(info["error_code"]):
        info["fault_id"], info["_fault_id"] = state.fault_id[at].copy(), info["error_code"] != 0


def add_games(info: Info, pipeline: Pipeline, at: Index) -> None:
    """Report the whole games that these envs have finished, once."""
    if (games := pipeline.scores.pop_finished_games(at)) is not None:
        ended, returns, lengths = games
        info["game"] = {"r": returns, "_r": ended, "l": lengths, "_l": ended}
        info["_game"] = ended


class _Batcher(VectorEnv[Any, Any, Any]):
    """Lends us Gymnasium's own rule for batching infos, for any number of rows."""

    def __init__(self, count: int) -> None:
        self.num_envs = count


class ResultBuilder:
    """One call's results for `rows`. The masks in `info` mark the envs that were `asked`."""

    def __init__(
        self, output: Output, target: Target, rows: Selection, asked: Selection | None = None
    ) -> None:
        self._state, self._pipeline, self._output = output.state, output.pipeline, output
        self._target, self.rows = target, rows
        self._mask = self._array("_", (len(rows),), np.dtype(np.bool_))
        self._mask[:] = asked is None
        if asked is not None:  # Then `rows` are all envs.
            self._mask[asked.at] = True
        self.arrays = target.arrays
        self.info: Info = {}
        self.notices: list[str] = []

    def add_transition(self) -> None:
        """Take the reward, flags and faults, before a same-step reset clears them."""
        at, arrays = self.rows.rows, self._target.arrays
        self._output.write_transition(at, self._target)
        self.add(self._pipeline.transition_info())
        self.info["error_code"], self.info["_error_code"] = arrays["error_code"], self._mask
        add_fault_ids(self.info, self._state, at)

    def add_finals(self, slots: list[int], env_infos: dict[int, Info]) -> None:
        """Keep the last observation and info of episodes that a same-step reset will replace."""
        ours = self._pipeline.transition_info() | self._pipeline.state_info()
        ours["error_code"] = self._state.error_code
        finals = {}
        for slot in slots:
            own = {k: a[slot].item() if a.ndim == 1 else a[slot].copy() for k, a in ours.items()}
            finals[slot] = {
                "final_obs": self._output.observation_of(slot, self._target.layout),
                "final_info": self._beside(own, env_infos.pop(slot, {})) | own,
            }
        self.info = self._batch(finals) | self.info

    def add_failed_resets(self, slots: list[int]) -> None:
        """Show the faults of same-step resets, which come after the transition was taken."""
        state, at = self._state, self.rows.rows
        failed, codes = np.isin(self.rows.given, slots), self.info["error_code"]
        self.arrays["reward"][failed & (codes == 0)] += state.reward[at][failed & (codes == 0)]
        codes[failed] = state.error_code[at][failed]
        earlier = self.info.get("fault_id", np.uint64(0))
        self.info["fault_id"] = np.where(failed, state.fault_id[at], earlier)
        self.info["_fault_id"] = codes != 0

    def refresh(self, at: np.ndarray) -> None:
        """Note that same-step resets have changed these envs' observations."""
        rows = self.rows.order[np.searchsorted(self.rows.ascending, at)]
        self._output.refresh(self._target, rows, at)

    def complete(self, env_infos: dict[int, Info], with_ids: bool) -> Any:
        """Add all that belongs to the observation, and return the observation."""
        at, arrays = self.rows.rows, self._target.arrays
        obs = self._output.write_observation(at, self._target)
        self.add(self._pipeline.state_info())
        info = self.info
        add_games(info, self._pipeline, at)
        for name in ("legal_mask", "fingerprint"):
            if name in arrays:
                info[name], info["_" + name] = arrays[name], np.ones(len(self.rows), np.bool_)
        if "legal_offsets" in arrays:
            info["legal_offsets"] = offsets = arrays["legal_offsets"]
            info.update({name: arrays[name][: offsets[-1]] for name in _PACKED if name in arrays})
        if with_ids:
            info["env_id"], info["_env_id"] = self.rows.given.copy(), self._mask
        if env_infos and self._output.keeps_infos_apart:
            info[ENVS_OWN] = [copy.deepcopy(env_infos.get(s, {})) for s in self.rows.given.tolist()]
        elif env_infos:
            renamed = {slot: self._beside(info, own) for slot, own in env_infos.items()}
            self.info = self._batch(renamed) | info
        return obs

    def add(self, whole: dict[str, np.ndarray]) -> None:
        at, info, fresh = self.rows.rows, self.info, self._target.fresh
        for name, values in whole.items():
            if fresh:
                info[name] = values[at].copy()
            else:
                info[name] = self._array(name, (len(self.rows), *values.shape[1:]), values.dtype)
                info[name][:] = values[at]
            info["_" + name] = self._mask

    def _array(self, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
        return (
            np.empty(shape, dtype) if self._target.fresh else self._output.reuse(name, shape, dtype)
        )

    def _beside(self, ours: Info, own: Info) -> Info:
        """Return an env's info with other names for the keys that are the pool's."""
        if ours.keys().isdisjoint(own):
            return own
        for key in sorted((own.keys() & ours.keys()) - self._output.clashes):
            self._output.clashes.add(key)
            self.notices.append(
                f"The pool has an info[{key!r}] of its own, so the env's is in "
                f"info[{'own_' + key!r}]. Rename it in the env to avoid this warning."
            )
        return {f"own_{key}" if key in ours else key: value for key, value in own.items()}

    def _batch(self, infos: dict[int, Info]) -> Info:
        """Take these rows' entries out of `infos`, and return them batched."""
        batcher, batched = _Batcher(len(self.rows)), dict[str, Any]()
        for row, slot in enumerate(self.rows.given.tolist()):
            if self._mask[row] and (info := infos.pop(slot, None)):
                for key, value in info.items():
                    try:
                        batched = batcher._add_info(batched, {key: value}, row)
                    except Exception:  # Numpy's errors for a mismatch are of many types.
                        self.notices.append(
                            f"info[{key!r:.80}] is left out for some envs, because its type or "
                            "shape differs between them. Make the envs agree."
                        )
        return batched
