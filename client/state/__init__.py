"""What the client knows and stores.

Read `env_state`, the arrays with a row per env, then `snapshot` and `pool_file`, their stored
forms. `settings`, `layout` and `selection` check the caller's input; `rng` is the random streams.
"""
