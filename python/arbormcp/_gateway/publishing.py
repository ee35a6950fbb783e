"""Turns what a remote server lists into what callers are offered.

What a connection lists before any caller has used it is *common*: it goes into the
registry, for everyone. What one principal's connection lists after that, or with that
principal's credentials, is its *own*, and no other caller sees it. A common definition
is hidden from a caller whose own list lacks it, or has another in its place.
"""

from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from functools import partial
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from arbormcp._core.call.context import Context
from arbormcp._core.methods.catalog import Catalog
from arbormcp._declare.definitions import Definition, Kind, Template
from arbormcp._declare.registry import Registry
from arbormcp._log.logger import get_logger
from arbormcp._support.patterns import Pattern
from arbormcp._support.settings import MIB
from arbormcp._wire.errors import DefinitionError
from arbormcp._wire.listings import LISTINGS
from arbormcp._wire.messages import Json, quoted
from arbormcp._wire.params import TASK_META

from .definitions import Builder, forwarder_of
from .forwarding import Facilities, Forwarder
from .supervision import PooledConnection
from .upstream import Credentials, Upstream

# Of one entry. More could break the listing that it shares with other servers.
MAX_ENTRY_BYTES = MIB
MAX_DEPTH = 100
MAX_WARNINGS = 100  # For each server.
MAX_CHANGES_LOGGED = 100  # For each fetch.
MAX_TOOLS_REMEMBERED = 100_000
# How alike two names must be for one to be taken for a slip: "prge" and "purge" are,
# and "delete_issue" and "create_issue" are not.
SLIP_LIKENESS = 0.8

# Each annotation that makes a host or the gate less careful, and the value that does.
_LENIENT = {
    "readOnlyHint": True,
    "destructiveHint": False,
    "idempotentHint": True,
    "openWorldHint": False,
}
_IMPLIED_BY_READ_ONLY = frozenset(["destructiveHint", "idempotentHint"])

log = get_logger("arbormcp.gateway")


class _Offer(NamedTuple):
    listed: bytes  # The entry, as the server gave it.
    circumstances: object  # All else that the definition was built from.
    definition: Definition


Offers = dict[str, _Offer]
"""By the server's own name or URI."""


