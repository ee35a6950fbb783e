import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from arbormcp._native import (
    BATCH,
    ERROR,
    FAULT,
    NOTIFICATION,
    REQUEST,
    RESULT,
    Framer,
    event,
    lines,
    parse,
)
from tests.native import reference

LIMIT = 100_000
BOM = b"\xef\xbb\xbf"
PING = b'{"jsonrpc":"2.0","id":1,"method":"ping"}'
PINGED = (REQUEST, 1, "ping", b"{}")
LARGE = b'"' + b'hunter2 \\"id\\":5} ' * 10_000 + b'"'


def message(members):
    return b'{"jsonrpc":"2.0",%s}' % members


def nested(depth):
    return b"[" * depth + b"]" * depth


def feed(stream, size, limit=LIMIT):
    framer = Framer(limit)
    chunks = (stream[at : at + size] for at in range(0, len(stream), size))
    return [frame for chunk in chunks for frame in framer.feed(chunk)] + framer.finish()


@pytest.mark.parametrize(
    ("members", "frame"),
    [
        (b'"id":0,"method":"m","params":null', (REQUEST, 0, "m", b"{}")),
        (
            b'"id":"","method":"a\\/b","params": [1, 2] ',
            (REQUEST, "", "a/b", b"[1, 2]"),
        ),
        (b'"id":%d,"method":"m"' % -(2**128), (REQUEST, -(2**128), "m", b"{}")),
        (
            b'"id":1,"method":"a","\\u0069d":2,"method":"b","other":0',
            (REQUEST, 2, "b", b"{}"),
        ),
        (
            b'"method":"m","params":' + nested(127),
            (NOTIFICATION, None, "m", nested(127)),
        ),
        (b'"id":"q","result":{},"error":null', (RESULT, "q", "", b"{}")),
        (b'"id":null,"error":{"code":1}', (ERROR, None, "", b'{"code":1}')),
        (b'"result":null', (RESULT, None, "", b"null")),
    ],
)
def test_good_envelopes(members, frame):
    assert parse(message(members), LIMIT) == frame


BAD = {
    "not UTF-8": (b"\xff\xfe", None, -32700),
    "not UTF-8 inside": (message(b'"id":7,"method":"m","params":"caf\xe9"'), 7, -32700),
    "not JSON": (b"hunter2", None, -32700),
    "unfinished": (b'{"jsonrpc":"2.0","id":7,"method":', None, -32700),
    "NaN": (message(b'"id":7,"method":"m","params":[NaN]'), 7, -32700),
    "trailing text": (b'{"method":"m"} hunter2', None, -32700),
    "a scalar": (b'"hunter2"', None, -32600),
    "no version": (b'{"id":7,"method":"m"}', 7, -32600),
    "no method": (message(b'"id":"a"'), "a", -32600),
    "null id": (message(b'"id":null,"method":"m"'), None, -32600),
    "float id": (message(b'"id":1.0,"method":"m"'), None, -32600),
    "boolean id": (message(b'"id":true,"method":"m"'), None, -32600),
    "endless id": (message(b'"id":%s,"method":"m"' % (b"9" * 257)), None, -32600),
    "surrogate id": (message(b'"id":"\\ud800","method":"m"'), None, -32700),
    "surrogate method": (message(b'"id":7,"method":"\\udc00"'), 7, -32700),
    "surrogate params": (
        message(b'"id":7,"method":"m","params":["\\ud83d"]'),
        7,
        -32700,
    ),
    "bad response": (b'{"id":7,"result":{}}', None, -32600),
    "two outcomes": (message(b'"id":7,"result":{},"error":{}'), None, -32600),
    "just too deep": (
        message(b'"method":"m","params":%s,"id":7' % nested(128)),
        7,
        -32600,
    ),
    "far too deep": (nested(10_000), None, -32600),
    "large, id first": (
        message(b'"id":"a\\n","method":"m","params":{"id":%s}' % LARGE),
        "a\n",
        -32600,
    ),
    "large, id last": (
        message(b'"method":"m","params":{"id":%s}, "id" : 7 ' % LARGE),
        7,
        -32600,
    ),
    "large response": (message(b'"id":7,"result":%s' % LARGE), None, -32600),
    "empty batch": (b"[]", None, -32600),
    "long batch": (b"[%s]" % b",".join([PING] * 1001), None, -32600),
}


@pytest.mark.parametrize("size", [1, 4096, 10**6])
@pytest.mark.parametrize("headed", [False, True])
@pytest.mark.parametrize("case", BAD)
def test_a_bad_frame_costs_one_fault(case, headed, size):
    bad, id, code = BAD[case]
    framed = (
        b"Content-Length: %d\r\n\r\n%s" % (len(bad), bad) if headed else bad + b"\n"
    )
    fault, following = feed(framed + PING, size)
    assert fault == (FAULT, id, fault[2], code) == parse(bad, LIMIT)
    assert fault[2] and "hunter2" not in fault[2]
    assert following == PINGED


