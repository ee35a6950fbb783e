"""Decides what a caller can see, whatever a definition's source.

What is hidden is unknown: to calls, listings, completions, suggestions and
subscriptions alike. What only lacks a scope is known, and refused by the gate.
"""

import inspect
from bisect import bisect
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NoReturn

from arbormcp._core.call.call import Call
from arbormcp._core.call.context import Context
from arbormcp._declare.definitions import Definition, Kind, Resource
from arbormcp._declare.locator import Located
from arbormcp._declare.node import ServerNode, mounted_nodes
from arbormcp._declare.registry import Registry
from arbormcp._declare.uris import normalize
from arbormcp._log.logger import get_logger
from arbormcp._support.patterns import Pattern
from arbormcp._wire.errors import INVALID_PARAMS, NotFound, RPCError
from arbormcp._wire.listings import Info
from arbormcp._wire.messages import quoted
from arbormcp._wire.revisions import Revision

from .extension import Extension, Source
from .listing_hooks import has_listing_hooks, through_listing_hooks

if TYPE_CHECKING:
    from .selection import Selection

# A name with one slip keeps its start or its end, so only its neighbours in those two
# orders are compared, unless the names are few.
NEIGHBOURS = 12
FEW_NAMES = 100
MAX_TYPED_LENGTH = 128

log = get_logger("arbormcp")


class Catalog:
    """The registry, the sources behind it, and the rules of visibility."""

    def __init__(self, registry: Registry, selection: "Selection | None") -> None:
        self.registry = registry
        self.selection = selection
        self.sources: list[Source] = []
        self.extensions: list[Extension] = []
        self.generation = 0
        """Rises with every change, for those who keep a cache of their own."""
        # `forget` replaces these and never clears them. So what a reader is still
        # working out, while another thread makes a change, lands in the old one.
        self._guarded: dict[Kind, list[Definition]] = {}
        self._selected: dict[Definition, bool] = {}
        self._spellings: dict[Kind, Spellings] = {}
        self._infos: dict[Revision, dict[Definition, Info]] = {}

    def forget(self) -> None:
        """The definitions, or the rules for them, have changed."""
        self._selected, self._spellings, self._guarded = {}, {}, {}
        self._infos = {}
        self.generation += 1

    def note_arrival(self, definition: Definition) -> None:
        if self.selection is not None and self.selection.note_arrival(definition):
            self.forget()

    def may_bring(self, pattern: Pattern) -> bool:
        """Whether a source may yet add a tool that a pattern of MCP_TOOLS matches."""
        return any(source.may_bring(pattern) for source in self.sources)

    def lists(self, definition: Definition) -> bool:
        return all(extension.lists(definition) for extension in self.extensions)

    def selects(self, definition: Definition) -> bool:
        """Whether the operator has left it switched on."""
        if self.selection is None:
            return True
        if self.selection.unmatched:
            self.review_selection()
        selected = self._selected
        kept = selected.get(definition)
        if kept is None:
            kept = self.selection.keeps(definition)
            if self._is_lasting(definition):
                selected[definition] = kept
        return kept

    def infos(
        self, definitions: Iterable[Definition], revision: Revision
    ) -> dict[Definition, Info]:
        """Their entries, for the listings that are made afresh for each request."""
        known = self._infos.setdefault(revision, {})
        infos = {}
        for definition in definitions:
            info = known.get(definition)
            if info is None:
                info = definition.info(revision)
                if self._is_lasting(definition):
                    known[definition] = info
            infos[definition] = info
        return infos

    def _is_lasting(self, definition: Definition) -> bool:
        """What a source makes for one call must not pile up in a cache."""
        return self.registry.tables[definition.kind].get(definition.key) is definition

    def shows(self, call: Call, definition: Definition, uri: str | None = None) -> bool:
        """Whether it exists, as far as this caller can tell. A template: at `uri`."""
        if self.selection is not None and not self.selects(definition):
            return False
        return definition.visible is None or _is_visible(call, definition, uri)

    def offers(
        self, call: Call, definition: Definition, uri: str | None = None
    ) -> bool:
        """Whether this caller can use it."""
        return call.peer.permits(definition) and self.shows(call, definition, uri)

    def get(self, call: Call, kind: Kind, key: str) -> Any:
        """A definition of the registry, or None. This is all that most calls need."""
        definition = self.registry.tables[kind].get(key)
        if definition is not None and self.shows(call, definition):
            return definition
        return None

    def lookup(self, call: Call, kind: Kind, key: str) -> Definition | None:
        """The same, also by a tool's alias."""
        definition = self.registry.lookup(kind, key)
        return definition if definition and self.shows(call, definition) else None

    async def find(self, call: Call, kind: Kind, key: str) -> Any:
        """A definition from any source, or None. A tool answers to its aliases too."""
        found = self.registry.lookup(kind, key)
        if found is not None and self.shows(call, found):
            return found
        if found is not None and not self.selects(found):
            return None
        return await self._from_sources(call, kind, key)

    async def require(self, call: Call, kind: Kind, key: str) -> Any:
        """A definition from any source, or the error with a suggestion."""
        definition = await self.find(call, kind, key)
        if definition is None:
            self.refuse_unknown(call, kind, key)
        return definition

    async def locate(self, call: Call, uri: str) -> Located | None:
        """The resource that serves `uri`, with the values of its variables."""
        found = self.registry.locate(uri)
        if found is not None and self.shows(call, found[0], uri):
            return found
        if found is not None and not self.selects(found[0]):
            return None
        resource = await self._from_sources(call, "resource", uri)
        if resource is not None:
            return resource, {}
        added = self.registry.locate(uri) if found is None else None  # Meanwhile.
        if added is not None and self.shows(call, added[0], uri):
            return added
        return None

    def withholds(self, call: Call, uri: str) -> bool:
        """Whether `uri` is served by something that this caller cannot use."""
        found = self.registry.locate(uri)
        return found is not None and not self.offers(call, found[0], uri)

    def lacks_scopes(self, call: Call, uri: str) -> bool:
        """Whether `uri` is served by something that this caller sees and cannot use."""
        found = self.registry.locate(uri)
        if found is None or call.peer.permits(found[0]):
            return False
        return self.shows(call, found[0], uri)

    def may_withhold(self, call: Call) -> bool:
        """False if `withholds` is false for every URI, which saves matching each."""
        cache, registry = self._guarded, self.registry
        if "resource" not in cache:
            cache["resource"] = [
                one
                for one in (*registry.resources.values(), *registry.templates.values())
                if one.scopes or one.visible is not None or not self.selects(one)
            ]
        return any(
            one.visible is not None or not self.offers(call, one)
            for one in cache["resource"]
        )

    async def refresh(self, call: Call, kind: Kind) -> None:
        for source in self.sources:
            await source.refresh(call, kind)
        self.review_selection()

    async def own_definitions(self, call: Call, kind: Kind) -> list[Definition]:
        """What the sources have for this caller alone, as far as it can use them."""
        own: list[Definition] = []
        for source in self.sources:
            own += await source.definitions(call, kind)
        for definition in own:
            self.note_arrival(definition)
        return [
            found
            for found in own
            if self.offers(call, found) and self.get(call, kind, found.key) is None
        ]

    async def all(self, call: Call, kind: Kind) -> list[Any]:
        """What this caller can use and middleware lets it see, listed or not."""
        await self.refresh(call, kind)
        definitions = tuple(self.registry.tables[kind].values())
        offered = [found for found in definitions if self.offers(call, found)]
        offered += await self.own_definitions(call, kind)
        if not has_listing_hooks(call):
            return offered
        seen = await through_listing_hooks(
            call, kind, self.infos(offered, call.revision)
        )
        keys = {entry._key for entry in seen}
        return [found for found in offered if found.key in keys]

    def refuse_unknown(self, call: Call, kind: Kind, key: str) -> NoReturn:
        call.failed_with = NotFound
        message = f"Unknown {kind} {quoted(key)}."
        # A suggestion could name what a hook keeps out of this caller's listing.
        if not has_listing_hooks(call) and (close := self._suggest(call, kind, key)):
            message += f" Did you mean {close!r}?"
        raise RPCError(INVALID_PARAMS, message)

    def review_selection(self) -> None:
        selection = self.selection
        if selection and selection.find_mistakes(self.registry, self.may_bring):
            self.forget()

    def _suggest(self, call: Call, kind: Kind, key: str) -> str | None:
        table, cache = self.registry.tables[kind], self._spellings
        if kind not in cache:
            cache[kind] = Spellings(tuple(table))

        def allowed(name: str) -> bool:
            definition = table.get(name)
            return definition is not None and self.offers(call, definition)

        return cache[kind].closest(key, allowed)

    async def _from_sources(self, call: Call, kind: Kind, key: str) -> Any:
        for source in self.sources:
            definition = await source.find(call, kind, key)
            if definition is not None:
                return definition if self.shows(call, definition) else None
        return None


