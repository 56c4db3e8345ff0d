"""The learner's decisions, row by row, as a rollout that PPO can learn from.

A seat that waits for its turn decides nothing, so each row keeps its own clock. A decision stays
open, and collects the rewards that come meanwhile, until the seat moves again or its game ends.
A row then reads like the steps of a single agent, and the usual advantage estimate applies.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from envwire.trainer.ppo.experience import Experience
from envwire.trainer.selfplay.inputs import Entries, News


class Decisions:
    """Holds `steps` + 1 entries a row: the last only gives the value after the one before.

    The clocks and outcomes are on the host, so that nothing here waits for the device.
    """

    def __init__(self, steps: int, rows: int, like: Entries) -> None:
        self._steps, self._leaves = steps, len(like.obs)
        self._kept = {
            name: tensor.new_zeros(steps + 1, rows, *tensor.shape[1:])
            for name, tensor in like.named().items()
        }
        self._device = like.values.device
        self._outcomes = {"rewards": np.zeros((steps + 1, rows), np.float32)} | {
            name: np.zeros((steps + 1, rows), np.bool_)
            for name in ("terminated", "truncated", "valid")
        }
        self._counts = np.zeros(rows, np.int64)
        self._open = np.zeros(rows, np.bool_)  # The row's newest entry awaits its outcome.

    @property
    def full(self) -> bool:
        return bool(self._counts.max() > self._steps)

    def add(self, at: slice, entries: Entries, acting: np.ndarray, news: News) -> None:
        """Tell the rows `at` their news, close their decisions where due, and note the new ones.

        A reward from before a seat's first move follows from no decision, and is left out.
        """
        (places,) = np.nonzero(self._open[at])
        newest = (self._counts[at][places] - 1, places + at.start)
        closing = self._open[at] & (acting | news.terminated | news.truncated)
        self._outcomes["rewards"][newest] += news.reward[places]
        self._outcomes["terminated"][newest] = news.terminated[places]
        self._outcomes["truncated"][newest] = news.truncated[places]
        self._outcomes["valid"][newest] = (closing & ~news.faulted)[places]
        self._open[at] = acting | (self._open[at] & ~closing)

        # After a truncation the last observation gets an entry too, only for its value.
        (places,) = np.nonzero(acting | (closing & news.truncated & ~news.terminated))
        rows = places + at.start
        source, *target = self._upload(np.stack([places, self._counts[rows], rows]))
        for name, tensor in entries.named().items():
            self._kept[name].index_put_(tuple(target), tensor.index_select(0, source))
        self._counts[rows] += 1

    def drain(self) -> Experience:
        """Hand over all closed decisions. An open one becomes the next rollout's first."""
        kept = {name: tensor.clone() for name, tensor in self._kept.items()}
        outcomes = {name: self._upload(array[:-1].copy()) for name, array in self._outcomes.items()}

        stays = self._open | (self._counts > self._steps)
        newest, rows = np.maximum(self._counts - 1, 0), np.arange(len(stays))
        source = tuple(self._upload(np.stack([newest, rows])))
        for tensor in self._kept.values():
            tensor[0] = tensor[source]
        for array in self._outcomes.values():
            array[0], array[1:] = array[newest, rows] * stays, 0
        self._counts[:] = stays

        return Experience(
            obs=[kept[f"obs{index}"][:-1] for index in range(self._leaves)],
            legal=kept["legal"][:-1] if "legal" in kept else None,
            first=kept["first"][:-1],
            memory=kept["memory"][0],
            actions=kept["actions"][:-1],
            log_probs=kept["log_probs"][:-1],
            values=kept["values"],
            **outcomes,
        )

    def carried(self) -> dict[str, Tensor]:
        """Return views of all that is left after a drain and a swap: two entries a row at most."""
        host: dict[str, np.ndarray] = {name: array[:2] for name, array in self._outcomes.items()}
        host |= {"counts": self._counts, "open": self._open}
        views = {name: tensor[:2] for name, tensor in self._kept.items()}
        return views | {name: torch.from_numpy(array) for name, array in host.items()}

    def _upload(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._device)
