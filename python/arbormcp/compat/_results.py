"""A ported tool's output schema, and its result for each value that it returns."""

import inspect
import types
import typing
from collections import abc
from typing import Any, get_args, get_origin, get_type_hints

import msgspec
import pydantic
import pydantic_core
import typing_extensions
from pydantic.json_schema import GenerateJsonSchema

from arbormcp import content
from arbormcp._wire.messages import Schema

from ._arguments import sdk_schema
from ._content import (
    ToolResult,
    check_text,
    holds_blocks,
    is_block,
    is_media,
    joined_blocks,
    json_text,
    json_texts,
    refuse_non_finite,
    separate_blocks,
    structure_of,
    to_block,
)
from ._dialect import Dialect
from ._errors import InvalidSignature
from ._records import Record, is_sdk_type, to_wire
from ._schemas import inlined, with_object_root, without_titles
from ._signatures import EMPTY, members, peeled

Adapter = pydantic.TypeAdapter[Any]

_encode = msgspec.json.Encoder().encode
_SCALARS = (str, int, float, bool, bytes, type(None))
_SEQUENCES = (list, tuple, abc.Sequence)
_WRAPS = "x-fastmcp-wrap-result"
_NO_SCHEMA = (pydantic.PydanticUserError, pydantic_core.SchemaError, NameError)


class SDKResults:
    """The SDK checks a value against the return type, and wraps what is no object."""

    def __init__(
        self, name: str, hint: Any, dialect: Dialect, structured: bool | None
    ) -> None:
        self._dialect = dialect
        self._adapter: Adapter | None = None
        self._wraps = False
        self._plain_type: type | None = None
        self.schema: Schema | None = None
        if structured is False or not dialect.has_output_schemas:
            return
        try:
            self._describe(name, hint, forced=bool(structured))
        except _NO_SCHEMA:
            self._adapter = None
        if structured and self.schema is None:
            raise InvalidSignature(
                f"{name}: structured_output=True needs a return type with a schema."
            )

    def write(self, value: Any) -> Any:
        """The arbormcp result. Raises if the value contradicts the return type."""
        if type(value) is self._plain_type:
            return content.ToolResult(f"{value}", _wrapped(value))
        if type(value) is str:
            return content.ToolResult(value, self._structure(value))
        whole = whole_result(value)
        if whole is not None:
            if self._adapter is not None and not whole.is_error:
                self._adapter.validate_python(whole.structured_content)
            return whole
        if type(value) is list and _are_records(value):
            shown = json_texts(value, self._dialect.indent)
        else:
            blocks = separate_blocks(value, self._dialect.indent)
            if not blocks and value is not None and self._dialect.shows_empty_list:
                blocks = [content.Text("[]")]
            shown = _text_if_alone(blocks)
        if self._adapter is None:
            check_text(shown, value)
        return content.ToolResult(shown, self._structure(value))

    def _structure(self, value: Any) -> Any:
        adapter = self._adapter
        if adapter is None:
            return None
        if self._wraps:
            value = {"result": value}
        checked = adapter.validator.validate_python(value)
        data = adapter.serializer.to_json(checked, by_alias=True)
        if b"null" in data:
            refuse_non_finite(checked)
        return msgspec.Raw(data)

    def _describe(self, name: str, hint: Any, *, forced: bool) -> None:
        bare, notes = peeled(hint)
        if is_sdk_type(bare, "CallToolResult"):
            if not notes:
                return
            hint = bare = notes[0]  # Annotated[CallToolResult, Model]
        if bare in (EMPTY, Any) or _mentions(bare, is_media):
            return
        describes_blocks = forced or self._dialect.describes_blocks
        if _mentions(bare, _is_content) and not describes_blocks:
            return

        made_up = True
        if self._is_object_dict(bare):
            model = type("DictModel", (pydantic.RootModel[hint],), {})
            title = f"{name}DictOutput"
        elif bare in _SCALARS or get_origin(bare) or not isinstance(bare, type):
            title = f"{name}Output"
            model = pydantic.create_model(title, result=(hint, ...))
            self._wraps = True
        else:
            model, made_up = _model_of_class(bare, self._dialect), False
            if model is None:
                return
        self._adapter = pydantic.TypeAdapter(model)
        self.schema = with_object_root(sdk_schema(self._adapter, self._dialect))
        if made_up and self._dialect.keeps_titles:
            self.schema["title"] = title
        elif made_up:
            self.schema.pop("title", None)
        if hint is str or hint is int:
            self._plain_type = hint

    def _is_object_dict(self, hint: Any) -> bool:
        if get_origin(hint) is not dict or get_args(hint)[:1] != (str,):
            return False
        is_builtin = isinstance(hint, types.GenericAlias)
        return is_builtin or not self._dialect.wraps_typing_dict


