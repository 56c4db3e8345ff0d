"""Machine code, generated with LLVM. It knows nothing of Atari.

Read `values`, `memory` and `codegen`, which make up the notation. `jit` compiles and loads what is
written in it, and `library` makes that callable. `disk_cache` keeps compiled code, under a key from
`sources`. `settings` decides whether this process can run machine code at all.
"""
