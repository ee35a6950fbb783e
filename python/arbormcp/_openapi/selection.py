"""Chooses operations by pattern: those to serve, and those that need scopes."""

import re
from collections.abc import Collection, Mapping

from arbormcp._declare.options import scopes_of
from arbormcp._wire.errors import DefinitionError

from .document.operations import Operation

Scopes = Collection[str] | Mapping[str, Collection[str]]


def selected(
    names: Mapping[Operation, str], include: Collection[str], exclude: Collection[str]
) -> list[Operation]:
    """Raises `DefinitionError` for a pattern that matches nothing, as a typo does."""
    wanted = set(names)
    if include:
        wanted = _matching(names, include, "include")
    wanted -= _matching(names, exclude, "exclude")
    if names and not wanted:
        raise DefinitionError("include and exclude leave no operation.")
    return [operation for operation in names if operation in wanted]


def required_scopes(
    names: Mapping[Operation, str], scopes: Scopes
) -> dict[Operation, frozenset[str]]:
    """For each operation, the scopes of every pattern that matches it."""
    if not isinstance(scopes, Mapping):
        return dict.fromkeys(names, scopes_of("from_openapi", scopes))
    required: dict[Operation, frozenset[str]] = dict.fromkeys(names, frozenset())
    for pattern, own in scopes.items():
        checked = scopes_of("from_openapi", own)
        for operation in _matching(names, [pattern], "scopes"):
            required[operation] |= checked
    return required


def _matching(
    names: Mapping[Operation, str], patterns: Collection[str], option: str
) -> set[Operation]:
    found = set()
    for pattern in patterns:
        text = " ".join(pattern.split())
        by_tag = text.lower().startswith("tag:")
        if by_tag:
            text = " ".join(text.partition(":")[2].replace(",", " ").split())
        expression = ".*".join(map(re.escape, text.split("*")))
        fits = re.compile(expression, re.IGNORECASE).fullmatch
        matches = [
            operation
            for operation, name in names.items()
            if any(map(fits, _labels(operation, name, by_tag)))
        ]
        if not matches:
            raise DefinitionError(
                f"{option} has {pattern!r}, which matches no operation. Write "
                "'tag:NAME', 'GET /path/*', or a tool's name, with * for any text."
            )
        found.update(matches)
    return found


def _labels(operation: Operation, name: str, by_tag: bool) -> Collection[str]:
    if by_tag:
        return operation.tags
    # A fragment or a fixed query only tells the operations of one path apart.
    bare = operation.path.partition("#")[0].partition("?")[0]
    written = name, operation.id, operation.route, operation.path
    return *written, f"{operation.method} {bare}", bare
