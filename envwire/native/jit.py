"""Turns generated LLVM code into functions of this process, through a cache on disk."""

# mypy: disable-error-code="import-untyped"

from __future__ import annotations

import functools
import hashlib
import sys
from collections.abc import Callable
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from envwire.native.disk_cache import cached

Writer = Callable[[Any], None]  # Writes functions into the module that it is given.
Library = Callable[[str], int]  # Gives the address of an exported function.

_engines: list[Any] = []  # Each owns the code that it has loaded.


def load(name: str, version: bytes, write: Writer) -> Library:
    """Return the code that `write` generates. It is compiled anew when `version` changes.

    `version` comes from `sources.fingerprint`.
    """
    return link(cached(cache_name(name, version), lambda: compile_module(write)))


def cache_name(name: str, version: bytes) -> str:
    """Return the cache key. Python's build is in it, as `library` reads Python's objects."""
    python = sys.implementation.cache_tag, sys.abiflags
    key = repr((llvmlite.__version__, python, _host(), version))
    return f"{name}-{hashlib.sha256(key.encode()).hexdigest()[:32]}"


def compile_module(write: Writer, triple: str | None = None) -> bytes:
    """Return an object file for this machine, or for the plainest one of another kind."""
    from llvmlite import ir

    machine = _machine(*(_host() if triple is None else (triple, "generic", "")))
    written = ir.Module()
    written.triple, written.data_layout = machine.triple, str(machine.target_data)
    write(written)
    # On x86-64, `link` puts the address of memcpy in a writable table (the GOT), but reserves a
    # writable page only if the module has writable data. Without that page, it aborts.
    writable = ir.GlobalVariable(written, ir.IntType(8), "writable")
    writable.initializer, writable.linkage = writable.value_type(1), "internal"
    module = llvm.parse_assembly(str(written))
    module.verify()
    passes = llvm.create_new_module_pass_manager()  # LLVM's -O1 takes twice as long, to gain 2%.
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_tail_call_elimination_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return bytes(machine.emit_object(module))


def link(code: bytes) -> Library:
    """Load an object file from `compile_module` into this process."""
    # llvmlite's memory manager maps code and constants as one block. LLVM's own maps them apart,
    # and aborts the process if a buffer of over 2 GB lies between them.
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(*_host()), use_lmm=True)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _engines.append(engine)
    return lambda name: int(engine.get_function_address(name))


@functools.cache
def _host() -> tuple[str, str, str]:
    """Return this machine's target triple, processor and the features that the code may use."""
    triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features().flatten()
    if "+avx512f" in features:  # On some processors it slows all that follows by a third.
        features += ",-avx512f"
    if triple.startswith(("aarch64", "arm64")):
        # LLVM infers SVE from the processor's name, even where a virtual machine has disabled it.
        features = f"{features},-sve".lstrip(",")
    return triple, llvm.get_host_cpu_name(), features


def _machine(triple: str, cpu: str, features: str) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(triple)
    # On Apple Silicon a direct call reaches 128 MB, and LLVM makes no stub for a more distant libc.
    # Elsewhere it does, and the large code model would cost the console up to 8%.
    model = "large" if "apple" in triple else "small"
    return target.create_target_machine(cpu, features, opt=2, reloc="pic", codemodel=model)
