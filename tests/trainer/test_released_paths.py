"""Users' pickles name the modules in which the release had these classes and functions."""

import pickle

import pytest

import envwire
from envwire.moved import MOVED

RELEASED = {
    "envwire.collecting": ["attach_batches", "open_batches", "serve_batches"],
    "envwire.evaluation": ["Evaluation", "evaluate"],
    "envwire.trainer.batches": ["Batch", "BatchData", "Batches"],
}


@pytest.mark.parametrize("module", RELEASED)
@pytest.mark.released_files
def test_a_pickle_finds_each_name_at_its_released_path(module):
    assert module in MOVED
    for name in RELEASED[module]:
        assert pickle.loads(f"c{module}\n{name}\n.".encode()) is getattr(envwire, name)
