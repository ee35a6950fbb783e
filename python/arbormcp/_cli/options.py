"""The command line and its help. Each setting that is no secret has a flag."""

import os
import re
import shlex
import sys
from argparse import (
    ArgumentParser,
    ArgumentTypeError,
    Namespace,
    RawDescriptionHelpFormatter,
)
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from arbormcp._native import VERSION
from arbormcp._support.settings import (
    GROUPS,
    Parser,
    Setting,
    boolean,
    integer,
    seconds,
)
from arbormcp._wire.errors import Error

from .terminal import complain


class _Command(NamedTuple):
    summary: str
    operands: list[str]
    examples: list[str]


_COMMANDS = {
    "run": _Command(
        "Serve a target",
        ["target"],
        [
            "server.py",
            "shop.main:server --transport http --auth-disabled --reload",
            "server.py -- --db shop.db",
            "server.toml --announce",
            "mcp.json",
        ],
    ),
    "call": _Command(
        "Call a tool",
        ["target", "tool"],
        [
            "server.py add_note title=Milk 'tags=[\"shop\"]'",
            "https://mcp.example.com/mcp search query=oat --json",
        ],
    ),
    "read": _Command(
        "Read a resource",
        ["target", "uri"],
        ["server.py note://1", "server.py shop://logo --output logo.png"],
    ),
    "prompt": _Command(
        "Fill in a prompt", ["target", "prompt"], ["server.py summarize topic=milk"]
    ),
    "list": _Command(
        "Show the tools, resources and prompts",
        ["target"],
        ["server.py", "https://mcp.example.com/mcp --json", "'uvx mcp-server-git'"],
    ),
    "login": _Command(
        "Sign in to a server, for the other commands",
        ["url"],
        ["https://mcp.example.com/mcp", "https://mcp.example.com/mcp --client-id desk"],
    ),
    "logout": _Command(
        "Forget and revoke that sign-in", ["url"], ["https://mcp.example.com/mcp"]
    ),
    "status": _Command(
        "Show the servers behind a running gateway",
        ["url"],
        ["https://mcp.example.com/mcp", "http://127.0.0.1:8080 --json"],
    ),
    "check": _Command(
        "Check definitions, settings and a saved contract",
        ["target"],
        [
            "server.toml --transport http",
            "server.py --save contract.json",
            "https://mcp.example.com/mcp --against contract.json",
        ],
    ),
    "config": _Command(
        "Print the entry for a desktop or editor host",
        ["target"],
        ["server.py --env NOTES_DB=/data/notes.db", "server.py --codex"],
    ),
    "new": _Command("Write a small project to start from", ["name"], ["shop"]),
}

_OPERANDS = {
    "target": "file.py, file.py:name, module:name, a config or OpenAPI file",
    "url": "the server's URL",
    "tool": "the tool's name",
    "uri": "the resource's URI",
    "prompt": "the prompt's name",
    "name": "the folder to make, whose name the server takes",
}
OPENAPI_FLAGS = {
    "base_url": ("URL", "where requests go (default: the document's server)"),
    "include": ("PATTERN", "only these, as in tag:pets, 'GET /pets/*' or 'list*'"),
    "exclude": ("PATTERN", "not these"),
    "upstream_header": ("'NAME: VALUE'", "a header for every request"),
    "slashes": ("NAME", "a path parameter whose value may hold '/'"),
    "allow_references": ("PLACE", "a further folder or URL that $ref may reach"),
}
# Flags are named after their variables, but for these.
_FLAG_NAMES = {"MCP_HTTP_HOST": "--host"}
_CLIENTS = ("call", "read", "prompt", "list")
_WITHOUT_TARGET = ("new", "login", "logout", "status")
_WITH_ARGUMENTS = ("call", "prompt")
_NAMED_VALUE = re.compile(r"[^-=][^=]*=")


class UsageError(Error):
    """The command line is wrong."""


class _Parser(ArgumentParser):
    """Reports a mistake in one line."""

    def __init__(
        self, prog: str, usage: str, description: str, examples: list[str]
    ) -> None:
        super().__init__(
            prog,
            f"%(prog)s {usage}",
            description,
            "\n  ".join(["examples:", *examples]),
            formatter_class=RawDescriptionHelpFormatter,
            # A later flag would break the scripts that use an abbreviation.
            allow_abbrev=False,
        )

    def error(self, message: str) -> NoReturn:
        complain(f"{message}. See `{self.prog} --help`.")
        self.exit(2)

    def flag_like(self, words: list[str]) -> str | None:
        """The flag that one of these words is probably a slip for."""
        from difflib import get_close_matches

        flags = re.findall(r"(?m)^  (?:-h, )?(--[\w-]+)", self.format_help())
        for word in words:
            typed = word.partition("=")[0].lower()
            for close in get_close_matches(typed, flags, 1, 0.8):
                return str(close)
        return None


