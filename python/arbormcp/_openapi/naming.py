"""Names for tools and arguments that every host accepts."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from arbormcp._support.text import MAX_TOOL_NAME, with_hash, without_accents
from arbormcp._wire.errors import DefinitionError

from .operations import METHODS, Operation
from .parts import object_at, text_at

_NOT_IN_TOOL_NAME = re.compile(r"[^A-Za-z0-9_-]+")
_NOT_IN_ARGUMENT = re.compile(r"[^A-Za-z0-9_.-]+")


def server_name(title: str) -> str:
    """Some hosts take no other characters in it than in a tool's name."""
    return _cleaned(title, _NOT_IN_TOOL_NAME) or "api"


def tool_names(
    operations: list[Operation],
    functions: Mapping[Operation, str],
    chosen: Mapping[str, str],
) -> dict[Operation, str]:
    """A different name for each operation, whatever their order.

    `functions` is from `function_names`. `chosen` is by one of those, by operationId,
    or by method and path. Raises `DefinitionError`.
    """
    _check_chosen(chosen, operations, functions)
    wanted = {}
    for operation in operations:
        id = functions.get(operation, operation.id)
        name = _cleaned(id, _NOT_IN_TOOL_NAME)
        if not name:
            route = f"{operation.method.lower()} {operation.path}"
            name = _cleaned(route, _NOT_IN_TOOL_NAME)
        for key in (id, operation.id, operation.route):
            name = chosen.get(key, name)
        wanted[operation] = name
    uses = Counter(wanted.values())
    names = {}
    for operation, name in wanted.items():
        if uses[name] > 1 or len(name) > MAX_TOOL_NAME:
            name = with_hash(name, operation.route)
        names[operation] = name
    return names


def _is_plain(name: str) -> bool:
    """Whether hosts take it as it is."""
    return 0 < len(name) <= MAX_TOOL_NAME and not _NOT_IN_ARGUMENT.search(name)


def argument_names(wanted: list[tuple[str, str]]) -> list[str]:
    """A different name for each name and place: `top` for `$top`, or `top_query`."""
    names = [name for name, _ in wanted]
    if len(set(names)) == len(names) and all(map(_is_plain, names)):
        return names
    taken: set[str] = set()
    numbers: Counter[str] = Counter()
    # A name that needs no change has the first claim to itself.
    order = sorted(range(len(wanted)), key=lambda at: not _is_plain(wanted[at][0]))
    for at in order:
        name, place = wanted[at]
        if not _is_plain(name):
            name = _cleaned(name, _NOT_IN_ARGUMENT)[:MAX_TOOL_NAME] or place
        stem = place
        if name != place:
            stem = f"{name[: MAX_TOOL_NAME - 16]}_{place}"
        while name in taken:
            numbers[stem] += 1
            name = stem
            if numbers[stem] > 1:
                name += f"_{numbers[stem]}"
        taken.add(name)
        names[at] = name
    return names


def _cleaned(text: str, forbidden: re.Pattern[str]) -> str:
    return "_".join(filter(None, forbidden.split(without_accents(text))))


def _check_chosen(
    chosen: Mapping[str, str],
    operations: list[Operation],
    functions: Mapping[Operation, str],
) -> None:
    known = {key for one in operations for key in (one.id, one.route) if key}
    known.update(functions.values())
    uses = Counter(chosen.values())
    for key, name in chosen.items():
        if key not in known:
            raise DefinitionError(
                f"names= has {key!r}, which is neither an operationId of the document "
                "nor a method and path such as 'GET /pets'."
            )
        if not 0 < len(name) <= MAX_TOOL_NAME or _NOT_IN_TOOL_NAME.search(name):
            raise DefinitionError(
                f"names= has {name!r}. Use 1 to 64 letters, digits, '_' and '-'."
            )
        if uses[name] > 1:
            raise DefinitionError(f"names= gives {name!r} to more than one operation.")


def function_names(
    operations: list[Operation], *, is_app: bool
) -> dict[Operation, str]:
    """The names of a FastAPI application's functions, where its operationIds hold them.

    FastAPI writes the function's name, the path and a method, and by default makes the
    summary from that name too. That tells its documents from others that look alike.
    """
    found, is_fastapi = {}, is_app
    for operation in operations:
        stem, _, method = operation.id.rpartition("_")
        if method not in METHODS:
            continue
        name = stem.removesuffix(re.sub(r"\W", "_", operation.path))
        if name and name != stem:
            found[operation] = name
            is_fastapi |= _looks_generated(operation.declared, name)
    return found if is_fastapi else {}


def _looks_generated(declared: Any, function: str) -> bool:
    summary = text_at(declared, "summary")
    validation = object_at(object_at(declared, "responses"), "422")
    return (
        summary == function.replace("_", " ").title().strip()
        or text_at(validation, "description") == "Validation Error"
    )
