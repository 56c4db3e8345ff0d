"""Pickles that a release wrote still load, and give the results that they gave there.

scripts/compat/pickles.py says what each holds, and stores those of a new release.
"""

import json
from pathlib import Path

import pytest
from compat import pickles
from compat.fingerprints import differences, fingerprint

STORED = Path(__file__).parent / "released_pickles"
FILES = sorted(STORED.glob("*/*.pickle"))


def test_each_kind_of_pickle_is_stored():
    assert {path.stem for path in FILES} == set(pickles.PICKLES)


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}-{path.stem}")
@pytest.mark.released_files
def test_released_pickle_goes_on_with_the_released_bytes(path):
    released = json.loads(path.with_suffix(".json").read_text())
    assert differences(released, fingerprint(pickles.resume(path.stem, path.parent))) == []