def parse_command_line() -> Namespace:
    """The options in `sys.argv`. Exits after `--help`, `--version` or a mistake."""
    command, *words = sys.argv[1:] or ["--help"]
    if command not in _COMMANDS:
        _explain(command)
    trailing: list[str] = []
    if "--" in words:
        cut = words.index("--")
        words, trailing = words[:cut], words[cut + 1 :]

    if "--tools" in words[:-1]:
        # argparse would take a value such as `-tag:admin` for another flag.
        at = words.index("--tools")
        if not words[at + 1].startswith("--"):
            words[at : at + 2] = [f"--tools={words[at + 1]}"]

    parser = _command_parser(command)
    options, unknown = parser.parse_known_intermixed_args(words)
    if unknown:
        message = f"unrecognized arguments: {' '.join(unknown)}"
        if meant := parser.flag_like(unknown):
            message += f" (did you mean {meant}?)"
        if command in _WITH_ARGUMENTS:
            message += ". Arguments are written name=value"
        elif command not in _WITHOUT_TARGET:
            message += ". The target's own arguments go after --"
        parser.error(message)
    _place_trailing(trailing, options, parser)
    return options


def _place_trailing(words: list[str], options: Namespace, parser: _Parser) -> None:
    """What follows `--` gives any missing operands, then the target's arguments."""
    command = options.command
    if command in ("list", "check") and options.target is None and len(words) > 1:
        options.target, words = shlex.join(words), []
    for operand in _COMMANDS[command].operands:
        if getattr(options, operand) is not None:
            continue
        if not words:
            parser.error(f"the following arguments are required: {operand.upper()}")
        setattr(options, operand, words.pop(0))
    if command in _WITH_ARGUMENTS and all(map(_NAMED_VALUE.match, words)):
        options.arguments, words = [*options.arguments, *words], []
    if command in _WITHOUT_TARGET and words:
        parser.error(f"unrecognized arguments: {' '.join(words)}")
    options.target_arguments = words


def _explain(word: str) -> NoReturn:
    """Answer a first word that is no command."""
    description = "Run, try and check MCP servers.\n\ncommands:"
    examples = []
    for name, command in _COMMANDS.items():
        description += f"\n  {name:8}{command.summary}"
        examples.append(f"arbormcp {name} {command.examples[0]}")
    parser = _Parser("arbormcp", "COMMAND TARGET [options]", description, examples)
    parser.add_argument("--version", action="version", version=f"arbormcp {VERSION}")
    parser.parse_known_args([word])
    parser.error(f"There is no command {word!r}. Choose from: {', '.join(_COMMANDS)}")


def _command_parser(name: str) -> _Parser:
    command = _COMMANDS[name]
    usage = [operand.upper() for operand in command.operands]
    if name in _WITH_ARGUMENTS:
        usage.append("[name=value ...]")
    usage.append("[options]")
    if name not in _WITHOUT_TARGET:
        usage.append("[-- the target's arguments]")
    examples = [f"arbormcp {name} {example}" for example in command.examples]
    parser = _Parser(
        f"arbormcp {name}", " ".join(usage), f"{command.summary}.", examples
    )
    parser.set_defaults(command=name, failure_status=1)
    _add_operands(parser, name)

    if name in _CLIENTS:
        _add_client_flags(parser)
    if name in ("call", "read"):
        parser.add_argument("--output", metavar="FILE", help="write the exact bytes")
    elif name == "run":
        _add_run_flags(parser)
    elif name == "check":
        _add_check_flags(parser)
    elif name == "config":
        _add_config_flags(parser)
    elif name == "status":
        _add_status_flags(parser)
    elif name == "login":
        _add_login_flags(parser)
    elif name == "new":
        parser.add_argument(
            "--source",
            metavar="PATH_OR_URL",
            help="where the project gets arbormcp (default: where this one came from)",
        )
    if name not in _WITHOUT_TARGET:
        _add_loading_flags(parser)
    return parser


def _add_operands(parser: ArgumentParser, name: str) -> None:
    for operand in _COMMANDS[name].operands:
        help = _OPERANDS[operand]
        if operand == "target" and name in (*_CLIENTS, "check"):
            help += "; a URL, with its key in MCP_CLIENT_KEY; or a command in quotes"
        # Optional here, since it may follow `--`.
        parser.add_argument(operand, metavar=operand.upper(), nargs="?", help=help)
    if name in _WITH_ARGUMENTS:
        parser.add_argument(
            "arguments",
            metavar="name=value",
            nargs="*",
            default=[],
            help="text, or JSON if a tool's schema says; call reads @FILE",
        )


def _add_loading_flags(parser: ArgumentParser) -> None:
    """Flags that say how a target is loaded. `loading_flags` passes them on."""
    parser.add_argument(
        "--compat",
        action="store_true",
        help="TARGET is written for the official SDK or FastMCP",
    )
    group = parser.add_argument_group("for an OpenAPI document or a FastAPI app")
    for name, (metavar, help) in OPENAPI_FLAGS.items():
        flag = "--" + name.replace("_", "-")
        group.add_argument(
            flag, action="append", default=[], metavar=metavar, help=help
        )


