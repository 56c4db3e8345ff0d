"""Machine code, generated with LLVM. It knows nothing of Atari.

Read `codegen`, the notation, then `jit`, which compiles and loads through `disk_cache`.
"""
