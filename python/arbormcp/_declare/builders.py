"""Checks a function and its options, and builds its definition."""

import inspect
import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import msgspec

from arbormcp._schema.signatures import signature_of
from arbormcp._schema.writer import encode_untyped
from arbormcp._support.callables import Function, is_async, label
from arbormcp._wire.errors import DefinitionError, ResultError

from .arguments import Arguments
from .definitions import (
    Binding,
    Completer,
    Definition,
    Method,
    Prompt,
    Resource,
    StaticList,
    Template,
    Tool,
)
from .options import (
    Options,
    PromptOptions,
    ResourceOptions,
    ToolOptions,
    aliases_of,
    cache_hint,
    confirm_of,
    flag_of,
    icons_of,
    json_copy,
    max_tokens_of,
    once_of,
    refuse_unknown,
    require,
    resource_annotations,
    scopes_of,
    tags_of,
    task_of,
    text_option,
    timeout_of,
    tool_annotations,
    visible_of,
)
from .results import Output
from .returns import Returned, writer_of
from .uris import SCHEME

if TYPE_CHECKING:
    from .uri_template import UriTemplate

PORTABLE_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_CORE_METHOD = (
    r"initialize$|ping$|lists\.(list|get)$|rpc\."
    r"|(completion|elicitation|logging|notifications|prompts|resources|roots"
    r"|sampling|server|subscriptions|tasks|tools)/"
)
_JSON = "application/json"


def build_tool(
    function: Function, options: dict[str, Any], binding: Binding | None
) -> Tool:
    """The definition of a tool. With a `binding`, the function is a method."""
    owner = label(function)
    common = _common(function, options, ToolOptions, binding)
    if not PORTABLE_NAME.fullmatch(common["name"]):
        warnings.warn(
            f"Some hosts refuse the tool name {common['name']!r}. "
            "Use 1 to 64 letters, digits, '_' and '-'.",
            stacklevel=5,
        )
    if "app" in options or "visibility" in options:
        from .app_links import with_page

        common["meta"] = with_page(owner, common["meta"], options)

    return Tool(
        **common,
        annotations=tool_annotations(owner, options.get("annotations")),
        output=_output(function, options),
        task=task_of(owner, options.get("task", False)),
        durable=flag_of(owner, "durable", options.get("durable", False)),
        once=once_of(owner, options.get("once")),
        max_tokens=max_tokens_of(owner, options.get("max_tokens")),
        confirm=confirm_of(owner, options.get("confirm")),
        aliases=aliases_of(owner, options.get("aliases", ())),
        pinned=flag_of(owner, "pinned", options.get("pinned", False)),
        app=options.get("app"),
    )


def _output(function: Function, options: Mapping[str, Any]) -> Output:
    schema = options.get("output_schema")
    if options.get("validate", True):
        return Output(function, schema=schema)
    from .unchecked import UncheckedOutput

    return UncheckedOutput(json_copy(label(function), "output_schema", schema, dict))


def build_prompt(
    function: Function, options: dict[str, Any], binding: Binding | None
) -> Prompt:
    """The definition of a prompt."""
    return Prompt(**_common(function, options, PromptOptions, binding, any_names=True))


def build_resource(
    uri: str, function: Function, options: dict[str, Any], binding: Binding | None
) -> Resource:
    """The definition of a resource, or of a template if `uri` has variables."""
    from .uri_template import UriTemplate

    owner = label(function)
    fix = f"{uri!r} is not a URI; write it like 'notes://{{id}}'"
    require(SCHEME.match(uri) or options.get("validate") is False, owner, fix)
    escaped = re.sub(r"\s", lambda space: quote(space[0]), uri)
    require(uri == escaped, owner, f"a URI holds no spaces; write {escaped!r}")
    template = UriTemplate(uri)

    common = _common(
        function,
        options,
        ResourceOptions,
        binding,
        variables=template.names,
        any_names=not template.names,
    )
    arguments: Arguments = common["arguments"]
    _check_variables(owner, template, arguments)
    ttl, scope = cache_hint(
        owner, options.get("cache_ttl", 0), options.get("cache_scope", "private")
    )
    if scope == "public":
        require(not common["scopes"], owner, "a resource with scopes= cannot be public")
    mime_type = text_option(owner, options, "mime_type")
    common.update(
        uri=uri,
        shares_meta=options.get("validate", True),
        writer=writer_of(function),
        mime_type=mime_type,
        listed_mime_type=mime_type or Returned(function).mime_type(),
        annotations=resource_annotations(owner, options.get("annotations")),
        cache_ttl=ttl,
        cache_scope=scope,
    )
    lister = options.get("list")
    if not template.names:
        fix = "list= is for a URI with variables; one without is listed already"
        require(lister is None, owner, fix)
        return Resource(**common)
    if lister is not None:
        common["lister"] = _lister(common["name"], lister, binding)
    defaulted = {one.name for one in arguments.parameters if not one.required}
    template = UriTemplate(uri, defaulted, arguments.list_names())
    return Template(**common, template=template)


