"""Elicitation forms: the flat schema that a client shows, and the typed answer."""

from functools import lru_cache
from typing import Any

from arbormcp._wire.errors import (
    CAPABILITY_REQUIRED,
    ArgumentError,
    DefinitionError,
    RPCError,
)
from arbormcp._wire.messages import Schema
from arbormcp._wire.revisions import Revision

from .encoding import encode
from .from_json_schema import shape_from_schema
from .hints import Typed
from .shapes import LoadContext, load_checked, without_null

MAX_CACHED_FORMS = 256

_KEYWORDS = {
    "string": ("minLength", "maxLength", "format", "enum", "enumNames", "oneOf"),
    "integer": ("minimum", "maximum"),
    "number": ("minimum", "maximum"),
    "boolean": (),
    "array": ("minItems", "maxItems", "items"),
}
_FORMATS = ("date", "date-time", "email", "uri")


class Form:
    """Base class of forms. It has no fields, and only asks the user to accept."""

    def __init__(self, schema: Schema | None = None) -> None:
        self._schema: Schema = schema or {"type": "object", "properties": {}}

    def schema(self, revision: Revision) -> Schema:
        """The `requestedSchema`. Raises RPCError if the revision lacks a field type."""
        for name, field in self._schema["properties"].items():
            if field.get("type") == "array" and not revision.multi_select:
                raise RPCError(
                    CAPABILITY_REQUIRED,
                    f"The form's field '{name}' is a multiple choice, "
                    f"which {revision.version} lacks.",
                    {"requiredCapabilities": {"elicitation": {"form": {}}}},
                )
        return self._schema

    def parse(self, content: dict[str, Any] | None) -> Any:
        """Raises ArgumentError for an answer that does not fit."""
        return None


class _RawForm(Form):
    """A form from a hand-written schema, which is sent as it is."""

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
        load = shape_from_schema(self._schema).load
        context = LoadContext(repair=True, typed=True)
        return load_checked(load, content or {}, context, "Invalid answer")


class _TypedForm(Form):
    """A form from a type. A type that is no record becomes the one field `value`."""

    def __init__(self, shape: Any) -> None:
        where = f"The form {getattr(shape, '__name__', shape)}"
        self._typed = Typed(shape, where)
        schema = self._typed.schema
        self._bare = "properties" not in schema
        if self._bare:
            self._optional = without_null(schema) != schema
            schema = {"properties": {"value": schema}}
            if not self._optional:
                schema["required"] = ["value"]
        fields = {
            name: _flat(field, name, where)
            for name, field in schema["properties"].items()
        }
        super().__init__({"type": "object", "properties": fields})
        if schema.get("required"):
            self._schema["required"] = schema["required"]

    def schema(self, revision: Revision) -> Schema:
        schema = super().schema(revision)
        if revision.multi_select:
            return schema
        fields = schema["properties"]
        older = {name: for_first_forms(field) for name, field in fields.items()}
        return schema | {"properties": older}

    def parse(self, content: dict[str, Any] | None) -> Any:
        content = content or {}
        if not isinstance(content, dict):
            raise ArgumentError("Invalid answer: expected an object.")
        if self._bare and "value" not in content and not self._optional:
            raise ArgumentError("Invalid answer:\n- value: is required")
        # The schema of a form cannot forbid other keys, so they are no fault.
        known = {
            key: value
            for key, value in content.items()
            if key in self._schema["properties"]
        }
        if self._bare:
            return self._typed.convert(known.get("value"))
        return self._typed.convert(known)


def _not_flat(name: str, where: str) -> DefinitionError:
    return DefinitionError(
        f"{where}: a form cannot ask for '{name}'. Make it a string, a number, a "
        "boolean, a choice or a list of choices."
    )


def _flat(schema: Schema, name: str, where: str) -> Schema:
    """The field in the few keywords of forms. The answer must fit the whole type."""
    schema = without_null(schema)
    kinds = {member.get("type") for member in schema.get("anyOf", [schema])}
    labels = choice_labels(schema)
    if labels and kinds != {"boolean"}:
        schema = _with_text_default(schema) | _choices(labels, "oneOf")
        schema["type"] = "string"  # Choices are always text.
    elif len(kinds) > 1 and kinds <= {"number", "integer"}:
        schema = schema | {"type": "number"}
    elif "anyOf" in schema and kinds <= {"string", "number", "integer"}:  # a Decimal
        schema = _with_text_default(schema) | {"type": "string"}
    elif schema.get("type") == "array":
        schema = _multiple_choice(schema, name, where)
    if schema.get("type") not in _KEYWORDS:
        raise _not_flat(name, where)

    kept = ["type", "title", "description", "default", *_KEYWORDS[schema["type"]]]
    field = {key: schema[key] for key in kept if key in schema}
    if field.get("format") not in _FORMATS:
        field.pop("format", None)
    if not labels:
        field.pop("oneOf", None)
    elif any(labels.values()):
        field.pop("enum", None)
        field.pop("enumNames", None)
    return field


def _multiple_choice(schema: Schema, name: str, where: str) -> Schema:
    labels = choice_labels(without_null(schema["items"]))
    if not labels:
        raise _not_flat(name, where)
    items = _choices(labels, "anyOf")
    if "enum" in items:
        items = {"type": "string"} | items
    schema = schema | {"items": items}
    if "default" in schema:
        schema["default"] = [spelt(value) for value in schema["default"]]
    return schema


def choice_labels(schema: Schema) -> dict[str, str | None]:
    """Each value of a choice, as text, with its label. Empty for what is no choice."""
    labels: dict[str, str | None] = {}
    for member in schema.get("oneOf") or schema.get("anyOf") or ():
        values = _values(member)
        if not values:
            return {}
        label = member.get("title") if len(values) == 1 else None
        labels |= dict.fromkeys(values, label)
    allowed = _values(schema) or labels
    return {value: labels.get(value) for value in allowed}


def _values(schema: Schema) -> list[str]:
    if "const" in schema:
        return [spelt(schema["const"])]
    return [spelt(value) for value in schema.get("enum", ())]


def _choices(labels: dict[str, str | None], keyword: str) -> Schema:
    if not any(labels.values()):
        return {"enum": list(labels)}
    titled = [{"const": key, "title": label or key} for key, label in labels.items()]
    return {keyword: titled}


def _with_text_default(schema: Schema) -> Schema:
    if "default" in schema:
        return schema | {"default": spelt(schema["default"])}
    return schema


def for_first_forms(field: Schema) -> Schema:
    """For revision 2025-06-18: only booleans have defaults; labels are `enumNames`."""
    field = dict(field)
    if field["type"] != "boolean":
        field.pop("default", None)
    titled = field.pop("oneOf", None)
    if titled:
        field["enum"] = [choice["const"] for choice in titled]
        field["enumNames"] = [choice["title"] for choice in titled]
    return field


def spelt(value: Any) -> str:
    if isinstance(value, str):
        return value
    return encode(value).decode()


@lru_cache(maxsize=MAX_CACHED_FORMS)
def _typed_form(shape: Any, spelling: str) -> Form:
    """`spelling` keeps apart equal Literals that list their values in another order."""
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
