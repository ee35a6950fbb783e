"""Warns of what is valid in a config file, and yet most likely misspelt.

Without a warning, each of these would come to light only when one caller is refused.
"""

import os
import shutil
from collections.abc import Iterator

from arbormcp._support.settings import is_set

from .description import Command, Config, ServerEntry
from .entries import caller_names

_SCOPES_OF_ENDPOINTS = ("status", "metrics")


def likely_slips(config: Config) -> Iterator[str]:
    """Each names its key in the file."""
    if not config.left_out:  # Such a server may be the one that would use them.
        yield from list(_unread_values(config)) or _values_of_nobody(config)
        yield from _misspelt_scopes(config)
    for entry in config.servers.values():
        if program := _missing_program(entry):
            yield (
                f"{entry.key}.command: There is no program {program!r}. "
                "Install it, or give its path."
            )


def _unread_values(config: Config) -> Iterator[str]:
    read = {name for one in config.servers.values() for name in caller_names(one)}
    for holder, key in config.keys.items():
        for name in key.values:
            if name not in read:
                yield (
                    f"keys.{holder}.values.{name}: No server reads it. "
                    f"Write ${{caller:{name}}} where it belongs, or remove it."
                )


def _values_of_nobody(config: Config) -> Iterator[str]:
    if not config.keys or is_set("MCP_LOGIN_PROVIDER"):  # People enter their own.
        return
    given = {"id"}.union(*(key.values for key in config.keys.values()))
    for entry in config.servers.values():
        for name in sorted(caller_names(entry) - given):
            yield (
                f"{entry.key}: No key has a value for ${{caller:{name}}}. Add it to "
                "the values of each key that needs it, or write ${caller:id} for the "
                "key's name."
            )


def _misspelt_scopes(config: Config) -> Iterator[str]:
    """Only near misses, since tokens give scopes too, and Python code needs some."""
    needed = dict.fromkeys(_SCOPES_OF_ENDPOINTS, "an endpoint")
    for entry in config.servers.values():
        of_tools = (one for tool in entry.tools.values() for one in tool.scopes or ())
        for scope in " ".join([*entry.scopes, *of_tools]).split():
            needed.setdefault(scope, entry.key)
    held = {one: name for name, key in config.keys.items() for one in key.scopes or ()}
    by_spelling: dict[str, set[str]] = {}
    for scope in needed:
        for spelling in _spellings(scope):
            by_spelling.setdefault(spelling, set()).add(scope)
    for scope, holder in sorted(held.items()):
        alike = {one for each in _spellings(scope) for one in by_spelling.get(each, ())}
        for other in sorted(alike - {scope}):
            is_unheld = other not in held and other not in _SCOPES_OF_ENDPOINTS
            if scope not in needed or is_unheld:
                yield (
                    f"keys.{holder}.scopes: It has {scope!r}, and {needed[other]} "
                    f"needs {other!r}. If they are one scope, spell them alike."
                )


def _spellings(scope: str) -> set[str]:
    """Two scopes share one if they differ in case, or by one letter."""
    text = scope.lower()
    letters = [at for at, one in enumerate(text) if not one.isdigit() and len(text) > 2]
    return {text, *(text[:at] + text[at + 1 :] for at in letters)}


def _missing_program(entry: ServerEntry) -> str | None:
    """That of a server which starts only for a caller. Any other fails at the start."""
    command = entry.target
    if not (isinstance(command, Command) and caller_names(entry)):
        return None
    program, path = command.words[0], command.env.get("PATH", os.environ.get("PATH"))
    if not (isinstance(program, str) and isinstance(path, str)):
        return None
    place = program
    if os.path.dirname(program) and not os.path.isabs(program):
        if not isinstance(command.cwd, str):
            return None
        place = os.path.join(command.cwd, program)
    return None if shutil.which(place, path=path) else program
