"""Reads a host's list of servers, such as `mcp.json`, as that host's manual describes.

The layouts are those of Claude, Cursor, Windsurf, Cline, Gemini and Copilot
(`mcpServers`), VS Code (`servers`), Zed (`context_servers`) and Codex (`mcp_servers`).
A mistake raises `ValueError`, which names the key and shows no value.
"""

import os
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import asdict

from arbormcp._support.documents import parse_json, read_text
from arbormcp._support.text import plain_name
from arbormcp._wire.messages import Json

from . import restrictions
from .description import Address, Command, Config, ServerEntry, SignIn, Text
from .entries import (
    as_text,
    check_caller_texts,
    checked_url,
    finished,
    program_words,
)
from .layout import REMOTE_OPTIONS, MountOptions, checked
from .restrictions import Restrictions, look_up, names, normal_key, switch
from .variables import HostVariables, Unfilled, Variables, fixed, joined, read_env_file

_LIST_KEYS = ("mcpServers", "servers", "mcp.servers", "context_servers", "mcp_servers")
_WITHOUT_VARIABLES = ("context_servers", "mcp_servers")  # Zed and Codex have none.
# A host keeps its file in a folder of its own, inside the workspace.
_HOST_FOLDERS = (
    *(".vscode", ".vs", ".cursor", ".claude", ".gemini", ".copilot", ".github"),
    *(".zed", ".codex", ".roo", ".windsurf", ".amazonq", ".kiro/settings"),
)
# Files that belong to a user, and to no workspace.
_USERS_FILES = (
    *(".claude.json", "claude_desktop_config.json", "cline_mcp_settings.json"),
    *(".codeium/windsurf/*", "[Zz]ed/settings.json", "Code*/User/*"),
)

_STDIO_TYPES = ("stdio", "local")
_HTTP_TYPES = ("http", "streamablehttp", "sse", "remote")
_URL_KEYS = ("url", "serverUrl", "httpUrl")
_COMMAND_KEYS = ("command", "args", "env", "envFile", "env_vars", "cwd")
_ADDRESS_KEYS = (
    *("headers", "http_headers", "env_http_headers", "bearer_token_env_var"),
    *("headersHelper", "http_headers_helper", "auth", "oauth"),
)
_RESTRICTING_KEYS = (
    *restrictions.ENTRY_KEYS,
    *("include", "exclude", "scopes", "contract", "prompts", "resources"),
)
_COMMON_KEYS = ("type", "transportType", *REMOTE_OPTIONS, *_RESTRICTING_KEYS)
# These say how the host shows things, or when it need not ask the user.
_HOSTS_OWN_KEYS = (
    *("name", "description", "icon", "version", "gallery", "source", "settings", "dev"),
    *("autoApprove", "alwaysAllow", "trust", "alwaysLoad", "filterMapping"),
)
# The members of "oauth", and of Cursor's "auth", as arguments of `BrowserLogin`.
_SIGN_IN_KEYS = {
    "clientId": "client_id",
    "clientSecret": "client_secret",
    "issuer": "issuer",
}


def list_key(document: Any) -> str | None:
    """The key under which a document lists its servers. None if it is no host's."""
    keys = [key for key in _LIST_KEYS if _servers_at(document, key) is not None]
    if len(keys) > 1:
        raise ValueError(f'It has both "{keys[0]}" and "{keys[1]}". Keep one.')
    return keys[0] if keys else None


def _servers_at(document: Any, key: str) -> Any:
    for step in key.split("."):
        document = document.get(step) if isinstance(document, dict) else None
    return document


def read_host_file(
    path: Path, document: Json, key: str, outer: Variables, served: Path
) -> Config:
    """`key` is what `list_key` gave. An entry that lacks a variable is left out.

    `outer` has the environment, and gathers the secrets. `served` is the file that is
    run: this one, or one that names it in `servers_from`.
    """
    servers = _servers_at(document, key)
    if not isinstance(servers, dict):
        raise ValueError(
            f'Write "{key}": {{"NAME": {{"command": ...}}}}, with a key for each.'
        )
    restrictions.refuse_unknown_settings(document)
    reader = _Reader(path, document, key, outer, served)
    entries: dict[str, ServerEntry] = {}
    unfilled = []
    for name, fields in servers.items():
        if not isinstance(fields, dict):
            raise ValueError(f'{name}: Make it an object with "command" or "url".')
        try:
            entry = reader.entry(name, fields)
        except Unfilled as error:
            if switch(fields, "required", False, f"{name}."):
                raise
            unfilled.append(f"{error} Until then, {name} is left out.")
            continue
        if entry is None:
            continue
        namespace = plain_name(name)
        if namespace in entries:
            raise ValueError(
                f"{name}: An earlier server is also {namespace!r}. Rename one."
            )
        if namespace != name.strip():
            reader.warnings.append(f"{name}: Its tools begin with {namespace}_.")
        entries[namespace] = entry
    return Config(
        name="gateway",
        servers=entries,
        left_out=frozenset(map(plain_name, servers)).difference(entries),
        unfilled=unfilled,
        warnings=reader.warnings,
    )


