"""The comparison behind the stored pickles and `make compat` notices each kind of difference."""

import numpy as np
import pytest
from compat.fingerprints import differences, fingerprint

ZEROS, ONES = np.zeros((2, 3), np.uint8), np.ones((2, 3), np.uint8)
RELEASED = fingerprint({"steps": [ZEROS] * 20 + [ONES], "info": {"lives": 3}})


@pytest.mark.parametrize(
    ("change", "paths"),
    [
        ({}, []),
        ({"info": {"lives": 3, "new": 0}}, []),
        ({"info": {}}, ["info.lives"]),
        ({"info": {"lives": 3.0}}, ["info.lives"]),
        ({"steps": [ZEROS] * 21}, ["steps[]"]),
        ({"steps": [ZEROS] * 20}, ["steps[]"]),
        ({"steps": [ONES] + [ZEROS] * 20}, ["steps[]"]),
        ({"steps": [ZEROS] * 20 + [ONES.view(np.int8)]}, ["steps[]"]),
        ({"steps": [ZEROS] * 20 + [ONES.reshape(3, 2)]}, ["steps[]"]),
    ],
)
def test_a_difference_is_named_by_its_path(change, paths):
    today = fingerprint({"steps": [ZEROS] * 20 + [ONES], "info": {"lives": 3}} | change)
    assert [each.partition(":")[0] for each in differences(RELEASED, today)] == paths
