"""What the client and the workers share for the compiled stepper. docs/step-path.md explains it.

Read `tasks`, which say what an env is to do, and `mailbox`, the memory in which tasks and results
lie. `stacking` takes an observation from there to a batch of the `ring`. `infos` and
`state_buffers` are the formats of the other two things that a mailbox holds.

The files whose names end in `code` generate machine code: for the client, for a worker, for the
relay thread that receives a remote worker's rows, and `shared_code` for more than one of these.
`deltas` serves the reference stepper over TCP.
"""
