"""Real child processes, spoken to over real pipes and sockets."""

import inspect
import itertools
import json
import os
import queue
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import anyio
import httpx

ROOT = Path(__file__).parents[2]
SAMPLE = ROOT / "tests" / "support" / "sample_server.py"
KEY = "test-key-0123456789abcdef"
MODERN = "2026-07-28"
PREFIX = "io.modelcontextprotocol/"
PATIENCE = 30
# Time limits to try in turn, where something has to happen before one runs out.
GROWING_LIMITS = 0.3, 1.5, 6, 24
# Redis Cluster also takes the port 10,000 above its own, so 25,000 to 32,000. That is
# clear of the fixed ports in `release/sign_in.py`, and of outgoing connections.
PORT_BLOCKS = range(15_000, 22_000, 200)


def request(method, params=None, *, id=1, capabilities=None, meta=None):
    """A 2026-07-28 request."""
    meta = {
        PREFIX + "protocolVersion": MODERN,
        PREFIX + "clientCapabilities": capabilities or {},
        **(meta or {}),
    }
    return legacy(method, {**(params or {}), "_meta": meta}, id=id)


def call(name, arguments=None, **options):
    return request(
        "tools/call", {"name": name, "arguments": arguments or {}}, **options
    )


def legacy(method, params=None, *, id=1):
    return {"jsonrpc": "2.0", "id": id, "method": method, "params": params or {}}


def notification(method, params=None):
    return {"jsonrpc": "2.0", "method": method, "params": params or {}}


def initialize(version="2025-11-25", capabilities=None):
    client = {"name": "test", "version": "1"}
    return legacy(
        "initialize",
        {
            "protocolVersion": version,
            "capabilities": capabilities or {},
            "clientInfo": client,
        },
    )


def headers_for(message):
    """The `Mcp-*` headers of a 2026-07-28 request; none for any other message."""
    params = message.get("params", {})
    if PREFIX + "protocolVersion" not in params.get("_meta", {}):
        return {}
    headers = {
        "MCP-Protocol-Version": params["_meta"][PREFIX + "protocolVersion"],
        "Mcp-Method": message["method"],
    }
    subject = params.get("name") or params.get("uri") or params.get("taskId")
    return {**headers, "Mcp-Name": subject} if subject else headers


def raw_post(message, headers=None, body=None):
    """The bytes of an HTTP request, for a test that works the socket itself."""
    body = json.dumps(message).encode() if body is None else body
    headers = {
        "Host": "127.0.0.1",
        "Authorization": f"Bearer {KEY}",
        "Content-Type": "application/json",
        "Content-Length": len(body),
        **headers_for(message),
        **(headers or {}),
    }
    head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"POST /mcp HTTP/1.1\r\n{head}\r\n".encode() + body


def text_of(reply):
    return reply["result"]["content"][0]["text"]


def events(response):
    """The messages of an event stream, as they arrive."""
    return (
        json.loads(line[5:])
        for line in response.iter_lines()
        if line.startswith("data:")
    )


def reserve_port(port):
    """A socket that keeps other test processes off this port. None if one has it.

    It is the UDP port of that number: no test needs that, and a crash frees it.
    """
    reservation = socket.socket(type=socket.SOCK_DGRAM)
    try:
        reservation.bind(("127.0.0.1", port))
    except OSError:
        reservation.close()
        return None
    return reservation


@cache
def _own_ports():
    """Goes round a block of ports that no other process has, of any test run."""
    for first in PORT_BLOCKS:
        if reservation := reserve_port(first):
            reservation.detach()  # It stays open until this process ends.
            return itertools.cycle(range(first + 1, first + PORT_BLOCKS.step))
    raise OSError("too many test processes are running")


def free_port():
    """A port that stays free until the test binds it, also across a restart.

    The system's own choice would not: it is from the range of outgoing connections,
    and goes to the next that asks.
    """
    for port in itertools.islice(_own_ports(), PORT_BLOCKS.step):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("no port is free")


def wait_until(condition, what="the condition", patience=PATIENCE):
    deadline = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.02)
    return value


def suspend(pid):
    """Waits, since a process's other threads run on until one has taken the signal."""
    import psutil

    process = psutil.Process(pid)
    process.suspend()
    wait_until(lambda: process.status() == psutil.STATUS_STOPPED, "it to stop")


