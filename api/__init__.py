"""An environment server for reinforcement learning."""