@pytest.mark.parametrize("size", [1, 1000])
@pytest.mark.parametrize(
    "framed",
    [
        b"\n \r\n" + BOM + b"%s\r\n",
        BOM + b"Content-Length: 40\r\n\r\n%s",
        b"content-type: application/json\nCONTENT-LENGTH:40 \nX-Trace: 1\n\n%s\r\n",
    ],
)
def test_framings_mix_and_do_not_count_towards_the_limit(framed, size):
    assert feed(framed % PING * 2 + PING, size, limit=len(PING)) == [PINGED] * 3


def test_the_size_fault_names_the_limit_and_its_setting():
    assert parse(BOM + PING + b"\r\n", 40) == PINGED
    assert (
        "39 bytes" in parse(PING, 39)[2] and "MCP_MAX_BODY_BYTES" in parse(PING, 39)[2]
    )


@pytest.mark.parametrize(
    "headers", [b"Content-Length: -1\r\n\r\n", b"Content-Length: 40\n", b"A: b\nC: d\n"]
)
def test_headers_without_a_body_cost_one_fault(headers):
    fault, following = feed(headers + PING, 1)
    assert "Content-Length" in fault[2] and following == PINGED


def test_a_body_cut_short_is_a_fault():
    [(kind, id, _, code)] = feed(b"Content-Length: 41\r\n\r\n" + PING, 7)
    assert (kind, id, code) == (FAULT, 1, -32700)


def test_batch_members_stand_alone():
    kind, _, _, members = parse(b"[%s,1,[%s]]" % (PING, PING), LIMIT)
    assert (kind, [member[0] for member in members]) == (BATCH, [REQUEST, FAULT, FAULT])
    assert parse(b"[%s]" % b",".join([PING] * 1000), LIMIT)[3] == [PINGED] * 1000


texts = st.text('ab"\\{}[]:,\n\u0085\u2028\u2029\u2026\xa0\U0001f600', max_size=6)
scalars = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | texts
)
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner) | st.dictionaries(texts | st.just("id"), inner),
    max_leaves=5,
)
requests = st.fixed_dictionaries(
    {"jsonrpc": st.just("2.0"), "method": texts},
    optional={"params": values, "id": st.integers() | texts},
)
oddities = st.fixed_dictionaries(
    {"jsonrpc": st.sampled_from(["2.0", "2.0", 2.0])},
    optional=dict.fromkeys(["id", "method", "result", "error"], values),
)
documents = requests | oddities | st.lists(requests | oddities | values, max_size=3)
SCRAPS = [
    *(bytes([byte]) for byte in b'{}[]",:\\\n\r 0e-\xff\0'),
    BOM,
    b"[" * 129,
    b"Content-Length: 9\n",
]


@st.composite
def streams(draw):
    stream = b""
    for document in draw(st.lists(documents, max_size=4)):
        body = json.dumps(document, ensure_ascii=draw(st.booleans())).encode()
        header = b"Content-Length: %d\r\n\r\n" % len(body)
        stream += draw(
            st.sampled_from([body + b"\n", BOM + body + b"\r\n", header + body])
        )
    for scrap in draw(
        st.lists(st.sampled_from(SCRAPS) | st.binary(max_size=3), max_size=3)
    ):
        at = draw(st.integers(0, len(stream)))
        stream = stream[:at] + scrap + stream[at + draw(st.integers(0, 2)) :]
    return stream


def as_reference(frame):
    kind, id, text, body = frame
    if kind == FAULT:
        return kind, id, "", body
    return (
        kind,
        id,
        text,
        [*map(as_reference, body)] if kind == BATCH else json.loads(body),
    )


@settings(max_examples=600)
@given(
    streams() | st.binary(), st.integers(1, 50), st.integers(0, 120) | st.just(LIMIT)
)
def test_any_bytes_in_any_chunks_give_the_frames_of_the_reference(stream, size, limit):
    frames = feed(stream, size, limit)
    assert frames == feed(stream, len(stream) + 1, limit)
    assert [*map(as_reference, frames)] == reference.frames(stream, limit)
    assert as_reference(parse(stream, limit)) == reference.parse(stream, limit)


@given(st.lists(values, max_size=4))
def test_output_is_one_line_a_message_with_the_same_meaning(sent):
    messages = [json.dumps(v, ensure_ascii=False, indent="\r").encode() for v in sent]
    assert lines(messages) == reference.lines(messages)
    assert [
        msgspec.json.decode(line) for line in lines(messages).decode().splitlines()
    ] == sent
    for one in messages:
        assert event(one) == b"event: message\ndata: " + lines([one]) + b"\n"