def _add_connection_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--command",
        dest="is_command",
        action="store_true",
        help="TARGET is a command, though it is one word",
    )
    parser.add_argument(
        "--timeout",
        type=seconds,
        default=600,
        metavar="SECONDS",
        help="longest wait for the server (600)",
    )


def _add_client_flags(parser: ArgumentParser) -> None:
    # For `call`, 1 means that the tool ran and reported an error.
    parser.set_defaults(failure_status=3)
    parser.add_argument(
        "--json", action="store_true", help="print the server's answer as JSON"
    )
    _add_connection_flags(parser)


def _add_status_flags(parser: ArgumentParser) -> None:
    parser.set_defaults(failure_status=3)  # 1 means that a mounted server is down.
    parser.add_argument("--json", action="store_true", help="print it as JSON")
    parser.add_argument(
        "--timeout",
        type=seconds,
        default=30,
        metavar="SECONDS",
        help="longest wait for the server (30)",
    )


def _add_login_flags(parser: ArgumentParser) -> None:
    parser.set_defaults(timeout=600)
    add = parser.add_argument
    add("--scope", action="append", default=[], help="ask for this (the server's)")
    add("--client-id", metavar="ID", help="a client that is registered already")
    add("--issuer", metavar="URL", help="the only authorization server to use")
    add(
        "--port",
        type=_checked_by(integer(0, 65535)),
        default=0,
        help="where the browser comes back to (any that is free)",
    )


def _add_run_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--announce",
        action="store_true",
        help="on stdio, first write a line that describes the server",
    )
    parser.add_argument(
        "--reload",
        action="store_true",
        help="on HTTP, restart when a source file changes",
    )
    _add_setting_flags(parser)


def _add_check_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--strict", action="store_true", help="fail on warnings too")
    add("--name", help="the server's name in the host (default: its own)")
    add("--save", metavar="FILE", help="write the server's contract")
    add("--against", metavar="FILE", help="fail on a change that breaks this contract")
    add(
        "--declared-only",
        action="store_true",
        help="assume that callers send no key that the contract does not declare",
    )
    add(
        "--max-tokens",
        type=_checked_by(integer(1)),
        metavar="N",
        help="fail if the tools cost more tokens than this",
    )
    _add_connection_flags(parser)
    _add_setting_flags(parser)


def _add_config_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--name", help="the entry's name (default: the server's)")
    parser.add_argument(
        "--env",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a variable for the server",
    )
    layout = parser.add_mutually_exclusive_group()
    layout.add_argument(
        "--vscode", action="store_true", help="use the layout of VS Code's mcp.json"
    )
    layout.add_argument(
        "--codex", action="store_true", help="print TOML for Codex's config.toml"
    )


def _add_setting_flags(parser: ArgumentParser) -> None:
    """Each flag stores its text under the name of its variable."""
    for title, settings in GROUPS.items():
        group = parser.add_argument_group(f"{title} settings")
        for one in settings:
            if not one.secret:
                _add_setting_flag(group.add_argument, one)


def _add_setting_flag(add: Callable[..., object], setting: Setting) -> None:
    variable = setting.variable
    name = variable.removeprefix("MCP_").lower().replace("_", "-")
    flag = _FLAG_NAMES.get(variable, f"--{name}")
    if setting.parse is boolean:
        add(flag, dest=variable, action="store_const", const="true", help=variable)
        add(f"--no-{name}", dest=variable, action="store_const", const="false")
        return
    help = variable
    if setting.default:
        help += f" (default: {setting.default})"
    add(flag, dest=variable, type=_checked_by(setting.parse), metavar="X", help=help)


def _checked_by(parse: Parser[Any]) -> Callable[[str], str]:
    """An argparse type that keeps the text, once `parse` has accepted it."""

    def checked(value: str) -> str:
        try:
            parse(value)
        except ValueError as error:
            raise ArgumentTypeError(f"must be {error}") from None
        return value

    return checked


def given_flags(options: Namespace) -> dict[str, str]:
    """The flags on the command line, by variable."""
    return {
        name: value
        for name, value in vars(options).items()
        if name.isupper() and value is not None
    }


def export_flags(options: Namespace) -> None:
    """Put the flags in the environment, for the target and its child processes."""
    os.environ.update(given_flags(options))


def refuse_openapi_flags(options: Namespace, detail: str = "") -> None:
    """For any other target, on which these flags would have no effect."""
    for name in OPENAPI_FLAGS:
        if getattr(options, name):
            flag = "--" + name.replace("_", "-")
            problem = f"{flag} is for an OpenAPI document or a FastAPI app."
            raise UsageError(problem + detail)
