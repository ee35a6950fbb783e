"""A flag for each setting that is not a secret."""

import os
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

from arbormcp._server.server import Server
from arbormcp._support.settings import GROUPS, Limits, Parser, Setting, boolean

# Flags are named after their variables, but for these.
_NAMES = {"MCP_HTTP_HOST": "--host"}


def add_flags(parser: ArgumentParser) -> None:
    """Each flag stores its text under the name of its variable."""
    for title, settings in GROUPS.items():
        group = parser.add_argument_group(f"{title} settings")
        for one in settings:
            if not one.secret:
                _add_flag(group.add_argument, one)


def _add_flag(add: Callable[..., object], setting: Setting) -> None:
    variable = setting.variable
    name = variable.removeprefix("MCP_").lower().replace("_", "-")
    flag = _NAMES.get(variable, f"--{name}")
    if setting.parse is boolean:
        add(flag, dest=variable, action="store_const", const="true", help=variable)
        add(f"--no-{name}", dest=variable, action="store_const", const="false")
        return
    help = variable
    if setting.default:
        help += f" (default: {setting.default})"
    add(flag, dest=variable, type=checked_by(setting.parse), metavar="X", help=help)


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
            if spec.metadata["variable"] in flags
        }
        blueprint.limits = replace(blueprint.limits, **unset)
