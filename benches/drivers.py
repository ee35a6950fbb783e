"""Clients that load a server and check every reply."""

import os
import select
import subprocess
import tempfile
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from time import perf_counter

import msgspec

from benches.servers import API_KEY
from benches.workloads import INITIALIZE, INITIALIZED, LEGACY, META, MODERN


class Reply(msgspec.Struct, gc=False):
    id: int | None = None
    result: msgspec.Raw = msgspec.Raw()
    error: dict | None = None


decode_replies = msgspec.json.Decoder(Reply).decode_lines


class Pipe:
    """A child's stdio. It reads while it writes, so no side waits on a full pipe."""

    def __init__(self, process):
        self.input, self.output = process.stdin.fileno(), process.stdout.fileno()
        os.set_blocking(self.input, False)
        self.unsent, self.unread = bytearray(), bytearray()

    def write_some(self):
        try:
            del self.unsent[: os.write(self.input, self.unsent)]
        except BlockingIOError:
            return

    def exchange(self, requests=b""):
        """Queue `requests`, and wait for at least one reply."""
        self.unsent += requests
        while True:
            if self.unsent:
                self.write_some()
            if self.unsent and not select.select([self.output], [self.input], [])[0]:
                continue
            chunk = os.read(self.output, 65536)
            assert chunk, "the server closed its output"
            whole, newline, rest = chunk.rpartition(b"\n")
            if newline:
                whole, self.unread = self.unread + whole, bytearray(rest)
                return decode_replies(whole)
            self.unread += chunk


class StdioLoad:
    def __init__(self, process, calls, in_flight, era=MODERN):
        self.pipe, self.calls, self.in_flight = Pipe(process), calls, in_flight
        self.templates = [call.template(era) for call in calls]
        self.verified = [None] * len(calls)  # equal bytes need no second decoding
        self.next_id = 1
        if era == LEGACY:
            assert self.pipe.exchange(INITIALIZE + b"\n")[0].result
            self.pipe.unsent += INITIALIZED + b"\n"

    def __call__(self, seconds):
        """Calls a second, with the window kept full for `seconds` and then drained."""
        templates, verified, kinds = self.templates, self.verified, len(self.calls)
        pending, room, first, start = (
            set(),
            self.in_flight,
            self.next_id,
            perf_counter(),
        )
        while room or pending:
            ids = range(self.next_id, self.next_id + room)
            self.next_id += room
            pending.update(ids)
            replies = self.pipe.exchange(
                b"".join([templates[id % kinds] % id for id in ids])
            )
            for reply in replies:
                pending.remove(reply.id)
                if reply.result != verified[kind := reply.id % kinds]:
                    assert reply.error is None, reply.error
                    self.calls[kind].check(msgspec.json.decode(reply.result))
                    verified[kind] = reply.result.copy()
            room = len(replies) if perf_counter() - start < seconds else 0
        return (self.next_id - first) / (perf_counter() - start)


def list_tools(process):
    """The number of tools on all pages, and their size in bytes."""
    pipe, params, count, size = Pipe(process), {"_meta": META}, 0, 0
    while True:
        request = {"jsonrpc": "2.0", "id": 0, "method": "tools/list", "params": params}
        [reply] = pipe.exchange(msgspec.json.encode(request) + b"\n")
        page = msgspec.json.decode(reply.result, type=dict[str, msgspec.Raw])
        count += len(msgspec.json.decode(page["tools"], type=list[msgspec.Raw]))
        size += len(reply.result)
        if "nextCursor" not in page:
            return count, size
        params["cursor"] = page["nextCursor"]


def http_headers(call, era=MODERN):
    headers = {
        "Authorization": f"Bearer {API_KEY}",
        "Content-Type": "application/json",
        "Accept": "application/json, text/event-stream",
    }
    if call:
        headers["MCP-Protocol-Version"] = era
    if call and era == MODERN:
        headers |= {"Mcp-Method": call.method, "Mcp-Name": call.tool}
    return headers


def post(connection, body, headers):
    connection.request("POST", "/mcp", body, headers)
    response = connection.getresponse()
    return response, response.read()


def raw_post(call, id):
    body = call.template() % id
    headers = {"Host": "127.0.0.1", "Content-Length": len(body)} | http_headers(call)
    head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"POST /mcp HTTP/1.1\r\n{head}\r\n".encode() + body


class HTTPLoad:
    """Checks one reply to each call in full. wrk then requires the same bytes."""

    SAMPLE_ID = 1_000_000_000  # check.lua knows an id by its ten digits

    def __init__(self, port, calls, connections, era=MODERN):
        headers, self.samples = http_headers(calls[0], era), []
        with closing(HTTPConnection("127.0.0.1", port)) as connection:
            if era == LEGACY:
                response, _ = post(connection, INITIALIZE, http_headers(None))
                if session := response.getheader("Mcp-Session-Id"):
                    headers["Mcp-Session-Id"] = session
                post(connection, INITIALIZED, headers)
            for call in calls:
                response, body = post(
                    connection, call.template(era) % self.SAMPLE_ID, headers
                )
                assert response.status == 200, body
                call.check(
                    msgspec.json.decode(body[body.index(b"{") :])["result"]
                )  # it may be one event
                self.samples += (
                    call.template(era),
                    body.replace(b"%d" % self.SAMPLE_ID, b"%d"),
                )
        self.command = [
            "wrk",
            "-t1",
            f"-c{connections}",
            "-s",
            Path(__file__).with_name("check.lua"),
        ]
        self.command += [f"-H{name}: {value}" for name, value in headers.items()]
        self.command.append(f"http://127.0.0.1:{port}/mcp")

    def __call__(self, seconds):
        with tempfile.NamedTemporaryFile(buffering=0) as samples:
            samples.write(b"\0".join(self.samples))
            command = [*self.command, f"-d{max(1, round(seconds))}", "--", samples.name]
            output = subprocess.run(
                command, check=True, capture_output=True, text=True
            ).stdout
        right, wrong, microseconds = map(int, output.splitlines()[-1].split())
        assert right and not wrong, output
        return right / microseconds * 1e6
