"""Follows `$ref`, within the document, its folder, and the places that were allowed."""

import os
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

from arbormcp._jsonschema.pointer import resolve
from arbormcp._wire.messages import Json

from .loading import is_url, read_file, read_url
from .parts import Unusable

MAX_FILES = 10_000
MAX_CHAIN = 64


class References:
    """The references of one document. `address` is its URL, `file:` for a file."""

    def __init__(
        self, root: Json, address: str, allowed: Iterable[str | os.PathLike[str]]
    ) -> None:
        self._root = root
        self._address = address
        self._folders: list[Path] = []
        self._prefixes: list[str] = []
        for place in allowed:
            if is_url(place):
                self._prefixes.append(str(place).strip().rstrip("/") + "/")
            else:
                self._folders.append(Path(place).expanduser().resolve())
        self._targets: dict[str, Any] = {}
        self._files: dict[str, Any] = {address: root}

    def target(self, reference: str) -> Any:
        """What one reference points to. Raises `Unusable`."""
        if reference not in self._targets:
            self._targets[reference] = self._find(reference)
        return self._targets[reference]

    def follow(self, value: Any, what: str) -> Json:
        """The object that `value` is or refers to. Raises `Unusable`, naming `what`."""
        beside: Json = {}
        for _ in range(MAX_CHAIN):
            if not isinstance(value, dict):
                raise Unusable(f"{what} is not an object")
            reference = value.get("$ref")
            if not isinstance(reference, str):
                return value | beside
            beside = value | beside
            del beside["$ref"]
            value = self.target(reference)
        raise Unusable(f"{what} refers to itself")

    def _find(self, reference: str) -> Any:
        place, _, pointer = reference.strip().partition("#")
        try:
            value = self._file(place)
        except (Unusable, ValueError) as error:
            raise Unusable(
                f"the reference {reference!r} was not followed: {error}"
            ) from None
        try:
            if pointer and not pointer.startswith("/"):
                return self._anchors[pointer]
            return resolve(value, f"#{pointer}")
        except LookupError:
            raise Unusable(f"the reference {reference!r} leads nowhere") from None

    @cached_property
    def _anchors(self) -> dict[str, Json]:
        return {
            found["$anchor"]: found
            for found in _objects(self._root)
            if isinstance(found.get("$anchor"), str)
        }

    def _file(self, place: str) -> Any:
        if not place:
            return self._root
        address = urljoin(self._address, place)
        if address not in self._files:
            if len(self._files) > MAX_FILES:
                raise Unusable(f"a document may refer to {MAX_FILES} files")
            try:
                self._files[address] = _made_absolute(self._read(address), address)
            except Unusable as error:
                self._files[address] = str(error)
        found = self._files[address]
        if isinstance(found, str):
            raise Unusable(found)
        return found

    def _read(self, address: str) -> Any:
        if is_url(address):
            climbs = ".." in unquote(address).replace("\\", "/").split("/")
            if not climbs and f"{address}/".startswith(tuple(self._prefixes)):
                return read_url(address, {}, redirects=False)
            raise Unusable("it is on the network. Allow it with allow_references")
        if not self._address and self._folders:
            # A dict has no folder of its own, so it borrows the first allowed one.
            address = urljoin(self._folders[0].as_uri() + "/", address)
        folders = list(self._folders)
        if self._address.startswith("file:"):
            folders.append(_path_of(self._address).parent)
        if address.startswith("file:///"):
            path = _path_of(address)
            if any(path.is_relative_to(folder) for folder in folders):
                return read_file(path)
        raise Unusable(
            "it is outside the document's folder. Allow it with allow_references"
        )


def _path_of(address: str) -> Path:
    """With links resolved, since one may lead out of the folder."""
    from urllib.request import url2pathname  # Slow, and most documents are one file.

    return Path(os.path.realpath(url2pathname(urlsplit(address).path)))


def _made_absolute(value: Any, address: str) -> Any:
    """Rewrites a file's references, so that none needs to know where it stood."""
    if not isinstance(value, dict | list):
        raise Unusable("it holds no JSON or YAML object")
    for found in _objects(value):
        if isinstance(found.get("$ref"), str):
            found["$ref"] = urljoin(address, found["$ref"])
    return value


def _objects(root: Any) -> Iterator[Json]:
    """Every object under `root`, once, although YAML can repeat and nest them."""
    seen = set()
    waiting = [root]
    while waiting:
        value = waiting.pop()
        if not isinstance(value, dict | list) or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, dict):
            yield value
            waiting.extend(value.values())
        else:
            waiting.extend(value)
