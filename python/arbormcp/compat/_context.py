"""The `Context` that ported handlers take, and the functions that find it."""

import contextvars
from collections.abc import Collection, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NoReturn, Protocol

import msgspec

import arbormcp
from arbormcp._support.pending import never_true

from . import _http as web
from . import _questions as questions
from ._dialect import Dialect
from ._refusals import GENERAL, QUESTIONS, unsupported
from ._session import RequestContext, Session
from ._state import SessionStates

PER_CALLER = "Decide what each caller sees with visible= on the tool"

# What a handler's code is searched for when it is declared, with the advice for each.
REFUSED_ATTRIBUTES = {
    "enable_components": PER_CALLER,
    "disable_components": PER_CALLER,
    "reset_visibility": PER_CALLER,
    "input_responses": QUESTIONS,
    "sample_step": "Call ctx.native.sample() with tools=, in a loop",
}

_HOP_HEADERS = frozenset(
    [
        "host",
        "content-length",
        "content-type",
        "connection",
        "transfer-encoding",
        "upgrade",
        "te",
        "keep-alive",
        "expect",
        "accept",
        "authorization",
        "cookie",
        "proxy-authenticate",
        "proxy-authorization",
        "proxy-connection",
        "mcp-session-id",
    ]
)

current: ContextVar["Context | Deferred | None"] = ContextVar(
    "arbormcp.compat", default=None
)


class Owner(Protocol):
    """What a context needs of its server."""

    _dialect: Dialect
    _states: SessionStates

    async def read_resource(self, uri: Any) -> Any: ...
    async def render_prompt(self, name: str, arguments: Any = None) -> Any: ...
    async def list_prompts(self) -> list[Any]: ...
    async def list_resources(self) -> list[Any]: ...


@dataclass
class AccessToken:
    """The authenticated caller. arbormcp withholds the token itself from handlers."""

    token: str = field(repr=False)
    client_id: str
    scopes: list[str]
    expires_at: int | None = None
    resource: str | None = None
    subject: str | None = None
    claims: dict[str, Any] = field(default_factory=dict)


