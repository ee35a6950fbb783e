"""Loads an OpenAPI document from a file, a URL, a dict or a FastAPI application."""

import os
import re
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct

from arbormcp._http.media_types import is_json
from arbormcp._support.documents import decode_text, parse_json
from arbormcp._support.urls import origin_of
from arbormcp._wire.errors import DefinitionError, missing_extra
from arbormcp._wire.messages import Json

from .parts import Unusable, text_at

MAX_DOCUMENT_BYTES = 256 * 1024 * 1024
FETCH_SECONDS = 60

_URL = re.compile(r"\s*https?://", re.IGNORECASE)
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
        url, label = label, _origin(label) + urlsplit(label).path
        # The API's headers are for the API alone.
        if not (headers and base_url and _origin(url) == _origin(base_url)):
            headers = {}
        return Source(read_url(url, headers, redirects=not headers), label, url)
    except Unusable as error:
        raise DefinitionError(f"{label}: {error}.") from None


def _origin(url: str) -> str:
    try:
        return origin_of(url)
    except ValueError:
        raise DefinitionError("from_openapi was given an invalid URL.") from None


def is_application(source: object) -> bool:
    """Whether `source` is a FastAPI application, or is built like one."""
    return hasattr(source, "router") and callable(getattr(source, "openapi", None))


def require_openapi_extra() -> None:
    """Raises `DefinitionError`."""
    if not (find_spec("jsonschema_rs") and find_spec("yaml")):
        raise DefinitionError(missing_extra("An OpenAPI document", "openapi"))


def is_url(source: object) -> bool:
    """Whether `source` is an HTTP or HTTPS address."""
    return isinstance(source, str) and _URL.match(source) is not None


def read_file(path: Path) -> Any:
    """The value in a file. Raises `Unusable`."""
    try:
        if path.stat().st_size > MAX_DOCUMENT_BYTES:
            raise Unusable(_TOO_LARGE)
        return _parse(path.read_bytes(), is_named_json=path.suffix.lower() == ".json")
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
    content_type = response.headers.get("content-type", "")
    return _parse(bytes(data), is_named_json=is_json(content_type))


def _parse(data: bytes, *, is_named_json: bool) -> Any:
    """JSON or else YAML, whatever it is called. Its name picks the error to report."""
    # msgspec is four times as fast on GitHub's document, but would keep only the last
    # of a path that is written twice.
    paths = _PATH_KEY.findall(data)
    if len(set(paths)) == len(paths):
        with suppress(ValueError, RecursionError):
            return msgspec.json.decode(data)
    from arbormcp._support.yaml_documents import parse_yaml  # Slow to import.

    problems = []
    for parse in (parse_json, parse_yaml):
        try:
            return parse(decode_text(data), _object_of)
        except ValueError as error:
            problems.append(str(error).rstrip("."))
    raise Unusable(problems[0] if is_named_json else problems[1])


def _object_of(members: Iterable[tuple[str, Any]]) -> Json:
    """The object with these members. Of other repeated keys, the last one holds."""
    found: Json = {}
    for name, value in members:
        if name in found and name.startswith("/"):
            _add_again(found, name, value)
        else:
            found[name] = value
    return found


def _add_again(paths: Json, path: str, item: Any) -> None:
    """People write a path once for each of its methods, or for each of its uses."""
    earlier = paths[path]
    if not (isinstance(earlier, dict) and isinstance(item, dict)):
        paths[path] = item or earlier
    elif all(earlier[key] == item[key] for key in earlier.keys() & item.keys()):
        paths[path] = earlier | item
    else:
        # A fragment tells two items apart, and is not sent.
        paths[f"{path}#{len(paths)}"] = item
