"""`call` and `list`, over stdio and HTTP."""

import json
import os
import signal
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from arbormcp._cli.questions import interpret
from tests.client.website import serving
from tests.support import KEY, SAMPLE, Child, free_port, serving_http
from tests.support.commands import (
    RUN,
    SAMPLE_SERVER,
    arbormcp,
    complaint,
    output,
    write,
)

WITH_KEY = {"MCP_API_KEY": KEY, "NO_PROXY": "127.0.0.1"}


@pytest.fixture(scope="module")
def url():
    with serving_http(*RUN, SAMPLE_SERVER) as web:
        yield web.url


@pytest.fixture(params=["stdio", "http"])
def target(request):
    return SAMPLE_SERVER if request.param == "stdio" else request.getfixturevalue("url")


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "123", "123"),
        ({"type": "string"}, '"quoted"', '"quoted"'),
        ({"type": ["string", "null"]}, "[1]", "[1]"),
        ({"anyOf": [{"type": "number"}, {"type": "string"}]}, "1.10", "1.10"),
        ({"anyOf": [{"type": "array"}, {"type": "string"}]}, "[1]", [1]),
        ({"type": "integer"}, " 12 ", 12),
        ({"type": "integer"}, "twelve", "twelve"),
        ({"type": "boolean"}, "False", False),
        ({"enum": [1, "2"]}, "1", 1),
        ({"enum": [1, "2"]}, "2", "2"),
        ({"$ref": "#/$defs/Code"}, "7", "7"),
        ({"$ref": "#/$defs/Loop"}, "7", 7),
        (None, '{"a": null}', {"a": None}),
        (True, "plain", "plain"),
    ],
)
def test_text_is_read_by_its_schema(schema, text, value):
    root = {"$defs": {"Code": {"type": "string"}, "Loop": {"$ref": "#/$defs/Loop"}}}
    assert repr(interpret(text, schema, root)) == repr(value)


def test_arguments_reach_the_tool(target):
    arguments = (
        "title=123",
        "count=4",
        'order={"name": "a=b", "count": 2}',
        'tags=["é"]',
    )
    said = output("call", target, "show", *arguments, env=WITH_KEY)
    assert (
        said
        == "('123', 4, Order(name='a=b', count=2, size='small', gift=False), ('é',))\n"
    )


def test_progress_is_shown_and_a_form_is_filled_in(target):
    done = arbormcp("call", target, "order", input="007\n0\n2\n\nYes\n", env=WITH_KEY)
    assert done.stdout == "Order(name='007', count=2, size='small', gift=True)\n"
    assert "[1/2] asking" in done.stderr
    assert "What will it be?" in done.stderr
    assert done.stderr.count("count (integer)") == 2
    assert "small | large" in done.stderr


@pytest.mark.parametrize(
    ("typed", "status", "words"),
    [("Y\r\n", 0, "signed in"), ("\n", 1, "declined"), ("", 1, "dismissed")],
)
def test_only_yes_is_consent(url, typed, status, words):
    done = arbormcp("call", url, "sign_in", input=typed, env=WITH_KEY)
    assert "https://example.com/login" in done.stderr
    assert done.returncode == status
    assert words in done.stdout + done.stderr


def test_a_server_cannot_control_the_terminal():
    done = arbormcp("call", SAMPLE_SERVER, "nasty", input="y\n")
    as_json = output("call", SAMPLE_SERVER, "nasty", "--json", input="y\n")
    printed = done.stdout + done.stderr + as_json + output("list", SAMPLE_SERVER)
    assert printed.count("hello") >= 7
    assert not set(printed) & set("\x1b\x07\x9b\u202e\u200b\U000e0041")
    assert json.loads(as_json)["content"][0]["text"].startswith("\x1b]0;")


def test_exit_statuses(url):
    failed = arbormcp("call", url, "show", "title=x", "count=many", env=WITH_KEY)
    assert (failed.returncode, failed.stdout) == (1, "")
    assert "count" in failed.stderr
    assert "name=value" in complaint("call", SAMPLE_SERVER, "show", "title", status=2)
    assert "twice" in complaint(
        "call", SAMPLE_SERVER, "show", "title=a", "title=b", status=2
    )
    assert "Did you mean 'show'?" in complaint(
        "call", url, "shwo", status=3, env=WITH_KEY
    )
    assert "no file missing.py" in complaint("call", "missing.py", "show", status=3)
    assert "status 7" in complaint("call", SAMPLE_SERVER, "die", status=3)


def test_http_failures_say_what_to_do(url):
    wrong = complaint(
        "list", url, status=3, env={**WITH_KEY, "MCP_API_KEY": "not-the-right-one"}
    )
    assert (
        "401" in wrong and "MCP_API_KEY" in wrong and "not-the-right-one" not in wrong
    )
    assert "/mcp" in complaint("list", url.removesuffix("mcp"), status=3, env=WITH_KEY)
    closed = f"127.0.0.1:{free_port()}"
    assert f"connection to {closed} failed" in complaint(
        "list", f"http://{closed}/mcp", status=3, env=WITH_KEY
    )


