"""The state of a server's mounts: `Server.status()` and `/statusz`."""

from collections.abc import Iterator
from typing import Any

import msgspec

from arbormcp._core.call.peer import Peer
from arbormcp._core.methods.extension import Receive, Scope, Send
from arbormcp._core.methods.server_run import ServerRun
from arbormcp._declare.node import ServerNode, prefix_of
from arbormcp._wire.messages import Json

SCOPES = frozenset(["status"])


def status_of(node: ServerNode, run: ServerRun | None) -> Json:
    """As `Server.status`. It only reads, so any thread may ask."""
    reports: dict[object, Json] = {}
    if run is not None and any(member.remotes for member in node.family()):
        from arbormcp._gateway.gateway import Gateway

        for extension in run.catalog.extensions:
            if isinstance(extension, Gateway):
                reports = extension.mounted.reports()
    servers: Json = {}
    for name, report in _reports(node, "", reports, is_serving=run is not None):
        key, count = name, 1
        while key in servers:
            count += 1
            key = f"{name}.{count}"
        servers[key] = {
            "state": "idle",
            "error": None,
            "restarts": 0,
            "connections": 0,
            "tools": 0,
            "contract": None,
            **report,
        }
    return {"servers": servers}


def _reports(
    node: ServerNode, prefix: str, known: dict[object, Json], *, is_serving: bool
) -> Iterator[tuple[str, dict[str, Any]]]:
    for remote in tuple(node.remotes):
        yield prefix + remote.name, known.get(remote, {})
    for child in tuple(node.children):
        state = "up" if is_serving else "idle"
        report = {"state": state, "error": child.fault, "tools": child.count_tools()}
        yield prefix + child.name, report
        inner = prefix + prefix_of(child.namespace)
        yield from _reports(child.child, inner, known, is_serving=is_serving)
    for child in tuple(node.starting):
        yield prefix + child.name, {"state": "starting"}
    for name, reason in node.unmountable.items():
        yield prefix + name, {"state": "down", "error": reason}


async def serve_status(
    run: ServerRun, peer: Peer, scope: Scope, receive: Receive, send: Send
) -> None:
    """Raises a `Refusal` for a caller without the scope."""
    peer.authorize(SCOPES)
    body = msgspec.json.encode(status_of(run.node, run))
    headers = [(b"content-type", b"application/json"), (b"cache-control", b"no-store")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": body})
