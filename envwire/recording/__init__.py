"""Recordings: a pool's actions and a few states, from which its episodes are played again.

To write, read `blocks`, `recorder`, `writer` and `trial`. To read: `entries` loads a file,
`replayer` plays parts of it into the arrays of `stacks`, `playback` starts the pools for that, and
`reader` is the public interface. docs/off-policy.md#the-format describes the file.
"""
