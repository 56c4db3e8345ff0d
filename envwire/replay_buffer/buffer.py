"""`ReplayBuffer`, and the `Sample` that it returns."""

from __future__ import annotations

import dataclasses
import os
import weakref
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from envwire.client.pool import Pool
from envwire.client.state import selection
from envwire.client.state.type_aliases import ActionBatch, ObsBatch
from envwire.protocol import checks, limits, ragged, spaces
from envwire.protocol.errors import UsageError, UsageTypeError
from envwire.replay_buffer import stored
from envwire.replay_buffer.transitions import NONE, Shape, Transitions

_LEAST_PRIORITY = 1e-6  # Added to each, so that every transition can be drawn.
_OBS_AND_NEXT = np.array([0, 1])


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Sample:
    """A batch of transitions. The arrays are yours to keep, and have the batch as their first axis.

    The target of Q-learning is `rewards + discounts * value(next_obs)`. For sequences, all arrays
    except `weights` have the step as their second axis.

    Attributes:
        obs: The observations, as the pool returned them.
        actions: The actions that you gave, before any sticky actions.
        rewards: float32: the discounted sum of the rewards up to `next_obs`.
        next_obs: The observation `n_step` steps later, or the episode's last if that comes first.
        discounts: float32: 0 if the episode has terminated at `next_obs`, and otherwise `gamma` to
            the power of the steps taken. A truncation is no termination.
        indices: int64: each transition's number, for `update_priorities`.
        weights: float32: the importance weights of prioritised sampling, of which the batch's
            largest is 1. All are 1 for uniform sampling.
        mask: bool: false where a sequence has ended. There, the index is -1 and the rest is 0.
    """

    obs: ObsBatch
    actions: ActionBatch
    rewards: np.ndarray
    next_obs: ObsBatch
    discounts: np.ndarray
    indices: np.ndarray
    weights: np.ndarray
    mask: np.ndarray


