"""What the client knows and stores.

Read `env_state`, the arrays with a row per env, and its `records`. `snapshot` and `pool_file` store
these in the `formats`. `settings`, `layout` and `selection` check the caller's input; `rng` is the
random streams. `spare_history` keeps what workers overwrite during a step that was sent.
"""
