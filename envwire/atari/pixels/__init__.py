"""Two screens become one frame.

Read `reducer`, the definition in numpy, and `plan`, its tables. `code` writes the compiled twin,
which `kernel` runs on the structs in `layout`.
"""
