"""Resolves JSON Pointers (RFC 6901), as a `$ref` writes them after its `#`."""

from typing import Any
from urllib.parse import unquote


def is_local(reference: str) -> bool:
    """Whether a `$ref` is a pointer into its own document: no URL, and no anchor."""
    return reference == "#" or reference.startswith("#/")


def resolve(document: Any, reference: str) -> Any:
    """What a local reference such as `#/$defs/a~1b` points to. Raises LookupError."""
    if not is_local(reference):
        raise LookupError(reference)
    target = document
    for step in reference.split("/")[1:]:
        try:
            target = _child(target, step)
        except LookupError:
            raise LookupError(reference) from None
    return target


def _child(parent: Any, step: str) -> Any:
    key = unquote(step).replace("~1", "/").replace("~0", "~")
    if isinstance(parent, dict) and key in parent:
        return parent[key]
    # An index, or a status code in a document that was built as a Python dict.
    if isinstance(parent, dict | list) and key.isdecimal() and len(key) < 20:
        return parent[int(key)]
    raise LookupError(key)
