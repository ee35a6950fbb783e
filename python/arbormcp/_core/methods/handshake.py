"""`initialize` and `server/discover`, with `ping` and `logging/setLevel`."""

from typing import Any

from arbormcp._core.call.call import Call, Options
from arbormcp._core.call.peer import read_client
from arbormcp._wire.messages import present
from arbormcp._wire.params import PREFIX, Initialize, Params, SetLevel
from arbormcp._wire.revisions import LEGACY, NEWEST_LEGACY, REVISIONS, Revision

from .catalog import Catalog


def capabilities(catalog: Catalog, revision: Revision) -> dict[str, Any]:
    """Every feature is declared, since a running server can gain its first tool."""
    declared: dict[str, Any] = {
        "tools": {"listChanged": True},
        "prompts": {"listChanged": True},
        "resources": {"listChanged": True, "subscribe": True},
        "logging": {},
    }
    if revision.completions:
        declared["completions"] = {}
    for extension in catalog.extensions:
        if theirs := extension.capabilities(revision):
            declared.setdefault("extensions", {}).update(theirs)
    return declared


async def discover(catalog: Catalog, call: Call, params: Params) -> dict[str, Any]:
    options = call.services.options
    instructions, scope = options.instructions, options.cache_scope
    if not instructions and (instructions := await _instructions(catalog, call)):
        scope = "private"  # Another caller may be told of other sources.
    return present(
        supportedVersions=list(REVISIONS),
        capabilities=capabilities(catalog, call.revision),
        instructions=instructions,
        ttlMs=int(options.cache_ttl * 1000),
        cacheScope=scope,
        _meta={PREFIX + "serverInfo": identity(options, call.revision)},
    )


async def initialize(
    catalog: Catalog, call: Call, params: Initialize
) -> dict[str, Any]:
    options = call.services.options
    revision = call.revision = LEGACY.get(params.protocol_version, NEWEST_LEGACY)
    call.peer.session = call.services.sessions.begin(
        call.peer, revision, params.capabilities, read_client(params.client_info)
    )
    return present(
        protocolVersion=revision.version,
        capabilities=capabilities(catalog, revision),
        serverInfo=identity(options, revision),
        instructions=options.instructions or await _instructions(catalog, call),
    )


async def _instructions(catalog: Catalog, call: Call) -> str | None:
    texts = [await source.instructions(call) for source in catalog.sources]
    return "\n\n".join(filter(None, texts)) or None


async def ping(call: Call, params: Params) -> dict[str, Any]:
    return {}


async def set_level(call: Call, params: SetLevel) -> dict[str, Any]:
    # Without a session there is nothing to remember it by, but clients send it unasked.
    if call.session is not None:
        await call.services.sessions.set_level(call.session, params.level)
    return {}


def identity(options: Options, revision: Revision) -> dict[str, Any]:
    identity: dict[str, Any] = {"name": options.name, "version": options.version}
    if revision.titles:
        identity["title"] = options.title
    if revision.icons:
        identity["icons"] = options.icons
        identity["description"] = options.description
        identity["websiteUrl"] = options.website_url
    return present(**identity)