class Context:
    """The SDK's and FastMCP's context in one. `native` is arbormcp's own."""

    def __init__(self, native: Any = None, server: Any = None) -> None:
        self._native: arbormcp.Context | None = native
        self._server: Owner = server
        self._outer = active()

    def __class_getitem__(cls, item: Any) -> Any:
        return cls

    def __getattr__(self, name: str) -> NoReturn:
        if name in REFUSED_ATTRIBUTES:
            raise unsupported(f"ctx.{name}", REFUSED_ATTRIBUTES[name])
        raise AttributeError(f"arbormcp.compat's Context has no {name!r}. {GENERAL}.")

    @property
    def native(self) -> arbormcp.Context:
        """Raises ValueError outside a request."""
        if self._native is None:
            raise ValueError("Context is not available outside of a request")
        return self._native

    @property
    def fastmcp(self) -> Any:
        """The server."""
        return self._server

    mcp_server = fastmcp

    @cached_property
    def request_context(self) -> RequestContext:
        """The lifespan's value, the request's `_meta`, and the HTTP request if any."""
        return RequestContext(self.native, self.session)

    @cached_property
    def session(self) -> Session:
        """The client's end of the connection."""
        return Session(self.native)

    @property
    def lifespan_context(self) -> Any:
        """What the lifespan yielded."""
        return self.native.state

    @property
    def request_id(self) -> str:
        """The id of the JSON-RPC request, as text."""
        return str(self.native.request_id)

    @property
    def client_id(self) -> str | None:
        """The `client_id` in the request's `_meta`, if there is one."""
        return self.native.meta.get("client_id")

    @cached_property
    def session_id(self) -> str:
        """The same for every request of one session."""
        if self._first is not self:
            return self._first.session_id
        return self._server._states.session_id(self.native)

    @property
    def _first(self) -> "Context":
        """The outermost context, which is that of the client's own request.

        One that the server makes of itself has no headers, and would otherwise share
        the one session of stdio with every other caller.
        """
        if self._outer is None or self._outer._native is None:
            return self
        return self._outer._first

    @property
    def headers(self) -> Mapping[str, str] | None:
        """None unless the request came over HTTP."""
        return self.native.headers or None

    @property
    def transport(self) -> str:
        """Either "streamable-http" or "stdio"."""
        return "streamable-http" if self.native.headers else "stdio"

    @property
    def protocol_version(self) -> str:
        """The revision that the client speaks."""
        return self.session.protocol_version

    @property
    def client_capabilities(self) -> Any:
        """What the client says that it can do."""
        return self.session.client_capabilities

    async def report_progress(
        self, progress: float, total: float | None = None, message: str | None = None
    ) -> None:
        """Tell the client how far the call has come."""
        await self.native.report_progress(progress, total, message)

    async def log(self, *args: Any, **kwargs: Any) -> None:
        """`log(level, message)` in the SDK, and `log(message, level)` in FastMCP."""
        order = ["message", "level", "logger_name", "extra"]
        if self._server._dialect.is_sdk:
            order[:2] = "level", "message"
        given = dict(zip(order, args, strict=False)) | kwargs
        data = given.get("data", given.get("message"))
        if not self._server._dialect.is_sdk:
            data = {"msg": data, "extra": given.get("extra")}
        level: Any = given.get("level") or "info"
        await self.native.log(level, data, logger=given.get("logger_name"))

    async def debug(self, message: Any = None, *args: Any, **kwargs: Any) -> None:
        """Send the client a log message at the level `debug`."""
        await self._log_at("debug", message, *args, **kwargs)

    async def info(self, message: Any = None, *args: Any, **kwargs: Any) -> None:
        """Send the client a log message at the level `info`."""
        await self._log_at("info", message, *args, **kwargs)

    async def warning(self, message: Any = None, *args: Any, **kwargs: Any) -> None:
        """Send the client a log message at the level `warning`."""
        await self._log_at("warning", message, *args, **kwargs)

    async def error(self, message: Any = None, *args: Any, **kwargs: Any) -> None:
        """Send the client a log message at the level `error`."""
        await self._log_at("error", message, *args, **kwargs)

    @never_true
    async def elicit(
        self,
        message: str,
        schema: Any = None,
        *,
        response_type: Any = None,
        response_title: str | None = None,
        response_description: str | None = None,
    ) -> Any:
        """Ask the user. Await it; testing it unawaited raises TypeError.

        For a client without a session, the handler runs again.
        """
        return await questions.elicit(
            self.native,
            self._server._dialect,
            message,
            schema or response_type,
            title=response_title,
            description=response_description,
        )

    @never_true
    async def elicit_url(
        self, message: str, url: str, elicitation_id: str | None = None
    ) -> Any:
        """Ask the user to open a page."""
        return await questions.elicit_url(self.native, message, url)

    @never_true
    async def sample(
        self, messages: str | Sequence[Any], *args: Any, **options: Any
    ) -> questions.SamplingResult:
        """Ask the client's model for text."""
        order = "system_prompt", "temperature", "max_tokens"
        options = dict(zip(order, args, strict=False)) | options
        for option in ("tools", "result_type"):
            if options.pop(option, None) not in (None, str):
                advice = REFUSED_ATTRIBUTES["sample_step"]
                raise unsupported(f"ctx.sample({option}=)", advice)
        options["max_tokens"] = options.get("max_tokens") or 512
        reply = await questions.create_message(self.native, messages, **options)
        text = getattr(reply.content, "text", None) or ""
        return questions.SamplingResult(text, text)

    @never_true
    async def list_roots(self) -> list[Any]:
        """The folders that the client offers."""
        return list((await questions.list_roots(self.native)).roots)

    async def read_resource(self, uri: Any) -> Any:
        """Read one of this server's resources."""
        return await self._server.read_resource(uri)

    async def get_prompt(self, name: str, arguments: Any = None) -> Any:
        """Render one of this server's prompts."""
        return await self._server.render_prompt(name, arguments)

    async def list_resources(self) -> list[Any]:
        """This server's resources."""
        return await self._server.list_resources()

    async def list_prompts(self) -> list[Any]:
        """This server's prompts."""
        return await self._server.list_prompts()

    async def notify_resource_updated(self, uri: Any) -> None:
        """Tell the clients that subscribe to `uri`."""
        await self.native.notify_resource_updated(str(uri))

    async def send_notification(self, notification: Any) -> None:
        """Pass a notification to the session's `send_notification`."""
        await self.session.send_notification(notification)

    async def notify_tools_changed(self) -> None:
        """Does nothing: arbormcp tells clients of each change as it is made."""

    notify_prompts_changed = notify_resources_changed = notify_tools_changed
    send_tool_list_changed = send_prompt_list_changed = notify_tools_changed
    send_resource_list_changed = notify_tools_changed

    async def close_sse_stream(self) -> None:
        """Does nothing, as in a server without an event store."""

    close_standalone_sse_stream = close_sse_stream

    def get_state(self, key: str) -> Any:
        """The value that was set for this request or else this session. Awaitable."""
        value = self._request_state.get(key)
        if not self._server._dialect.has_session_state:
            return value
        if key not in self._request_state:
            if stored := self._server._states.stored(self._first.native):
                return stored.get(key)
            value = self._server._states.get(self._first.native, key)
        return _ready(value)

    def set_state(self, key: str, value: Any, *, serializable: bool = True) -> Any:
        """Keep a value for the session, or the request unless `serializable`."""
        states = self._server._states
        is_kept = serializable and self._server._dialect.has_session_state
        stored = states.stored(self._first.native) if is_kept else None
        if stored is not None:
            self._request_state[key] = value
            # With no store it serves this request, and a later one's read is refused.
            if not stored.is_missing:
                return stored.set(key, value)
        # What no later request can read must not push the values of sessions out.
        elif is_kept and states.has_session(self._first.native):
            states.set(self._first.native, key, value)
            self._request_state.pop(key, None)
        else:
            self._request_state[key] = value
        return _ready(None) if self._server._dialect.has_session_state else None

    async def delete_state(self, key: str) -> None:
        """Forget a value that `set_state` kept."""
        self._request_state.pop(key, None)
        self._server._states.delete(self._first.native, key)
        stored = self._server._states.stored(self._first.native)
        if stored is not None and not stored.is_missing:
            await stored.delete(key)

    # FastMCP has no public way to read only the request's state, so servers that must
    # tell it from the session's use these two names.
    @cached_property
    def _request_state(self) -> dict[str, Any]:
        return {} if self._outer is None else self._outer._request_state

    def _make_state_key(self, key: str) -> str:
        return key

    async def _log_at(
        self, level: str, message: Any, logger_name: str | None = None, **kwargs: Any
    ) -> None:
        await self.log(level=level, message=message, logger_name=logger_name, **kwargs)


