"""A stdio server that misbehaves on request. Its argument sets how it starts."""

import json
import os
import signal
import sys
import time

manner = sys.argv[1]
calls = 0


def write(data):
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


def send(**message):
    write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")


def reply(id, text):
    send(id=id, result={"content": [{"type": "text", "text": str(text)}]})


def probe(id):
    if manner in ("modern", "slow"):
        send(id=id, result={"supportedVersions": ["2026-07-28"], "capabilities": {}})
    elif manner == "fragile":
        sys.exit(1)
    elif manner == "future":
        data = {"supported": ["2099-01-01"]}
        send(id=id, error={"code": -32022, "message": "Too old.", "data": data})
    elif manner != "silent":
        send(id=id, error={"code": -32601, "message": "Method not found"})


def call(id, name, arguments, token):
    if name == "noise":
        write(b"INFO: password=hunter2222\n\xff\xfe\n[1]\n{broken\n")
        send(id=10**9, result={})
        send(method="notifications/progress", params={"progressToken": []})
        print("key", os.environ["SERVICE_PAT"], file=sys.stderr, flush=True)
    elif name == "flood":
        write(b"junk\n" * 50_000)
        sys.stderr.write("chatter\n" * 50_000 + "x" * 3_000_000 + "\n")
        params = {"progressToken": token, "progress": 1}
        for _ in range(12_000):
            send(method="notifications/progress", params=params)
    elif name == "raw":
        return write(arguments["line"].replace("ID", str(id)).encode() + b"\n")
    elif name == "ping":
        send(id="p", method="ping", **arguments)
        return reply(id, sys.stdin.readline().strip())
    elif name == "withdraw":
        send(id="q", method="elicitation/create", params={"message": "Sure?"})
        sys.stdin.readline()  # The test sends something once it has been asked.
        send(method="notifications/cancelled", params={"requestId": "q"})
        sys.stdin.readline()
    elif name == "stubborn":
        signal.signal(signal.SIGTERM, lambda *_: print("TERM", file=sys.stderr))
        reply(id, os.getpid())
        time.sleep(60)
    elif name == "hold":
        return None
    return reply(id, calls)


print("started", file=sys.stderr, flush=True)
if manner == "broken":
    sys.exit("There is no such database.")
if manner == "slow":
    time.sleep(2.2)  # Past the two seconds after which it gets `initialize`.
while line := sys.stdin.readline():
    message = json.loads(line)
    id, params = message.get("id"), message.get("params", {})
    if manner == "mute":
        continue
    if message["method"] == "server/discover":
        probe(id)
    elif message["method"] == "initialize":
        send(id=id, result={"protocolVersion": "2024-11-05", "capabilities": {}})
    elif message["method"] == "subscriptions/listen":
        meta = {"_meta": {"io.modelcontextprotocol/subscriptionId": id}}
        granted = {**meta, "notifications": {"resourceSubscriptions": ["row://1"]}}
        send(method="notifications/subscriptions/acknowledged", params=granted)
        send(method="notifications/tools/list_changed", params=meta)
        send(method="notifications/cancelled", params={"requestId": id})
    elif message["method"] == "tools/list":
        send(id=id, result={"tools": [], "nextCursor": "again"})
    elif message["method"] == "tools/call":
        calls += 1
        token = params.get("_meta", {}).get("progressToken")
        call(id, params["name"], params["arguments"], token)
