"""From a worker's rows to an agent's observations, and from its actions to a worker's.

Read `pipeline`, the interface, then `atari`, which is made of `stack` and `stickiness` and set up
by `presets`.
"""
