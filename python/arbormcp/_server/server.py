"""The `Server`, and what can be declared on it."""

import inspect
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypedDict, TypeVar, Unpack, overload

from arbormcp._core.call.call import Options
from arbormcp._declare.apps_and_skills import FileDeclarations
from arbormcp._declare.decorators import Decorators, Mark
from arbormcp._declare.definitions import Binding, CacheScope, Kind
from arbormcp._declare.node import Middleware, ServerNode
from arbormcp._declare.options import (
    MountedToolOptions,
    cache_hint,
    flag_of,
    icons_of,
    max_tokens_of,
)
from arbormcp._declare.services import (
    check_buildable,
    definitions_of,
    identity,
    methods,
)
from arbormcp._lifecycle.parts import instance_part, lifespan_part, use
from arbormcp._lifecycle.plugin import Plugin
from arbormcp._schema.signatures import can_take, signature_of
from arbormcp._support.callables import Function, label
from arbormcp._support.settings import Limits
from arbormcp._wire.errors import DefinitionError, NotFound

from .assembly import Blueprint
from .extensions import FileBuilders
from .launch import Launcher
from .runnable import Runnable

if TYPE_CHECKING:
    from arbormcp._client.remote import Remote
    from arbormcp._observe.record import AuditRecord
    from arbormcp._support.caller_values import CallerValues

M = TypeVar("M", bound=Middleware)
A = TypeVar("A", bound=Callable[["AuditRecord"], object])
R = TypeVar("R", bound=Callable[..., object])
Resolver = Callable[[Any], Any]


class ServerOptions(TypedDict, total=False):
    """The keyword arguments of `Server`."""

    title: str
    description: str | None
    website_url: str | None
    instructions: str | None
    icons: Sequence[str | Mapping[str, Any]]
    lifespan: Callable[..., Any] | None
    limits: Limits | None
    threads: int
    repair_arguments: bool
    ignored_arguments: Collection[str]
    cache_ttl: float
    cache_scope: CacheScope
    state_key: str | Sequence[str] | None
    store_url: str | None
    telemetry: bool | None
    max_tokens: int | None
    tool_search: bool