class Deferred(msgspec.Struct):
    """Stands for the context of a handler that takes none, until it asks for one."""

    server: Any
    variables: contextvars.Context
    """As the handler found them, since it may go on to make a request of its own."""
    context: Context | None = None

    def build(self) -> Context:
        return Context(arbormcp.Context.current(), self.server)


def active() -> Context | None:
    """The context of the ported code that is running, if any is."""
    held = current.get()
    if not isinstance(held, Deferred):
        return held
    if held.context is None:
        held.context = held.variables.copy().run(held.build)
    return held.context


def get_context() -> Context:
    """The context of the request being served. Raises RuntimeError if there is none."""
    context = active()
    if context is None:
        raise RuntimeError("No active context found.")
    return context


def get_server() -> Any:
    """The server whose handler is running. Raises RuntimeError if there is none."""
    return get_context().fastmcp


def get_http_request() -> Any:
    """Starlette's request. Raises RuntimeError unless one is being served."""
    context = active()
    request = context and web.request_of(context.native)
    if request is None:
        raise RuntimeError("No active HTTP request found.")
    return request


def get_http_headers(
    include_all: bool = False, include: Collection[str] | None = None
) -> dict[str, str]:
    """The request's headers that are safe to pass on. Empty on stdio."""
    context = active()
    if context is None:
        return {}
    withheld = _HOP_HEADERS - {name.lower() for name in include or ()}
    headers = web.headers_of(context.native)
    if include_all:
        return headers
    return {name: value for name, value in headers.items() if name not in withheld}


def get_access_token() -> AccessToken | None:
    """The caller that arbormcp authenticated, if any. Its `token` is empty."""
    context = active()
    principal = context and context.native.principal
    if principal is None:
        return None
    claims = dict(principal.claims)
    return AccessToken(
        token="",
        client_id=claims.get("client_id") or principal.id,
        scopes=sorted(principal.scopes),
        expires_at=None if principal.expires is None else int(principal.expires),
        subject=claims.get("sub"),
        claims=claims,
    )


async def _ready(value: Any) -> Any:
    return value
