"""Compiles generated LLVM IR to object files, and links those into the running process."""

# mypy: disable-error-code="import-untyped"

from __future__ import annotations

import functools
import hashlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
from llvmlite import ir

from envwire.native.debugging import write_perf_map
from envwire.native.disk_cache import cached
from envwire.native.settings import is_set

Writer = Callable[[Any], None]  # Emits functions into the llvmlite `ir.Module` that it is given.
SymbolLookup = Callable[[str], int]  # Returns the address of an exported function, by its name.

_engines: list[Any] = []  # Freeing an execution engine would unmap the code that it has linked.


def object_file(name: str, version: bytes, write: Writer) -> bytes:
    """Return the compiled form of the code that `write` emits, from the disk cache if possible.

    `version` is a `sources.fingerprint`: when it changes, the code is compiled again.
    """
    if folder := os.environ.get("ENVWIRE_DUMP_IR"):
        Path(folder).mkdir(parents=True, exist_ok=True)
        Path(folder, f"{name}.ll").write_text(str(_optimized_ir(write, _machine(*_host()))))
    return cached(cache_name(name, version), lambda: compile_module(write))


def cache_name(name: str, version: bytes) -> str:
    """Return the cache key: a file name that covers all that the machine code depends on."""
    python = sys.implementation.cache_tag, sys.abiflags  # `library` relies on object layouts.
    key = repr((llvmlite.__version__, python, _host(), is_set("ENVWIRE_CHECK_BOUNDS"), version))
    return f"{name}-{hashlib.sha256(key.encode()).hexdigest()[:32]}"


def compile_module(write: Writer, triple: str | None = None) -> bytes:
    """Compile an object file for this CPU, or for a generic CPU of another target `triple`."""
    machine = _machine(*(_host() if triple is None else (triple, "generic", "")))
    return bytes(machine.emit_object(_optimized_ir(write, machine)))


def _optimized_ir(write: Writer, machine: Any) -> Any:
    written = ir.Module()
    written.triple, written.data_layout = machine.triple, str(machine.target_data)
    write(written)
    # On x86-64, `link` puts the address of memcpy in a writable table (the GOT), but reserves a
    # writable page only if the module has writable data. Without that page LLVM aborts, so we add
    # one writable byte.
    writable = ir.GlobalVariable(written, ir.IntType(8), "writable")
    writable.initializer, writable.linkage = writable.value_type(1), "internal"
    module = llvm.parse_assembly(str(written))
    module.verify()
    # Only four passes: LLVM's full -O1 takes twice as long to compile, for code that is 2% faster.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_tail_call_elimination_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


def link(code: bytes) -> SymbolLookup:
    """Load an object file into this process permanently. Return a lookup of its functions."""
    # `use_lmm` selects llvmlite's memory manager, which maps code and constants as one block.
    # LLVM's default maps them apart, and aborts if a buffer of over 2 GB ends up between them.
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(*_host()), use_lmm=True)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _engines.append(engine)
    address_of: SymbolLookup = engine.get_function_address
    if is_set("ENVWIRE_PERF_MAP") and sys.platform == "linux":
        write_perf_map(code, address_of)
    return address_of


@functools.cache
def _host() -> tuple[str, str, str]:
    """Return this machine's target triple, processor and the features that the code may use."""
    triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features().flatten()
    # On Xeons before Ice Lake, which lack VBMI2, AVX-512 slows the code after it by a third.
    if "+avx512f" in features and "+avx512vbmi2" not in features:
        features += ",-avx512f"
    if triple.startswith(("aarch64", "arm64")):
        # LLVM infers SVE from the processor's name, even where a virtual machine has disabled it.
        features = f"{features},-sve".lstrip(",")
    return triple, llvm.get_host_cpu_name(), features


def _machine(triple: str, cpu: str, features: str) -> Any:
    """Return LLVM's `TargetMachine` for this target."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(triple)
    # On Apple Silicon a direct call reaches only 128 MB, and LLVM adds no stub if libc is further
    # away, so we need the large code model. Elsewhere that would slow the console by up to 8%.
    model = "large" if "apple" in triple else "small"
    return target.create_target_machine(cpu, features, opt=2, reloc="pic", codemodel=model)