class Server(Decorators, FileDeclarations, Runnable):
    """An MCP server. Declare tools, resources and prompts on it, then `run()` it.

    A wrong argument or declaration raises `DefinitionError`, which names the fix.

    Args:
        name: What clients know the server by.
        version: The server's own version.
        title: A name for people.
        description: What the server is, for people.
        website_url: Where people can read more.
        instructions: Tells the model how to use the server.
        icons: URLs, or dicts in the protocol's shape.
        lifespan: Gives a context manager that is held for each run. What it yields is
            `ctx.state`.
        limits: In place of those from the environment.
        threads: How many plain functions run at once. With 0 they run on the loop.
        repair_arguments: Mend what models often get wrong, such as "5" for 5.
        ignored_arguments: Keys that some host adds to every call.
        cache_ttl: For how many seconds clients may keep listings.
        cache_scope: "public" lets shared caches keep them too.
        state_key: Signs session ids and request state (`MCP_STATE_KEY`).
        store_url: The SQLite file or Redis that workers share (`MCP_STORE_URL`).
        telemetry: Emit OpenTelemetry spans and metrics (`MCP_TELEMETRY`).
        max_tokens: The budget of a tool that has none (`MCP_MAX_RESULT_TOKENS`).
        tool_search: List a search for tools, in place of the tools themselves.
    """

    def __init__(
        self,
        name: str,
        version: str = "0.0.0",
        *,
        title: str | None = None,
        description: str | None = None,
        website_url: str | None = None,
        instructions: str | None = None,
        icons: Sequence[str | Mapping[str, Any]] = (),
        lifespan: Callable[..., Any] | None = None,
        limits: Limits | None = None,
        threads: int = 40,
        repair_arguments: bool = True,
        ignored_arguments: Collection[str] = (),
        cache_ttl: float = 0,
        cache_scope: CacheScope = "private",
        state_key: str | Sequence[str] | None = None,
        store_url: str | None = None,
        telemetry: bool | None = None,
        max_tokens: int | None = None,
        tool_search: bool = False,
    ) -> None:
        if not (isinstance(name, str) and name and isinstance(version, str)):
            raise DefinitionError(
                "A server needs a name and a version as text, "
                'as in Server("shop", "1.0.0").'
            )
        if not (isinstance(threads, int) and threads >= 0):
            raise DefinitionError("Server: threads= takes a whole number from 0.")
        flag_of("Server", "tool_search", tool_search)
        cache_ttl, cache_scope = cache_hint("Server", cache_ttl, cache_scope)
        if isinstance(ignored_arguments, str):
            ignored_arguments = [ignored_arguments]
        options = Options(
            name=name,
            version=version,
            title=title,
            description=description,
            website_url=website_url,
            instructions=instructions,
            icons=icons_of(Server, icons),
            repair=flag_of("Server", "repair_arguments", repair_arguments),
            ignored_arguments=frozenset(ignored_arguments),
            cache_ttl=cache_ttl,
            cache_scope=cache_scope,
        )
        max_tokens = max_tokens_of("Server", max_tokens)
        self._node = ServerNode(FileBuilders(), max_tokens, tool_search)
        blueprint = Blueprint(
            options=options,
            node=self._node,
            limits=limits,
            threads=threads,
            state_key=state_key,
            store_url=store_url,
            telemetry=telemetry,
        )
        self._launcher = Launcher(blueprint)
        if lifespan is not None:
            self._node.parts.append(lifespan_part(self._node, lifespan, self))

    @classmethod
    def from_class(
        cls,
        service: type,
        *,
        resolver: Resolver | None = None,
        per_request: bool = False,
        **options: Unpack[ServerOptions],
    ) -> Self:
        """A server with the name, version and methods of a `@service` class."""
        named = identity(service)
        options.setdefault("instructions", named.instructions)
        server = cls(named.name, version=named.version, **options)
        server.add(service, resolver=resolver, per_request=per_request)
        return server

    @classmethod
    def from_openapi(
        cls,
        source: object,
        *,
        name: str | None = None,
        base_url: str | None = None,
        include: Collection[str] = (),
        exclude: Collection[str] = (),
        scopes: Collection[str] | Mapping[str, Collection[str]] = (),
        headers: "CallerValues | None" = None,
        credentials: "CallerValues | None" = None,
        names: Mapping[str, str] | None = None,
        slashes: bool | Collection[str] = False,
        output_schemas: bool = False,
        allow_references: Collection[str | os.PathLike[str]] = (),
        http_options: Mapping[str, Any] | None = None,
        **options: Unpack[ServerOptions],
    ) -> Self:
        """A server with a tool for each operation of an OpenAPI or Swagger document.

        An operation that cannot be used is skipped with a warning. Raises
        `DefinitionError` for a document or an option that cannot be.

        Args:
            source: A path, a URL, a dict, or a FastAPI app to call in this process.
            name: The server's name, in place of one from the document's title.
            base_url: Where requests go, in place of the document's servers.
            include: Patterns such as "tag:issues", "GET /repos/*" or "*list*".
            exclude: Patterns for operations to leave out.
            scopes: What callers need for every tool, or for those of each pattern.
            headers: Sent with every request, and never arguments. The mapping, or a
                value in it, may be a plain or async function of the `Context`.
            credentials: A secret by security scheme, before `MCP_UPSTREAM_<SCHEME>`.
                It takes functions as `headers` does.
            names: A tool's name by operationId, or by method and path.
            slashes: The path parameters whose values may hold "/", or True for all.
            output_schemas: Whether to publish the documented replies.
            allow_references: Further folders and URL prefixes that `$ref` may reach.
            http_options: Arguments for `http.Client`, such as `timeout`.
        """
        from arbormcp._openapi import importer

        chosen = importer.Options(
            base_url=base_url,
            include=include,
            exclude=exclude,
            scopes=scopes,
            headers=headers or {},
            credentials=credentials or {},
            names=names or {},
            slashes=slashes,
            output_schemas=flag_of("from_openapi", "output_schemas", output_schemas),
            allow_references=allow_references,
            http_options=http_options or {},
        )
        imported = importer.import_tools(source, chosen)
        options.setdefault("title", imported.title)
        server = cls(name or imported.name, imported.version, **options)
        server._node.registry.add(*imported.tools)
        server._node.parts.append(imported.connections)
        return server

    def __repr__(self) -> str:
        return f"Server({self.name!r}, {self.version!r})"

    def add(
        self,
        source: object,
        *,
        resolver: Resolver | None = None,
        per_request: bool = False,
    ) -> None:
        """Add the decorated methods of a class or an object, or a decorated function.

        `resolver` turns the class into an instance, at start-up or, with `per_request`,
        for each request. An instance that is a context manager is entered and exited;
        an object that is given ready-made is not. Raises `DefinitionError`.
        """
        cls = source if inspect.isclass(source) else type(source)
        if issubclass(cls, Plugin):
            raise DefinitionError(
                "add() would run none of a plugin's hooks. Give an instance to use()."
            )
        if not inspect.isclass(source):
            if resolver is not None or per_request:
                raise DefinitionError(
                    "resolver= and per_request= go with a class, not with an instance."
                )
            return self._node.registry.add(*definitions_of(source))
        if not flag_of(label(source), "per_request", per_request):
            self._require_stopped("Add classes")
        build = source if resolver is None else partial(resolver, source)
        binding = Binding(build, per_request=per_request)
        found = methods(source, binding)
        if not found:
            raise DefinitionError(
                f"{label(source)}: no method has @tool, @resource or @prompt."
            )
        if resolver is None:
            check_buildable(source)
        self._node.registry.add(*found)
        if not per_request:
            self._node.parts.append(instance_part(source, binding))

    def use(self, plugin: Plugin, config: Any = None) -> None:
        """Add a plugin. Raises `DefinitionError`, also once the server runs.

        Its config is checked against its `schema` before any plugin starts.
        """
        self._require_stopped("Add plugins")
        self._node.parts.append(use(self._node, plugin, config))

    def mount(
        self,
        child: "Server | Remote",
        namespace: str | None = None,
        *,
        include: Collection[str] | None = None,
        exclude: Collection[str] = (),
        scopes: Collection[str] = (),
        tools: Mapping[str, MountedToolOptions] | None = None,
        prompts: bool = True,
        resources: bool = True,
        contract: str | os.PathLike[str] | None = None,
    ) -> None:
        """Serve another server too. Its tool `pay` becomes `<namespace>_pay`.

        A `Server` brings its lifespan, plugins and middleware. A `Remote` is started
        or reached when this server starts, and again whenever it fails. Raises
        `DefinitionError` for a bad option, or a name that is taken.

        If this server is running, the child starts in the background, and a failure
        to start is logged.

        Args:
            child: A `Server` in this process, or a `Remote`.
            namespace: Goes before the names of its tools and prompts.
            include: Serve only the tools that match, as "search*" does.
            exclude: Leave out the tools that match.
            scopes: What callers need for anything of the child.
            tools: By pattern, options of `tool` for the child's tools, and
                `arguments`, which are fixed values that callers cannot set.
            prompts: False leaves out its prompts.
            resources: False leaves out its resources.
            contract: Of a `Remote`, a file from `arbormcp check --save`. Callers get
                what it approves, for as long as the server is compatible with it.
        """
        from .mounting import add_mount, make_mount

        mount = make_mount(
            child,
            namespace,
            include=include,
            exclude=exclude,
            scopes=scopes,
            tools=tools,
            prompts=prompts,
            resources=resources,
            contract=contract,
        )
        add_mount(self, mount)

    def unmount(self, which: "str | Server | Remote") -> None:
        """Stop serving a mounted server, given it or its namespace. Raises `NotFound`.

        If this server is running, clients are told. The child's open calls finish, and
        then it is stopped.
        """
        from .mounting import remove_mounts

        remove_mounts(self, which)

    def status(self) -> dict[str, Any]:
        """The state of each mounted server in this process, as `/statusz` gives it.

        Under `servers`, each namespace has these members:

        - `state`: `up` if any of its connections is; else `starting`, `down` or `idle`.
          An API is `up` once its document has arrived, whether or not it answers.
        - `error`: why its tools are withheld, or else its last failure, which stays.
        - `restarts`, `connections`, `tools`: counts. A tool that only some callers'
          connections list is not counted.
        - `contract`: None, or its `path`, the `differences`, each with a `verdict` and
          a `text`, and the command to `accept` them.
        """
        from .status import status_of

        return status_of(self._node, self._launcher.engine)

    def mount_all(self, path: str | os.PathLike[str]) -> None:
        """Mount the servers of a config file or a host's file, and accept its keys.

        SIGHUP has the server read the file again. Raises `StartupError`, which names
        the key that is wrong, and `DefinitionError` once this server runs.
        """
        self._require_stopped("Call mount_all")
        from .reloading import mount_all

        mount_all(self, path)

    @overload
    def middleware(self, hook: M, *, listings: bool = False) -> M: ...
    @overload
    def middleware(self, *, listings: bool = False) -> Callable[[M], M]: ...
    def middleware(self, hook: Any = None, *, listings: bool = False) -> Any:
        """Wrap every call in `async def hook(ctx, call_next)`, the first outermost.

        The server's own hooks run first, then those of plugins, then those of a mounted
        server, for its own handlers. When a handler asks a question, they run again
        with it. Raises `DefinitionError` for a plain def.

        With `listings`, the hook also wraps the four listings, where `call_next` gives
        a list of entries that it may filter. Callers share those, so change a copy, by
        `msgspec.structs.replace`. A listing then counts towards the limits on calls.
        """

        def add(hook: M) -> M:
            self._node.add_middleware(hook, listings=listings)
            return hook

        if hook is None:
            return add
        return add(hook)

    def on_audit(self, hook: A) -> A:
        """Give each `AuditRecord` to `hook(record)`, a plain or async function.

        It gets them one at a time, in order, after their replies. While it is 10,000
        behind, calls are refused. One that it raises on, or has not got by the end of
        `MCP_CLEANUP_TIMEOUT` at shutdown, goes to the server's log. A mounted server's
        hook gets only that server's. Raises `DefinitionError` once the server runs.
        """
        self._require_stopped("Add audit hooks")
        if not can_take(hook, 1):
            raise DefinitionError(
                f"{label(hook)}: write an audit hook as hook(record)."
            )
        self._node.audit_hooks.append(hook)
        return hook

    def readiness(self, check: R) -> R:
        """Make `/readyz` fail while `check` raises, returns False or takes over 3 s.

        It is a plain or async function, and may take what the lifespan yielded. Raises
        `DefinitionError` once the server runs.
        """
        self._require_stopped("Add readiness checks")
        if not (can_take(check, 0) or can_take(check, 1)):
            raise DefinitionError(
                f"{label(check)}: write a readiness check as check() or check(state)."
            )
        self._node.readiness_checks.append(check)
        return check

    def remove_tool(self, name: str) -> None:
        """Stop serving a tool, and tell the clients. Raises `NotFound`."""
        self._remove(name, "tool")

    def remove_prompt(self, name: str) -> None:
        """Stop serving a prompt, and tell the clients. Raises `NotFound`."""
        self._remove(name, "prompt")

    def remove_resource(self, uri: str) -> None:
        """Stop serving a resource or template. Raises `NotFound`."""
        is_template = uri in self._node.registry.templates
        self._remove(uri, "template" if is_template else "resource")

    async def notify_resource_updated(self, uri: str) -> None:
        """Tell the clients that subscribe to `uri`."""
        await self._node.resource_updated(uri)

    def _declare(self, function: Function, mark: Mark) -> None:
        scope, _, _ = label(function).rpartition(".")
        _, _, owner = scope.rpartition(".")
        in_class = inspect.isfunction(function) and owner not in ("", "<locals>")
        if in_class and "self" in signature_of(function).parameters:
            raise DefinitionError(
                f"{label(function)}: on a method, use the plain decorator and "
                f"server.add({owner})."
            )
        self._node.registry.add(mark(function, None))

    def _remove(self, key: str, kind: Kind) -> None:
        table = self._node.registry.tables[kind]
        if key not in table:
            raise NotFound(f"There is no {kind} {key!r}.")
        self._node.registry.discard(table[key])

    def _require_stopped(self, action: str) -> None:
        if self._node.runs:  # Its own, or that of a server in which it is mounted.
            raise DefinitionError(f"{action} before the server starts.")
