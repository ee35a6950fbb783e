"""The tools, resources and prompts of a ported server, and which of them are served.

Ported code keeps its components, and changes, disables or replaces them as it runs.
`ComponentRegistry` holds them, and declares a handler on the underlying
`arbormcp.Server` for each one that is enabled.
"""

import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import pydantic

from arbormcp import DefinitionError, Server
from arbormcp._support.callables import Function

from ._component import Around, Component
from ._dialect import Dialect
from ._errors import ErrorWording, log
from ._prompts import Prompt
from ._records import from_wire
from ._refusals import StandIn, Unsupported, advice_about, refuse, unsupported
from ._resources import Resource
from ._tools import Tool

C = TypeVar("C", bound=Component)

VERSIONS = "Give each version a name of its own"

_CATEGORIES = ("tool", "resource", "template", "prompt")


@dataclass(frozen=True)
class Rule:
    """One call of FastMCP's `enable` or `disable`.

    It applies to what meets every criterion given or, with none, to everything.
    """

    enables: bool
    names: Collection[str] | None = None
    keys: Collection[str] | None = None
    tags: Collection[str] | None = None
    components: Collection[str] | None = None

    def __post_init__(self) -> None:
        """A criterion that nothing could ever meet would disable nothing, unseen."""
        kinds = [key.partition(":")[0] for key in self.keys or ()]
        if not set(_CATEGORIES).issuperset([*kinds, *(self.components or ())]):
            raise DefinitionError(
                f"components= takes {', '.join(_CATEGORIES)}, and each of keys= "
                "begins with one of these, as in 'tool:wipe@'. For a name, use names=."
            )

    def matches(self, component: Component, key: str) -> bool:
        """`key` is the name or URI under which the rule's server offers it."""
        kind, names = component._category, {key}
        if isinstance(component, Resource):
            names.add(component.name)
        keys = {f"{kind}:{key}", f"{kind}:{key}@{component.version or ''}"}
        criteria = (
            (self.names, names),
            (self.keys, keys),
            (self.tags, component.tags),
            (self.components, {kind}),
        )
        return all(
            wanted is None or not actual.isdisjoint(wanted)
            for wanted, actual in criteria
        )


