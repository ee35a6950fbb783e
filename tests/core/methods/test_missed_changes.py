"""A session's new stream is told what changed while the session had none."""

import json

import pytest

from tests.support import legacy, serving_http
from tests.support.fleet import STATE_KEY

SCRIPT = """
from arbormcp import Server
server = Server("notes")

@server.tool
async def touch(uri: str) -> None:
    await server.notify_resource_updated(uri)

@server.tool
async def grow() -> None:
    server.prompt(lambda: "Hello.", name="greet")

server.run()
"""
END = "note://end"


def serving(backend):
    env = {"MCP_BACKEND": backend, "MCP_STATE_KEY": STATE_KEY}
    return serving_http("-c", SCRIPT, env=env)


def use(web, session, name, **arguments):
    web.ask(legacy("tools/call", {"name": name, "arguments": arguments}), session)


def subscribe(web, session, *uris):
    for uri in uris:
        web.ask(legacy("resources/subscribe", {"uri": uri}), session)


def told_on_connecting(web, session):
    told = set()
    with web.stream("GET", "/mcp", headers=session) as stream:
        subscribe(web, session, END)
        use(web, session, "touch", uri=END)
        for line in stream.iter_lines():
            if line.startswith("data:"):
                notice = json.loads(line[5:])
                subject = notice.get("params", {}).get("uri") or notice["method"]
                if subject == END:
                    break
                told.add(subject)
    web.ask(legacy("resources/unsubscribe", {"uri": END}), session)
    return told


@pytest.mark.parametrize("had_a_stream", [False, True])
def test_what_changed_meanwhile_is_told_and_nothing_else(backend, had_a_stream):
    with serving(backend) as web:
        session = web.session()
        subscribe(web, session, "note://1", "note://2")
        if had_a_stream:
            assert told_on_connecting(web, session) == set()
        use(web, session, "grow")
        for uri in "note://1", "note://3":
            use(web, session, "touch", uri=uri)
        missed = {"notifications/prompts/list_changed", "note://1"}
        assert told_on_connecting(web, session) == missed
        assert told_on_connecting(web, session) == set()
        assert told_on_connecting(web, web.session()) == set()


def test_after_a_restart_every_list_may_have_changed(backend):
    with serving(backend) as web:
        session = web.session()
    with serving(backend) as web:
        assert told_on_connecting(web, session) == {
            f"notifications/{name}/list_changed"
            for name in ("tools", "prompts", "resources")
        }
