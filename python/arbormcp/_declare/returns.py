"""Reads what a handler is declared to return."""

from collections import abc
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Never, NoReturn, get_args, get_origin

import msgspec

from arbormcp._schema.hints import ARRAYS, Hints
from arbormcp._schema.signatures import (
    declaring,
    name_of,
    return_annotation,
    underlying,
)
from arbormcp._schema.writer import UNTYPED, UnpublishedHints, Writer
from arbormcp._wire.content import ToolResult
from arbormcp._wire.errors import DefinitionError

from .blocks import BINARY, is_block
from .sdk_result_types import role_of

if TYPE_CHECKING:
    from arbormcp._schema.json_schema_shape import JSONSchemaShape

NoneType = type(None)

_UNKNOWN = (Any, object, Never, NoReturn)


class Returned:
    """A function's return type. Raises DefinitionError if that cannot be resolved."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.name = name_of(function)
        self.where = f"{self.name}, return type"
        self._owner = underlying(function)
        self._hints = Hints(self._owner, output=True)
        with declaring(self.where):
            self.hint = return_annotation(function)
            if self.hint is str or self.hint is int:  # the usual case, in less time
                self.members: list[Any] = [self.hint]
                self.may_be_content = False
                return
            bare = self._hints.peel(self.hint)[0]
            if get_origin(bare) in (abc.Awaitable, abc.Coroutine):
                self.hint = get_args(bare)[-1]
            self.members = self._hints.members(self.hint)
            self.may_be_content = any(map(self._may_be_content, self.members))

    @property
    def is_text(self) -> bool:
        """Whether it is `str`, `None` or either."""
        return all(member in (str, NoneType) for member in self.members)

    def excludes(self, value: Any) -> bool:
        """Whether a value that is no text is plainly not of this type."""
        if value is None:
            return not any(one in (NoneType, *_UNKNOWN) for one in self.members)
        return self.is_text and not isinstance(value, ToolResult)

    def _may_be_content(self, hint: Any) -> bool:
        """Blocks have no schema, and a list of unknown items may hold some."""
        if (get_origin(hint) or hint) in ARRAYS:
            with suppress(NameError):  # an alias from another module that names itself
                args = get_args(hint) or [Any]
                items = [item for arg in args for item in self._hints.members(arg)]
                return any(item in _UNKNOWN or _is_content(item) for item in items)
        return hint in _UNKNOWN or _is_content(hint)

    def mime_type(self) -> str | None:
        """What it says of a resource's contents, if it leaves no doubt."""
        types = {self._mime_type(one) for one in self.members if one is not NoneType}
        if len(types) == 1:
            return types.pop()
        return None

    def _mime_type(self, hint: Any) -> str | None:
        if hint is str:
            return "text/plain"
        if hint in BINARY:
            return "application/octet-stream"
        if self._may_be_content(hint) or _is_sdk_result(hint):
            return None
        if any(map(_is_sdk_result, get_args(hint))):
            return None
        return "application/json"

    def published_writer(self) -> Writer:
        """A writer that holds values to the type's schema. Raises DefinitionError."""
        with declaring(self.where):
            return Writer(self._hints.shape(self.hint), self._hints, enforced=True)

    def unpublished_writer(self, written: "JSONSchemaShape | None" = None) -> Writer:
        """A writer that keeps of a value what the type has, and asks no more.

        With a `written` schema, the value has to fit that.
        """
        if written is None and self.hint in (str, Any):
            return UNTYPED
        hints = UnpublishedHints(self._owner, _is_content)
        with declaring(self.where):
            shape = hints.shape(self.hint)
        return Writer(shape, hints, enforced=written is not None, written=written)


def writer_of(
    function: Callable[..., Any], written: "JSONSchemaShape | None" = None
) -> Writer:
    """`Returned.unpublished_writer`, for a type that may name what is not defined."""
    try:
        returned = Returned(function)
    except DefinitionError:
        returned = Returned(lambda: None)  # Each value is then dumped by its class.
    return returned.unpublished_writer(written)


def _is_content(hint: Any) -> bool:
    if not isinstance(hint, type):
        return False
    return is_block(hint) or hint is ToolResult or role_of(hint) == "tool result"


def _is_sdk_result(hint: Any) -> bool:
    return isinstance(hint, type) and role_of(hint) is not None


def dump_between_blocks(writer: Writer, items: Any) -> list[Any]:
    """The list, with what is not a block cut down to its declared type."""
    is_data = [not (is_block(type(item)) or role_of(type(item))) for item in items]
    if not any(is_data):
        return list(items)
    gapped = [item if kept else None for item, kept in zip(items, is_data, strict=True)]
    dumped = writer.dump(gapped)
    return [dumped[at] if is_data[at] else item for at, item in enumerate(items)]


def method_result(value: Any, writer: Writer) -> dict[str, Any]:
    """The result of a custom method. Raises ResultError."""
    data = msgspec.json.decode(writer.write(value))
    # MCP requires every result to be an object.
    if data is None:
        return {}
    if isinstance(data, dict):
        return data
    return {"result": data}
