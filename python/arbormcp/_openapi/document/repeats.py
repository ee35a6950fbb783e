"""Keeps every operation of a path that a document has more than once."""

from collections.abc import Iterable
from typing import Any

from .parts import Json


def object_of(members: Iterable[tuple[str, Any]]) -> Json:
    """The object with these members. Of other repeated keys, the last one holds."""
    found: Json = {}
    for name, value in members:
        if name in found and name.startswith("/"):
            _add_again(found, name, value)
        else:
            found[name] = value
    return found


def _add_again(paths: Json, path: str, item: Any) -> None:
    """People write a path once for each of its methods, or for each of its uses."""
    earlier = paths[path]
    if not (isinstance(earlier, dict) and isinstance(item, dict)):
        paths[path] = item or earlier
    elif all(earlier[key] == item[key] for key in earlier.keys() & item.keys()):
        paths[path] = earlier | item
    else:
        # A fragment tells two items apart, and is not sent.
        paths[f"{path}#{len(paths)}"] = item
