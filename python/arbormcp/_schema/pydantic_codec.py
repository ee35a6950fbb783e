"""pydantic types. Imported only once an annotation has brought pydantic in."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Annotated, Any

from pydantic import (
    Field,
    PydanticUndefinedAnnotation,
    PydanticUserError,
    TypeAdapter,
    ValidationError,
)
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import SchemaError

from .faults import MAX_LINES, Faults, without_values
from .outlines import EXACT, LENIENT, outline
from .shapes import DECIMAL_PATTERN, INTEGER_PATTERN, Native, Reading, Schema, Wrapper


class _Generator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def function_before_schema(self, schema: Any) -> Schema:
        return super().function_before_schema(schema) | (
            {LENIENT: True} if self.mode == "validation" else {}
        )

    def ser_schema(self, schema: Any) -> Schema | None:
        # A serializer with no return annotation may give anything; pydantic would promise the field's type.
        untyped = schema["type"] == "function-plain" and "return_schema" not in schema
        own = untyped and not getattr(schema["function"], "__module__", "").startswith(
            "pydantic"
        )
        return {} if own else super().ser_schema(schema)

    def decimal_schema(self, schema: Any) -> Schema:
        published = super().decimal_schema(schema)
        for member in published.get("anyOf", ()):
            if member == {"type": "string"}:
                member["pattern"] = DECIMAL_PATTERN
            elif member.get("type") == "number":
                member[EXACT] = True
        return published

    def dict_schema(self, schema: Any) -> Schema:
        published = super().dict_schema(schema)
        if schema.get("keys_schema", {}).get("type") == "int":
            published["propertyNames"] = {
                "type": "string",
                "pattern": f"^{INTEGER_PATTERN}$",
            }
        return published

    def model_schema(self, schema: Any) -> Schema:
        return self._close(super().model_schema(schema), schema["cls"].model_config)

    def dataclass_schema(self, schema: Any) -> Schema:
        return self._close(
            super().dataclass_schema(schema),
            getattr(schema["cls"], "__pydantic_config__", {}),
        )

    def typed_dict_schema(self, schema: Any) -> Schema:
        return self._close(super().typed_dict_schema(schema), {})

    def _close(self, schema: Schema, config: Any) -> Schema:
        """A misspelt key is refused like anywhere else, unless the model has its own `extra` setting."""
        if (
            self.mode == "validation"
            and "properties" in schema
            and LENIENT not in schema
            and not config.get("extra")
        ):
            schema.setdefault("additionalProperties", False)
        return schema


class Model(Wrapper):
    """The outline of pydantic's schema checks and repairs the JSON; pydantic then builds the value."""

    def __init__(self, annotation: Any, output: bool) -> None:
        try:
            self.adapter = TypeAdapter(annotation)
            schema = self.adapter.json_schema(
                mode="serialization" if output else "validation",
                schema_generator=_Generator,
            )
        except (PydanticUserError, PydanticUndefinedAnnotation) as error:
            raise TypeError(error.message) from None
        except SchemaError as error:
            raise TypeError(str(error)) from None
        super().__init__(outline(schema, output=output), {})
        self.annotation, self.output = annotation, output
        self.has_headers = "x-mcp-header" in repr(schema)

    def load(self, value: Any, reading: Reading) -> Any:
        if type(value) is self.annotation:
            return value
        value = self.inner.load(value, reading)
        return value if self.output else self._validate(value)

    def _validate(self, value: Any) -> Any:
        try:
            return self.adapter.validate_python(
                value, strict=False
            )  # strict would refuse a date as text
        except ValidationError as error:
            errors = error.errors(include_url=False, include_context=False)[
                : MAX_LINES + 1
            ]
            raise Faults(
                [
                    (one["loc"], without_values(one["msg"], one["input"]))
                    for one in errors
                ]
            ) from None

    def _native(self) -> Native:
        native, finish = self.inner.native
        if self.output:
            return native, finish
        return native, (
            lambda value: self._validate(finish(value))
        ) if finish else self._validate


def annotated(hint: Any, metadata: Sequence[Any], limits: dict[str, Any]) -> Any:
    """The limits that came from msgspec.Meta are restated for pydantic; it has the others already."""
    stated = {name for item in metadata for name in limits if hasattr(item, name)} | {
        "tz",
        "predicate",
    }
    return Annotated[
        hint, Field(**{k: v for k, v in limits.items() if k not in stated}), *metadata
    ]


model_of_class = lru_cache(maxsize=1024)(Model)