def _workspace_of(path: Path) -> Path:
    """Where the host would start the servers of this file.

    A user's own file applies to whichever project they are in. Were its servers to
    start beside it, an argument such as `.` would give them the whole home directory.
    """
    if any(path.match(pattern) for pattern in _USERS_FILES):
        return Path.cwd()
    for folder in _HOST_FOLDERS:
        if path.parent.match(folder):
            above = path.parents[len(folder.split("/"))]
            return Path.cwd() if above.resolve() == Path.home().resolve() else above
    return path.parent


def _settings_around(path: Path, document: Json) -> list[Json]:
    """The tables in which the host looks for restrictions on this file's servers."""
    settings = [document]
    projects = document.get("projects")  # in ~/.claude.json
    if isinstance(projects, dict) and isinstance(projects.get(os.getcwd()), dict):
        settings.append(projects[os.getcwd()])
    if path.name == ".mcp.json":
        for name in ("settings.json", "settings.local.json"):
            settings.append(_neighbour(path.parent / ".claude" / name))
    if path.parent.name == ".gemini":
        states = _neighbour(path.with_name("mcp-server-enablement.json"))
        off = [name for name in states if not switch(states[name], "enabled", True)]
        settings.append({"mcp": {"excluded": off}})
    return settings


def _neighbour(path: Path) -> Json:
    """Another file of the same host, which may be missing but must be readable."""
    if not os.path.lexists(path):
        return {}
    try:
        document = parse_json(read_text(path).strip() or "{}")
        if not isinstance(document, dict):
            raise ValueError("Make it an object.")
    except ValueError as error:
        raise ValueError(f"{path} may restrict its servers. {error}") from None
    return document


