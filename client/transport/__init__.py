"""The client's connections to servers and workers.

Read:
- `worker_handle`: the state of one worker, and its pending `requests`. `schema` validates what the
  worker says of its envs.
- `poller`: waits for all workers at once, on one `router_socket`.
- `mailboxes`: the queues of tasks. `memory` shares them with workers on this host, and a `relay`
  thread fills them for the others.
- `servers`: asks a server for workers, over a blocking `connection`.
- `closing`: lets the envs close.
- `faults`: failures as data.
"""
