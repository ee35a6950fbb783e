"""Merges the keywords that hold no schema, and mends or drops malformed ones."""

import math
import re
import warnings
from contextlib import suppress
from functools import lru_cache
from typing import Any

import msgspec

from arbormcp._jsonschema.walk import equality_key
from arbormcp._openapi.parts import Json, flag_at, list_at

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
