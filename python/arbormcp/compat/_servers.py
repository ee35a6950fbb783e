"""`FastMCP` and `MCPServer`: their constructors, and what stops their start."""

import inspect
import os
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import fields
from typing import Any, ClassVar

from arbormcp import Limits, Server

from . import _dialect as dialects
from . import _private as private
from ._calling import Calling
from ._context import Context, current
from ._dialect import Dialect
from ._listings import LISTERS, amended, key_of, refuse_undeclared
from ._middleware import UNREACHED_HOOKS, Chain, run_chain
from ._records import to_wire
from ._refusals import (
    AUTH,
    GENERAL,
    HOOKS,
    PLUGINS,
    StandIn,
    advice_about,
    advice_for,
    refuse,
    unsupported,
)
from ._resources import FIXED_RULES
from ._serving import Serving
from ._settings import Settings, settings
from ._signatures import underlying
from ._visibility import Rule

_KINDS = ("tool", "resource", "prompt")

# arbormcp's own options, which the constructors take as well.
_NATIVE = frozenset(inspect.signature(Server).parameters) - {
    "name",
    "version",
    "lifespan",
}
# Options that are about packaging, or tune what arbormcp does in its own way.
_WITHOUT_EFFECT = frozenset(
    [
        "retry_interval",
        "session_idle_timeout",
        "max_sessions",
        "list_page_size",
        "client_log_level",
        "include_fastmcp_meta",
    ]
)
_REFUSED = {
    "auth": AUTH,
    "auth_server_provider": AUTH,
    "token_verifier": AUTH,
    "resource_security": FIXED_RULES,
    "request_state_security": "Set MCP_STATE_KEY",
    "subscriptions": "Set MCP_STORE_URL to share notifications between replicas",
    "session_state_store": "Keep shared state in a store that the lifespan opens",
    "tasks": "Give each long tool task=True",
    "tool_serializer": "Return the text from the tool",
    "extensions": PLUGINS,
    "providers": PLUGINS,
}
# Under FastMCP 2, these guard a server whose code says nothing of it.
_GUARDING_VARIABLES = {
    "FASTMCP_SERVER_AUTH": AUTH,
    "FASTMCP_INCLUDE_TAGS": "Set MCP_TOOLS=tag:NAME",
    "FASTMCP_EXCLUDE_TAGS": "Set MCP_TOOLS=-tag:NAME",
}
# Public methods that the frameworks call for each request, and arbormcp does not.
_UNCALLED = [
    "read_resource",
    "get_prompt",
    "render_prompt",
    "get_tool",
    "get_resource",
    "get_resource_template",
    "get_tools",
    "get_prompts",
    "get_resources",
    "get_resource_templates",
]


