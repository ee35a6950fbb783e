"""Turns a document's schemas into JSON Schema 2020-12, with no `$ref` and no `allOf`.

The result is a graph: a schema that contains itself is a dict that contains itself.
Each schema is converted once, however many operations use it.
"""

import math
import re
import warnings
from contextlib import suppress
from functools import lru_cache
from typing import Any

import msgspec

from arbormcp._jsonschema.validator import is_native_pattern
from arbormcp._jsonschema.walk import equality_key
from arbormcp._openapi.parts import (
    Unusable,
    flag_at,
    list_at,
    object_at,
    text_at,
)
from arbormcp._openapi.references import References
from arbormcp._wire.messages import Json

MAX_DOCUMENT_SCHEMAS = 2_000_000

_LINKS = frozenset(["$ref", "allOf"])
_CONDITIONS = ("not", "if", "then", "else")
_RULES = frozenset(["anyOf", "oneOf", *_CONDITIONS])
_SINGLE = ("items", "propertyNames", "contains")
_NESTING = frozenset(
    [*_CONDITIONS, *_SINGLE, "properties", "patternProperties", "required"]
) | {"additionalProperties", "unevaluatedProperties", "anyOf", "oneOf", "prefixItems"}


class Node(dict[str, Any]):
    """A schema in the graph."""

    def __repr__(self) -> str:
        # Validators quote schemas, and one of these may reach all the others.
        return "{...}"


