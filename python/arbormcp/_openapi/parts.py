"""Reads the parts of a document without trusting them to have the right type."""

from typing import Any

from arbormcp._wire.messages import Json

_FLAGS = {"true": True, "yes": True, "false": False, "no": False}


class Unusable(Exception):
    """A part of the document cannot be used. The text says why, in lower case."""


def object_at(parent: Json, key: str) -> Json:
    """The object under `key`, or an empty one."""
    value = parent.get(key)
    if isinstance(value, dict):
        return value
    return {}


def list_at(parent: Json, key: str) -> list[Any]:
    """The list under `key`. A lone string counts as a list of one."""
    value = parent.get(key)
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, str):
        return [value]
    return []


def text_at(parent: Json, key: str) -> str:
    """The trimmed text under `key`, or an empty one. A number counts as text."""
    value = parent.get(key)
    if isinstance(value, str):
        return value.strip()
    if type(value) in (int, float):
        return str(value)
    return ""


def flag_at(parent: Json, key: str, default: bool = False) -> bool:
    """The boolean under `key`, which may have been written in quotes."""
    value = parent.get(key)
    if isinstance(value, bool):
        return value
    if isinstance(value, str):
        return _FLAGS.get(value.strip().lower(), default)
    return default
