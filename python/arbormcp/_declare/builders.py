"""Checks a function and its options, and builds its definition."""

import inspect
import re
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal, TypedDict
from urllib.parse import quote

import msgspec

from arbormcp._support.callables import is_async, label
from arbormcp._wire.errors import DefinitionError, ResultError
from arbormcp._wire.listings import ToolAnnotations
from arbormcp._wire.principal import scope_set

from .arguments import Arguments
from .definitions import (
    Binding,
    CacheScope,
    Definition,
    Prompt,
    Resource,
    StaticList,
    Template,
    Tool,
)
from .results import Output, default_mime_type, encode
from .uri_template import UriTemplate

Function = Callable[..., Any]

PORTABLE_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_CORE_METHOD = re.compile(
    r"initialize$|ping$|lists\.(list|get)$|rpc\."
    r"|(completion|elicitation|logging|notifications|prompts|resources|roots|sampling|server|subscriptions"
    r"|tasks|tools)/"
)
_URI = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*:\S*")
_SCOPE = re.compile(
    r"[!#-\[\]-~]+"
)  # RFC 6749, which keeps a scope safe inside a header


class Options(TypedDict, total=False):
    name: str
    title: str
    description: str
    icons: Sequence[str | Mapping[str, Any]]
    meta: Mapping[str, Any]
    scopes: Collection[str]
    timeout: float


class ToolOptions(Options, total=False):
    annotations: ToolAnnotations
    input_schema: dict[str, Any]
    output_schema: dict[str, Any]
    task: bool | Literal["required"]


class PromptOptions(Options, total=False):
    complete: Mapping[str, Function]


class ResourceOptions(PromptOptions, total=False):
    mime_type: str
    cache_ttl: float
    cache_scope: CacheScope


def build_tool(
    function: Function, options: dict[str, Any], binding: Binding | None
) -> Tool:
    common = _common(function, options, ToolOptions, binding)
    if not PORTABLE_NAME.fullmatch(common["name"]):
        warnings.warn(
            f"Some hosts refuse the tool name {common['name']!r}. Use 1 to 64 letters, digits, '_' and '-'.",
            stacklevel=5,
        )
    task = options.get("task", False)
    _require(
        task in (True, False, "required"),
        function,
        'task= takes True, False or "required"',
    )
    annotations = options.get("annotations")
    if isinstance(annotations, Mapping) and annotations.keys() <= {
        *ToolAnnotations.__struct_encode_fields__
    }:
        annotations = msgspec.convert(annotations, ToolAnnotations)
    _require(
        isinstance(annotations, ToolAnnotations | None),
        function,
        "annotations= takes a ToolAnnotations",
    )
    output = Output(function, schema=options.get("output_schema"))
    return Tool(**common, output=output, annotations=annotations, task=task)


def build_prompt(
    function: Function, options: dict[str, Any], binding: Binding | None
) -> Prompt:
    return Prompt(**_common(function, options, PromptOptions, binding))


def build_resource(
    uri: str, function: Function, options: dict[str, Any], binding: Binding | None
) -> Resource:
    _require(
        bool(_URI.fullmatch(uri)),
        function,
        f"{uri!r} is not a URI; write it like 'notes://{{id}}'",
    )
    common = _common(function, options, ResourceOptions, binding)
    ttl, scope = cache_hint(
        label(function),
        options.get("cache_ttl", 0),
        options.get("cache_scope", "private"),
    )
    _require(
        scope == "private" or not common["scopes"],
        function,
        "a resource with scopes= cannot be public",
    )
    mime_type = options.get("mime_type")
    common.update(uri=uri, mime_type=mime_type, cache_ttl=ttl, cache_scope=scope)
    common["listed_mime_type"] = mime_type or default_mime_type(function)

    template = UriTemplate(uri)
    parameters = {
        parameter.name: parameter.required
        for parameter in common["arguments"].parameters
    }
    for name in template.names:
        _require(
            name in parameters, function, f"add a parameter for {{{name}}} in {uri!r}"
        )
    for name, required in parameters.items():
        supplied = name in template.names and name not in template.optional
        _require(
            supplied or not required,
            function,
            f"give {name!r} a default, or put {{{name}}} in {uri!r}",
        )
    return (
        Template(**common, template=template) if template.names else Resource(**common)
    )


def build_method(name: str, function: Function, scopes: Collection[str]) -> Definition:
    _require(
        not _CORE_METHOD.match(name),
        function,
        f"{name!r} is reserved for core methods; rename it",
    )
    return Definition(
        **_common(function, {"name": name, "scopes": scopes}, Options, None)
    )


