"""The worker: a process that hosts envs and answers one pool's requests for them.

Read:
- `loop`: receives requests and sends replies.
- `mailbox`: receives steps through shared memory instead, from a client on this host.
- `env_group`: carries out requests on the envs. `branching` does so for planners.
- `backends`: one class for each kind of env.
- `listener`, `fd_socket` and `binding`: the ZeroMQ socket, the socket for file descriptors, and
  binding their addresses.
- `standby` and `kept_files`: recovery after a crash.
- `sendable`: makes an env's infos and attributes fit the protocol.
"""
