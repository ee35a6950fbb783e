"""The rules of a server's entry that hold in every layout. They raise `ValueError`."""

import os
import re
import shutil
from collections.abc import Callable
from itertools import pairwise
from typing import Any

from msgspec.structs import replace

from arbormcp._support.patterns import Pattern
from arbormcp._support.settings import boolean
from arbormcp._support.text import split_command

from .description import Address, CallerText, Command, ServerEntry, Text
from .layout import ToolTable
from .variables import Variables, fixed

# The flags after which shells and interpreters take a program as one argument.
_TAKES_CODE = r"-[a-z]{0,5}c|-[alnpw]{0,3}e|-p|--eval|--print|-command|/c|/k"
# Those whose value is the next word, which is thus not the script.
_TAKES_VALUE = (
    r"[-+][a-z]{0,5}[oO]|-[IWXr]|--require|--import|(?i:-ep|-executionpolicy)"
)
_INTERPRETERS = r"(ba|da|z|k|fi)?sh|cmd|powershell|pwsh|python[\d.]*|node|bun|perl|ruby"

Expand = Callable[[str, str], Text]
"""Fills in a text, given its place in the file."""


def as_text(value: str | float | bool) -> str:
    """A number or a boolean as a child process, or a header, takes it."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def program_words(text: str, cwd: Text, where: str, *, has_args: bool) -> list[Text]:
    """`command`, where people and some hosts write a whole command line."""
    folder = cwd if isinstance(cwd, str) else ""

    def exists(program: str) -> bool:
        is_path = bool(os.path.dirname(program))
        return bool(shutil.which(os.path.join(folder, program) if is_path else program))

    program = os.path.expanduser(text.strip())
    if not program:
        raise ValueError(f"{where}: It is empty. Name a program.")
    if has_args or exists(program):
        return [program]
    try:
        words = split_command(program)
    except ValueError as error:
        raise ValueError(f"{where}: {error}.") from None
    return [*words] if exists(words[0]) else [program]


def checked_url(text: Text, where: str) -> str:
    url = fixed(text, where).strip()
    if not url.lower().startswith(("http://", "https://")):
        raise ValueError(f"{where}: Write it like https://mcp.example.com/mcp.")
    return url


def expand_all(value: Any, where: str, expand: Expand) -> Any:
    """Any value, with each of its texts filled in. None of them may be a caller's."""
    if isinstance(value, dict):
        return {
            key: expand_all(item, f"{where}.{key}".removeprefix("."), expand)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [
            expand_all(item, f"{where}[{index}]", expand)
            for index, item in enumerate(value)
        ]
    if isinstance(value, str) and "${" in value:
        return fixed(expand(value, where), where)
    return value


def finished(entry: ServerEntry, variables: Variables, expand: Expand) -> ServerEntry:
    """With its contract's whole path, and its tools' arguments filled in."""
    where = entry.key
    for name in ("include", "exclude", "scopes"):
        if any(not one.strip() for one in getattr(entry, name) or ()):
            raise ValueError(f"{where}.{name}: Remove its empty item.")
    contract = entry.contract
    if contract is not None:
        contract = str(variables.path(contract))
    tools = {
        pattern.strip(): _finished_tool(table, f"{where}.tools.{pattern}", expand)
        for pattern, table in entry.tools.items()
    }
    if len({Pattern.parse(one).glob for one in tools}) < len(entry.tools):
        raise ValueError(f"{where}.tools: It has one pattern twice. Keep one.")
    return replace(entry, contract=contract, tools=tools)


def _finished_tool(table: ToolTable, where: str, expand: Expand) -> ToolTable:
    changes: dict[str, Any] = {}
    # One bare word is a flag, as a variable gives it, and not the question to ask.
    if isinstance(table.confirm, str) and re.fullmatch(r"(?a)\s*\w*\s*", table.confirm):
        try:
            changes["confirm"] = boolean(table.confirm)
        except ValueError:
            raise ValueError(
                f'{where}.confirm: Make it true, false, or a question, as in "Sure?".'
            ) from None
    if table.arguments is not None:
        changes["arguments"] = {
            name: expand(value, f"{where}.arguments.{name}")
            if isinstance(value, str)
            else expand_all(value, f"{where}.arguments.{name}", expand)
            for name, value in table.arguments.items()
        }
    return replace(table, **changes)


def check_caller_texts(entry: ServerEntry) -> None:
    """Refuse the places where no caller's value could be kept as text."""
    target, where = entry.target, entry.key
    if isinstance(target, Command) and _has_caller_in_code(target.words):
        raise ValueError(
            f"{where}.args: A caller's value would be run as code. Put it in env, and "
            "have the script read that variable."
        )
    if not isinstance(target, Address) or target.headers_helper is None:
        return
    if CallerText in map(type, target.headers.values()):
        raise ValueError(
            f"{where}.headers: With a helper, all callers have the same headers. "
            "Remove the helper, or ${caller:...}."
        )


def _has_caller_in_code(words: list[Text]) -> bool:
    """The interpreter may come late, as in `docker run IMAGE sh -c CODE`."""
    has_interpreter = is_code = False
    for before, word in pairwise(["", *words]):
        if isinstance(word, CallerText):
            if is_code:
                return True
        elif has_interpreter and re.fullmatch(_TAKES_CODE, word.lower()):
            is_code = True
        elif re.fullmatch(rf"(.*[/\\])?({_INTERPRETERS})(\.exe)?", word.lower()):
            has_interpreter = True
        elif not (is_code or word.startswith(("-", "/"))):
            is_value = isinstance(before, str) and re.fullmatch(_TAKES_VALUE, before)
            if not (is_value or re.fullmatch(_TAKES_VALUE, word)):
                has_interpreter = False  # It runs a script, whose own flags follow.
    return False


def caller_names(entry: ServerEntry) -> set[str]:
    """Every NAME of its `${caller:NAME}`."""
    target = entry.target
    texts: list[Any] = []
    if isinstance(target, Command):
        texts += [*target.words, *target.env.values(), target.cwd]
    else:
        texts += target.headers.values()
        texts += getattr(target, "credentials", {}).values()
    for table in entry.tools.values():
        texts += (table.arguments or {}).values()
    return {name for one in texts if type(one) is CallerText for name in one.names()}
