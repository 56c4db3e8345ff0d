"""Runs any Gymnasium env in a worker, and takes snapshots of it.

Read `backend`, then `snapshots`. A snapshot has two parts: the env's plain data, which the package
`state` reads and writes, and an `episode_log`, which is replayed to rebuild all other state.
`row_writing` stores observations, and `format1` restores the snapshots of version 0.1.
"""
