"""The frameworks' private parts, which would never be called or consulted here."""

import dis
import inspect
import re
from collections.abc import Iterator
from itertools import pairwise
from types import CodeType
from typing import Any

from arbormcp import Server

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


def used_by(function: Any, code: CodeType) -> Iterator[str]:
    """Those that `code`, a part of `function`, takes from a server."""
    if not any(map(is_private, code.co_names)):
        return
    try:
        outer = inspect.getclosurevars(function).nonlocals
    except ValueError:  # it uses a variable that is not set yet
        outer = {}
    variables = {**function.__globals__, **outer}
    servers = [name for name in variables if isinstance(variables[name], Server)]
    servers += ["fastmcp", "mcp_server"]  # as in ctx.fastmcp
    for holder, use in pairwise(dis.get_instructions(code)):
        is_attribute = use.opname in ("LOAD_ATTR", "LOAD_METHOD")
        if is_attribute and holder.argval in servers and is_private(use.argval):
            yield use.argval
