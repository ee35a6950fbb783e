"""`arbormcp config`: print the entry that makes a host start the target."""

import os
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from arbormcp._support.importing import fallback_roots, module_roots, split_reference
from arbormcp._support.settings import GROUPS, is_set
from arbormcp._support.text import plain_name

from .options import UsageError
from .targets import (
    RUN,
    file_of,
    is_document,
    is_document_url,
    is_url,
    load,
    loading_flags,
)
from .terminal import print_json


def main(options: Namespace) -> int:
    """Print the entry in the layout that was asked for."""
    if options.codex and options.name and plain_name(options.name) != options.name:
        raise UsageError("For Codex, --name takes letters, digits, '_' and '-'.")
    if is_url(options.target) and not is_document_url(options.target):
        name, entry = _remote_entry(options.target.strip(), options)
    else:
        name, entry = _local_entry(options)
    name = options.name or name
    if options.codex:
        entry.pop("type", None)
        _print_toml({"mcp_servers": {plain_name(name): entry}})
    elif options.vscode:
        print_json({"servers": {name: {"type": "stdio", **entry}}})
    else:
        print_json({"mcpServers": {name: entry}})
    return 0


def _remote_entry(url: str, options: Namespace) -> tuple[str, dict[str, Any]]:
    """A key is referred to by its variable, since the entry is there to be shared."""
    if options.env or options.target_arguments or loading_flags(options):
        raise UsageError("A URL takes only --name, --vscode and --codex.")
    try:
        address = urlsplit(url)
    except ValueError:
        address = urlsplit("")
    if address.scheme not in ("http", "https") or not address.hostname:
        raise UsageError("Write a server's URL as https://mcp.example.com/mcp.")
    if address.username:
        raise UsageError("Take the login out of the URL, and set MCP_CLIENT_KEY.")
    entry: dict[str, Any] = {"type": "http", "url": url}
    if is_set("MCP_CLIENT_KEY"):
        if options.codex:
            entry["bearer_token_env_var"] = "MCP_CLIENT_KEY"
        elif options.vscode:
            entry["headers"] = {"Authorization": "Bearer ${env:MCP_CLIENT_KEY}"}
        else:
            entry["headers"] = {"Authorization": "Bearer ${MCP_CLIENT_KEY}"}
    return plain_name(address.hostname), entry


def _local_entry(options: Namespace) -> tuple[str, dict[str, Any]]:
    """Loads the target, to learn its name and that it loads."""
    env = _restrictions() | _variables(options.env)
    # Hosts start servers in a directory of their choosing, with few variables.
    target = _absolute(options.target)
    given_paths = _python_path(env)
    search_path = [*_paths_from_here(options.target), *given_paths]

    os.environ.update(env)
    sys.path[:0] = given_paths
    with redirect_stdout(sys.stderr):
        server = load(options.target, options)

    if search_path:
        env["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(search_path))
    command, *args = RUN
    args += [target, *loading_flags(options)]
    entry: dict[str, Any] = {"command": command, "args": args}
    if env:
        entry["env"] = env
    return server.name, entry


def _restrictions() -> dict[str, str]:
    """Those set here, which the host would not pass on to the server."""
    names = [one.variable for one in GROUPS["server"] if one.restricts]
    return {name: os.environ[name] for name in names if is_set(name)}


def _variables(pairs: list[str]) -> dict[str, str]:
    env = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not (equals and name.strip()):
            raise UsageError("Write --env as NAME=VALUE.")
        env[name.strip()] = value
    return env


def _absolute(target: str) -> str:
    file = file_of(target)
    if file is None:
        return target
    _, name = split_reference(target)
    if name and not is_document(target):
        return f"{file}:{name}"
    return str(file)


def _python_path(env: dict[str, str]) -> list[str]:
    """The folders in PYTHONPATH, from `--env` and from this process, made absolute."""
    folders: list[str] = []
    for variables in (env, os.environ):
        if variables.get("PYTHONPATH"):
            folders += variables["PYTHONPATH"].split(os.pathsep)
    return [os.path.abspath(os.path.expanduser(folder)) for folder in folders]


def _paths_from_here(target: str) -> list[str]:
    """The folders that the target imports from only because we are in this one."""
    file = file_of(target)
    if file is not None:
        return [str(root) for root in fallback_roots(file.resolve().parent)]
    source, _ = split_reference(target)
    top, _, _ = source.partition(".")
    roots = module_roots(Path.cwd())
    if any((root / top).is_dir() or (root / f"{top}.py").is_file() for root in roots):
        return [str(root) for root in roots]
    return []


def _print_toml(document: dict[str, Any]) -> None:
    """As UTF-8 whatever the terminal's encoding, since TOML allows no other."""
    import tomli_w

    sys.stdout.flush()
    tomli_w.dump(document, sys.stdout.buffer)
