"""Declaring tools, resources and prompts in the frameworks' words, on a `Server`."""

import inspect
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import Any, TypeVar

import pydantic

import arbormcp
from arbormcp import DefinitionError, Server

from ._component import Around, Component
from ._dialect import Dialect
from ._errors import NotFoundError, ToolError, Wording, log
from ._prompts import Prompt
from ._records import from_wire
from ._refusals import (
    StandIn,
    Unsupported,
    advice_about,
    refuse,
    unsupported,
)
from ._resources import Resource
from ._signatures import Function
from ._state import SessionStates
from ._tools import Tool
from ._visibility import Rule, namespaced

C = TypeVar("C", bound=Component)

VERSIONS = "Give each version a name of its own"

# The SDK's options that may be given by position, after the function.
_TOOL_ORDER = [
    "name",
    "title",
    "description",
    "annotations",
    "icons",
    "meta",
    "structured_output",
]
_PROMPT_ORDER = ["name", "title", "description", "icons", "meta"]


class Declaring(Server):
    """Holds the ported components, and keeps arbormcp's registry in step with them."""

    def __init__(
        self,
        name: str,
        version: str,
        *,
        dialect: Dialect,
        masked: bool,
        strict: bool,
        inlines: bool,
        duplicates: dict[str, str],
        **options: Any,
    ) -> None:
        super().__init__(name, version, **options)
        self._dialect = dialect
        self._wording = Wording(dialect, masked)
        self._strict = strict
        self._inlines = inlines
        self._duplicates = duplicates
        self._states = SessionStates()
        self._components: dict[tuple[str, str], Component] = {}
        self._published: dict[Component, str] = {}
        self._rules: list[Rule] = []
        self._completer: Function | None = None
        self._mounted_on: tuple[Declaring, str | None] | None = None
        self._mounted: list[Declaring] = []
        self._mounts_unported = False
        self._refused: list[Unsupported] = []

    def tool(self, *args: Any, **options: Any) -> Any:
        """Declare a tool, with the framework's options or arbormcp's."""
        return self._decorator(Tool, _TOOL_ORDER, args, options)

    def prompt(self, *args: Any, **options: Any) -> Any:
        """Declare a prompt."""
        return self._decorator(Prompt, _PROMPT_ORDER, args, options)

    def resource(self, uri: str, **options: Any) -> Any:
        """Declare a resource, or a template if `uri` has variables."""
        if callable(uri):
            raise DefinitionError(
                'A resource needs a URI: @mcp.resource("notes://all").'
            )
        return self._decorator(Resource, [], (), {"uri": uri, **options})

    def add_tool(self, tool: Any = None, *args: Any, **options: Any) -> Any:
        """Add a `Tool`, or a function with the options of `tool`."""
        options.update(zip(_TOOL_ORDER, args, strict=False))
        return self._add_any(Tool, options.pop("fn", tool), options)

    def add_prompt(self, prompt: Any, **options: Any) -> Any:
        """Add a `Prompt`, or a function."""
        return self._add_any(Prompt, prompt, options)

    def add_resource(self, resource: Any) -> Any:
        """Add a `Resource`."""
        return self._add_any(Resource, resource, {})

    add_template = add_resource

    def remove_tool(self, name: str, version: str | None = None) -> None:
        """Raises the framework's error if there is no such tool."""
        try:
            self._withdraw("tool", name, super().remove_tool)
        except arbormcp.NotFound:
            if self._dialect.is_sdk:
                raise ToolError(f"Unknown tool: {name}") from None
            raise NotFoundError(f"Tool {name!r} not found") from None

    def remove_prompt(self, name: str) -> None:
        self._withdraw("prompt", name, super().remove_prompt)

    def remove_resource(self, uri: str) -> None:
        self._withdraw("resource", self._spelled(uri), super().remove_resource)

    remove_template = remove_resource

    @property
    def local_provider(self) -> "Declaring":
        """Where FastMCP keeps the methods that remove things: here, the server."""
        return self

    def completion(self, handler: Function | None = None) -> Any:
        """Declare the one `handler(ref, argument, context)` that suggests values."""
        if handler is None:
            return self.completion
        self._completer = handler
        self._republish_all()
        return handler

    add_completion_handler = completion

    def enable(self, *, only: bool = False, **criteria: Any) -> Any:
        """Serve what matches all of `names`, `keys`, `tags` and `components`."""
        if only:
            self._rules.append(Rule(enables=False))
        return self._add_rule(True, criteria)

    def disable(self, **criteria: Any) -> Any:
        """Neither list nor serve what matches. The last rule to match wins."""
        return self._add_rule(False, criteria)

    def mount(  # type: ignore[override]
        self, server: Any = None, namespace: Any = None, **options: Any
    ) -> None:
        """Serve another server. Its names, and a ported one's URIs, get `namespace`.

        An `arbormcp.Server` or `Remote` takes the options of `Server.mount`.
        """
        server = options.pop("child", server)
        namespace = options.pop("prefix", namespace) or None
        if isinstance(server, str):  # early FastMCP took the prefix first
            server, namespace = namespace, server
        options.pop("as_proxy", None)  # which only made the child's lifespan run
        for option in options.keys() - inspect.signature(Server.mount).parameters:
            if options.pop(option):
                self._refuse(f"mount({option}=)", "Declare the names that you want")
        if not isinstance(server, Server) and not isinstance(server, arbormcp.Remote):
            self._refuse(f"Mounting {type(server).__name__}", advice_about(server))
            return
        if not isinstance(server, Declaring):
            self._mounts_unported = True
        elif server._mounted_on is None:
            server._mounted_on = self, namespace
            server._republish_all()
            self._mounted.append(server)
        else:
            self._refuse("Mounting one server twice", "Build a server for each place")
            return
        super().mount(server, namespace, **options)

    async def import_server(self, server: Any, prefix: Any = None) -> None:
        """As `mount`."""
        self.mount(server, prefix)

    def _refuse(self, what: str, instead: str) -> None:
        """Remembered, so that a server which catches the error still does not start."""
        self._refused.append(unsupported(what, instead))
        refuse(self._refused[-1])

    def _around_tool(self, tool: Tool) -> Around | None:
        """What to call in place of the tool itself, if anything."""
        return None

    def _family(self) -> Iterator["Declaring"]:
        yield self
        for child in self._mounted:
            yield from child._family()

    def _lineage(self, component: Component) -> Iterator[tuple["Declaring", str]]:
        """This server and each one above it, with the component's name or URI there."""
        server, key = self, component._key
        yield server, key
        while server._mounted_on is not None:
            server, namespace = server._mounted_on
            key = namespaced(component, key, namespace)
            yield server, key

    def _outer_key(self, component: Component) -> str:
        """The name or URI under which the outermost server offers the component."""
        *_, (_, key) = self._lineage(component)
        return key

    def _offered(self, cls: type[C]) -> dict[str, C]:
        """What clients can reach through this server, by name or URI."""
        offered = {}
        for member in self._family():
            for component in member._components.values():
                if isinstance(component, cls) and component in member._published:
                    offered[dict(member._lineage(component))[self]] = component
        return offered

    def _decorator(
        self,
        cls: type[Component],
        order: list[str],
        args: tuple[Any, ...],
        options: dict[str, Any],
    ) -> Any:
        def decorate(function: Any) -> Any:
            component = self._add_any(cls, function, options)
            if self._dialect.fastmcp_before(3, 0):
                return component
            return function

        first = options.pop("name_or_fn", args[0] if args else None)
        if callable(first):
            return decorate(first)
        options.update(zip(order[1:], args[1:], strict=False))
        if first is not None:
            options["name"] = first
        return decorate

    def _add_any(
        self, cls: type[Component], source: Any, options: dict[str, Any]
    ) -> Any:
        if isinstance(source, StandIn):
            self._refuse(type(source).__name__, advice_about(source))
            return source
        try:
            if not isinstance(source, cls):
                source = cls.from_function(source, **options)
            return self._add(source)
        except Unsupported as error:
            self._refused.append(error)
            refuse(error)
            return source

    def _add(self, component: Component) -> Component:
        if isinstance(component, Tool) and type(component).run is not Tool.run:
            raise unsupported(
                "A Tool with a run() of its own", "Declare it as a function"
            )
        if isinstance(component, Resource):
            component.uri = self._spelled(component.uri)
        slot = component._kind, component._key
        held = self._components.get(slot)
        if held is not None:
            if not self._replaces(held, component):
                return held
            self._unpublish(held)
        component._host = self
        self._republish(component)
        self._components[slot] = component
        return component

    def _spelled(self, uri: str) -> str:
        """Most frameworks list a fixed URI as pydantic writes it."""
        if self._dialect.normalizes_uris and "{" not in uri:
            with suppress(pydantic.ValidationError):
                return str(pydantic.AnyUrl(uri))
        return uri

    def _replaces(self, held: Component, new: Component) -> bool:
        if held.version != new.version:
            raise unsupported(f"Serving several versions of {new._key!r}", VERSIONS)
        behaviour = self._duplicates[new._kind]
        if behaviour == "error":
            raise ValueError(f"Component already exists: {new._kind}:{new._key}")
        if behaviour == "warn":
            log.warning("The %s %s is declared twice", new._kind, new._key)
        return behaviour != "ignore" and not self._dialect.is_sdk

    def _withdraw(self, kind: str, key: str, native: Callable[[str], None]) -> None:
        component = self._components.pop((kind, key), None)
        if component is None:
            native(key)
        else:
            self._unpublish(component)

    def _add_rule(self, enables: bool, criteria: dict[str, Any]) -> "Declaring":
        if criteria.pop("version", None) is not None:
            self._refuse("Choosing by version=", VERSIONS)
        if any(criteria.values()):
            self._rules.append(Rule(enables, **_as_sets(criteria)))
        for member in self._family():
            for component in member._components.values():
                if member._is_enabled(component) != (component in member._published):
                    member._republish(component)
        return self

    def _is_enabled(self, component: Component) -> bool:
        enabled = component.enabled
        for server, key in self._lineage(component):
            for rule in server._rules:
                if rule.matches(component, key):
                    enabled = rule.enables
        return enabled

    def _republish_all(self) -> None:
        for member in self._family():
            for component in member._components.values():
                member._republish(component)

    def _republish(self, component: Component) -> None:
        self._unpublish(component)
        options = component._options()
        options = {key: options[key] for key in options if options[key] is not None}
        if not self._is_enabled(component):
            return
        key = component._key
        if isinstance(component, Tool):
            handler = component._handler(self, self._around_tool(component))
            Server.tool(self, handler, **options)
        elif isinstance(component, Resource):
            # arbormcp's mount renames only tools and prompts.
            key = self._outer_key(component)
            reference = {"type": "ref/resource", "uri": component.uri}
            options |= self._completers(reference, component._variables)
            Server.resource(self, key, **options)(component._handler(self))
        else:
            reference = {"type": "ref/prompt", "name": key}
            options |= self._completers(
                reference, options["input_schema"]["properties"]
            )
            Server.prompt(self, component._handler(self), **options)
        self._published[component] = key

    def _unpublish(self, component: Component) -> None:
        key = self._published.pop(component, None)
        if key is not None:
            getattr(Server, f"remove_{component._kind}")(self, key)

    def _completers(
        self, reference: dict[str, str], names: Collection[str]
    ) -> dict[str, Any]:
        if self._completer is None or not names:
            return {}
        handler = self._completer
        return {
            "complete": {name: _completer(handler, reference, name) for name in names}
        }


def _as_sets(criteria: dict[str, Any]) -> dict[str, Any]:
    return {
        name: {values} if isinstance(values, str) else set(values)
        for name, values in criteria.items()
        if values is not None
    }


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
