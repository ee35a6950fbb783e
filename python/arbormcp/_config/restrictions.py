"""What a host's file forbids: whole servers, or some of their tools.

A restriction never only warns. It holds as in the host; or, where we cannot do as the
host does, the server or tool is left out; or, where it cannot be understood, reading
raises `ValueError`. Keys are compared by `normal_key`, so each spelling of one holds.
"""

import re
from collections.abc import Iterator
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any

from arbormcp._schema.faults import UnknownKey
from arbormcp._support.patterns import Pattern, split_patterns
from arbormcp._wire.messages import Json

from .description import Address, Command, ToolRules
from .layout import ToolTable, sentence

# The keys of an entry. Hosts have different names for the two lists.
_DENIED_TOOLS = ("excludeTools", "disabledTools")
_ALLOWED_TOOLS = ("includeTools", "enabledTools", "allowedTools")
ENTRY_KEYS = (
    *_DENIED_TOOLS,
    *_ALLOWED_TOOLS,
    *("disabled", "enabled", "isActive", "tools", "sandboxEnabled", "sandbox"),
    *("default_tools_approval_mode", "omit_tools_from", "environment_id"),
)

# The settings around the list of servers.
_ALLOWED_SERVERS = ("mcp.allowed", "allowMCPServers")
_DENIED_SERVERS = (
    *("mcp.excluded", "excludeMCPServers"),
    *("disabledMcpServers", "disabledMcpjsonServers"),
)
_DENIED_EVERYWHERE = ("tools.exclude", *_DENIED_TOOLS)
_SETTINGS = (
    *(*_ALLOWED_SERVERS, *_DENIED_SERVERS, *_DENIED_EVERYWHERE),
    *("allowedMcpServers", "deniedMcpServers"),
)
# Near those, and only saying what the user need not be asked about.
_APPROVALS = ("enabledMcpjsonServers", "allowedTools")

# Words by which a key that we do not know shows that it restricts.
_DENYING = "disab|exclu|deny|denied|block|blacklist|forbid|restrict|readonly|sandbox"
_ALLOWING = "enab|inclu|allow|whitelist|filter|permi|confirm|approval|polic"

_CODEX_ASKS = ("prompt", "writes")
_CODEX_TOOL_KEYS = ("enabled", "disabled", "approval_mode", "output_token_limit")
_TOOL_OPTIONS = {name.replace("_", ""): name for name in ToolTable.__struct_fields__}


def normal_key(key: str) -> str:
    """The same for `disabledTools`, `disabled_tools` and `Disabled-Tools`."""
    return re.sub(r"[-_\s]", "", key).lower()


def look_up(table: Any, path: str) -> Any:
    """The value at a path such as `mcp.allowed`, nested or written as one key."""
    wanted = normal_key(path)
    found = []
    for key, value in table.items() if isinstance(table, dict) else ():
        if normal_key(key) == wanted:
            found.append(value)
        elif wanted.startswith(normal_key(key) + "."):
            found.append(look_up(value, wanted[len(normal_key(key)) + 1 :]))
    # Hosts write the keys that they do not use as null or "".
    found = [value for value in found if value not in (None, "")]
    if len(found) > 1:
        raise ValueError(f"{path} is given twice, in two spellings. Keep one.")
    return found[0] if found else None


def switch(table: Any, path: str, default: bool, where: str = "") -> bool:
    """A boolean, which people also write in quotes."""
    value = look_up(table, path)
    word = str(default if value is None else value).strip().lower()
    if word not in ("true", "false"):
        raise ValueError(f"{where}{path}: Make it true or false.")
    return word == "true"


def names(table: Any, path: str, where: str = "") -> list[str] | None:
    """A list of names, which people also write as one text. None if there is none."""
    value = look_up(table, path)
    if value is None:
        return None
    listed = split_patterns(value) if isinstance(value, str) else value
    if not (isinstance(listed, list) and all(isinstance(one, str) for one in listed)):
        raise ValueError(f'{where}{path}: Make it a list of names, as in ["a", "b"].')
    # Not in brackets, where Gemini has the arguments of a shell command.
    if any("$" in one.partition("(")[0] for one in listed):
        raise ValueError(f"{where}{path}: Write each name out, without variables.")
    return [one.strip() for one in listed]


