"""Loads an OpenAPI document from a file, a URL, a dict or a FastAPI application."""

import json
import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct

from arbormcp._wire.errors import DefinitionError

from .parts import Json, Unusable, object_of, text_at

MAX_DOCUMENT_BYTES = 256 * 1024 * 1024
FETCH_SECONDS = 60

_URL = re.compile(r"\s*https?://", re.IGNORECASE)
_JSON = re.compile(rb"\s*(\{|//|/\*)")
# It begins at the slash, which is rarer than a quote and so quicker to look for.
_PATH_KEY = re.compile(rb'/(?<="/)[^"]*+"\s*:')
_TOO_LARGE = f"it is larger than {MAX_DOCUMENT_BYTES >> 20} MiB"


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


def is_application(source: object) -> bool:
    """Whether `source` is a FastAPI application, or is built like one."""
    return hasattr(source, "router") and callable(getattr(source, "openapi", None))


def is_url(source: object) -> bool:
    """Whether `source` is an HTTP or HTTPS address."""
    return isinstance(source, str) and _URL.match(source) is not None


def read_file(path: Path) -> Any:
    """The value in a file. Raises `Unusable`."""
    try:
        if path.stat().st_size > MAX_DOCUMENT_BYTES:
            raise Unusable(_TOO_LARGE)
        return _parse(path.read_bytes())
    except OSError as error:
        raise Unusable(f"it cannot be read ({error.strerror})") from None


def read_url(url: str, headers: Mapping[str, str], *, redirects: bool) -> Any:
    """The value at a URL. It blocks while it fetches, and raises `Unusable`."""
    import httpx  # Slow, and a file has no need of it.

    deadline = time.monotonic() + FETCH_SECONDS
    data = bytearray()
    try:
        with httpx.stream(
            "GET",
            url,
            headers=headers,
            timeout=FETCH_SECONDS,
            follow_redirects=redirects,
        ) as response:
            if not response.is_success:
                raise Unusable(f"its server answered {response.status_code}")
            for chunk in response.iter_bytes():
                data += chunk
                if len(data) > MAX_DOCUMENT_BYTES:
                    raise Unusable(_TOO_LARGE)
                if time.monotonic() > deadline:
                    raise Unusable(f"it did not arrive within {FETCH_SECONDS} s")
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        # The error's own text can quote the URL, with a key in it.
        raise Unusable(f"it cannot be fetched ({type(error).__name__})") from None
    return _parse(bytes(data))


def _parse(data: bytes) -> Any:
    encoding = json.detect_encoding(data)
    if encoding != "utf-8":
        data = data.decode(encoding, "replace").encode()
    if not _JSON.match(data):
        return _parse_yaml(data)
    try:
        if _may_repeat_a_path(data):
            return _parse_by_members(data)
        return msgspec.json.decode(data)
    except (ValueError, RecursionError) as error:
        reason = f"it is not valid JSON: {error}"
    with suppress(ValueError, RecursionError):
        return _parse_by_members(data)
    # YAML may begin with a brace too.
    with suppress(Unusable):
        return _parse_yaml(data)
    raise Unusable(reason)


def _may_repeat_a_path(data: bytes) -> bool:
    paths = _PATH_KEY.findall(data)
    return len(set(paths)) < len(paths)


def _parse_by_members(data: bytes) -> Any:
    """The slower way, which takes comments and sees a key that is repeated."""
    import rapidjson

    class Decoder(rapidjson.Decoder):
        def start_object(self) -> list[tuple[str, Any]]:
            return []

        def end_object(self, members: Any) -> Json:
            return object_of(members)

    mode = rapidjson.PM_COMMENTS | rapidjson.PM_TRAILING_COMMAS
    return Decoder(parse_mode=mode)(data)


def _parse_yaml(data: bytes) -> Any:
    from .yaml_reader import read_yaml  # JSON should not wait for this import.

    return read_yaml(data)
