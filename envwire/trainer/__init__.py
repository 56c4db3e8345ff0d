"""Learning from pools. Read `training` for `envwire train`, `checkpoint_evaluation` for `eval`.

The folders are layers, and each may import those before it: `batches` and `evaluation`, which need
no torch; `runs` and `networks`; and the two learners, `ppo` and `selfplay`. `make` and its kin lie
above all of them, and are passed in.
"""
