"""The client's connections to servers and workers.

Read:
- `worker_handle`: the state of one worker, and its pending `requests`. `schema` validates what the
  worker says of its envs.
- `poller`: waits for all workers at once, on one `router_socket`.
- `mailboxes` and `memory`: shared memory with workers on this host.
- `servers`: asks a server for workers, over a blocking `connection`.
- `faults`: failures as data.
"""
