"""Replacing a worker that has failed.

Read `recovery`. It replays a `journal` in a process that `launcher` starts, on the server that
`placement` chooses.
"""
