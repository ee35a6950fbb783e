"""An OpenAPI document or a FastAPI application as the target of a command."""

import re
import warnings
from argparse import Namespace
from pathlib import Path

from arbormcp._server.server import Server

from .options import OPENAPI_FLAGS, UsageError
from .terminal import note, one_line

# Enough to spare other kinds of JSON file a second reading.
_VERSION_KEY = re.compile(rb'"(openapi|swagger)"\s*:\s*"?\d')


def source_in(path: Path) -> object | None:
    """What to give `server_from`, if the file is an OpenAPI document."""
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
    if not path.is_file():
        return False
    try:
        data = path.read_bytes()
    except OSError:
        return False
    return _VERSION_KEY.search(data.replace(b"\0", b"")) is not None  # or in UTF-16


def server_from(source: object, options: Namespace) -> Server:
    """Prints each warning, and counts it in `options`. Raises `DefinitionError`."""
    headers = {}
    for line in options.upstream_header:
        name, colon, value = line.partition(":")
        if not colon:
            raise UsageError("Write --upstream-header as 'NAME: VALUE'.")
        headers[name] = value
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        server = Server.from_openapi(
            source,
            base_url=next(reversed(options.base_url), None),
            include=options.include,
            exclude=options.exclude,
            headers=headers,
            slashes=options.slashes,
            allow_references=options.allow_references,
        )
    for warning in caught:
        note(one_line(f"warning: {warning.message}"))
    options.loading_warnings = len(caught)
    return server


def refuse_flags(options: Namespace, detail: str = "") -> None:
    """For any other target, on which these flags would have no effect."""
    for name in OPENAPI_FLAGS:
        if getattr(options, name):
            flag = "--" + name.replace("_", "-")
            problem = f"{flag} is for an OpenAPI document or a FastAPI app."
            raise UsageError(problem + detail)
