"""One way to call the audited server on either transport, in either era."""

import json
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from tests.support import (
    MODERN,
    PREFIX,
    Child,
    events,
    initialize,
    legacy,
    notification,
    request,
    serving_http,
    wait_until,
)

SERVER = Path(__file__).with_name("audited_server.py")
LEGACY = "2025-11-25"
ADA = {"Authorization": "Bearer the-key-of-ada-0123456789"}
PROMETHEUS_KEY = "the-key-of-prometheus-0123"
FORMS = {"elicitation": {}}


def lines_of(path):
    """The whole lines of a JSON Lines file."""
    return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]]


class Tail:
    """Reads a JSON Lines file as it grows."""

    def __init__(self, path):
        self.path = path
        self._seen = 0

    def new(self, at_least=0):
        wait_until(lambda: len(lines_of(self.path)) >= self._seen + at_least, "records")
        lines = lines_of(self.path)[self._seen :]
        self._seen += len(lines)
        return lines


class Caller:
    """A client named "test" that takes forms. Over HTTP it is ada."""

    def __init__(self, revision, child, web=None):
        self.child, self.web = child, web
        self.is_modern = revision == MODERN
        self.headers = dict(ADA)
        self._ids = count(2)
        if not self.is_modern:
            hello = initialize(revision, FORMS)
            if web is None:
                child.ask(hello)
            else:
                session = web.ask(hello, ADA).headers["mcp-session-id"]
                self.headers["Mcp-Session-Id"] = session
                self.headers["MCP-Protocol-Version"] = revision

    def message(self, method, params, meta=None):
        if not self.is_modern:
            return legacy(method, params | {"_meta": meta or {}}, id=next(self._ids))
        meta = {PREFIX + "clientInfo": {"name": "test", "version": "1"}, **(meta or {})}
        return request(
            method, params, id=next(self._ids), capabilities=FORMS, meta=meta
        )

    def ask(self, method, params, action=None):
        """The last reply. Each question is answered with `action`."""
        answer = {"action": action, "content": {}}
        with self._exchange(self.message(method, params)) as incoming:
            for reply in incoming:
                if "method" not in reply:
                    break
                if reply["method"] == "elicitation/create":
                    self._post({"jsonrpc": "2.0", "id": reply["id"], "result": answer})
        result = reply.get("result", {})
        if result.get("resultType") != "input_required":
            return reply
        resumed = {
            "requestState": result["requestState"],
            "inputResponses": dict.fromkeys(result["inputRequests"], answer),
        }
        return self.ask(method, params | resumed, action)

    def call(self, name, arguments=None, action=None):
        params = {"name": name, "arguments": {} if arguments is None else arguments}
        return self.ask("tools/call", params, action)

    def cancel_once_begun(self, name):
        message = self.message("tools/call", {"name": name}, {"progressToken": 1})
        with self._exchange(message) as incoming:
            assert next(incoming)["method"] == "notifications/progress"
            if self.web is None or not self.is_modern:  # Else leaving cancels it.
                params = {"requestId": message["id"]}
                self._post(notification("notifications/cancelled", params))

    @contextmanager
    def _exchange(self, message):
        if self.web is None:
            self.child.send(message)
            yield iter(self.child.receive, None)
            return
        with self.web.streamed(message, self.headers) as response:
            if "event-stream" in response.headers["content-type"]:
                yield events(response)
            else:
                yield iter([json.loads(response.read())])

    def _post(self, message):
        if self.web is None:
            self.child.send(message)
        else:
            self.web.ask(message, self.headers)


@contextmanager
def calling(transport, revision=MODERN, **env):
    if transport == "stdio":
        with Child(SERVER, env=env) as child:
            yield Caller(revision, child)
    else:
        with serving_http(SERVER, env=env) as web:
            yield Caller(revision, web.child, web)
