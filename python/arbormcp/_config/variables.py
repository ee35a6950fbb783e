"""Fills in the `${NAME}` of a config file, and the variables that hosts add to it.

Each text is filled in once, after parsing, so no variable's value is read as syntax.
"""

import os
import re
from collections.abc import Callable, Mapping
from io import StringIO
from pathlib import Path
from typing import Any

from arbormcp._log.redaction import is_secret_key
from arbormcp._support.documents import read_text

from .description import CallerText, CallerVariable, Text

# `$$` before a brace stands for one `$`. The brace may be left unclosed.
_BRACED = r"(?<!\$)(?P<dollars>\$++)\{(?:(?P<expression>[^{}]*)\})?"
NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_BARE = rf"\$(?P<name>{NAME})"
_MISTYPED_CALLER = r"(?i)(?<!\$)\{caller[:.]\w+\}|\$[(\[]?caller:"


class Unfilled(ValueError):
    """A value that the file needs is missing from this environment."""


def expand(
    text: str,
    fill: Callable[[str | None], str],
    fill_bare: Callable[[str], str] | None = None,
) -> Text:
    """`text`, with each `${...}` but a caller's replaced by what `fill` makes of it.

    `fill` gets None for a `${` that is not closed. With `fill_bare`, `$NAME` is a
    variable too.
    """
    parts: list[str | CallerVariable] = []
    end = 0
    for found in re.finditer(f"{_BRACED}|{_BARE}" if fill_bare else _BRACED, text):
        parts.append(text[end : found.start()])
        end = found.end()
        if fill_bare is not None and found["name"]:
            parts.append(fill_bare(found["name"]))
            continue
        count, expression = len(found["dollars"]), found["expression"]
        parts.append("$" * (count // 2))
        if count % 2 == 0:
            parts.append(found[0][count:])
        elif caller := re.fullmatch(rf"\s*caller:\s*({NAME})\s*", expression or ""):
            parts.append(CallerVariable(caller[1]))
        else:
            parts.append(fill(expression))
    return joined(*parts, text[end:])


def joined(*pieces: Text | CallerVariable) -> Text:
    """One text of several, which is plain unless one of them needs the caller."""
    flat = [
        part
        for piece in pieces
        for part in (piece.parts if isinstance(piece, CallerText) else [piece])
        if part
    ]
    parts: list[Any] = []
    for part in flat:
        if parts and isinstance(part, str) and isinstance(parts[-1], str):
            parts[-1] += part
        else:
            parts.append(part)
    if CallerVariable in map(type, parts):
        return CallerText(tuple(parts))
    return "".join(parts)


def _refuse_mistyped_caller(text: str, where: str) -> None:
    """Taken as written, `{caller:id}` would give all callers one file or folder."""
    if re.search(_MISTYPED_CALLER, text):
        raise ValueError(f"{where}: Write a caller's value as ${{caller:NAME}}.")


def fixed(text: Text, where: str) -> str:
    """For a place that is the same for all callers. Raises `ValueError`."""
    if isinstance(text, CallerText):
        raise ValueError(
            f"{where}: This cannot differ by caller. Put ${{caller:...}} in args, cwd, "
            "env, headers, auth, credentials or a tool's arguments."
        )
    return text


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


class Variables:
    """Those of our own layout. Its methods raise `Unfilled`, or another `ValueError`.

    Args:
        folder: What the paths of files are relative to.
        environment: What `${NAME}` reads.
        secrets: Gathers the values that logs must mask.
    """

    def __init__(
        self, folder: Path, environment: Mapping[str, str], secrets: set[str]
    ) -> None:
        self.folder = folder
        self.environment = environment
        self.secrets = secrets
        self.env_file: str | None = None  # For messages.

    def expand(self, text: str, where: str) -> Text:
        def fill(name: str | None) -> str:
            if name is not None and name.startswith("file:"):
                return self.file(name.removeprefix("file:").strip(), where)
            if name is None or not re.fullmatch(NAME, name):
                raise ValueError(
                    f"{where}: Write a variable as ${{NAME}}, ${{file:PATH}} or "
                    "${caller:NAME}, and a literal ${ as $${."
                )
            value = self.required(name, where)
            if is_secret_key(where.rpartition(".")[2]):
                self.secrets.add(value)
            return value

        if "\0" in text:
            raise ValueError(f"{where}: Remove the NUL character from it.")
        _refuse_mistyped_caller(text, where)
        return expand(text, fill)

    def required(
        self, name: str, where: str, values: Mapping[str, str] | None = None
    ) -> str:
        """A variable's value, which is a secret if it is named like one."""
        value = (self.environment if values is None else values).get(name)
        if not value:
            place = f" in {self.env_file}" if self.env_file else ""
            raise Unfilled(
                f"{where} reads the environment variable {name}, "
                f"which is unset or empty. Set it{place}."
            )
        if is_secret_key(name):
            self.secrets.add(value)
        return value

    def file(self, name: str, where: str) -> str:
        """`${file:PATH}`, by which people keep a key out of the file."""
        path = self.path(name)
        try:
            value = read_text(path).strip()
        except ValueError as error:
            raise Unfilled(f"{where} reads {path}. {error}") from None
        if not value:
            raise Unfilled(f"{where} reads {path}, which is empty. Fill it in.")
        self.secrets.add(value)
        return value

    def path(self, name: str) -> Path:
        return self.folder / os.path.expanduser(name.strip())

    def directory(self, name: Text) -> Text:
        """A child's `cwd`."""
        if isinstance(name, str):
            return str(self.path(name))
        first, *rest = name.parts
        if isinstance(first, str):
            return joined(os.path.join(self.folder, os.path.expanduser(first)), *rest)
        return joined(os.path.join(self.folder, ""), name)

    def note_secrets(self, table: Mapping[str, Text]) -> None:
        """Of headers or a child's variables: those that are named like a secret."""
        for name, value in table.items():
            if isinstance(value, str) and is_secret_key(name):
                self.secrets.add(value)


class HostVariables:
    """What hosts add to those variables.

    Args:
        variables: With the workspace as their folder.
        inputs: The file's `inputs`, for which VS Code would prompt.
        has_bare_names: Whether the host also fills in `$NAME`.
    """

    def __init__(
        self, variables: Variables, inputs: Any, *, has_bare_names: bool
    ) -> None:
        self._variables = variables
        self._environment = environment = variables.environment
        self._has_bare_names = has_bare_names
        listed = inputs if isinstance(inputs, list) else []
        self._inputs = {str(one.get("id")): one for one in listed if type(one) is dict}
        workspace = variables.folder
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

    def expand(self, text: str, where: str, env: Mapping[str, Text]) -> Text:
        """`env` is the entry's own, which comes before our environment."""
        own = {name: value for name, value in env.items() if isinstance(value, str)}

        def fill_bare(name: str) -> str:
            if own.get(name):
                return self._variables.required(name, where, own)
            # Otherwise it is a part of a password, or is meant for a shell.
            is_meant = name.isupper() and re.fullmatch(rf"(\w+ )?\${name}", text)
            if is_meant or self._environment.get(name):
                return self._variables.required(name, where)
            return f"${name}"

        def fill(expression: str | None) -> str:
            if expression is None:
                return "${"
            name = expression.partition(":-")[0].strip()
            if isinstance(env.get(name), CallerText):
                # Our own variable of that name would stand in for every caller's.
                raise ValueError(
                    f"{where}: {name} differs by caller. Write ${{caller:...}} here."
                )
            return self._value(expression, where, own)

        _refuse_mistyped_caller(text, where)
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
            return self._variables.file(argument, where)
        values = own if own.get(name) else self._environment
        name = name.removeprefix("env:").strip()
        if not re.fullmatch(NAME, name):
            raise Unfilled(
                f"{where}: Only a host can fill in ${{{name}}}. "
                "Write ${NAME}, and set that environment variable."
            )
        if has_default and not values.get(name):
            return default
        return self._variables.required(name, where, values)

    def _input(self, id: str, where: str) -> str:
        # Prefixed, or an input called `path` or `user` would get the system's.
        variable = "MCP_INPUT_" + re.sub(r"[^A-Z0-9]", "_", id.upper())
        declared = self._inputs.get(id, {})
        if not self._environment.get(variable) and "default" in declared:
            return str(declared["default"])
        value = self._variables.required(variable, where)
        if declared.get("password"):
            self._variables.secrets.add(value)
        return value
