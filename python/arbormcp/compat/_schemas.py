"""The changes that the frameworks make to pydantic's JSON Schemas."""

from arbormcp._jsonschema.walk import map_subschemas
from arbormcp._wire.messages import Schema

_REFERENCE = "#/$defs/"


class _Recursive(Exception):
    pass


def without_titles(schema: Schema) -> Schema:
    """FastMCP's form. A title stays where nothing else says what a value is."""
    pruned = map_subschemas(schema, without_titles)
    if pruned.keys() - {"title", "default"} or "default" not in pruned:
        pruned.pop("title", None)
    return pruned


def inlined(schema: Schema) -> Schema:
    """With definitions in place of references, unless one of them is recursive."""
    definitions = schema.get("$defs", {})

    def expand(node: Schema, within: tuple[str, ...]) -> Schema:
        node = map_subschemas(node, lambda child: expand(child, within))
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
