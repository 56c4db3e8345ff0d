"""Training and evaluation. Start at `training` for `envwire train`.

`checkpoint_evaluation` implements `envwire eval`. The folders are layers, and each may import the
layers above it in this list:

- `batches` and `evaluation`: shared-memory batches, and playing whole games. Neither needs torch.
- `runs` and `networks`: a training run's settings, files and devices, and the models.
- `ppo` and `selfplay`: the two learners.

This package may not import `envwire.make`, so it receives the env constructors as an `EnvFactory`.
"""
