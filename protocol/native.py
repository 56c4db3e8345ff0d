"""Turns generated LLVM code into a function of this process, through a cache on disk."""

# mypy: disable-error-code="import-untyped"

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import llvmlite
import llvmlite.binding as llvm
import msgpack

_engines: list[Any] = []  # Each owns the code that it has loaded.


def load(
    name: str,
    write: Callable[[Any], None],
    sources: Iterable[Path],
    find: Callable[[str], int] = llvm.address_of_symbol,
) -> int:
    """Return the address of the function `name`, which `write(module)` generates.

    The code is compiled anew when `sources` change. `find` gives the addresses of its symbols.
    """
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # On some processors AVX-512 slows all the code that follows it by a third.
    features = llvm.get_host_cpu_features().flatten() + ",-avx512f"
    target = llvm.Target.from_default_triple()
    cpu = llvm.get_host_cpu_name()
    machine = target.create_target_machine(cpu, features, opt=2, jit=True)
    key = hashlib.sha256(repr((llvmlite.__version__, target.triple, cpu, features)).encode())
    for source in (*sources, Path(__file__), Path(__file__).with_name("codegen.py")):
        key.update(source.read_bytes())

    with _cache_file(f"{name}-{key.hexdigest()[:32]}") as file:
        stored = file.read() if file else b""
        digest, packed = stored[:32], stored[32:]
        if hashlib.sha256(packed).digest() != digest:
            packed = msgpack.packb(_compile(write, machine))
            if file:
                with contextlib.suppress(OSError):  # A full disk costs only time.
                    file.truncate(0)
                    file.write(hashlib.sha256(packed).digest() + packed)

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


def cache_folder() -> Path | None:
    """Return the folder, if it can be made and is ours alone: we run what is in it."""
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "envwire"
        folder.mkdir(0o700, parents=True, exist_ok=True)
        found = folder.stat()
    except (OSError, RuntimeError):  # RuntimeError: there is no home.
        return None
    return folder if found.st_uid == os.getuid() and not found.st_mode & 0o022 else None


@contextlib.contextmanager
def _cache_file(name: str) -> Iterator[IO[bytes] | None]:
    """Yield the file, locked so that one process compiles for all; None if none is to be had."""
    with contextlib.ExitStack() as stack:
        file: IO[bytes] | None = None
        if folder := cache_folder():
            with contextlib.suppress(OSError):
                file = stack.enter_context((folder / name).open("a+b", buffering=0))
                file.seek(0)
                fcntl.flock(file, fcntl.LOCK_EX)
        yield file
