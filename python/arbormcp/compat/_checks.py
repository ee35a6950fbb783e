"""Finds what a ported server does that arbormcp would not honour.

An override that is never called, or middleware that never runs, may be what guards a
tool. Each `in_*` function yields such things, as pairs of what it is and the advice.
Uses of the frameworks' private parts are found in the bytecode of the handlers.
"""

import dis
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import pairwise
from types import CodeType, FunctionType, MethodType
from typing import Any

from arbormcp import Server

from ._context import REFUSED_ATTRIBUTES
from ._dialect import Dialect
from ._refusals import AUTH, FIXED_RULES, HOOKS, PLUGINS, StandIn, advice_about
from ._signatures import underlying

Obstacles = Iterator[tuple[str, str]]

# The constructor's options that are about packaging, or tune what arbormcp does in its
# own way.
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
    "session_state_store": "Drop it, and set MCP_STORE_URL",
    "tasks": "Give each long tool task=True",
    "tool_serializer": "Return the text from the tool",
    "extensions": PLUGINS,
    "providers": PLUGINS,
}
# arbormcp answers these itself, before any middleware.
_UNREACHED_HOOKS = (
    "on_initialize",
    "on_discover",
    "on_notification",
    "check_resource_access",
)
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

_HOOK = re.compile(
    "(?=.*(tool|prompt|resource|complete|middleware|handlers|component))"
    "_((mcp|lowlevel|handle|on|list|call|read|dispatch)_|setup_handlers|tool_input"
    "|get_(tool|prompt|resource)|(run|apply)_middleware|should_enable"
    "|(check|lookup)_resource)"
)
_ATTRIBUTE = re.compile(
    "_((mcp|lowlevel)_server|(tool|resource|prompt|session)_manager|token_verifier"
    "|(local|auth_server)_provider|(custom_starlette|additional_http)_routes"
    "|lifespan|mounted_servers|docket)"
)


def overrides(server: object, *names: str) -> bool:
    """Whether the user's subclass, or the instance, replaces one of these methods."""
    return not _own_names(server).isdisjoint(names)


def in_options(options: dict[str, Any]) -> Obstacles:
    """Of the constructor's options that nothing took, those that matter."""
    for option, value in options.items():
        if option in _WITHOUT_EFFECT or value is False or value in ([], (), {}):
            continue
        advice = _REFUSED.get(option, "Leave it out")
        if isinstance(value, list | tuple) and isinstance(value[0], StandIn):
            advice = advice_about(value[0])
        yield f"{option}=", advice


def in_overrides(server: object) -> Obstacles:
    """The overridden methods that arbormcp would never call."""
    for name in sorted(_own_names(server)):
        if is_private(name):
            yield f"Overriding the private {name}", instead_of(name)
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
            for hook in _UNREACHED_HOOKS:
                if hasattr(middleware, hook):
                    yield f"{name}.{hook}()", "Check each request in on_request()"


def in_handlers(handlers: Iterable[Any]) -> Obstacles:
    """The private parts that handlers use, also through the functions they name."""
    for function in reached_from(map(underlying, handlers)):
        for what, advice in used_by(function):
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


def is_private(name: str) -> bool:
    """Whether `name` is such a part of the frameworks' servers."""
    return bool(_ATTRIBUTE.fullmatch(name) or _HOOK.match(name))


def instead_of(name: str) -> str:
    """The arbormcp way."""
    if "auth" in name or "token" in name:
        return AUTH
    if name.endswith(("_manager", "_provider")):
        return "Use list_tools(), remove_tool() and their kin, or set MCP_TOOLS"
    if name.endswith("_server"):
        return "Give version= to the constructor, and wrap calls with @mcp.middleware"
    return HOOKS


def used_by(function: Any, *, has_context: bool = False) -> Iterator[tuple[str, str]]:
    """Each part that the function's code uses and cannot have, with the advice."""
    for code in _nested(getattr(function, "__code__", None)):
        if not any(map(_is_refused, code.co_names)):
            continue
        variables = _variables(function)
        servers = [name for name in variables if isinstance(variables[name], Server)]
        servers += ["fastmcp", "mcp_server"]  # as in ctx.fastmcp
        for holder, use in pairwise(dis.get_instructions(code)):
            if use.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
                continue
            name = use.argval
            if holder.argval in servers and is_private(name):
                yield f"the private {name}", instead_of(name)
            is_context = has_context or holder.argval in ("ctx", "context")
            if is_context and name in REFUSED_ATTRIBUTES:
                yield f"ctx.{name}", REFUSED_ATTRIBUTES[name]


def reached_from(handlers: Iterable[Any]) -> Iterator[FunctionType]:
    """The functions, those that they name, and so on. Each comes once."""
    waiting, seen = list(handlers), set()
    while waiting:
        function = waiting.pop()
        if type(function) is MethodType:
            function = function.__func__
        if type(function) is not FunctionType or function in seen:
            continue
        seen.add(function)
        waiting.append(vars(function).get("__wrapped__"))
        if not str(function.__module__).startswith("arbormcp."):
            yield function
            waiting += _variables(function).values()


def _is_refused(name: str) -> bool:
    return name in REFUSED_ATTRIBUTES or is_private(name)


def _variables(function: FunctionType) -> dict[str, Any]:
    """The outer and global variables that a function names, and that are set."""
    names = {name for code in _nested(function.__code__) for name in code.co_names}
    module = function.__globals__
    variables = {name: module[name] for name in sorted(names) if name in module}
    cells = function.__closure__ or ()
    for name, cell in zip(function.__code__.co_freevars, cells, strict=True):
        with suppress(ValueError):
            variables[name] = cell.cell_contents
    return variables


def _nested(code: Any) -> Iterator[CodeType]:
    if isinstance(code, CodeType):
        yield code
        for constant in code.co_consts:
            yield from _nested(constant)
