"""Elicitation forms: the flat schema that a client shows, and the typed answer that comes back."""

from functools import lru_cache
from typing import Any

from arbormcp._wire.errors import (
    CAPABILITY_REQUIRED,
    ArgumentError,
    DefinitionError,
    RPCError,
)
from arbormcp._wire.revisions import Revision

from .encoding import encode
from .faults import Faults
from .outlines import outline
from .shapes import Reading, Schema, without_null
from .typed import Typed

MAX_CACHED = 256

_KEYWORDS = {
    "string": ("minLength", "maxLength", "format", "enum", "enumNames"),
    "integer": ("minimum", "maximum"),
    "number": ("minimum", "maximum"),
    "boolean": (),
    "array": ("minItems", "maxItems", "items"),
}
_FORMATS = ("date", "date-time", "email", "uri")


class Form:
    """This one has no fields: it only asks the user to accept."""

    def __init__(self, schema: Schema | None = None) -> None:
        self._schema: Schema = (
            {"type": "object", "properties": {}} if schema is None else schema
        )

    def schema(self, revision: Revision) -> Schema:
        """The `requestedSchema`. Raises RPCError if the revision cannot show one of the fields."""
        for name, field in self._schema["properties"].items():
            if field.get("type") == "array" and not revision.multi_select:
                raise RPCError(
                    CAPABILITY_REQUIRED,
                    f"The form's field '{name}' is a multiple choice, which {revision.version} lacks.",
                    {"requiredCapabilities": {"elicitation": {"form": {}}}},
                )
        return self._schema

    def parse(self, content: dict[str, Any] | None) -> Any:
        """Raises ArgumentError for an answer that does not fit."""
        return None


class _RawForm(Form):
    def __init__(self, schema: Schema) -> None:
        fields = schema.get("properties")
        if schema.get("type") != "object" or not isinstance(fields, dict):
            raise DefinitionError(
                'The schema of a form needs "type": "object" and "properties".'
            )
        for name, field in fields.items():
            if not isinstance(field, dict) or field.get("type") not in list(_KEYWORDS):
                raise _not_flat(name, "A form")
        super().__init__(schema)

    def parse(self, content: dict[str, Any] | None) -> Any:
        try:
            return outline(self._schema).load(
                content or {}, Reading(repair=True, typed=True)
            )
        except Faults as faults:
            raise ArgumentError(faults.text("Invalid answer")) from None


class _TypedForm(Form):
    def __init__(self, shape: Any) -> None:
        where = f"The form {getattr(shape, '__name__', shape)}"
        self._typed = Typed(shape, where)
        schema = self._typed.schema
        self._bare = "properties" not in schema
        if self._bare:
            self._optional = without_null(schema) != schema
            schema = {
                "properties": {"value": schema},
                "required": [] if self._optional else ["value"],
            }
        fields = {
            name: _flat(field, name, where)
            for name, field in schema["properties"].items()
        }
        required = {"required": schema["required"]} if schema.get("required") else {}
        super().__init__({"type": "object", "properties": fields, **required})

    def schema(self, revision: Revision) -> Schema:
        schema = super().schema(revision)
        if revision.multi_select:
            return schema
        fields = {
            name: {
                key: value
                for key, value in field.items()
                if key != "default" or field["type"] == "boolean"
            }
            for name, field in schema["properties"].items()
        }
        return schema | {"properties": fields}

    def parse(self, content: dict[str, Any] | None) -> Any:
        if not isinstance(content := content or {}, dict):
            raise ArgumentError("Invalid answer: expected an object.")
        if self._bare and "value" not in content and not self._optional:
            raise ArgumentError("Invalid answer:\n- value: is required")
        # The schema of a form cannot forbid other keys, so they are no fault.
        known = {
            key: value
            for key, value in content.items()
            if key in self._schema["properties"]
        }
        return self._typed.convert(known.get("value") if self._bare else known)


def _not_flat(name: str, where: str) -> DefinitionError:
    return DefinitionError(
        f"{where}: a form cannot ask for '{name}'. Make it a string, a number, a boolean, a choice "
        "or a list of choices."
    )


def _flat(schema: Schema, name: str, where: str) -> Schema:
    """The field within the few keywords that forms have. The answer is still held to the whole type."""
    schema = without_null(schema)
    members = schema.get("anyOf", [schema])
    kinds = {member.get("type") for member in members}
    if all("enum" in member for member in members) and kinds != {
        "boolean"
    }:  # choices are always text
        schema |= {
            "type": "string",
            "enum": [_spelt(value) for member in members for value in member["enum"]],
        }
        schema |= {"default": _spelt(schema["default"])} if "default" in schema else {}
    elif len(members) > 1 and kinds <= {
        "string",
        "number",
        "integer",
    }:  # a Decimal, or `int | float`
        schema |= {"type": "string" if "string" in kinds else "number"}
        schema |= (
            {"default": _spelt(schema["default"])}
            if "default" in schema and "string" in kinds
            else {}
        )
    elif schema.get("type") == "array":
        if "enum" not in (item := _flat(schema["items"], name, where)):
            raise _not_flat(name, where)
        schema |= {"items": {"type": "string", "enum": item["enum"]}}
        schema |= (
            {"default": [_spelt(value) for value in schema["default"]]}
            if "default" in schema
            else {}
        )
    if schema.get("type") not in _KEYWORDS:
        raise _not_flat(name, where)
    kept = ("type", "title", "description", "default", *_KEYWORDS[schema["type"]])
    return {
        key: schema[key]
        for key in kept
        if key in schema and (key != "format" or schema[key] in _FORMATS)
    }


def _spelt(value: Any) -> str:
    return value if isinstance(value, str) else encode(value).decode()


@lru_cache(maxsize=MAX_CACHED)
def _typed_form(shape: Any, spelling: str) -> Form:
    """`spelling` keeps apart Literals that are equal but list their values in another order."""
    return _TypedForm(shape)


def form_for(shape: Any) -> Form:
    """Raises DefinitionError for a shape that a form cannot ask for."""
    if shape is None:
        return Form()
    if isinstance(shape, dict):
        return _RawForm(shape)
    try:
        hash(shape)
    except TypeError:
        return _TypedForm(shape)
    return _typed_form(shape, repr(shape))
