"""Recordings: a pool's actions and a few states, from which its episodes are played again.

`recorder` writes a file in the format of `blocks`. `entries` loads one, `replayer` plays it, and
`reader` is the public interface to both. docs/off-policy.md#the-format describes the file.
"""
