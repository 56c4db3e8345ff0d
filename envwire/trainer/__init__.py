"""Training and evaluation. Start at `training` for `envwire train`.

`checkpoint_evaluation` implements `envwire eval`. The folders are layers, listed here from the
lowest to the highest. Each layer may import the lower ones:

- `batches` and `evaluation`: shared-memory batches, and playing whole games. Neither needs torch.
- `runs` and `networks`: a training run's settings, files and devices, and the models.
- `ppo` and `selfplay`: the two learners.

`envwire.make` is in a still higher layer, which this package may not import. So the trainer
receives the env constructors as an `EnvFactory`.
"""
