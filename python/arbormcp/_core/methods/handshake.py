"""How a client learns what the server is, in both eras."""

from typing import TYPE_CHECKING, Any

from msgspec.json import encode

from arbormcp._core.call.call import Call, Peer
from arbormcp._core.call.options import Options
from arbormcp._extensions.static_lists import visible_lists
from arbormcp._wire.messages import present
from arbormcp._wire.params import PREFIX, TASKS_EXTENSION, Initialize, Params, SetLevel
from arbormcp._wire.revisions import LEGACY, NEWEST_LEGACY, REVISIONS, Revision

if TYPE_CHECKING:
    from arbormcp._core.engine.engine import Engine


def capabilities(revision: Revision) -> dict[str, Any]:
    """Every feature is declared, since a running server can gain its first tool, resource or prompt."""
    return present(
        tools={"listChanged": True},
        prompts={"listChanged": True},
        resources={"listChanged": True, "subscribe": True},
        logging={},
        completions={} if revision.completions else None,
        extensions={TASKS_EXTENSION: {}} if revision.stateless else None,
    )


def _identity(options: Options, revision: Revision) -> dict[str, Any]:
    return present(
        name=options.name,
        version=options.version,
        title=options.title if revision.titles else None,
        icons=options.icons if revision.icons else None,
    )


async def discover(call: Call, params: Params) -> dict[str, Any]:
    options = call.engine.options
    return present(
        supportedVersions=list(REVISIONS),
        capabilities=capabilities(call.revision),
        instructions=options.instructions,
        ttlMs=int(options.cache_ttl * 1000),
        cacheScope=options.cache_scope,
        _meta={PREFIX + "serverInfo": _identity(options, call.revision)},
    )


async def initialize(call: Call, params: Initialize) -> dict[str, Any]:
    engine, options = call.engine, call.engine.options
    revision = call.revision = LEGACY.get(params.protocol_version, NEWEST_LEGACY)
    call.peer.session = engine.sessions.begin(call.peer, revision, params.capabilities)
    return present(
        protocolVersion=revision.version,
        capabilities=capabilities(revision),
        serverInfo=_identity(options, revision),
        instructions=options.instructions,
    )


async def ping(call: Call, params: Params) -> dict[str, Any]:
    return {}


async def set_level(call: Call, params: SetLevel) -> dict[str, Any]:
    # Without a session there is nothing to remember it by, but clients send it unasked.
    if call.session is not None:
        await call.engine.sessions.set("level", call.session, params.level)
    return {}


def greeting(engine: "Engine", peer: Peer) -> bytes:
    """For clients that take the first line as the server's introduction."""
    name, version = engine.options.name, engine.options.version
    lists = visible_lists(engine.registry, peer)
    return encode(
        {
            "name": name,
            "version": version,
            "capabilities": capabilities(NEWEST_LEGACY),
            "lists": lists,
        }
    )
