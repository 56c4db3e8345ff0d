"""One back end for each kind of env.

Read `base`, the interface, with the `formats` of its rows and `actions`. Then `catalog`, which
builds a back end if the operator's `permissions` admit it; `names` and `seat_names` read what
people type. The kinds are `console` (for `atari` and `mock`) with its compiled twin
`console_backend`, `gym` (also for `weiss`) and `seats`.

A new kind of env is a subclass of `Backend` and an entry in `catalog.BUILDERS`.
"""
