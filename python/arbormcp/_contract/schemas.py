"""JSON Schemas as graphs in one dialect, with references followed.

A `$ref` holds the schema that it points to, so a schema may contain itself.
"""

import re
from typing import Any

from arbormcp._jsonschema.pointer import is_local, resolve
from arbormcp._jsonschema.walk import (
    HOLDS_LIST,
    HOLDS_MAP,
    HOLDS_ONE,
    Schema,
    equality_key,
)

ANYTHING: Schema = {}
NOTHING: Schema = {"enum": []}

_ONE = HOLDS_ONE | {"$ref"}
_PLAIN = frozenset(
    {
        *("type", "enum", "multipleOf"),
        *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
        *("minLength", "maxLength", "pattern", "format", "contentEncoding"),
        *("minItems", "maxItems", "uniqueItems", "minContains", "maxContains"),
        *("minProperties", "maxProperties", "required", "dependentRequired"),
    }
)
# The keywords that can make a value invalid.
ASSERTIONS = _ONE | HOLDS_LIST | HOLDS_MAP | _PLAIN
NOTES = ("description", "default")

_OLD_DRAFT = re.compile(r"draft-0[467]")
_ONLY_IN_NEW_DRAFTS = (
    *("prefixItems", "dependentRequired", "dependentSchemas"),
    *("minContains", "maxContains", "unevaluatedItems", "unevaluatedProperties"),
)
# Keywords that change what a reference means.
_UNFOLLOWED = ("$id", "$dynamicRef", "$recursiveRef")


class Incomparable(Exception):
    """Nothing can be shown about this schema. The text says why."""


def link(document: Any) -> Schema:
    """The document as a graph of draft 2020-12. Raises `Incomparable`."""
    return _Linker(document).schema(document)


class _Linker:
    def __init__(self, root: Any) -> None:
        self._root = root
        self._linked: dict[int, Schema] = {}
        self._is_old = False
        if isinstance(root, dict):
            self._is_old = bool(_OLD_DRAFT.search(root.get("$schema", "")))

    def schema(self, raw: Any) -> Schema:
        if raw is True:
            return ANYTHING
        if raw is False:
            return NOTHING
        if id(raw) in self._linked:
            return self._linked[id(raw)]
        schema: Schema = {}
        self._linked[id(raw)] = schema
        for keyword, value in self._keywords(raw).items():
            if keyword == "$ref":
                schema[keyword] = self.schema(self._target(value))
            elif keyword in _ONE:
                schema[keyword] = self.schema(value)
            elif keyword in HOLDS_LIST:
                schema[keyword] = [self.schema(member) for member in value]
            elif keyword in HOLDS_MAP:
                schema[keyword] = {key: self.schema(value[key]) for key in value}
            elif keyword in _PLAIN or keyword in NOTES:
                schema[keyword] = value
        return schema

    def _keywords(self, raw: Any) -> dict[str, Any]:
        """The schema's keywords, each in its one spelling."""
        if not isinstance(raw, dict):
            raise Incomparable("it is not valid JSON Schema")
        keywords = dict(raw)
        if raw is self._root:
            keywords.pop("$id", None)
        for keyword in _UNFOLLOWED:
            if keyword in keywords:
                raise Incomparable(f"it uses {keyword}")
        if self._is_old:
            keywords = _modernised(keywords)
        if isinstance(keywords.get("type"), str):
            keywords["type"] = [keywords["type"]]
        if "const" in keywords:
            only = keywords["const"]
            listed = keywords.get("enum", [only])
            keywords["enum"] = [
                one for one in listed if equality_key(one) == equality_key(only)
            ]
        return keywords

    def _target(self, reference: str) -> Any:
        if not is_local(reference):
            raise Incomparable(f"it refers to {reference}")
        return resolve(self._root, reference)


def _modernised(old: dict[str, Any]) -> dict[str, Any]:
    """The keywords of a schema of draft 7 or earlier, as 2020-12 writes them."""
    if "$ref" in old:  # its neighbours were ignored
        return {key: old[key] for key in ("$ref", *NOTES) if key in old}
    new = {key: old[key] for key in old if key not in _ONLY_IN_NEW_DRAFTS}
    if isinstance(old.get("items"), list):
        new["prefixItems"] = old["items"]
        new["items"] = old.get("additionalItems", True)
    for name, needs in old.get("dependencies", {}).items():
        if isinstance(needs, list):
            new.setdefault("dependentRequired", {})[name] = needs
        else:
            new.setdefault("dependentSchemas", {})[name] = needs
    for flag, bound in ("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum"):
        if old.get(flag) is True:
            new[flag] = new.pop(bound)
        elif old.get(flag) is False:
            del new[flag]
    return new


def followed(schema: Schema) -> Schema:
    """What a schema refers to, if that is all that it does."""
    if schema.keys() & ASSERTIONS == {"$ref"}:
        return followed(schema["$ref"])
    return schema


def only(schema: Schema, keywords: tuple[str, ...]) -> Schema:
    """The part of a schema that these keywords make up."""
    return {keyword: schema[keyword] for keyword in keywords if keyword in schema}


def same(first: Schema, second: Schema) -> bool:
    """Whether the two make the same assertions, at every depth."""
    seen: set[tuple[int, int]] = set()
    pending = [(first, second)]
    while pending:
        one, other = pending.pop()
        if one is other or (id(one), id(other)) in seen:
            continue
        seen.add((id(one), id(other)))
        keywords = one.keys() & ASSERTIONS
        if keywords != other.keys() & ASSERTIONS:
            return False
        for keyword in keywords:
            left, right = one[keyword], other[keyword]
            if keyword in _ONE:
                pending.append((left, right))
            elif keyword in HOLDS_LIST and len(left) == len(right):
                pending += zip(left, right, strict=True)
            elif keyword in HOLDS_MAP and left.keys() == right.keys():
                pending += [(left[key], right[key]) for key in left]
            elif keyword not in _PLAIN or equality_key(left) != equality_key(right):
                return False
    return True