class ReplayBuffer:
    """Keeps the newest transitions of a pool, compressed without loss, for off-policy learning.

    The buffer follows the pool from now on: step the pool in any way, and then call `sample`. A
    reset, a step that a fault has ended and a discarded step are never stored as transitions.
    `len(buffer)` is the number that can be sampled. Use it on the pool's thread.

    Args:
        pool: A pool from `envwire.make`, or an adapter that has one as its `pool`.
        capacity: The number of transitions to keep. It must be at least the number of envs.
        n_step: The number of steps from `obs` to `next_obs`, up to 1,000. A transition is added
            once those steps are played, or its episode has ended or been cut short.
        gamma: The discount.
        alpha: 0 for uniform sampling. Otherwise, transitions are drawn in proportion to their
            priority to this power. A new transition gets the highest priority so far.
        seed: The seed of the sampling. Random by default.

    Raises:
        UsageError: An argument is out of range, or the pool is multi-agent or has spaces of no
            fixed size.

    Examples:
        >>> import envwire
        >>> with envwire.make("pong", num_envs=2) as pool:
        ...     buffer = envwire.ReplayBuffer(pool, capacity=100_000, n_step=3)
        ...     obs, info = pool.reset()
        ...     for _ in range(10):
        ...         results = pool.step(pool.action_space.sample())
        >>> len(buffer), buffer.sample(32).next_obs.shape
        (16, (32, 4, 84, 84))
    """

    def __init__(
        self,
        pool: Pool,
        capacity: int,
        n_step: int = 1,
        gamma: float = 0.99,
        *,
        alpha: float = 0.0,
        seed: int | None = None,
    ) -> None:
        traits = _traits_of(pool)
        shape = Shape(
            capacity=checks.count("capacity", capacity, traits["envs"], 2**31 - 1),
            n_step=checks.count("n_step", n_step, 1, 1000),
            gamma=checks.number("gamma", gamma, 0, 1),
            alpha=checks.number("alpha", alpha, 0, 1),
            **traits,
        )
        seed = seed if seed is None else checks.integer("seed", seed, 0, limits.MAX_SEED)
        self._start(Transitions(shape), np.random.default_rng(seed), pool)

    def _start(self, table: Transitions, random: np.random.Generator, pool: Any) -> None:
        self._table, self._random = table, random
        shape, ends = table.shape, np.cumsum(table.shape.leaf_bytes).tolist()
        self._stack = np.arange(1 - shape.depth, 1)
        self._leaves = [  # Each leaf's bytes in a frame, its dtype and its shape.
            (slice(end - size, end), np.dtype(leaf.dtype), leaf.shape or ())
            for leaf, size, end in zip(
                spaces.leaves(shape.observation_space), shape.leaf_bytes, ends, strict=True
            )
        ]
        followers: list[Any] = [table]
        if pool is not None:
            core = getattr(pool, "pool", pool)._core
            table.follow(core)
            followers = core.episodes.followers
        # The pool must not keep a buffer's memory alive once the user has dropped the buffer.
        self._stop_following = weakref.finalize(self, followers.remove, table)

    def __len__(self) -> int:
        return min(self._table.count, self._table.shape.capacity)

    @property
    def nbytes(self) -> int:
        """The bytes that the transitions and their frames take now."""
        return self._table.frames.nbytes + self._table.rows[: len(self)].nbytes

    def sample(self, n: int, *, length: int | None = None, beta: float = 0.4) -> Sample:
        """Draw transitions, with replacement.

        Args:
            n: How many to draw.
            length: Draw sequences of this many consecutive transitions of one episode. Each begins
                at a drawn transition. `mask` shows if it ends early, with its episode or with the
                newest transition.
            beta: The exponent of the importance weights. With 1 they undo the priorities in full.

        Returns:
            The batch.

        Raises:
            UsageError: The buffer is empty, or an argument is out of range.
        """
        table, count = self._table, checks.count("n", n, 1, 1 << 24)
        steps = 1 if length is None else checks.count("length", length, 1, 1 << 16)
        if not table.count:
            raise UsageError("The replay buffer is empty. Step the pool first.")
        places, weights = np.empty((count, steps), np.int64), np.ones(count, np.float32)
        if table.priorities is None:
            places[:, 0] = self._random.random(count) * len(self)  # Faster than `integers`.
        else:
            places[:, 0] = table.priorities.draw(count, self._random)
            chances = table.priorities.weights[places[:, 0]]
            weights[:] = (chances.min() / chances) ** checks.number("beta", beta, 0, 1)
        for step in range(1, steps):
            before = places[:, step - 1]
            places[:, step] = np.where(before == NONE, NONE, table.rows["following"][before])
        return self._gather(places[:, 0] if length is None else places, weights)

    def update_priorities(self, indices: ArrayLike, priorities: ArrayLike) -> None:
        """Set the priorities of transitions, usually to their absolute errors.

        Args:
            indices: A sample's `indices`, or some of them. Those that are gone are ignored.
            priorities: A finite number of at least 0 for each.

        Raises:
            UsageError: The buffer has `alpha=0`, or the priorities do not fit.
        """
        table, numbers = self._table, selection.as_array("indices", indices)
        given = selection.as_array("priorities", priorities)
        if table.priorities is None:
            raise UsageError("This buffer samples uniformly. Make it with alpha=0.6, for example.")
        if numbers.shape != given.shape or numbers.dtype.kind not in "iu":
            raise UsageError(f"Pass integer indices, and a priority for each; got {given.shape}.")
        if given.dtype.kind not in "iuf" or not (np.isfinite(given) & (given >= 0)).all():
            raise UsageError("Priorities must be finite and at least 0. Pass absolute errors.")
        kept = (numbers >= table.count - len(self)) & (numbers < table.count)
        weights = (given[kept].astype(np.float64) + _LEAST_PRIORITY) ** table.shape.alpha
        table.priorities.set(numbers[kept] % table.shape.capacity, weights)
        table.top_weight = float(weights.max(initial=table.top_weight))

    def close(self) -> None:
        """Stop following the pool. The buffer can still be sampled and saved."""
        self._stop_following()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the buffer to a file, with its priorities and its random generator.

        Args:
            path: The file. It is replaced atomically.

        Raises:
            UsageError: The file cannot be written.
        """
        stored.write(path, self._table, self._random)

    @classmethod
    def load(cls, path: str | os.PathLike[str], pool: Pool | None = None) -> Self:
        """Read a buffer that `save` wrote. The episodes that were under way count as cut short.

        Args:
            path: The file.
            pool: The pool to follow from now on, if any. It must have the spaces, the frame stack
                and the number of envs of the saved buffer's pool.

        Returns:
            The buffer.

        Raises:
            SnapshotError: The file is damaged, or is no replay buffer.
            UsageError: The file cannot be read, or the pool does not fit.
        """
        table, random = stored.read(path)
        for name, value in ({} if pool is None else _traits_of(pool)).items():
            if (saved := getattr(table.shape, name)) != value:
                raise UsageError(
                    f"The buffer has {name}={saved}, and the pool {value}. Use the same."
                )
        buffer = cls.__new__(cls)
        buffer._start(table, random, pool)
        return buffer

    def _gather(self, places: np.ndarray, weights: np.ndarray) -> Sample:
        """Return the transitions in these rows, which are shaped (n,) or (n, steps)."""
        table, shape, mask = self._table, self._table.shape, places != NONE
        rows, newest = table.rows.take(places), table.count - 1
        numbers = newest - (newest - places) % shape.capacity
        if places.ndim > 1:
            rows[~mask], numbers[~mask] = 0, NONE
        obs, next_obs = self._observations(rows, mask)
        return Sample(
            obs=obs,
            actions=spaces.join(shape.action_space, (rows[n].copy() for n in table.action_names)),
            rewards=rows["reward"].copy(),
            next_obs=next_obs,
            discounts=rows["discount"].copy(),
            indices=numbers,
            weights=weights,
            mask=mask,
        )

    def _observations(self, rows: np.ndarray, mask: np.ndarray) -> list[Any]:
        """Decode `obs` and `next_obs` of rows that are shaped (n,) or (n, steps)."""
        shape, frames = self._table.shape, self._table.frames
        firsts, ages = rows, rows["age"]
        if rows.ndim > 1:
            firsts = rows[:, 0]
            ages = firsts["age"][:, None] + np.arange(rows.shape[1])
        # Each frame's distance from the oldest that its sample needs. Negative ones are padding.
        newest = np.multiply.outer(_OBS_AND_NEXT, rows["steps"]) + ages
        distances = newest[..., None] + self._stack
        if not shape.zero_padded:
            np.maximum(distances, 0, out=distances)
        if rows.ndim > 1:
            distances[:, ~mask] = NONE
        out = frames.read(firsts["chunk"], firsts["offset"], distances.reshape(2, len(rows), -1))
        leaves = [
            np.ascontiguousarray(out[..., part]).view(dtype).reshape(2, *rows.shape, *form)
            for part, dtype, form in self._leaves
        ]
        return [
            spaces.join(shape.observation_space, iter(each)) for each in zip(*leaves, strict=True)
        ]


def _traits_of(pool: Any) -> dict[str, Any]:
    """Return the fields of a `Shape` that come from the pool."""
    if not isinstance(pool := getattr(pool, "pool", pool), Pool):
        raise UsageTypeError(f"A ReplayBuffer follows a pool from envwire.make, not {pool!r:.80}.")
    core, observations = pool._core, pool._core.pipeline.observations
    core.guard.check_usable()
    for space in (core.engine.schema.declared_observation_space, pool.single_action_space):
        ragged.refuse(space, "A ReplayBuffer")
    return {
        "envs": pool.num_envs,
        "observation_space": observations.space,
        "action_space": pool.single_action_space,
        "depth": observations.depth,
        "zero_padded": observations.zero_padded,
    }
