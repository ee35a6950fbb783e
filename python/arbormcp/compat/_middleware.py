"""Runs FastMCP's middleware, and shows it and `list_*` overrides the listings."""

from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from typing import Any, Generic, TypeVar

import msgspec

import arbormcp
from arbormcp import content

from ._component import Component
from ._content import (
    Message,
    PromptResult,
    ResourceContent,
    ResourceResult,
)
from ._context import Context, active, current
from ._errors import ToolError
from ._prompts import messages_of
from ._records import Record, as_record, to_wire
from ._resources import embedded
from ._results import ported_result, whole_result

T = TypeVar("T")
R = TypeVar("R")

_HOOKS = {
    "tools/call": "on_call_tool",
    "resources/read": "on_read_resource",
    "prompts/get": "on_get_prompt",
    "tools/list": "on_list_tools",
    "resources/list": "on_list_resources",
    "resources/templates/list": "on_list_resource_templates",
    "prompts/list": "on_list_prompts",
}

LISTERS = {
    "tools/list": "list_tools",
    "prompts/list": "list_prompts",
    "resources/list": "list_resources",
    "resources/templates/list": "list_resource_templates",
}

# What ported code may change in an entry: its field, and the protocol's name for it.
_AMENDABLE = {
    "title": "title",
    "description": "description",
    "meta": "_meta",
    "input_schema": "inputSchema",
    "output_schema": "outputSchema",
}
_PAGE_KEYS = ("ui", "ui/resourceUri")


@dataclass(frozen=True, kw_only=True)
class MiddlewareContext(Generic[T]):
    """One request, as middleware sees it. `message` holds its parameters."""

    message: T
    fastmcp_context: Context | None = None
    source: str = "client"
    type: str = "request"
    method: str | None = None
    timestamp: datetime = field(default_factory=partial(datetime.now, UTC))

    def copy(self, **changes: Any) -> "MiddlewareContext[T]":
        """The same context, with these fields changed."""
        return replace(self, **changes)


class CallNext(Generic[T, R]):
    """For annotations: the function that passes a request on."""

    def __call__(self, context: MiddlewareContext[T]) -> Awaitable[R]:
        raise NotImplementedError


class Middleware:
    """Subclass it, with `on_call_tool`, `on_list_tools`, `on_request` and so on."""

    async def __call__(self, context: MiddlewareContext[Any], call_next: Any) -> Any:
        served = active()
        native = None if served is None else served._native
        for hook in (_HOOKS.get(context.method or ""), "on_request", "on_message"):
            if hook is not None:
                call_next = _linked(getattr(self, hook), call_next, native)
        return await call_next(context)

    async def on_message(self, context: MiddlewareContext[Any], call_next: Any) -> Any:
        """A hook to override. By default it passes the request on."""
        return await call_next(context)

    on_request = on_call_tool = on_read_resource = on_get_prompt = on_message
    on_list_tools = on_list_prompts = on_message
    on_list_resources = on_list_resource_templates = on_message


def _linked(hook: Any, call_next: Any, native: arbormcp.Context | None) -> Any:
    """To arbormcp all of these are one hook, which its first question might end."""
    step = partial(hook, call_next=call_next)
    around = None if native is None else native._call.around_hook
    if around is None:
        return step
    return lambda context: around(partial(step, context), partial(call_next, context))


class Chain(list[Any]):
    """`mcp.middleware`: FastMCP's list and, when called, arbormcp's decorator."""

    def __init__(self, decorator: Callable[..., Any]) -> None:
        self._decorator = decorator

    def __call__(self, *args: Any, **options: Any) -> Any:
        return self._decorator(*args, **options)


async def run_chain(
    server: Any, chain: Sequence[Any], native: arbormcp.Context, call_next: Any
) -> Any:
    """Serve one request through FastMCP's middleware, the first outermost."""
    if native.method not in _HOOKS:
        return await call_next()
    exchange = _exchange(server, native, call_next)
    proceed: Any = exchange.finish
    for middleware in reversed(chain):
        proceed = _linked(middleware, proceed, native)
    context = Context(native, server)
    request = MiddlewareContext(
        message=exchange.message, fastmcp_context=context, method=native.method
    )
    token = current.set(context)
    try:
        return exchange.reply(await proceed(request))
    except Exception as error:
        raise server._wording.of_middleware(native.method, error) from None
    finally:
        current.reset(token)


