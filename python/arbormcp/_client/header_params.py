"""The arguments that a tool's schema wants repeated in `Mcp-Param-*` headers."""

from typing import Any

import msgspec
from msgspec import Raw

from arbormcp._declare.header_params import KEYWORD, mirrored_arguments
from arbormcp._log.logger import get_logger
from arbormcp._wire.errors import DefinitionError
from arbormcp._wire.messages import Json

log = get_logger("client")


# By tool: the name of each header, and the path of its argument.
HeaderParams = dict[str, tuple[tuple[str, tuple[str, ...]], ...]]


def header_params_of(tools: list[Json]) -> tuple[list[Json], HeaderParams]:
    """The tools whose `x-mcp-header` annotations are valid, and what those ask for.

    A client must not offer the others.
    """
    # Few listings have any, and encoding one is ten times as quick as walking it.
    if KEYWORD.encode() not in msgspec.json.encode(tools):
        return tools, {}
    known = {}
    valid = []
    for tool in tools:
        name = str(tool.get("name"))
        try:
            wanted = mirrored_arguments(tool.get("inputSchema", {}), name)
        except DefinitionError as error:
            log.warning("A tool is left out. %s", error)
            continue
        valid.append(tool)
        if wanted:
            known[name] = wanted
    return valid, known


def header_values(params: Json, known: HeaderParams) -> list[tuple[str, str]]:
    """The name and text of each header for this `tools/call`."""
    wanted = known.get(str(params.get("name")))
    if wanted is None:
        return []
    arguments = params.get("arguments")
    if isinstance(arguments, Raw):
        arguments = msgspec.json.decode(arguments)
    found = []
    for name, path in wanted:
        value = _at(path, arguments)
        if isinstance(value, str):
            found.append((name, value))
        elif value is not None:
            found.append((name, msgspec.json.encode(value).decode()))
    return found


def _at(path: tuple[str, ...], value: Any) -> Any:
    for key in path:
        if not isinstance(value, dict):
            return None
        value = value.get(key)
    return value
