"""The listing of a server in this process, with what clients are not told."""

import anyio
import msgspec

from arbormcp._cli.listing import (
    PROMPTS,
    RESOURCES,
    SECTIONS,
    TEMPLATES,
    TOOLS,
    Section,
)
from arbormcp._client.messages import Json
from arbormcp._declare.definitions import Definition, Kind, Tool
from arbormcp._gateway.mounts import places
from arbormcp._server.server import Server
from arbormcp._support.settings import setting
from arbormcp._wire.errors import Error
from arbormcp._wire.revisions import NEWEST
from arbormcp.testing import Client

_KINDS: dict[str, Kind] = {
    TOOLS.member: "tool",
    RESOURCES.member: "resource",
    TEMPLATES.member: "template",
    PROMPTS.member: "prompt",
}


def declared_listing(server: Server) -> Json:
    """What is declared so far. Nothing is started, so plugins have added nothing."""
    listing: Json = {
        "server": {"name": server.name, "version": server.version},
        "protocolVersion": NEWEST.version,
    }
    instructions = server._launcher.blueprint.options.instructions
    if instructions:
        listing["instructions"] = instructions
    for member, kind in _KINDS.items():
        definitions = server._node.registry.tables[kind].values()
        listing[member] = [_entry(definition) for definition in definitions]
    return listing


def add_tool_search(server: Server, listing: Json) -> None:
    """Give a declared listing the tools of search, and mark those that it hides."""
    if not any(node.tool_search for node in server._node.family()):
        return
    from arbormcp._extensions.search.extension import ToolSearch

    search = ToolSearch(server._launcher.build_engine())
    for entry in listing[TOOLS.member]:
        if not search.lists(server._node.registry.tools[entry["name"]]):
            entry["hidden"] = True
    listing[TOOLS.member] += map(_plain, search.own_tools(NEWEST, destroys=True))


def started_listing(server: Server, timeout: float) -> Json:
    """Start the server, list it and stop it. Raises `Error`."""
    # Or the tools of a mounted server that is slow or down would just be missing.
    for place in places(server._node):
        place.mount.remote.required = True
    backend = setting("MCP_BACKEND")
    return anyio.run(_start_and_list, server, timeout, backend=backend)


def as_listed(entry: Json) -> Json:
    """An entry without the members that only a contract has."""
    return {key: entry[key] for key in entry if key not in ("scopes", "hidden")}


async def _start_and_list(server: Server, timeout: float) -> Json:
    with anyio.move_on_after(timeout):
        async with Client(server) as client:
            connection = client._connected()
            listing = declared_listing(server)
            for section in SECTIONS:
                listed = await connection.list_all(section.method, section.member)
                listing[section.member] = _merged(server, section, listed)
            return listing
    raise Error(f"The server had not finished after {timeout:g} s (--timeout).")


def _merged(server: Server, section: Section, listed: list[Json]) -> list[Json]:
    """The listed entries and the declared ones, each with what it demands."""
    registry = server._node.registry
    declared = registry.tables[_KINDS[section.member]]
    entries = {entry[section.key]: entry for entry in listed}
    if section is RESOURCES:
        # Those that a template lists are data, which comes and goes.
        for uri in entries.keys() - declared.keys():
            if registry.locate(uri) is not None:
                del entries[uri]
    for key, definition in declared.items():
        if key not in entries:
            entries[key] = {**_entry(definition), "hidden": True}
        entries[key]["scopes"] = sorted(definition.scopes)
        if isinstance(definition, Tool) and definition.task == "required":
            entries[key]["execution"] = {"taskSupport": "required"}
    return list(entries.values())


def _entry(definition: Definition) -> Json:
    return _plain(definition.info(NEWEST))


def _plain(info: object) -> Json:
    entry: Json = msgspec.json.decode(msgspec.json.encode(info))
    return entry
