"""What a training run has besides its learner.

- Its start: read `settings` with its `recipes`, `env_factory` and `plan`.
- Its files: `folder`, `checkpoint` with `checkpoint_keys`, `resume`, `logs` with TensorBoard's
  `events`, and a `progress` bar.
- Its `hardware`: devices, CUDA graphs and ranks.
"""