class FastMCPResults:
    """FastMCP checks nothing, and gives every object as structured content too."""

    def __init__(self, hint: Any, dialect: Dialect, given: Any, inline: bool) -> None:
        self._dialect = dialect
        self._serializer = _ANY.serializer
        self.schema: Schema | None = given
        if given is ...:
            self.schema = self._describe(hint)
        if self.schema is not None and dialect.inlines_references and inline:
            self.schema = inlined(self.schema)
        self._wraps = bool(self.schema and self.schema.get(_WRAPS))
        self._meta = None
        if self._wraps and dialect.marks_wrapped_results:
            self._meta = {"fastmcp": {"wrap_result": True}}
        self._plain_type = hint if self._wraps and hint in (str, int) else None

    def write(self, value: Any) -> Any:
        """The arbormcp result. Raises if the value cannot be structured content."""
        if type(value) is self._plain_type:
            return content.ToolResult(f"{value}", _wrapped(value), False, self._meta)
        whole = whole_result(value)
        if whole is not None:
            return whole
        has_blocks = holds_blocks(value)
        if self.schema is None and (has_blocks or isinstance(value, str | bytes)):
            return content.ToolResult(_text_if_alone(joined_blocks(value)))

        try:
            data = self._encoded(value)
        except pydantic_core.PydanticSerializationError:
            if self.schema is not None:
                raise
            return content.ToolResult(json_text(value))
        if has_blocks or not self._dialect.serializes_by_type:
            shown = _text_if_alone(joined_blocks(value))
        else:
            shown = _text_of(data)
        if b"null" in data and (self.schema is not None or data.startswith(b"{")):
            refuse_non_finite(value)
        elif b"null" in data:
            check_text(shown, value)

        if self._wraps:
            wrapped = msgspec.Raw(b'{"result":%b}' % data)
            return content.ToolResult(shown, wrapped, False, self._meta)
        if data.startswith(b"{") and self._dialect.has_output_schemas:
            return content.ToolResult(shown, msgspec.Raw(data))
        if self.schema is not None:
            return content.ToolResult(shown, structure_of(value))
        return content.ToolResult(shown)

    def _encoded(self, value: Any) -> bytes:
        if not self._dialect.serializes_by_type:
            return pydantic_core.to_json(value, inf_nan_mode="null")
        return self._serializer.to_json(value, warnings=False)

    def _describe(self, hint: Any) -> Schema | None:
        dialect, bare = self._dialect, peeled(hint)[0]
        if bare in (EMPTY, Any, bytes) or not dialect.has_output_schemas:
            return None
        if _mentions(bare, _is_content):
            return None
        if _is_untyped_list(bare) and not dialect.describes_untyped_lists:
            return None
        try:
            adapter: Adapter = pydantic.TypeAdapter(hint)
            schema = with_object_root(self._schema_of(adapter))
        except _NO_SCHEMA:
            return None
        self._serializer = adapter.serializer
        if schema.get("type") == "object":
            return without_titles(schema)
        wrapper = {"type": "object", "required": ["result"], _WRAPS: True}
        if "$defs" in schema:
            wrapper["$defs"] = schema.pop("$defs")
        return without_titles({"properties": {"result": schema}, **wrapper})

    def _schema_of(self, adapter: Adapter) -> Schema:
        if not self._dialect.serializes_by_type:
            return adapter.json_schema(mode="serialization")
        return adapter.json_schema(
            mode="serialization", by_alias=False, schema_generator=_AliasesIfAsked
        )


class _AliasesIfAsked(GenerateJsonSchema):
    """Names the fields of each model as that model serializes them."""

    def model_schema(self, schema: Any) -> Schema:
        outer = self.by_alias
        self.by_alias = bool(schema["cls"].model_config.get("serialize_by_alias"))
        try:
            return super().model_schema(schema)
        finally:
            self.by_alias = outer


_ANY: Adapter = pydantic.TypeAdapter(Any)
_DATA_TYPES = frozenset([dict, list, str, int, float, bool, type(None)])


def whole_result(value: Any) -> content.ToolResult | None:
    """The arbormcp result, if `value` is already a whole one of some framework's."""
    if type(value) in _DATA_TYPES:
        return None
    if isinstance(value, content.ToolResult):
        return value
    if isinstance(value, ToolResult):
        blocks = [to_block(block) for block in value.content]
        structure = value.structured_content
        return content.ToolResult(blocks, structure, value.is_error, value.meta)
    is_record = isinstance(value, Record) and value.content is not None
    if is_record or is_sdk_type(type(value), "CallToolResult"):
        wire = to_wire(value)
        return content.ToolResult(
            [to_block(block) for block in value.content],
            wire.get("structuredContent"),
            bool(wire.get("isError")),
            wire.get("_meta"),
        )
    return None


