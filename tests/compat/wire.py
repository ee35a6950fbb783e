"""A bare stdio client, which records exactly what a server says."""

import json
import os
import queue
import signal
import subprocess
import tempfile
import threading
from contextlib import contextmanager, suppress

PATIENCE = 60
LISTINGS = {
    "tools/list": "tools",
    "resources/list": "resources",
    "resources/templates/list": "resourceTemplates",
    "prompts/list": "prompts",
}


class Ended(Exception):
    """The server left, or fell silent. The text is the end of its stderr."""


class Connection:
    def __init__(self, process, log, patience):
        self.process = process
        self.log = log
        self.patience = patience
        self.lines = queue.Queue()
        self.last_id = 0
        self.asked = []
        self.notices = []
        self.action = "accept"
        threading.Thread(target=self.pump, daemon=True).start()

    def pump(self):
        for line in self.process.stdout:
            self.lines.put(line)
        self.lines.put(b"")

    def stderr(self):
        return os.pread(self.log.fileno(), 1 << 24, 0).decode(errors="replace")

    def send(self, **message):
        with suppress(BrokenPipeError):
            line = json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n"
            self.process.stdin.write(line)
            self.process.stdin.flush()

    def receive(self):
        while True:
            try:
                line = self.lines.get(timeout=self.patience)
            except queue.Empty:
                raise Ended("no answer\n" + self.stderr()[-3000:]) from None
            if not line:
                self.process.wait(self.patience)
                raise Ended(self.stderr()[-3000:])
            if line.startswith(b"{"):
                return json.loads(line)

    def request(self, method, **params):
        """The result, or {"error": ...}. Questions are answered on the way."""
        self.last_id += 1
        self.send(id=self.last_id, method=method, params=params)
        while True:
            message = self.receive()
            if "method" not in message:
                return message.get("result", {"error": message.get("error")})
            if "id" in message:
                self.asked.append(message.get("params"))
                self.send(id=message["id"], result=self.answer(message))
            else:
                self.notices.append(message)

    def call(self, name, /, **arguments):
        return self.request("tools/call", name=name, arguments=arguments)

    def answer(self, question):
        match question["method"]:
            case "elicitation/create" if self.action != "accept":
                return {"action": self.action}
            case "elicitation/create" if "url" in question["params"]:
                return {"action": "accept"}
            case "elicitation/create":
                form = question["params"].get("requestedSchema", {})
                return {"action": "accept", "content": sample_of(form, form) or {}}
            case "sampling/createMessage":
                text = {"type": "text", "text": "sampled"}
                return {"role": "assistant", "content": text, "model": "test"}
            case "roots/list":
                return {"roots": [{"uri": "file:///nowhere", "name": "root"}]}
        return {}

    def listing(self, method):
        entries, params = [], {}
        while True:
            page = self.request(method, **params)
            entries += page.get(LISTINGS[method], ())
            if not page.get("nextCursor"):
                return entries
            params = {"cursor": page["nextCursor"]}


@contextmanager
def connected(command, env, cwd=None, patience=PATIENCE):
    """Starts the server and opens a session. Raises Ended if it does not start."""
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            [str(word) for word in command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env=env,
            cwd=cwd,
            start_new_session=True,
        )
        try:
            connection = Connection(process, log, patience)
            connection.greeting = connection.request(
                "initialize",
                protocolVersion="2025-11-25",
                capabilities={
                    "elicitation": {"form": {}, "url": {}},
                    "sampling": {},
                    "roots": {},
                },
                clientInfo={"name": "comparer", "version": "1"},
            )
            connection.send(method="notifications/initialized")
            yield connection
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            with suppress(BrokenPipeError):
                process.stdin.close()


def sample_of(schema, root, depth=0):
    """Some value that fits a JSON Schema."""
    if "$ref" in schema:
        schema = root["$defs"][schema["$ref"].rpartition("/")[2]]
    if "const" in schema:
        return schema["const"]
    if "enum" in schema:
        return schema["enum"][0]
    for arms in (schema.get("anyOf"), schema.get("oneOf")):
        if arms:
            return sample_of(arms[0], root, depth)
    match schema.get("type"):
        case "object":
            fields = schema.get("properties", {})
            names = schema.get("required", ()) if depth < 4 else ()
            return {name: sample_of(fields[name], root, depth + 1) for name in names}
        case "array":
            return [sample_of(schema.get("items", {}), root, depth + 1)]
        case "integer" | "number":
            return max(2, schema.get("minimum", 2))
        case "boolean":
            return True
    return "2025-01-02" if schema.get("format") == "date" else "sample"
