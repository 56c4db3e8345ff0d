from ctypes import c_uint8, c_void_p

import numpy as np
import pytest

from envwire.native import library
from envwire.native.memory import Array


def weigh(array, text, address, *numbers):
    bytes_ = [Array(each, c_uint8)[1] for each in (array, text, address)]
    return sum(each * 10**place for place, each in enumerate([*bytes_, *numbers]))


def test_every_kind_of_argument_arrives_in_its_place(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (function,) = library.load("test", b"", {weigh: (np.ndarray, bytes, c_void_p, *[int] * 5)})
    data = np.array([0, 0, 1, 3], np.uint8)
    arguments = data[1:], b"\0\2", data[2:].ctypes.data, 4, np.int64(5), True, 7
    assert function(*arguments, 8) == 87_154_321
    assert function(*arguments, -1) == -2_845_679
    with pytest.raises(TypeError):
        function(*arguments)
