"""The store of compressed states behaves as a dict, and maps little more than its records."""

import numpy as np

from envwire.client.planning.record_store import RecordStore

MB = 1 << 20


def mapped_bytes(store):
    return sum(len(segment.memory) for segment in store._segments.values())


def test_records_survive_any_removals_and_their_memory_follows_them():
    store, expected, random = RecordStore(), {}, np.random.default_rng(0)
    for turn in range(120):
        keys = list(range(64 * turn, 64 * turn + random.integers(1, 65)))
        sizes = [2 * MB] if turn == 7 else random.integers(1, 8000, len(keys))
        written = dict(zip(keys, map(random.bytes, sizes), strict=False))
        store.write(list(written), list(written.values()))
        expected |= written
        if turn % 10 == 9:
            removed = [key for key in expected if random.random() < turn / 125]
            store.remove([*removed, -1])
            store.shrink_index()
            expected = {key: expected[key] for key in expected.keys() - set(removed)}
            assert store.missing([*removed, *expected]) == removed
            assert list(store.read(expected)) == list(expected.values())
            assert mapped_bytes(store) <= 2 * sum(map(len, expected.values())) + 2 * MB
    store.remove(expected)
    assert (len(store), mapped_bytes(store)) == (0, 0)


def test_growth_moves_no_record():
    store = RecordStore()
    store.write([0], [b"first"])
    (first,) = store._segments.values()
    for key in range(1, 100):
        store.write([key], [bytes(100_000)])
    assert first in store._segments.values()
    assert mapped_bytes(store) <= 10 * MB
