"""Opens whatever was given as the source of a document."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from msgspec import Struct

from arbormcp._wire.errors import DefinitionError

from .applications import is_application
from .document.loading import is_url, read_file, read_url
from .document.parts import Json, Unusable, text_at


class Source(Struct, frozen=True):
    """A document, and where it came from."""

    document: Json
    label: str  # For messages.
    address: str = ""  # What its references are relative to.
    app: Any = None

    @property
    def is_swagger(self) -> bool:
        return "openapi" not in self.document


def open_source(
    given: object, base_url: str | None = None, headers: Mapping[str, str] | None = None
) -> Source:
    """Raises `DefinitionError` unless it holds a document of a known version."""
    if isinstance(given, Source):
        source = given
    else:
        source = read(given, base_url, headers)
    if not is_description(source.document):
        raise DefinitionError(
            f"{source.label} is not an OpenAPI document: it has no 'openapi' or "
            "'swagger' key."
        )
    key, major = "openapi", "3"
    if source.is_swagger:
        key, major = "swagger", "2"
    version = text_at(source.document, key)
    if not version.startswith(major):
        raise DefinitionError(
            f"{source.label} has version {version!r}. Give OpenAPI 3 or Swagger 2.0."
        )
    return source


def is_description(value: object) -> bool:
    """Whether a file's value claims to be an OpenAPI or Swagger document."""
    return isinstance(value, dict) and ("openapi" in value or "swagger" in value)


def read(
    given: Any, base_url: str | None = None, headers: Mapping[str, str] | None = None
) -> Source:
    """Reads without looking at what it got. Raises `DefinitionError`."""
    if isinstance(given, Mapping):
        return Source(dict(given), "The document")
    if is_application(given):
        return Source(given.openapi(), "The application", app=given)
    if not isinstance(given, str | os.PathLike):
        raise DefinitionError(
            "from_openapi takes a path, a URL, a dict or a FastAPI application, "
            f"not {type(given).__name__!r}."
        )
    label = os.fspath(given).strip()
    if "\n" in label or label.startswith("{"):
        raise DefinitionError("from_openapi takes a document's path, not its text.")
    try:
        if not is_url(label):
            path = Path(label).expanduser().absolute()
            return Source(read_file(path), label, path.resolve().as_uri())
        url, label = label, _without_secrets(label)
        # The API's headers are for the API alone.
        if not (headers and base_url and _origin(url) == _origin(base_url)):
            headers = {}
        return Source(read_url(url, headers, redirects=not headers), label, url)
    except Unusable as error:
        raise DefinitionError(f"{label}: {error}.") from None


def _origin(url: str) -> tuple[str, str]:
    try:
        parts = urlsplit(url.strip().lower())
    except ValueError:  # Its text can quote a password.
        raise DefinitionError("from_openapi was given an invalid URL.") from None
    return parts.scheme, parts.netloc.rpartition("@")[2]


def _without_secrets(url: str) -> str:
    return "://".join(_origin(url)) + urlsplit(url).path
