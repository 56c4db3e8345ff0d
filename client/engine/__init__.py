"""Carries requests and tasks to a pool's workers, and keeps what comes back.

Read `engine`. It puts the rows in its `latest_rows`, through `row_copier` if they came in a
message, and the envs' infos in `latest_infos`. `blobs` fetches and restores the workers' states,
and the `balancer` moves envs between workers.
"""
