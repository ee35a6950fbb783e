"""Cuts a schema of the graph down to the part that applies to one value.

Repair needs a tree, and the whole tree may be endless. This one is no deeper than the
value, and passes and refuses that value just as the whole would.
"""

from typing import Any

from arbormcp._schema.shapes import Reading

from ..document.parts import Json

_SAME_VALUE = ("not", "if", "then", "else")
_MEMBERS = ("anyOf", "oneOf", "allOf")


def pruned(schema: Json, values: list[Any], reading: Reading) -> Json:
    """The tree that applies to any of `values`, as sent or as repair would read them."""
    if not values:
        return {key: schema[key] for key in ("type", "enum") if key in schema}
    tree = {key: value for key, value in schema.items() if key != "description"}
    for keyword in _SAME_VALUE:
        if keyword in schema:
            tree[keyword] = pruned(schema[keyword], values, reading)
    for keyword in _MEMBERS:
        if keyword in schema:
            tree[keyword] = [pruned(one, values, reading) for one in schema[keyword]]

    items: list[Any] = []
    fields: dict[str, list[Any]] = {}
    for value in map(reading.unquote, values):
        if isinstance(value, list):
            items += value
        elif isinstance(value, dict):
            for name, inner in value.items():
                fields.setdefault(name, []).append(inner)
    _prune_items(tree, items, reading)
    _prune_fields(tree, fields, reading)
    return tree


def _prune_items(tree: Json, items: list[Any], reading: Reading) -> None:
    for keyword in ("items", "contains"):
        if keyword in tree:
            tree[keyword] = pruned(tree[keyword], items, reading)
    if "prefixItems" in tree:
        leading = tree["prefixItems"]
        tree["prefixItems"] = [pruned(one, items, reading) for one in leading]


def _prune_fields(tree: Json, fields: dict[str, list[Any]], reading: Reading) -> None:
    named = tree.get("properties", {})
    if named:
        tree["properties"] = {
            name: pruned(inner, fields.get(name, []), reading)
            for name, inner in named.items()
        }
    if "propertyNames" in tree:
        tree["propertyNames"] = pruned(tree["propertyNames"], list(fields), reading)
    if isinstance(tree.get("additionalProperties"), dict):
        others = [value for name in fields.keys() - named for value in fields[name]]
        rest = tree["additionalProperties"]
        tree["additionalProperties"] = pruned(rest, others, reading)
    if "patternProperties" in tree:
        every = [value for values in fields.values() for value in values]
        tree["patternProperties"] = {
            pattern: pruned(inner, every, reading)
            for pattern, inner in tree["patternProperties"].items()
        }
