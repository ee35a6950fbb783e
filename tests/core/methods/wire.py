"""Raw messages, to a server in memory or in a process."""

import json
from pathlib import Path

from tests.support import initialize, legacy, request

SERVER = Path(__file__).with_name("server.py")
LEGACY = ["2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25"]
ASKABLE = {
    "elicitation": {"form": {}, "url": {}},
    "sampling": {"tools": {}},
    "roots": {},
}


async def send(server, message):
    reply = await server.handle(json.dumps(message).encode())
    return reply and json.loads(reply)


async def speak(server, version, method, params=None):
    """The reply to one request, in any revision."""
    if version not in LEGACY:
        return await send(server, request(method, params))
    await send(server, initialize(version))
    return await send(server, legacy(method, params))


def old_call(name, arguments=None, *, id=1, **params):
    return legacy(
        "tools/call", {"name": name, "arguments": arguments or {}, **params}, id=id
    )


def accept(**content):
    return {"action": "accept", "content": content}


def again(message, reply, **answers):
    """`message` repeated with the state in `reply`, and these answers."""
    resumption = {
        "requestState": reply["result"]["requestState"],
        "inputResponses": answers,
    }
    return {
        **message,
        "id": message["id"] + 1,
        "params": {**message["params"], **resumption},
    }


def code_of(reply):
    return reply["error"]["code"]