async def until(condition):
    """`wait_until` for the event loop. The condition may be plain or async."""
    with anyio.fail_after(PATIENCE):
        while True:
            value = condition()
            if value := (await value if inspect.isawaitable(value) else value):
                return value
            await anyio.sleep(0.01)


class Child:
    """`python ARGS`. By default, stdout and stderr are collected in the background."""

    def __init__(self, *args, env=None, read_stdout=True, read_stderr=True):
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(
            [sys.executable, *map(str, args)],
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            env={
                **os.environ,
                **{name: str(value) for name, value in (env or {}).items()},
            },
        )
        self.lines = queue.SimpleQueue()
        self._errors = []
        self._readers = []
        if read_stdout:
            self._collect(self.process.stdout, self.lines.put)
        if read_stderr:
            self._collect(self.process.stderr, self._errors.append)

    def _collect(self, stream, keep):
        reader = threading.Thread(
            target=lambda: [keep(line) for line in stream], daemon=True
        )
        reader.start()
        self._readers.append(reader)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.wait()
        if exception[0] is not None:
            print(self.stderr)
        for stream in (self.process.stdin, self.process.stdout, self.process.stderr):
            with suppress(OSError):
                stream.close()

    @property
    def stderr(self):
        return b"".join(self._errors).decode(errors="replace").replace("\r\n", "\n")

    def logged(self, text):
        wait_until(lambda: text in self.stderr, f"{text!r} on stderr")

    def send(self, *messages):
        frames = (
            one if isinstance(one, bytes) else json.dumps(one).encode() + b"\n"
            for one in messages
        )
        self.process.stdin.write(b"".join(frames))
        self.process.stdin.flush()

    def receive(self):
        return json.loads(self.lines.get(timeout=PATIENCE))

    def replies(self, count):
        """The next `count` replies by id, for calls that may end in any order."""
        return {reply["id"]: reply for reply in (self.receive() for _ in range(count))}

    def ask(self, message):
        self.send(message)
        return self.receive()

    def wait(self, timeout=PATIENCE):
        status = self.process.wait(timeout)
        for reader in self._readers:
            reader.join(5)
        return status

    def rest(self):
        """Close the input, wait for the exit, and give the messages still unread."""
        self.process.stdin.close()
        self.wait()
        return [self.receive() for _ in range(self.lines.qsize())]


class Web(httpx.Client):
    """A client of one HTTP server, with the key already set."""

    def __init__(self, child, port):
        headers = {
            "Authorization": f"Bearer {KEY}",
            "Accept": "application/json, text/event-stream",
        }
        super().__init__(
            base_url=f"http://127.0.0.1:{port}",
            headers=headers,
            timeout=PATIENCE,
            trust_env=False,
            verify=False,  # it speaks no TLS, and loading certificates is slow
        )
        self.child = child
        self.port = port
        self.url = f"http://127.0.0.1:{port}/mcp"

    def ask(self, message, headers=None, path="/mcp"):
        return self.post(
            path, json=message, headers={**headers_for(message), **(headers or {})}
        )

    def streamed(self, message, headers=None):
        return self.stream(
            "POST",
            "/mcp",
            json=message,
            headers={**headers_for(message), **(headers or {})},
        )

    def begin(self, message, headers=None, body=None):
        """Sends a request, and gives its socket without waiting for a reply."""
        headers = {"Authorization": self.headers["Authorization"], **(headers or {})}
        connection = socket.create_connection(("127.0.0.1", self.port), PATIENCE)
        connection.sendall(raw_post(message, headers, body))
        return connection

    def session(self, version="2025-11-25", capabilities=None):
        """The headers of a new session."""
        id = self.ask(initialize(version, capabilities)).headers["mcp-session-id"]
        return {"Mcp-Session-Id": id, "MCP-Protocol-Version": version}


@contextmanager
def serving_http(*args, env=None, port=None):
    """Run `python ARGS` as an HTTP server on loopback, and give a client of it."""
    port = port or free_port()
    settings = {
        "MCP_TRANSPORT": "http",
        "MCP_HTTP_HOST": "127.0.0.1",
        "PORT": port,
        "MCP_API_KEY": KEY,
    }
    with (
        Child(*args, env={**settings, **(env or {})}) as child,
        Web(child, port) as web,
    ):

        def answers():
            assert child.process.poll() is None, child.stderr
            with suppress(httpx.TransportError):
                return web.get("/healthz")

        wait_until(answers, "the server to listen")
        yield web
