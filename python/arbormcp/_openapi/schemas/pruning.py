"""Cuts a schema of the graph down to the part that guides the repair of one value.

Repair needs a tree, and the whole tree may be endless. This one is no deeper than the
value. It may allow more than the whole would, so the result is checked afterwards.
"""

from typing import Any

from arbormcp._openapi.parts import Json
from arbormcp._schema.shapes import Reading

MAX_NODES = 20_000

# Repair has no use for these.
_DROPPED = frozenset(
    [
        *("description", "allOf", "not", "if", "then", "else"),
        *("contains", "propertyNames", "dependentRequired"),
    ]
)


def pruned(schema: Json, value: Any, reading: Reading) -> Json:
    """The tree for `value`, as it was sent or as repair would read it."""
    return _Pruner(reading).tree(schema, [value])


class _Pruner:
    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self._nodes = 0

    def tree(self, schema: Json, values: list[Any]) -> Json:
        self._nodes += 1
        if not values or self._nodes > MAX_NODES:
            return {key: schema[key] for key in ("type", "enum") if key in schema}
        tree = {key: value for key, value in schema.items() if key not in _DROPPED}
        for keyword in ("anyOf", "oneOf"):
            if keyword in schema:
                tree[keyword] = [self.tree(one, values) for one in schema[keyword]]

        items: list[Any] = []
        fields: dict[str, list[Any]] = {}
        for value in map(self._reading.unquote, values):
            if isinstance(value, list):
                items += value
            elif isinstance(value, dict):
                for name, inner in value.items():
                    fields.setdefault(name, []).append(inner)
        self._cut_items(tree, items)
        self._cut_fields(tree, fields)
        return tree

    def _cut_items(self, tree: Json, items: list[Any]) -> None:
        if "items" in tree:
            tree["items"] = self.tree(tree["items"], items)
        if "prefixItems" in tree:
            tree["prefixItems"] = [self.tree(one, items) for one in tree["prefixItems"]]

    def _cut_fields(self, tree: Json, fields: dict[str, list[Any]]) -> None:
        named = tree.get("properties", {})
        if named:
            tree["properties"] = {
                name: self.tree(inner, fields.get(name, []))
                for name, inner in named.items()
            }
        rest = tree.get("additionalProperties")
        if tree.pop("patternProperties", None):
            tree.pop("additionalProperties", None)
        elif isinstance(rest, dict):
            others = [value for name in fields.keys() - named for value in fields[name]]
            tree["additionalProperties"] = self.tree(rest, others)
