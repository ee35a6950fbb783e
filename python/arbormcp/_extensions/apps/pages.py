"""Builds the resource that holds an app's page, which brings the extension with it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from msgspec.structs import asdict

from arbormcp._core.methods.extension import Extension
from arbormcp._core.methods.server_run import ServerRun
from arbormcp._declare.app_links import PAGE_TYPE, PAGE_URI, with_ui_keys
from arbormcp._declare.apps_and_skills import AppOptions
from arbormcp._declare.builders import build_resource
from arbormcp._declare.definitions import Definition, Resource, Tool
from arbormcp._declare.options import json_copy, refuse_unknown, require
from arbormcp._support.documents import read_text
from arbormcp._support.settings import MIB
from arbormcp._wire.errors import DefinitionError
from arbormcp._wire.params import PREFIX
from arbormcp._wire.revisions import Revision

from .policy import POLICY_OPTIONS, policy_keys

MAX_PAGE_BYTES = 256 * MIB


class Apps(Extension):
    """Declares the extension, and checks `app=`. All the rest travels in `_meta`."""

    def __init__(self, run: ServerRun) -> None:
        self._run = run

    def check(self, definition: Definition) -> None:
        # While plugins register, a tool may come before its page.
        if not isinstance(definition, Tool) or self._run.is_declaring:
            return
        page = definition.app
        if page is not None and self._run.registry.locate(page) is None:
            raise DefinitionError(
                f"The tool {definition.name!r} has app={page!r}, which is not "
                f"declared. Declare it with server.app({page!r}, page)."
            )

    def capabilities(self, revision: Revision) -> Mapping[str, Any]:
        return {PREFIX + "ui": {}}


class AppPage(Resource, frozen=True, kw_only=True, eq=False):
    """The resource that holds a page."""

    extension: ClassVar[str | None] = "apps"


def build_page(
    uri: str, page: str | os.PathLike[str], options: Mapping[str, Any]
) -> AppPage:
    """The definition of a page. A file is read now. Raises `DefinitionError`."""
    owner = f"App {uri!r}"
    is_page_uri = isinstance(uri, str) and PAGE_URI.fullmatch(uri)
    require(is_page_uri, owner, "give it a URI like 'ui://shop/chart.html'")
    refuse_unknown(owner, options, AppOptions)
    html = _html(owner, page)

    async def read() -> str:
        return html

    read.__qualname__ = owner  # So that errors name the app.
    written = json_copy(owner, "meta", options.get("meta"), dict[str, Any])
    meta = with_ui_keys(owner, written or {}, policy_keys(owner, options))
    passed_on = {key: options[key] for key in options if key not in POLICY_OPTIONS}
    passed_on.setdefault("name", uri.removeprefix("ui://"))
    passed_on.update(mime_type=PAGE_TYPE, meta=meta or None)
    return AppPage(**asdict(build_resource(uri, read, passed_on, None)))


def _html(owner: str, page: object) -> str:
    if isinstance(page, os.PathLike):
        try:
            html = read_text(Path(page), MAX_PAGE_BYTES)
        except ValueError as error:
            raise DefinitionError(
                f"{owner}: {Path(page).absolute()}: {error}"
            ) from None
        require(html.strip(), owner, f"{page} is empty")
        return html
    # Text without a tag is most likely a file's name.
    if isinstance(page, str) and "<" in page:
        return page
    raise DefinitionError(f"{owner}: give it HTML, or a file as Path('page.html').")
