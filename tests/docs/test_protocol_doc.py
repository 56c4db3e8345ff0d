"""docs/protocol.md says what the code does."""

import dataclasses
import json
import re

import numpy as np
import pytest
import zmq
from gymnasium.spaces import (
    Box,
    Dict,
    Discrete,
    Graph,
    MultiBinary,
    MultiDiscrete,
    OneOf,
    Sequence,
    Space,
    Text,
    Tuple,
)
from helpers import ROOT

from envwire.client.transport.connection import Connection
from envwire.protocol import codec, limits, messages, rows, spaces, values
from envwire.protocol.addresses import parse_address
from envwire.protocol.errors import ErrorCode

PAGE = (ROOT / "docs" / "protocol.md").read_text()
NOTATION = {
    "array": lambda dtype, items: np.array(items, dtype),
    "scalar": lambda dtype, item: np.dtype(dtype).type(item),
}


def table(*headings):
    """Return the other cells by the first, from each table whose first column has this heading."""
    found = {}
    for text in re.findall(r"(?m)(?:^\|.*\n)+", PAGE):
        head, _, *body = ([c.strip() for c in row.split("|")[1:-1]] for row in text.splitlines())
        if head[0].strip("`") in headings:
            found |= {cells[0].split(",")[0].strip("`"): cells[1:] for cells in body}
    return found


def examples(language):
    """Return each example of a block as its value and its bytes."""
    block = re.sub(" +#.*", "", re.search(f"(?s)```{language}\n(.*?)```", PAGE)[1])
    found = re.findall(r"(?m)^(?:[<>] )?(\S.*)\n((?:  .*\n)*)", block)
    return [(eval(value, dict(NOTATION)), bytes.fromhex(digits)) for value, digits in found]


def test_values_are_the_bytes_shown():
    shown = examples("values")
    assert len(shown) == 4
    for value, header in shown:
        frames = values.pack(value)
        assert frames == [header, *[bytes([7] * 513 + [0] * 7)] * (np.size(value) > 512)]
        assert repr(values.settle(values.unpack(*frames))) == repr(value)


@pytest.mark.parametrize("bind", [None, "tcp://127.0.0.1:0"])
def test_real_worker_holds_the_conversation_shown(envwire_worker, bind):
    shown = examples("conversation")
    assert len(shown) == 12
    with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        dealer.linger, dealer.rcvtimeo = 0, 60_000
        dealer.connect(envwire_worker(bind=bind))
        for (request, sent), (reply, answered) in zip(shown[::2], shown[1::2], strict=True):
            assert values.pack(request) == [sent]
            assert type(codec.decode([sent]).message).__name__ == request["type"]
            dealer.send(sent)
            frames = dealer.recv_multipart()
            header = values.unpack(*frames)
            assert {key: header[key] for key in reply} == reply
            assert not answered or frames == [answered]


def test_page_gives_every_message_with_its_fields_and_their_defaults():
    def default(field):
        value = field.default_factory() if callable(field.default_factory) else field.default
        return "" if value is dataclasses.MISSING else json.dumps(value).replace("null", "nil")

    expected = {
        name: {field.name: default(field) for field in dataclasses.fields(kind)}
        for name, kind in vars(messages).items()
        if dataclasses.is_dataclass(kind)
    }
    shown = {
        name: dict(re.findall(r"`(\w+)`: [^=,;]+(?:= ([^,;]+))?", cells[0]))
        for name, cells in table("request", "reply", "record").items()
    }
    assert shown == expected


def test_page_gives_every_request_its_reply():
    expected = {ask.__name__: f"`{reply.__name__}`" for ask, reply in messages.REPLY_TO.items()}
    expected["Tasks"] = "row frames"
    assert {name: cells[1] for name, cells in table("request").items()} == expected


def test_page_gives_every_key_of_the_envelope():
    assert set(table("key")) == set(values.unpack(*codec.encode(messages.Ping(), 1, b"k", 1)))


def test_page_gives_every_error_code():
    shown = {cells[0].strip("`"): int(code) for code, cells in table("code").items()}
    assert shown == {code.name: code.value for code in ErrorCode}


def test_page_gives_every_limit_and_the_version():
    shown = {name: int(cells[0].replace(",", "")) for name, cells in table("name").items()}
    shown["PROTOCOL_VERSION"] = int(re.match(r"# .*version (\d+)", PAGE)[1])
    assert shown == {name: value for name, value in vars(limits).items() if name.isupper()}


def test_page_gives_every_dtype_and_space():
    assert all(f"`{name}`" in PAGE for name in values.DTYPES)
    leaf = Discrete(2)
    kinds = [Box(0, 1), leaf, MultiDiscrete([2]), MultiBinary(2), Tuple([leaf]), Text(1)]
    kinds += [
        Dict(a=leaf, sort_keys=False),
        Sequence(leaf),
        Graph(leaf, leaf),
        OneOf([leaf]),
        Space(),
    ]
    expected = {data.pop("type"): set(data) for data in map(spaces.to_data, kinds)}
    shown = {name: set(re.findall(r"`(\w+)`", cells[0])) for name, cells in table("type").items()}
    assert shown == expected


def test_page_gives_every_field_of_a_row_in_order():
    shown, seen = table("field"), set()
    everything = messages.Open(
        envs=[], extras=["ram", "screen"], conventions=["strengths"], frame_actions=4
    )
    console = rows.atari_row(everything, [[210, 160]])
    seated = rows.atari_row(messages.Open(envs=[], extras=["ram"]), [[210, 160]], seats=2)
    plain = [rows.env_row(Discrete(2), Discrete(3), 4, 1, seats) for seats in (None, 2)]
    for row in (console, seated, *plain):
        assert list(row.names) == [name for name in shown if name in row.names]
        for name, dtype, shape, _ in rows.field_table(row)[:-1]:
            shown_dtype, shown_shape = shown[name][0].split(" ", 1)
            assert (shown_dtype, len(re.findall(r"\w+", shown_shape))) == (dtype, len(shape))
        seen.update(row.names)
    assert seen == set(shown)


def test_page_gives_every_capability(envwire_worker, ipc):
    offered = set()
    for address in (envwire_worker(), ipc):
        with Connection(parse_address(address)) as connection:
            offered.update(connection.hello(60).capabilities)
    assert offered == set(table("capability"))
