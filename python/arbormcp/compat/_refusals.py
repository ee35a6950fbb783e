"""What cannot be honoured: the refusal, the advice, and stand-ins for such names."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NoReturn

from arbormcp import DefinitionError

AUTH = (
    "Authenticate with MCP_API_KEY or MCP_OAUTH_ISSUER, or give run(http=...) an "
    "HTTPConfig with a Login or another auth. Guard a tool with scopes="
)
SSE = 'Use transport="streamable-http"'
FIXED_RULES = (
    "arbormcp's templates never match a path that climbs or is absolute. "
    "Take such a value as a tool's argument"
)
HOOKS = "Use @mcp.middleware to wrap calls and listings, or visible= to hide a tool"
QUESTIONS = "Ask with ctx.elicit(), which serves clients of every revision"
PLUGINS = "Write an arbormcp.Plugin, and add it with mcp.use()"
APPS = 'Declare the page with mcp.app("ui://...", html), and give the tool that app='
LOW_LEVEL = "The low-level API has no front here. Declare tools on an arbormcp.Server"
GENERAL = "See docs/migrating.md for the arbormcp way"

# The first pattern that matches a name, or its module, has the advice.
_ADVICE = {
    r"[Aa]uth|Token|Verifier|Registration|Revocation|require_scopes|restrict_tag": AUTH,
    r"sse|Sse|SSE": SSE,
    r"EventStore|event_store": "Drop it: a call that must outlive its stream is a task",
    r"[Pp]roxy": "Use mcp.mount(arbormcp.Remote(URL or command))",
    r"openapi|OpenAPI|RouteMap|MCPType": "Mount arbormcp.Server.from_openapi(...)",
    r"Client": "Call servers with arbormcp.client, and test with arbormcp.testing",
    r"[Ss]earch|CodeMode": "Give the constructor tool_search=True",
    r"[Ss]kill": "Serve the folder with mcp.skills(path)",
    r"[Aa]pps?\b|AppConfig|Csp|CSP": APPS,
    r"[Tt]ask|Docket|Progress": "Give the tool task=True; use ctx.report_progress()",
    r"RateLimit": "Set MCP_CALLS_PER_MINUTE",
    r"Middleware|middleware|[Tt]ransform": HOOKS,
    r"RequestState": "Set MCP_STATE_KEY",
    r"Extension|Binding|Provider": PLUGINS,
    r"lowlevel|stdio|streamable_http|\bServer$": LOW_LEVEL,
    r"InitializationOptions|NotificationOptions": LOW_LEVEL,
}

_collected: list[str] | None = None


class Unsupported(DefinitionError):
    """The server uses what arbormcp cannot honour. The text says what to do."""


def unsupported(what: str, instead: str) -> Unsupported:
    """The error for `what`."""
    return Unsupported(f"{what} is not supported by arbormcp.compat. {instead}.")


def refuse(error: Unsupported) -> None:
    """Raise `error`, unless `check` is collecting the refusals."""
    if _collected is None:
        raise error
    if str(error) not in _collected:
        _collected.append(str(error))


@contextmanager
def collecting() -> Iterator[list[str]]:
    """Go on after each refusal, so that all of them can be listed at once."""
    global _collected
    _collected = []
    try:
        yield _collected
    finally:
        _collected = None


def advice_for(name: str) -> str | None:
    """The arbormcp way for a name of the other frameworks, if there is a known one."""
    for pattern, advice in _ADVICE.items():
        if re.search(pattern, name):
            return advice
    return None


def advice_about(value: object) -> str:
    """The arbormcp way for an object that was handed to a server."""
    return advice_for(getattr(type(value), "_origin", type(value).__name__)) or GENERAL


class _StandInType(type):
    _origin: str

    def __getattr__(cls, name: str) -> NoReturn:
        _refuse_attribute(cls._origin, name)


class StandIn(metaclass=_StandInType):
    """Can be imported, subclassed and built, as servers do for options left off.

    Using it in any other way, or handing it to a server, is refused.
    """

    _origin = ""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        vars(self).update(kwargs)

    def __class_getitem__(cls, item: Any) -> Any:
        return cls

    def __getattr__(self, name: str) -> NoReturn:
        _refuse_attribute(self._origin, name)


@cache
def stand_in(origin: str) -> Any:
    """A class or a function in place of the dotted name `origin`."""
    name = origin.rpartition(".")[2]
    if name.endswith("Error"):
        return type(name, (Exception,), {})
    if name[0].isupper():
        return _StandInType(name, (StandIn,), {"_origin": origin})

    def function(*args: Any, **kwargs: Any) -> NoReturn:
        raise unsupported(f"{origin}()", advice_for(origin) or GENERAL)

    function.__name__ = function.__qualname__ = name
    return function


def _refuse_attribute(origin: str, name: str) -> NoReturn:
    # Python and pydantic probe for private names, and expect to be told no.
    if name.startswith("_"):
        raise AttributeError(name)
    raise unsupported(origin, advice_for(origin) or GENERAL)
