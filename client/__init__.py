"""The pools, and all between them and their workers.

Read `pool`, the public face, and `build`, which puts one together. Below them, from the top down:
`stepping`, `preprocessing`, `recovery`, `transport` and `state`. `multi_agent` is the second face.
`planning` plays on from stored states, and `xla` steps a pool from JAX, with its `fixed_results`.
"""
