"""The frameworks' private parts, and finding the code that would use them."""

import dis
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import pairwise
from types import CodeType, FunctionType, MethodType
from typing import Any

from arbormcp import Server

from ._context import REFUSED_ATTRIBUTES
from ._refusals import AUTH, HOOKS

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