class _Exchange:
    """Puts one method's parameters and result into FastMCP's terms, and back."""

    def __init__(self, server: Any, native: arbormcp.Context, call_next: Any) -> None:
        self._server = server
        self._native = native
        self._call_next = call_next
        self._sent = dict(native.arguments)
        self.message = Record(meta=native.meta or None)
        if native.method == "resources/read":
            self.message.uri = native.uri
        elif not native.method.endswith("/list"):
            self.message.name = native.name
            self.message.arguments = self._sent
        self._target = self.message.name, self.message.uri

    async def finish(self, context: MiddlewareContext[Any]) -> Any:
        message = context.message
        target = getattr(message, "name", None), getattr(message, "uri", None)
        if target != self._target:
            raise ToolError("Middleware cannot redirect a request on arbormcp.")
        if self._target[0] is not None:
            arguments = dict(message.arguments or {})
            self._native.arguments.clear()
            self._native.arguments.update(arguments)
        try:
            return await self._ported(await self._call_next())
        except arbormcp.ToolError as error:
            raise ToolError(str(error)) from error.__context__

    def reply(self, value: Any) -> Any:
        """arbormcp's result for what the outermost middleware returned."""
        return value

    async def _ported(self, value: Any) -> Any:
        return value


class _ToolExchange(_Exchange):
    def reply(self, value: Any) -> Any:
        return whole_result(value) or value

    async def _ported(self, value: Any) -> Any:
        whole = whole_result(value)
        if whole is None:  # from a tool that was declared the arbormcp way
            return value
        return ported_result(whole)


class _PromptExchange(_Exchange):
    def reply(self, value: Any) -> Any:
        return messages_of(value)

    async def _ported(self, value: Any) -> Any:
        turns = messages_of(value)
        return PromptResult([Message(turn.content, turn.role) for turn in turns])


class _ResourceExchange(_Exchange):
    def reply(self, value: Any) -> Any:
        if isinstance(value, ResourceResult):
            value = value.contents
        if isinstance(value, list) and value and isinstance(value[0], ResourceContent):
            return [embedded(item, self._native.uri or "") for item in value]
        return value

    async def _ported(self, value: Any) -> Any:
        items = value if isinstance(value, list) else [value]
        if not all(isinstance(item, content.EmbeddedResource) for item in items):
            return value
        return ResourceResult(
            [
                ResourceContent(item.blob or item.text or "", item.mime_type, item.meta)
                for item in items
            ]
        )


class _ListExchange(_Exchange):
    _entries: Sequence[Any] = ()

    def reply(self, value: Any) -> Any:
        refuse_undeclared(value, {key_of(entry) for entry in self._entries})
        return amended(self._entries, value)

    async def _ported(self, value: Any) -> Any:
        self._entries = value
        offered = self._server._components.offered_in(self._native.method)
        return as_components(value, offered)


def _exchange(server: Any, native: arbormcp.Context, call_next: Any) -> _Exchange:
    classes = {
        "tools/call": _ToolExchange,
        "prompts/get": _PromptExchange,
        "resources/read": _ResourceExchange,
    }
    return classes.get(native.method, _ListExchange)(server, native, call_next)


def key_of(entry: Any) -> str:
    """The URI or else the name of an entry, whether arbormcp's or a framework's."""
    for name in ("uri", "uri_template", "uriTemplate"):
        if getattr(entry, name, None):
            return str(getattr(entry, name))
    return str(entry.name)


def as_components(entries: Iterable[Any], ported: Mapping[str, Component]) -> list[Any]:
    """What was declared the arbormcp way has no component, and is shown as a record."""
    shown = []
    for entry in entries:
        component: Any = ported.get(key_of(entry))
        if component is None:
            component = as_record(to_wire(entry))
            component.tags = set()
        else:
            component = component._with_key(key_of(entry))
        shown.append(component)
    return shown


def amended(
    entries: Iterable[Any], wanted: Iterable[Any], also: Collection[str] = ()
) -> list[Any]:
    """The entries that ported code has kept, with its changes, and those in `also`."""
    by_key = {key_of(entry): entry for entry in entries}
    kept = []
    for item in wanted:
        wire = item._listed(item._key) if isinstance(item, Component) else to_wire(item)
        key = key_of(item)
        if key in by_key:
            kept.append(_changed(by_key[key], wire))
    return kept + [by_key[key] for key in also]


def refuse_undeclared(wanted: Iterable[Any], declared: Collection[str]) -> None:
    """Raises ToolError for an entry that no call could reach."""
    for item in wanted:
        key = key_of(item)
        if key not in declared:
            raise arbormcp.ToolError(
                f"On arbormcp a listing cannot add {key!r}. Declare it on the server."
            )


def _changed(entry: Any, wire: Mapping[str, Any]) -> Any:
    """A field that is absent was unset, or is unknown to the client's revision."""
    changes = {
        field: wire.get(name) or None
        for field, name in _AMENDABLE.items()
        if getattr(entry, field, None) is not None or field == "description"
    }
    # The core wrote these for app= and visibility=, so ported code has not seen them.
    written = getattr(entry, "meta", None) or {}
    if page := {key: written[key] for key in _PAGE_KEYS if key in written}:
        changes["meta"] = (changes["meta"] or {}) | page
    return msgspec.structs.replace(entry, **changes)
