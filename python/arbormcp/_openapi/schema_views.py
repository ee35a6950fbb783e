"""The three uses of a schema of the graph: to publish, to check, and to repair.

- `publish` writes it out as a tree that every host takes. Some hosts refuse `$ref`, so
  nothing is shared. An object that contains itself, or for which there is no room, is
  published without its properties.
- `OperationArguments` checks each call against the whole schema.
- `_Pruner` cuts it down to the part that guides the repair of one value, since repair
  needs a schema that ends. That part may allow more than the whole, so the repaired
  value is checked again.
"""

from collections import deque
from collections.abc import Mapping
from functools import cached_property
from types import MappingProxyType
from typing import Any, NamedTuple

import msgspec

from arbormcp._declare.arguments import INLINE_BYTES
from arbormcp._jsonschema.validator import Validator
from arbormcp._jsonschema.walk import with_definitions
from arbormcp._schema.faults import Fault, Faults
from arbormcp._schema.from_json_schema import shape_from_schema
from arbormcp._schema.shapes import LoadContext, load_checked
from arbormcp._support.numbers import WHOLE_NUMBERS
from arbormcp._wire.errors import ArgumentError
from arbormcp._wire.messages import Json

from .schema_graph import Node

_INVALID = "Invalid arguments"


# JSON Schema takes `1.0` for an integer, but to most APIs it is none.
_decode = WHOLE_NUMBERS.decode


class OperationArguments:
    """An `ArgumentReader` for `root`, the schema of all the arguments together."""

    summary = None
    context_name = None
    headers = ()
    providers: Mapping[str, Any] = MappingProxyType({})

    def __init__(self, root: Node, budget: int) -> None:
        self._root = root
        self._budget = budget

    @cached_property
    def _validator(self) -> Validator:
        return Validator(with_definitions(self._root))

    @property
    def inline_bytes(self) -> int:
        return 0 if self._validator.may_be_slow else INLINE_BYTES

    @property
    def schema(self) -> Json:
        return publish(self._root, self._budget)

    def decode(self, raw: bytes | msgspec.Raw, /) -> Json:
        try:
            values: Json = _decode(raw)
            if self._validator.accepts(values):
                return values
        except (UnicodeDecodeError, RecursionError):
            pass
        raise ArgumentError(_INVALID)

    def recover(
        self, raw: bytes | msgspec.Raw, *, repair: bool, ignore: frozenset[str]
    ) -> Json:
        try:
            sent = _decode(raw)
        except (ValueError, RecursionError) as error:
            raise ArgumentError(
                f"{_INVALID}: cannot be read as JSON: {error}"
            ) from None
        unwanted = ignore - self._root["properties"].keys()
        values = {name: value for name, value in sent.items() if name not in unwanted}
        checked: Json = load_checked(self._load, values, LoadContext(repair), _INVALID)
        return checked

    def _load(self, values: Json, context: LoadContext) -> Any:
        pruned = _Pruner(context).tree(self._root, [values])
        values = shape_from_schema(pruned).load(values, context)
        faults: list[Fault] = [
            (one.path, one.message) for one in self._validator.violations(values)
        ]
        if faults:
            raise Faults(faults)
        return values


MAX_PUBLISHED_DEPTH = 10
MAX_PUBLISHED_NODES = 5_000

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
    return _PublishedTree(budget).grow(root)


class _PublishedTree:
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
        too_deep = (
            len(ancestors) > 2 * MAX_PUBLISHED_DEPTH
            or self._nodes > MAX_PUBLISHED_NODES
        )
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


MAX_REPAIR_NODES = 20_000

# Repair has no use for these.
_DROPPED = frozenset(
    [
        *("description", "allOf", "not", "if", "then", "else"),
        *("contains", "propertyNames", "dependentRequired"),
    ]
)


class _Parts(NamedTuple):
    """What lies one level down in the values that were sent for one schema."""

    items: list[Any]
    fields: dict[str, list[Any]]


class _Pruner:
    """Each member of a union meets the same values, so all is remembered by its id."""

    def __init__(self, context: LoadContext) -> None:
        self._context = context
        self._trees: dict[tuple[int, int], Json] = {}
        # The lists are kept, so that no other can take their ids.
        self._parts: dict[int, tuple[list[Any], _Parts]] = {}
        self._others: dict[tuple[int, frozenset[str]], list[Any]] = {}

    def tree(self, schema: Json, values: list[Any]) -> Json:
        """The schema for `values`, as they were sent or as repair would read them."""
        if not values or len(self._trees) > MAX_REPAIR_NODES:
            return {key: schema[key] for key in ("type", "enum") if key in schema}
        known = self._trees.get((id(schema), id(values)))
        if known is not None:
            return known
        tree = {key: value for key, value in schema.items() if key not in _DROPPED}
        for keyword in ("anyOf", "oneOf"):
            if keyword in schema:
                tree[keyword] = [self.tree(one, values) for one in schema[keyword]]
        parts = self._parts_of(values)
        self._cut_items(tree, parts.items)
        self._cut_fields(tree, parts.fields)
        self._trees[id(schema), id(values)] = tree
        return tree

    def _parts_of(self, values: list[Any]) -> _Parts:
        if id(values) not in self._parts:
            parts = _Parts([], {})
            for value in map(self._context.unquote, values):
                if isinstance(value, list):
                    parts.items.extend(value)
                elif isinstance(value, dict):
                    for name, inner in value.items():
                        parts.fields.setdefault(name, []).append(inner)
            self._parts[id(values)] = values, parts
        return self._parts[id(values)][1]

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
            key = id(fields), frozenset(fields.keys() & named)
            if key not in self._others:
                unnamed = fields.keys() - named
                self._others[key] = [one for name in unnamed for one in fields[name]]
            tree["additionalProperties"] = self.tree(rest, self._others[key])
