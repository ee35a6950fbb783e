"""`FastMCP` and `MCPServer`: the frameworks' methods, on an `arbormcp.Server`."""

import inspect
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any, ClassVar, NoReturn, Self, cast

import anyio

import arbormcp
from arbormcp import DefinitionError, HTTPConfig, Server
from arbormcp._loops.current import refuse_running_loop
from arbormcp._support.callables import Function

from . import _checks as checks
from . import _dialect as dialects
from ._component import Component
from ._content import ResourceResult
from ._context import Context, active
from ._dialect import Dialect
from ._errors import ErrorWording, NotFoundError, ToolError
from ._hooks import Hooks
from ._middleware import Chain
from ._own_requests import (
    OwnRequests,
    as_framework_result,
    may_run_directly,
    run_directly,
)
from ._prompts import Prompt
from ._records import Record
from ._refusals import (
    AUTH,
    GENERAL,
    SSE,
    advice_about,
    advice_for,
    refuse,
    unsupported,
)
from ._registry import VERSIONS, ComponentRegistry
from ._resources import Resource
from ._running import Runner, command_line
from ._settings import (
    positional_names,
    take_duplicates,
    take_flag,
    take_native_options,
    take_settings,
)
from ._state import SessionStates
from ._tools import Tool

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


class PortedServer(Server):
    """An `arbormcp.Server` that takes the frameworks' options and methods as well.

    The work is done by what it holds: a `ComponentRegistry` for declarations,
    `OwnRequests` for the calls that it makes of itself, `Hooks` for middleware and
    overrides, and a `Runner` for serving.
    """

    _default_dialect: ClassVar[Callable[[], Dialect]]

    def __init__(
        self,
        name: str | None = None,
        *positional: Any,
        dialect: str | None = None,
        **options: Any,
    ) -> None:
        chosen = dialects.named(dialect) if dialect else type(self)._default_dialect()
        options.update(zip(positional_names(chosen), positional, strict=False))
        options = {key: value for key, value in options.items() if value is not None}
        self._user_lifespan = options.pop("lifespan", None)
        self.description = options.get("description")
        self.website_url = options.get("website_url")
        self.settings = take_settings(chosen, options)
        native = take_native_options(options, self.settings)
        self.instructions = native.get("instructions")
        self.title = native.get("title")
        self.icons = native.get("icons")
        self._introduction = self._introduced()
        version = str(options.pop("version", "0.0.0"))
        super().__init__(
            name or type(self).__name__, version, lifespan=self._life, **native
        )
        masked = take_flag(chosen, options, "mask_error_details")
        self._dialect = chosen
        self._wording = ErrorWording(chosen, masked or chosen.masks_errors)
        self._states = SessionStates()
        self._ported_hooks = Hooks(self)
        self._components = ComponentRegistry(
            server=self,
            dialect=chosen,
            wording=self._wording,
            strict=take_flag(chosen, options, "strict_input_validation"),
            inlines=options.pop("dereference_schemas", True),
            duplicates=take_duplicates(options),
            around_tool=self._ported_hooks.around_tool,
        )
        self._own_requests = OwnRequests(self._components)
        self._runner = Runner(self._components, self._check_family)
        self._adopt(options)
        self._ported_hooks.adopt_overrides()

    def __class_getitem__(cls, item: Any) -> Any:
        return cls

    def __getattr__(self, name: str) -> Any:
        if checks.is_private(name):
            error = unsupported(f"The private {name}", checks.instead_of(name))
            self._components.refused.append(error)
            raise error
        raise AttributeError(f"{type(self).__name__} has no {name!r} here. {GENERAL}.")

    # Declaring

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
        return self._components.add(Tool, options.pop("fn", tool), options)

    def add_prompt(self, prompt: Any, **options: Any) -> Any:
        """Add a `Prompt`, or a function."""
        return self._components.add(Prompt, prompt, options)

    def add_resource(self, resource: Any) -> Any:
        """Add a `Resource`."""
        return self._components.add(Resource, resource, {})

    add_template = add_resource

    def remove_tool(self, name: str, version: str | None = None) -> None:
        """Raises the framework's error if there is no such tool."""
        try:
            self._components.remove("tool", name)
        except arbormcp.NotFound:
            if self._dialect.is_sdk:
                raise ToolError(f"Unknown tool: {name}") from None
            raise NotFoundError(f"Tool {name!r} not found") from None

    def remove_prompt(self, name: str) -> None:
        self._components.remove("prompt", name)

    def remove_resource(self, uri: str) -> None:
        self._components.remove("resource", self._components.normalized(uri))

    remove_template = remove_resource

    @property
    def local_provider(self) -> Self:
        """Where FastMCP keeps the methods that remove things: here, the server."""
        return self

    def completion(self, handler: Function | None = None) -> Any:
        """Declare the one `handler(ref, argument, context)` that suggests values."""
        if handler is None:
            return self.completion
        self._components.completer = handler
        self._components.republish_all()
        return handler

    add_completion_handler = completion

    def enable(self, *, only: bool = False, **criteria: Any) -> Any:
        """Serve what matches all of `names`, `keys`, `tags` and `components`."""
        if only:
            self._components.add_rule(False)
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
        if not isinstance(server, PortedServer):
            self._note_native()
        elif server._components.parent is None:
            self._components.mount(server._components, namespace)
        else:
            self._refuse("Mounting one server twice", "Build a server for each place")
            return
        super().mount(server, namespace, **options)

    def unmount(self, which: Any) -> None:
        """As `Server.unmount`."""
        super().unmount(which)
        self._components.unmount(which)

    async def import_server(self, server: Any, prefix: Any = None) -> None:
        """As `mount`."""
        self.mount(server, prefix)

    def add(self, source: object, **options: Any) -> None:
        """As `Server.add`. FastMCP's `disable` does not reach what this adds."""
        self._note_native()
        super().add(source, **options)

    def use(self, plugin: arbormcp.Plugin, config: Any = None) -> None:
        """As `Server.use`. FastMCP's `disable` does not reach what a plugin adds."""
        self._note_native()
        super().use(plugin, config)

    def app(self, *args: Any, **options: Any) -> str:
        """As `Server.app`. FastMCP's `disable` does not reach the page."""
        self._note_native()
        return super().app(*args, **options)

    def skills(self, *args: Any, **options: Any) -> None:
        """As `Server.skills`. FastMCP's `disable` does not reach their files."""
        self._note_native()
        super().skills(*args, **options)

    @property
    def auth(self) -> None:
        """Always None: arbormcp authenticates in its transport."""
        return None

    @auth.setter
    def auth(self, provider: Any) -> None:
        if provider is not None:
            self._refuse("An auth provider", AUTH)

    @property
    def middleware(self) -> Chain:
        """FastMCP's list of middleware and, as a decorator, arbormcp's own."""
        return self._ported_hooks.chain

    def add_middleware(self, middleware: Any) -> None:
        """Add FastMCP's `Middleware`. The first one added is outermost."""
        self._ported_hooks.chain.append(middleware)
        self._ported_hooks.adopt_middleware()

    def add_provider(self, provider: Any, *, namespace: str | None = None) -> None:
        """Only a server can be added, which mounts it."""
        if isinstance(provider, Server):
            self.mount(provider, namespace)
        else:
            self._refuse(type(provider).__name__, advice_about(provider))

    def add_transform(self, transform: Any, *rest: Any) -> None:
        """Refused: arbormcp serves what is declared."""
        self._refuse(type(transform).__name__, advice_about(transform))

    add_extension = add_transform

    def add_tool_transformation(self, name: str, transformation: Any) -> None:
        """Refused: arbormcp serves what is declared."""
        self._refuse("Transforming a tool", "Declare a function that calls the other")

    @classmethod
    def from_openapi(cls, *args: Any, **options: Any) -> Any:
        """Refused: arbormcp imports an API in its own way."""
        raise unsupported(
            "from_openapi() or from_fastapi()", advice_for("openapi") or ""
        )

    from_fastapi = from_openapi

    @classmethod
    def as_proxy(cls, *args: Any, **options: Any) -> Any:
        """Refused: arbormcp has a gateway of its own."""
        raise unsupported("as_proxy()", advice_for("proxy") or "")

    async def notify_tools_changed(self) -> None:
        """Does nothing: arbormcp tells clients of each change as it is made."""

    notify_prompts_changed = notify_resources_changed = notify_tools_changed

    # Listing and calling its own components, which leaves out what is native

    def get_context(self) -> Context:
        """The context of the request being served, or an empty one."""
        return active() or Context(None, self)

    async def list_tools(self, **options: Any) -> list[Any]:
        """The ported tools, as the framework lists them."""
        return self._components.listed(self._components.offered(Tool), "Tool")

    async def list_prompts(self, **options: Any) -> list[Any]:
        """The ported prompts, as the framework lists them."""
        return self._components.listed(self._components.offered(Prompt), "Prompt")

    async def list_resources(self, **options: Any) -> list[Any]:
        """The ported resources, as the framework lists them."""
        fixed = self._components.resources(templates=False)
        return self._components.listed(fixed, "Resource")

    async def list_resource_templates(self, **options: Any) -> list[Any]:
        """The ported templates, as the framework lists them."""
        templates = self._components.resources(templates=True)
        return self._components.listed(templates, "ResourceTemplate")

    async def get_tools(self) -> dict[str, Tool]:
        """The ported tools, by name."""
        return self._components.offered(Tool)

    async def get_prompts(self) -> dict[str, Prompt]:
        """The ported prompts, by name."""
        return self._components.offered(Prompt)

    async def get_resources(self) -> dict[str, Resource]:
        """The ported resources, by URI."""
        return self._components.resources(templates=False)

    async def get_resource_templates(self) -> dict[str, Resource]:
        """The ported templates, by URI."""
        return self._components.resources(templates=True)

    async def get_tool(self, name: str, version: Any = None) -> Any:
        """None if there is none. FastMCP 2 also finds a disabled tool of its own."""
        own = self._components.components
        if self._dialect.gets_disabled_tools and ("tool", name) in own:
            return own["tool", name]
        tool = self._components.offered(Tool).get(name)
        native = self.get_context()._native
        is_called = native and (native.method, native.name) == ("tools/call", name)
        if tool is None and native and is_called:
            # It was declared the arbormcp way, and middleware guards it by its tags.
            return Record(name=name, tags=set(native.tags))
        return tool

    async def get_resource(self, uri: Any, version: Any = None) -> Resource | None:
        """The ported resource or template with this URI, or None."""
        return self._components.offered(Resource).get(
            self._components.normalized(str(uri))
        )

    get_resource_template = get_resource

    async def get_prompt(self, name: str, arguments: Any = None, *rest: Any) -> Any:
        """The rendered prompt in the SDK, and the `Prompt` in FastMCP."""
        if self._dialect.is_sdk:
            return await self.render_prompt(name, arguments)
        return self._components.offered(Prompt).get(name)

    async def render_prompt(
        self, name: str, arguments: Any = None, **options: Any
    ) -> Any:
        """Raises ValueError if the prompt fails."""
        return await self._own_requests.get_prompt(name, arguments or {})

    async def read_resource(self, uri: Any, *rest: Any, **options: Any) -> Any:
        """Raises ResourceError if it is missing or fails."""
        uri = self._components.normalized(str(uri))
        items = await self._own_requests.read_resource(uri)
        if self._dialect.returns_resource_result:
            return ResourceResult(items)
        return items

    async def call_tool(
        self, name: str, arguments: Any = None, context: Any = None, **options: Any
    ) -> Any:
        """The result as the framework gives it. Raises ToolError if the tool fails."""
        tool = self._components.offered(Tool).get(name)
        if tool is None and self._dialect.is_sdk:
            raise ToolError(f"Unknown tool: {name}")
        if tool is None:
            raise NotFoundError(f"Unknown tool: {name!r}")
        context = self.get_context()
        is_own = (
            tool._registry is self._components and not self._ported_hooks.runs_chain
        )
        if is_own and may_run_directly(tool, context):
            result = await run_directly(tool, context, arguments or {})
        else:
            result = await self._own_requests.call_tool(name, arguments or {})
        return as_framework_result(result, self._dialect)

    # Serving

    def custom_route(
        self,
        path: str,
        methods: Sequence[str],
        name: str | None = None,
        include_in_schema: bool = True,
    ) -> Callable[[Any], Any]:
        """Declare a Starlette endpoint, which needs no authentication."""

        def decorate(function: Any) -> Any:
            options = {
                "methods": methods,
                "name": name,
                "include_in_schema": include_in_schema,
            }
            self._components.custom_routes.append((path, function, options))
            return function

        return decorate

    def run(self, transport: str | None = None, *unused: Any, **options: Any) -> None:
        """Serve until stopped. Takes the framework's options, and `Server.run`'s."""
        refuse_running_loop()
        native = {
            key: options.pop(key) for key in ("backend", "announce") if key in options
        }
        transport = self._runner.transport(transport)
        runners = (
            "run_async",
            "run_stdio_async",
            "run_http_async",
            "run_streamable_http_async",
        )
        if checks.overrides(self, *runners):
            anyio.run(partial(self.run_async, transport, **options))
            return
        self._runner.configure(options)
        if transport != "stdio" and self._runner.needs_starlette():
            anyio.run(self._runner.serve_http)
            return
        if command_line.announce:
            native["announce"] = True
        config = self._runner.start(http=transport != "stdio")
        Server.run(self, transport, http=config, **native)

    async def run_async(
        self, transport: str | None = None, *unused: Any, **options: Any
    ) -> None:
        """`run`, inside the caller's event loop."""
        if self._runner.transport(transport) == "stdio":
            self._runner.configure(options)
            await self.run_stdio_async()
        elif self._dialect.is_sdk:
            await self.run_streamable_http_async(**options)
        else:
            await self.run_http_async(**options)

    async def run_stdio_async(self, *unused: Any, **options: Any) -> None:
        """Serve stdio on the caller's event loop."""
        await self._runner.serve("stdio", options)

    async def run_http_async(self, *unused: Any, **options: Any) -> None:
        """Serve HTTP on the caller's event loop. It needs authentication."""
        await self._runner.serve(options.pop("transport", "http"), options)

    run_streamable_http_async = run_http_async

    async def run_sse_async(self, *unused: Any, **options: Any) -> None:
        """Refused: the SSE transport is not offered."""
        await self._runner.serve("sse", options)

    def http_app(  # type: ignore[override]
        self,
        path: str | HTTPConfig | None = None,
        middleware: Sequence[Any] | None = None,
        json_response: bool | None = None,
        stateless_http: bool | None = None,
        transport: str = "http",
        event_store: Any = None,
        retry_interval: int | None = None,
        host_origin_protection: Any = None,
        **options: Any,
    ) -> Any:
        """A Starlette application. Without authentication, it fails to start."""
        if transport == "sse":
            self.sse_app()
        if isinstance(path, HTTPConfig):
            path, options["http"] = None, path
        options.update(
            path=path, stateless_http=stateless_http, event_store=event_store
        )
        self._runner.configure(options)
        return self._runner.app(middleware or ())

    def streamable_http_app(self, **options: Any) -> Any:
        """As `http_app`."""
        middleware = options.pop("middleware", None)
        self._runner.configure(options)
        return self._runner.app(middleware or ())

    def sse_app(self, *args: Any, **options: Any) -> NoReturn:
        """Refused: the SSE transport is not offered."""
        raise unsupported("The SSE transport", SSE)

    @property
    def session_manager(self) -> Any:
        """For a host's lifespan: `async with mcp.session_manager.run():`."""
        return SimpleNamespace(run=self._runner.hosted)

    # Options and checks

    def _adopt(self, options: dict[str, Any]) -> None:
        """Every option that is left is honoured, harmless or refused."""
        if "include_tags" in options:
            self.enable(only=True, tags=options.pop("include_tags"))
        self.disable(tags=options.pop("exclude_tags", None))
        for tool in options.pop("tools", ()):
            self.add_tool(tool)
        for resource in options.pop("resources", ()):
            self.add_resource(resource)
        self._ported_hooks.chain.extend(options.pop("middleware", ()))
        self._ported_hooks.adopt_middleware()
        for transform in options.pop("transforms", ()):
            self.add_transform(transform)
        self._components.refuse_each(checks.in_options(options))

    def _decorator(
        self,
        cls: type[Component],
        order: list[str],
        args: tuple[Any, ...],
        options: dict[str, Any],
    ) -> Any:
        def decorate(function: Any) -> Any:
            component = self._components.add(cls, function, options)
            if self._dialect.decorators_give_components:
                return component
            return function

        first = options.pop("name_or_fn", args[0] if args else None)
        if callable(first):
            return decorate(first)
        options.update(zip(order[1:], args[1:], strict=False))
        if first is not None:
            options["name"] = first
        return decorate

    def _add_rule(self, enables: bool, criteria: dict[str, Any]) -> Self:
        if criteria.pop("version", None) is not None:
            self._refuse("Choosing by version=", VERSIONS)
        self._components.add_rule(enables, criteria)
        if self._own_requests.is_serving:
            self._components.check_rules()
        return self

    def _note_native(self) -> None:
        """Called before the server gains what was not declared the framework's way."""
        self._components.has_native = True
        if self._own_requests.is_serving:
            self._check_family()

    def _refuse(self, what: str, instead: str) -> None:
        self._components.refuse(what, instead)

    def _introduced(self) -> tuple[Any, ...]:
        return self.instructions, self.title, self.icons

    def _check_family(self) -> None:
        for member in self._components.family():
            cast(PortedServer, member.server)._check()

    def _check(self) -> None:
        """Refuses whatever has been done to this server that cannot be honoured."""
        for error in self._components.refused:
            refuse(error)
        if self.settings.auth is not None:
            self._refuse("auth=", AUTH)
        self._components.refuse_each(checks.in_environment(self._dialect))
        if self._introduced() != self._introduction:
            advice = "Give them to the constructor"
            self._refuse("Changing a server's instructions, title or icons", advice)
        self._ported_hooks.adopt_overrides()
        self._ported_hooks.adopt_middleware()
        # Only at the start, since a handler's helpers may be defined after it.
        handlers = [one.fn for one in self._components.components.values()]
        self._components.refuse_each(checks.in_handlers(handlers))
        self._components.check_rules()

    @asynccontextmanager
    async def _life(self) -> AsyncIterator[Any]:
        """However the server is started, its checks come first."""
        self._check()
        lifespan = self._user_lifespan
        if inspect.isasyncgenfunction(lifespan):
            lifespan = asynccontextmanager(lifespan)
        async with AsyncExitStack() as stack:
            state = {}
            if lifespan is not None:
                state = await stack.enter_async_context(lifespan(self))
            # Ported code may have changed a component since it was declared.
            self._components.republish_all()
            self._own_requests.is_serving = True
            stack.callback(setattr, self._own_requests, "is_serving", False)
            yield state


class FastMCP(PortedServer):
    """The `FastMCP` of `fastmcp` or of mcp 1, whichever of them is installed.

    `dialect="mcp 1"` or `"fastmcp 3"` settles it, and `"mcp 1.12"` the version too.
    Raises DefinitionError for an option that cannot be honoured.
    """

    _default_dialect = dialects.of_either_fastmcp


class MCPServer(PortedServer):
    """The `MCPServer` of the installed mcp 2, or of `dialect="mcp 2.2"`.

    Raises DefinitionError for an option that cannot be honoured.
    """

    @staticmethod
    def _default_dialect() -> Dialect:
        return dialects.named("mcp 2")