class SchemaGraph:
    """The converted schemas of one document, for requests or else for replies."""

    def __init__(self, references: References, *, replies: bool = False) -> None:
        self._references = references
        self._replies = replies
        self._hidden = "readOnly"
        if replies:
            self._hidden = "writeOnly"
        # The parts are kept, so that no other object can take their ids.
        self._nodes: dict[tuple[int, ...], tuple[Node, list[Json]]] = {}
        self._unfilled: dict[int, tuple[Node, list[Json]]] = {}
        self._filling: set[int] = set()
        self._tags: dict[tuple[str, ...], Json] = {}
        self.doubts: list[str] = []
        """Why some inner schemas were taken to allow anything."""

    def convert(self, schema: Any) -> Node:
        """The schema, complete to any depth. Raises `Unusable` if its top is."""
        if not isinstance(schema, dict | bool | None):
            raise Unusable("a schema is not an object")
        if (id(schema),) in self._nodes:  # Most parameters are shared.
            return self._nodes[(id(schema),)][0]
        node = self._node(self._parts([schema]))
        # A queue, since a chain of references can be longer than Python's stack.
        while self._unfilled:
            self._fill(*self._unfilled.popitem()[1])
        return node

    def _parts(self, schemas: list[Any]) -> list[Json]:
        """All that a value must satisfy, outermost first."""
        parts = []
        seen = set()
        waiting = schemas[::-1]
        while waiting:
            schema = waiting.pop()
            if not isinstance(schema, dict) or id(schema) in seen:
                continue
            seen.add(id(schema))
            if not schema.keys() <= _LINKS:
                parts.append(schema)
            if "allOf" in schema:
                waiting += reversed(list_at(schema, "allOf"))
            if isinstance(schema.get("$ref"), str):
                waiting.append(self._references.target(schema["$ref"]))
        return parts

    def _inner_parts(self, schemas: list[Any]) -> list[Json]:
        try:
            return self._parts(schemas)
        except Unusable as error:
            self.doubts.append(str(error))
            return []

    def _node(self, parts: list[Json]) -> Node:
        key = tuple(map(id, parts))
        if key not in self._nodes:
            if len(self._nodes) >= MAX_DOCUMENT_SCHEMAS:
                raise Unusable(f"the document has over {MAX_DOCUMENT_SCHEMAS} schemas")
            node = Node()
            self._nodes[key] = self._unfilled[id(node)] = node, parts
        return self._nodes[key][0]

    def _inner(self, schemas: list[Any]) -> Node:
        return self._node(self._inner_parts(schemas))

    def _fill(self, node: Node, parts: list[Json]) -> None:
        node.update(merged_keywords(parts))
        if not all(map(_NESTING.isdisjoint, parts)):
            self._filling.add(id(node))
            try:
                self._add_properties(node, parts)
                self._add_others(node, parts)
                self._add_items(node, parts)
                self._add_rules(node, parts)
            finally:
                self._filling.remove(id(node))
        if "items" not in node and "array" in types_of(node):
            node["items"] = Node()

    def _add_properties(self, node: Node, parts: list[Json]) -> None:
        declared: dict[str, list[Any]] = {}
        required: list[str] = []
        for part in parts:
            for name, schema in object_at(part, "properties").items():
                declared.setdefault(str(name), []).append(schema)
            if isinstance(part.get("required"), list):
                required += map(str, part["required"])
        properties = {}
        for name, schemas in declared.items():
            inner = self._inner_parts(schemas)
            hidden = any(flag_at(part, self._hidden) for part in inner)
            if not hidden and False not in schemas:
                properties[name] = self._node(inner)
            # As it is said of a parameter, and was of a property in older drafts.
            if any(_says_required(schema) for schema in schemas):
                required.append(name)
        if declared:
            node["properties"] = properties
        hidden_names = declared.keys() - properties.keys()
        required = [name for name in required if name not in hidden_names]
        if required and not self._replies:
            node["required"] = list(dict.fromkeys(required))

    def _add_others(self, node: Node, parts: list[Json]) -> None:
        """What an object may hold beside its named properties."""
        for part in parts:
            for pattern, schema in object_at(part, "patternProperties").items():
                if not (is_pattern(str(pattern)) and is_native_pattern(str(pattern))):
                    return
                patterned = node.setdefault("patternProperties", {})
                patterned[str(pattern)] = self._inner([schema])
        others = _values(parts, "additionalProperties")
        # `unevaluatedProperties` also admits what the members of a union name.
        if not (_values(parts, "anyOf") or _values(parts, "oneOf")):
            others += _values(parts, "unevaluatedProperties")
        if False in others:
            if not self._replies:
                _close(node)
        elif others:
            node["additionalProperties"] = self._inner(others)

    def _add_items(self, node: Node, parts: list[Json]) -> None:
        for keyword in _SINGLE:
            schemas = _values(parts, keyword)
            if keyword == "items":
                schemas += _choices_of_items(parts)
            if schemas:
                node[keyword] = self._inner(schemas)
        for leading in _values(parts, "prefixItems") + _values(parts, "items"):
            if isinstance(leading, list) and leading:
                node["prefixItems"] = [self._inner([item]) for item in leading]

    def _add_rules(self, node: Node, parts: list[Json]) -> None:
        """Unions and conditions, which apply other schemas to the same value."""
        rules = []
        for part in parts:
            if _RULES.isdisjoint(part):
                continue
            rules += [self._union(part, word, parts) for word in ("anyOf", "oneOf")]
            conditions = {
                keyword: self._inner([part[keyword]])
                for keyword in _CONDITIONS
                if isinstance(part.get(keyword), dict) and not self._replies
            }
            rules.append(conditions)
        for rule in rules:
            if node.keys().isdisjoint(rule):
                node.update(rule)
            else:
                node.setdefault("allOf", []).append(rule)

    def _union(self, part: Json, keyword: str, parts: list[Json]) -> Json:
        members = []
        for schema in list_at(part, keyword):
            own = self._inner_parts([schema])
            if own and set(map(id, own)) <= set(map(id, parts)):
                return {}  # A subtype inherits the list of subtypes that it is in.
            member = self._node(own + self._tag(part, schema))
            if id(member) in self._unfilled:
                self._fill(*self._unfilled.pop(id(member)))
            if id(member) not in self._filling:  # A validator would circle for ever.
                members.append(member)
        if not members:
            return {}
        if is_nullable(parts):
            members.append(Node(type="null"))
        # The members of a real `oneOf` often overlap, so that nothing would pass.
        if all(member.keys() == {"required"} for member in members):
            return {keyword: members}
        return {"anyOf": members}

    def _tag(self, union: Json, member: Any) -> list[Json]:
        """The part which tells a model the value that selects this member."""
        discriminator = object_at(union, "discriminator")
        name = text_at(discriminator, "propertyName")
        if not (name and isinstance(member, dict) and "$ref" in member):
            return []
        reference = str(member["$ref"])
        spellings = (reference, reference.rpartition("/")[2])
        mapping = object_at(discriminator, "mapping")
        values = [str(value) for value in mapping if mapping[value] in spellings]
        if not values:
            return []
        tag = {"properties": {name: {"enum": values}}, "required": [name]}
        return [self._tags.setdefault((name, *values), tag)]


