"""Makes a `Server` of a config file's description."""

import inspect
from pathlib import Path
from typing import Any, cast

from arbormcp._config.description import (
    Address,
    Command,
    Config,
    ListEntry,
    ServerEntry,
)
from arbormcp._declare.builders import build_list
from arbormcp._lifecycle.parts import Use
from arbormcp._lifecycle.plugin import Plugin, PluginContext
from arbormcp._support.importing import (
    attribute,
    import_source,
    is_file,
    reporting_user_errors,
    split_reference,
)
from arbormcp._wire.errors import Error, StartupError

from .server import Server

ENTRY_POINTS = "arbormcp.plugins"


def server_from(config: Config, path: Path) -> Server:
    """Raises `StartupError`, naming the file and the key that is wrong."""
    server = Server(config.name, config.version)
    try:
        for index, entry in enumerate(config.plugins):
            key = f"plugins[{index}].use"
            server.use(_plugin(entry.use.strip(), path.parent), entry.config)
            key = f"plugins[{index}].config"
            cast(Use, server._node.parts[-1]).checked_config()
        for index, listed in enumerate(config.lists):
            key = f"lists[{index}].items"
            build_list(listed.id, listed.items, listed.title, ())
        for namespace, listed_server in config.servers.items():
            key = listed_server.key
            mount_entry(server, namespace, listed_server)
    except (Error, ValueError) as error:
        raise StartupError(f"{path}: {key}: {error}") from None
    if config.lists:
        server.use(_Lists(f"{path}: lists", config.lists))
    return server


def mount_entry(server: Server, namespace: str, entry: ServerEntry) -> None:
    """Raises `DefinitionError` or `ValueError` for an option that cannot be used."""
    from arbormcp._client.remote import Remote
    from arbormcp._gateway.mounts import Mount

    options: dict[str, Any] = {
        "required": entry.required,
        "concurrency": entry.concurrency,
    }
    target = entry.target
    if isinstance(target, Command):
        remote = Remote(target.words, env=target.env, cwd=target.cwd, **options)
    else:
        remote = Remote(target.url, **_credentials(entry.key, target), **options)
    chosen = entry.include, entry.exclude, entry.scopes
    mount = Mount(remote, namespace, *chosen, permits=entry.tools.permits)
    server._node.remotes.append(mount)


def _credentials(key: str, address: Address) -> dict[str, Any]:
    """The `headers=` and `auth=` of a `Remote`."""
    if address.headers_helper is not None:
        from arbormcp._client.http.headers_helper import HeadersHelper

        command, workspace = address.headers_helper
        env = {
            "CLAUDE_PROJECT_DIR": workspace,
            "CLAUDE_CODE_MCP_SERVER_NAME": key,
            "CLAUDE_CODE_MCP_SERVER_URL": address.url,
        }
        return {"auth": HeadersHelper(command, workspace, env, address.headers)}
    if address.sign_in is None:
        return {"headers": address.headers}
    from arbormcp._client.oauth.browser import BrowserLogin

    return {"headers": address.headers, "auth": BrowserLogin(**address.sign_in)}


class _Lists(Plugin):
    """Adds the file's lists, after those of its plugins."""

    def __init__(self, name: str, lists: list[ListEntry]) -> None:
        self.name = name
        self._lists = lists

    async def on_init(self, ctx: PluginContext) -> None:
        for listed in self._lists:
            ctx.add_list(listed.id, listed.items, title=listed.title)


def _plugin(use: str, directory: Path) -> Plugin:
    source, name = split_reference(use)
    if name:
        module = import_source(source.replace("\\", "/"), directory)
        found = attribute(module, source, name)
    elif is_file(source):
        raise StartupError(f"Name the class too, as in {source}:MyPlugin.")
    else:
        found = _installed(source)
    if not (inspect.isclass(found) and issubclass(found, Plugin)):
        raise StartupError(f"{use} is not a subclass of arbormcp.Plugin. Name one.")
    with reporting_user_errors(
        f"{use} must be buildable without arguments, and take its config in setup"
    ):
        return found()


def _installed(name: str) -> Any:
    """The object that an installed package offers under this name."""
    from importlib.metadata import entry_points

    installed = entry_points(group=ENTRY_POINTS)
    matches = {point.value: point for point in installed.select(name=name)}
    if len(matches) > 1:
        choices = ", ".join(sorted(matches))
        raise StartupError(f"Several packages offer {name!r}. Write one of: {choices}.")
    if not matches:
        others = ", ".join(sorted(installed.names)) or "none"
        raise StartupError(
            f"No plugin {name!r} is installed (installed: {others}). "
            "Install it, or write module:Class or file.py:Class."
        )
    [point] = matches.values()
    with reporting_user_errors(name):
        return point.load()
