"""Cheaper forms of a step's messages, which both sides may do without.

`repeats` skips the codec, `briefs` and `stream` serve direct lines, and `deltas` serves TCP.
"""