def _says_required(schema: Any) -> bool:
    return isinstance(schema, dict) and flag_at(schema, "required")


def _choices_of_items(parts: list[Json]) -> list[Json]:
    """Authors often put on an array the `enum` that is meant for its items."""
    return [
        {"enum": part["enum"]}
        for part in parts
        if "enum" in part and types_of(part) == ["array"]
    ]


def _close(node: Node) -> None:
    node["additionalProperties"] = False
    if "required" in node and "patternProperties" not in node:
        # A misspelt requirement would leave no value that passes.
        named = node.get("properties", ())
        node["required"] = [name for name in node["required"] if name in named]


def _values(parts: list[Json], keyword: str) -> list[Any]:
    return [part[keyword] for part in parts if part.get(keyword) is not None]


def without_null(schema: Node) -> Node:
    """For a parameter or a form's field, where leaving it out says the same."""
    if isinstance(schema.get("type"), str) and "anyOf" not in schema:
        return schema
    types = types_of(schema)
    if "null" in types and len(types) > 1:
        types.remove("null")
        schema = Node(schema, type=type_keyword(types))
        if "enum" in schema:
            schema["enum"] = [value for value in schema["enum"] if value is not None]
    members = [one for one in schema.get("anyOf", ()) if one.get("type") != "null"]
    if len(members) == 1 and "properties" not in schema:
        outer = {key: value for key, value in schema.items() if key != "anyOf"}
        return Node(members[0] | outer)
    if members:
        return Node(schema, anyOf=members)
    return schema


_TYPES = {
    **{name: name for name in ("string", "integer", "number", "boolean")},
    **{name: name for name in ("array", "object", "null")},
    "file": "string",
    "int": "integer",
    "long": "integer",
    "float": "number",
    "double": "number",
    "bool": "boolean",
}
_TYPES_OF_VALUE = {
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    type(None): {"null"},
}
# Each keyword, with the way to choose the tighter of two values.
_COUNTS = {
    "minLength": max,
    "minItems": max,
    "minProperties": max,
    "maxLength": min,
    "maxItems": min,
    "maxProperties": min,
}
_BOUNDS = {
    "minimum": max,
    "exclusiveMinimum": max,
    "maximum": min,
    "exclusiveMaximum": min,
}
_EXCLUSIVE = {"minimum": "exclusiveMinimum", "maximum": "exclusiveMaximum"}


def merged_keywords(parts: list[Json]) -> Json:
    """What all the parts say together. Where they cannot agree, the first one wins."""
    merged: Json = {}
    types = _types(parts)
    if types:
        merged["type"] = type_keyword(types)
    for part in parts:
        for keyword, value in part.items():
            _merge(merged, keyword, value, part)
    values = _choices(parts, types)
    if values:
        merged["enum"] = values
    default = merged.get("default")
    if default is not None and not _fits(default, types, values):
        del merged["default"]
    if any(map(_is_file, parts)):
        merged.update(type=merged.get("type", "string"), format="binary")
    elif any(part.get("contentEncoding") == "base64" for part in parts):
        merged.setdefault("format", "byte")
    return merged


def is_nullable(parts: list[Json]) -> bool:
    """Whether any part allows null in the manner of OpenAPI 3.0 or Swagger."""
    return any(flag_at(one, "nullable") or flag_at(one, "x-nullable") for one in parts)


def types_of(schema: Json) -> list[str]:
    """The types that a schema names, in JSON Schema's spelling."""
    written = schema.get("type")
    if isinstance(written, str) and written in _TYPES:
        return [_TYPES[written]]
    names = (str(name).strip().lower() for name in list_at(schema, "type"))
    return list(dict.fromkeys(_TYPES[name] for name in names if name in _TYPES))


def type_keyword(types: list[str]) -> str | list[str]:
    """The value of `type` for these types."""
    if len(types) == 1:
        return types[0]
    return types


