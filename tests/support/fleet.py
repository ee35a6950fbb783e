"""A real Redis, a round-robin proxy, and shorthand for the fleet tests."""

import itertools
import os
import re
import select
import shutil
import socket
import socketserver
import subprocess
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tests.support import call, free_port, request, wait_until

SERVER = Path(__file__).with_name("fleet_server.py")
TASKS = {"extensions": {"io.modelcontextprotocol/tasks": {}}, "elicitation": {}}
STATE_KEY = "a state key that the replicas share"
HOSTS = {
    "asyncio": {"MCP_HTTP_SERVER": "hypercorn"},
    "trio": {"MCP_HTTP_SERVER": "hypercorn", "MCP_BACKEND": "trio"},
    "uvicorn": {"MCP_HTTP_SERVER": "uvicorn"},
    "uvicorn-trio": {"MCP_HTTP_SERVER": "uvicorn", "MCP_BACKEND": "trio"},
}

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")


class Redis:
    password = "hunter2/with@signs"

    def __init__(self, directory):
        if shutil.which("redis-server") is None:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(
                "redis-server is not on PATH"
            )
        self.directory = directory
        self.port = free_port()
        self.url = f"redis://:hunter2%2Fwith%40signs@127.0.0.1:{self.port}"

    def start(self, *options):
        address = [
            "--bind",
            "127.0.0.1",
            "--port",
            str(self.port),
            "--requirepass",
            self.password,
        ]
        self.process = subprocess.Popen(
            ["redis-server", *address, "--save", "", *map(str, options)],
            cwd=self.directory,
            stdout=subprocess.DEVNULL,
        )
        wait_until(lambda: self.command("PING") == "PONG", "Redis to listen")

    def stop(self):
        self.process.kill()
        self.process.wait()

    def command(self, *words):
        command = ["redis-cli", "-h", "127.0.0.1", "-p", str(self.port), *words]
        env = {**os.environ, "REDISCLI_AUTH": self.password}
        return subprocess.run(
            command, env=env, capture_output=True, text=True
        ).stdout.strip()


@contextmanager
def round_robin(*ports, prefix="", strips=False):
    """Gives the proxy's port. Each request goes to the next server that accepts.

    One that is not below `prefix` gets no answer.
    """
    turns = itertools.count()

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with suppress(OSError):
                head = b""
                while b"\r\n\r\n" not in head and (more := self.request.recv(65536)):
                    head += more
                head = re.sub(rb"(?i)\r\nconnection: keep-alive", b"", head)
                if not head.partition(b" ")[2].startswith(prefix.encode() + b"/"):
                    return
                if strips:
                    head = head.replace(prefix.encode(), b"", 1)
                first = next(turns)
                for turn in range(first, first + len(ports)):
                    address = "127.0.0.1", ports[turn % len(ports)]
                    with (
                        suppress(ConnectionRefusedError),
                        socket.create_connection(address) as upstream,
                    ):
                        upstream.sendall(
                            head.replace(b"\r\n", b"\r\nConnection: close\r\n", 1)
                        )
                        return self.pipe(
                            {self.request: upstream, upstream: self.request}
                        )

        def pipe(self, other):
            while ready := select.select(list(other), [], [], 60)[0]:
                if not (data := ready[0].recv(65536)):
                    return
                other[ready[0]].sendall(data)

    class Proxy(socketserver.ThreadingTCPServer):
        daemon_threads, request_queue_size = True, 128

    with Proxy(("127.0.0.1", 0), Relay) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield proxy.server_address[1]
        finally:
            proxy.shutdown()


def start_task(web, name="work", **arguments):
    result = web.ask(call(name, arguments, capabilities=TASKS)).json()["result"]
    assert (result["resultType"], result["status"]) == ("task", "working")
    return result["taskId"]


def about_task(web, verb, id, **params):
    return web.ask(
        request(f"tasks/{verb}", {"taskId": id, **params}, capabilities=TASKS)
    )


def task_when(web, id, status):
    def reached():
        task = about_task(web, "get", id).json().get("result", {})
        return task.get("status") == status and task

    return wait_until(reached, f"the task to be {status}")


def accept(value):
    return {"action": "accept", "content": {"value": value}}


def reported(child, event):
    """The process ids that have reported `event`."""
    return [int(pid) for pid in re.findall(rf"<{event} (\d+)>", child.stderr)]


def assert_needs_store(response):
    assert response.status_code == 503
    assert "MCP_STORE_URL" in response.json()["error"]["message"]
