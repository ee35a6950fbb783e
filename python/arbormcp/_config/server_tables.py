"""Reads the `[servers.NAME]` tables of our own layout. Mistakes raise `ValueError`."""

import re
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from typing import Any

from msgspec.structs import asdict, replace

from arbormcp._support.text import plain_name
from arbormcp._wire.messages import present

from .description import API, Address, Command, Config, ServerEntry, SignIn, Text
from .entries import (
    as_text,
    check_caller_texts,
    checked_url,
    finished,
    program_words,
)
from .layout import REMOTE_OPTIONS, MountOptions, ServerTable, ToolTable, Word
from .variables import Variables, joined

# The places whose variables may be a caller's, and are filled in here.
FILLED_LATER = (
    r"^servers\.[^.]*\.((args|cwd|env|headers|auth|credentials)\b|tools\..*\.arguments)"
)

_API_OPTIONS = (
    *("base_url", "names", "slashes", "output_schemas"),
    *("allow_references", "http_options"),
)
_OF_MCP_SERVERS = (*(one for one in REMOTE_OPTIONS if one != "required"), "contract")
# The keys that go with only some kinds of server.
_KEYS_OF = {
    "command": ("args", "cwd", "env", *_OF_MCP_SERVERS),
    "url": ("headers", "auth", "oauth", *_OF_MCP_SERVERS),
    "openapi": ("headers", "auth", "credentials", *_API_OPTIONS),
}


class ServerTables:
    """Makes entries of one file's tables. `hosts` is what `servers_from` has given."""

    def __init__(self, hosts: Config, variables: Variables) -> None:
        self._hosts = hosts
        self._variables = variables
        self.warnings: list[str] = []

    def entry(
        self, name: str, table: ServerTable, written: Collection[str]
    ) -> ServerEntry | None:
        """None if it is left out. `written` are the keys that the table has."""
        where, namespace = f"servers.{name}", plain_name(name)
        kinds = [kind for kind in _KEYS_OF if getattr(table, kind) is not None]
        if len(kinds) > 1:
            raise ValueError(f"{where}: It has {kinds[0]} and {kinds[1]}. Keep one.")
        base = self._hosts.servers.get(namespace)
        if base is None and not kinds:
            self._check_left_out(where, namespace, table)
            return None
        if not table.enabled:
            return None
        if namespace != name.strip():
            self.warnings.append(f"{where}: Its tools begin with {namespace}_.")
        if base is not None and kinds:
            self.warnings.append(
                f"{where}: It takes the place of the entry in servers_from. "
                f"To add to that entry, remove {kinds[0]}."
            )
            base = None
        if base is None:
            target = self._bare_target(where, table)
        elif "args" in written:
            raise ValueError(f"{where}.args: Give command too, or edit servers_from.")
        else:
            target = base.target
        _check_keys(where, target, written)
        options = {key: getattr(table, key) for key in MountOptions.__struct_fields__}
        entry = ServerEntry(key=where, target=target, **options)
        entry = finished(entry, self._variables, self._variables.expand)
        entry = replace(entry, target=self._with_settings(where, target, table))
        if base is not None:
            entry = _added(base, entry, written)
        check_caller_texts(entry)
        return entry

    def _check_left_out(self, where: str, namespace: str, table: ServerTable) -> None:
        """For a table that has nothing to add to."""
        if namespace not in self._hosts.left_out:
            close = get_close_matches(namespace, self._hosts.servers, 1)
            raise ValueError(
                f"{where}: Give it a command, url or openapi, or the name of an entry "
                "in servers_from." + (f" Did you mean {close[0]}?" if close else "")
            )
        if table.required and table.enabled:
            reasons = " ".join(self._hosts.unfilled)
            raise ValueError(
                f"{where}.required: Its entry in servers_from is left out. "
                + (reasons or "Turn it on there, or remove this key.")
            )

    def _bare_target(self, where: str, table: ServerTable) -> Command | Address | API:
        """Without what a table can also add to a host's entry."""
        folder = str(self._variables.folder)
        if table.url is not None:
            return Address(checked_url(table.url, f"{where}.url"), {})
        if table.command is not None:
            cwd = self._cwd(where, table) or folder
            words = program_words(
                table.command, cwd, f"{where}.command", has_args=bool(table.args)
            )
            for index, word in enumerate(table.args):
                words.append(self._text(word, f"{where}.args[{index}]"))
            return Command(words, {}, cwd)
        if table.include == []:
            raise ValueError(f"{where}.include: It leaves no operation. Name some.")
        options = {name: getattr(table, name) for name in _API_OPTIONS}
        options["allow_references"] = [
            one if "://" in one else str(self._variables.path(one))
            for one in table.allow_references
        ]
        credentials = self._texts(table.credentials, f"{where}.credentials")
        self._variables.secrets.update(
            one for one in credentials.values() if isinstance(one, str)
        )
        return API((table.openapi or "").strip(), folder, {}, credentials, options)

    def _with_settings(
        self, where: str, target: Command | Address | API, table: ServerTable
    ) -> Command | Address | API:
        if isinstance(target, Command):
            env = target.env | self._texts(table.env, f"{where}.env")
            return replace(target, env=env, cwd=self._cwd(where, table) or target.cwd)
        headers = self._texts(table.headers, f"{where}.headers")
        sign_in = self._sign_in(where, table)
        has_header = "authorization" in map(str.lower, headers)
        if table.auth is not None and has_header:
            raise ValueError(f"{where}: Give either auth or an Authorization header.")
        if table.auth is not None and sign_in is None:
            key = self._text(table.auth.strip(), f"{where}.auth")
            headers["Authorization"], has_header = joined("Bearer ", key), True
            self._variables.note_secrets({"token": key})
        replaced = {name.lower() for name in headers}
        if sign_in is not None:
            replaced.add("authorization")
        kept = {k: v for k, v in target.headers.items() if k.lower() not in replaced}
        target = replace(target, headers=kept | headers)
        if isinstance(target, API):
            if sign_in is not None:
                raise ValueError(
                    f"{where}.auth: An API has no sign-in. Write ${{caller:NAME}} for "
                    "each caller's own token."
                )
        elif has_header or sign_in is not None:
            return replace(target, sign_in=sign_in, headers_helper=None)
        return target

    def _sign_in(self, where: str, table: ServerTable) -> SignIn | None:
        word = (table.auth or "").strip().lower()
        if word in ("caller", "oauth"):
            arguments = present(**asdict(table.oauth)) if table.oauth else {}
            self._variables.note_secrets(arguments)
            return SignIn(word == "caller", arguments)
        # So that a misspelt word is never sent as a key.
        if table.auth is not None and "${" not in word:
            raise ValueError(
                f'{where}.auth: Make it "caller", "oauth", or a variable that holds a '
                'bearer key, as in "${NAME}".'
            )
        if table.oauth is not None:
            raise ValueError(f'{where}.oauth: Set auth to "caller" or "oauth" too.')
        return None

    def _cwd(self, where: str, table: ServerTable) -> Text | None:
        if table.cwd is None:
            return None
        return self._variables.directory(self._text(table.cwd, f"{where}.cwd"))

    def _texts(self, table: Mapping[str, Word], where: str) -> dict[str, Text]:
        for name, value in table.items():
            bare = re.fullmatch(r"(?:\w+ )?\$([A-Z_][A-Z0-9_]*)", as_text(value))
            if bare and bare[1] in self._variables.environment:
                raise ValueError(f"{where}.{name}: Write a variable as ${{NAME}}.")
        texts = {
            name.strip(): self._text(value, f"{where}.{name}")
            for name, value in table.items()
        }
        self._variables.note_secrets(texts)
        return texts

    def _text(self, value: Word, where: str) -> Text:
        return self._variables.expand(as_text(value), where)


