"""From a TARGET on the command line to a `Server`."""

import inspect
import re
import sys
from pathlib import Path
from types import ModuleType

from arbormcp._declare.services import _IDENTITY
from arbormcp._server.server import Server
from arbormcp._wire.errors import StartupError

from .importing import attribute, blamed, import_source, split_reference


def is_url(target: str) -> bool:
    return "://" in target


def is_config(target: str) -> bool:
    return target.lower().endswith((".toml", ".json"))


def load(target: str) -> Server:
    sys.argv = [target]  # the target may read its own command line as it is imported
    run, Server.run = Server.run, _refuse_to_run  # type: ignore[method-assign]
    try:
        return _load(target)
    finally:
        Server.run = run  # type: ignore[method-assign]


def _refuse_to_run(*args: object, **kwargs: object) -> None:
    """Or `check` would serve, and `run` would serve a second time after being stopped."""
    raise StartupError(
        'This serves on import. Put the call to run() under `if __name__ == "__main__":`.'
    )


def _load(target: str) -> Server:
    if is_url(target):
        raise StartupError(
            "Only `call` and `list` take a URL. Give a file or a module."
        )
    if re.match(r"[\w.-]+:\d+(/|$)", target):
        raise StartupError(f"A URL needs its scheme, as in http://{target}.")
    if is_config(target):
        from .no_code import server_from

        return server_from(Path(target).expanduser())
    source, name = split_reference(target)
    module = import_source(source, Path())
    found = attribute(module, source, name or _only_server(module, source))
    with blamed(target):
        if callable(found) and not _is_server(found) and not inspect.isclass(found):
            if inspect.iscoroutinefunction(found):
                raise StartupError(
                    "A factory is a plain `def`. Do async set-up in lifespan=."
                )
            found = found()
        if inspect.isclass(found):
            found = Server.from_class(found)
    if not isinstance(found, Server):
        raise StartupError(
            f"{target} gives {type(found).__name__!r}. Name a Server, a @service class or a factory of one."
        )
    return found


def _is_server(value: object) -> bool:
    return isinstance(value, Server) or (
        inspect.isclass(value) and hasattr(value, _IDENTITY)
    )


def _only_server(module: ModuleType, source: str) -> str:
    found = {name: value for name, value in vars(module).items() if _is_server(value)}
    servers = {
        name: value for name, value in found.items() if isinstance(value, Server)
    } or found
    names = [name for name in ("server", "mcp", "app") if name in servers]
    if names or len(set(servers.values())) == 1:
        return (names or list(servers))[0]
    if servers:
        raise StartupError(
            f"{source} has several servers: {', '.join(servers)}. Choose with {source}:NAME."
        )
    raise StartupError(
        f"{source} has no Server or @service class. For a factory, write {source}:NAME."
    )
