"""The one collection of a server's definitions."""

from collections.abc import Callable
from typing import Any

from arbormcp._support.callables import label
from arbormcp._wire.errors import DefinitionError

from .definitions import Definition, Kind, Method, Prompt, Resource, Template, Tool
from .locator import Located, Locator


class Registry:
    """Tables by name or declared URI. Only `add` and `discard` may change them."""

    def __init__(self) -> None:
        self.tools: dict[str, Tool] = {}
        self.resources: dict[str, Resource] = {}
        self.templates: dict[str, Template] = {}
        self.prompts: dict[str, Prompt] = {}
        self.methods: dict[str, Method] = {}
        self.aliases: dict[str, Tool] = {}
        self.tables: dict[Kind, dict[str, Any]] = {
            "tool": self.tools,
            "resource": self.resources,
            "template": self.templates,
            "prompt": self.prompts,
            "method": self.methods,
            "route": {},
        }
        # Told of each definition that comes (True) or goes (False), in the thread
        # that made the change.
        self.watchers: list[Callable[[Definition, bool], None]] = []
        self._locator = Locator()

    def add(self, *definitions: Definition) -> None:
        """Add all of them or, raising DefinitionError on a conflict, none."""
        added: list[Definition] = []
        try:
            for definition in definitions:
                self._insert(definition)
                added.append(definition)
                for watcher in tuple(self.watchers):
                    watcher(definition, True)
        except DefinitionError:
            self.discard(*added)
            raise

    def _insert(self, definition: Definition) -> None:
        table = self.tables[definition.kind]
        if table.get(definition.key) is definition:
            return
        held: Definition | None = None
        key = definition.key
        if isinstance(definition, Resource):
            held = self._locator.rival_of(definition)
        elif isinstance(definition, Tool):
            for key in (*definition.aliases, definition.name):
                if held := self.tools.get(key) or self.aliases.get(key):
                    break
        if held is None:
            held = table.setdefault(definition.key, definition)
        if held is not definition:
            raise DefinitionError(
                f"{label(definition.function)}: the {definition.kind} "
                f"{key!r} is already declared by {label(held.function)}. "
                "Rename one of them."
            )
        if isinstance(definition, Resource):
            self._locator.add(definition)
        elif isinstance(definition, Tool):
            self.aliases.update(dict.fromkeys(definition.aliases, definition))

    def discard(self, *definitions: Definition) -> None:
        """Remove those of them that are here."""
        for definition in definitions:
            table = self.tables[definition.kind]
            if table.get(definition.key) is not definition:
                continue
            del table[definition.key]
            if isinstance(definition, Resource):
                self._locator.remove(definition)
            elif isinstance(definition, Tool):
                for alias in definition.aliases:
                    self.aliases.pop(alias, None)
            for watcher in tuple(self.watchers):
                watcher(definition, False)

    def all(self) -> list[Definition]:
        """Every definition, kind by kind."""
        return [
            definition
            for table in self.tables.values()
            for definition in tuple(table.values())
        ]

    def lookup(self, kind: Kind, key: str) -> Definition | None:
        """The definition with this key or, of a tool, this alias."""
        found: Definition | None = self.tables[kind].get(key)
        if found is None and kind == "tool":
            return self.aliases.get(key)
        return found

    def locate(self, uri: str) -> Located | None:
        """The resource that serves `uri`, with the values of its template's variables.

        Where the URI looks like that of a guarded definition, the template comes as
        a copy that has that definition's `scopes` and `visible` too.
        """
        resource = self.resources.get(uri)
        if resource is not None:
            return resource, {}
        return self._locator.locate(uri)
