"""The options that decorators take, and the check of each one's value.

A check returns the value as definitions hold it. It raises DefinitionError, naming
`owner` and the fix.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Annotated, Any, Literal, TypedDict

import msgspec

from arbormcp._schema.encoding import encode
from arbormcp._schema.signatures import can_take
from arbormcp._support.callables import Function, is_async, label
from arbormcp._support.settings import LONGEST_SECONDS
from arbormcp._wire.errors import DefinitionError, ResultError
from arbormcp._wire.listings import ToolAnnotations
from arbormcp._wire.principal import scope_set

from .definitions import CacheScope

MAX_CACHE_TTL = 1e12
DEFAULT_ONCE = 600.0

# RFC 6749, which keeps a scope safe inside a header.
_SCOPE = r"[!#-\[\]-~]+"
# A tag is named in a comma-separated setting.
_TAG = r"[^\s,]([^,]*[^\s,])?"
_ICON_SOURCE = r"(?is)https?://[^\s/]\S*|data:image/[^,]+,.+"


class Options(TypedDict, total=False):
    """What every definition takes."""

    name: str
    title: str
    description: str
    icons: Sequence[str | Mapping[str, Any]]
    meta: Mapping[str, Any]
    scopes: Collection[str]
    timeout: float
    tags: Collection[str]
    visible: Callable[[Any], bool]
    validate: bool


class ToolOptions(Options, total=False):
    """What `tool` takes."""

    aliases: Collection[str]
    """Former names. Middleware sees the present one, and `MCP_TOOLS` matches any."""
    annotations: ToolAnnotations
    input_schema: dict[str, Any]
    output_schema: dict[str, Any]
    task: bool | Literal["required"]
    durable: bool
    once: bool | float
    max_tokens: int
    confirm: bool | str
    pinned: bool
    app: str
    visibility: Collection[Literal["model", "app"]]


class MountedToolOptions(TypedDict, total=False):
    """What `mount` takes for each pattern in `tools=`."""

    name: str
    aliases: Collection[str]
    title: str
    description: str
    annotations: ToolAnnotations | Mapping[str, Any]
    scopes: Collection[str]
    tags: Collection[str]
    confirm: bool | str
    timeout: float
    max_tokens: int
    task: bool | Literal["required"]
    once: bool | float
    arguments: Mapping[str, Any]


class PromptOptions(Options, total=False):
    """What `prompt` takes."""

    complete: Mapping[str, Function]
    input_schema: dict[str, Any]


class ResourceOptions(Options, total=False):
    """What `resource` takes."""

    complete: Mapping[str, Function]
    mime_type: str
    cache_ttl: float
    cache_scope: CacheScope
    annotations: Mapping[str, Any]
    list: Function


class _Icon(msgspec.Struct, forbid_unknown_fields=True, rename="camel"):
    src: str
    mime_type: Annotated[str, msgspec.Meta(pattern="^image/")] | None = None
    sizes: list[Annotated[str, msgspec.Meta(pattern=r"^(\d+x\d+|any)$")]] | None = None
    theme: Literal["light", "dark"] | None = None


class _ResourceHints(msgspec.Struct, rename="camel"):
    audience: list[Literal["user", "assistant"]] | None = None
    priority: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None
    last_modified: str | None = None


def require(condition: object, owner: str, fix: str) -> None:
    """Raise DefinitionError unless `condition` holds."""
    if not condition:
        raise DefinitionError(f"{owner}: {fix}.")


def refuse_unknown(owner: str, options: Mapping[str, Any], known: type) -> None:
    """Refuse an option that the TypedDict `known` lacks."""
    names = known.__annotations__
    for option in options:
        if option not in names:
            raise DefinitionError(
                f"{owner}: unknown option {option}=; choose from {', '.join(names)}."
            )


def text_option(owner: str, options: Mapping[str, Any], name: str) -> str | None:
    """An option that is a string, if it is given."""
    value: str | None = options.get(name)
    require(isinstance(value, str | None), owner, f"{name}= takes a string")
    return value


def flag_of(owner: str, option: str, value: Any) -> bool:
    """An option that is on or off. Text is refused, since "no" would count as true."""
    require(isinstance(value, bool), owner, f"{option}= takes True or False")
    return bool(value)


def timeout_of(owner: str, timeout: Any) -> float | None:
    """`timeout=`."""
    if timeout is None:
        return None
    if isinstance(timeout, int | float) and timeout is not True and timeout > 0:
        return timeout
    raise DefinitionError(f"{owner}: timeout= takes a positive number of seconds.")


def scopes_of(owner: str, scopes: Any) -> frozenset[str]:
    """`scopes=`."""
    found = scope_set(scopes or ())
    printable = all(re.fullmatch(_SCOPE, scope) for scope in found)
    require(printable, owner, "a scope is printable ASCII without spaces or quotes")
    return found


def tags_of(owner: str, tags: Any) -> frozenset[str]:
    """`tags=`. A string is one tag, and never a collection of letters."""
    if tags is None:
        return frozenset()
    if isinstance(tags, str):
        tags = [tags]
    fix = "tags= takes strings, without commas or spaces at either end"
    require(isinstance(tags, Collection), owner, fix)
    for tag in tags:
        require(isinstance(tag, str) and re.fullmatch(_TAG, tag), owner, fix)
    return frozenset(tags)


def aliases_of(owner: str, aliases: Any) -> tuple[str, ...]:
    """`aliases=`. A string is one name."""
    if isinstance(aliases, str):
        aliases = [aliases]
    fix = "aliases= takes the names that the tool has had"
    require(isinstance(aliases, Collection), owner, fix)
    require(all(isinstance(name, str) and name for name in aliases), owner, fix)
    return tuple(sorted(set(aliases)))


def confirm_of(owner: str, confirm: Any) -> Any:
    """`confirm=`."""
    fix = "confirm= takes True, False or the question to ask"
    require(isinstance(confirm, bool | str | None) and confirm != "", owner, fix)
    return confirm


def task_of(owner: str, task: Any) -> Any:
    """`task=`."""
    fix = 'task= takes True, False or "required"'
    require(task in (True, False, "required"), owner, fix)
    return task


def once_of(owner: str, once: Any) -> float:
    """`once=`, in seconds. 0 is off."""
    if isinstance(once, bool | None):
        return DEFAULT_ONCE if once else 0
    is_positive = isinstance(once, int | float) and once > 0
    require(
        is_positive, owner, "once= takes True, False or a positive number of seconds"
    )
    return float(min(once, LONGEST_SECONDS))


def visible_of(owner: str, visible: Any) -> Any:
    """`visible=`."""
    if visible is not None:
        # A coroutine is true, so an async one would show everything to everyone.
        is_plain = callable(visible) and not is_async(visible)
        fix = "visible= takes a plain function of the Context, such as a lambda"
        require(is_plain and can_take(visible, 1), owner, fix)
    return visible


def max_tokens_of(owner: str, max_tokens: Any) -> int | None:
    """`max_tokens=`."""
    if max_tokens is None:
        return None
    if type(max_tokens) is int and max_tokens > 0:
        return max_tokens
    raise DefinitionError(f"{owner}: max_tokens= takes a positive whole number.")


def cache_hint(owner: str, ttl: Any, scope: Any) -> tuple[float, CacheScope]:
    """`cache_ttl=` and `cache_scope=`."""
    in_range = isinstance(ttl, int | float) and 0 <= ttl < MAX_CACHE_TTL
    require(
        in_range and scope in ("private", "public"),
        owner,
        'cache_ttl= takes seconds from 0, cache_scope= "private" or "public"',
    )
    return ttl, scope


def tool_annotations(owner: str, annotations: Any) -> ToolAnnotations | None:
    """A tool's `annotations=`: a ToolAnnotations, or a dict with its wire names."""
    if annotations is None:
        return None
    if isinstance(annotations, ToolAnnotations):
        # Its constructor checks nothing, and "no" would make a tool read-only.
        for name, hint in msgspec.structs.asdict(annotations).items():
            if name.endswith("_hint") and hint is not None:
                flag_of(owner, name, hint)
        return annotations
    wire_names = set(ToolAnnotations.__struct_encode_fields__)
    fits = isinstance(annotations, Mapping) and annotations.keys() <= wire_names
    require(fits, owner, "annotations= takes a ToolAnnotations")
    try:
        return msgspec.convert(annotations, ToolAnnotations)
    except msgspec.ValidationError as error:
        raise DefinitionError(f"{owner}: annotations= is invalid. {error}") from None