def blocks_of(result: content.ToolResult) -> list[Any]:
    """A result's content as a list of blocks."""
    if result.content is None and result.structured_content is not None:
        return [to_block(structure_in(result))]
    return separate_blocks(result.content, None)


def structure_in(result: content.ToolResult) -> Any:
    """A result's structured content as plain data."""
    if isinstance(result.structured_content, msgspec.Raw):
        return msgspec.json.decode(result.structured_content)
    return result.structured_content


def ported_result(result: content.ToolResult) -> ToolResult:
    """FastMCP's object for arbormcp's result."""
    ported = ToolResult(blocks_of(result), None, result.meta, result.is_error)
    ported.structured_content = structure_in(result)
    return ported


def _wrapped(value: Any) -> Any:
    try:
        return msgspec.Raw(_encode({"result": value}))
    except UnicodeEncodeError:
        return {"result": value}  # for the core to put into words


def _are_records(items: list[Any]) -> bool:
    """Whether there are items, and each is shown as its JSON."""
    classes = set(map(type, items))
    return bool(classes) and not any(
        issubclass(cls, str | list | tuple | None) or is_block(cls) for cls in classes
    )


def _text_of(data: bytes) -> Any:
    """The content that FastMCP shows for some JSON."""
    if data in (b"null", b"[]"):
        return []
    if data.startswith(b'"'):
        return msgspec.json.decode(data)
    return data.decode()


def _text_if_alone(blocks: list[Any]) -> Any:
    """A result that is one plain text is the quickest to send."""
    if len(blocks) == 1 and type(blocks[0]) is content.Text:
        block = blocks[0]
        if block.annotations is None and block.meta is None:
            return block.text
    return blocks


def _is_content(hint: Any) -> bool:
    if not isinstance(hint, type):
        return False
    is_whole = issubclass(hint, ToolResult | content.ToolResult)
    return is_whole or is_block(hint) or is_sdk_type(hint, "CallToolResult")


def _mentions(hint: Any, matches: abc.Callable[[Any], bool]) -> bool:
    """Whether the type, an arm of it or an item of it matches."""
    for member in members(hint):
        items = get_args(member) if get_origin(member) in _SEQUENCES else ()
        if matches(member) or any(_mentions(item, matches) for item in items):
            return True
    return False


def _is_untyped_list(hint: Any) -> bool:
    is_sequence = (get_origin(hint) or hint) in _SEQUENCES
    return is_sequence and set(get_args(hint)) <= {Any, ...}


def _model_of_class(cls: type, dialect: Dialect) -> Any:
    """What pydantic checks in place of a class; None if it declares no fields."""
    if issubclass(cls, pydantic.BaseModel):
        return cls
    if typing_extensions.is_typeddict(cls) and dialect.fills_typed_dicts:
        return _filled_typed_dict(cls)
    if typing_extensions.is_typeddict(cls):
        return _portable_typed_dict(cls)
    fields: dict[str, Any] = {}
    for name, hint in get_type_hints(cls, include_extras=True).items():
        if name.startswith("_") or get_origin(hint) is typing.ClassVar:
            continue
        default = getattr(cls, name, ...)
        fields[name] = hint, ... if inspect.isdatadescriptor(default) else default
    if not fields:
        return None
    config = pydantic.ConfigDict(from_attributes=True, protected_namespaces=())
    return pydantic.create_model(cls.__name__, __config__=config, **fields)


def _filled_typed_dict(cls: Any) -> Any:
    """A model in which each optional key defaults to None."""
    fields: dict[str, Any] = {
        name: (hint, ... if name in cls.__required_keys__ else None)
        for name, hint in get_type_hints(cls).items()
    }
    return pydantic.create_model(cls.__name__, **fields)


def _portable_typed_dict(cls: Any) -> Any:
    """Before Python 3.12, pydantic refuses the standard library's TypedDict."""
    hints = get_type_hints(cls, include_extras=True)
    for name in cls.__optional_keys__:
        if get_origin(hints[name]) is not typing.NotRequired:
            hints[name] = typing.NotRequired[hints[name]]
    factory: Any = typing_extensions.TypedDict
    copied = factory(cls.__name__, hints)
    copied.__doc__ = cls.__doc__
    return copied
