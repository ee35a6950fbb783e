"""What each HTTP server must give: TLS, and a prompt shutdown that loses nothing."""

import json
import os
import re
import signal
import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPResponse, parse_headers

import httpx
import pytest

from tests.support import (
    KEY,
    PATIENCE,
    SAMPLE,
    Child,
    Web,
    call,
    free_port,
    raw_post,
    serving_http,
    text_of,
    wait_until,
)
from tests.support.fleet import HOSTS, SERVER, posix_only, reported, round_robin

pytestmark = pytest.mark.parametrize("host", HOSTS)

# Longer than any wait here, so that an exit in time shows that nothing waited for it.
LONG_GRACE = {"MCP_GRACE_PERIOD": 100}


def stop(child):
    """With SIGTERM, or on Windows with Ctrl-Break."""
    if os.name == "posix":
        child.process.terminate()
    elif child.process.poll() is None:
        child.send(b"\n")


def has_traceback(child):
    """But for Python's own under Wine, which refuses two threads' sends at once."""
    return bool(re.search(r"(?<!signal wakeup fd:\n)Traceback", child.stderr))


def test_draining_fails_readiness_finishes_calls_and_ignores_idle_connections(
    host, tmp_path
):
    with (
        serving_http(SERVER, env=HOSTS[host] | LONG_GRACE) as web,
        ThreadPoolExecutor() as pool,
    ):
        assert web.get("/readyz").status_code == 200
        with socket.create_connection(("127.0.0.1", web.port)):
            slow = pool.submit(
                web.ask,
                call("work", {"until": str(tmp_path / "go"), "size": 8_000_000}),
            )
            web.child.logged("<work began>")
            stop(web.child)
            wait_until(lambda: web.get("/readyz").status_code == 503, "the drain")
            assert web.get("/healthz").status_code == 200
            assert web.ask(call("pid")).status_code == 503
            (tmp_path / "go").touch()
            assert len(text_of(slow.result().json())) == 8_000_004
            assert web.child.wait() == 0
        assert not has_traceback(web.child)


def test_an_idle_server_stops(host):
    with serving_http(SERVER, env=HOSTS[host] | LONG_GRACE) as web:
        wait_until(lambda: reported(web.child, "ready"))
        stop(web.child)
        assert web.child.wait() == 0


def test_a_client_that_never_reads_cannot_hold_shutdown(host):
    with (
        serving_http(SERVER, env=HOSTS[host] | {"MCP_GRACE_PERIOD": 0.3}) as web,
        socket.socket() as deaf,
    ):
        deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        deaf.connect(("127.0.0.1", web.port))
        deaf.sendall(raw_post(call("work", {"size": 12_000_000})))
        assert deaf.recv(12) == b"HTTP/1.1 200"
        stop(web.child)
        assert web.child.wait() == 0
        assert reported(web.child, "stopped")
        assert not re.search("did not stop|ignores cancellation", web.child.stderr)
        assert not has_traceback(web.child)


def test_an_offer_to_upgrade_is_ignored(host):
    offer = {
        "Connection": "Upgrade, HTTP2-Settings",
        "Upgrade": "h2c",
        "HTTP2-Settings": "AAMAAABkAAQAAP__",
    }
    sent = raw_post(call("work", {"size": 9}), offer)
    with (
        serving_http(SERVER, env=HOSTS[host]) as web,
        socket.create_connection(("127.0.0.1", web.port), PATIENCE) as connection,
    ):
        for cut in len(sent), 30, sent.index(b"{"), -5:
            connection.sendall(sent[:cut])
            web.get("/healthz")  # Lets the server read that part by itself.
            connection.sendall(sent[cut:])
            response = HTTPResponse(connection)
            response.begin()
            assert text_of(json.load(response)).count("x") == 9