def _types(parts: list[Json]) -> list[str]:
    types: list[str] = []
    for part in parts:
        own = types_of(part)
        common = [name for name in types if name in own]
        if "number" in types and "integer" in own and "integer" not in common:
            common.append("integer")
        types = common or types or own
    if not types:
        if any("properties" in part for part in parts):
            types = ["object"]
        elif any("items" in part for part in parts):
            types = ["array"]
    if types and "null" not in types and is_nullable(parts):
        return [*types, "null"]
    return types


def _merge(merged: Json, keyword: str, value: Any, part: Json) -> None:
    if keyword in ("description", "format"):
        if isinstance(value, str) and value.strip():
            merged.setdefault(keyword, value.strip())
    elif keyword in _BOUNDS:
        value = _unquoted(value)
        if _is_number(value):
            if keyword in _EXCLUSIVE and flag_at(part, _EXCLUSIVE[keyword]):
                keyword = _EXCLUSIVE[keyword]
            merged[keyword] = _BOUNDS[keyword](value, merged.get(keyword, value))
    elif keyword in _COUNTS:
        value = _unquoted(value)
        if _is_number(value) and 0 <= value < 2**53:
            count = int(value)
            merged[keyword] = _COUNTS[keyword](count, merged.get(keyword, count))
    elif keyword == "default":
        if value is not None:
            merged.setdefault(keyword, value)
    elif keyword == "pattern":
        if isinstance(value, str) and is_pattern(value):
            merged.setdefault(keyword, value)
    elif keyword == "multipleOf":
        # A validator divides in floating point, and so refuses 0.07 for 0.01.
        value = _unquoted(value)
        if _is_number(value) and value >= 1 and value == int(value):
            merged.setdefault(keyword, value)
    elif keyword in ("uniqueItems", "deprecated") and flag_at(part, keyword):
        merged[keyword] = True


def _unquoted(value: Any) -> Any:
    """The number that was written in quotes; or else the value as it is."""
    if isinstance(value, str):
        with suppress(ValueError):
            return msgspec.json.decode(value, type=int | float)
    return value


def _is_number(value: Any) -> bool:
    if type(value) is int:
        return abs(value) < 2**63
    return type(value) is float and math.isfinite(value)


@lru_cache(maxsize=1024)
def is_pattern(text: str) -> bool:
    """Whether Python can enforce it. The API itself enforces any other."""
    try:
        with warnings.catch_warnings(action="error"):
            re.compile(text)
    except (re.error, Warning, OverflowError, RecursionError):
        return False
    # As JavaScript writes one in code, which no value would match.
    return not text.startswith("/^")


def _choices(parts: list[Json], types: list[str]) -> list[Any]:
    values: list[Any] = []
    for part in parts:
        if "const" not in part and "enum" not in part:
            continue
        own = list_at(part, "enum")
        if "const" in part:
            own = [part["const"]]
        if own:
            values = [value for value in values if value in own] or values or own
    if not values or not all(type(value) in _TYPES_OF_VALUE for value in values):
        return []
    if set(types) - {"null"} == {"string"}:
        values = [_as_text(value) for value in values]
    values = [value for value in values if _fits(value, types, [])]
    if all(value is None for value in values) and types != ["null"]:
        return []
    if is_nullable(parts) and None not in values:
        values.append(None)
    return list({equality_key(value): value for value in values}.values())


def _as_text(value: Any) -> str | None:
    """YAML authors leave the quotes off `1` and `true`."""
    if isinstance(value, bool):
        return str(value).lower()
    if value is None:
        return None
    return str(value)


def _fits(value: Any, types: list[str], choices: list[Any]) -> bool:
    if choices:
        return value in choices
    if isinstance(value, list):
        flat = all(type(item) in (str, int, bool) for item in value)
        return flat and "array" in types
    if type(value) is float and not math.isfinite(value):
        return False
    own = _TYPES_OF_VALUE.get(type(value))
    return own is not None and (not types or not own.isdisjoint(types))


def _is_file(part: Json) -> bool:
    if part.get("type") == "file" or part.get("format") == "binary":
        return True
    if "contentMediaType" not in part or "contentEncoding" in part:
        return False
    return "json" not in str(part["contentMediaType"])
