"""The `Mcp-*` headers must agree with the body."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from arbormcp._wire.headers import check_parameters, wrap
from tests.core.methods.wire import code_of, old_call
from tests.support import call, headers_for, request, text_of


def route(web, arguments, headers):
    message = request("tools/call", {"name": "route", "arguments": arguments})
    return web.ask(
        message, {f"mcp-param-{name}": value for name, value in headers.items()}
    )


@pytest.mark.parametrize(
    ("arguments", "headers"),
    [
        ({}, {}),
        ({"region": None}, {}),
        ({"region": ""}, {"region": ""}),
        (
            {"region": "eu", "shard": 42, "dry": True},
            {"region": "eu", "shard": "42.0", "dry": "true"},
        ),
        ({"region": "Zürich"}, {"region": "=?base64?WsO8cmljaA==?="}),
        ({"region": "=?base64?ZXU="}, {"region": "=?base64?ZXU="}),
        ({"target": {"zone": "a"}}, {"zone": "a"}),
    ],
)
def test_parameters_that_agree(web, arguments, headers):
    assert text_of(route(web, arguments, headers).json()) == "Routed."


@pytest.mark.parametrize(
    ("arguments", "headers"),
    [
        ({"region": "eu"}, {}),
        ({}, {"region": "eu"}),
        ({"region": "eu"}, {"region": "EU"}),
        ({"region": "eu"}, {"region": "=?base64?ZXU?="}),
        ({"region": "Zürich"}, {"region": "Zürich".encode()}),
        ({"shard": 42}, {"shard": "4_2"}),
        ({"dry": True}, {"dry": "1"}),
        ({"target": {"zone": "a"}}, {"zone": "b"}),
        # Repair would turn these into arguments that a gateway never saw.
        ('{"region": "eu"}', {}),
        ({"target": '{"zone": "a"}'}, {}),
    ],
)
def test_parameters_that_do_not(web, arguments, headers):
    response = route(web, arguments, headers)
    assert (response.status_code, code_of(response.json())) == (400, -32020)


@pytest.mark.parametrize("name", ["MCP-Protocol-Version", "Mcp-Method", "Mcp-Name"])
def test_a_standard_header_is_sent_once_and_exactly(web, name):
    message = call("route")
    others = headers_for(message)
    right = name, others.pop(name)
    for sent in [], [right, right], [(name, right[1].upper() + "x")]:
        response = web.post("/mcp", json=message, headers=[*others.items(), *sent])
        assert (response.status_code, code_of(response.json())) == (400, -32020)
        assert name in response.json()["error"]["message"]


def test_older_clients_need_no_headers(web):
    assert text_of(web.ask(old_call("route", {"region": "eu"})).json()) == "Routed."


@given(st.text() | st.text().map("=?base64?{}?=".format))
def test_any_text_survives_a_header(text):
    value = wrap(text)
    assert (
        value.isascii()
        and value == value.strip()
        and not {"\r", "\n", "\0"} & set(value)
    )
    check_parameters({b"mcp-param-x": value.encode()}, [("X", ("x",))], {"x": text})
