"""Turns generated LLVM code into functions of this process, through a cache on disk."""

# mypy: disable-error-code="import-untyped"

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from envwire.native.disk_cache import cached

Writer = Callable[[Any], None]  # Writes functions into the module that it is given.
Library = Callable[[str], int]  # Gives the address of an exported function.

_engines: list[Any] = []  # Each owns the code that it has loaded.


def fingerprint(*folders: Path) -> bytes:
    """Digest the generators in these folders. Do it on import: an upgrade may come later."""
    sources = sorted(path for folder in folders for path in folder.glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).digest()


_OWN_FINGERPRINT = fingerprint(Path(__file__).parent)


def load(name: str, version: bytes, write: Writer) -> Library:
    """Return the code that `write` generates. It is compiled anew when `version` changes."""
    return link(cached(cache_name(name, version), lambda: compile_module(write)))


def cache_name(name: str, version: bytes) -> str:
    key = repr((llvmlite.__version__, _host(), _OWN_FINGERPRINT, version))
    return f"{name}-{hashlib.sha256(key.encode()).hexdigest()[:32]}"


def compile_module(write: Writer, triple: str | None = None) -> bytes:
    """Return an object file for this machine, or for the plainest one of another kind."""
    from llvmlite import ir

    machine = _machine(*(_host() if triple is None else (triple, "generic", "")))
    written = ir.Module()
    written.triple, written.data_layout = machine.triple, str(machine.target_data)
    write(written)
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
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(*_host()))
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _engines.append(engine)
    return lambda name: int(engine.get_function_address(name))


@functools.cache
def _host() -> tuple[str, str, str]:
    features = llvm.get_host_cpu_features().flatten()
    if "+avx512f" in features:  # On some processors it slows all that follows by a third.
        features += ",-avx512f"
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), features


def _machine(triple: str, cpu: str, features: str) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(triple)
    return target.create_target_machine(cpu, features, opt=2, reloc="pic", codemodel="small")