def test_mirrored_arguments_travel_as_headers(url):
    assert (
        output("call", url, "route", "region=Zürich\nX: y", env=WITH_KEY)
        == "Zürich\nX: y\n"
    )


def test_binary_content_is_described():
    assert output("call", SAMPLE, "picture").startswith("[image image/png")


def test_a_timeout_is_reported():
    done = arbormcp("call", SAMPLE, "sleep", "seconds=100", "--timeout", "0.5")
    assert done.returncode == 3
    assert "--timeout" in done.stderr.splitlines()[-1]


@pytest.fixture
def interruptible():
    """A shell's background job ignores SIGINT, and its children would too."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.skipif(os.name != "posix", reason="uses signals")
def test_ctrl_c_cancels_the_call_and_lets_the_server_clean_up(interruptible):
    with Child("-m", "arbormcp", "call", SAMPLE, "sleep", "seconds=100") as child:
        child.logged("<sleep began>")
        child.process.send_signal(signal.SIGINT)
        assert child.wait() == 130
        assert child.stderr.split("\n")[-3:] == ["<sleep cancelled>", "<cleanup>", ""]


def test_list(target):
    table = output("list", target, env=WITH_KEY)
    assert table.startswith("sample 2.0 (MCP 2026-07-28)\n\nTools\n")
    assert "  show title= [count=] [order=] [tags=]  Show the arguments.\n" in table
    listing = json.loads(output("list", target, "--json", env=WITH_KEY))
    assert listing["tools"][0]["inputSchema"]["required"] == ["title"]
    assert (listing["server"]["name"], listing["prompts"]) == ("sample", [])


def test_a_server_of_the_official_sdk():
    with serving_http(SAMPLE_SERVER.with_name("sdk_server.py")) as web:
        old = f"{web.url}?old"
        for url, version in [(web.url, "2026-07-28"), (old, "2025-11-25")]:
            listed = output("list", url, env=WITH_KEY)
            assert listed.startswith(f"official 3.0 (MCP {version})")
            done = arbormcp("call", url, "add", "a=1", "b=2", "label=5", env=WITH_KEY)
            assert done.stdout == "'5' 3\u2028end\n"
            assert "adding" in done.stderr
        said = output("call", old, "greet", input="Ada\n", env=WITH_KEY)
        assert said == "Hello, Ada\n"
        web.child.logged("<session ended>")


def test_read(url, tmp_path):
    said = output("read", url, "sample://notes/milk", env=WITH_KEY)
    assert said.startswith("milk\\u001b") and said.endswith("hello\n")
    assert "image/png" in output("read", url, "sample://logo", env=WITH_KEY)
    output("read", SAMPLE_SERVER, "sample://logo", "--output", tmp_path / "logo.png")
    assert (tmp_path / "logo.png").read_bytes() == b"\x89PNG\r\n\0"
    assert "not found" in complaint("read", url, "sample://no", status=3, env=WITH_KEY)


def test_prompt(tmp_path):
    source = """
        import arbormcp
        server = arbormcp.Server("x")

        @server.prompt
        def pitch(item: str, words: int = 5) -> str:
            return f"Sell {item!r} in {words + 1} words."
    """
    file = write(tmp_path / "x.py", source)
    said = output("prompt", file, "pitch", "item=123", "words=9")
    assert said == "user: Sell '123' in 10 words.\n"
    assert "item" in complaint("prompt", file, "pitch", status=3)


def test_a_result_with_only_structured_content():
    def respond(visit):
        if visit.method == "server/discover":
            visit.as_modern_server()
        elif visit.method == "tools/list":
            visit.result({"tools": []})
        else:
            visit.result({"structuredContent": {"sum": 3}})

    with serving(respond) as site:
        assert json.loads(output("call", site.url, "add", env=WITH_KEY)) == {"sum": 3}


@pytest.mark.parametrize(
    ("host", "client_key", "sent"),
    [
        ("127.0.0.1", "", "Bearer our-own"),
        ("127.0.0.1", "for-them", "Bearer for-them"),
        ("stranger.example", "", None),
        ("localhost.stranger.example", "", None),
        ("stranger.example", "for-them", "Bearer for-them"),
    ],
)
def test_our_servers_key_goes_only_to_this_machine(host, client_key, sent):
    """As its proxy, one server on loopback stands for the other hosts too."""
    seen, proxied = set(), set()

    class Refusing(BaseHTTPRequestHandler):
        def do_POST(self):
            seen.add(self.headers["Authorization"])
            if self.path.startswith("http:"):
                proxied.add(self.headers["Authorization"])
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_error(401)

    with HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        env = {
            "MCP_API_KEY": "our-own",
            "MCP_CLIENT_KEY": client_key,
            "http_proxy": f"http://127.0.0.1:{server.server_port}",
            "no_proxy": "",
        }
        try:
            url = f"http://{host}:{server.server_port}/mcp"
            assert "MCP_CLIENT_KEY" in complaint("list", url, env=env, status=3)
        finally:
            server.shutdown()
    assert seen == {sent}
    assert "Bearer our-own" not in proxied
