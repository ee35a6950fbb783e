"""What the command line needs to know of a `Server`, and clients are not told."""

from collections.abc import Collection
from dataclasses import fields, replace
from typing import Any

import msgspec

from arbormcp._declare.definitions import Definition, Tool
from arbormcp._lifecycle.parts import Use, in_starting_order
from arbormcp._support.settings import GROUPS, Limits, setting
from arbormcp._wire.listings import LISTINGS, ListMethod
from arbormcp._wire.messages import Json
from arbormcp._wire.revisions import NEWEST

from .assembly import check_definitions
from .runnable import make_plan
from .server import Server


def defer_to_environment(server: Server, variables: Collection[str]) -> None:
    """Make these variables beat the arguments that the server was given."""
    blueprint = server._launcher.blueprint
    if "MCP_TELEMETRY" in variables:
        blueprint.telemetry = None
    if "MCP_MAX_RESULT_TOKENS" in variables:
        blueprint.node.max_tokens = None
    if blueprint.limits is not None:
        unset: dict[str, Any] = {
            spec.name: None
            for spec in fields(Limits)
            if spec.metadata["variable"] in variables
        }
        blueprint.limits = replace(blueprint.limits, **unset)


def check_start(server: Server) -> None:
    """Do all that `run` does before it starts anything. Raises `StartupError`."""
    for plugin in _plugins(server):
        plugin.checked_config()
    for one in GROUPS["server"]:
        setting(one.variable)
    http = make_plan(None, None, None, None, False).http
    engine = server._launcher.build_engine(http.workers if http else 1)
    if http is not None:
        from arbormcp._transport.http_servers.listener import check_tls
        from arbormcp._transport.http_servers.servers import choose_http_server

        choose_http_server(http)
        check_tls(http)
        server.http_app(http)
    elif not (in_starting_order(server._node) or has_remotes(server)):
        check_definitions(engine)


def has_plugins(server: Server) -> bool:
    return bool(_plugins(server))


def has_remotes(server: Server) -> bool:
    return bool(_remotes(server))


def has_parts(server: Server) -> bool:
    """Whether it has anything at all: a definition, a lifespan or a mounted server."""
    return bool(server._node.parts or server._node.registry.all())


def require_remotes(server: Server) -> None:
    """Make the start wait for each mounted `Remote`, and fail if one is down."""
    for remote in _remotes(server):
        remote.required = True


def declared_listing(server: Server) -> Json:
    """What is declared so far. Before the start, plugins have added nothing."""
    listing: Json = {
        "server": {"name": server.name, "version": server.version},
        "protocolVersion": NEWEST.version,
    }
    instructions = server._launcher.blueprint.options.instructions
    if instructions:
        listing["instructions"] = instructions
    for section in LISTINGS.values():
        definitions = server._node.registry.tables[section.kind].values()
        listing[section.member] = [_entry(definition) for definition in definitions]
    return listing


def add_tool_search(server: Server, listing: Json) -> None:
    """Give a declared listing the tools of search, and mark those that it hides."""
    if not any(node.tool_search for node in server._node.family()):
        return
    from arbormcp._extensions.search.extension import ToolSearch

    search = ToolSearch(server._launcher.build_engine())
    for entry in listing["tools"]:
        if not search.lists(server._node.registry.tools[entry["name"]]):
            entry["hidden"] = True
    listing["tools"] += map(_plain, search.own_tools(NEWEST, destroys=True))


def with_declared(
    server: Server, section: ListMethod, listed: list[Json]
) -> list[Json]:
    """A running server's listed and hidden entries, each with its scopes."""
    registry = server._node.registry
    declared = registry.tables[section.kind]
    entries = {entry[section.key]: entry for entry in listed}
    if section.kind == "resource":
        # Those that a template lists are data, which comes and goes.
        for uri in entries.keys() - declared.keys():
            if registry.locate(uri) is not None:
                del entries[uri]
    for key, definition in declared.items():
        if key not in entries:
            entries[key] = {**_entry(definition), "hidden": True}
        entries[key]["scopes"] = sorted(definition.scopes)
        if isinstance(definition, Tool) and definition.aliases:
            entries[key]["aliases"] = list(definition.aliases)
        if isinstance(definition, Tool) and definition.task == "required":
            entries[key]["execution"] = {"taskSupport": "required"}
    return list(entries.values())


def _plugins(server: Server) -> list[Use]:
    return [part for part in in_starting_order(server._node) if isinstance(part, Use)]


def _remotes(server: Server) -> list[Any]:
    from arbormcp._gateway.mounts import places

    return [place.mount.remote for place in places(server._node)]


def _entry(definition: Definition) -> Json:
    return _plain(definition.info(NEWEST))


def _plain(info: object) -> Json:
    entry: Json = msgspec.json.decode(msgspec.json.encode(info))
    return entry
