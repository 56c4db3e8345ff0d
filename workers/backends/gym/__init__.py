"""Runs any Gymnasium env in a worker, and takes snapshots of it.

Read `backend`, then `snapshots`. A snapshot is the env's plain state (the folder `state`) and an
`episode_log`, whose replay rebuilds the rest. `format1` restores the snapshots of version 0.1.
"""
