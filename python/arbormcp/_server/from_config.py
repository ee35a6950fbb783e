"""Makes a `Server` of a config file's description."""

import inspect
from pathlib import Path
from typing import Any, cast

from arbormcp._config.layout import ListEntry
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
from arbormcp._wire.errors import StartupError

from .mounted_file import naming_key
from .reloading import description_at_start, mount_file
from .server import Server

ENTRY_POINTS = "arbormcp.plugins"


def server_from(path: Path, *, needs_every_server: bool = False) -> Server:
    """Raises `StartupError`, naming the file and the key that is wrong."""
    config = description_at_start(path)
    if needs_every_server and config.unfilled:
        raise StartupError(
            f"{path}: A contract needs every server. {config.unfilled[0]}"
        )
    server = Server(
        config.name,
        config.version,
        instructions=config.instructions,
        tool_search=config.tool_search,
    )
    for index, entry in enumerate(config.plugins):
        with naming_key(path, f"plugins[{index}].use"):
            server.use(_plugin(entry.use, path.parent), entry.config)
        with naming_key(path, f"plugins[{index}].config"):
            cast(Use, server._node.parts[-1]).checked_config()
    for index, listed in enumerate(config.lists):
        with naming_key(path, f"lists[{index}].items"):
            build_list(listed.id, listed.items, listed.title, ())
    if config.lists:
        server.use(_Lists(f"{path}: lists", config.lists))
    mount_file(server, path, config).are_whole_server = True
    return server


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
