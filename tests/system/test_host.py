"""Files in memory work without the names that conda's Python lacks."""

import os
import re

import pytest
from helpers import SOURCE_FILES

from envwire.system import host
from envwire.system.memory.pages import sealed_file


def test_a_file_of_fixed_size_is_writable_and_can_neither_shrink_nor_grow():
    with open(host.memory_file("test"), "r+b", buffering=0) as file:
        assert not host.is_sealed(file.fileno())
    with open(sealed_file("test", 8), "r+b", buffering=0) as file:
        assert not os.get_inheritable(file.fileno())
        assert host.is_sealed(file.fileno())
        assert file.write(b"12345678") == 8
        for size in (7, 9):
            with pytest.raises(PermissionError):
                file.truncate(size)


def test_a_failure_is_an_os_error():
    with pytest.raises(OSError, match="Invalid argument"):
        host.memory_file("x" * 300)


def test_no_source_file_uses_pythons_own_names():
    absent = re.compile(r"os\.(memfd_create|MFD_)|fcntl\.F_(ADD_SEALS|GET_SEALS|SEAL_)")
    paths = SOURCE_FILES
    assert len(paths) > 100
    assert not [path for path in paths if absent.search(path.read_text())]
