"""The daemon, which hands out workers and is not on the data path.

Read `daemon`, `sessions`, then `template`, which forks. `private` is one pool's own server, and
`standalone` a worker without one. The rest serve the operator: `settings`, `keygen`, `status` and
`metrics`.
"""
