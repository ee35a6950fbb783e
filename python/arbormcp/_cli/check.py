"""`arbormcp check`."""

import re
import sys
import warnings
from argparse import Namespace
from collections.abc import Iterator
from contextlib import redirect_stdout
from typing import Any

from arbormcp._declare.builders import PORTABLE_NAME
from arbormcp._declare.definitions import Tool
from arbormcp._lifecycle.parts import Use, in_starting_order
from arbormcp._server.server import Server, _plan
from arbormcp._support.settings import setting

from . import flags
from .targets import load
from .terminal import note, one_line

MAX_TOOLS = 128

_PORTABLE_PARAMETER = re.compile(r"[A-Za-z0-9_.-]{1,64}")


def main(options: Namespace) -> int:
    flags.export(options)
    with redirect_stdout(sys.stderr), warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", "Some hosts refuse"
        )  # said below, with the rest
        server = load(options.target)
    flags.impose(options, server)
    plugins = [
        part for part in in_starting_order(server._node) if isinstance(part, Use)
    ]
    for plugin in plugins:
        plugin.checked_config()
    _check_settings(server)

    registry = server._node.registry
    doubts = [
        f"tool {name!r}: {doubt}"
        for name, tool in registry.tools.items()
        for doubt in _doubts(tool)
    ]
    if len(registry.tools) > MAX_TOOLS:
        doubts.append(f"Some hosts take at most {MAX_TOOLS} tools. Split the server.")
    if not (registry.all() or server._node.parts):
        doubts.append("The server declares nothing.")
    for doubt in doubts:
        note("warning: " + one_line(doubt))
    counts = {
        "tool": len(registry.tools),
        "resource": len(registry.resources) + len(registry.templates),
        "prompt": len(registry.prompts),
        "warning": len(doubts),
    }
    summary = ", ".join(
        f"{count} {noun}{'s' * (count != 1)}" for noun, count in counts.items()
    )
    print(one_line(f"{server.name} {server.version}: {summary}."))
    if plugins:
        print("Plugins were not started; `arbormcp list` shows what they add.")
    return int(options.strict and bool(doubts))


def _check_settings(server: Server) -> None:
    chosen = {
        variable: setting(variable, *rest) for variable, *rest in flags.GROUPS["server"]
    }
    http = _plan(None, None, None, None, False).http
    server._launcher.build_engine(http.workers if http else 1)
    if http is not None:
        from arbormcp._transport.hosts.hosts import check_host
        from arbormcp._transport.hosts.listener import _check_tls

        check_host(http, asyncio=chosen["MCP_BACKEND"] == "asyncio")
        _check_tls(http)
        server.http_app(http)


def _doubts(tool: Tool) -> Iterator[str]:
    schema = tool.arguments.schema
    if not PORTABLE_NAME.fullmatch(tool.name):
        yield "Some hosts refuse this name. Use 1 to 64 letters, digits, '_' and '-'."
    if not (tool.description or tool.arguments.summary):
        yield "It has no description, which models choose by and some hosts require. Write a docstring."
    if "properties" not in schema:
        yield 'Some hosts refuse an input schema without "properties". Add it, even if empty.'
    for keyword in sorted(schema.keys() & {"anyOf", "oneOf", "allOf"}):
        yield f'Some hosts refuse "{keyword}" at the root of an input schema. Move it into a property.'
    for name, parameter in schema.get("properties", {}).items():
        if not _PORTABLE_PARAMETER.fullmatch(name):
            yield f"Some hosts refuse the parameter name {name!r}. Use A-Z, a-z, 0-9, '_', '.' and '-'."
        for feature in dict.fromkeys(_unportable(parameter)):
            yield f"Some hosts refuse {feature}, as in the parameter {name!r}."


def _unportable(schema: Any) -> Iterator[str]:
    if not isinstance(schema, dict):
        yield "true or false in place of a schema"
        return
    if "$ref" in schema:
        yield 'a "$ref" (which a recursive type needs)'
    if schema.get("type") == "array" and "items" not in schema:
        yield 'an array without "items"'
    inner = [
        *schema.get("properties", {}).values(),
        *schema.get("anyOf", ()),
        *schema.get("oneOf", ()),
    ]
    inner += [
        *schema.get("allOf", ()),
        *([schema["items"]] if schema.get("items") else ()),
    ]
    for member in inner:
        yield from _unportable(member)
