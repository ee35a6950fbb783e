"""Elicitation, sampling and roots, asked and answered in the frameworks' terms."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, Literal, TypeVar

import pydantic
import typing_extensions

import arbormcp
from arbormcp._wire.messages import Schema

from ._arguments import sdk_schema
from ._content import wire_of
from ._dialect import Dialect
from ._records import from_wire, hints_to_wire, to_wire
from ._schemas import inlined

T = TypeVar("T")


class ElicitationResult(Generic[T]):
    """How a question ended: `action` is "accept", "decline" or "cancel"."""

    action: str


@dataclass
class AcceptedElicitation(ElicitationResult[T]):
    """The user answered, with `data`."""

    data: T
    action: str = "accept"


@dataclass
class DeclinedElicitation(ElicitationResult[Any]):
    """The user declined to answer."""

    action: str = "decline"


@dataclass
class CancelledElicitation(ElicitationResult[Any]):
    """The user dismissed the question."""

    action: str = "cancel"


@dataclass
class Elicit(Generic[T]):
    """What a resolver returns to have the user asked."""

    message: str
    schema: type[T]


class Sample:
    """What a resolver returns to have the client's model asked."""

    def __init__(self, messages: Sequence[Any], **options: Any) -> None:
        self.messages = messages
        self.options = options


class ListRoots:
    """What a resolver returns to get the client's roots."""


@dataclass
class SamplingResult:
    """What FastMCP's `ctx.sample` returns."""

    text: str
    result: str
    type: str = "text"
    history: list[Any] = field(default_factory=list)


async def elicit(
    native: arbormcp.Context, dialect: Dialect, message: str, shape: Any, **labels: Any
) -> ElicitationResult[Any]:
    """Ask for a value of `shape`. `labels` describe the field of a bare value."""
    schema, read = _form(shape, dialect, labels)
    try:
        answer = await native.in_place(lambda ctx: ctx.elicit(message, schema))
    except arbormcp.Declined as declined:
        return _unanswered(declined)
    return AcceptedElicitation(read(answer))


async def elicit_url(
    native: arbormcp.Context, message: str, url: str
) -> ElicitationResult[None]:
    """Ask the user to open a page."""
    try:
        await native.in_place(lambda ctx: ctx.elicit_url(message, url))
    except arbormcp.Declined as declined:
        return _unanswered(declined)
    return AcceptedElicitation(None)


async def elicit_form(native: arbormcp.Context, message: str, schema: Schema) -> Any:
    """Ask with a schema, and give the protocol's own result."""
    try:
        answer = await native.in_place(lambda ctx: ctx.elicit(message, _flat(schema)))
    except arbormcp.Declined as declined:
        return from_wire("ElicitResult", {"action": declined.action})
    return from_wire("ElicitResult", {"action": "accept", "content": answer})


async def create_message(
    native: arbormcp.Context,
    messages: str | Sequence[Any],
    *,
    max_tokens: int,
    system_prompt: str | None = None,
    temperature: float | None = None,
    stop_sequences: Sequence[str] | None = None,
    model_preferences: Any = None,
    tools: Sequence[Any] | None = None,
    tool_choice: Any = None,
    # A client is free to ignore these, so they are not sent.
    include_context: Any = None,
    metadata: Any = None,
    related_request_id: Any = None,
) -> Any:
    """Ask the client's model, and give the protocol's own result."""
    ask = partial(
        arbormcp.Context.sample,
        messages=to_wire(messages),
        max_tokens=max_tokens,
        system_prompt=system_prompt,
        temperature=temperature,
        stop_sequences=stop_sequences,
        model_preferences=_preferences(model_preferences),
        tools=to_wire(tools),
        tool_choice=tool_choice and to_wire(tool_choice).get("mode"),
    )
    sample = await native.in_place(ask)
    blocks = [
        block if isinstance(block, dict) else wire_of(block) for block in sample.content
    ]
    wire: dict[str, Any] = {
        "role": "assistant",
        "content": blocks[0] if len(blocks) == 1 else blocks,
        "model": sample.model,
        "stopReason": sample.stop_reason,
    }
    if tools or tool_choice:
        return from_wire("CreateMessageResultWithTools", wire)
    return from_wire("CreateMessageResult", wire)


async def list_roots(native: arbormcp.Context) -> Any:
    """The client's roots, as the protocol's own result."""
    roots = await native.in_place(arbormcp.Context.list_roots)
    return from_wire("ListRootsResult", {"roots": to_wire(roots)})


def _unanswered(declined: arbormcp.Declined) -> ElicitationResult[Any]:
    if declined.action == "decline":
        return DeclinedElicitation()
    return CancelledElicitation()


def _preferences(given: Any) -> dict[str, Any] | None:
    if isinstance(given, str):
        given = [given]
    if isinstance(given, list):
        return {"hints": [{"name": name} for name in given]}
    return hints_to_wire(given)


def _form(
    shape: Any, dialect: Dialect, labels: Mapping[str, Any]
) -> tuple[Schema, Callable[[Any], Any]]:
    """The schema to show, and the function that reads an answer to it."""
    if shape is None:
        return {"type": "object", "properties": {}}, dict
    if _has_fields(shape):
        adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(shape)
        schema = adapter.json_schema()
        if dialect.is_sdk:
            schema = sdk_schema(adapter, dialect)
        return _flat(schema), adapter.validate_python

    adapter = pydantic.TypeAdapter(_type_of_choices(shape))
    value = _titled_choices(shape) or inlined(adapter.json_schema())
    value |= {"title": "Value"} | {key: text for key, text in labels.items() if text}
    schema = {"type": "object", "properties": {"value": value}, "required": ["value"]}
    return _flat(schema), lambda answer: adapter.validate_python(answer["value"])


def _has_fields(shape: Any) -> bool:
    if isinstance(shape, type) and issubclass(shape, pydantic.BaseModel):
        return True
    return dataclasses.is_dataclass(shape) or typing_extensions.is_typeddict(shape)


def _type_of_choices(shape: Any) -> Any:
    """Choices are a list or a dict. Inside another list, several may be picked."""
    if not isinstance(shape, list | dict):
        return shape
    first = next(iter(shape), None)
    if isinstance(first, list | dict):
        return list[Literal[tuple(first)]]  # type: ignore[misc]
    return Literal[tuple(shape)]


def _titled_choices(shape: Any) -> Schema | None:
    def options(choices: Mapping[str, Any]) -> list[Schema]:
        return [
            {"const": key, "title": choices[key].get("title", key)} for key in choices
        ]

    if isinstance(shape, dict):
        return {"type": "string", "oneOf": options(shape)}
    if isinstance(shape, list) and shape and isinstance(shape[0], dict):
        return {"type": "array", "items": {"anyOf": options(shape[0])}}
    return None


def _flat(schema: Schema) -> Schema:
    """A form has no references and no nulls: an optional field is only not required."""
    schema = inlined(schema)
    fields = {}
    for name, written in schema.get("properties", {}).items():
        arms = [arm for arm in written.get("anyOf", ()) if arm != {"type": "null"}]
        if len(arms) == 1:
            written = arms[0] | {key: written[key] for key in written if key != "anyOf"}
        fields[name] = {
            key: value for key, value in written.items() if value is not None
        }
    return schema | {"properties": fields}
