"""Records the learner's decisions in a multi-agent env as a rollout that PPO can learn from.

In a turn-based game a seat does not act at every step, so each row (one seat of one env) fills at
its own pace. A decision is "open" until its seat acts again or its game ends, and it is credited
with all rewards that arrive meanwhile. Each row then looks like the trajectory of a single agent,
and the usual advantage estimate applies.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from envwire.trainer.ppo.experience import Experience
from envwire.trainer.selfplay.inputs import Outcomes, PolicyStep


class DecisionBuffer:
    """Holds up to `steps` + 1 entries per row. Entry `steps` only supplies a bootstrap value.

    The networks' inputs and outputs stay on the device. The counts, rewards and flags are numpy
    arrays, so that nothing here has to read data back from the GPU.
    """

    def __init__(self, steps: int, rows: int, like: PolicyStep) -> None:
        """`like` is an example, from which the tensors' shapes, dtypes and device are taken."""
        self._steps, self._leaves = steps, len(like.obs)
        self._tensors = {
            name: tensor.new_zeros(steps + 1, rows, *tensor.shape[1:])
            for name, tensor in like.named().items()
        }
        self._device = like.values.device
        self._results = {"rewards": np.zeros((steps + 1, rows), np.float32)}
        for name in ("terminated", "truncated", "valid"):
            self._results[name] = np.zeros((steps + 1, rows), np.bool_)
        self._counts = np.zeros(rows, np.int64)  # The number of entries in each row.
        self._open = np.zeros(rows, np.bool_)  # The row's newest entry awaits its outcome.

    @property
    def full(self) -> bool:
        return bool(self._counts.max() > self._steps)

    def add(self, at: slice, step: PolicyStep, acting: np.ndarray, outcomes: Outcomes) -> None:
        """Record one env step for the rows `at`.

        First `outcomes` are credited to the open decisions, which close if their seat acts or their
        game has ended. Then each row that is `acting` gets a new entry from `step`. A reward that
        comes before a seat's first move belongs to no decision, and is dropped.
        """
        (places,) = np.nonzero(self._open[at])
        newest = (self._counts[at][places] - 1, places + at.start)
        closing = self._open[at] & (acting | outcomes.terminated | outcomes.truncated)
        self._results["rewards"][newest] += outcomes.reward[places]
        self._results["terminated"][newest] = outcomes.terminated[places]
        self._results["truncated"][newest] = outcomes.truncated[places]
        self._results["valid"][newest] = (closing & ~outcomes.faulted)[places]
        self._open[at] = acting | (self._open[at] & ~closing)

        # After a truncation the last observation gets an entry too, only for its value.
        (places,) = np.nonzero(acting | (closing & outcomes.truncated & ~outcomes.terminated))
        rows = places + at.start
        source, *target = self._upload(np.stack([places, self._counts[rows], rows]))
        for name, tensor in step.named().items():
            self._tensors[name].index_put_(tuple(target), tensor.index_select(0, source))
        self._counts[rows] += 1

    def drain(self) -> Experience:
        """Return the closed decisions as a rollout. Open decisions start the next rollout."""
        tensors = {name: tensor.clone() for name, tensor in self._tensors.items()}
        outcomes = {name: self._upload(array[:-1].copy()) for name, array in self._results.items()}

        carries_over = self._open | (self._counts > self._steps)
        newest, rows = np.maximum(self._counts - 1, 0), np.arange(len(carries_over))
        source = tuple(self._upload(np.stack([newest, rows])))
        for tensor in self._tensors.values():
            tensor[0] = tensor[source]
        for array in self._results.values():
            array[0], array[1:] = array[newest, rows] * carries_over, 0
        self._counts[:] = carries_over

        return Experience(
            obs=[tensors[f"obs{index}"][:-1] for index in range(self._leaves)],
            legal=tensors["legal"][:-1] if "legal" in tensors else None,
            first=tensors["first"][:-1],
            memory=tensors["memory"][0],
            actions=tensors["actions"][:-1],
            log_probs=tensors["log_probs"][:-1],
            values=tensors["values"],
            **outcomes,
        )

    def carried_state(self) -> dict[str, Tensor]:
        """Return views of the state to save between rollouts.

        Between rollouts a row has at most two entries: the one that `drain` carried over, and the
        last observation of a game that an opponent swap cut short.
        """
        host: dict[str, np.ndarray] = {name: array[:2] for name, array in self._results.items()}
        host |= {"counts": self._counts, "open": self._open}
        views = {name: tensor[:2] for name, tensor in self._tensors.items()}
        return views | {name: torch.from_numpy(array) for name, array in host.items()}

    def _upload(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._device)
