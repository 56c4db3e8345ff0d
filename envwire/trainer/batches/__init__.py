"""Shared-memory batches: a collector process steps a pool, and a consumer reads the results.

Read `consumer` (the public classes), then `collector`. The two share a ring buffer of `slots`, and
exchange small messages over a `channel`. `process` starts a collector as a child process, and
`serving` connects two processes that the user started. `scores` tracks the scores of whole games,
which in Atari can span several episodes. Only `tensors` imports torch.
"""

from envwire.trainer.batches.consumer import Batch, BatchData, Batches

__all__ = ["Batch", "BatchData", "Batches"]  # Users' pickles look here: see `envwire.moved`.
