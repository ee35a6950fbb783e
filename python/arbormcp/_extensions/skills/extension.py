"""The three methods of the skills extension, over the files in the registry."""

from collections.abc import Mapping
from typing import Any, ClassVar
from urllib.parse import unquote

from msgspec import Raw
from msgspec.json import encode

from arbormcp._core.call.call import Call
from arbormcp._core.methods.extension import Extension, method_handler
from arbormcp._core.methods.listing_hooks import has_listing_hooks
from arbormcp._core.methods.listings import (
    page_budget,
    read_cursor,
    write_cursor,
)
from arbormcp._core.methods.server_run import ServerRun
from arbormcp._declare.definitions import Definition, Resource
from arbormcp._declare.uris import normalize
from arbormcp._wire.errors import INVALID_PARAMS, DefinitionError, RPCError
from arbormcp._wire.listings import ResourceInfo
from arbormcp._wire.messages import Json, quoted
from arbormcp._wire.params import PREFIX, Listing
from arbormcp._wire.revisions import Revision


class _AtUri(Listing, kw_only=True):
    """Unlike `resources/read`, these methods need no `Mcp-Name` header."""

    uri: str


class Skills(Extension):
    """Tells a caller of just those files that `resources/list` would show it."""

    def __init__(self, run: ServerRun) -> None:
        self._catalog = run.catalog
        self._max_result = run.limits.max_result_bytes
        self.methods = {
            "skills/list": method_handler(self._list, Listing, legacy=False),
            "skills/get": method_handler(self._get, _AtUri, legacy=False),
            "resources/directory/read": method_handler(
                self._directory, _AtUri, legacy=False
            ),
        }

    def capabilities(self, revision: Revision) -> Mapping[str, Any]:
        if not revision.stateless:
            return {}
        return {PREFIX + "skills": {"directoryRead": True}}

    def check(self, definition: Definition) -> None:
        if definition.kind == "method" and definition.name in self.methods:
            raise DefinitionError(
                f"skills() serves the method {definition.name!r}. Rename the other."
            )
        if isinstance(definition, SkillFile) and definition.sent > self._max_result:
            raise DefinitionError(
                f"Skills: {definition.uri} takes up to {definition.sent:,} bytes to "
                f"send, past the limit of {self._max_result:,}. "
                "Raise MCP_MAX_RESULT_BYTES, or make the file smaller."
            )

    async def _list(self, call: Call, params: Listing) -> Json:
        files = await self._files(call)
        skills = {file.uri: file.entry for file in files if file.entry is not None}
        return _page(call, "skills", skills, params.cursor) | self._cache_hint(call)

    async def _get(self, call: Call, params: _AtUri) -> Json:
        found = self._catalog.get(call, "resource", normalize(params.uri))
        if isinstance(found, SkillFile) and found.entry is not None:
            call.peer.authorize(found.scopes)
            if found in await self._files(call):
                return {"skill": found.entry} | self._cache_hint(call)
        message = f"Unknown skill {quoted(params.uri)}. skills/list names them all."
        raise RPCError(INVALID_PARAMS, message)

    async def _directory(self, call: Call, params: _AtUri) -> Json:
        prefix = normalize(params.uri).removesuffix("/") + "/"
        children: dict[str, ResourceInfo] = {}
        for file in await self._files(call):
            if not file.uri.startswith(prefix):
                continue
            name, is_folder, _ = file.uri.removeprefix(prefix).partition("/")
            uri = prefix + name
            if is_folder:
                children[uri] = ResourceInfo(
                    name=unquote(name), uri=uri, mime_type="inode/directory"
                )
            else:
                children[uri] = file.info(call.revision)
        if not children or "://" not in prefix[:-1]:
            raise RPCError(INVALID_PARAMS, f"{quoted(params.uri)} is not a directory.")
        return _page(call, "resources", children, params.cursor)

    async def _files(self, call: Call) -> list["SkillFile"]:
        resources = await self._catalog.all(call, "resource")
        return [found for found in resources if isinstance(found, SkillFile)]

    def _cache_hint(self, call: Call) -> Json:
        options = call.services.options
        resources = tuple(self._catalog.registry.resources.values())
        scope = options.cache_scope
        if has_listing_hooks(call) or any(found.scopes for found in resources):
            scope = "private"
        return {"ttlMs": int(options.cache_ttl * 1000), "cacheScope": scope}


class SkillFile(Resource, frozen=True, kw_only=True, eq=False):
    """A file of a skill. A SKILL.md has `entry`, which `skills/list` gives."""

    extension: ClassVar[str | None] = "skills"

    entry: Json | None
    sent: int  # The most bytes that the result of reading it can have.


def _page(
    call: Call, member: str, entries: Mapping[str, object], cursor: str | None
) -> Json:
    """Entries in the order of their URIs. A cursor holds the URI of the next."""
    first = ""
    if cursor:
        first = read_cursor(cursor, str)
    page: list[Raw] = []
    room = page_budget(call)
    for uri in sorted(uri for uri in entries if uri >= first):
        encoded = encode(entries[uri])
        room -= len(encoded) + 1
        if page and room < 0:
            return {member: page, "nextCursor": write_cursor(uri)}
        page.append(Raw(encoded))
    return {member: page}
