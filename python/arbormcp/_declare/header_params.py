"""Finds the arguments that `x-mcp-header` has HTTP clients repeat in headers."""

import re
from collections.abc import Iterator

from arbormcp._jsonschema.walk import Schema, subschemas
from arbormcp._wire.errors import DefinitionError

Path = tuple[str, ...]

KEYWORD = "x-mcp-header"
_TOKEN = r"[!#$%&'*+.^_`|~0-9A-Za-z-]+"


def mirrored_arguments(root: Schema, where: str) -> tuple[tuple[str, Path], ...]:
    """Each header's name, with the path of its argument.

    Raises DefinitionError for a use of the keyword that makes clients drop the tool.
    """
    found: dict[str, tuple[str, Path]] = {}
    for schema, path in _marked(root, ()):
        name = schema[KEYWORD]
        is_token = isinstance(name, str) and re.fullmatch(_TOKEN, name)
        if not is_token or name.lower() in found:
            raise DefinitionError(
                f"{where}: {KEYWORD} {name!r} must be an HTTP token, used once."
            )
        if not path or schema.get("type") not in ("string", "integer", "boolean"):
            raise DefinitionError(
                f"{where}: {KEYWORD} {name!r} must be on a string, integer or "
                "boolean property, outside any array, union or reference."
            )
        found[name.lower()] = name, path
    return tuple(found.values())


def _marked(schema: Schema, path: Path | None) -> Iterator[tuple[Schema, Path | None]]:
    """The subschemas with the keyword. Only `properties` lead to one with a path."""
    if KEYWORD in schema:
        yield schema, path
    for steps, inner in subschemas(schema, unknown=True):
        if steps[0] == "properties" and path is not None:
            yield from _marked(inner, (*path, str(steps[1])))
        else:
            yield from _marked(inner, None)
