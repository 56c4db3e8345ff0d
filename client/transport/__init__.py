"""Talking to servers and workers.

Read `worker_handle`, one worker's states and `requests`, then `poller`, which waits for all of
them on a `router_socket`. `mailboxes` carry steps on this host. `servers` leases workers, over a
`connection`.
"""
