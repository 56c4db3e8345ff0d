"""The IR dump, the perf map and the bounds checks. None of them may affect the normal cache."""

import itertools
import signal
import sys
from pathlib import Path

import pytest
from daemon_tools import python

SCRIPT = """
import ctypes, os, resource, sys
from envwire.native import library
from envwire.native.codegen import subroutine
from envwire.native.memory import constant_array, stack_array

class Record(ctypes.Structure):
    _fields_ = [("items", ctypes.c_uint8 * 4), ("after", ctypes.c_uint8)]

@subroutine
def item(record, index):
    return record.items[index]

def field(record, index):
    return item(record, index) + 1

def constant(record, index):
    return constant_array("table", bytes(8), ctypes.c_uint16)[index]

def vector(record, index):
    stack_array(ctypes.c_uint8, 8).store_vector(index, record.items.load_vector(0, 4))

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
exports = {each: (Record, int) for each in (field, constant, vector)}
field, constant, vector = library.load("sample", b"", exports)
record = Record((1, 2, 3, 4), 5)
at = ctypes.addressof(record)
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def run(code, **variables):
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, str(value))
            return python("-c", SCRIPT + code)

    return run


def test_the_ir_is_dumped_even_if_the_cache_is_warm(run, tmp_path):
    assert run("print(field(at, 0))").stdout == "2\n"
    cache = {path: path.read_bytes() for path in (tmp_path / "envwire").iterdir()}
    assert run("print(field(at, 0))", ENVWIRE_DUMP_IR=tmp_path / "ir").stdout == "2\n"
    assert "define i64 @field(" in (tmp_path / "ir/sample.ll").read_text()
    assert cache == {path: path.read_bytes() for path in (tmp_path / "envwire").iterdir()}


def test_checked_and_unchecked_code_are_cached_apart(run):
    past_the_end = "print(field(at, 4))"
    for _ in range(2):
        checked = run(past_the_end, ENVWIRE_CHECK_BOUNDS=1)
        assert checked.returncode == -signal.SIGABRT
        assert checked.stderr == "<string>:12: index 4 is outside 0..3\n"
        assert run(past_the_end).stdout == "6\n"


def test_bounds_checks_stop_exactly_the_accesses_outside_an_array(run):
    code = """
for function in (field, constant, vector):
    def survives(index):
        if not (pid := os.fork()):
            os._exit(0 * function(at, index))
        return os.waitpid(pid, 0)[1] == 0
    print(*filter(survives, range(-1, 6)))
"""
    done = run(code, ENVWIRE_CHECK_BOUNDS=1)
    assert done.stdout.splitlines() == ["0 1 2 3", "0 1 2 3", "0 1 2 3 4"]


@pytest.mark.parametrize("platform", ["linux"] * (sys.platform == "linux"))
def test_the_perf_map_has_every_function_in_forks_too(run, platform):
    code = """
if os.fork():
    os.wait()
print(os.getpid(), library.jit._engines[0].get_function_address("constant"))
"""
    lines = run(code, ENVWIRE_PERF_MAP=1).stdout.splitlines()
    assert len(lines) == 2
    for pid, address in map(str.split, lines):
        path = Path(f"/tmp/perf-{pid}.map")
        rows = [line.split() for line in path.read_text().splitlines()]
        path.unlink()
        spans = {name: (int(start, 16), int(size, 16)) for start, size, name in rows}
        assert set(spans) == {"field", "constant", "vector", "__main__.item", "_trampoline"}
        assert spans["constant"][0] == int(address)
        ordered = sorted(spans.values())
        for (start, size), (following, _) in itertools.pairwise(ordered):
            assert start < start + size <= following
