"""`MCP_TRACE` shows what a host sent, what was mended, and what a gateway passed on."""

import json

import pytest

from tests.observe.rig import LEGACY, SERVER, calling, lines_of
from tests.support import MODERN, Child, call


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.jsonl"


def messages(path, server=None):
    """Each message's direction, and its method or else its kind."""
    return [
        (one["direction"], message.get("method", next(reversed(message))))
        for one in lines_of(path)
        if isinstance(message := one.get("message"), dict)
        and one.get("server") == server
    ]


@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_every_message_of_a_session(path, transport, backend):
    with calling(transport, LEGACY, MCP_TRACE=path, MCP_BACKEND=backend) as caller:
        caller.call("refund", {"order": "A-17"}, "accept")
        caller.call("nothing")
    assert messages(path) == [
        ("in", "initialize"),
        ("out", "result"),
        ("in", "tools/call"),
        ("out", "elicitation/create"),
        ("in", "result"),
        ("out", "result"),
        ("in", "tools/call"),
        ("out", "error"),
    ]
    assert {one.get("principal") for one in lines_of(path)} == {caller.web and "ada"}


def test_the_flag_under_a_host_that_starts_in_another_folder(tmp_path):
    command = "-m", "arbormcp", "run", SERVER, "--trace", "~/trace.jsonl"
    message = call("add", {"a": 1})
    with Child(*command, env={"HOME": tmp_path, "USERPROFILE": tmp_path}) as child:
        reply = child.ask(message)
        child.ask(b"{broken\n")
    sent, replied, broken, _ = lines_of(tmp_path / "trace.jsonl")
    assert (sent["message"], replied["message"]) == (message, reply)
    assert (sent["format"], sent["pid"]) == (1, child.process.pid)
    assert "not a JSON-RPC message" in broken["message"]


def test_each_repair_is_shown(path):
    with calling("stdio", MCP_TRACE=path) as caller:
        caller.call("add", {"a": 1, "b": 2})
        caller.call("add", {"a": "5", "b": None})
        caller.call("add", '{"a": 1}')
        caller.call("connect", {"user": 7, "phrase": "abc", "options": '{"a": 1}'})
    repairs = [one for one in lines_of(path) if "repair" in one]
    assert [(one["name"], one["repair"]) for one in repairs] == [
        ("add", {"argument": "a", "sent": "5", "used": 5}),
        ("add", {"argument": "b", "sent": None, "used": 0}),
        ("add", {"argument": "", "sent": "text", "used": "an object"}),
        ("connect", {"argument": "user", "sent": 7, "used": "7"}),
        ("connect", {"argument": "options", "sent": '{"a": 1}', "used": {"a": 1}}),
    ]
    replies = [one["id"] for one in lines_of(path) if one.get("direction") == "out"]
    assert repairs[0]["id"] == replies[1]


@pytest.mark.parametrize("upstream", ["", MODERN])
def test_secrets_stay_out(path, upstream):
    prefix = "up_" if upstream else ""
    sent = {"user": "ada", "phrase": "open sesame", "options": {"password": "hunter2"}}
    with calling("http", MCP_TRACE=path, UPSTREAM=upstream) as caller:
        caller.call(prefix + "connect", sent)
        caller.call(prefix + "connect", json.dumps(sent))
        caller.call(prefix + "refund", {"order": "A-17"}, "accept")
        caller.web.ask(call("add"), {"Authorization": "Bearer a-wrong-key-0123"})
    text = path.read_text()
    for secret in "sesame", "hunter2", "the-key-of-ada", "a-wrong-key":
        assert secret not in text
    assert text.count('"requestState"') == text.count('"requestState":"[REDACTED]"') > 0
    assert lines_of(path)[-1]["rejected"]["status"] == 401


def test_a_gateways_upstream(path, backend):
    env = {"MCP_TRACE": path, "UPSTREAM": LEGACY, "MCP_BACKEND": backend}
    with calling("stdio", **env) as caller:
        caller.call("up_refund", {"order": "A-17"}, "accept")
    upstream = messages(path, "up")
    assert upstream[:3] == [
        ("out", "initialize"),
        ("in", "result"),
        ("out", "notifications/initialized"),
    ]
    assert upstream[upstream.index(("out", "tools/call")) :] == [
        ("out", "tools/call"),
        ("in", "elicitation/create"),
        ("out", "result"),
        ("in", "result"),
    ]
    assert messages(path) == [("in", "tools/call"), ("out", "result")] * 2
