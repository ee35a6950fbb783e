"""Takes arguments of a mounted tool out of its callers' hands.

Servers read names loosely: Go ignores letter case, and a pydantic alias may take
`repoPath` for `repo_path`. So a name is guarded in every spelling, and a tool with a
fixed argument takes no name that its schema does not declare.
"""

import unicodedata
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from typing import Any

import msgspec
from msgspec import Raw

from arbormcp._jsonschema.pointer import resolve
from arbormcp._jsonschema.walk import COMBINATIONS
from arbormcp._schema.encoding import encode
from arbormcp._wire.errors import ArgumentError
from arbormcp._wire.messages import Schema, quoted

from .definitions import ArgumentReader
from .injection import Provider

MAX_DEPTH = 8  # Of the references and combinations that make up the root object.

_read_object = msgspec.json.Decoder(dict[str, Raw]).decode


class FixedArguments:
    """The arguments of `inner`, less those that the mount fixes.

    A function among the `values` is called for each call, with no arguments. A name
    that the tool does not declare is only refused, and never sent.
    """

    def __init__(self, inner: ArgumentReader, values: Mapping[str, Any]) -> None:
        self._inner = inner
        self._values = values
        self._guarded = frozenset(map(folded, values))

    @property
    def inline_bytes(self) -> int:
        return self._inner.inline_bytes

    @property
    def summary(self) -> str | None:
        return self._inner.summary

    @property
    def providers(self) -> Mapping[str, Provider]:
        return self._inner.providers

    @property
    def context_name(self) -> str | None:
        return self._inner.context_name

    @cached_property
    def headers(self) -> tuple[tuple[str, tuple[str, ...]], ...]:
        return tuple(
            (header, path)
            for header, path in self._inner.headers
            if folded(path[0]) not in self._guarded
        )

    @cached_property
    def schema(self) -> Schema:
        document = self._inner.schema
        declared = declared_arguments(document)
        hidden = {name for name in declared if folded(name) in self._guarded}
        if not hidden:
            return document
        shown: Schema = _without(document, hidden, document, MAX_DEPTH)
        return shown

    @cached_property
    def fixed(self) -> dict[str, Any]:
        """The values that this tool takes, under its own spelling of their names."""
        declared = declared_arguments(self._inner.schema)
        return {
            spelling: value
            for name, value in self._values.items()
            if (spelling := spelling_in(declared, name))
        }

    @cached_property
    def _open_names(self) -> frozenset[str] | None:
        """Folded. None if callers may also send names that are not declared."""
        document = self._inner.schema
        if not self.fixed or any(map(_takes_other_names, _parts(document))):
            return None
        return frozenset(map(folded, declared_arguments(self.schema)))

    def decode(self, raw: bytes | Raw, /) -> dict[str, Any]:
        return self._inner.decode(self._completed(raw, frozenset()))

    def recover(
        self, raw: bytes | Raw, *, repair: bool, ignore: frozenset[str]
    ) -> dict[str, Any]:
        completed = self._completed(raw, ignore)
        return self._inner.recover(completed, repair=repair, ignore=ignore)

    def _completed(self, raw: bytes | Raw, ignore: frozenset[str]) -> bytes:
        """Encoded afresh, so that a repeated or escaped name is read as it was here."""
        try:
            sent = _read_object(raw)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise ArgumentError(f"Invalid arguments: {error}") from None
        for name in tuple(sent):
            fault = self._fault_in(folded(name))
            if fault and name not in ignore:
                raise ArgumentError(
                    f"Invalid arguments: {quoted(name)} {fault}. Call again without it."
                )
            if fault:
                del sent[name]
        for name, value in self.fixed.items():
            sent[name] = Raw(encode(value() if callable(value) else value))
        return msgspec.json.encode(sent)

    def _fault_in(self, name: str) -> str | None:
        if name in self._guarded:
            return "is not for callers to set"
        if self._open_names is not None and name not in self._open_names:
            return "is not an argument of this tool"
        return None


def folded(name: str) -> str:
    """The same for all spellings of one name."""
    plain = unicodedata.normalize("NFKC", name).casefold()
    return "".join(filter(str.isalnum, plain))


def spelling_in(declared: Collection[str], name: str) -> str | None:
    """How a tool with these arguments spells `name`, if it takes it."""
    if name in declared:
        return name
    return next((one for one in declared if folded(one) == folded(name)), None)


def declared_arguments(document: Schema) -> dict[str, Any]:
    """The schema of each argument that an input schema names."""
    declared: dict[str, Any] = {}
    for part in _parts(document):
        if isinstance(part.get("properties"), dict):
            declared = part["properties"] | declared
    return declared


def _parts(document: Schema) -> Iterator[Schema]:
    """The schemas that describe the root object, each once."""
    seen: set[int] = set()
    level: list[Any] = [document]
    for _ in range(MAX_DEPTH):
        below = []
        for part in level:
            if isinstance(part, dict) and id(part) not in seen:
                seen.add(id(part))
                yield part
                below.append(_target(part, document))
                for keyword in COMBINATIONS:
                    below += _members(part, keyword)
        level = below


def _without(schema: Any, names: set[str], document: Schema, depth: int) -> Any:
    """A copy in which the root object has no such properties."""
    if not (isinstance(schema, dict) and depth):
        return schema
    copy = dict(schema)
    target = _target(schema, document)
    # Copied in, since the same definition may also describe a nested object. Only
    # near the root, where references that fan out cannot multiply.
    if isinstance(target, dict) and depth > MAX_DEPTH - 3:
        del copy["$ref"]
        copy = target | copy
    if isinstance(copy.get("properties"), dict):
        properties = copy["properties"].items()
        copy["properties"] = {key: one for key, one in properties if key not in names}
    if required := _members(copy, "required"):
        copy["required"] = [name for name in required if str(name) not in names]
    for keyword in COMBINATIONS:
        if members := _members(copy, keyword):
            copy[keyword] = [
                _without(member, names, document, depth - 1) for member in members
            ]
    return copy


def _target(schema: Schema, document: Schema) -> Any:
    try:
        return resolve(document, str(schema["$ref"]))
    except LookupError:
        return None


def _members(schema: Schema, keyword: str) -> list[Any]:
    found = schema.get(keyword)
    return found if isinstance(found, list) else []


def _takes_other_names(schema: Schema) -> bool:
    """Only by saying so: most schemas are open by omission."""
    is_open = schema.get("additionalProperties", False) is not False
    return is_open or "patternProperties" in schema
