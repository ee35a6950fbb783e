"""`validate=False`: schemas are only published, and the function does the checking."""

from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from typing import Any

import msgspec

from arbormcp._schema.writer import encode_untyped
from arbormcp._wire.content import ToolResult
from arbormcp._wire.errors import ArgumentError, DefinitionError
from arbormcp._wire.messages import EndsWithMeta, Schema
from arbormcp._wire.params import PREFIX
from arbormcp._wire.revisions import Revision

from .arguments import Arguments
from .blocks import Wire
from .results import STRUCTURED, Output, json_string

_read_object = msgspec.json.Decoder(dict[str, Any]).decode
_SERVER_INFO = PREFIX + "serverInfo"
_WITH_META = STRUCTURED[:-1] + b',"_meta":%b}'
# FastMCP's format has this in every result that is no object, so it is encoded once.
_WRAP_MARK = {"fastmcp": {"wrap_result": True}}
_ENCODED_WRAP_MARK = msgspec.json.encode(_WRAP_MARK)
_NEXT_TEXT = b'},{"type":"text","text":'


class UncheckedArguments(Arguments):
    """Hands `**kwargs` what was sent, but for the names that the server supplies."""

    def _check(self, schema: Schema | None, variables: Collection[str]) -> None:
        if self._record.fields.keys() - variables:
            raise DefinitionError(
                f"{self._where}: with validate=False, take the arguments as **kwargs."
            )
        if not self._takes_rest and (variables or (schema or {}).get("properties")):
            raise DefinitionError(f"{self._where}: add **kwargs for its arguments.")
        if schema is None:
            schema = {"type": "object", "properties": {name: {} for name in variables}}
        self.schema = schema
        self._describes = False

    @cached_property
    def decode(self) -> Callable[[bytes | msgspec.Raw], dict[str, Any]]:
        """As `Arguments.decode`."""

        takes_all = self._takes_rest and not self._reserved

        def decode(raw: bytes | msgspec.Raw) -> dict[str, Any]:
            try:
                if takes_all:
                    return _read_object(raw)
                return self._open_to_callers(_read_object(raw))
            except (UnicodeDecodeError, RecursionError):
                raise ArgumentError("Invalid arguments") from None

        return decode

    def recover(
        self, raw: bytes | msgspec.Raw, *, repair: bool, ignore: frozenset[str]
    ) -> dict[str, Any]:
        """Nothing is repaired. Raises ArgumentError for what is no JSON object."""
        try:
            return self.decode(raw or b"{}")
        except msgspec.DecodeError as error:
            raise ArgumentError(f"Invalid arguments: {error}") from None

    def from_text(
        self, values: Mapping[str, Any], *, ignore: frozenset[str] = frozenset()
    ) -> dict[str, Any]:
        """The strings as they were sent."""
        return self._open_to_callers(dict(values))

    def _open_to_callers(self, values: dict[str, Any]) -> dict[str, Any]:
        if not self._takes_rest:
            return {}
        for name in self._reserved:
            values.pop(name, None)
        return values


class UncheckedOutput(Output):
    """Publishes a schema as it is written, and holds no result against it."""

    def __init__(self, schema: Schema | None) -> None:
        super().__init__(_returns_anything)
        self._takes_objects = schema is not None and schema.get("type") == "object"
        if schema is not None:
            self._document = schema
            self._is_object = schema.get("type") == "object"
            self._has_schema = True

    def render(self, value: Any, revision: Revision) -> bytes | Wire:
        """Text beside an object that is encoded already takes a short way."""
        if type(value) is ToolResult and self._takes_objects and revision.structured:
            content, data, meta = value.content, value.structured_content, value.meta
            texts = None
            if type(content) is str:
                texts = json_string(content)
            elif type(content) is list and set(map(type, content)) == {str}:
                texts = _NEXT_TEXT.join(map(json_string, content))
            if texts and type(data) is msgspec.Raw and not value.is_error:
                if not meta:
                    return STRUCTURED % (texts, data)
                if meta == _WRAP_MARK:
                    return EndsWithMeta(_WITH_META % (texts, data, _ENCODED_WRAP_MARK))
                if _SERVER_INFO not in meta:
                    return EndsWithMeta(
                        _WITH_META % (texts, data, encode_untyped(meta))
                    )
        return super().render(value, revision)

    def _missing_structure(self) -> None:
        """Whether that is a fault is for the function to say."""

    def _encoded(self, value: Any) -> bytes:
        if type(value) is msgspec.Raw:
            return bytes(value)
        return super()._encoded(value)


def _returns_anything() -> Any:
    """Stands for a function whose return type is not to be read."""
