"""A stdio server with sessions that starts at once, and remembers who has called it."""

import json
import os
import sys

RESULTS = {
    "initialize": {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}},
    "tools/list": {"tools": [{"name": "greet"}]},
}
users = set()

for line in sys.stdin:
    message = json.loads(line)
    if "id" not in message:
        continue
    result = RESULTS.get(message["method"], {})
    if message["method"] == "tools/call":
        users.add(message["params"]["arguments"]["user"])
        result = {"content": [], "structuredContent": [sorted(users), os.getpid()]}
    print(json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result}))
    sys.stdout.flush()
