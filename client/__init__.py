"""The client: the two pools, and everything between them and their workers.

Read `pool`, the public interface, and `build`, which assembles a pool. The layers below are, from
the top down: `stepping`, `engine`, `preprocessing`, `recovery`, `transport` and `state`.
`multi_agent` is a second interface on the same layers.

`planning` implements `Pool.branch`. `xla` and `fixed_results` let JAX step a pool. `shared_batches`
lets the trainer's collector step into shared memory. `machine_code` reports fallbacks to slower
code, and `inspection` shows the workers to tests.
"""
