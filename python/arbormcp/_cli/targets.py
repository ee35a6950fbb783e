"""The TARGET of a command: its kind, its `Server`, and the command that serves it."""

import inspect
import os
import re
import shutil
import sys
import warnings
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from arbormcp._declare.services import is_service
from arbormcp._server.server import Server
from arbormcp._support.documents import naming_file, read_text
from arbormcp._support.importing import (
    attribute,
    import_source,
    is_file,
    reporting_user_errors,
    split_reference,
)
from arbormcp._support.settings import MIB
from arbormcp._support.text import split_command
from arbormcp._wire.errors import StartupError

from .options import OPENAPI_FLAGS, UsageError, refuse_openapi_flags
from .terminal import warn

_DOCUMENTS = (".toml", ".json", ".jsonc", ".yaml", ".yml")

_USUAL_NAMES = ("server", "mcp", "app")
_FOREIGN_SERVERS = ("FastMCP", "MCPServer")
_HOST_AND_PORT = re.compile(r"[\w.-]+:\d+(/|$)")
# Enough to spare other kinds of JSON file a second reading.
_VERSION_KEY = re.compile(r'"(openapi|swagger)"\s*:\s*"?\d')
_MAX_JSON_BYTES = 256 * MIB  # that of the largest kind, an OpenAPI document
# -P: a file in the current directory must not stand in for one of our imports.
RUN = [sys.executable, "-P", "-m", "arbormcp", "run"]


def is_url(target: str) -> bool:
    scheme, separator, _ = target.strip().partition("://")
    return bool(separator) and " " not in scheme


def is_document(target: str) -> bool:
    """Whether the target is a file of data, as opposed to Python."""
    return target.lower().endswith(_DOCUMENTS)


def is_document_url(target: str) -> bool:
    """Whether the target is the URL of an OpenAPI document, and not of a server."""
    path = target.partition("?")[0].strip().lower()
    if not is_url(target) or path.endswith("/mcp.json"):
        return False
    return path.endswith((".json", ".yaml", ".yml", "/api-docs"))


def file_of(target: str) -> Path | None:
    """The absolute path of the target's file. None for a module or a URL."""
    if is_url(target):
        return None
    source = target if is_document(target) else split_reference(target)[0]
    if is_document(source) or is_file(source):
        return Path(os.path.abspath(os.path.expanduser(source)))
    return None


def is_command(target: str) -> bool:
    """Whether the target is a program with arguments, and no path with spaces."""
    file = file_of(target)
    if file is not None and os.path.isfile(file):
        return False
    try:
        words = split_command(target)
    except ValueError:
        return False
    if len(words) < 2:
        return False
    return file is None or shutil.which(words[0]) is not None


def load(target: str, options: Namespace) -> Server:
    """The server that a file or module gives, not started. Raises `StartupError`."""
    if is_document_url(target):
        return _import_openapi(target, options)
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
    """An OpenAPI document is known by its keys. Any other is a config file."""
    from arbormcp._server.from_config import server_from

    source = _openapi_source(path)
    if source is not None:
        return _import_openapi(source, options)
    refuse_openapi_flags(options, f" {path} names no OpenAPI version.")
    # A contract without one of the servers would look whole.
    is_contract = getattr(options, "save", None) or getattr(options, "against", None)
    with _printing_warnings():
        return server_from(path, needs_every_server=bool(is_contract))


@contextmanager
def _printing_warnings() -> Iterator[None]:
    """Unless the block fails, since a mistake gets one line."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        yield
    for warning in caught:
        warn(str(warning.message))


def _load_python(target: str, options: Namespace) -> Server:
    source, name = split_reference(target)
    module = import_source(source, Path())
    found = attribute(module, source, name or _only_server(module, source))
    with reporting_user_errors(target):
        if not inspect.isclass(found) and callable(getattr(found, "openapi", None)):
            return _import_openapi(found, options)
        refuse_openapi_flags(options)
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
        return is_service(value)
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


def _openapi_source(path: Path) -> object | None:
    """What to give `_import_openapi`, if the file is an OpenAPI document."""
    suffix = path.suffix.lower()
    if suffix in (".yaml", ".yml"):
        return path
    if suffix != ".json" or not _names_a_version(path):
        return None
    from arbormcp._openapi import loading

    source = loading.read(path)
    if loading.is_description(source.document):
        return source
    return None


def _names_a_version(path: Path) -> bool:
    if not path.is_file():  # A pipe can be read only once.
        return False
    with naming_file(path):
        return bool(_VERSION_KEY.search(read_text(path, _MAX_JSON_BYTES)))


def _import_openapi(source: object, options: Namespace) -> Server:
    """Prints each warning. Raises `DefinitionError`."""
    headers = {}
    for line in options.upstream_header:
        name, colon, value = line.partition(":")
        if not colon:
            raise UsageError("Write --upstream-header as 'NAME: VALUE'.")
        headers[name] = value
    with _printing_warnings():
        return Server.from_openapi(
            source,
            base_url=next(reversed(options.base_url), None),
            include=options.include,
            exclude=options.exclude,
            headers=headers,
            slashes=options.slashes,
            allow_references=options.allow_references,
        )


def loading_flags(options: Namespace) -> list[str]:
    """What `run` needs after the target, to load it as this command would."""
    words: list[str] = []
    if options.compat:
        words.append("--compat")
    for name in OPENAPI_FLAGS:
        for value in getattr(options, name):
            if name == "allow_references" and not is_url(value):
                value = os.path.abspath(os.path.expanduser(value))
            words.append(f"--{name.replace('_', '-')}={value}")
    if options.target_arguments:
        words += ["--", *options.target_arguments]
    return words


def is_foreign(options: Namespace) -> bool:
    """Whether the target is a URL or a command, which can only be asked."""
    if is_document_url(options.target):
        return False
    return options.is_command or is_url(options.target) or is_command(options.target)


def command_line(options: Namespace) -> list[str] | None:
    """The command that serves the target on stdio. None for a URL."""
    if not is_foreign(options):
        return [*RUN, "--transport", "stdio", options.target, *loading_flags(options)]
    refuse_openapi_flags(options)
    if options.compat:
        raise UsageError("--compat is for a file, a module or an installed command.")
    if is_url(options.target):
        if options.target_arguments:
            raise UsageError("A URL takes no arguments after --.")
        return None
    try:
        words = split_command(options.target)
    except ValueError as error:
        raise UsageError(f"The command cannot be read: {error}.") from None
    if not words or not words[0].strip():
        raise UsageError("The command is empty.")
    return [*words, *options.target_arguments]
