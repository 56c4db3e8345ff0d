"""Shared-memory batches: a collector process steps a pool, and a consumer reads the results.

The envs are split into equal groups, which step independently. A batch is one step of one group. In
this package, a slot is a place for one batch in the ring buffer, and not an env's index.

Read `consumer` (the public classes), then `collector`. The two share a ring buffer of `slots`, and
exchange small messages over a `channel`. `process` starts a collector as a child process, and
`serving` connects two processes that the user started. `scores` tracks the scores of whole games,
which in Atari can span several episodes. Only `tensors` imports torch.
"""

from envwire.trainer.batches.consumer import Batch, BatchData, Batches

# Users' pickles may name these classes by this module, so they must stay here. See `envwire.moved`.
__all__ = ["Batch", "BatchData", "Batches"]
