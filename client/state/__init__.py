"""The client's state for each env, the stored formats, and the checks of users' arguments.

Read `env_state` first: arrays with one row per env. `records` copies one env's rows out of them.
`snapshot` and `pool_file` turn records into bytes, with the names and headers in `formats`.

`settings`, `layout` and `selection` validate the caller's input, and `type_aliases` names its
types. `rng` is each env's random number generator. `spare_history` backs up the frames that workers
overwrite during an asynchronous step.
"""
