"""The REST example as a real stdio server, with credentials wherever they can leak."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.scripted_http import answer

EXAMPLE = Path(__file__).parents[2] / "examples" / "rest_api.py"
TOKEN, URL_KEY = "header-sesame", "query-sesame"
WITH_A_CARELESS_TOOL = """
import os, runpy, sys
server = runpy.run_path(sys.argv[1])["server"]

@server.tool
def careless() -> str:
    raise RuntimeError(f"{os.environ['API_URL']} refused {os.environ['API_TOKEN']}")

server.run()
"""


def issue(number):
    return {"number": number, "title": f"Bug {number}", "state": "open"}


def garbled(handler):
    handler.wfile.write(f"{TOKEN}\r\n\r\n".encode())


@pytest.mark.parametrize(
    ("backend", "format", "engine", "complaint"),
    [
        ("asyncio", "text", "aiohttp", "could not read an answer"),
        ("trio", "json", "httpx", "illegal status line"),
    ],
)
def test_the_example_works_and_leaks_nothing(
    upstream, backend, format, engine, complaint, tmp_path
):
    env = os.environ | {
        "API_URL": f"{upstream.url}/repo?key={URL_KEY}",
        "API_TOKEN": TOKEN,
        "MCP_BACKEND": backend,
        "MCP_HTTP_CLIENT": engine,
        "MCP_LOG_LEVEL": "debug",
        "MCP_LOG_FORMAT": format,
    }
    command = [sys.executable, "-c", WITH_A_CARELESS_TOOL, EXAMPLE]
    replies = []

    def send(message):
        print(json.dumps({"jsonrpc": "2.0", **message}), file=child.stdin, flush=True)

    def request(method, **params):
        send({"id": len(replies), "method": method, "params": params})
        replies.append(child.stdout.readline())
        return json.loads(replies[-1])["result"]

    def call(name, **arguments):
        return request("tools/call", name=name, arguments=arguments)

    def error_text(result):
        assert result["isError"]
        return result["content"][0]["text"]

    with (
        open(tmp_path / "stderr", "w") as stderr,
        subprocess.Popen(
            command,
            env=env,
            text=True,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
        ) as child,
    ):
        request(
            "initialize",
            protocolVersion="2025-11-25",
            capabilities={},
            clientInfo={"name": "t", "version": "1"},
        )
        send({"method": "notifications/initialized"})

        upstream.script(
            answer([issue(1)], link="</repo/issues?page=2>; rel=next"),
            answer([issue(2)]),
        )
        assert call("find_issue", text="bug 2")["structuredContent"] == {
            "result": issue(2)
        }
        upstream.script(
            answer(status=429, retry_after=0), answer([issue(1)], x_echo=TOKEN)
        )
        assert call("list_issues", per_page=500)["structuredContent"] == {
            "result": [issue(1)]
        }
        assert upstream.requests[-1].query == {
            "key": URL_KEY,
            "page": "1",
            "per_page": "100",
        }
        assert upstream.requests[-1].headers["authorization"] == f"Bearer {TOKEN}"

        upstream.script(
            garbled,
            answer({"message": f"{TOKEN} is over its limit"}, 429, retry_after=900),
        )
        assert "429 (Too Many Requests). Try again in 900 s" in error_text(
            call("list_issues")
        )
        assert "not sent" in error_text(
            call("remove_label", number=1, label="../../..")
        )
        error_text(call("careless"))

    log = (tmp_path / "stderr").read_text()
    assert "sesame" not in log + "".join(replies)
    assert upstream.url not in "".join(replies)
    assert f"RuntimeError: {upstream.url}/repo?key=[REDACTED] refused [REDACTED]" in log
    assert all(mark in log for mark in ("Request", complaint, "list_issues"))
