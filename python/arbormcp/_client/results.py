"""What a client's methods return, and what its callbacks are given."""

from typing import Any, Literal, NamedTuple

from msgspec import Struct, field

from arbormcp._declare.blocks import block_from_wire
from arbormcp._wire.content import Message, Text
from arbormcp._wire.messages import Json

from .errors import not_mcp
from .messages import complete, convert


class CallResult(Struct, frozen=True):
    """A tool's result. `content` holds blocks from `arbormcp.content`."""

    content: list[Any]
    structured_content: Any = None
    is_error: bool = False
    meta: Json = field(default_factory=dict)

    @property
    def text(self) -> str:
        """The text blocks, one a line."""
        texts = [block.text for block in self.content if isinstance(block, Text)]
        return "\n".join(texts)


class Contents(Struct, frozen=True, rename="camel"):
    """One part of a resource. It has either `text` or `blob`."""

    uri: str
    mime_type: str | None = None
    text: str | None = None
    blob: bytes | None = None


class PromptResult(Struct, frozen=True):
    """A prompt's messages."""

    messages: list[Message]
    description: str | None = None


class Progress(NamedTuple):
    """How far a call has come."""

    progress: float
    total: float | None
    message: str | None


class LogMessage(NamedTuple):
    """What a server logged for its client."""

    level: str
    data: Any


class Change(NamedTuple):
    """One of the server's lists has changed; or, for "resource", the one at `uri`."""

    kind: Literal["tools", "prompts", "resources", "resource"]
    uri: str | None = None


class _Message(Struct):
    role: Literal["user", "assistant"]
    content: Json


class _Prompt(Struct):
    messages: list[_Message]
    description: str | None = None


def call_result(result: Json) -> CallResult:
    """Raises `ConnectionFailed` for a wrong shape, as do the others here."""
    blocks = complete(result).get("content")
    structured = result.get("structuredContent")
    if blocks is None and structured is not None:
        blocks = []
    if not isinstance(blocks, list):
        raise not_mcp("a tool's result has no content")
    return CallResult(
        [_block(block) for block in blocks],
        structured,
        bool(result.get("isError")),
        result.get("_meta") or {},
    )


def prompt_result(result: Json) -> PromptResult:
    prompt = convert(complete(result), _Prompt)
    messages = [Message(one.role, _block(one.content)) for one in prompt.messages]
    return PromptResult(messages, prompt.description)


def _block(wire: Any) -> Any:
    # Nearly every block is plain text, and the general way is ten times as slow.
    if isinstance(wire, dict) and len(wire) == 2 and wire.get("type") == "text":
        text = wire.get("text")
        if isinstance(text, str):
            return Text(text)
    try:
        return block_from_wire(wire)
    except ValueError as error:
        raise not_mcp(f"it holds what is {error}") from None
