"""Replacing a worker that has failed.

Read `recovery`. It replays a `journal`, on the server that `placement` chooses.
"""
