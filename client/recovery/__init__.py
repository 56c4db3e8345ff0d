"""Replaces a worker that has failed, and brings its envs back to where they were.

Read `recovery` first. It keeps a `journal` for each worker: a recovery checkpoint, and the requests
since. `pace` schedules the checkpoints of Gymnasium envs. After a failure, `placement` chooses a
server, `launcher` starts a new process there, and `replay` plays the journal in it.

`packing` divides the envs among workers in the first place.
"""
