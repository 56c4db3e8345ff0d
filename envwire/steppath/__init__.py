"""What clients and workers share to make a step quick. Messages can do all of it, more slowly.

Read `tasks`, what an env is to do, and `mailbox`, where a worker finds them. `stacking` takes
its observation on to a batch of the `ring`. `client_code` and `worker_code` are each side's
compiled part. `deltas` serves TCP.
"""
