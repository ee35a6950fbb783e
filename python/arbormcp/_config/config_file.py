"""Reads a config file of any layout, and holds the rules of our own.

A mistake raises `ValueError`, which names the key and shows no value.
"""

import os
import re
from collections import ChainMap
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from arbormcp._log.redaction import MAX_SECRET_LENGTH, quote_secret_names
from arbormcp._support.documents import naming_file, parse_json, parse_toml, read_text
from arbormcp._support.settings import SETTINGS
from arbormcp._support.text import plain_name
from arbormcp._wire.messages import Json
from arbormcp._wire.principal import SHARED_KEY_NAME

from .description import Config, Key, ServerEntry
from .entries import as_text, expand_all
from .host_file import list_key, read_host_file
from .layout import FORMAT, File, KeyTable, ListEntry, PluginEntry, checked
from .server_tables import FILLED_LATER, ServerTables
from .slips import likely_slips
from .variables import NAME, Variables, fixed, read_env_file

_PARSERS = {".json": parse_json, ".jsonc": parse_json, ".toml": parse_toml}
_OWN_KEYS = {"servers_from", "keys"}  # No host's file has them.


def read_config(path: Path) -> Config:
    """Raises `StartupError`, naming the file, the key and the fix."""
    with naming_file(path):
        document, key = _parse(path)
        variables = Variables(Path(os.path.abspath(path)).parent, os.environ, set())
        if key is None:
            config = _read_own(path, document, variables)
        else:
            config = read_host_file(path, document, key, variables, path)
            if not config.servers:
                reasons = " ".join([*config.unfilled, *config.warnings])
                raise ValueError(f"It has no server to start. {reasons}".strip())
        # A longer one is a document, such as the instructions.
        secrets = (one for one in variables.secrets if len(one) <= MAX_SECRET_LENGTH)
        return replace(
            config,
            secrets=frozenset(secrets),
            unfilled=[*map(quote_secret_names, config.unfilled)],
            warnings=[*map(quote_secret_names, config.warnings)],
        )


def _parse(path: Path) -> tuple[Json, str | None]:
    """The document and, if it is a host's, the key of its list of servers."""
    text = read_text(path)
    parse = _PARSERS.get(path.suffix.lower())
    if parse is None:
        raise ValueError("A config file is TOML or JSON. Name it .toml or .json.")
    document = parse(text)
    if not isinstance(document, dict):
        raise ValueError('The whole file: Make it an object, with keys such as "name".')
    key = list_key(document)
    own = document.keys() & _OWN_KEYS
    # VS Code has `servers` too, but in JSON, and with no `name`.
    if key == "servers" and (own or "name" in document or parse is parse_toml):
        return document, None
    if key is not None and own:
        raise ValueError(
            f'{min(own)}: It has no effect beside "{key}". Put it in a file of its '
            "own, which names this one in servers_from."
        )
    return document, key


def _read_own(path: Path, document: Json, variables: Variables) -> Config:
    version = document.get("format")
    if type(version) is int and version > FORMAT:
        raise ValueError(
            f"format: It is {version}, and this arbormcp reads format {FORMAT}. "
            "Upgrade arbormcp."
        )
    if isinstance(document.get("env_file"), str):
        name = expand_all(document["env_file"], "env_file", variables.expand)
        from_file = _env_file(variables.path(name))
        variables.env_file = name
        # Before the environment, which no reload can change.
        variables.environment = ChainMap(from_file, os.environ)
    file = checked(File, _prepared(document, variables))
    has_servers = bool(document.keys() & {"servers", *_OWN_KEYS})
    if file.name is None and not has_servers:
        raise ValueError("name: It is missing. Add it, as text in quotes.")

    config = _hosts_servers(path, file.servers_from, variables)
    config = _with_tables(config, file, document.get("servers"), variables)
    config = replace(config, keys=_keys(file.keys, variables))
    return replace(
        config,
        name=config.name if file.name is None else _word(file.name, "name"),
        version=_word(file.version, "version"),
        instructions=file.instructions,
        tool_search=file.tool_search,
        plugins=[
            PluginEntry(_word(one.use, f"plugins[{index}].use"), one.config)
            for index, one in enumerate(file.plugins)
        ],
        lists=_lists(file.lists),
        warnings=[*config.warnings, *likely_slips(config)],
    )


def _env_file(path: Path) -> dict[str, str]:
    try:
        values = read_env_file(path)
    except ValueError as error:
        raise ValueError(f"env_file: {error}") from None
    for setting in SETTINGS:
        # It may be a restriction, and must not be passed over.
        is_lost = values.get(setting, "") not in ("", os.environ.get(setting))
        if is_lost and setting.startswith("MCP_"):
            raise ValueError(
                f"env_file: The setting {setting} has no effect there. "
                "Move it to the environment."
            )
    return values