def _tool_names(table: Any, path: str, where: str = "") -> list[str] | None:
    listed = names(table, path, where)
    if listed is None:
        return None
    # Gemini lets arguments follow a tool's name.
    tools = [name for one in listed for name in split_patterns(one.partition("(")[0])]
    if any(Pattern.parse(tool).by_tag for tool in tools):
        raise ValueError(f"{where}{path}: These tools have no tags. Give their names.")
    return tools


def refuse_if_restricting(
    key: str, value: Any, known: tuple[str, ...], where: str
) -> None:
    """For a key that has no effect here. `known` are the ones that restrict."""
    spelt = {normal_key(one): one for one in known}
    normal = normal_key(key)
    for close in get_close_matches(normal, spelt, 1, 0.8):
        raise ValueError(f"{where}{key}: It is not a key. Did you mean {spelt[close]}?")
    if re.search(_ALLOWING, normal) or (value and re.search(_DENYING, normal)):
        raise ValueError(
            f"{where}{key}: This looks like a restriction, and would have no effect "
            'here. Remove it, or say it with "disabled", "include" or "exclude".'
        )


def refuse_unknown_settings(document: Json) -> None:
    """A file of settings has many keys, so only those about servers or tools count."""
    known = {normal_key(one) for one in (*_SETTINGS, *_APPROVALS)}
    members = list(document.items())
    if isinstance(document.get("mcp"), dict):
        members += [(f"mcp.{key}", value) for key, value in document["mcp"].items()]
    for key, value in members:
        normal = normal_key(key)
        if normal in known or not isinstance(value, list):
            continue
        if normal.startswith("mcp.") or re.fullmatch(r"\w+(server|tool)s?", normal):
            refuse_if_restricting(key, value, _SETTINGS, "")


