"""A host's list of servers, such as `mcp.json`, served as one server."""

import os
import re
import shutil
from pathlib import Path
from typing import Any, NamedTuple

from arbormcp._log.redaction import add_secret, is_secret_key
from arbormcp._server.server import Server
from arbormcp._support.documents import naming_file, parse_json, read_text
from arbormcp._support.text import plain_name, split_command
from arbormcp._wire.errors import Error, StartupError

from .terminal import warn

_URL_KEYS = ("url", "serverUrl", "httpUrl")  # as different hosts spell it
_COMMAND_KEYS = ("command", "args", "env", "cwd")
_COMMON_KEYS = ("type", "disabled", "enabled", "description", "required", "concurrency")
_HTTP_TYPES = ("http", "streamablehttp")
_LIST_KEY = re.compile(r"""["']?(mcpServers|servers)["']?\s*:""")
_VARIABLE = re.compile(r"\$(\$?)\{([^{}]*)\}")
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


class Entry(NamedTuple):
    """One server: its URL or its command, and the other arguments of its `Remote`."""

    target: str | list[str]
    options: dict[str, Any]


class HostFile(NamedTuple):
    """The servers to mount, by namespace, and what was passed over."""

    entries: dict[str, Entry]
    warnings: list[str]


def recognises(path: Path) -> bool:
    """Whether the file is a list of servers, or looks like a broken one."""
    if path.suffix.lower() not in (".json", ".jsonc"):
        return False
    try:
        text = read_text(path)
    except ValueError:
        return False
    if not _LIST_KEY.search(text):
        return False
    try:
        return _servers_in(parse_json(text)) is not None
    except ValueError:
        return True


def server_from(path: Path) -> Server:
    """A server with each entry mounted under its key. Raises `StartupError`."""
    from arbormcp import Remote

    found = read_host_file(path)
    for warning in found.warnings:
        warn(f"{path}: {warning}")
    server = Server("gateway")
    for key, entry in found.entries.items():
        try:
            server.mount(Remote(entry.target, **entry.options), namespace=key)
        except (Error, ValueError) as error:
            raise StartupError(f"{path}: {key}: {error}") from None
    return server


def read_host_file(path: Path) -> HostFile:
    """Raises `StartupError`, naming the file, the key and the fix."""
    with naming_file(path):
        return _Reader(path.resolve()).read(parse_json(read_text(path)))


def _servers_in(document: Any) -> Any:
    if not isinstance(document, dict):
        return None
    if "mcpServers" in document:
        return document["mcpServers"]
    if "openapi" in document or "swagger" in document:
        return None
    if "servers" in document:
        return document["servers"]
    return _servers_in(document.get("mcp"))  # in VS Code's settings.json


