"""Fills in the `${NAME}` of a config file, and the variables that hosts add to it.

Each text is filled in once, after parsing, so no variable's value is read as syntax.
"""

import os
import re
from collections.abc import Callable, Mapping
from io import StringIO
from pathlib import Path
from typing import Any

from arbormcp._log.redaction import add_secret, is_secret_key
from arbormcp._support.documents import read_text

# `$$` before a brace stands for one `$`. The brace may be left unclosed.
_BRACED = r"(?<!\$)(?P<dollars>\$++)\{(?:(?P<expression>[^{}]*)\})?"
_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_BARE = rf"\$(?P<name>{_NAME})"


class Unfilled(ValueError):
    """A value that the file needs is missing from this environment."""


def expand(
    text: str,
    fill: Callable[[str | None], str],
    fill_bare: Callable[[str], str] | None = None,
) -> str:
    """`text`, with each `${...}` replaced by what `fill` makes of its inside.

    `fill` gets None for a `${` that is not closed. With `fill_bare`, `$NAME` is a
    variable too.
    """

    def replace(found: re.Match[str]) -> str:
        if fill_bare is not None and found["name"]:
            return fill_bare(found["name"])
        count = len(found["dollars"])
        rest = fill(found["expression"]) if count % 2 else found[0][count:]
        return "$" * (count // 2) + rest

    return re.sub(f"{_BRACED}|{_BARE}" if fill_bare else _BRACED, replace, text)


def expand_own(text: str, where: str) -> str:
    """For our own layout, which has only `${NAME}`. Raises `ValueError`."""

    def fill(name: str | None) -> str:
        if name is None or not re.fullmatch(_NAME, name):
            raise ValueError(
                f"{where}: Write a variable as ${{NAME}}, and a literal ${{ as $${{."
            )
        value = required(name, where)
        if is_secret_key(where.rpartition(".")[2]):
            add_secret(value)
        return value

    return expand(text, fill)


def required(name: str, where: str, values: Mapping[str, str] = os.environ) -> str:
    """A variable's value, masked in logs if it is named like a secret."""
    value = values.get(name)
    if not value:
        raise Unfilled(
            f"{where} reads the environment variable {name}, "
            "which is unset or empty. Set it."
        )
    if is_secret_key(name):
        add_secret(value)
    return value


def read_env_file(path: Path) -> dict[str, str]:
    """The variables of a `.env` file. Raises `Unfilled`."""
    from dotenv.parser import parse_stream

    try:
        lines = list(parse_stream(StringIO(read_text(path), newline=None)))
    except ValueError as error:
        raise Unfilled(f"{path}: {error}") from None
    for line in lines:
        if line.error:
            raise Unfilled(f"{path}: Write line {line.original.line} as NAME=value.")
    return {one.key: one.value for one in lines if one.key and one.value is not None}


class HostVariables:
    """The variables of one host's file. Its methods raise `Unfilled`.

    Args:
        inputs: The file's `inputs`, for which VS Code would prompt.
        environment: What `${NAME}` reads.
        has_bare_names: Whether the host also fills in `$NAME`.
    """

    def __init__(
        self,
        workspace: Path,
        inputs: Any,
        environment: Mapping[str, str],
        *,
        has_bare_names: bool,
    ) -> None:
        self._workspace = workspace
        self._environment = environment
        self._has_bare_names = has_bare_names
        listed = inputs if isinstance(inputs, list) else []
        self._inputs = {str(one.get("id")): one for one in listed if type(one) is dict}
        self._predefined = {
            "workspaceFolder": str(workspace),
            "workspaceRoot": str(workspace),
            "workspacePath": str(workspace),
            "workspaceFolderBasename": workspace.name,
            "cwd": str(workspace),
            "CLAUDE_PROJECT_DIR": environment.get("CLAUDE_PROJECT_DIR", str(workspace)),
            "userHome": os.path.expanduser("~"),
            "pathSeparator": os.sep,
            "/": os.sep,
        }

    def expand(self, text: str, where: str, own: Mapping[str, str]) -> str:
        """`own` is the entry's `env`, which comes before our environment."""

        def fill_bare(name: str) -> str:
            if own.get(name):
                return required(name, where, own)
            # Otherwise it is a part of a password, or is meant for a shell.
            is_meant = name.isupper() and re.fullmatch(rf"(\w+ )?\${name}", text)
            if is_meant or self._environment.get(name):
                return required(name, where, self._environment)
            return f"${name}"

        def fill(expression: str | None) -> str:
            return "${" if expression is None else self._value(expression, where, own)

        return expand(text, fill, fill_bare if self._has_bare_names else None)

    def _value(self, expression: str, where: str, own: Mapping[str, str]) -> str:
        name, has_default, default = expression.partition(":-")
        name = name.strip()
        if name in self._predefined:
            return self._predefined[name]
        source, _, argument = name.partition(":")
        if source == "input" and argument:
            return self._input(argument, where)
        if source == "file" and argument:
            return self._file(argument, where)
        values = own if own.get(name) else self._environment
        name = name.removeprefix("env:").strip()
        if not re.fullmatch(_NAME, name):
            raise Unfilled(
                f"{where}: Only a host can fill in ${{{name}}}. "
                "Write ${NAME}, and set that environment variable."
            )
        if has_default and not values.get(name):
            return default
        return required(name, where, values)

    def _input(self, id: str, where: str) -> str:
        # Prefixed, or an input called `path` or `user` would get the system's.
        variable = "MCP_INPUT_" + re.sub(r"[^A-Z0-9]", "_", id.upper())
        declared = self._inputs.get(id, {})
        if not os.environ.get(variable) and "default" in declared:
            return str(declared["default"])
        value = required(variable, where)
        if declared.get("password"):
            add_secret(value)
        return value

    def _file(self, name: str, where: str) -> str:
        """Windsurf's `${file:PATH}`, by which people keep a key out of the list."""
        path = self._workspace / os.path.expanduser(name)
        try:
            value = read_text(path).strip()
        except ValueError as error:
            raise Unfilled(f"{where} reads {path}. {error}") from None
        add_secret(value)
        return value
