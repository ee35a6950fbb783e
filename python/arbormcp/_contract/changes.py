"""The changes between two contracts, each with its verdict."""

import re
from collections.abc import Iterator
from contextlib import suppress

from arbormcp._declare.uri_template import UriTemplate
from arbormcp._wire.errors import Error
from arbormcp._wire.listings import ListMethod
from arbormcp._wire.messages import Json

from .file import SECTIONS, noun
from .schema_changes import MALFORMED, Change, difference, schema_changes

_TEXTS = ("description", "title", "mimeType")
_PATH_VARIABLE = re.compile(r"(\{[+#./]?)[\w.-]+(\*?\})")


def changes(old: Json, new: Json, *, declared_only: bool = False) -> list[Change]:
    """What callers who rely on `old` will find different in `new`."""
    found = instruction_changes(old, new)
    for section in SECTIONS:
        for name, (verdict, text) in entry_changes(section, old, new, declared_only):
            found.append(Change(verdict, f"{noun(section)} {name!r}: {text}"))
    return found


def instruction_changes(old: Json, new: Json) -> list[Change]:
    return list(_reworded(old, new, ("instructions",)))


def entry_changes(
    section: ListMethod, old: Json, new: Json, declared_only: bool
) -> Iterator[tuple[str, Change]]:
    """The changes in one list, each with the name or URI of its entry."""
    before, after = _by_key(old, section), _by_key(new, section)
    renamed = {alias: one for one in after.values() for alias in one.get("aliases", ())}
    successors = {renamed[key]["name"] for key in before.keys() & renamed.keys()}
    for key in before | after:
        inner: list[Change] = []
        if key not in before:
            inner += [] if key in successors else [Change("ok", "it was added")]
        elif key in after:
            inner += _checked_edits(section, before[key], after[key], declared_only)
        elif key in renamed:
            text = f"it is now listed as {renamed[key]['name']!r}, and keeps this alias"
            now = renamed[key] | {"name": key}
            inner += [Change("ok", text)]
            inner += _checked_edits(section, before[key], now, declared_only)
        else:
            inner += [_removal(section, before[key], new)]
        # Aliases are not listed, so only a contract made from the code has them.
        if key in before and new["seenFromInside"]:
            for alias in before[key].get("aliases", ()):
                if alias not in after and alias not in renamed:
                    inner += [Change("breaks", f"its alias {alias!r} was removed")]
        name = (before.get(key) or after[key])[section.key]
        yield from ((name, change) for change in inner)


def _checked_edits(
    section: ListMethod, old: Json, new: Json, declared_only: bool
) -> list[Change]:
    """A gateway compares lists that nothing has checked, so `new` may be malformed."""
    try:
        return list(_edits(section, old, new, declared_only))
    except (*MALFORMED, RecursionError):
        return [Change("breaks", "its entry is not what MCP describes")]


def _by_key(contract: Json, section: ListMethod) -> dict[str, Json]:
    entries: dict[str, Json] = {}
    for entry in contract[section.member]:
        key = entry[section.key]
        if section.kind == "template":
            # `note://{id}` and `note://{key}` serve the same URIs.
            key = _PATH_VARIABLE.sub(r"\1\2", key)
        entries.setdefault(key, entry)
    return entries


def _removal(section: ListMethod, entry: Json, new: Json) -> Change:
    if entry.get("hidden") and not new["seenFromInside"]:
        return Change("warning", "it is hidden, and cannot be checked from outside")
    if section.kind == "resource":
        for template in new["resourceTemplates"]:
            if _matches(template["uriTemplate"], entry["uri"]):
                text = f"it is no longer listed, but matches {template['uriTemplate']}"
                return Change("warning", text)
    return Change("breaks", "it was removed")


def _matches(template: str, uri: str) -> bool:
    with suppress(Error):  # another framework's template may be one that we refuse
        return UriTemplate(template).match(uri) is not None
    return False


def _edits(
    section: ListMethod, old: Json, new: Json, declared_only: bool
) -> Iterator[Change]:
    yield from _access_changes(old, new)
    if section.kind == "prompt":
        yield from _prompt_changes(old, new)
    elif "inputSchema" in old:
        yield from _tool_changes(old, new, declared_only)
    yield from _reworded(old, new, (*_TEXTS, section.key))


def _access_changes(old: Json, new: Json) -> Iterator[Change]:
    if new.get("hidden") and not old.get("hidden"):
        yield Change("breaks", "it is no longer listed")
    # Only a contract made from the code knows the scopes.
    if "scopes" in old and "scopes" in new:
        for scope in new["scopes"]:
            if scope not in old["scopes"]:
                yield Change("breaks", f"it now needs the scope {scope!r}")
        for scope in old["scopes"]:
            if scope not in new["scopes"]:
                yield Change("warning", f"it no longer needs the scope {scope!r}")


def _tool_changes(old: Json, new: Json, declared_only: bool) -> Iterator[Change]:
    yield from schema_changes(
        "argument", old["inputSchema"], new["inputSchema"], declared_only
    )
    if old.get("outputSchema") is not None:
        if new.get("outputSchema") is None:
            yield Change("breaks", "it no longer has an output schema")
        else:
            yield from schema_changes(
                "result", old["outputSchema"], new["outputSchema"]
            )
    if _needs_task(new) and not _needs_task(old):
        yield Change("breaks", "it must now be called as a task")

    for audience in sorted(_audiences(old) - _audiences(new)):
        yield Change("breaks", f"hosts no longer let the {audience} call it")

    before, after = old.get("annotations") or {}, new.get("annotations") or {}
    for hint in before | after:
        if hint == "readOnlyHint" and before.get(hint) and not after.get(hint):
            yield Change("breaks", "it was read-only, and may now write")
        else:
            yield from _reworded(before, after, (hint,))


def _audiences(tool: Json) -> set[str]:
    """Whom a host of apps lets call it."""
    match tool:
        case {"_meta": {"ui": {"visibility": list(named)}}}:
            return {audience for audience in ("model", "app") if audience in named}
    return {"model", "app"}


def _needs_task(tool: Json) -> bool:
    execution = tool.get("execution") or {}
    return execution.get("taskSupport") == "required"


def _prompt_changes(old: Json, new: Json) -> Iterator[Change]:
    before = {one["name"]: one for one in old.get("arguments") or ()}
    after = {one["name"]: one for one in new.get("arguments") or ()}
    for name in before | after:
        place = f"the argument {name!r}"
        if name not in after:
            yield Change("breaks", f"{place} was removed")
        elif after[name].get("required") and not before.get(name, {}).get("required"):
            yield Change("breaks", f"{place} is now required")
        elif name not in before:
            yield Change("ok", f"{place} was added")
        if name in before and name in after:
            yield from _reworded(before[name], after[name], _TEXTS, f" of {place}")


def _reworded(
    old: Json, new: Json, members: tuple[str, ...], whose: str = ""
) -> Iterator[Change]:
    for member in members:
        if old.get(member) != new.get(member):
            text = difference(f"the {member}{whose}", old.get(member), new.get(member))
            yield Change("warning", text)
