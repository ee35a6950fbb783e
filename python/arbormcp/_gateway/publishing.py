"""Turns what a remote server lists into what callers are offered.

What a connection lists before any caller has used it is *common*: it goes into the
registry, for everyone. What one principal's connection lists after that, or with that
principal's credentials, is its *own*, and no other caller sees it. A common definition
is hidden from a caller whose own list lacks it, or has another in its place.
"""

from collections.abc import Hashable, Iterator, Sequence
from difflib import get_close_matches
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
from msgspec.structs import replace

from arbormcp._core.call.context import Context
from arbormcp._core.methods.server_run import ServerRun
from arbormcp._declare.definitions import Definition, Kind, Template
from arbormcp._declare.mount_policy import SLIP_LIKENESS, ListedTool, Mistake
from arbormcp._declare.registry import Registry
from arbormcp._log.logger import get_logger
from arbormcp._log.redaction import quote_secret_names
from arbormcp._support.settings import MIB
from arbormcp._wire.errors import DefinitionError
from arbormcp._wire.listings import LISTINGS
from arbormcp._wire.messages import Json, quoted
from arbormcp._wire.params import TASK_META

from .definitions import Builder, forwarder_of
from .forwarding import Forwarder
from .list_sync import KINDS
from .mounts import Mount, Place, listed_tool
from .relay import Facilities
from .supervision import PooledConnection
from .upstream import Credentials, Upstream

if TYPE_CHECKING:
    from .contracts import Differences