class PortedServer(Serving):
    """An `arbormcp.Server` that takes the frameworks' options and methods as well."""

    _has_listers = False
    _default_dialect: ClassVar[Callable[[], Dialect]]

    def __init__(
        self,
        name: str | None = None,
        *positional: Any,
        dialect: str | None = None,
        **options: Any,
    ) -> None:
        chosen = dialects.named(dialect) if dialect else type(self)._default_dialect()
        options.update(zip(_positional_names(chosen), positional, strict=False))
        options = {key: value for key, value in options.items() if value is not None}
        self._user_lifespan = options.pop("lifespan", None)
        self.description = options.get("description")
        self.website_url = options.get("website_url")
        self.settings = _settings_of(chosen, options)
        native = _native_options(options, self.settings)
        self.instructions = native.get("instructions")
        self.title = native.get("title")
        self.icons = native.get("icons")
        self._introduction = self._introduced()
        super().__init__(
            name or type(self).__name__,
            str(options.pop("version", "0.0.0")),
            dialect=chosen,
            masked=_setting(chosen, options, "mask_error_details")
            or chosen.masks_errors,
            strict=_setting(chosen, options, "strict_input_validation"),
            inlines=options.pop("dereference_schemas", True),
            duplicates=_duplicates(options),
            lifespan=self._life,
            **native,
        )
        self._chain = Chain(super().middleware)
        self._adopt(options)
        self._check_overrides()

    def __class_getitem__(cls, item: Any) -> Any:
        return cls

    def __getattr__(self, name: str) -> Any:
        if private.is_private(name):
            error = unsupported(f"The private {name}", private.instead_of(name))
            self._refused.append(error)
            raise error
        raise AttributeError(f"{type(self).__name__} has no {name!r} here. {GENERAL}.")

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
        return self._chain

    def add_middleware(self, middleware: Any) -> None:
        """Add FastMCP's `Middleware`. The first one added is outermost."""
        self._chain.append(middleware)
        self._check_middleware()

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

    def _adopt(self, options: dict[str, Any]) -> None:
        """Every option that is left is honoured, harmless or refused."""
        if "include_tags" in options:
            included = Rule(True, tags=set(options.pop("include_tags")))
            self._rules += [Rule(enables=False), included]
        self.disable(tags=options.pop("exclude_tags", None))
        for tool in options.pop("tools", ()):
            self.add_tool(tool)
        for resource in options.pop("resources", ()):
            self.add_resource(resource)
        self._chain.extend(options.pop("middleware", ()))
        self._check_middleware()
        for transform in options.pop("transforms", ()):
            self.add_transform(transform)
        for option, value in options.items():
            if option in _WITHOUT_EFFECT or value is False or value in ([], (), {}):
                continue
            advice = _REFUSED.get(option, "Leave it out")
            if isinstance(value, list | tuple) and isinstance(value[0], StandIn):
                advice = advice_about(value[0])
            self._refuse(f"{option}=", advice)

    def _introduced(self) -> tuple[Any, ...]:
        return self.instructions, self.title, self.icons

    def _check(self) -> None:
        for member in self._family():
            if isinstance(member, PortedServer):
                member._check_own()

    def _check_own(self) -> None:
        for error in self._refused:
            refuse(error)
        if self.settings.auth is not None:
            self._refuse("auth=", AUTH)
        if self._dialect.fastmcp_before(3, 0):
            for variable in _GUARDING_VARIABLES.keys() & os.environ.keys():
                self._refuse(variable, _GUARDING_VARIABLES[variable])
        if self._introduced() != self._introduction:
            advice = "Give them to the constructor"
            self._refuse("Changing a server's instructions, title or icons", advice)
        self._check_overrides()
        self._check_middleware()
        self._check_helpers()
        disables = not all(rule.enables for rule in self._rules)
        if disables and any(member._mounts_unported for member in self._family()):
            what = "disable() or enable(only=True) above an arbormcp Server or Remote"
            self._refuse(what, "Choose its tools with MCP_TOOLS")

    def _check_helpers(self) -> None:
        """Only now, since a handler's helpers may be defined after it."""
        handlers = [underlying(one.fn) for one in self._components.values()]
        for function in private.reached_from(handlers):
            for what, advice in private.used_by(function):
                self._refuse(f"{function.__name__}: {what}", advice)

    def _check_overrides(self) -> None:
        own = [
            cls
            for cls in type(self).__mro__
            if not cls.__module__.startswith("arbormcp.")
        ]
        names = {name for holder in (self, *own) for name in vars(holder)}
        for name in sorted(names):
            if private.is_private(name):
                self._refuse(f"Overriding the private {name}", private.instead_of(name))
            elif name in _UNCALLED:
                self._refuse(f"Overriding {name}()", HOOKS)
        is_composed = self._chain or self._mounted or self._mounts_unported
        if is_composed and self._overrides("call_tool", Calling):
            self._refuse("Overriding call_tool() beside middleware or mounts", HOOKS)

        lists_itself = any(self._overrides(name, Calling) for name in LISTERS.values())
        if lists_itself and not self._has_listers:
            self._has_listers = True
            Server.middleware(self, self._through_listers, listings=True)

    def _check_middleware(self) -> None:
        for middleware in self._chain:
            name = type(middleware).__name__
            if isinstance(middleware, StandIn):
                self._refuse(name, advice_about(middleware))
            elif self._dialect.is_sdk:
                self._refuse("The SDK's middleware", HOOKS)
            elif type(middleware).__module__.startswith("fastmcp."):
                self._refuse(f"FastMCP's own {name}", HOOKS)
            else:
                for hook in UNREACHED_HOOKS:
                    if hasattr(middleware, hook):
                        self._refuse(
                            f"{name}.{hook}()", "Check each request in on_request()"
                        )
        if self._chain and not self._has_hooks:
            self._has_hooks = True
            Server.middleware(self, self._through_chain, listings=True)

    async def _through_chain(self, native: Any, call_next: Any) -> Any:
        return await run_chain(self, self._chain, native, call_next)

    async def _through_listers(self, native: Any, call_next: Any) -> Any:
        """A server that overrides `list_tools` or its kin has the last word on them."""
        entries = await call_next()
        lister = LISTERS.get(native.method)
        if lister is None or not self._overrides(lister, Calling):
            return entries
        ported = self._offered_in(native.method)
        token = current.set(Context(native, self))
        try:
            wanted = await getattr(self, lister)()
        finally:
            current.reset(token)
        refuse_undeclared(wanted, ported)
        others = [key_of(entry) for entry in entries if key_of(entry) not in ported]
        return amended(entries, wanted, also=others)

    @asynccontextmanager
    async def _life(self) -> AsyncIterator[Any]:
        """However the server is started, its checks come first."""
        self._check_own()
        lifespan = self._user_lifespan
        if inspect.isasyncgenfunction(lifespan):
            lifespan = asynccontextmanager(lifespan)
        async with AsyncExitStack() as stack:
            state = {}
            if lifespan is not None:
                state = await stack.enter_async_context(lifespan(self))
            # Ported code may have changed a component since it was declared.
            self._republish_all()
            self._is_serving = True
            stack.callback(setattr, self, "_is_serving", False)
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


