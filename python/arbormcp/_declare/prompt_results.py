"""From what a prompt returns to its messages."""

from typing import Any

from arbormcp._schema.encoding import BAD_RESULT
from arbormcp._wire.content import Message
from arbormcp._wire.errors import ResultError
from arbormcp._wire.revisions import Revision

from .blocks import (
    Wire,
    as_list,
    block_from_wire,
    block_to_wire,
    is_block,
    untyped_data,
)
from .sdk_result_types import role_of


def prompt_result(value: Any, description: str | None, revision: Revision) -> Wire:
    """The `prompts/get` result. Raises ResultError for what is no message."""
    result: Wire = {}
    if role_of(type(value)) == "prompt":
        description = value.description or description
        if value.meta:
            result["_meta"] = untyped_data(value.meta)
        value = value.messages
    if description:
        result["description"] = description
    result["messages"] = []
    for item in as_list(value):
        role, content = _turn(item)
        if role not in ("user", "assistant"):
            raise ResultError(
                f"{BAD_RESULT}: the role of a prompt message is 'user' or 'assistant'."
            )
        for block in as_list(content):
            wire = block_to_wire(_block(block), revision)
            result["messages"].append({"role": role, "content": wire})
    return result


def _turn(item: Any) -> tuple[Any, Any]:
    """Who speaks, and what they say."""
    if isinstance(item, Message) or role_of(type(item)) == "message":
        return item.role, item.content
    if isinstance(item, dict) and "content" in item:
        return item.get("role", "user"), item["content"]
    return "user", item


def _block(value: Any) -> Any:
    if isinstance(value, str) or is_block(type(value)):
        return value
    try:
        return block_from_wire(value)
    except ValueError:
        raise ResultError(
            f"{BAD_RESULT}: a prompt gives text, blocks or Messages, "
            f"not {type(value).__name__}."
        ) from None
