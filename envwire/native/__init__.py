"""A small JIT compiler on top of LLVM (llvmlite). Nothing here is specific to Atari.

A "code generator" is an ordinary Python function that is called once, at compile time, with
symbolic arguments. Its arithmetic and its `with` blocks emit LLVM IR:

    def total(numbers: Value, count: Value) -> Int:
        local = Variables(sum=0)
        with loop(0, count) as index:
            local.sum += Array(numbers, c_int64)[index]
        return local.sum

    (compiled_total,) = library.load("total", version, {total: (np.ndarray, int)})

- `values`, `memory` and `codegen` are this notation: arithmetic, loads and stores, control flow.
- `jit` compiles and links the IR, and `library` makes the result callable from Python.
- `disk_cache` stores object files, under a key to which `sources` contributes a source digest.
- `threads` runs a loop of generated code on several threads.
- `settings` says whether this process can run machine code at all.
- `debugging` has the IR dump, the perf map and the bounds checks.
"""
