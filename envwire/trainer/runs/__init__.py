"""The parts of a training run other than the learning itself.

- Configuration: `settings`, `recipes`, `env_factory`, and the resulting `plan`.
- Files: the run's `folder`, its `checkpoint` with `checkpoint_keys` and the rules to `resume` it,
  and its `logs` with TensorBoard `events`.
- Display: the `progress` bar.
- `hardware`: devices, CUDA graphs, and data-parallel ranks.
"""
