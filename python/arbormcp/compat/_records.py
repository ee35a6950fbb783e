"""Protocol objects, to and from the shape in which ported code handles them."""

import re
import sys
from collections.abc import Mapping
from typing import Any

import msgspec
from pydantic import BaseModel
from pydantic.alias_generators import to_camel

# What these keys hold is the author's own data, and stays a plain dict.
_DATA = {"_meta", "inputSchema", "outputSchema", "structuredContent", "experimental"}


class Record:
    """A protocol object whose fields answer to their camelCase and snake_case names.

    As in the SDK's models, an optional field that is absent is None.
    """

    def __init__(self, **fields: Any) -> None:
        vars(self).update({_wire_name(name): fields[name] for name in fields})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return vars(self).get(_wire_name(name))

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self)[_wire_name(name)] = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Record) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({vars(self)})"

    def model_dump(self, **options: Any) -> Any:
        """The object as JSON data."""
        return to_wire(self)

    def model_copy(self, *, update: Mapping[str, Any] | None = None) -> "Record":
        """A copy with some fields replaced."""
        copied = type(self)(**vars(self))
        for name, value in (update or {}).items():
            setattr(copied, name, value)
        return copied


class Icon(Record):
    """An icon: `src`, and optionally `mime_type`, `sizes` and `theme`."""


class ToolAnnotations(Record):
    """A tool's hints, under either spelling: `readOnlyHint` or `read_only_hint`."""


def from_wire(type_name: str, wire: Mapping[str, Any]) -> Any:
    """The SDK's model of that name if the server has imported them, or else a `Record`.

    Only code that imports `mcp.types` can tell the difference.
    """
    for module in ("mcp.types", "mcp_types"):
        model = getattr(sys.modules.get(module), type_name, None)
        if model is not None:
            return model.model_validate(wire)
    return as_record(wire)


def as_record(wire: Any) -> Any:
    """JSON data with every protocol object in it as a `Record`."""
    if isinstance(wire, list):
        return [as_record(item) for item in wire]
    if not isinstance(wire, Mapping):
        return wire
    record = Record()
    for key, value in wire.items():
        vars(record)[key] = value if key in _DATA else as_record(value)
    return record


def to_wire(value: Any) -> Any:
    """A protocol object of any kind as JSON data, without its unset fields."""
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json", by_alias=True, exclude_none=True)
    if isinstance(value, msgspec.Struct):
        return msgspec.to_builtins(value)
    if isinstance(value, list | tuple):
        return [to_wire(item) for item in value]
    if isinstance(value, Record):
        value = vars(value)
    if not isinstance(value, Mapping):
        return value
    return {
        key: item if key in _DATA else to_wire(item)
        for key, item in value.items()
        if item is not None
    }


def hints_to_wire(hints: Any) -> dict[str, Any] | None:
    """Annotations, which may be a dict in either spelling."""
    if hints is None:
        return None
    return {_wire_name(name): value for name, value in to_wire(hints).items()}


def is_sdk_type(cls: Any, *names: str) -> bool:
    """Whether `cls` is, or derives from, one of these models of `mcp.types`."""
    return isinstance(cls, type) and any(
        base.__name__ in names and base.__module__.startswith(("mcp.", "mcp_types"))
        for base in cls.__mro__
    )


def _wire_name(name: str) -> str:
    if name == "meta":
        return "_meta"
    if re.fullmatch(r"[a-z]+(_[a-z]+)+", name):
        return to_camel(name)
    return name
