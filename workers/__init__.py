"""A worker process: it answers requests for its envs.

Read `loop` and `mailbox`, then `env_group`, then `backends`. The sockets are `listener` (ZeroMQ)
and `fd_socket`, and `binding` claims their addresses. `portable` makes an env's values sendable.
"""