def _prepared(document: Json, variables: Variables) -> Json:
    """With the variables filled in, but for those that may be a caller's or a key's.

    The types then read `"${LIMIT}"` as a number, and never take a secret apart.
    """

    def expand(text: str, where: str) -> Any:
        if where.startswith("keys.") and re.search(r"\.(secrets|values)\b", where):
            return text
        if where.startswith("servers.") and re.search(FILLED_LATER, where):
            return text
        return variables.expand(text, where)

    for section in ("servers", "keys"):
        tables = document.get(section) or {}
        if not isinstance(tables, dict):
            raise ValueError(f"{section}: Give each a name, as in [{section}.NAME].")
        for name, table in tables.items():
            if not isinstance(table, dict):
                raise ValueError(
                    f"{section}.{name}: Make it a table. In TOML, begin each with "
                    f"[{section}.NAME]."
                )
            if not re.fullmatch(r"[^.]*[^.\s][^.]*", name) and section == "servers":
                raise ValueError(f"servers.{name}: Give it a name, without a dot.")
            # The types would split these texts at their commas.
            if isinstance(table.get("args"), str):
                raise ValueError(
                    f'{section}.{name}.args: Make it a list, as in ["-y", "name"].'
                )
            for key in ("scopes", "include", "exclude", "contract"):
                # They would take it for no restriction.
                if isinstance(table.get(key), str) and not table[key].strip():
                    raise ValueError(
                        f"{section}.{name}.{key}: Remove it, or fill it in."
                    )
            if isinstance(table.get("secrets"), str):
                table["secrets"] = [table["secrets"]]
    prepared: Json = expand_all(document, "", expand)
    return prepared


def _word(text: str, where: str) -> str:
    if not text.strip():
        raise ValueError(f"{where}: Make it non-empty text, in quotes.")
    return text.strip()


def _lists(entries: list[ListEntry]) -> list[ListEntry]:
    lists: dict[str, ListEntry] = {}
    for index, entry in enumerate(entries):
        id = _word(entry.id, f"lists[{index}].id")
        if id in lists:
            raise ValueError(
                f"lists[{index}].id: An earlier list has the id {id!r}. Rename one."
            )
        lists[id] = ListEntry(id, entry.items, entry.title and entry.title.strip())
    return list(lists.values())


def _hosts_servers(served: Path, names: list[str], variables: Variables) -> Config:
    """Those of `servers_from`, as one description."""
    whole = Config(name="gateway")
    for name in map(str.strip, names):
        path = variables.path(name)
        try:
            document, key = _parse(path)
            if key is None:
                raise ValueError('Name the file of a host, with "mcpServers" or so.')
            config = read_host_file(path, document, key, variables, served)
        except ValueError as error:
            raise ValueError(f"servers_from: {name}: {error}") from None
        for namespace in config.servers.keys() & whole.servers.keys():
            raise ValueError(
                f"servers_from: {name}: An earlier file has a server {namespace!r} "
                "too. Rename one."
            )
        whole = replace(
            whole,
            servers=whole.servers | config.servers,
            left_out=whole.left_out | config.left_out,
            unfilled=whole.unfilled + [f"{name}: {one}" for one in config.unfilled],
            warnings=whole.warnings + [f"{name}: {one}" for one in config.warnings],
        )
    return whole


def _with_tables(
    config: Config, file: File, written: Json | None, variables: Variables
) -> Config:
    """The hosts' servers, and then those of `[servers.*]`."""
    tables = ServerTables(config, variables)
    servers: dict[str, ServerEntry | None] = dict(config.servers)
    seen = set()
    for name, table in file.servers.items():
        namespace = plain_name(name)
        if namespace in seen:
            raise ValueError(
                f"servers.{name}: An earlier server is also {namespace!r}. Rename one."
            )
        seen.add(namespace)
        servers[namespace] = tables.entry(name, table, (written or {})[name].keys())
    return replace(
        config,
        servers={name: entry for name, entry in servers.items() if entry is not None},
        left_out=config.left_out | {name for name in servers if not servers[name]},
        warnings=config.warnings + tables.warnings,
    )


def _keys(tables: dict[str, KeyTable], variables: Variables) -> dict[str, Key]:
    keys: dict[str, Key] = {}
    holders: dict[str, str] = {}
    for written, table in tables.items():
        name, where = written.strip(), f"keys.{written}"
        # With a '#' it could pass for a person who signs in.
        if not name or "#" in name or name == SHARED_KEY_NAME or name in keys:
            raise ValueError(
                f"{where}: Give it a name of its own, without '#', and other than "
                f"{SHARED_KEY_NAME}."
            )
        key = keys[name] = _key(table, where, variables)
        for secret in key.secrets:
            if (holder := holders.setdefault(secret, name)) != name:
                raise ValueError(
                    f"{where}.secrets: The key {holder} has one of them too. "
                    "Give each key its own."
                )
    return keys


def _key(table: KeyTable, where: str, variables: Variables) -> Key:
    def secret(text: str, where: str) -> str:
        value = fixed(variables.expand(text, where), where).strip()
        if re.fullmatch(rf"\$({NAME})|%({NAME})%|\{{\{{.*\}}\}}", text.strip()):
            # Taken as written, it would be a key that anyone could guess.
            raise ValueError(f"{where}: Write a variable as ${{NAME}}.")
        return _word(value, where)

    secrets = []
    for index, text in enumerate(table.secrets):
        secrets.append(secret(text, f"{where}.secrets[{index}]"))
        if not re.fullmatch(r"[!-~]{1,4096}", secrets[-1]):
            raise ValueError(
                f"{where}.secrets[{index}]: Make it one word of printable ASCII, "
                "as `openssl rand -hex 32` gives."
            )
    values = {}
    for name, value in table.values.items():
        place = f"{where}.values.{name}"
        if not re.fullmatch(NAME, name.strip()) or name.strip() == "id":
            raise ValueError(f"{place}: Name it like a variable, and other than id.")
        values[name.strip()] = secret(as_text(value), place)
    if table.unrestricted and table.scopes:
        raise ValueError(f"{where}: Give either scopes or unrestricted.")
    variables.secrets.update(secrets)
    scopes = frozenset(" ".join(table.scopes).split())
    return Key(secrets, None if table.unrestricted else scopes, values)
