"""The shape of a type that pydantic reads and writes. Imported only if one is used."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Annotated, Any, get_args, get_origin

from pydantic import (
    ConfigDict,
    Field,
    PydanticInvalidForJsonSchema,
    PydanticUndefinedAnnotation,
    PydanticUserError,
    TypeAdapter,
    ValidationError,
)
from pydantic_core import PydanticOmit, SchemaError

from arbormcp._schema.annotations import is_union
from arbormcp._schema.encoding import Unwritable, as_mapping
from arbormcp._schema.faults import MAX_FAULT_LINES, Faults, without_values
from arbormcp._schema.from_json_schema import LENIENT, shape_from_schema
from arbormcp._schema.metadata import Metadata
from arbormcp._schema.pydantic_dump import Dumper, dumper_of
from arbormcp._schema.shapes import DumpContext, LoadContext, Native, Wrapper
from arbormcp._schema.signatures import scope_of
from arbormcp._wire.messages import Schema

from .schema import Generator
from .unions import Unions

# pydantic has had this option since 2.11.
_BY_NAME: dict[str, Any] = {}
if "by_name" in inspect.signature(TypeAdapter.validate_python).parameters:
    _BY_NAME["by_name"] = True


class Model(Wrapper):
    """The shape of pydantic's schema checks and repairs JSON. pydantic does the rest.

    Raises TypeError if pydantic refuses the type or, when `published`, its schema.
    """

    def __init__(self, annotation: Any, output: bool, published: bool) -> None:
        self._annotation = annotation
        self._output = output
        self._origin = _origin(annotation)
        # With no marks around it, the class can make its instances from other values.
        self._is_class = get_origin(annotation) is not Annotated
        try:
            self.adapter = _adapter(annotation, output)
            core = self._core_schema()
            self._dumper = Dumper(self.adapter.serializer, core)
            unions = Unions(core, self._validate_with)
            generator = Generator(
                by_alias=self._dumper.by_alias, builder_of=unions.builder_of
            )
            schema = self._schema(generator, core, published)
        except (PydanticUserError, PydanticUndefinedAnnotation) as error:
            raise TypeError(error.message) from None
        except SchemaError as error:
            raise TypeError(str(error)) from None
        except PydanticOmit:
            raise TypeError("SkipJsonSchema needs a field or a union.") from None
        super().__init__(
            shape_from_schema(schema, output=output, hooks=generator.hooks)
        )
        self.has_headers = "x-mcp-header" in repr(schema)
        self._converts = LENIENT in repr(schema)
        # Strict mode would refuse a date as text.
        self._options: dict[str, Any] = {"strict": False}
        if generator.has_alias_paths:
            self._options |= _BY_NAME  # The schema can show only the name.

    def _core_schema(self) -> Any:
        # One whose building was put off is built, or refused, once it is read.
        dict(self.adapter.core_schema)
        return self.adapter.core_schema

    def _schema(self, generator: Generator, core: Any, published: bool) -> Schema:
        try:
            if self._output:
                return generator.generate(core, mode="serialization")
            return generator.generate(core, mode="validation")
        except PydanticInvalidForJsonSchema:
            if published:
                raise
            return {}

    @property
    def cls(self) -> type | None:
        if self._origin in (list, dict, set, tuple):
            return None
        return self._origin

    def load(self, value: Any, context: LoadContext) -> Any:
        if type(value) is self._annotation:
            return value
        if self._output:
            return self.inner.load(value, context)
        if self._converts and context.repair:
            # A validator sees the value as it was sent. It may well not expect one
            # that needs repair, and gets the repaired one next.
            as_sent = LoadContext(repair=True, typed=context.typed, as_sent=True)
            with suppress(Faults, TypeError, AttributeError):
                return self._validate(self.inner.load(value, as_sent))
        return self._validate(self.inner.load(value, context))

    def _validate(self, value: Any) -> Any:
        return self._validate_with(self.adapter, value)

    def _validate_with(self, validator: Any, value: Any) -> Any:
        try:
            return validator.validate_python(value, **self._options)
        except ValidationError as error:
            errors = error.errors(include_url=False, include_context=False)
        raise Faults(
            [
                (one["loc"], without_values(one["msg"], one["input"]))
                for one in errors[: MAX_FAULT_LINES + 1]
            ]
        )

    def _native(self) -> Native:
        native, finish = self.inner.native
        if self._output:
            return native, finish
        if finish is None:
            return native, self._validate
        return native, lambda value: self._validate(finish(value))

    def dump(self, value: Any, context: DumpContext) -> Any:
        try:
            if type(value) is self._origin or self._origin is None:
                dumped = self._dumper.dump(value, context.thorough, context.untyped)
            elif isinstance(value, self._origin):
                dumped = self._dump_subclass(value, context)
            elif value is None:
                return None
            else:
                dumped = self._dump_stranger(value, context)
        except ValueError:
            return Unwritable(f"a {type(value).__name__} cannot be written as JSON")
        if context.thorough:
            # pydantic writes skipped fields, and all of a value of the wrong class.
            return self.inner.dump(dumped, context)
        return dumped

    def _dump_subclass(self, value: Any, context: DumpContext) -> Any:
        """The declared fields, less what the subclass excludes or masks of them."""
        dumped = self._dumper.dump(value, context.thorough, context.untyped)
        fields = getattr(type(value), "__pydantic_fields__", None)
        if fields is None or not isinstance(dumped, dict):
            return dumped
        context.lost += 1
        for name, info in fields.items():
            if info.exclude:
                dumped.pop(name, None)
                dumped.pop(info.serialization_alias, None)
        own = dumper_of(type(value))
        if own.has_serializers and not self._dumper.has_serializers:
            masked = own.dump(value, untyped=context.untyped)
            if isinstance(masked, dict):
                return {key: masked.get(key, item) for key, item in dumped.items()}
        return dumped

    def _dump_stranger(self, value: Any, context: DumpContext) -> Any:
        """A value of another class, such as a dict in place of a model."""
        context.lost += 1
        if not self._is_class and not hasattr(self._origin, "__pydantic_fields__"):
            return self._dumper.dump(value, untyped=context.untyped)
        data = as_mapping(value)
        if data is None:
            data = context.untyped(value)
        else:
            data = dict(data)
        try:
            instance = self.adapter.validate_python(data, strict=False, **_BY_NAME)
        except ValidationError:
            if self._dumper.has_serializers:
                name = getattr(self._origin, "__name__", "model")
                return Unwritable(f"is not a valid {name}")
            # It may lack only what would not be sent. The check has the last word.
            return self.inner.dump(data, context)
        dumped = self._dumper.dump(instance, untyped=context.untyped)
        if isinstance(data, Mapping) and isinstance(dumped, dict):
            context.lost += len(data.keys() - dumped.keys())
        return dumped


def _origin(annotation: Any) -> type | None:
    """The class of which every value of the type is an instance, if there is one."""
    if get_origin(annotation) is Annotated:
        annotation = get_args(annotation)[0]
    cls = get_origin(annotation) or annotation
    if is_union(annotation) or cls is Any or not isinstance(cls, type):
        return None
    if hasattr(cls, "__total__"):  # a TypedDict
        return None
    generic = getattr(cls, "__pydantic_generic_metadata__", {})
    origin: type = generic.get("origin") or cls
    return origin


def _adapter(annotation: Any, output: bool) -> TypeAdapter[Any]:
    try:
        return TypeAdapter(annotation)
    except PydanticUserError as error:
        is_marked = get_origin(annotation) is Annotated
        if not (output and is_marked and error.code == "schema-for-unknown-type"):
            raise
    # A serializer can write a class that pydantic knows nothing of.
    return TypeAdapter(annotation, config=ConfigDict(arbitrary_types_allowed=True))


_model_of_class = lru_cache(maxsize=1024)(Model)


def model_for(
    hint: Any, metadata: Metadata | None, *, output: bool, published: bool
) -> Model:
    """The shape of `hint` under `metadata`. Raises TypeError."""
    is_complete = getattr(hint, "__pydantic_complete__", True)
    if not is_complete and hasattr(hint, "model_rebuild"):
        hint.model_rebuild(raise_errors=False, _types_namespace=scope_of(hint)[1])
    if metadata is not None:
        return Model(_annotated(hint, metadata), output, published)
    if isinstance(hint, type):
        return _model_of_class(hint, output, published)
    return Model(hint, output, published)


def _annotated(hint: Any, metadata: Metadata) -> Any:
    """The limits from msgspec's Meta are restated for pydantic. It has the others."""
    items = metadata.for_pydantic
    restated = {
        name: limit
        for name, limit in metadata.limits.items()
        if name not in ("tz", "predicate")
        and not any(hasattr(item, name) for item in items)
    }
    return Annotated[hint, Field(**restated), *items]
