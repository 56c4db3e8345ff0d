"""Measures envwire beside its peers.

A section is a function from a `Lineup` to a `Section` of figures, listed in `run.SECTIONS`. It
times its cases with `slices.interleave`, and `figures` turns the slices into rates and ratios.
A contender is an entry of `contenders.CONTENDERS`, and plays in a process of its own. The report
prints whatever the sections return.
"""
