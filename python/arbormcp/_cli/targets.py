"""From a TARGET on the command line to a `Server`."""

import inspect
import re
import sys
from argparse import Namespace
from pathlib import Path
from types import ModuleType

from arbormcp._declare.services import _IDENTITY
from arbormcp._server.server import Server
from arbormcp._wire.errors import StartupError

from . import openapi_target
from .importing import attribute, blamed, import_source
from .references import is_document, is_document_url, is_url, split_reference

_USUAL_NAMES = ("server", "mcp", "app")
_FOREIGN_SERVERS = ("FastMCP", "MCPServer")
_HOST_AND_PORT = re.compile(r"[\w.-]+:\d+(/|$)")


def load(target: str, options: Namespace) -> Server:
    """The server that a file or module gives, not started. Raises `StartupError`."""
    if is_document_url(target):
        return openapi_target.server_from(target, options)
    if is_url(target):
        raise StartupError(
            f"`{options.command}` takes no URL. Give a file or a module."
        )
    if _HOST_AND_PORT.match(target):
        raise StartupError(f"A URL needs its scheme, as in http://{target}.")
    if options.compat:
        from . import ported

        return ported.load(target, options)
    # The target may read its own command line as it is imported.
    sys.argv = [target, *options.target_arguments]
    run, Server.run = Server.run, _refuse_to_run  # type: ignore[method-assign]
    try:
        if is_document(target):
            return _load_document(Path(target).expanduser(), options)
        return _load_python(target, options)
    finally:
        Server.run = run  # type: ignore[method-assign]


def _refuse_to_run(*args: object, **kwargs: object) -> None:
    """Or `check` would serve, and `run` would serve again after being stopped."""
    raise StartupError(
        "This serves on import. "
        'Put the call to run() under `if __name__ == "__main__":`.'
    )


def _load_document(path: Path, options: Namespace) -> Server:
    """Each kind of document is known by its keys. What is left is our own config."""
    from . import host_file, no_code

    source = openapi_target.source_in(path)
    if source is not None:
        return openapi_target.server_from(source, options)
    openapi_target.refuse_flags(options, f" {path} names no OpenAPI version.")
    if host_file.recognises(path):
        return host_file.server_from(path)
    return no_code.server_from(path)


def _load_python(target: str, options: Namespace) -> Server:
    source, name = split_reference(target)
    module = import_source(source, Path())
    found = attribute(module, source, name or _only_server(module, source))
    with blamed(target):
        if not inspect.isclass(found) and callable(getattr(found, "openapi", None)):
            return openapi_target.server_from(found, options)
        openapi_target.refuse_flags(options)
        if inspect.iscoroutinefunction(found):
            raise StartupError(
                "A factory is a plain `def`. Do async set-up in lifespan=."
            )
        if callable(found) and not _is_server(found) and not inspect.isclass(found):
            found = found()
        if inspect.isclass(found):
            found = Server.from_class(found)
    if not isinstance(found, Server):
        raise StartupError(
            f"{target} gives {type(found).__name__!r}. "
            "Name a Server, a @service class or a factory of one."
        )
    return found


def _is_server(value: object) -> bool:
    if inspect.isclass(value):
        return hasattr(value, _IDENTITY)
    return isinstance(value, Server)


def _only_server(module: ModuleType, source: str) -> str:
    """The name of the server that a module is taken to mean."""
    members = vars(module).items()
    servers = {name: value for name, value in members if isinstance(value, Server)}
    if not servers:
        servers = {name: value for name, value in members if _is_server(value)}
    if not servers:
        _point_to_other_kinds(module, source)
        raise StartupError(
            f"{source} has no Server or @service class. "
            f"For a factory, write {source}:NAME."
        )
    for name in _USUAL_NAMES:
        if name in servers:
            return name
    if len(set(servers.values())) > 1:
        raise StartupError(
            f"{source} has several servers: {', '.join(servers)}. "
            f"Choose with {source}:NAME."
        )
    return next(iter(servers))


def _point_to_other_kinds(module: ModuleType, source: str) -> None:
    """For a module with what is served only on request: says how to ask for it."""
    for name, value in vars(module).items():
        for kind in type(value).__mro__:
            package = kind.__module__.partition(".")[0]
            if package in ("mcp", "fastmcp") and kind.__name__ in _FOREIGN_SERVERS:
                raise StartupError(
                    f"{source} is written for the {package} package. Add --compat."
                )
        # By its type, since a lazy proxy may act on any attribute that is asked for.
        if callable(getattr(type(value), "openapi", None)):
            raise StartupError(
                f"{source} has no Server. "
                f"To serve its API as tools, write {source}:{name}."
            )
