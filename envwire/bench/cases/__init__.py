"""The benchmark's sections. `throughput` is the main one.

Each `measure...` function takes the `Runner`, runs one section, and returns its figures as a
`Section`.
"""
