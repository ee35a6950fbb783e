"""A flag for each setting that is not a secret."""

import os
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator
from dataclasses import fields, replace
from functools import partial
from typing import Any

from arbormcp._server.server import Server
from arbormcp._support.settings import Limits, Parser, boolean, choice, transports
from arbormcp._transport.config import HTTPConfig

# Flags are named after their variables, but for these.
_NAMES = {"MCP_HTTP_HOST": "--host"}

Setting = tuple[str, Parser[Any], Any]  # the variable, its parser and its default


def _declared(settings: Any) -> Iterator[Setting]:
    return (
        spec.metadata["setting"]
        for spec in fields(settings)
        if spec.metadata and spec.repr
    )


GROUPS: dict[str, list[Setting]] = {
    "server": [
        ("MCP_TRANSPORT", transports, "stdio"),
        ("MCP_BACKEND", choice("asyncio", "trio"), "asyncio"),
        ("MCP_TELEMETRY", boolean, False),
        (
            "MCP_LOG_LEVEL",
            choice("debug", "info", "warning", "warn", "error", "critical"),
            "info",
        ),
        ("MCP_LOG_FORMAT", choice("text", "json"), "text"),
        ("MCP_LOG_DIR", str, None),
    ],
    "HTTP": [
        *_declared(HTTPConfig),
        *(
            (f"MCP_OAUTH_{name}", str, None)
            for name in ("ISSUER", "AUDIENCE", "SCOPES")
        ),
    ],
    "limit": [*_declared(Limits)],
}


def add_flags(parser: ArgumentParser) -> None:
    for title, settings in GROUPS.items():
        group = parser.add_argument_group(f"{title} settings")
        for variable, parse, default in settings:
            flag = _NAMES.get(variable) or "--" + variable.removeprefix(
                "MCP_"
            ).lower().replace("_", "-")
            if parse is boolean:
                group.add_argument(
                    flag,
                    dest=variable,
                    action="store_const",
                    const="true",
                    help=variable,
                )
                opposite = f"--no-{flag[2:]}"
                group.add_argument(
                    opposite, dest=variable, action="store_const", const="false"
                )
            else:
                help = f"{variable} (default: {default})" if default else variable
                group.add_argument(
                    flag,
                    dest=variable,
                    type=partial(_checked, parse),
                    metavar="X",
                    help=help,
                )


def given(options: Namespace) -> dict[str, str]:
    """The flags on the command line, by variable."""
    return {
        name: value
        for name, value in vars(options).items()
        if name.isupper() and value is not None
    }


def export(options: Namespace) -> None:
    """Before the target is imported, so that it and its child processes read the same settings."""
    os.environ.update(given(options))


def impose(options: Namespace, server: Server) -> None:
    """Flags also beat the arguments that the target gave its server."""
    flags, launcher = given(options), server._launcher
    if "MCP_TELEMETRY" in flags:
        launcher._telemetry = None
    if launcher.limits is not None:
        unset: dict[str, Any] = {
            spec.name: None
            for spec in fields(Limits)
            if spec.metadata["setting"][0] in flags
        }
        launcher.limits = replace(launcher.limits, **unset)


def _checked(parse: Parser[Any], value: str) -> str:
    try:
        parse(value)
    except ValueError as error:
        raise ArgumentTypeError(f"must be {error}") from None
    return value
