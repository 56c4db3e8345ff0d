"""Reads and writes the state of a Python env without pickle and without running the env.

Start at `tracker`. `reader` walks the env's attributes, closures, classes and modules, and
describes each value as a tree of plain data (`trees`). `writer` makes live objects match such
trees. `scope` decides which classes and modules belong to the env, `constants` keeps large tables
out of snapshots, `generators` handles random generators, and `known_types` has the special cases
for other libraries' types.
"""
