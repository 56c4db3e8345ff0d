import numpy as np
import pytest

from envwire.client.state.env_state import EnvState


@pytest.mark.parametrize("count", [1, 3, 70])
@pytest.mark.parametrize("actions", [0, 5, 400, 4000])  # The masks crowd others out, or lie apart.
def test_a_record_holds_one_envs_row_of_every_array_and_puts_it_in_any_other(count, actions):
    state, random = EnvState([0] * count), np.random.default_rng(0)
    state.add_history({"obs0": ((), np.int64)})
    state.add("mask", (actions,))
    state.records([0])
    state.add("action_meta", (7, 3))
    state.add("lives")
    for array in state.arrays.values():
        array[...] = random.integers(2 if array.dtype == bool else 100, size=array.shape)
    before = {name: array.copy() for name, array in state.arrays.items()}
    sources, targets = (random.permutation(count)[: count // 2 + 1].tolist() for _ in range(2))
    records = state.records(sources)
    for array in state.arrays.values():
        array[...] = 0
    state.put(targets, records)
    for name, array in before.items():
        assert np.array_equal([record[name] for record in records], array[sources])
        assert all(state.fits(name, record[name]) for record in records)
        expected = np.zeros_like(array)
        expected[targets] = array[sources]
        assert np.array_equal(state.arrays[name], expected)