class Restrictions:
    """Those on one server, from its entry and from each table of settings.

    Attributes:
        is_off: The user has turned the server off.
        obstacle: Why it cannot run here as the file demands, if so.
        tool_options: The keys of its tools' tables that are options of `mount`.
    """

    def __init__(self, key: str, entry: Json, settings: list[Json]) -> None:
        self.is_off = False
        self.obstacle: str | None = None
        self.warnings: list[str] = []
        self.tool_options: dict[str, Json] = {}
        self._key = key.strip()
        self._settings = settings
        self._allowed: frozenset[str] | None = None
        self._denied: list[str] = []
        self._need_approval: list[str] = []
        self._read_entry(entry, f"{key}.")
        for table in settings:
            self._read_lists_of_servers(table)
            self._read_gemini(table, is_local=look_up(entry, "command") is not None)
            self._read_claude(table)
            self._read_kiro(table)
            self._read_zed(table)

    def tool_rules(self) -> ToolRules:
        return ToolRules(
            self._allowed,
            tuple(map(Pattern.parse, self._denied)),
            tuple(map(Pattern.parse, self._need_approval)),
        )

    def admits(self, target: Command | Address) -> bool:
        """By Claude Code's lists, which may name a server by its command or URL."""
        kind = "serverCommand" if isinstance(target, Command) else "serverUrl"
        for table in self._settings:
            denied = _server_rules(table, "deniedMcpServers") or []
            if any(self._is_named(rule, target) for rule in denied):
                return False
            allowed = _server_rules(table, "allowedMcpServers")
            if allowed is not None:
                # A name is enough only if no rule gives an address of this kind.
                rules = [rule for rule in allowed if kind in rule] or allowed
                if not any(self._is_named(rule, target) for rule in rules):
                    return False
        return True

    def _is_named(self, rule: Json, target: Command | Address) -> bool:
        if "serverName" in rule:
            return self._is_among([str(rule["serverName"])])
        if isinstance(target, Command):
            return rule.get("serverCommand") == target.words
        return "serverUrl" in rule and _url_matches(target.url, str(rule["serverUrl"]))

    def _is_among(self, servers: list[str]) -> bool:
        return any(Pattern.parse(one).matches([self._key]) for one in servers)

    def _allow_only(self, tools: list[str]) -> None:
        if "*" in tools:
            return
        if any("*" in tool for tool in tools):
            self.warnings.append(
                'Hosts take whole names of tools. For a pattern, use "include".'
            )
        earlier = frozenset(tools) if self._allowed is None else self._allowed
        self._allowed = earlier.intersection(tools)

    def _read_entry(self, entry: Json, where: str) -> None:
        self.is_off = _is_switched_off(entry, where)
        for key in _DENIED_TOOLS:
            self._denied += _tool_names(entry, key, where) or ()
        for key in _ALLOWED_TOOLS:
            if (listed := _tool_names(entry, key, where)) is not None:
                self._allow_only(listed)
        tools = look_up(entry, "tools")
        if isinstance(tools, dict):
            self._read_tool_tables(tools, f"{where}tools.")
        elif (listed := _tool_names(entry, "tools", where)) is not None:  # Copilot
            self._allow_only(listed)
        if _asks(entry, "default_tools_approval_mode", where):
            self._need_approval.append("*")

        # A table under "sandbox" holds VS Code's rules, which apply once it is enabled.
        is_confined = not isinstance(look_up(entry, "sandbox"), dict)
        is_confined = is_confined and switch(entry, "sandbox", False, where)
        if is_confined or switch(entry, "sandboxEnabled", False, where):
            self.obstacle = "only its host can run it in a sandbox"
        if look_up(entry, "environment_id") not in (None, "local"):
            self.obstacle = "it must run in another environment"
        if look_up(entry, "omit_tools_from"):
            self.obstacle = "only Codex can follow omit_tools_from"

    def _read_tool_tables(self, tools: Json, where: str) -> None:
        """Codex has a table for each tool, and so have we."""
        for tool, table in tools.items():
            if not isinstance(table, dict):
                table = {"enabled": table}
            place = f"{where}{tool}."
            for key, value in table.items():
                if name := _TOOL_OPTIONS.get(normal_key(key)):
                    self.tool_options.setdefault(tool, {})[name] = value
                elif normal_key(key) not in map(normal_key, _CODEX_TOOL_KEYS):
                    known = (*_CODEX_TOOL_KEYS, *_TOOL_OPTIONS.values())
                    fault = str(UnknownKey(key, known))
                    raise ValueError(sentence(f"{place}{key}: {fault}"))
            if _is_switched_off(table, place):
                self._denied.append(tool)
            elif _asks(table, "approval_mode", place):
                self._need_approval.append(tool)

    def _read_lists_of_servers(self, table: Json) -> None:
        for key in _ALLOWED_SERVERS:
            allowed = names(table, key)
            self.is_off |= allowed is not None and not self._is_among(allowed)
        for key in _DENIED_SERVERS:
            self.is_off |= self._is_among(names(table, key) or [])
        self.is_off |= not switch(table, "chat.mcp.enabled", True)  # VS Code
        self.is_off |= look_up(table, "chat.mcp.access") not in (None, "all")

    def _read_gemini(self, table: Json, *, is_local: bool) -> None:
        self.is_off |= not switch(table, "admin.mcp.enabled", True)
        if administered := look_up(table, "admin.mcp.config"):
            self.is_off |= self._key not in _table(administered)
        for key in _DENIED_EVERYWHERE:
            for rule in _tool_names(table, key) or ():
                self._denied += [*self._tools_named_by(rule), rule]
        # Gemini starts its servers inside its own sandbox. At the top, a table is
        # another host's, and does not confine servers.
        sandbox = look_up(table, "tools.sandbox")
        if isinstance(sandbox, dict):
            sandbox = sandbox.get("enabled", True)
        elif not isinstance(table.get("sandbox"), dict):
            sandbox = sandbox or table.get("sandbox")
        if is_local and sandbox and str(sandbox).lower() != "false":
            self.obstacle = "only its host can run it in a sandbox"

    def _read_claude(self, table: Json) -> None:
        for key, found in ("deny", self._denied), ("ask", self._need_approval):
            rules = look_up(table, f"permissions.{key}") or []
            for rule in rules if isinstance(rules, list) else [rules]:
                found.extend(self._tools_named_by(str(rule).partition("(")[0].strip()))

    def _read_kiro(self, table: Json) -> None:
        """An agent's file lists its tools, as `@server` or `@server/tool`."""
        listed = names(table, "tools") if isinstance(table.get("tools"), list) else None
        if listed is None or "*" in listed or f"@{self._key}" in listed:
            return
        prefix = f"@{self._key}/"
        self._allow_only(
            [one[len(prefix) :] for one in listed if one.startswith(prefix)]
        )

    def _read_zed(self, table: Json) -> None:
        if "context_servers" not in table:
            return
        self.is_off |= switch(table, "disable_ai", False)
        agent = _table(table.get("agent") or table.get("assistant"))
        chosen = str(agent.get("default_profile") or "write")
        profile = _table(_table(agent.get("profiles")).get(chosen))
        preset = _table(_table(profile.get("context_servers")).get(self._key))
        tools = _table(preset.get("tools"))
        self._read_tool_tables(tools, f"agent.profiles.{chosen}.")
        if not switch(profile, "enable_all_context_servers", chosen == "write"):
            self._allow_only(list(tools))

        permissions = _table(agent.get("tool_permissions"))
        prefix, allowed = f"mcp:{self._key}:", []
        for name, rules in _table(permissions.get("tools")).items():
            if not name.startswith(prefix):
                continue
            tool, default = name[len(prefix) :], look_up(rules, "default")
            if default == "allow":
                allowed.append(tool)
            if default == "confirm" or look_up(rules, "always_confirm"):
                self._need_approval.append(tool)
            elif default not in (None, "allow") or look_up(rules, "always_deny"):
                self._denied.append(tool)
        if permissions.get("default") == "deny":
            self._allow_only(allowed)

    def _tools_named_by(self, rule: str) -> Iterator[str]:
        """The pattern for this server, in a rule such as `mcp__git__push`."""
        # Hosts put `_` for any other character in a server's name.
        spellings = [self._key, re.sub(r"[^\w-]", "_", self._key, flags=re.ASCII)]
        server, _, tool = rule.removeprefix("mcp__").partition("__")
        if rule in ("*", "mcp_*", *(f"mcp__{one}" for one in spellings)):
            yield "*"
        elif (
            "*" in server and "__" in rule and Pattern.parse(server).matches(spellings)
        ):
            yield tool or "*"
        for form in ("mcp__{}__", "mcp_{}_", "{}__"):
            for prefix in {form.format(one).lower() for one in (*spellings, "*")}:
                if rule.lower().startswith(prefix):
                    yield rule[len(prefix) :] or "*"


