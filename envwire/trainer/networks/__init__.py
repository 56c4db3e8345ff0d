"""The neural networks.

Read `agent` first. It combines one of the `encoders` with one of the `heads`, and can normalise by
running `moments`. `weights` copies tensors to and from a training checkpoint, and `policy` plays a
saved agent.
"""
