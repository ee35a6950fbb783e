"""A ported prompt."""

import json
from functools import cached_property
from typing import Any

import pydantic

import arbormcp
from arbormcp import content

from ._arguments import CallArguments
from ._component import Component, Host
from ._content import Message, PromptResult, block_from_wire, is_block, to_block
from ._context import Context, current
from ._docstrings import Described, describe
from ._records import Record, is_sdk_type, to_wire
from ._signatures import EMPTY, Function, peeled, underlying


class Prompt(Component):
    """A prompt, for `add_prompt`. Make one with `Prompt.from_function`."""

    kind = "prompt"

    @cached_property
    def arguments(self) -> list[Record]:
        """Each with `name`, `description` and `required`."""
        schema = self._arguments.schema
        return [
            Record(
                name=name,
                description=self._describe(name, written.get("description")),
                required=name in schema.get("required", ()),
            )
            for name, written in schema["properties"].items()
        ]

    def options(self) -> dict[str, Any]:
        if self.description is None:
            self.description = self._described.summary
        properties = {
            one.name: {"description": one.description} if one.description else {}
            for one in self.arguments
        }
        required = [one.name for one in self.arguments if one.required]
        schema = {"type": "object", "properties": properties, "required": required}
        return super().options() | {"input_schema": schema}

    def listed(self, key: str) -> dict[str, Any]:
        return super().listed(key) | {"arguments": to_wire(self.arguments)}

    def handler(self, host: Host) -> Function:
        ported = self._ported
        required = {one.name for one in self.arguments if one.required}

        async def handler(*, _arbormcp_context: arbormcp.Context, **sent: Any) -> Any:
            if missing := required - sent.keys():
                raise host._wording.of_missing_arguments(self.name, missing)
            context = Context(_arbormcp_context, host)
            token = current.set(context)
            try:
                supplied = ported.take_native(sent)
                arguments = self._arguments.read(self._decoded(sent)) | supplied
                return messages_of(await ported.call(context, arguments))
            except Exception as error:
                raise host._wording.of_prompt(self.name, error) from None
            finally:
                current.reset(token)

        return ported.declare(handler)

    @cached_property
    def _described(self) -> Described:
        return describe(underlying(self.fn), self.dialect)

    @cached_property
    def _arguments(self) -> CallArguments:
        ported, described = self._ported, self._described.parameters
        return CallArguments(ported.name, ported.parameters, self.dialect, described)

    @cached_property
    def _typed(self) -> dict[str, pydantic.TypeAdapter[Any]]:
        """The parameters that FastMCP reads as JSON."""
        if self.dialect.is_sdk:
            return {}
        return {
            parameter.name: pydantic.TypeAdapter(parameter.annotation)
            for parameter in self._ported.parameters
            if peeled(parameter.annotation)[0] not in (str, EMPTY)
        }

    def _describe(self, name: str, description: str | None) -> str | None:
        if name not in self._typed:
            return description
        schema = json.dumps(self._typed[name].json_schema(), separators=(",", ":"))
        note = f"Provide as a JSON string matching the following schema: {schema}"
        if self.dialect.fastmcp_from(4, 0):
            note = (
                f"Provide a value matching the following JSON schema: {schema}. "
                "Encode non-string values as JSON."
            )
        return f"{description}\n\n{note}" if description else note

    def _decoded(self, sent: dict[str, Any]) -> dict[str, Any]:
        for name in self._typed.keys() & sent.keys():
            try:
                sent[name] = self._typed[name].validate_json(sent[name])
            except pydantic.ValidationError:
                continue  # it may be plain text, which the next check settles
        return sent


FunctionPrompt = Prompt


def messages_of(value: Any) -> list[content.Message]:
    """arbormcp's messages for what a prompt returns. Raises ValueError for the rest."""
    if isinstance(value, PromptResult):
        value = value.messages
    items = value if isinstance(value, list | tuple) else [value]
    return [_message(item) for item in items]


def _message(item: Any) -> content.Message:
    if isinstance(item, content.Message):
        return item
    if isinstance(item, Message) or is_sdk_type(type(item), "PromptMessage"):
        return content.Message(item.role, to_block(item.content))
    if isinstance(item, str) or is_block(type(item)):
        return content.Message("user", to_block(item))
    if not (isinstance(item, dict) and item.keys() >= {"role", "content"}):
        raise ValueError(f"Could not convert prompt result to message: {item}")
    if isinstance(item["content"], dict):
        return content.Message(item["role"], block_from_wire(item["content"]))
    return content.Message(item["role"], to_block(item["content"]))