class _VisibleContext(Context[Any]):
    """Tells `visible=` of the URI in question, whichever method asks about it."""

    def __init__(
        self, call: Call, node: ServerNode, definition: Definition, uri: str | None
    ) -> None:
        super().__init__(call, node, {}, definition)
        self._uri = uri

    @property
    def uri(self) -> str | None:
        definition = self._definition
        if isinstance(definition, Resource) and definition.kind == "resource":
            return definition.uri
        if self._uri is None:
            return None
        return normalize(self._uri)


def _is_visible(call: Call, definition: Definition, uri: str | None) -> bool:
    """A `visible=` function that fails shows nothing."""
    assert definition.visible is not None
    node = mounted_nodes(definition)[-1] if definition.mounts else call.services.node
    try:
        verdict = definition.visible(_VisibleContext(call, node, definition, uri))
        if inspect.iscoroutine(verdict):
            verdict.close()
            raise TypeError("visible= must give a bool, not a coroutine")
        return bool(verdict)
    except Exception:
        log.exception("The visible= of %s failed, so it is hidden", definition.name)
        return False


class Spellings:
    """Finds the name that a caller may have meant, in bounded time."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = {name.lower(): name for name in names}
        self._forward = sorted(self._names)
        self._backward = sorted(name[::-1] for name in self._names)

    def closest(self, typed: str, allowed: Callable[[str], bool]) -> str | None:
        import difflib

        typed = typed[:MAX_TYPED_LENGTH].strip().lower()
        candidates = set(self._forward[:FEW_NAMES])
        if len(self._names) > FEW_NAMES:
            candidates = set(_around(self._forward, typed))
            candidates.update(one[::-1] for one in _around(self._backward, typed[::-1]))
        shown = [one for one in candidates if allowed(self._names[one])]
        for close in difflib.get_close_matches(typed, shown, n=1):
            return self._names[close]
        return None


def _around(ordered: list[str], text: str) -> list[str]:
    position = bisect(ordered, text)
    return ordered[max(position - NEIGHBOURS, 0) : position + NEIGHBOURS]
