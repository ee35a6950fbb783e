"""A stdio server with sessions that starts at once, and does as it is told.

Its one argument is JSON: a result by method, in place of the usual one. "silence"
stands for no reply at all.
"""

import json
import os
import sys
import time

TOOLS = [
    "answer",
    "ask",
    "calls",
    "die",
    "environment",
    "flood",
    "hold",
    "quit",
    "raw",
    "relist",
    "repeat",
    "touch",
]
results = {
    "initialize": {
        "protocolVersion": "2025-11-25",
        "capabilities": {"tools": {}, "resources": {"subscribe": True}},
    },
    "tools/list": {"tools": [{"name": name, "inputSchema": {}} for name in TOOLS]},
    "resources/list": {"resources": []},
    "ping": {},
    **json.loads(sys.argv[1]),
}
received = []  # Each tool that was called, cancellation and subscription.
asking = {}
listings = 0


def write(line):
    sys.stdout.write(line + "\n")
    sys.stdout.flush()


def send(**message):
    write(json.dumps({"jsonrpc": "2.0", **message}))


def reply(id, value):
    send(id=id, result={"content": [{"type": "text", "text": json.dumps(value)}]})


def call(id, name, arguments, line):
    if name == "calls":
        facts = {"pid": os.getpid(), "calls": received, "lists": listings}
        return reply(id, {**facts, "unanswered": len(asking)})
    received.append(name)
    if name == "answer":
        send(id=id, **arguments)
    elif name == "ask":
        asking[f"q{id}"] = id
        form = {"type": "object", "properties": arguments.get("fields", {})}
        params = {"message": "Sure?", "requestedSchema": form}
        method = arguments.get("method", "elicitation/create")
        send(id=f"q{id}", method=method, params=params)
    elif name == "die":
        os._exit(3)
    elif name == "environment":
        reply(id, dict(os.environ))
    elif name == "flood":
        write("junk\n" * 2_000)
        for _ in range(500):
            send(method="notifications/tools/list_changed")
        reply(id, None)
    elif name == "quit":
        reply(id, os.getpid())
        os._exit(0)
    elif name == "relist":  # Its arguments are results by method, from now on.
        results.update(arguments)
        for changed in "tools", "resources":
            send(method=f"notifications/{changed}/list_changed")
        reply(id, None)
    elif name == "touch":
        if f"resources/subscribe {arguments['uri']}" in received:
            uri = arguments["uri"] + arguments.get("part", "")
            send(method="notifications/resources/updated", params={"uri": uri})
        reply(id, None)
    elif name == "raw":
        write(arguments["line"].replace("ID", str(id)))
    elif name == "repeat":
        reply(id, line)
    return None


if "lock" in results:  # Only one copy can run.
    lock = open(results["lock"], "w")  # noqa: SIM115
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(lock.fileno(), msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
time.sleep(results.get("delay", 0))
while not os.path.exists(results.get("wait for", ".")):
    time.sleep(0.01)
for line in sys.stdin:
    message = json.loads(line)
    id, method, params = message.get("id"), message.get("method"), message.get("params")
    listings += method == "tools/list"
    if method is None:
        if id in asking:  # Or the question was a line of `raw`.
            reply(asking.pop(id), message.get("result") or message["error"])
    elif method == "notifications/cancelled":
        received.append("cancelled")
    elif method in ("resources/subscribe", "resources/unsubscribe"):
        received.append(f"{method} {params['uri']}")
        send(id=id, result={})
    elif id is None or results.get(method) == "silence":
        continue
    elif method in results:
        send(id=id, result=results[method])
    elif method == "tools/call":
        call(id, params["name"], params["arguments"], line)
    else:
        send(id=id, error={"code": -32601, "message": "Method not found"})
