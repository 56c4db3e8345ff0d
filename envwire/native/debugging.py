"""Tools for inspecting generated code. docs/contributing.md shows their use.

Each tool is switched on by an environment variable:

- `ENVWIRE_DUMP_IR=FOLDER` writes the LLVM IR of each module. `jit.object_file` does the writing.
- `ENVWIRE_PERF_MAP=1` tells Linux's `perf` the names of the generated functions.
- `ENVWIRE_CHECK_BOUNDS=1` makes generated code abort on an array index that is out of range.
"""

# mypy: disable-error-code="import-untyped"

from __future__ import annotations

import os
import struct
import traceback
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from envwire.native.values import BYTE, POINTER, WORD, Int, current_builder, raw

_ELF_SYMBOL = struct.Struct("<IBBHQQ")  # Elf64_Sym: name, info, other, section, offset, size.
_STT_FUNC, _STB_GLOBAL = 2, 1  # The low and the high four bits of an exported function's `info`.


def write_perf_map(object_file: bytes, address_of: Callable[[str], int]) -> None:
    """List a linked ELF file's functions in /tmp/perf-PID.map, now and in each forked child."""
    sections = {s.name(): s.data() for s in llvm.ObjectFileRef.from_data(object_file).sections()}
    functions, text_address = [], 0
    for name_at, info, _, _, offset, size in _ELF_SYMBOL.iter_unpack(sections[b".symtab"]):
        if info & 15 == _STT_FUNC:
            name = sections[b".strtab"][name_at:].partition(b"\0")[0].decode()
            functions.append((offset, size, name))
            if info >> 4 == _STB_GLOBAL:  # LLVM only knows the addresses of exported functions.
                text_address = address_of(name) - offset

    def append() -> None:
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW
        with open(os.open(f"/tmp/perf-{os.getpid()}.map", flags, 0o600), "w") as file:
            file.writelines(f"{text_address + at:x} {n:x} {name}\n" for at, n, name in functions)

    append()
    os.register_at_fork(after_in_child=append)  # Workers inherit the code, under a new pid.


def emit_bounds_check(index: Int, last_valid: int) -> None:
    """Emit a check that `0 <= index <= last_valid`. Its message names the generator's line."""
    builder = current_builder.get()
    stack = traceback.walk_stack(None)
    frame, line = next(each for each in stack if each[0].f_globals["__package__"] != __package__)
    text = f"{frame.f_code.co_filename}:{line}: index %ld is outside 0..%ld\n\0"
    content = ir.ArrayType(BYTE, len(text.encode()))(bytearray(text.encode()))
    module = builder.module
    message = ir.GlobalVariable(module, content.type, module.get_unique_name("message"))
    message.initializer, message.global_constant = content, True
    message.linkage, message.type = "private", POINTER
    # The check is a call, not a branch, so the caller has the same basic blocks as without it.
    check = module.globals.get("check_bounds") or _define_check_bounds(module)
    builder.call(check, [raw(index), raw(last_valid), message])


def _define_check_bounds(module: Any) -> Any:
    """Define `check_bounds(index, last_valid, message)`, which prints to stderr and aborts."""
    void, c_int = ir.VoidType(), ir.IntType(32)
    dprintf = ir.Function(module, ir.FunctionType(c_int, [c_int, POINTER], True), "dprintf")
    abort = ir.Function(module, ir.FunctionType(void, []), "abort")
    check = ir.Function(module, ir.FunctionType(void, [WORD, WORD, POINTER]), "check_bounds")
    check.linkage = "internal"
    index, last, message = check.args
    builder = ir.IRBuilder(check.append_basic_block())
    below, above = builder.icmp_signed("<", index, WORD(0)), builder.icmp_signed(">", index, last)
    with builder.if_then(builder.or_(below, above)):
        builder.call(dprintf, [c_int(2), message, index, last])
        builder.call(abort, [])
    builder.ret_void()
    return check
