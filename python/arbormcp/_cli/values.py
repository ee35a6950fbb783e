"""What typed text means, by the schema of its parameter."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec

from arbormcp._client.messages import Json

_STRUCTURES: dict[type, str] = {dict: "object", list: "array"}
_WORDS = {"true": True, "yes": True, "y": True, "false": False, "no": False, "n": False}


def interpret(text: str, schema: Any, root: Json) -> Any:
    """Text where the schema allows it, else JSON.

    What is neither stays text, for the server to judge.
    """
    members = list(_members(schema, root, set()))
    kinds = {kind for member in members for kind in _kinds(member)}
    word = text.strip().lower()
    if "boolean" in kinds and "string" not in kinds and word in _WORDS:
        return _WORDS[word]
    with suppress(msgspec.DecodeError, RecursionError):
        value = msgspec.json.decode(text)
        if _STRUCTURES.get(type(value)) in kinds:
            return value
        if not any(_takes_text(member, text) for member in members):
            return value
    return text


def _members(schema: Any, root: Json, seen: set[str]) -> Iterator[Json]:
    """The schema, and all that it refers to or combines."""
    if not isinstance(schema, dict):
        return
    yield schema
    reference = schema.get("$ref", "")
    if reference.startswith("#") and reference not in seen:
        seen.add(reference)
        target = root
        for step in reference.split("/")[1:]:
            target = target.get(step, {})
        yield from _members(target, root, seen)
    for keyword in ("anyOf", "oneOf", "allOf"):
        for member in schema.get(keyword, ()):
            yield from _members(member, root, seen)


def _kinds(schema: Json) -> list[str]:
    kinds = schema.get("type", [])
    if isinstance(kinds, str):
        return [kinds]
    return list(kinds)


def _takes_text(schema: Json, text: str) -> bool:
    if "enum" in schema or "const" in schema:
        return text in schema.get("enum", [schema.get("const")])
    return "string" in _kinds(schema)