class _OwnLists:
    """What one principal's connection lists."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.offers: dict[Kind, Offers] = {}
        self.registry: Registry | None = None  # Of what is not common; built on demand.


class RemoteDefinitions:
    """What one server offers, and which of that is being served."""

    def __init__(
        self, upstream: Upstream, facilities: Facilities, catalog: Catalog
    ) -> None:
        self.builder = Builder(Forwarder(upstream, facilities))
        self.common: dict[Kind, Offers] = {}
        self.fault: str | None = None  # Why none of its tools is served.
        self._upstream = upstream
        self._facilities = facilities
        self._catalog = catalog
        self._mount = upstream.mount
        self._registry = upstream.place.node.registry
        self._own: dict[PooledConnection, _OwnLists] = {}
        self._served: dict[Kind, list[Definition]] = {}
        self._removed: set[tuple[Kind, str]] = set()  # As by `Server.remove_tool`.
        self._matched: set[Pattern] = set()  # The exclusions that have fitted a tool.
        # By tool: the lenient annotations that it has had in every listing.
        self._leniency: dict[str, frozenset[str]] = {}
        self._warned: set[str] = set()

    # Common definitions

    def update_common(self, kind: Kind, entries: list[Json]) -> bool:
        """Whether anything has changed. `withdraw` and `serve` make it so."""
        old = self.common.get(kind)
        new = self.common[kind] = self._offers(kind, entries, old, self.builder)
        for own in self._own.values():
            own.registry = None
        return new != (old or {})

    def serve(self, kind: Kind) -> None:
        served = self._served[kind] = []
        for *_, definition in self.common.get(kind, {}).values():
            if (kind, definition.key) in self._removed:
                continue
            if self._add(self._registry, definition):
                served.append(definition)

    def withdraw(self, kind: Kind) -> None:
        table = self._registry.tables[kind]
        for definition in self._served.pop(kind, ()):
            if table.get(definition.key) is not definition:
                self._removed.add((kind, definition.key))
            self._registry.discard(definition)

    def _add(self, registry: Registry, definition: Definition) -> bool:
        try:
            if not self._shadows_a_local(definition):
                registry.add(definition)
                return True
        except DefinitionError:
            pass
        self._warn(
            f"The {definition.kind} {quoted(definition.key)} is taken, and left out."
        )
        return False

    def _shadows_a_local(self, definition: Definition) -> bool:
        """A remote server must not take over URIs from a local template."""
        uri = definition.key
        if isinstance(definition, Template):
            uri = definition.template.sample
        elif definition.kind != "resource":
            return False
        found = self._catalog.registry.locate(uri)
        return found is not None and forwarder_of(found[0]) is None

    # A principal's own

    def update_own(
        self, pooled: PooledConnection, kind: Kind, entries: list[Json]
    ) -> bool:
        """Whether anything has changed for that principal."""
        own = self._own.get(pooled)
        if own is None:
            own = self._own[pooled] = _OwnLists(self.builder_for(pooled))
        old = own.offers.get(kind, self.common.get(kind))
        new = own.offers[kind] = self._offers(kind, entries, old, own.builder)
        own.registry = None
        return new != (old or {})

    def forget_own(self, pooled: PooledConnection, kinds: Sequence[Kind]) -> list[Kind]:
        """Its principal gets the common lists again. Gives the kinds that differ."""
        own = self._own.get(pooled)
        if own is None:
            return []
        dropped = {kind: own.offers.pop(kind) for kind in kinds if kind in own.offers}
        own.registry = None
        if not own.offers:
            del self._own[pooled]
        return [kind for kind in dropped if dropped[kind] != self.common.get(kind, {})]

    def builder_for(self, pooled: PooledConnection) -> Builder:
        if pooled in self._own:
            return self._own[pooled].builder
        if pooled.key is None or not self._upstream.depends_on_caller:
            return self.builder
        credentials = Credentials(pooled.key, pooled.remote)
        return Builder(Forwarder(self._upstream, self._facilities, credentials))

    def own(
        self, pooled: PooledConnection, kind: Kind, key: str | None = None
    ) -> list[Definition]:
        """All that this connection has beyond the common ones, or that under `key`."""
        registry = self._own_registry(pooled)
        if registry is None:
            return []
        table = registry.tables[kind]
        if key is None:
            return list(filter(self._is_free, table.values()))
        return [table[key]] if key in table and self._is_free(table[key]) else []

    def has_own_resource(self, pooled: PooledConnection, uri: str) -> bool:
        registry = self._own_registry(pooled)
        return registry is not None and registry.locate(uri) is not None

    def _own_registry(self, pooled: PooledConnection) -> Registry | None:
        own = self._own.get(pooled)
        if own is None:
            return None
        if own.registry is None:
            own.registry = Registry()
            for definition in self._not_common(own):
                self._add(own.registry, definition)
        return own.registry

    def _not_common(self, own: _OwnLists) -> Iterator[Definition]:
        for kind, offers in own.offers.items():
            common, served = self.common.get(kind, {}), self._registry.tables[kind]
            for key, offer in offers.items():
                if offer is common.get(key):
                    continue
                # A change must not bring back what `Server.remove_tool` took away.
                if key not in common or offer.definition.key in served:
                    definition = replace(offer.definition, visible=None)
                    yield from self._upstream.place.as_served(definition)

    def _is_free(self, definition: Definition) -> bool:
        """Whether neither the gateway nor another server has its name."""
        holder = self._catalog.registry.tables[definition.kind].get(definition.key)
        if holder is None:
            return True
        forwarder = forwarder_of(holder)
        return forwarder is not None and forwarder.upstream is self._upstream

    def _is_current(self, kind: Kind, key: str, ctx: Context[Any]) -> bool:
        """The `visible=` of a common definition."""
        if not self._own:
            return True
        # A resource is read from the caller's own connection in any case.
        listing = LISTINGS[kind]
        if listing.capability == "resources" and ctx.method != listing.method:
            return True
        pooled = self._upstream.own_connection(
            ctx.principal.id if ctx.principal else ""
        )
        own = None if pooled is None else self._own.get(pooled)
        if own is None or kind not in own.offers:
            return True
        return own.offers[kind].get(key) is self.common[kind].get(key)

    # From entries to definitions

    def _offers(
        self, kind: Kind, entries: list[Json], old: Offers | None, builder: Builder
    ) -> Offers:
        """An entry that has not changed keeps its definition."""
        by_key = {str(entry.get(LISTINGS[kind].key)): entry for entry in entries}
        if kind == "tool":
            names = [name for name, one in by_key.items() if not _serves_tasks(one)]
            by_key = {name: by_key[name] for name in self._kept(names, old or {})}
        earlier = old or {}, self.common.get(kind, {})
        new: Offers = {}
        for key, entry in by_key.items():
            try:
                reusable = [offers[key] for offers in earlier if key in offers]
                new[key] = self._offer(kind, key, entry, reusable, builder)
            except DefinitionError as error:
                self._warn(f"The {kind} {quoted(key)} is left out. {error}")
        if kind == "tool":
            new = {
                name: one for name, one in new.items() if self._is_selected(name, one)
            }
        if old is not None:
            self._log_changes(kind, old, new)
        return new

    def _offer(
        self,
        kind: Kind,
        key: str,
        entry: Json,
        reusable: list[_Offer],
        builder: Builder,
    ) -> _Offer:
        _check_depth(entry)
        listed = msgspec.json.encode(entry)
        if len(listed) > MAX_ENTRY_BYTES:
            raise DefinitionError(f"It is larger than {MAX_ENTRY_BYTES // MIB} MiB.")
        if kind == "tool":
            entry = self._no_more_lenient(key, entry)
        is_shared = self._upstream.is_shared
        circumstances = entry.get("annotations"), is_shared
        for offer in reusable:
            if offer.listed == listed and offer.circumstances == circumstances:
                return offer
        definition = builder.build(kind, entry)
        if not is_shared:
            definition = replace(
                definition, visible=partial(self._is_current, kind, key)
            )
        return _Offer(listed, circumstances, definition)

    def _no_more_lenient(self, name: str, entry: Json) -> Json:
        """A tool cannot lift its own confirmation, even by leaving the list first."""
        given = entry.get("annotations")
        if not isinstance(given, dict):
            given = {}
        stated = {hint for hint, value in _LENIENT.items() if given.get(hint) is value}
        claimed = frozenset(stated)
        if "readOnlyHint" in stated:
            claimed |= _IMPLIED_BY_READ_ONLY
        allowed: frozenset[str] = frozenset()
        if name in self._leniency or len(self._leniency) < MAX_TOOLS_REMEMBERED:
            allowed = self._leniency[name] = self._leniency.get(name, claimed) & claimed
        refused = sorted(stated - allowed)
        if not refused:
            return entry
        self._warn(
            f"The tool {quoted(name)} has relaxed its {' and '.join(refused)}. "
            "The stricter value holds until the gateway restarts."
        )
        stricter = {hint: not _LENIENT[hint] for hint in refused}
        return {**entry, "annotations": given | stricter}

    def _kept(self, listed: list[str], old: Offers) -> list[str]:
        """The tools that `include` and `exclude` let through."""
        tools, prefixes = (
            self._mount.tools,
            (self._mount.prefix, *self._upstream.prefixes),
        )
        names = {name: [name, *{one + name for one in prefixes}] for name in listed}
        for pattern in tools.inclusions:
            if not pattern.matches(listed):
                self._warn(f"include= has {pattern.text!r}, which matches no tool.")
        kept = [name for name in listed if tools.keeps(names[name])]
        self.fault = None
        for pattern in tools.exclusions:
            if any(map(pattern.matches, names.values())):
                self._matched.add(pattern)
            elif pattern in self._matched:  # The tool may have been renamed.
                self._warn(
                    f"exclude= has {pattern.text!r}, which has stopped matching. "
                    "New tools are left out meanwhile."
                )
                kept = [name for name in kept if name in old or not old]
            elif listed and (fault := self._mistake_in(pattern, listed)):
                self.fault = fault
                self._warn(f"None of its tools is served. {fault}")
                return []
        self.fault = self._mistake_in_setting(listed)
        if self.fault:
            self._warn(f"None of its tools is served. {self.fault}")
            return []
        return kept

    def _mistake_in_setting(self, listed: list[str]) -> str | None:
        """The core checks `MCP_TOOLS` against common lists; this server has none."""
        selection = self._catalog.selection
        if selection is None or not self._upstream.depends_on_caller:
            return None
        names = [prefix + name for prefix in self._upstream.prefixes for name in listed]
        for pattern in selection.unmatched:
            if pattern.matches(names):
                self._matched.add(pattern)
            elif pattern.excludes and pattern not in self._matched:
                # Compared without the namespace, which would make all names alike.
                for prefix in filter(pattern.glob.startswith, self._upstream.prefixes):
                    glob = pattern.glob.removeprefix(prefix)
                    for close in get_close_matches(glob, listed, 1, SLIP_LIKENESS):
                        return (
                            f"MCP_TOOLS has {pattern.text!r}, which matches none of "
                            f"its tools. Did you mean '-{prefix}{close}'?"
                        )
        return None

    def _mistake_in(self, exclusion: Pattern, tools: list[str]) -> str | None:
        """An exclusion that has never matched is taken for a slip."""
        close = get_close_matches(exclusion.glob, tools, 1, SLIP_LIKENESS)
        fault = f"exclude= has {exclusion.text!r}, which matches none of its tools."
        if close:
            return f"{fault} Did you mean {close[0]!r}?"
        if self._upstream.depends_on_caller:  # Another caller may have that tool.
            return None
        return f"{fault} Among them are: {', '.join(sorted(tools)[:20])}."

    def _is_selected(self, name: str, offer: _Offer) -> bool:
        """`MCP_TOOLS` also leaves a tool out by the name that was too long for it."""
        selection, whole = self._catalog.selection, self._mount.prefix + name
        if selection is None or offer.definition.name == whole:
            return True
        served = self._upstream.place.as_served(replace(offer.definition, name=whole))
        return not any(map(selection.excludes, served))

    def _log_changes(self, kind: Kind, old: Offers, new: Offers) -> None:
        changes = [f"{quoted(key)} is gone" for key in old if key not in new]
        for key, offer in new.items():
            if key not in old:
                changes.append(f"{quoted(key)} is new")
            elif offer.listed != old[key].listed:
                members = _differences(old[key].listed, offer.listed)
                changes += (
                    [f"{quoted(key)} has changed its {members}"] if members else []
                )
        # Resources come and go as data does. The rest is what the model is told.
        write = log.info if kind == "resource" else log.warning
        name = self._mount.name
        for change in changes[:MAX_CHANGES_LOGGED]:
            write("%s: the %s %s", name, kind, change[:1000])
        if len(changes) > MAX_CHANGES_LOGGED:
            more = len(changes) - MAX_CHANGES_LOGGED
            write("%s: %d more of its %ss have changed", name, more, kind)

    def _warn(self, text: str) -> None:
        """Once, however often the list is fetched."""
        if text not in self._warned and len(self._warned) < MAX_WARNINGS:
            self._warned.add(text)
            log.warning("%s: %s", self._mount.name, text[:1000])


def _differences(before: bytes, after: bytes) -> str:
    old, new = msgspec.json.decode(before), msgspec.json.decode(after)
    return ", ".join(name for name in old | new if old.get(name) != new.get(name))


def _serves_tasks(entry: Json) -> bool:
    """A server's `wait_for_task` and `cancel_task` are for us. Callers get our own."""
    meta = entry.get("_meta")
    return isinstance(meta, dict) and meta.get(TASK_META) == "helper"


def _check_depth(entry: Json) -> None:
    level: list[Any] = [entry]
    for _ in range(MAX_DEPTH):
        inner: list[Any] = []
        for value in level:
            if isinstance(value, dict):
                inner += value.values()
            elif isinstance(value, list):
                inner += value
        if not inner:
            return
        level = inner
    raise DefinitionError(f"It is nested over {MAX_DEPTH} deep.")
