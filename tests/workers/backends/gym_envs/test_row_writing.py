import zlib

import numpy as np
import sample_envs
from gymnasium.spaces import Text
from helpers import assert_same

from envwire.protocol import ragged
from envwire.workers.backends.gym.row_writing import row_checksum


def test_the_checksum_is_the_crc_of_the_whole_row_as_texts_grow_and_shrink():
    random, fields = np.random.default_rng(0), [(16, 5000), (5024, 65536)]
    row = np.zeros(70_600, np.uint8)
    for _ in range(200):
        row[:16], row[-8:] = random.integers(256, size=16), random.integers(256, size=8)
        for start, size in fields:
            text = "x" * random.choice([0, 5, 1010, 1024, 4980])
            ragged.write(row[start : start + size], Text(5000), text)
            assert ragged.read(Text(5000), row[None, start : start + size]) == (text,)
        assert row_checksum(row.data, fields) == zlib.crc32(row)


def test_texts_that_grow_and_shrink_leave_no_trace_in_results_or_snapshots(make):
    ways = [{"preprocess_at": "client"}, {}, {"transport": "zmq"}]
    pools = [make(sample_envs.Chatty, 2, seed=0, address=None, **way) for way in ways]
    for step in range(30):
        results = [pool.step([0, 1]) if step else pool.reset() for pool in pools]
        expected, *others = zip(
            results, (dict(p.clone_state()[0]._record) for p in pools), strict=True
        )
        for result in others:
            assert_same(result, expected)
