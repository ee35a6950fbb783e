"""The command line and its help."""

import sys
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from typing import NoReturn

from arbormcp._native import VERSION
from arbormcp._support.settings import seconds
from arbormcp._wire.errors import Error

from .flags import add_flags

_LOCAL = "file.py, file.py:name, module:name, or a .toml or .json config file"

# What each command does, then examples.
_COMMANDS = {
    "run": (
        "Serve a target",
        "server.py",
        "shop.main:server --transport http --auth-disabled --reload",
        "server.toml --announce",
    ),
    "call": (
        "Call a tool",
        "server.py add_note title=Milk 'tags=[\"shop\"]'",
        "https://mcp.example.com/mcp search query=oat --json",
    ),
    "list": (
        "Show the tools, resources and prompts",
        "server.py",
        "https://mcp.example.com/mcp --json",
    ),
    "check": (
        "Check definitions and settings without serving",
        "server.toml --transport http",
    ),
    "config": (
        "Print the JSON entry for a desktop or editor host",
        "server.py --env NOTES_DB=/data/notes.db",
    ),
}


class UsageError(Error):
    """The command line is wrong."""


class _Parser(ArgumentParser):
    def __init__(
        self, prog: str, description: str, epilog: str, usage: str | None = None
    ) -> None:
        # No abbreviations: a later flag would break the scripts that use one.
        super().__init__(
            prog,
            usage,
            description,
            epilog,
            formatter_class=RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )

    def error(self, message: str) -> NoReturn:
        from .terminal import complain

        complain(f"{message}. See `{self.prog} --help`.")
        self.exit(2)


def parse_command_line() -> Namespace:
    command, *rest = sys.argv[1:] or ["--help"]
    if command in _COMMANDS:
        parser = _command_parser(command)
        options, unknown = parser.parse_known_intermixed_args(rest)
        if unknown:
            hint = ". A tool's arguments are written name=value" * (command == "call")
            parser.error(f"unrecognized arguments: {' '.join(unknown)}{hint}")
        return options
    commands = "".join(
        f"\n  {name:8}{summary}" for name, (summary, *_) in _COMMANDS.items()
    )
    examples = "".join(
        f"\n  arbormcp {name} {example}" for name, (_, example, *_) in _COMMANDS.items()
    )
    parser = _Parser(
        "arbormcp",
        f"Run, try and check MCP servers.\n\ncommands:{commands}",
        f"examples:{examples}",
        "%(prog)s COMMAND TARGET [options]",
    )
    parser.add_argument("--version", action="version", version=f"arbormcp {VERSION}")
    parser.parse_known_args([command])
    parser.error(
        f"There is no command {command!r}. Choose from: {', '.join(_COMMANDS)}"
    )


def _command_parser(command: str) -> ArgumentParser:
    summary, *examples = _COMMANDS[command]
    parser = _Parser(
        f"arbormcp {command}",
        summary + ".",
        "examples:"
        + "".join(f"\n  arbormcp {command} {example}" for example in examples),
        f"%(prog)s TARGET {'TOOL [name=value ...] ' * (command == 'call')}[options]",
    )
    is_client = command in ("call", "list")
    # For `call`, 1 means that the tool ran and reported an error.
    parser.set_defaults(command=command, failure_status=3 if is_client else 1)
    add = parser.add_argument
    add(
        "target",
        metavar="TARGET",
        help=_LOCAL + "; or a URL, with its key in MCP_API_KEY" * is_client,
    )
    if command == "call":
        add("tool", metavar="TOOL", help="the tool's name")
        add(
            "arguments",
            metavar="name=value",
            nargs="*",
            default=[],
            help="text, or JSON if the schema says",
        )
    if is_client:
        add("--json", action="store_true", help="print the server's answer as JSON")
        add(
            "--timeout",
            type=seconds,
            default=600,
            metavar="SECONDS",
            help="longest wait for the server (600)",
        )
    if command == "run":
        add(
            "--announce",
            action="store_true",
            help="on stdio, first write a line that describes the server",
        )
        add(
            "--reload",
            action="store_true",
            help="on HTTP, restart when a source file changes",
        )
    if command == "check":
        add("--strict", action="store_true", help="fail on warnings too")
    if command in ("run", "check"):
        add_flags(parser)
    if command == "config":
        add("--name", help="the entry's name (default: the server's)")
        add(
            "--env",
            action="append",
            default=[],
            metavar="NAME=VALUE",
            help="a variable for the server",
        )
        add(
            "--vscode", action="store_true", help="use the layout of VS Code's mcp.json"
        )
    return parser
