"""A flag for each setting that is not a secret."""

import os
from argparse import ArgumentParser, ArgumentTypeError, Namespace, _ArgumentGroup
from collections.abc import Callable, Iterator
from dataclasses import fields, replace
from typing import Any

from arbormcp._auth.variables import PLAIN
from arbormcp._log.sink import parse_level
from arbormcp._server.server import Server
from arbormcp._support.settings import (
    Limits,
    Parser,
    boolean,
    choice,
    integer,
    transports,
)
from arbormcp._transport.config import HTTPConfig

# Flags are named after their variables, but for these.
_NAMES = {"MCP_HTTP_HOST": "--host"}

Setting = tuple[str, Parser[Any], Any]  # the variable, its parser and its default


def _declared(settings: Any) -> Iterator[Setting]:
    """The settings of a dataclass. Secrets are those kept out of its repr."""
    for spec in fields(settings):
        if spec.metadata and spec.repr:
            yield spec.metadata["setting"]


GROUPS: dict[str, list[Setting]] = {
    "server": [
        ("MCP_TRANSPORT", transports, "stdio"),
        ("MCP_BACKEND", choice("asyncio", "trio"), "asyncio"),
        ("MCP_UVLOOP", boolean, True),
        ("MCP_TOOLS", str, None),
        ("MCP_READ_ONLY", boolean, False),
        ("MCP_CONFIRM", choice("destructive", "none"), "none"),
        ("MCP_MAX_RESULT_TOKENS", integer(1), None),
        ("MCP_DEBUG", boolean, False),
        ("MCP_TELEMETRY", boolean, False),
        ("MCP_LOG_LEVEL", parse_level, "info"),
        ("MCP_LOG_FORMAT", choice("text", "json"), "text"),
        ("MCP_LOG_DIR", str, None),
    ],
    "HTTP": [*_declared(HTTPConfig)],
    "sign-in": [(variable, str, None) for variable in PLAIN],
    "limit": [*_declared(Limits)],
}


def add_flags(parser: ArgumentParser) -> None:
    """Each flag stores its text under the name of its variable."""
    for title, settings in GROUPS.items():
        group = parser.add_argument_group(f"{title} settings")
        for one in settings:
            _add_flag(group, *one)


def _add_flag(
    group: _ArgumentGroup, variable: str, parse: Parser[Any], default: Any
) -> None:
    name = variable.removeprefix("MCP_").lower().replace("_", "-")
    flag = _NAMES.get(variable, f"--{name}")
    if parse is boolean:
        switch: dict[str, Any] = {"dest": variable, "action": "store_const"}
        group.add_argument(flag, const="true", help=variable, **switch)
        group.add_argument(f"--no-{name}", const="false", **switch)
        return
    help = variable
    if default:
        help += f" (default: {default})"
    group.add_argument(
        flag, dest=variable, type=checked_by(parse), metavar="X", help=help
    )


def checked_by(parse: Parser[Any]) -> Callable[[str], str]:
    """An argparse type that keeps the text, once `parse` has accepted it."""

    def checked(value: str) -> str:
        try:
            parse(value)
        except ValueError as error:
            raise ArgumentTypeError(f"must be {error}") from None
        return value

    return checked


def given(options: Namespace) -> dict[str, str]:
    """The flags on the command line, by variable."""
    return {
        name: value
        for name, value in vars(options).items()
        if name.isupper() and value is not None
    }


def export(options: Namespace) -> None:
    """Put the flags in the environment, for the target and its child processes."""
    os.environ.update(given(options))


def impose(options: Namespace, server: Server) -> None:
    """Make flags beat the arguments that the target gave its server."""
    flags = given(options)
    blueprint = server._launcher.blueprint
    if "MCP_TELEMETRY" in flags:
        blueprint.telemetry = None
    if "MCP_MAX_RESULT_TOKENS" in flags:
        blueprint.node.max_tokens = None
    if blueprint.limits is not None:
        unset: dict[str, Any] = {
            spec.name: None
            for spec in fields(Limits)
            if spec.metadata["setting"][0] in flags
        }
        blueprint.limits = replace(blueprint.limits, **unset)