@pytest.mark.parametrize(
    "start",
    [
        b"GET /",
        b"GET / HTTP/1.1\r\nHost: a\r\nLong: ",
        b"POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n0\r\nLong: ",
    ],
    ids=["target", "header", "trailer"],
)
def test_a_head_has_a_limit(host, start):
    with serving_http(SERVER, env=HOSTS[host]) as web:
        connection = socket.create_connection(("127.0.0.1", web.port), PATIENCE)
        with connection, pytest.raises(ConnectionError):
            connection.sendall(start + b"a" * 30_000_000)
        assert "result" in web.ask(call("pid")).json()


IMPATIENT = f"""
import runpy
from arbormcp._transport.http_servers import servers

servers.IDLE_SECONDS = 1
runpy.run_path({str(SERVER)!r})["server"].run()
"""


@pytest.mark.parametrize("drip", [b"", b"a"], ids=["silent", "dripping"])
def test_a_head_has_a_time_limit_and_a_call_does_not(host, drip):
    with serving_http("-c", IMPATIENT, env=HOSTS[host]) as web:
        address = "127.0.0.1", web.port
        with (
            socket.create_connection(address, 0.1) as late,
            socket.create_connection(address, PATIENCE) as caller,
        ):

            def is_closed():
                try:
                    late.sendall(drip)
                    return late.recv(1) == b""
                except OSError as error:
                    return isinstance(error, ConnectionError)

            caller.sendall(raw_post(call("work", {"seconds": 1.5})))
            late.sendall(drip and b"GET /")
            wait_until(is_closed, "the server to close the connection")
            # This ends only when the server closes it, now that it is idle too.
            assert caller.makefile("rb").read().startswith(b"HTTP/1.1 200")


def replies_to(web, *messages):
    """Sends them in one piece on one connection, and gives each head and body."""
    with socket.create_connection(("127.0.0.1", web.port), PATIENCE) as connection:
        connection.sendall(b"".join(map(raw_post, messages)))
        with connection.makefile("rb") as stream:
            for _ in messages:
                assert stream.readline().startswith(b"HTTP/1.1 200")
                head = parse_headers(stream)
                yield head, json.loads(stream.read(int(head["content-length"])))


def test_calls_on_one_connection_share_no_context_and_get_whole_heads(host):
    sizes = [1, 10, 100_000, 1000, 1]
    swaps = [call("swap", {"value": "é" * n, "wait": n == 10}) for n in sizes]
    with serving_http(SAMPLE, env=HOSTS[host]) as web:
        heads, replies = zip(*replies_to(web, *swaps), strict=True)
        assert [*map(text_of, replies)] == ["unset " + "é" * n for n in sizes]
        assert {head["content-type"] for head in heads} == {"application/json"}
        dates = {web.ask(swaps[0]).headers["date"]}
        wait_until(lambda: web.ask(swaps[0]).headers["date"] not in dates, "a new date")


def test_a_handler_that_is_stuck_or_derails_its_task_is_answered(host):
    ways = [] if "trio" in host else ["cancel", "cancel wait", "leak", "leak wait"]
    messages = [call("stubborn"), *(call("derail", {"how": how}) for how in ways)]
    with serving_http(SAMPLE, env=HOSTS[host] | {"MCP_CALL_TIMEOUT": 1}) as web:
        replies = replies_to(web, *messages, call("add", {"a": 1, "b": 2}))
        stuck, *derailed, added = (text_of(reply) for _, reply in replies)
    assert stuck.startswith("stubborn timed out")
    assert all(text == "done" or "incident" in text for text in derailed)
    assert added == "3"


STREAMING = """
from starlette.responses import StreamingResponse
from arbormcp import Server

server, sent = Server("streaming"), []

@server.route("/pieces/{count:int}", public=True)
async def pieces(count: int):
    async def generate():
        for number in range(count):
            sent.append(number)
            yield b"%7d\\n" % number * 2**16
        assert count > 1

    return StreamingResponse(generate())

@server.route("/sent", public=True)
async def so_far() -> int:
    return len(sent)

server.run()
"""


