"""Machine code, generated with LLVM. It knows nothing of Atari.

Read `values`, `memory` and `codegen`, which make up the notation. `jit` compiles and loads what is
written in it, through `disk_cache`, and `library` makes that callable.
"""