def _url_matches(url: str, pattern: str) -> bool:
    """Origin and path apart, so that a `*` in a host's name reaches no further."""
    if pattern == "*":
        return True
    (origin, path), (origins, paths) = _origin_and_path(url), _origin_and_path(pattern)
    return fnmatchcase(origin, origins) and (paths == "/" or fnmatchcase(path, paths))


def _origin_and_path(url: str) -> tuple[str, str]:
    scheme, _, rest = url.partition("://")
    authority = re.split(r"[/?#\\]", rest)[0]
    host = authority.rpartition("@")[2].rstrip(".")
    return f"{scheme}://{host}".lower(), "/" + rest[len(authority) :].removeprefix("/")


def _is_switched_off(table: Json, where: str) -> bool:
    is_on = switch(table, "enabled", True, where) and switch(
        table, "isActive", True, where
    )
    return switch(table, "disabled", False, where) or not is_on


def _asks(table: Json, key: str, where: str) -> bool:
    mode = look_up(table, key)
    if mode not in (None, "auto", "approve", *_CODEX_ASKS):
        raise ValueError(f"{where}{key}: Make it auto, approve, prompt or writes.")
    return mode in _CODEX_ASKS


def _server_rules(table: Json, key: str) -> list[Json] | None:
    listed = look_up(table, key)
    if listed is None:
        return None
    rules = listed if isinstance(listed, list) else [listed]
    rules = [{"serverName": one} if isinstance(one, str) else one for one in rules]
    kinds = ["serverName"], ["serverCommand"], ["serverUrl"]
    if any(not isinstance(rule, dict) or list(rule) not in kinds for rule in rules):
        raise ValueError(
            f'{key}: Give each item a "serverName", "serverCommand" or "serverUrl".'
        )
    return rules


def _table(value: Any) -> Json:
    return value if isinstance(value, dict) else {}