def test_a_stream_waits_for_its_client_and_shows_when_it_breaks_off(host):
    with serving_http("-c", STREAMING, env=HOSTS[host]) as web:
        with web.stream("GET", "/pieces/100") as response:
            assert max(web.get("/sent").json() for _ in range(50)) < 50
            whole = response.read()
        assert whole == b"".join(b"%7d\n" % number * 2**16 for number in range(100))
        with pytest.raises(httpx.RemoteProtocolError):
            web.get("/pieces/1")
        assert web.get("/sent").json() == 101


def test_tls(host, certificate):
    port = free_port()
    env = {
        "MCP_TRANSPORT": "http",
        "MCP_HTTP_HOST": "127.0.0.1",
        "PORT": port,
        "MCP_API_KEY": KEY,
    }
    env |= {"MCP_TLS_CERTFILE": certificate[0], "MCP_TLS_KEYFILE": certificate[1]}
    trust = ssl.create_default_context(cafile=certificate[0])
    with (
        Child(SERVER, env=env | HOSTS[host] | LONG_GRACE) as child,
        ExitStack() as stack,
    ):
        child.logged(f"https://127.0.0.1:{port}/mcp")
        idle, slow = (
            stack.enter_context(
                trust.wrap_socket(
                    socket.create_connection(("127.0.0.1", port)),
                    server_hostname="localhost",
                )
            )
            for _ in range(2)
        )
        idle.sendall(raw_post(call("pid")))
        slow.sendall(raw_post(call("work", {"size": 12_000_000})))
        assert idle.recv(12) == slow.recv(12) == b"HTTP/1.1 200"
        stop(child)
        assert slow.makefile("rb").read().count(b"x" * 1000) == 12_000
        slow.close()
        assert child.wait(15) == 0
        assert not has_traceback(child)


@contextmanager
def under_load(child, port, children):
    """Eight callers. On leaving, checks that just the calls that ran were answered."""
    answered, over = [], threading.Event()

    def keep_calling(caller):
        with Web(child, port) as web:
            for number in range(5_000):
                if over.is_set():
                    return
                with suppress(httpx.TransportError):
                    response = web.ask(
                        call(
                            "work",
                            {"label": f"call-{caller}-{number}", "seconds": 0.03},
                        )
                    )
                    assert response.status_code in (200, 503)
                    if response.status_code == 200:
                        answered.append(text_of(response.json()))

    def more_answers():
        target = len(answered) + 24
        wait_until(lambda: len(answered) >= target, "calls to be answered")

    with ThreadPoolExecutor(8) as pool:
        callers = [pool.submit(keep_calling, caller) for caller in range(8)]
        try:
            yield more_answers
        finally:
            over.set()
    for caller in callers:
        caller.result()
    for one in children:
        stop(one)
        assert one.wait() == 0
    ran = re.findall(r"<(call-\S+) began>", "".join(one.stderr for one in children))
    assert sorted(ran) == sorted(answered)


def test_rolling_replicas_loses_no_call(host):
    with ExitStack() as stack:
        old = [
            stack.enter_context(serving_http(SERVER, env=HOSTS[host])) for _ in range(2)
        ]
        port = stack.enter_context(round_robin(*(web.port for web in old)))
        children = [web.child for web in old]
        with under_load(children[0], port, children) as more_answers:
            for web in old:
                more_answers()
                stop(web.child)
                assert web.child.wait() == 0
                if web is old[0]:
                    children.append(
                        stack.enter_context(
                            serving_http(SERVER, env=HOSTS[host], port=web.port)
                        ).child
                    )
            more_answers()


@posix_only
def test_rolling_workers_loses_no_call(host):
    with serving_http(SERVER, env=HOSTS[host] | LONG_GRACE | {"MCP_WORKERS": 2}) as web:
        wait_until(lambda: len(reported(web.child, "ready")) == 2, "both workers")
        with under_load(web.child, web.port, [web.child]) as more_answers:
            for total, pid in enumerate(reported(web.child, "ready"), 3):
                more_answers()
                os.kill(pid, signal.SIGTERM)
                wait_until(
                    lambda n=total: len(reported(web.child, "ready")) == n,
                    "a replacement",
                )
            more_answers()
