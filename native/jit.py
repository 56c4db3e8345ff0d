"""Turns generated LLVM code into a function of this process, through a cache on disk."""

# mypy: disable-error-code="import-untyped"

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import msgpack

from envwire.native.disk_cache import cached

_OWN_SOURCES = [Path(__file__).with_name(name).read_bytes() for name in ("jit.py", "codegen.py")]
_engines: list[Any] = []  # Each owns the code that it has loaded.


def load(
    name: str,
    write: Callable[[Any], None],
    sources: Iterable[bytes],
    find: Callable[[str], int] = llvm.address_of_symbol,
) -> int:
    """Return the address of the function `name`, which `write(module)` generates.

    The code is compiled anew when `sources` change. `find` gives the addresses of its symbols.
    """
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target, cpu = llvm.Target.from_default_triple(), llvm.get_host_cpu_name()
    features = llvm.get_host_cpu_features().flatten()
    if "+avx512f" in features:  # On some processors it slows all the code that follows by a third.
        features += ",-avx512f"
    machine = target.create_target_machine(cpu, features, opt=2, jit=True)
    key = hashlib.sha256(repr((llvmlite.__version__, target.triple, cpu, features)).encode())
    for source in (*sources, *_OWN_SOURCES):
        key.update(source)
    packed = cached(
        f"{name}-{key.hexdigest()[:32]}", lambda: msgpack.packb(_compile(write, machine))
    )
    code, symbols = msgpack.unpackb(packed)
    for symbol in symbols:
        llvm.add_symbol(symbol, find(symbol))
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _engines.append(engine)
    return int(engine.get_function_address(name))


def _compile(write: Callable[[Any], None], machine: Any) -> tuple[bytes, list[str]]:
    from llvmlite import ir

    written = ir.Module()
    written.triple, written.data_layout = machine.triple, str(machine.target_data)
    write(written)
    module = llvm.parse_assembly(str(written))
    module.verify()
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1))
    passes.getModulePassManager().run(module, passes)
    symbols = [each.name for each in module.global_variables if each.is_declaration]
    return machine.emit_object(module), symbols
