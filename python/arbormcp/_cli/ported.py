"""`--compat`: run a program that was written for the official SDK or FastMCP, unedited.

The program runs as it would by itself, with its own command line, and usually starts
its own server. If it only builds one, that one is taken.
"""

import inspect
import os
import runpy
import sys
from argparse import Namespace
from collections.abc import Mapping
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import anyio

from arbormcp._server.inspection import defer_to_environment
from arbormcp._server.server import Server
from arbormcp._support.importing import (
    attribute,
    import_source,
    is_file,
    package_root,
    reporting_user_errors,
    split_reference,
)
from arbormcp._transport.config import HTTPConfig
from arbormcp._wire.errors import Error, StartupError

from .options import given_flags, refuse_openapi_flags
from .terminal import counted, note, one_line


class _Started(BaseException):
    """Ends a program at the moment at which it would begin to serve."""


def run(options: Namespace) -> None:
    """Serve the target until it is stopped. Raises `StartupError`."""
    started = []

    def on_start(server: Server, http: HTTPConfig | None) -> None:
        defer_to_environment(server, given_flags(options))
        started.append(server)

    _steer(options, on_start)
    left = _execute(options.target, options)
    if not started:
        _server_in(left, options.target).run()


def load(target: str, options: Namespace) -> Server:
    """The target's server, not started.

    Raises `StartupError` after listing all that stops it.
    """
    started = []

    def on_start(server: Server, http: HTTPConfig | None) -> None:
        started.append((server, http))
        raise _Started

    _steer(options, on_start)
    from arbormcp.compat._refusals import collecting

    with collecting() as obstacles:
        try:
            with suppress(_Started):
                _server_in(_execute(target, options), target).run()
        except BaseException as error:
            # A host such as uvicorn turns `_Started` into an exit of its own.
            if not started and not isinstance(error, Error):
                raise
            if not started:
                obstacles.append(str(error))
        for server, http in started[:1]:
            try:
                if http is not None:
                    Server.http_app(server, http)
            except Error as error:
                obstacles.append(str(error))
    if obstacles:
        for obstacle in obstacles:
            note("stops it: " + one_line(obstacle))
        raise StartupError(f"{counted(len(obstacles), 'thing')} would stop {target}.")
    if not started:
        raise StartupError(f"{target} ended before it started a server.")
    return started[0][0]


def _steer(options: Namespace, on_start: Any) -> None:
    """Replace the frameworks, and make our flags beat what the program asks for."""
    refuse_openapi_flags(options)
    try:
        from arbormcp.compat import _aliases
        from arbormcp.compat._running import command_line
    except ImportError as error:
        raise StartupError(str(error)) from None

    _aliases.install()
    given = given_flags(options)
    command_line.transport = given.get("MCP_TRANSPORT")
    command_line.announce = getattr(options, "announce", False)
    command_line.on_start = on_start
    if "MCP_HTTP_HOST" in given:
        command_line.address["host"] = given["MCP_HTTP_HOST"]
    if "PORT" in given:
        command_line.address["port"] = given["PORT"]


def _execute(target: str, options: Namespace) -> Any:
    """Run the program. Gives its globals, or what its function returned."""
    sys.argv = [target, *options.target_arguments]
    source, name = split_reference(target)
    scripts = metadata.entry_points(group="console_scripts", name=target)
    with reporting_user_errors(target):
        try:
            if name:
                return _called(attribute(import_source(source, Path()), source, name))
            if is_file(source):
                return _run_file(Path(source).expanduser())
            for script in scripts:
                return _called(script.load())
            return _run_module(source)
        except SystemExit as exit:
            if exit.code:
                raise
            return None


def _called(found: Any) -> Any:
    if inspect.iscoroutinefunction(found):
        return anyio.run(found)
    if callable(found) and not isinstance(found, Server):
        return found()
    return found


def _run_file(given: Path) -> dict[str, Any]:
    if not os.path.isfile(given):
        raise StartupError(f"There is no file {given}.")
    path = given.resolve()
    top = package_root(path)
    sys.path.insert(0, str(top))
    if top == path.parent:
        return runpy.run_path(str(path), run_name="__main__")
    # As a part of its package, so that relative imports work.
    sys.path.append(str(path.parent))
    module = ".".join([*path.parent.relative_to(top).parts, path.stem])
    return runpy.run_module(module, run_name="__main__", alter_sys=True)


def _run_module(name: str) -> dict[str, Any]:
    sys.path.insert(0, os.getcwd())
    spec = None
    if name.replace(".", "_").isidentifier():
        spec = find_spec(name)
    if spec is None:
        raise StartupError("There is no such file, module or installed command.")
    is_package = spec.submodule_search_locations is not None
    if is_package and find_spec(f"{name}.__main__") is None:
        return vars(import_source(name, Path()))
    return runpy.run_module(name, run_name="__main__", alter_sys=True)


def _server_in(left: Any, target: str) -> Server:
    if isinstance(left, Server):
        return left
    if not isinstance(left, Mapping):
        raise StartupError(f"{target} ended before it started a server.")
    servers = {name: value for name, value in left.items() if isinstance(value, Server)}
    for name in ("mcp", "server", "app"):
        if name in servers:
            return servers[name]
    if len(set(servers.values())) != 1:
        raise StartupError(
            f"{target} started no server, and holds {len(servers)}. "
            f"Name the server, or the function that runs it, as {target}:NAME."
        )
    return next(iter(servers.values()))
