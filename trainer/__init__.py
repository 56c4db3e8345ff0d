"""Learning from pools. `batches` and `evaluation` need no torch.

`networks` and `runs` serve the two learners, `ppo` and `selfplay`.
"""
