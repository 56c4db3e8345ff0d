"""What the client knows and stores.

Read `env_state` with its `records`, the arrays with a row per env, then `snapshot` and `pool_file`, which store them
in the `formats`. `settings`, `layout` and `selection` check the caller's input; `rng` is the random
streams.
"""
