"""The sections about recordings and the replay buffer."""
