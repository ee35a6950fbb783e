"""Finds what a ported server has done that arbormcp would not honour.

An override that is never called, or middleware that never runs, may be what guards a
tool. Each function here yields such things, as pairs of what it is and the advice.
"""

import os
from collections.abc import Iterable, Iterator
from typing import Any

from . import _private as private
from ._dialect import Dialect
from ._middleware import UNREACHED_HOOKS
from ._refusals import AUTH, HOOKS, StandIn, advice_about
from ._signatures import underlying

Obstacles = Iterator[tuple[str, str]]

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


def overrides(server: object, *names: str) -> bool:
    """Whether the user's subclass, or the instance, replaces one of these methods."""
    return not _own_names(server).isdisjoint(names)


def in_overrides(server: object) -> Obstacles:
    """The overridden methods that arbormcp would never call."""
    for name in sorted(_own_names(server)):
        if private.is_private(name):
            yield f"Overriding the private {name}", private.instead_of(name)
        elif name in _UNCALLED:
            yield f"Overriding {name}()", HOOKS


def in_middleware(chain: Iterable[Any], dialect: Dialect) -> Obstacles:
    """The middleware, and the hooks of it, that arbormcp would never run."""
    for middleware in chain:
        name = type(middleware).__name__
        if isinstance(middleware, StandIn):
            yield name, advice_about(middleware)
        elif dialect.is_sdk:
            yield "The SDK's middleware", HOOKS
        elif type(middleware).__module__.startswith("fastmcp."):
            yield f"FastMCP's own {name}", HOOKS
        else:
            for hook in UNREACHED_HOOKS:
                if hasattr(middleware, hook):
                    yield f"{name}.{hook}()", "Check each request in on_request()"


def in_handlers(handlers: Iterable[Any]) -> Obstacles:
    """The private parts that handlers use, also through the functions they name."""
    for function in private.reached_from(map(underlying, handlers)):
        for what, advice in private.used_by(function):
            yield f"{function.__name__}: {what}", advice


def in_environment(dialect: Dialect) -> Obstacles:
    """The framework's variables that restrict a server, and that arbormcp ignores."""
    if dialect.has_guarding_variables:
        for variable in _GUARDING_VARIABLES.keys() & os.environ.keys():
            yield variable, _GUARDING_VARIABLES[variable]


def _own_names(server: object) -> set[str]:
    classes = type(server).__mro__
    own = [cls for cls in classes if not cls.__module__.startswith("arbormcp.")]
    return {name for holder in (server, *own) for name in vars(holder)}
