"""The arguments that a tool's schema wants repeated in `Mcp-Param-*` headers."""

from typing import Any

import msgspec
from msgspec import Raw

from arbormcp._declare.header_params import mirrored_arguments
from arbormcp._log.logger import get_logger
from arbormcp._wire.errors import DefinitionError

from .messages import Json

log = get_logger("client")


class HeaderParams:
    """Each tool's header names and argument paths, from the latest listing."""

    def __init__(self) -> None:
        self.known: dict[str, tuple[tuple[str, tuple[str, ...]], ...]] = {}

    def learn(self, tools: list[Json]) -> list[Json]:
        """The tools whose annotations are valid. A client must not offer the others."""
        known = {}
        valid = []
        for tool in tools:
            name = str(tool.get("name"))
            try:
                mirrored = mirrored_arguments(tool.get("inputSchema", {}), name)
            except DefinitionError as error:
                log.warning("A tool is left out. %s", error)
                continue
            valid.append(tool)
            if mirrored:
                known[name] = mirrored
        self.known = known
        return valid

    def values(self, params: Json) -> list[tuple[str, str]]:
        """The name and text of each header for this `tools/call`."""
        mirrored = self.known.get(str(params.get("name")))
        if mirrored is None:
            return []
        arguments = params.get("arguments")
        if isinstance(arguments, Raw):
            arguments = msgspec.json.decode(arguments)
        found = []
        for name, path in mirrored:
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
