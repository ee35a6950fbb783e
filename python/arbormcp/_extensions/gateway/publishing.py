"""Keeps the registry in step with what the remote servers list."""

from typing import NamedTuple

from arbormcp._client.exchange import Json
from arbormcp._declare.definitions import Definition, Kind, Template
from arbormcp._declare.registry import Registry
from arbormcp._log.logger import get_logger
from arbormcp._support.signing import digest
from arbormcp._wire.errors import DefinitionError
from arbormcp._wire.messages import quoted

from .definitions import Builder, forwarder_of
from .forwarding import Forwarder

MAX_WARNINGS = 100  # For each server.

_KEYS: dict[Kind, str] = {"resource": "uri", "template": "uriTemplate"}

log = get_logger("arbormcp.gateway")


class _Offer(NamedTuple):
    digest: str
    definition: Definition


class Shelf:
    """What one server offers, and which of that is being served."""

    def __init__(self, forwarder: Forwarder) -> None:
        self.forwarder = forwarder
        self.builder = Builder(forwarder)
        self.registry: Registry = forwarder.upstream.place.node.registry
        self.offers: dict[Kind, dict[str, _Offer]] = {}
        self.served: set[Definition] = set()
        self._mount = forwarder.upstream.mount
        self._warned: set[str] = set()

    def restock(self, kind: Kind, entries: list[Json]) -> None:
        """Withdraw what has gone or changed. An entry that is the same stays."""
        old = self.offers.get(kind, {})
        new: dict[str, _Offer] = {}
        by_key = {str(entry.get(_KEYS.get(kind, "name"))): entry for entry in entries}
        for key, entry in by_key.items():
            if kind == "tool" and not self._mount.keeps(key):
                continue
            try:
                new[key] = self._offer(kind, entry, old.get(key))
            except (DefinitionError, RecursionError) as error:
                self.warn(f"The {kind} {quoted(key)} is left out. {error}")
        self.offers[kind] = new
        for key, offer in old.items():
            if new.get(key) is not offer:
                self.withdraw(offer.definition)
        if kind == "tool":
            for pattern in self._mount.unused_patterns(by_key):
                self.warn(f"The pattern {pattern!r} matches none of its tools.")

    def withdraw(self, definition: Definition) -> None:
        self.served.discard(definition)
        self.registry.discard(definition)

    def warn(self, text: str) -> None:
        """Once, however often the list is fetched."""
        if text not in self._warned and len(self._warned) < MAX_WARNINGS:
            self._warned.add(text)
            log.warning("%s: %s", self._mount.name, text[:1000])

    def _offer(self, kind: Kind, entry: Json, old: _Offer | None) -> _Offer:
        fingerprint = digest(entry)
        if old is not None and old.digest == fingerprint:
            return old
        return _Offer(fingerprint, self.builder.build(kind, entry))


class Publisher:
    """The server's own definitions win a clash, and then the earlier mount."""

    def __init__(self, root: Registry) -> None:
        self.shelves: dict[Forwarder, Shelf] = {}  # In the order of the mounts.
        self._root = root

    def publish(self, shelf: Shelf, kind: Kind, entries: list[Json]) -> None:
        shelf.restock(kind, entries)
        # All of them, since what was withdrawn may have hidden another's.
        for each in self.shelves.values():
            for _, definition in each.offers.get(kind, {}).values():
                if definition not in each.served:
                    self._serve(each, definition)

    def withdraw_all(self) -> None:
        for shelf in self.shelves.values():
            shelf.registry.discard(*shelf.served)

    def _serve(self, shelf: Shelf, definition: Definition) -> None:
        self._displace_later(shelf, definition)
        try:
            self._check_shadows(definition)
            shelf.registry.add(definition)
        except DefinitionError:
            advice = ""
            if definition.kind not in _KEYS:
                advice = " Mount it with another namespace."
            key = quoted(definition.key)
            shelf.warn(f"The {definition.kind} {key} is taken, and left out.{advice}")
        else:
            shelf.served.add(definition)

    def _displace_later(self, shelf: Shelf, definition: Definition) -> None:
        """So that the winner does not depend on which server started faster."""
        rival = shelf.registry.tables[definition.kind].get(definition.key)
        if rival is None:
            return
        shelves = list(self.shelves.values())
        for later in shelves[shelves.index(shelf) + 1 :]:
            if rival in later.served:
                later.withdraw(rival)

    def _check_shadows(self, definition: Definition) -> None:
        """A remote server must not take over a URI from a local template."""
        uri = definition.key
        if isinstance(definition, Template):
            uri = definition.template.sample
        elif definition.kind != "resource":
            return
        found = self._root.locate(uri)
        if found is not None and forwarder_of(found[0]) is None:
            raise DefinitionError