def _check_keys(
    where: str, target: Command | Address | API, written: Collection[str]
) -> None:
    kind = {Command: "command", Address: "url", API: "openapi"}[type(target)]
    for key in written:
        others = [other for other, keys in _KEYS_OF.items() if key in keys]
        if others and kind not in others:
            raise ValueError(
                f"{where}.{key}: It goes with {' or '.join(others)}, and this server "
                f"has {kind}. Remove it."
            )


def _added(
    base: ServerEntry, table: ServerEntry, written: Collection[str]
) -> ServerEntry:
    """A host's entry with a table's options. It keeps all of its restrictions."""
    if base.include is not None and table.include is not None:
        raise ValueError(
            f"{table.key}.include: Its entry in servers_from has one too. Keep one."
        )
    changes: dict[str, Any] = {
        key: value
        for key, value in asdict(table).items()
        if key in written and value is not None
    }
    tools = dict(base.tools)
    for pattern, options in table.tools.items():
        tools[pattern] = _added_tool(tools.get(pattern, ToolTable()), options)
    changes.update(
        exclude=base.exclude + table.exclude,
        scopes=base.scopes + table.scopes,
        tools=tools,
        prompts=base.prompts and table.prompts,
        resources=base.resources and table.resources,
    )
    return replace(base, key=table.key, target=table.target, **changes)


def _added_tool(base: ToolTable, table: ToolTable) -> ToolTable:
    changes = present(**asdict(table))
    if base.scopes and table.scopes is not None:
        changes["scopes"] = base.scopes + table.scopes
    if base.arguments and table.arguments is not None:
        changes["arguments"] = base.arguments | table.arguments
    return replace(base, **changes)