def _positional_names(dialect: Dialect) -> list[str]:
    if dialect.sdk_from(2, 0):
        names = "title description instructions website_url icons version"
    else:
        names = "instructions website_url icons"
    return [*names.split(), "auth_server_provider", "token_verifier", "event_store"]


def _setting(dialect: Dialect, options: dict[str, Any], name: str) -> bool:
    """An option that FastMCP also reads from its environment."""
    return bool(options.pop(name, not dialect.is_sdk and getattr(settings, name)))


def _settings_of(dialect: Dialect, options: dict[str, Any]) -> Settings:
    """Moves the options that are settings out of `options`."""
    own = Settings()
    for name in (one.name for one in fields(Settings) if one.name != "auth"):
        if name in options:
            setattr(own, name, options.pop(name))
        elif not dialect.is_sdk and hasattr(settings, name):
            setattr(own, name, getattr(settings, name))
    return own


def _native_options(options: dict[str, Any], own: Settings) -> dict[str, Any]:
    """Moves the options that `Server` takes out of `options`."""
    native = {name: options.pop(name) for name in _NATIVE & options.keys()}
    if "icons" in native:
        native["icons"] = to_wire(list(native["icons"]))
    if own.max_request_body_size is not None:
        native.setdefault("limits", Limits(max_body_bytes=own.max_request_body_size))
    hint = options.pop("cache_hints", {}).get("tools/list")
    if hint is not None:
        native.setdefault("cache_ttl", vars(hint).get("ttl_ms", 0) / 1000)
    return native


def _duplicates(options: dict[str, Any]) -> dict[str, str]:
    """What to do when a name is declared twice, for each kind."""
    usual = options.pop("on_duplicate", "warn")
    behaviours = {}
    for kind in _KINDS:
        behaviours[kind] = options.pop(f"on_duplicate_{kind}s", usual)
        if not options.pop(f"warn_on_duplicate_{kind}s", True):
            behaviours[kind] = "ignore"
    return behaviours