class _Reader:
    """Reads one file's entries. A mistake raises `ValueError`, which shows no value."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._warnings: list[str] = []
        # An editor keeps the file in a folder of its own, inside the workspace.
        self._workspace = path.parent
        if path.parent.name in (".vscode", ".cursor"):
            self._workspace = path.parent.parent

    def read(self, document: Any) -> HostFile:
        servers = _servers_in(document)
        if not isinstance(servers, dict):
            raise ValueError(
                'Write "mcpServers": {"NAME": {"command": ...}}, with a key for each.'
            )
        if "mcpServers" in document and "servers" in document:
            raise ValueError('It has both "mcpServers" and "servers". Keep one.')
        entries: dict[str, Entry] = {}
        for key, fields in servers.items():
            entry = self._entry(key, fields)
            if entry is None:
                continue
            entry.options.update(_supervision(key, fields))
            namespace = plain_name(key)
            if namespace in entries:
                raise ValueError(
                    f"{key}: An earlier server is also {namespace!r}. Rename one."
                )
            if namespace != key.strip():
                self._warnings.append(f"{key}: Its tools begin with {namespace}_.")
            entries[namespace] = entry
        if not entries:
            reasons = " ".join(self._warnings)
            raise ValueError(f"It has no server to start. {reasons}".strip())
        return HostFile(entries, self._warnings)

    def _entry(self, key: str, fields: Any) -> Entry | None:
        if not isinstance(fields, dict):
            raise ValueError(f'{key}: Make it an object with "command" or "url".')
        # Hosts write the keys that an entry does not use as null or "".
        fields = {name: one for name, one in fields.items() if one not in (None, "")}
        if _switch(fields, "disabled", False, key):
            return None
        if not _switch(fields, "enabled", True, key):
            return None
        kind = re.sub(r"[-_\s]", "", str(fields.get("type", "")).lower())
        if kind not in ("", "stdio", *_HTTP_TYPES):
            self._warnings.append(
                f"{key}: Skipped, since the type {kind!r} is not supported. "
                'If it also has a Streamable HTTP address, give that as type "http".'
            )
            return None

        addresses = [name for name in ("command", *_URL_KEYS) if name in fields]
        if kind == "stdio":
            addresses = [name for name in addresses if name == "command"]
        elif kind:
            addresses = [name for name in addresses if name != "command"]
        if len(addresses) != 1:
            raise ValueError(
                f'{key}: Give either "command" (type "stdio") or "url" (type "http").'
            )
        if addresses == ["command"]:
            self._warn_of_others(key, fields, _COMMAND_KEYS)
            return self._child(key, fields)
        self._warn_of_others(key, fields, (*addresses, "headers"))
        url = self._text(fields[addresses[0]], f"{key}.{addresses[0]}").strip()
        if not url.lower().startswith(("http://", "https://")):
            raise ValueError(f"{key}.url: Write it like https://mcp.example.com/mcp.")
        headers = self._table(fields.get("headers", {}), f"{key}.headers")
        headers = {name: value.strip() for name, value in headers.items()}
        return Entry(url, {"headers": headers})

    def _child(self, key: str, fields: dict[str, Any]) -> Entry | None:
        args = fields.get("args", [])
        if not isinstance(args, list):
            raise ValueError(f'{key}.args: Make it a list, as in ["-y", "name"].')
        command = self._program(fields["command"], f"{key}.command", bool(args))
        for index, word in enumerate(args):
            command.append(self._text(word, f"{key}.args[{index}]"))
        cwd = None
        if "cwd" in fields:
            folder = self._text(fields["cwd"], f"{key}.cwd").strip()
            cwd = str(self._workspace / os.path.expanduser(folder))
        if self._serves_this_file(command, cwd):
            self._warnings.append(f"{key}: Skipped, since it serves this same file.")
            return None
        env = self._table(fields.get("env", {}), f"{key}.env")
        return Entry(command, {"env": env, "cwd": cwd})

    def _program(self, value: Any, where: str, has_args: bool) -> list[str]:
        """Some hosts take a whole command line here."""
        program = os.path.expanduser(self._text(value, where).strip())
        if not program:
            raise ValueError(f"{where}: It is empty. Name a program.")
        if has_args or shutil.which(program):
            return [program]
        try:
            words = split_command(program)
        except ValueError as error:
            raise ValueError(f"{where}: {error}.") from None
        if shutil.which(words[0]):
            return words
        return [program]

    def _serves_this_file(self, command: list[str], cwd: str | None) -> bool:
        """Such an entry would start itself without end."""
        if not any("arbormcp" in word for word in command):
            return False
        paths = (os.path.join(cwd or "", os.path.expanduser(one)) for one in command)
        return str(self._path) in map(os.path.realpath, paths)

    def _warn_of_others(
        self, key: str, fields: dict[str, Any], used: tuple[str, ...]
    ) -> None:
        known = (*used, *_COMMON_KEYS)
        others = [name for name in fields if name not in known and fields[name]]
        if others:
            self._warnings.append(f"{key}: No effect here: {', '.join(others)}.")

    def _table(self, value: Any, where: str) -> dict[str, str]:
        if not isinstance(value, dict):
            raise ValueError(f"{where}: Make it an object of names and values.")
        table = {}
        for name, item in value.items():
            if item is None:
                continue
            text = self._text(item, f"{where}.{name}")
            if is_secret_key(name):
                add_secret(text)
            table[name.strip()] = text
        return table

    def _text(self, value: Any, where: str) -> str:
        """In one pass, so that a variable's value is never read as syntax."""
        if isinstance(value, bool):
            return str(value).lower()
        if isinstance(value, int | float):
            return str(value)
        if not isinstance(value, str) or "\0" in value:
            raise ValueError(f"{where}: Make it text, in quotes.")
        return _VARIABLE.sub(lambda found: self._variable(found, where), value)

    def _variable(self, found: re.Match[str], where: str) -> str:
        escaped, expression = found.groups()
        if escaped:
            return found[0][1:]
        if expression == "workspaceFolder":
            return str(self._workspace)
        if expression == "userHome":
            return os.path.expanduser("~")
        name, has_default, default = expression.removeprefix("env:").partition(":-")
        name = name.strip()
        if not _NAME.fullmatch(name):
            raise ValueError(
                f"{where}: Only a host can fill in ${{{name}}}. "
                "Write ${NAME}, and set that environment variable."
            )
        value = os.environ.get(name)
        if not value and has_default:
            return default
        if not value:
            raise ValueError(
                f"{where} reads the environment variable {name}, "
                "which is unset or empty. Set it."
            )
        if is_secret_key(name):
            add_secret(value)
        return value


def _supervision(key: str, fields: dict[str, Any]) -> dict[str, Any]:
    """The two keys that are ours, and no host's."""
    fields = {name: one for name, one in fields.items() if one not in (None, "")}
    options: dict[str, Any] = {}
    if _switch(fields, "required", False, key):
        options["required"] = True
    if "concurrency" in fields:
        count = str(fields["concurrency"]).strip()
        if not re.fullmatch(r"[1-9][0-9]{0,8}", count):
            raise ValueError(f"{key}.concurrency: Make it a whole number, 1 or more.")
        options["concurrency"] = int(count)
    return options


def _switch(fields: dict[str, Any], name: str, default: bool, key: str) -> bool:
    value = str(fields.get(name, default)).strip().lower()
    if value not in ("true", "false"):
        raise ValueError(f"{key}.{name}: Make it true or false.")
    return value == "true"
