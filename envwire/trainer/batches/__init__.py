"""Batches in shared memory, from a collector process to a learner.

Read `consumer`, then `collector`. They share `slots` and talk over a `channel`. `process` starts a
collector as a child, and `serving` joins two processes that the user started. `scores` follows
whole games, which in Atari differ from episodes. Only `tensors` imports torch.
"""

from envwire.trainer.batches.consumer import Batch, BatchData, Batches

__all__ = ["Batch", "BatchData", "Batches"]  # Users' pickles look here: see `envwire.moved`.
