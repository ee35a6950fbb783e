"""Chooses operations by `include` and `exclude`."""

import re
from collections.abc import Collection, Mapping

from arbormcp._wire.errors import DefinitionError

from .document.operations import Operation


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


def _matching(
    names: Mapping[Operation, str], patterns: Collection[str], option: str
) -> set[Operation]:
    found = set()
    for pattern in patterns:
        text = " ".join(pattern.split())
        by_tag = text.lower().startswith("tag:")
        if by_tag:
            text = text.partition(":")[2].strip()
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
    return name, operation.id, operation.route, operation.path
