"""A ported function's input schema and argument checks, both made by pydantic."""

import inspect
import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import pydantic
from pydantic.json_schema import GenerateJsonSchema

from arbormcp._wire.messages import Schema

from ._dialect import Dialect
from ._schemas import inlined, without_titles
from ._signatures import EMPTY, members, peeled


class WithoutFieldTitles(GenerateJsonSchema):
    """Leaves out the titles that pydantic makes up from the names of fields."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def sdk_schema(adapter: pydantic.TypeAdapter[Any], dialect: Dialect) -> Schema:
    """The schema of a type, as the SDK writes it."""
    if dialect.keeps_titles:
        return adapter.json_schema()
    return adapter.json_schema(schema_generator=WithoutFieldTitles)


class SDKArguments:
    """The SDK checks a model of the parameters, and ignores unknown arguments."""

    def __init__(
        self, name: str, parameters: Sequence[inspect.Parameter], dialect: Dialect
    ) -> None:
        fields: dict[str, Any] = {}
        self._renamed: dict[str, str] = {}
        for parameter in parameters:
            field, hint = parameter.name, _sdk_hint(parameter, dialect)
            if hasattr(pydantic.BaseModel, field):
                field = f"field_{parameter.name}"
                self._renamed[field] = parameter.name
                hint = Annotated[hint, pydantic.Field(alias=parameter.name)]
            default = ... if parameter.default is EMPTY else parameter.default
            fields[field] = hint, default
        config = pydantic.ConfigDict(
            arbitrary_types_allowed=True,
            protected_namespaces=(),
            hide_input_in_errors=dialect.hides_bad_input,
        )
        model = pydantic.create_model(f"{name}Arguments", __config__=config, **fields)
        self._validate = model.__pydantic_validator__.validate_python
        self._may_be_json = [
            parameter.name
            for parameter in parameters
            if _may_be_json(parameter.annotation, dialect)
        ]
        self.schema = sdk_schema(pydantic.TypeAdapter(model), dialect)
        if not dialect.keeps_titles:
            del self.schema["title"]

    def read(self, sent: dict[str, Any]) -> dict[str, Any]:
        """The function's keyword arguments. Raises pydantic's ValidationError."""
        for name in self._may_be_json:
            if type(sent.get(name)) is str:
                sent = sent | {name: _unquoted(sent[name])}
        arguments: dict[str, Any] = self._validate(sent).__dict__
        for field, name in self._renamed.items():
            arguments[name] = arguments.pop(field)
        return arguments


class CallArguments:
    """FastMCP checks the arguments as a call, and refuses unknown ones."""

    def __init__(
        self,
        name: str,
        parameters: Sequence[inspect.Parameter],
        dialect: Dialect,
        descriptions: Mapping[str, str],
        *,
        strict: bool = False,
        inline: bool = True,
    ) -> None:
        def collect(**arguments: Any) -> dict[str, Any]:
            return arguments

        collect.__name__ = collect.__qualname__ = name
        vars(collect)["__signature__"] = inspect.Signature(parameters)
        collect.__annotations__ = {
            parameter.name: _with_plain_description(parameter.annotation)
            for parameter in parameters
            if parameter.annotation is not EMPTY
        }
        signature: Any = collect
        adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(signature)
        self._validator = adapter.validator
        self.read = self._read_strictly if strict else self._validator.validate_python

        schema = without_titles(adapter.json_schema())
        for key, written in schema["properties"].items():
            if key in descriptions:
                written.setdefault("description", descriptions[key])
        if not dialect.inlines_references:
            schema.pop("additionalProperties", None)
        elif inline:
            schema = inlined(schema)
        self.schema = schema

    def _read_strictly(self, sent: dict[str, Any]) -> Any:
        return self._validator.validate_json(json.dumps(sent), strict=True)


def _sdk_hint(parameter: inspect.Parameter, dialect: Dialect) -> Any:
    if parameter.annotation is not EMPTY:
        return parameter.annotation
    schema = {"type": "string"}
    if dialect.keeps_titles:
        schema["title"] = parameter.name
    return Annotated[Any, pydantic.WithJsonSchema(schema)]


def _may_be_json(hint: Any, dialect: Dialect) -> bool:
    """Whether the SDK reads text that is given for this type as JSON."""
    if dialect.parses_optional_text:
        return peeled(hint)[0] is not str
    return any(member not in (str, type(None)) for member in members(hint))


def _unquoted(text: str) -> Any:
    """The list, object or null that some clients send as JSON text."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return text
    if isinstance(value, str | int | float):
        return text
    return value


def _with_plain_description(hint: Any) -> Any:
    """FastMCP reads `Annotated[int, "text"]` as a description."""
    bare, notes = peeled(hint)
    if len(notes) == 1 and isinstance(notes[0], str):
        return Annotated[bare, pydantic.Field(description=notes[0])]
    return hint
