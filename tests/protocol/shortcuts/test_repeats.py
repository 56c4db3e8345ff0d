"""The shortcut for repeated steps must be the codec, only faster."""

import numpy as np
from helpers import assert_same
from hypothesis import given
from hypothesis import strategies as st

from envwire.protocol import codec
from envwire.protocol import messages as m
from envwire.protocol.shortcuts.repeats import Repeats

FORMS = [
    lambda n: m.Step(envs=[0, 1], actions=[np.full((2, 4), n, np.uint8)]),
    lambda n: m.Step(envs=[0, 2], actions=[np.full((2, 4), n, np.uint8)]),
    lambda n: m.Step(envs=[0, 1], actions=[np.full(2, n, np.int32)]),
    lambda n: m.Step(envs=[0], actions=[np.full((1, 600), n, np.uint8)]),
    lambda n: m.Step(envs=[0], actions=[np.full(1, n), np.full(1, n)]),
    lambda n: m.Result(),
    lambda n: m.Result(infos=[{"n": n}]),
    lambda n: m.Ping(),
]
runs = st.tuples(st.sampled_from(FORMS), st.integers(1, 5), st.integers(0, 1), st.integers(0, 1))


@given(st.sampled_from([0, 120, 250, 65530, 2**32 - 5]), st.lists(runs, max_size=8))
def test_repeats_give_the_codecs_bytes_and_messages(id, runs):
    outgoing, incoming, token = Repeats(), Repeats(), b"\xa2id\x00"
    for form, count, generation, gap in runs:
        id += gap
        for n in range(count):
            id += 1
            frames = outgoing.encode(form(n), id, token, generation)
            assert frames == codec.encode(form(n), id, token, generation)
            assert_same(codec.encode(*incoming.decode(frames)), frames)


def test_a_repeated_step_needs_no_codec(monkeypatch):
    outgoing, incoming = Repeats(), Repeats()
    for id in range(1, 5):
        if id == 3:
            monkeypatch.setattr("envwire.protocol.shortcuts.repeats.codec.encode", None)
            monkeypatch.setattr("envwire.protocol.shortcuts.repeats.codec.decode", None)
        envelope = incoming.decode(outgoing.encode(FORMS[0](id), id, b"t", 0))
        assert (envelope.id, envelope.message.actions[0][1, 3]) == (id, id)
