"""Writes a schema of the graph out as a tree that every host takes.

Some hosts refuse `$ref`, so nothing is shared. An object that contains itself, or for
which there is no room, is published without its properties. Calls are still checked
against the whole schema.
"""

from collections import deque

from arbormcp._openapi.parts import Json

MAX_DEPTH = 10
MAX_NODES = 5_000

# The properties come later, if there is room. The rest is enforced but not shown.
_HELD_BACK = frozenset(
    [
        *("properties", "required", "additionalProperties", "patternProperties"),
        *("allOf", "not", "if", "then", "else", "contains", "propertyNames"),
    ]
)
_NESTING = _HELD_BACK | {"items", "prefixItems", "anyOf", "oneOf"}

_Ancestors = tuple[int, ...]


def publish(root: Json, budget: int) -> Json:
    """An object's tree. Below its own properties, it has about `budget` bytes."""
    return _Tree(budget).grow(root)


class _Tree:
    """Grows a level at a time, so that the deepest objects are those left plain."""

    def __init__(self, budget: int) -> None:
        self._room = budget
        self._nodes = 0
        self._plain: deque[tuple[Json, Json, _Ancestors]] = deque()

    def grow(self, root: Json) -> Json:
        tree: Json = {"type": "object", "properties": {}}
        self._expand(tree, root, ())
        while self._plain:
            written, schema, ancestors = self._plain.popleft()
            # A body that is one argument deserves what a flat one gets.
            is_body = len(ancestors) == 1 and schema is root["properties"].get("body")
            if is_body or self._fits(schema):
                self._expand(written, schema, ancestors)
        return tree

    def _fits(self, schema: Json) -> bool:
        properties = schema["properties"]
        if len(properties) * 30 > self._room:
            return False
        return sum(map(_size, properties.values())) <= self._room

    def _expand(self, written: Json, schema: Json, ancestors: _Ancestors) -> None:
        ancestors = (*ancestors, id(schema["properties"]))
        written["properties"] = {
            name: self._outline(inner, ancestors)
            for name, inner in schema["properties"].items()
        }
        self._add_object_rules(written, schema, ancestors)

    def _outline(self, schema: Json, ancestors: _Ancestors) -> Json:
        """The schema without the properties of any object in it."""
        self._room -= _size(schema)
        if _NESTING.isdisjoint(schema):
            return schema
        self._nodes += 1
        written = {key: value for key, value in schema.items() if key not in _NESTING}
        # Copies of a schema with another description share its properties.
        identity = id(schema.get("properties", schema))
        too_deep = len(ancestors) > 2 * MAX_DEPTH or self._nodes > MAX_NODES
        if too_deep or identity in ancestors:
            if "items" in schema:
                written["items"] = {}
                if schema["items"].get("type") == "object":
                    written["items"] = {"type": "object"}
            return written

        if "properties" in schema:
            self._plain.append((written, schema, ancestors))
        else:
            self._add_object_rules(written, schema, (*ancestors, identity))
        ancestors = (*ancestors, identity)
        if "items" in schema:
            written["items"] = self._outline(schema["items"], ancestors)
        for keyword in ("anyOf", "oneOf", "prefixItems"):
            if keyword in schema:
                members = schema[keyword]
                written[keyword] = [self._outline(one, ancestors) for one in members]
        return written

    def _add_object_rules(
        self, written: Json, schema: Json, ancestors: _Ancestors
    ) -> None:
        for keyword in ("required", "dependentRequired"):
            if schema.get(keyword):
                written[keyword] = schema[keyword]
        others = schema.get("additionalProperties")
        if "patternProperties" in schema:
            written["patternProperties"] = {
                pattern: self._outline(inner, ancestors)
                for pattern, inner in schema["patternProperties"].items()
            }
        if others is False:
            written["additionalProperties"] = False
        elif others:
            written["additionalProperties"] = self._outline(others, ancestors)


def _size(schema: Json) -> int:
    """About how many bytes its name and its own keywords take."""
    described = len(schema.get("description", ""))
    return 15 + 20 * len(schema) + described + 15 * len(schema.get("enum", ()))
