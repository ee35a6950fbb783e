"""Keeps the registry in step with what the remote servers list."""

from typing import Any, NamedTuple

import msgspec

from arbormcp._client.messages import Json
from arbormcp._declare.definitions import Definition, Kind, Template
from arbormcp._declare.registry import Registry
from arbormcp._log.logger import get_logger
from arbormcp._support.settings import MIB
from arbormcp._wire.errors import DefinitionError
from arbormcp._wire.messages import quoted

from .definitions import Builder, forwarder_of
from .forwarding import Forwarder

# Of one entry. More could break the listing that it shares with other servers.
MAX_ENTRY_BYTES = MIB
MAX_DEPTH = 100
MAX_WARNINGS = 100  # For each server.

_KEYS: dict[Kind, str] = {"resource": "uri", "template": "uriTemplate"}

log = get_logger("arbormcp.gateway")


class _Offer(NamedTuple):
    encoded: bytes
    definition: Definition


class Shelf:
    """What one server offers, and which of that is being served."""

    def __init__(self, forwarder: Forwarder, root: Registry) -> None:
        self.forwarder = forwarder
        self.builder = Builder(forwarder)
        self.offers: dict[Kind, dict[str, _Offer]] = {}
        self._mount = forwarder.upstream.mount
        self._root = root
        self._registry = forwarder.upstream.place.node.registry
        self._served: dict[Kind, list[Definition]] = {}
        self._removed: set[tuple[Kind, str]] = set()  # As by `Server.remove_tool`.
        self._warned: set[str] = set()

    def restock(self, kind: Kind, entries: list[Json]) -> bool:
        """Whether anything has changed. An entry that has not keeps its definition."""
        old = self.offers.get(kind, {})
        new: dict[str, _Offer] = {}
        by_key = {str(entry.get(_KEYS.get(kind, "name"))): entry for entry in entries}
        for key, entry in by_key.items():
            if kind == "tool" and not self._mount.keeps(key):
                continue
            try:
                new[key] = self._offer(kind, entry, old.get(key))
            except DefinitionError as error:
                self._warn(f"The {kind} {quoted(key)} is left out. {error}")
        if kind == "tool":
            for pattern in self._mount.unused_patterns(by_key):
                self._warn(f"The pattern {pattern!r} matches none of its tools.")
        self.offers[kind] = new
        return new != old

    def serve(self, kind: Kind) -> None:
        served = self._served[kind] = []
        for _, definition in self.offers.get(kind, {}).values():
            if (kind, definition.key) in self._removed:
                continue
            if self._add(definition):
                served.append(definition)
            else:
                self._warn(
                    f"The {kind} {quoted(definition.key)} is taken, and left out."
                )

    def withdraw(self, kind: Kind) -> None:
        table = self._registry.tables[kind]
        for definition in self._served.pop(kind, ()):
            if table.get(definition.key) is not definition:
                self._removed.add((kind, definition.key))
            self._registry.discard(definition)

    def _add(self, definition: Definition) -> bool:
        if self._shadows_a_local(definition):
            return False
        try:
            self._registry.add(definition)
        except DefinitionError:
            return False
        return True

    def _shadows_a_local(self, definition: Definition) -> bool:
        """A remote server must not take over URIs from a local template."""
        uri = definition.key
        if isinstance(definition, Template):
            uri = definition.template.sample
        elif definition.kind != "resource":
            return False
        found = self._root.locate(uri)
        return found is not None and forwarder_of(found[0]) is None

    def _offer(self, kind: Kind, entry: Json, old: _Offer | None) -> _Offer:
        _check_depth(entry)
        encoded = msgspec.json.encode(entry)
        if len(encoded) > MAX_ENTRY_BYTES:
            raise DefinitionError(f"It is larger than {MAX_ENTRY_BYTES // MIB} MiB.")
        if old is not None and old.encoded == encoded:
            return old
        return _Offer(encoded, self.builder.build(kind, entry))

    def _warn(self, text: str) -> None:
        """Once, however often the list is fetched."""
        if text not in self._warned and len(self._warned) < MAX_WARNINGS:
            self._warned.add(text)
            log.warning("%s: %s", self._mount.name, text[:1000])


def publish(
    shelves: list[Shelf], shelf: Shelf, kind: Kind, entries: list[Json]
) -> None:
    """Serve what `shelf` now lists. `shelves` are in the order of their mounts.

    The later ones are added again after it. So neither the order of a listing nor the
    winner of a clash depends on which server was faster.
    """
    if not shelf.restock(kind, entries):
        return
    affected = shelves[shelves.index(shelf) :]
    for each in affected:
        each.withdraw(kind)
    for each in affected:
        each.serve(kind)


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
