"""A worker process: it answers requests for its envs.

Read `loop`, then `env_group`, then `backends`. The sockets are `listener` (ZeroMQ), `fd_socket`
and `direct`, and `binding` claims their addresses. `portable` makes an env's values sendable.
"""
