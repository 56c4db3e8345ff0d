"""The server, which starts and ends workers for clients. Steps do not pass through it.

Read:
- `daemon`: the request loop.
- `sessions`: which client has which workers.
- `template`: the child process that forks workers. It tracks them in a `process_table`, and each
  worker runs `worker_process`.
- `private`: the server that a pool starts for itself. `owner` forwards the envs' log records to
  the pool's process.
- `standalone`: a single worker without a server.
- `settings`, `keygen`, `status` and `metrics`: tools for a daemon's operator.
"""
