"""The daemon, which hands out workers and is not on the data path.

Read `daemon`, `sessions`, then `template`, which starts each `worker_process` and keeps them in its
`process_table`. `private` is one pool's own server, with its `owner`'s logging, and `standalone` a
worker without one. The rest serve the operator: `settings`, `keygen`, `status` and `metrics`.
"""
