"""Ties tools to pages: `app=` and `visibility=` become the `_meta` that hosts read."""

import re
from collections.abc import Mapping
from typing import Any

from arbormcp._wire.errors import DefinitionError

PAGE_TYPE = "text/html;profile=mcp-app"
PAGE_URI = re.compile(r"ui://[^\s{}]+")

_AUDIENCES = ("model", "app")


def with_page(
    owner: str, meta: dict[str, Any] | None, options: Mapping[str, Any]
) -> dict[str, Any]:
    """`meta` with the keys for those options. Raises `DefinitionError`."""
    meta = dict(meta or {})
    keys: dict[str, Any] = {}
    app = options.get("app")
    if app is not None:
        if not (isinstance(app, str) and PAGE_URI.fullmatch(app)):
            raise DefinitionError(
                f"{owner}: app= takes what server.app() returned, or its ui:// URI."
            )
        keys["resourceUri"] = app
        meta["ui/resourceUri"] = app  # Where older hosts look.
    visibility = options.get("visibility")
    if visibility is not None:
        keys["visibility"] = _audiences(owner, visibility)
    return with_ui_keys(owner, meta, keys)


def with_ui_keys(
    owner: str, meta: Mapping[str, Any], keys: dict[str, Any]
) -> dict[str, Any]:
    """`meta` with `keys` under "ui", beside those that its author put there."""
    written = meta.get("ui", {})
    if not isinstance(written, Mapping):
        raise DefinitionError(f'{owner}: meta["ui"] must be a dict.')
    for key in keys:
        if key in written:
            raise DefinitionError(
                f'{owner}: an option sets meta["ui"]["{key}"] too. Keep one of them.'
            )
    if not keys:
        return dict(meta)
    return {**meta, "ui": {**written, **keys}}


def _audiences(owner: str, visibility: Any) -> list[str]:
    if isinstance(visibility, str):
        visibility = [visibility]
    if isinstance(visibility, list | tuple | set | frozenset):
        chosen = [audience for audience in _AUDIENCES if audience in visibility]
        if chosen and len(chosen) == len(visibility):
            return chosen
    raise DefinitionError(f'{owner}: visibility= takes ["model"], ["app"] or both.')