def resource_annotations(owner: str, annotations: Any) -> dict[str, Any] | None:
    """A resource's `annotations=`: `audience`, `priority` and `lastModified`."""
    copied = json_copy(owner, "annotations", annotations, dict[str, Any])
    return _conforming(owner, "annotations", copied or {}, _ResourceHints) or None


def icons_of(function: object, icons: Any) -> tuple[dict[str, Any], ...] | None:
    """`icons=`. Clients must reject any source but a web address or inline data."""
    owner = label(function)
    found = []
    for icon in json_copy(owner, "icons", icons, list[str | dict[str, Any]]) or ():
        if isinstance(icon, str):
            icon = {"src": icon}
        require("src" in icon, owner, "an icon is a URL, or a dict with 'src'")
        found.append(_conforming(owner, "icons", icon, _Icon))
        require(
            re.fullmatch(_ICON_SOURCE, icon["src"]),
            owner,
            "an icon's source is an https:// or http:// URL, or a data:image/ URI",
        )
    return tuple(found) or None


def json_copy(owner: str, option: str, value: Any, shape: Any) -> Any:
    """A copy, so that the author's later changes do not reach the listings."""
    if value is None:
        return None
    try:
        return msgspec.json.decode(encode(value), type=shape)
    except (ResultError, msgspec.ValidationError) as error:
        raise DefinitionError(
            f"{owner}: {option}= must be plain JSON data. {error}"
        ) from None


def _conforming(
    owner: str, option: str, fields: dict[str, Any], shape: type[msgspec.Struct]
) -> dict[str, Any]:
    """The fields that are set: the protocol has no null for the others."""
    try:
        msgspec.convert(fields, shape)
    except msgspec.ValidationError as error:
        keys = ", ".join(shape.__struct_encode_fields__)
        raise DefinitionError(
            f"{owner}: {option}= is invalid. {error}. The keys are {keys}."
        ) from None
    return {key: value for key, value in fields.items() if value is not None}
