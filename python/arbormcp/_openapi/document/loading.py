"""Reads a JSON or YAML document from a file or a URL."""

import json
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from .parts import Json, Unusable
from .repeats import object_of

MAX_DOCUMENT_BYTES = 256 * 1024 * 1024
FETCH_SECONDS = 60

_URL = re.compile(r"\s*https?://", re.IGNORECASE)
_JSON = re.compile(rb"\s*(\{|//|/\*)")
# It begins at the slash, which is rarer than a quote and so quicker to look for.
_PATH_KEY = re.compile(rb'/(?<="/)[^"]*+"\s*:')
_TOO_LARGE = f"it is larger than {MAX_DOCUMENT_BYTES >> 20} MiB"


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
