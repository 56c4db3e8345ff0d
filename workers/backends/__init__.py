"""One back end for each kind of env.

Read `base`, the interface, then `catalog`, which builds a back end from the `names` that a client
sends. The kinds are `console` (Atari, and `mock`), `gym` (and `weiss`) and `seats`.
"""
