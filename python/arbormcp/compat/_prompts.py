"""A ported prompt."""

import json
from functools import cached_property
from typing import Any

import pydantic

from arbormcp import content
from arbormcp._declare.blocks import block_from_wire

from ._arguments import CallArguments
from ._component import Component
from ._content import Message, PromptResult, is_block, to_block
from ._context import Context
from ._docstrings import Described, describe
from ._records import Record, is_sdk_type, to_wire
from ._signatures import EMPTY, peeled, underlying


class Prompt(Component):
    """A prompt, for `add_prompt`. Make one with `Prompt.from_function`."""

    _kind = "prompt"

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

    def _options(self) -> dict[str, Any]:
        if self.description is None:
            self.description = self._described.summary
        properties = {
            one.name: {"description": one.description} if one.description else {}
            for one in self.arguments
        }
        required = [one.name for one in self.arguments if one.required]
        schema = {"type": "object", "properties": properties, "required": required}
        return super()._options() | {"input_schema": schema}

    def _listed(self, key: str) -> dict[str, Any]:
        return super()._listed(key) | {"arguments": to_wire(self.arguments)}

    async def _answer(self, context: Context, sent: dict[str, Any]) -> Any:
        required = {one.name for one in self.arguments if one.required}
        if missing := required - sent.keys():
            raise self._wording.of_missing_arguments(self.name, missing)
        try:
            supplied = self._ported.take_native(sent)
            arguments = self._arguments.read(self._decoded(sent)) | supplied
            return messages_of(await self._ported.call(context, arguments))
        except Exception as error:
            raise self._wording.of_prompt(self.name, error) from None

    @cached_property
    def _described(self) -> Described:
        return describe(underlying(self.fn), self._dialect)

    @cached_property
    def _arguments(self) -> CallArguments:
        ported, described = self._ported, self._described.parameters
        return CallArguments(ported.name, ported.parameters, self._dialect, described)

    @cached_property
    def _typed(self) -> dict[str, pydantic.TypeAdapter[Any]]:
        """The parameters that FastMCP reads as JSON."""
        if self._dialect.is_sdk:
            return {}
        return {
            parameter.name: pydantic.TypeAdapter(parameter.annotation)
            for parameter in self._ported.parameters
            if peeled(parameter.annotation)[0] not in (str, EMPTY)
        }

    def _describe(self, name: str, description: str | None) -> str | None:
        if name in self._typed:
            schema = json.dumps(self._typed[name].json_schema(), separators=(",", ":"))
        elif name in self._ported.quoted:
            schema = '{"type":"string"}'
        else:
            return description
        note = f"Provide as a JSON string matching the following schema: {schema}"
        if self._dialect.asks_for_json_values:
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