def build_method(name: str, function: Function, scopes: Collection[str]) -> Method:
    """The definition of a custom JSON-RPC method."""
    fix = f"{name!r} is reserved for core methods; rename it"
    require(not re.match(_CORE_METHOD, name), label(function), fix)
    options = {"name": name, "scopes": scopes}
    return Method(
        **_common(function, options, Options, None), writer=writer_of(function)
    )


def build_list(
    id: str, items: Sequence[Any], title: str | None, scopes: Collection[str]
) -> StaticList:
    """The definition of a static list, which holds a copy of `items`."""
    owner = f"List {id!r}"
    fits = isinstance(id, str) and id and isinstance(items, list | tuple)
    require(fits, owner, "give it a non-empty id and a list of items")
    try:
        frozen = tuple(msgspec.json.decode(encode_untyped(items)))
    except ResultError as error:
        raise DefinitionError(f"{owner}: {error}") from None

    async def read() -> Any:
        return msgspec.json.encode(frozen).decode()

    options = {"name": id, "title": title, "scopes": scopes}
    return StaticList(
        **_common(read, options, Options, None),
        uri=list_uri(id),
        mime_type=_JSON,
        listed_mime_type=_JSON,
        items=frozen,
    )


def list_uri(id: str) -> str:
    """Where a static list is served as a resource."""
    return "list://" + quote(id, safe="")


def _common(
    function: Function,
    options: Mapping[str, Any],
    known: type,
    binding: Binding | None,
    **reading: Any,
) -> dict[str, Any]:
    """The fields that every definition has. `reading` goes to `Arguments`."""
    owner = label(function)
    is_function = callable(function) and not inspect.isclass(function)
    require(is_function, owner, "decorate a function")
    refuse_unknown(owner, options, known)
    name = options.get("name")
    if name is None:
        name = getattr(function, "__name__", "<unnamed>")
    is_named = isinstance(name, str) and name and not name.startswith("<")
    require(is_named, owner, "give it a name=")

    fields = {
        "name": name,
        "function": function,
        "is_async": is_async(function),
        "title": text_option(owner, options, "title"),
        "description": text_option(owner, options, "description"),
        "icons": icons_of(function, options.get("icons")),
        "meta": json_copy(owner, "meta", options.get("meta"), dict[str, Any]),
        "scopes": scopes_of(owner, options.get("scopes")),
        "timeout": timeout_of(owner, options.get("timeout")),
        "tags": tags_of(owner, options.get("tags")),
        "visible": visible_of(owner, options.get("visible")),
        "binding": binding,
    }

    validate = flag_of(owner, "validate", options.get("validate", True))
    schema = options.get("input_schema")
    reader = Arguments
    if not validate:
        from .unchecked import UncheckedArguments

        reader = UncheckedArguments
        schema = json_copy(owner, "input_schema", schema, dict)
    arguments = reader(function, method=binding is not None, schema=schema, **reading)
    completers = {}
    for argument, completer in (options.get("complete") or {}).items():
        names = [parameter.name for parameter in arguments.parameters]
        fix = f"complete= names {argument!r}, which is not a parameter"
        require(argument in names, owner, fix)
        # With the tags, so that middleware which guards by them guards it too.
        built = _completer(name, completer, binding)
        completers[argument] = msgspec.structs.replace(built, tags=fields["tags"])
    return fields | {"arguments": arguments, "completers": completers}


def _check_variables(owner: str, template: "UriTemplate", arguments: Arguments) -> None:
    """Each variable needs a parameter, and each required parameter a value."""
    uri = template.text
    required = {one.name: one.required for one in arguments.parameters}
    for name in template.names:
        require(name in required, owner, f"add a parameter for {{{name}}} in {uri!r}")
    for name in required:
        always_given = name in template.names and name not in template.optional
        fix = f"give {name!r} a default, or put {{{name}}} in {uri!r}"
        require(always_given or not required[name], owner, fix)


def _helper(
    name: str, function: Function, binding: Binding | None, **reading: Any
) -> dict[str, Any]:
    """The fields of a completer or a lister, which may be a method or a function."""
    if callable(function):
        first = next(iter(signature_of(function).parameters), None)
        if first != "self":
            binding = None
    return _common(function, {"name": name}, Options, binding, **reading)


def _completer(name: str, function: Function, binding: Binding | None) -> Completer:
    completer = Completer(**_helper(name, function, binding))
    require(
        len(completer.arguments.parameters) in (1, 2),
        label(function),
        "a completer takes the text typed so far and, optionally, the arguments chosen",
    )
    return completer


def _lister(name: str, function: Function, binding: Binding | None) -> Definition:
    require(callable(function), name, "list= takes a function that gives the URIs")
    fields = _helper(name, function, binding, may_yield=True)
    for parameter, schema in fields["arguments"].schema.get("properties", {}).items():
        fix = "a list= function takes only the Context, dependencies and `after`"
        require(parameter == "after", label(function), fix)
        fix = "`after` is the last URI listed; annotate it `str | None`"
        require("string" in schema.get("type", "string"), label(function), fix)
    return Definition(**fields)
