"""The changes that the frameworks make to pydantic's JSON Schemas."""

from collections.abc import Callable
from typing import Any

Schema = dict[str, Any]

_MAPS = {"properties", "patternProperties", "dependentSchemas", "$defs"}
_LISTS = {"anyOf", "oneOf", "allOf", "prefixItems"}
_SINGLES = {"items", "additionalProperties", "propertyNames", "contentSchema", "not"}
_REFERENCE = "#/$defs/"


class _Recursive(Exception):
    pass


def without_titles(schema: Schema) -> Schema:
    """FastMCP's form. A title stays where nothing else says what a value is."""
    pruned = _map_children(schema, without_titles)
    if pruned.keys() - {"title", "default"} or "default" not in pruned:
        pruned.pop("title", None)
    return pruned


def inlined(schema: Schema) -> Schema:
    """With definitions in place of references, unless one of them is recursive."""
    definitions = schema.get("$defs", {})

    def expand(node: Schema, within: tuple[str, ...]) -> Schema:
        node = _map_children(node, lambda child: expand(child, within))
        node.pop("discriminator", None)  # its mapping names the definitions
        name = node.get("$ref", "").removeprefix(_REFERENCE)
        if name not in definitions:
            return node
        if name in within:
            raise _Recursive
        del node["$ref"]
        return expand(definitions[name], (*within, name)) | node

    try:
        return expand({key: schema[key] for key in schema if key != "$defs"}, ())
    except _Recursive:
        return schema


def with_object_root(schema: Schema) -> Schema:
    """A recursive model's schema is a bare reference, which the protocol forbids."""
    name = schema.get("$ref", "").removeprefix(_REFERENCE)
    if name not in schema.get("$defs", {}):
        return schema
    return {"$defs": schema["$defs"], **schema["$defs"][name]}


def _map_children(schema: Schema, change: Callable[[Schema], Schema]) -> Schema:
    def changed(child: Any) -> Any:
        return change(child) if isinstance(child, dict) else child

    copied = dict(schema)
    for keyword, value in schema.items():
        if keyword in _MAPS:
            copied[keyword] = {name: changed(child) for name, child in value.items()}
        elif keyword in _LISTS:
            copied[keyword] = [changed(child) for child in value]
        elif keyword in _SINGLES:
            copied[keyword] = changed(value)
    return copied
