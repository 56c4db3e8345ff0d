"""`envwire.ReplayBuffer`, a compressed store of a pool's transitions. See docs/off-policy.md.

`buffer` is the public class. `transitions` turns the pool's steps into a table of n-step
transitions, which refer to the compressed `frames`. `frame_code` is the compiled form of their
encoding. `priorities` serves prioritised sampling, and `stored` is the file format.
"""
