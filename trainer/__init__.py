"""Shared-memory batches and PPO."""
