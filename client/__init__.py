"""The pools, and all between them and their workers.

Read `pool`, the public face, and `build`, which puts one together. Below them, from the top down:
`stepping`, `preprocessing`, `recovery`, `transport` and `state`. `multi_agent` is the second face.
"""