class _Reader:
    """Reads the entries of one file, and gathers what it passes over."""

    def __init__(
        self, path: Path, document: Json, key: str, outer: Variables, served: Path
    ) -> None:
        self._served = {os.path.realpath(path), os.path.realpath(served)}
        self.warnings: list[str] = []
        # Not resolved: a link in a workspace belongs to it, wherever it leads.
        self._path = path = Path(os.path.abspath(path))
        self._is_codex = key == "mcp_servers"
        self._workspace = _workspace_of(path)
        self._settings = _settings_around(path, document)
        self._variables = Variables(self._workspace, outer.environment, outer.secrets)
        self._host_variables = None
        if key not in _WITHOUT_VARIABLES:
            self._host_variables = self._variables_of(document, key)

    def _variables_of(self, document: Json, key: str) -> HostVariables:
        folder, name = self._path.parent.name, self._path.name.lower()
        is_gemini = key == "mcpServers" and (
            folder == ".gemini" or name == "settings.json"
        )
        is_copilot = folder == ".copilot" or name == "mcp-config.json"
        environment = self._variables.environment
        if is_gemini:
            files = self._path.with_name(".env"), self._workspace / ".env"
            for file in [one for one in files if one.is_file()][:1]:
                try:
                    environment = {**read_env_file(file), **environment}
                except Unfilled as error:
                    self.warnings.append(str(error))
        inputs = document.get("inputs") or _servers_at(document, "mcp.inputs")
        variables = Variables(self._workspace, environment, self._variables.secrets)
        return HostVariables(variables, inputs, has_bare_names=is_gemini or is_copilot)

    def entry(self, key: str, fields: Json) -> ServerEntry | None:
        """None for a server that is left out. Raises `Unfilled` too."""
        where = f"{key}."
        limits = Restrictions(key, fields, self._settings)
        if limits.is_off:
            return None
        is_required = switch(fields, "required", False, where)
        obstacle = limits.obstacle or _unsupported(fields)
        if obstacle and is_required:
            raise ValueError(f"{key}: It is required, but {obstacle}.")
        if obstacle:
            self.warnings.append(f"{key}: Skipped, since {obstacle}.")
            return None

        address = _address_key(key, fields)
        target: Command | Address
        if address == "command":
            self._check_other_keys(key, fields, _COMMAND_KEYS)
            target = self._command(where, fields)
        else:
            self._check_other_keys(key, fields, (address, *_ADDRESS_KEYS))
            target = self._address(where, fields, address)
        if not limits.admits(target):
            return None
        if isinstance(target, Command) and self._serves_this_file(target):
            self.warnings.append(f"{key}: Skipped, since it serves this same file.")
            return None
        self.warnings += [f"{key}: {warning}" for warning in limits.warnings]
        options = asdict(self._options(where, fields, limits))
        entry = ServerEntry(
            key=key, target=target, rules=limits.tool_rules(), **options
        )
        entry = finished(entry, self._variables, partial(self._text, own={}))
        check_caller_texts(entry)
        return entry

    def _options(self, where: str, fields: Json, limits: Restrictions) -> MountOptions:
        """The keys that are ours, and no host's."""
        given = {key: look_up(fields, key) for key in MountOptions.__struct_fields__}
        if given["contract"] is not None:
            given["contract"] = self._fixed(given["contract"], f"{where}contract")
        given["tools"] = limits.tool_options
        for key in ("include", "exclude", "scopes"):
            given[key] = names(fields, key, where)
        if self._is_codex:  # Its scopes are those that it asks for, and not demands.
            given["scopes"] = None
        return checked(MountOptions, given, where)

    def _check_other_keys(self, key: str, fields: Json, used: tuple[str, ...]) -> None:
        known = {normal_key(one) for one in (*used, *_COMMON_KEYS, *_HOSTS_OWN_KEYS)}
        others = []
        for name, value in fields.items():
            if normal_key(name) not in known and value not in (None, ""):
                restrictions.refuse_if_restricting(
                    name, value, _RESTRICTING_KEYS, f"{key}."
                )
                if value:
                    others.append(name)
        if others:
            self.warnings.append(f"{key}: No effect here: {', '.join(others)}.")

    def _command(self, where: str, fields: Json) -> Command:
        command = look_up(fields, "command")
        if isinstance(command, dict):  # Zed's older layout
            fields = {**fields, **command, "command": command.get("path")}
        env = self._environment(where, fields)
        folder = self._text(look_up(fields, "cwd") or "", f"{where}cwd", env)
        cwd = self._variables.directory(folder)
        args = look_up(fields, "args") or []
        if not isinstance(args, list):
            raise ValueError(f'{where}args: Make it a list, as in ["-y", "name"].')
        place = f"{where}command"
        program = fixed(self._text(look_up(fields, "command"), place, env), place)
        words = program_words(program, cwd, place, has_args=bool(args))
        for index, word in enumerate(args):
            words.append(self._text(word, f"{where}args[{index}]", env))
        return Command(words, env, cwd)

    def _environment(self, where: str, fields: Json) -> dict[str, Text]:
        """The child's variables: those passed on, then the file's, then the entry's."""
        env: dict[str, Text] = {}
        passed_on = look_up(fields, "env_vars") or []
        for one in passed_on if isinstance(passed_on, list) else [passed_on]:
            name = str(one.get("name") if isinstance(one, dict) else one)
            if value := self._variables.environment.get(name):
                env[name] = value
        if (file := look_up(fields, "envFile")) is not None:
            path = self._variables.path(self._fixed(file, f"{where}envFile"))
            env |= read_env_file(path)
        env |= self._table(fields, "env", where, env)
        self._variables.note_secrets(env)
        return env

    def _serves_this_file(self, command: Command) -> bool:
        """Such an entry would start itself without end."""
        words = [word for word in command.words if isinstance(word, str)]
        if not any("arbormcp" in word for word in words):
            return False
        paths = (Path(str(command.cwd), os.path.expanduser(one)) for one in words)
        return not self._served.isdisjoint(map(os.path.realpath, paths))

    def _address(self, where: str, fields: Json, url_key: str) -> Address:
        text = self._text(look_up(fields, url_key), where + url_key, {})
        url, variables = checked_url(text, where + url_key), self._variables
        headers = self._table(fields, "headers", where, {})
        headers |= self._table(fields, "http_headers", where, {})
        for name, text in self._table(fields, "env_http_headers", where, {}).items():
            variable = fixed(text, f"{where}env_http_headers")
            if variables.environment.get(variable, "").strip():
                headers[name] = variables.required(variable, where)
        if variable := look_up(fields, "bearer_token_env_var"):
            token = variables.required(str(variable), f"{where}bearer_token_env_var")
            variables.secrets.add(token)
            headers["Authorization"] = f"Bearer {token.strip()}"
        auth = look_up(fields, "auth")
        if isinstance(auth, str) and "${" in auth:
            key = self._text(auth.strip(), f"{where}auth", {})
            variables.note_secrets({"token": key})
            headers["Authorization"] = joined("Bearer ", key)
        for name, text in headers.items():
            headers[name] = text.strip() if isinstance(text, str) else text
        variables.note_secrets(headers)

        helper = look_up(fields, "headersHelper") or look_up(
            fields, "http_headers_helper"
        )
        has_header = "authorization" in map(str.lower, headers)
        of_caller = str(auth).strip().lower() == "caller"
        if of_caller and (helper is not None or has_header):
            raise ValueError(
                f'{where}auth: With "caller", give no Authorization or helper.'
            )
        if helper is not None:
            if not isinstance(helper, str):
                raise ValueError(f"{where}headersHelper: Make it a command, in quotes.")
            # Its shell fills in the variables, and so keeps their values as data.
            return Address(url, headers, (helper, str(self._workspace)))
        if has_header:
            return Address(url, headers)
        return Address(url, headers, sign_in=self._sign_in(where, fields, of_caller))

    def _sign_in(self, where: str, fields: Json, of_caller: bool) -> SignIn | None:
        """As in the hosts, the user signs in if the server asks for that."""
        key = "auth" if look_up(fields, "oauth") is None else "oauth"
        given = look_up(fields, key)
        if of_caller and not isinstance(given, dict):
            given = True
        table = given if isinstance(given, dict) else {}
        where = f"{where}{key}."
        if given is False or not switch(table, "enabled", True, where):
            return None
        if not (isinstance(given, dict) or given in (None, True, "oauth")):
            raise ValueError(
                f'{where[:-1]}: Make it "oauth", "caller", false or an object.'
            )
        arguments: dict[str, Any] = {}
        for name, argument in _SIGN_IN_KEYS.items():
            if (value := look_up(table, name)) is not None:
                arguments[argument] = self._fixed(value, where + name)
        self._variables.note_secrets(arguments)
        if (port := _whole_number(table, "callbackPort", where)) and not of_caller:
            arguments["port"] = port
        scopes = names(fields if self._is_codex else table, "scopes", where)
        if scopes is not None:
            arguments["scopes"] = " ".join(scopes).split()
        return SignIn(of_caller, arguments)

    def _table(
        self, fields: Json, key: str, where: str, own: Mapping[str, Text]
    ) -> dict[str, Text]:
        table = look_up(fields, key) or {}
        if not isinstance(table, dict):
            raise ValueError(f"{where}{key}: Make it an object of names and values.")
        return {
            name.strip(): self._text(value, f"{where}{key}.{name}", own)
            for name, value in table.items()
            if value is not None
        }

    def _fixed(self, value: Any, where: str) -> str:
        return fixed(self._text(value, where, {}), where)

    def _text(self, value: Any, where: str, own: Mapping[str, Text]) -> Text:
        """A value with its variables filled in. `own` are the entry's own."""
        if isinstance(value, int | float):
            return as_text(value)
        if not isinstance(value, str):
            raise ValueError(f"{where}: Make it text, in quotes.")
        if "\0" in value:
            raise ValueError(f"{where}: Remove the NUL character from it.")
        if self._host_variables is None:
            return value
        return self._host_variables.expand(value, where, own)