@dataclass(eq=False, kw_only=True)
class ComponentRegistry:
    """The components of one server. Those of mounted servers form a tree.

    Args:
        server: Where the handlers are declared.
        strict: Whether arguments are checked without coercion.
        inlines: Whether schemas have their references replaced.
        duplicates: For each kind, what to do when a name is declared twice.
        around_tool: Gives what to call in place of a tool itself, if anything.
    """

    server: Server
    dialect: Dialect
    wording: ErrorWording
    strict: bool
    inlines: bool
    duplicates: Mapping[str, str]
    around_tool: Callable[[Tool], Around | None]

    def __post_init__(self) -> None:
        self.components: dict[tuple[str, str], Component] = {}  # by kind and key
        self.completer: Function | None = None
        self.parent: tuple[ComponentRegistry, str | None] | None = None
        """The registry on which this one is mounted, and the namespace there."""
        self.children: list[ComponentRegistry] = []
        self.has_native = False
        """Whether the server also has what `add`, `use` or a native mount gave it."""
        self.custom_routes: list[tuple[str, Any, dict[str, Any]]] = []
        self.refused: list[Unsupported] = []
        self._published: dict[Component, str] = {}
        self._rules: list[Rule] = []

    def refuse(self, what: str, instead: str) -> None:
        """Raises, and remembers it: a server that catches this still does not start."""
        self.refused.append(unsupported(what, instead))
        refuse(self.refused[-1])

    def refuse_each(self, obstacles: Iterable[tuple[str, str]]) -> None:
        for what, instead in obstacles:
            self.refuse(what, instead)

    def add(self, cls: type[Component], source: Any, options: dict[str, Any]) -> Any:
        """Declares a component, or a function with `options`. Gives the one served."""
        if isinstance(source, StandIn):
            self.refuse(type(source).__name__, advice_about(source))
            return source
        try:
            if not isinstance(source, cls):
                source = cls.from_function(source, **options)
            return self._add(source)
        except Unsupported as error:
            self.refused.append(error)
            refuse(error)
            return source

    def remove(self, kind: str, key: str) -> None:
        """Raises `NotFound` if it is neither ported nor declared the arbormcp way."""
        component = self.components.pop((kind, key), None)
        if component is None:
            self._undeclare(kind, key)
        else:
            self._unpublish(component)

    def mount(self, child: "ComponentRegistry", namespace: str | None) -> None:
        """Puts another ported server's components under this one's rules."""
        child.parent = self, namespace
        child.republish_all()
        self.children.append(child)

    def unmount(self, which: object) -> None:
        """Releases the ported servers that `Server.unmount` takes `which` to mean."""
        for child in tuple(self.children):
            assert child.parent is not None
            if which in (child.server, child.parent[1] or child.server.name):
                self.children.remove(child)
                child.parent = None
                child.republish_all()

    def add_rule(
        self, enables: bool, criteria: Mapping[str, Any] | None = None
    ) -> None:
        """Enables or disables what meets the criteria or, with None, everything."""
        given = {
            name: {values} if isinstance(values, str) else set(values)
            for name, values in (criteria or {}).items()
            # An empty criterion is met by nothing, which must not undo a `disable`.
            if values or (enables and values is not None)
        }
        if criteria is None or any(given.values()):
            self._rules.append(Rule(enables, **given))
        for member in self.family():
            for component in member.components.values():
                if member._is_enabled(component) != (component in member._published):
                    member.republish(component)

    def check_rules(self) -> None:
        """Refuses a rule that may mean more than the ported components it reaches."""
        if not any(member.has_native for member in self.family()):
            return
        ported = {
            name
            for member in self.family()
            for component in member.components.values()
            for name in _names_of(component, dict(member._lineage(component))[self])
        }
        for rule in self._rules:
            named = rule.names or rule.keys
            if not rule.enables and not (named and ported.issuperset(named)):
                self.refuse(
                    "disable(), enable(only=True) or choosing by tags, beside what "
                    "add(), use(), app(), skills() or a mounted arbormcp Server or "
                    "Remote provides,",
                    "Choose the tools with MCP_TOOLS",
                )

    def family(self) -> Iterator["ComponentRegistry"]:
        """This registry, and each one that is mounted below it."""
        yield self
        for child in self.children:
            yield from child.family()

    def outer_key(self, component: Component) -> str:
        """The name or URI under which the outermost server offers the component."""
        *_, (_, key) = self._lineage(component)
        return key

    def offered(self, cls: type[C]) -> dict[str, C]:
        """What clients can reach through this server, by name or URI."""
        offered = {}
        for member in self.family():
            for component in member.components.values():
                if isinstance(component, cls) and component in member._published:
                    offered[dict(member._lineage(component))[self]] = component
        return offered

    def resources(self, *, templates: bool) -> dict[str, Resource]:
        """Either the templates on offer, or the fixed resources."""
        offered = self.offered(Resource)
        return {
            uri: one for uri, one in offered.items() if one._is_template == templates
        }

    def offered_in(self, method: str) -> Mapping[str, Component]:
        """The ported components that a listing method shows."""
        if method == "tools/list":
            return self.offered(Tool)
        if method == "prompts/list":
            return self.offered(Prompt)
        return self.resources(templates="templates" in method)

    def listed(self, offered: Mapping[str, Component], type_name: str) -> list[Any]:
        """The SDK lists the protocol's objects, and FastMCP its components."""
        if self.dialect.is_sdk:
            return [
                from_wire(type_name, one._listed(key)) for key, one in offered.items()
            ]
        return [one._with_key(key) for key, one in offered.items()]

    def normalized(self, uri: str) -> str:
        """Most frameworks list a fixed URI as pydantic writes it."""
        if self.dialect.normalizes_uris and "{" not in uri:
            with suppress(pydantic.ValidationError):
                return str(pydantic.AnyUrl(uri))
        return uri

    def republish_all(self) -> None:
        """`republish` for every component, of mounted servers too."""
        for member in self.family():
            for component in member.components.values():
                member.republish(component)

    def republish(self, component: Component) -> None:
        """Declares its handler afresh, as it stands, unless it is disabled."""
        self._unpublish(component)
        options = component._options()
        options = {key: options[key] for key in options if options[key] is not None}
        if not self._is_enabled(component):
            return
        key = component._key
        if isinstance(component, Tool):
            handler = component._handler(self, self.around_tool(component))
            Server.tool(self.server, handler, **options)
        elif isinstance(component, Resource):
            # arbormcp's mount renames only tools and prompts.
            key = self.outer_key(component)
            reference = {"type": "ref/resource", "uri": component.uri}
            options |= self._completers(reference, component._variables)
            Server.resource(self.server, key, **options)(component._handler(self))
        else:
            reference = {"type": "ref/prompt", "name": key}
            options |= self._completers(
                reference, options["input_schema"]["properties"]
            )
            Server.prompt(self.server, component._handler(self), **options)
        self._published[component] = key

    def _add(self, component: Component) -> Component:
        if isinstance(component, Tool) and type(component).run is not Tool.run:
            raise unsupported(
                "A Tool with a run() of its own", "Declare it as a function"
            )
        if isinstance(component, Resource):
            component.uri = self.normalized(component.uri)
        slot = component._kind, component._key
        held = self.components.get(slot)
        if held is not None:
            if not self._replaces(held, component):
                return held
            self._unpublish(held)
        component._registry = self
        self.republish(component)
        self.components[slot] = component
        return component

    def _replaces(self, held: Component, new: Component) -> bool:
        if held.version != new.version:
            raise unsupported(f"Serving several versions of {new._key!r}", VERSIONS)
        behaviour = self.duplicates[new._kind]
        if behaviour == "error":
            raise ValueError(f"Component already exists: {new._kind}:{new._key}")
        if behaviour == "warn":
            log.warning("The %s %s is declared twice", new._kind, new._key)
        return behaviour != "ignore" and not self.dialect.is_sdk

    def _lineage(
        self, component: Component
    ) -> Iterator[tuple["ComponentRegistry", str]]:
        """This registry and those above, each with the component's name or URI."""
        registry, key = self, component._key
        yield registry, key
        while registry.parent is not None:
            registry, namespace = registry.parent
            key = namespaced(key, namespace, is_uri=isinstance(component, Resource))
            yield registry, key

    def _is_enabled(self, component: Component) -> bool:
        enabled = component.enabled
        for registry, key in self._lineage(component):
            for rule in registry._rules:
                if rule.matches(component, key):
                    enabled = rule.enables
        return enabled

    def _unpublish(self, component: Component) -> None:
        key = self._published.pop(component, None)
        if key is not None:
            self._undeclare(component._kind, key)

    def _undeclare(self, kind: str, key: str) -> None:
        getattr(Server, f"remove_{kind}")(self.server, key)

    def _completers(
        self, reference: dict[str, str], names: Collection[str]
    ) -> dict[str, Any]:
        if self.completer is None or not names:
            return {}
        handler = self.completer
        return {
            "complete": {name: _completer(handler, reference, name) for name in names}
        }


