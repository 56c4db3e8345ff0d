"""Replacing a worker that has failed.

Read `recovery`. It has a `journal` of each worker, with checkpoints at a `pace`, for a `replay` in
a process that `launcher` starts on the server that `placement` chooses.
"""
