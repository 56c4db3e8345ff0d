"""Helpers for child processes.

`children` exits a child cleanly. `pickles` serializes objects between a pool and its private
server. `linux_forking`, which works only on Linux, checks whether a worker can be forked safely.
"""