def namespaced(key: str, namespace: str | None, *, is_uri: bool) -> str:
    """A name or URI as it is in the server on which its own is mounted."""
    if not namespace:
        return key
    if is_uri:
        return key.replace("://", f"://{namespace}/", 1)
    return f"{namespace}_{key}"


def _names_of(component: Component, key: str) -> set[str]:
    """All by which `names=` or `keys=` may mean it."""
    prefixed = f"{component._category}:{key}"
    return {key, component.name, prefixed, f"{prefixed}@{component.version or ''}"}


def _completer(handler: Function, reference: dict[str, str], name: str) -> Function:
    """arbormcp's completer of one argument, from the frameworks' one for them all."""
    is_prompt = reference["type"] == "ref/prompt"
    reference_type = "PromptReference" if is_prompt else "ResourceTemplateReference"

    async def complete(typed: str, chosen: dict[str, str]) -> list[str]:
        context = (
            from_wire("CompletionContext", {"arguments": chosen}) if chosen else None
        )
        found = handler(
            from_wire(reference_type, reference),
            from_wire("CompletionArgument", {"name": name, "value": typed}),
            context,
        )
        if inspect.isawaitable(found):
            found = await found
        if found is None or isinstance(found, list | tuple):
            return list(found or ())
        return list(found.values)

    return complete
