"""arbormcp's listings, as ported middleware and `list_*` overrides see them."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import msgspec

import arbormcp

from ._component import Component
from ._records import as_record, to_wire

LISTERS = {
    "tools/list": "list_tools",
    "prompts/list": "list_prompts",
    "resources/list": "list_resources",
    "resources/templates/list": "list_resource_templates",
}

# What ported code may change in an entry: its field, and the protocol's name for it.
_AMENDABLE = {
    "title": "title",
    "description": "description",
    "meta": "_meta",
    "input_schema": "inputSchema",
    "output_schema": "outputSchema",
}
_PAGE_KEYS = ("ui", "ui/resourceUri")


def key_of(entry: Any) -> str:
    """The URI or else the name of an entry, whether arbormcp's or a framework's."""
    for field in ("uri", "uri_template", "uriTemplate"):
        if getattr(entry, field, None):
            return str(getattr(entry, field))
    return str(entry.name)


def as_components(entries: Iterable[Any], ported: Mapping[str, Component]) -> list[Any]:
    """What was declared the arbormcp way has no component, and is shown as a record."""
    shown = []
    for entry in entries:
        component: Any = ported.get(key_of(entry))
        if component is None:
            component = as_record(to_wire(entry))
            component.tags = set()
        else:
            component = component._under(key_of(entry))
        shown.append(component)
    return shown


def amended(
    entries: Iterable[Any], wanted: Iterable[Any], also: Collection[str] = ()
) -> list[Any]:
    """The entries that ported code has kept, with its changes, and those in `also`."""
    by_key = {key_of(entry): entry for entry in entries}
    kept = []
    for item in wanted:
        wire = item._listed(item._key) if isinstance(item, Component) else to_wire(item)
        key = key_of(item)
        if key in by_key:
            kept.append(_changed(by_key[key], wire))
    return kept + [by_key[key] for key in also]


def refuse_undeclared(wanted: Iterable[Any], declared: Collection[str]) -> None:
    """Raises ToolError for an entry that no call could reach."""
    for item in wanted:
        key = key_of(item)
        if key not in declared:
            raise arbormcp.ToolError(
                f"On arbormcp a listing cannot add {key!r}. Declare it on the server."
            )


def _changed(entry: Any, wire: Mapping[str, Any]) -> Any:
    """A field that is absent was unset, or is unknown to the client's revision."""
    changes = {
        field: wire.get(name) or None
        for field, name in _AMENDABLE.items()
        if getattr(entry, field, None) is not None or field == "description"
    }
    # The core wrote these for app= and visibility=, so ported code has not seen them.
    written = getattr(entry, "meta", None) or {}
    if page := {key: written[key] for key in _PAGE_KEYS if key in written}:
        changes["meta"] = (changes["meta"] or {}) | page
    return msgspec.structs.replace(entry, **changes)
