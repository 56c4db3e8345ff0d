"""Batches in shared memory, from a collector process to a learner.

Read `consumer`, then `collector`. They share a `ring` and talk over a `channel`.
"""