# Of one entry. More could break the listing that it shares with other servers.
MAX_ENTRY_BYTES = MIB
MAX_DEPTH = 100
MAX_WARNINGS = 100  # For each server.
MAX_CHANGES_LOGGED = 100  # For each fetch.
MAX_TOOLS_REMEMBERED = 100_000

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
        self, upstream: Upstream, facilities: Facilities, run: ServerRun
    ) -> None:
        self.builder = Builder(Forwarder(upstream, facilities))
        self.common: dict[Kind, Offers] = {}
        self.fault: str | None = None  # Why none of its tools is served.
        self._upstream = upstream
        self._facilities = facilities
        self._run = run
        self._catalog = run.catalog
        self._listed: dict[Kind, list[Json]] = {}  # What `common` was made from.
        self._differences: Differences | None = None
        self._registry = upstream.place.node.registry
        self._own: dict[PooledConnection, _OwnLists] = {}
        self._served: dict[Kind, list[Definition]] = {}
        self._removed: set[tuple[Kind, str]] = set()  # As by `Server.remove_tool`.
        # The restrictions that have fitted a tool.
        self._matched: set[Hashable] = set()
        self._was_fixed: dict[str, frozenset[str]] = {}  # By tool: its arguments.
        # By tool: the lenient annotations that it has had in every listing.
        self._leniency: dict[str, frozenset[str]] = {}
        self._warned: set[str] = set()
        self.rebuild()

    @property
    def _mount(self) -> Mount:
        return self._upstream.mount

    def rebuild(self) -> None:
        """Make every definition again, under the options that the mount has now."""
        contract = self._mount.contract
        self.fault, self._differences = None, None
        self._warned.clear()
        if contract is not None:
            self._differences = contract.differences(self._mount.name, self._run)
        for kind in KINDS:
            old, listed = self.common.pop(kind, None), self._listed.get(kind)
            if listed is not None:
                entries = self._approved(kind, listed)
            elif contract is not None:
                entries = contract.entries(kind)
            else:
                continue
            self.common[kind] = self._offers(kind, entries, old, self.builder)
        for pooled, own in self._own.items():
            for kind in own.offers.keys() & pooled.listed.keys():
                self.update_own(pooled, kind, pooled.listed[kind])
            # It is restarting, and will list again. The old options must not stay.
            for kind in own.offers.keys() - pooled.listed.keys():
                del own.offers[kind]
            own.registry = None

    def fault_at(self, place: Place) -> str | None:
        """Why none of the tools that it has listed would be served by that mount."""
        tools = list(map(listed_tool, self._listed.get("tool", ())))
        faults = filter(self._is_fault, self._mistakes(place, tools))
        return next((mistake.text for mistake in faults), None)

    def take_tools_of(self, other: "RemoteDefinitions") -> None:
        """Those that the same server has listed there, under this mount's options."""
        self._warned, self._matched = set(other._warned), set(other._matched)
        if "tool" in other._listed:
            self.update_common("tool", other._listed["tool"])

    def withdrawal(self, name: str, pooled: PooledConnection | None) -> str | None:
        """What to tell a caller of a tool that has broken its contract."""
        own = {} if pooled is None else pooled.listed
        live = own.get("tool", self._listed.get("tool"))
        if self._differences is None or live is None:
            return None
        mount, prefixes = self._mount, self._upstream.prefixes
        for tool in self._differences.withdrawn(live):
            listed = listed_tool(tool)
            is_meant = name in mount.policy.every_name(listed, prefixes)
            if is_meant and mount.policy.keeps(listed, prefixes):
                return self._differences.explanation
        return None

    def report(self) -> Json:
        """Its part of `Server.status`."""
        # With callers' credentials, each has a list of their own, and none is common.
        own = (len(one.offers.get("tool", ())) for one in tuple(self._own.values()))
        common = len(self._served.get("tool", ()))
        report: Json = {
            "tools": common if "tool" in self.common else max(own, default=0)
        }
        if self.fault is not None:
            report["error"] = f"None of its tools is served. {self.fault}"
        if self._differences is not None:
            report["contract"] = self._differences.report()
        return report

    def note_instructions(self, instructions: str | None) -> None:
        if self._differences is not None:
            self._differences.note_instructions(instructions)

    def _approved(
        self, kind: Kind, entries: list[Json], owner: str | None = None
    ) -> list[Json]:
        if self._differences is None or not self._upstream.place.admits(kind):
            return entries
        return self._differences.approved(kind, entries, owner)

    # Common definitions

    def update_common(self, kind: Kind, entries: list[Json]) -> bool:
        """Whether anything has changed. `withdraw` and `serve` make it so."""
        old, self._listed[kind] = self.common.get(kind), entries
        entries = self._approved(kind, entries)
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
        for fault in self._upstream.place.faults_on_the_way() if served else ():
            self._warn(f"Its tools may be withheld by the mount around it. {fault}")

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
        entries = self._approved(kind, entries, pooled.key and pooled.key.owner)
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
        # With callers' credentials there is no common list that would show the same.
        if self._differences and pooled.key and not self._upstream.depends_on_caller:
            for kind in dropped:
                self._differences.forget(kind, pooled.key.owner)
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
        if key is None:
            return list(filter(self._is_free, registry.tables[kind].values()))
        found = registry.lookup(kind, key)
        return [found] if found is not None and self._is_free(found) else []

    def retired(
        self, pooled: PooledConnection | None, kind: Kind, key: str
    ) -> Definition | None:
        """What was served under `key`, before the server was unmounted."""
        own = None if pooled is None else self._own.get(pooled)
        offers = self.common.get(kind, {}) | (own.offers.get(kind, {}) if own else {})
        for *_, definition in offers.values():
            for served in self._upstream.place.as_served(definition):
                if key in (served.key, *getattr(served, "aliases", ())):
                    return replace(served, visible=None)
        return None

    def has_own_resource(self, pooled: PooledConnection, uri: str) -> bool:
        registry = self._own_registry(pooled)
        return registry is not None and registry.locate(uri) is not None

    def _own_registry(self, pooled: PooledConnection) -> Registry | None:
        own = self._own.get(pooled)
        if own is None:
            return None
        if own.registry is None:
            own.registry = Registry()
            if self._upstream.place.faults_on_the_way():
                list(self._not_common(own))  # A later tool may release an earlier one.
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
        holder = self._catalog.registry.lookup(definition.kind, definition.key)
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
        return own.offers[kind].get(key) is self.common.get(kind, {}).get(key)

    # From entries to definitions

    def _offers(
        self, kind: Kind, entries: list[Json], old: Offers | None, builder: Builder
    ) -> Offers:
        """An entry that has not changed keeps its definition."""
        if not self._upstream.place.admits(kind):
            return {}
        by_key = {str(entry.get(LISTINGS[kind].key)): entry for entry in entries}
        if kind == "tool":
            tools = {
                name: one for name, one in by_key.items() if not _serves_tasks(one)
            }
            by_key = {name: tools[name] for name in self._kept(tools, old or {})}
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
        if old is not None and self._mount.contract is None:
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
        if kind == "tool" and self._mount.contract is None:
            entry = self._no_more_lenient(key, entry)
        is_shared = self._upstream.is_shared
        circumstances = entry.get("annotations"), is_shared, self._upstream.place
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

    def _kept(self, entries: dict[str, Json], old: Offers) -> list[str]:
        """The tools that the mount's options let through."""
        policy, place = self._mount.policy, self._upstream.place
        listed, tools = list(entries), list(map(listed_tool, entries.values()))
        for pattern in policy.inclusions:
            if not pattern.matches(listed):
                self._warn(f"include= has {pattern.text!r}, which matches no tool.")
        prefixes = self._mount.prefix, *self._upstream.prefixes
        kept = [
            tool.names[0]
            for tool in tools
            if policy.keeps(tool, prefixes) and self._stays_fixed(tool)
        ]
        mistakes = self._mistakes(place, tools)
        if tools:
            self._matched |= policy.subjects - {one.subject for one in mistakes}
        for mistake in mistakes:
            if self._is_fault(mistake):
                self.fault = mistake.text
                self._warn(f"None of its tools is served. {mistake.text}")
                return []
            if mistake.subject in self._matched:  # The tool may have been renamed.
                self._warn(
                    f"{mistake.pattern.text!r} has stopped matching. "
                    "New tools are left out meanwhile."
                )
                kept = [name for name in kept if name in old or not old]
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

    def _mistakes(self, place: Place, tools: list[ListedTool]) -> list[Mistake]:
        mount = place.mount
        if mount.contract is not None or not tools:  # `Mount` has checked a contract's.
            return []
        return list(mount.policy.mistakes(tools, [mount.prefix, *place.prefixes()]))

    def _is_fault(self, mistake: Mistake) -> bool:
        """A restriction that has never matched is taken for a slip."""
        if mistake.subject in self._matched:
            return False
        # With a caller's credentials, another caller may have that tool.
        return mistake.is_certain or not self._upstream.depends_on_caller

    def _stays_fixed(self, tool: ListedTool) -> bool:
        """A tool that renames a fixed argument would give it back to its callers."""
        policy, name = self._mount.policy, tool.names[0]
        fixed, absent = policy.fixed_names(tool)
        before = self._was_fixed.get(name, frozenset())
        if lost := sorted(before & absent):
            self._warn(
                f"The tool {quoted(name)} is left out, since it has stopped taking the "
                f"fixed argument {lost[0]!r}."
            )
        elif fixed and len(self._was_fixed) < MAX_TOOLS_REMEMBERED:
            self._was_fixed[name] = fixed
        return not lost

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
        prefix = quote_secret_names(f"{self._mount.name}: ")
        for change in changes[:MAX_CHANGES_LOGGED]:
            write("%sthe %s %s", prefix, kind, change[:1000])
        if len(changes) > MAX_CHANGES_LOGGED:
            more = len(changes) - MAX_CHANGES_LOGGED
            write("%s%d more of its %ss have changed", prefix, more, kind)

    def _warn(self, text: str) -> None:
        """Once, however often the list is fetched."""
        if text not in self._warned and len(self._warned) < MAX_WARNINGS:
            self._warned.add(text)
            prefix = quote_secret_names(f"{self._mount.name}: ")
            log.warning("%s%s", prefix, text[:1000])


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
