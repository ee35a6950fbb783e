"""Finds the arguments that `x-mcp-header` has HTTP clients repeat in headers."""

import re
from collections.abc import Iterator
from typing import Any

from arbormcp._schema.shapes import Schema
from arbormcp._wire.errors import DefinitionError

Path = tuple[str, ...]

_KEYWORD = "x-mcp-header"
_TOKEN = r"[!#$%&'*+.^_`|~0-9A-Za-z-]+"
_SCHEMAS_BY_NAME = ("patternProperties", "dependentSchemas", "$defs", "definitions")
_DATA = ("const", "default", "enum", "examples")


def mirrored_arguments(root: Schema, where: str) -> tuple[tuple[str, Path], ...]:
    """Each header's name, with the path of its argument.

    Raises DefinitionError for a use of the keyword that makes clients drop the tool.
    """
    found: dict[str, tuple[str, Path]] = {}
    for schema, path in _marked(root, ()):
        name = schema[_KEYWORD]
        is_token = isinstance(name, str) and re.fullmatch(_TOKEN, name)
        if not is_token or name.lower() in found:
            raise DefinitionError(
                f"{where}: {_KEYWORD} {name!r} must be an HTTP token, used once."
            )
        if not path or schema.get("type") not in ("string", "integer", "boolean"):
            raise DefinitionError(
                f"{where}: {_KEYWORD} {name!r} must be on a string, integer or "
                "boolean property, outside any array, union or reference."
            )
        found[name.lower()] = name, path
    return tuple(found.values())


def _marked(schema: Any, path: Path | None) -> Iterator[tuple[Schema, Path | None]]:
    """The subschemas with the keyword. Only `properties` lead to one with a path."""
    if isinstance(schema, list):
        for item in schema:
            yield from _marked(item, None)
    if not isinstance(schema, dict):
        return
    for keyword, value in schema.items():
        if keyword == _KEYWORD:
            yield schema, path
        elif keyword == "properties" and isinstance(value, dict):
            for name, inner in value.items():
                yield from _marked(inner, None if path is None else (*path, name))
        elif keyword in _SCHEMAS_BY_NAME and isinstance(value, dict):
            yield from _marked(list(value.values()), None)
        elif keyword not in _DATA:
            yield from _marked(value, None)