def _type_of(fields: Json) -> str:
    kind = look_up(fields, "type") or look_up(fields, "transportType") or ""
    return normal_key(str(kind))


def _unsupported(fields: Json) -> str | None:
    """Why an entry that is right for its host cannot be served, if so."""
    kind = _type_of(fields)
    if kind not in ("", *_STDIO_TYPES, *_HTTP_TYPES):
        return f"the type {kind!r} is not supported"
    if str(look_up(fields, "url")).startswith(("unix:", "pipe:", "ws:", "wss:")):
        return "its URL is not HTTP"
    is_extension = "settings" in fields or fields.get("source") == "extension"
    if is_extension and not any(fields.get(key) for key in ("command", *_URL_KEYS)):
        return "an extension of its host provides it"
    return None


def _address_key(key: str, fields: Json) -> str:
    """The one key that says where the server is."""
    kind = _type_of(fields)
    keys = [
        name for name in ("command", *_URL_KEYS) if look_up(fields, name) is not None
    ]
    if kind:
        keys = [name for name in keys if (name == "command") == (kind in _STDIO_TYPES)]
    if len(keys) != 1:
        raise ValueError(
            f'{key}: Give either "command" (type "stdio") or "url" (type "http").'
        )
    return keys[0]


def _whole_number(table: Json, key: str, where: str) -> int | None:
    value = look_up(table, key)
    if value is None:
        return None
    digits = str(value).strip().removesuffix(".0")
    if not re.fullmatch(r"[1-9][0-9]{0,8}", digits):
        raise ValueError(f"{where}{key}: Make it a whole number, 1 or more.")
    return int(digits)
