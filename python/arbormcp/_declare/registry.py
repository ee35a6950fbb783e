"""The one collection of a server's definitions."""

from collections.abc import Callable
from typing import Any

from arbormcp._support.callables import label
from arbormcp._wire.errors import DefinitionError

from .definitions import Definition, Kind, Prompt, Resource, Template, Tool


class Registry:
    def __init__(self) -> None:
        self.tools: dict[str, Tool] = {}
        self.resources: dict[str, Resource] = {}
        self.templates: dict[str, Template] = {}
        self.prompts: dict[str, Prompt] = {}
        self.methods: dict[str, Definition] = {}
        self.tables: dict[Kind, dict[str, Any]] = {
            "tool": self.tools,
            "resource": self.resources,
            "template": self.templates,
            "prompt": self.prompts,
            "method": self.methods,
        }
        # Told of each definition that comes (True) or goes (False), in the thread that made the change.
        self.watchers: list[Callable[[Definition, bool], None]] = []

    def add(self, *definitions: Definition) -> None:
        """Add all of them or, on a conflict, none."""
        added: list[Definition] = []
        try:
            for definition in definitions:
                held = self.tables[definition.kind].setdefault(
                    definition.key, definition
                )
                if held is not definition:
                    raise DefinitionError(
                        f"{label(definition.function)}: the {definition.kind} {definition.key!r} is already "
                        f"declared by {label(held.function)}. Rename one of them."
                    )
                added.append(definition)
                for watcher in tuple(self.watchers):
                    watcher(definition, True)
        except DefinitionError:
            self.discard(*added)
            raise

    def discard(self, *definitions: Definition) -> None:
        for definition in definitions:
            table = self.tables[definition.kind]
            if table.get(definition.key) is definition:
                del table[definition.key]
                for watcher in tuple(self.watchers):
                    watcher(definition, False)

    def all(self) -> list[Definition]:
        return [
            definition
            for table in self.tables.values()
            for definition in tuple(table.values())
        ]

    def locate(self, uri: str) -> tuple[Resource, dict[str, str]] | None:
        """The resource that serves `uri`, with the values of its template's variables."""
        if uri in self.resources:
            return self.resources[uri], {}
        for template in tuple(self.templates.values()):
            if (values := template.template.match(uri)) is not None:
                return template, values
        return None
