"""Links all generated modules in awkward memory layouts. LLVM aborts if it cannot."""

import ctypes
import importlib
import mmap
import sys

import llvmlite.binding as llvm
import numpy as np

from envwire.native import jit, library
from envwire.native.memory import constant_array, memcpy

MODULES = (
    "atari.console.core",
    "atari.pixels.kernel",
    "client.preprocessing.compiled_pipeline",
    "steppath.client_code",
    "native.threads",
    "steppath.relay_code",
    "steppath.worker_code",
)
APPLE_SILICON = ("arm64-apple-darwin24.0.0", "apple-m1", "")


def load_modules():
    """Return each module's object file and writer, by its name in the cache."""
    found, object_file = {}, jit.object_file

    def note(name, version, write):
        found[name] = object_file(name, version, write), write
        return found[name][0]

    jit.object_file = note
    for name in MODULES:
        importlib.import_module(f"envwire.{name}")
    jit.object_file = object_file
    assert len(found) == len(MODULES)
    return found


def copy_text(target, count):
    """Uses both a constant and libc."""
    memcpy(target, constant_array("text", b"envwire").address, count)


def write_probe(module):
    library.write({copy_text: (ctypes.c_void_p, int)}, module)


def run_probe(code):
    kind = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.c_int64)
    kind(jit.link(code)("copy_text"))(target := ctypes.create_string_buffer(8), 7)
    assert target.value == b"envwire"


def address_of(mapping):
    return np.frombuffer(mapping, np.uint8).ctypes.data


def reserve(size):
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE, mmap.PROT_READ)  # Takes no memory.


def fill_gaps_above(buffer):
    """Linux hands out the highest gap that fits, so the next mapping will lie below the buffer."""
    fillers = []
    for size in (mmap.PAGESIZE << shift for shift in range(18, -1, -1)):
        while address_of(filler := reserve(size)) > address_of(buffer):
            fillers.append(filler)
    return fillers


def large_buffer(modules):
    """Link with only a few free pages on one side of a 7 GB buffer, and the rest on the other."""
    probe = jit.compile_module(write_probe)
    cases = [(run_probe, probe), *((jit.link, code) for code, _ in modules.values())]
    trials = [(reserve(n * mmap.PAGESIZE), *case) for n in (1, 2, 3, 12, 20) for case in cases]
    buffer, fillers = reserve(7 << 30), []
    for gap, link, code in trials:
        fillers += fill_gaps_above(buffer)
        gap.close()
        link(code)


def distant_libc(modules):
    """Link for Apple Silicon, with libc 400 MB from where the code will lie."""
    jit._host = lambda: APPLE_SILICON
    for symbol in ("_memcpy", "_memmove", "_memset", "_bzero"):
        llvm.add_symbol(symbol, address_of(reserve(1 << 16)) + (400 << 20))
    for write in (write_probe, modules["mailbox-client"][1], modules["mailbox-worker"][1]):
        code = jit.compile_module(write)
        assert b"_memcpy" in code
        jit.link(code)


if __name__ == "__main__":
    if sys.argv[1:] == ["jax"]:
        import jax  # It brings an LLVM of its own, and maps code with that.

        assert jax.jit(lambda x: x + 1)(1) == 2
    modules = load_modules()
    large_buffer(modules)
    distant_libc(modules)
    print("linked")