def build_list(
    id: str, items: Sequence[Any], title: str | None, scopes: Collection[str]
) -> StaticList:
    if not (isinstance(id, str) and id) or not isinstance(items, list | tuple):
        raise DefinitionError(
            f"List {id!r}: give it a non-empty id and a list of items."
        )
    try:
        frozen = tuple(msgspec.json.decode(encode(items)))
    except ResultError as error:
        raise DefinitionError(f"List {id!r}: {error}") from None

    async def read() -> Any:
        return msgspec.json.encode(frozen).decode()

    common = _common(
        read, {"name": id, "title": title, "scopes": scopes}, Options, None
    )
    json = "application/json"
    return StaticList(
        **common, uri=list_uri(id), mime_type=json, listed_mime_type=json, items=frozen
    )


def list_uri(id: str) -> str:
    return "list://" + quote(id, safe="")


def cache_hint(owner: str, ttl: Any, scope: Any) -> tuple[float, CacheScope]:
    if not (
        isinstance(ttl, int | float)
        and 0 <= ttl < 1e12
        and scope in ("private", "public")
    ):
        raise DefinitionError(
            f'{owner}: cache_ttl= takes seconds from 0, cache_scope= "private" or "public".'
        )
    return ttl, scope


def _require(condition: bool, function: Function, fix: str) -> None:
    if not condition:
        raise DefinitionError(f"{label(function)}: {fix}.")


def _common(
    function: Function, options: dict[str, Any], known: type, binding: Binding | None
) -> dict[str, Any]:
    _require(
        callable(function) and not inspect.isclass(function),
        function,
        "decorate a function",
    )
    for option in options.keys() - known.__annotations__.keys():
        _require(
            False,
            function,
            f"unknown option {option}=; choose from {', '.join(known.__annotations__)}",
        )
    name = options.get("name")
    if name is None:
        name = getattr(function, "__name__", "<unnamed>")
    _require(
        isinstance(name, str) and name[:1] not in ("", "<"), function, "give it a name="
    )
    for option in ("title", "description", "mime_type"):
        _require(
            isinstance(options.get(option), str | None),
            function,
            f"{option}= takes a string",
        )
    timeout = options.get("timeout")
    positive = isinstance(timeout, int | float) and timeout > 0
    _require(
        timeout is None or positive,
        function,
        "timeout= takes a positive number of seconds",
    )
    scopes = scope_set(options.get("scopes") or ())
    _require(
        all(map(_SCOPE.fullmatch, scopes)),
        function,
        "a scope is printable ASCII without spaces or quotes",
    )

    arguments = Arguments(
        function, method=binding is not None, schema=options.get("input_schema")
    )
    completers = {}
    for argument, completer in (options.get("complete") or {}).items():
        known_argument = any(
            parameter.name == argument for parameter in arguments.parameters
        )
        _require(
            known_argument,
            function,
            f"complete= names {argument!r}, which is not a parameter",
        )
        completers[argument] = _completer(name, completer, binding)
    return {
        "name": name,
        "function": function,
        "is_async": is_async(function),
        "arguments": arguments,
        "title": options.get("title"),
        "description": options.get("description"),
        "icons": icons_of(function, options.get("icons")),
        "meta": _json_copy(function, "meta", options.get("meta"), dict[str, Any]),
        "scopes": scopes,
        "timeout": timeout,
        "completers": completers,
        "binding": binding,
    }


def _completer(name: str, function: Function, binding: Binding | None) -> Definition:
    is_method = (
        callable(function)
        and next(iter(inspect.signature(function).parameters), None) == "self"
    )
    completer = Definition(
        **_common(function, {"name": name}, Options, binding if is_method else None)
    )
    fits = len(completer.arguments.parameters) in (1, 2)
    _require(
        fits,
        function,
        "a completer takes the text typed so far and, optionally, the arguments chosen",
    )
    return completer


def icons_of(function: Function, icons: Any) -> tuple[dict[str, Any], ...] | None:
    copied = _json_copy(function, "icons", icons, list[str | dict[str, Any]]) or ()
    found = tuple({"src": icon} if isinstance(icon, str) else icon for icon in copied)
    _require(
        all("src" in icon for icon in found),
        function,
        "an icon is a URL, or a dict with 'src'",
    )
    return found or None


def _json_copy(function: Function, option: str, value: Any, shape: Any) -> Any:
    try:
        return None if value is None else msgspec.json.decode(encode(value), type=shape)
    except (ResultError, msgspec.ValidationError) as error:
        raise DefinitionError(
            f"{label(function)}: {option}= must be plain JSON data. {error}"
        ) from None
