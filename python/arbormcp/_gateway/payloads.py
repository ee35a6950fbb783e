"""The arguments and results of a remote call.

They pass through as they were written, unchecked, except for what the caller's revision
of the protocol lacks. Only the top level of a result is decoded.
"""

import sys
from collections.abc import Callable, Mapping
from functools import cache, lru_cache
from types import MappingProxyType
from typing import Any

import msgspec
from msgspec import Raw, Struct

from arbormcp._client.errors import not_mcp
from arbormcp._client.messages import convert, decode
from arbormcp._declare.blocks import block_from_wire, block_to_wire
from arbormcp._declare.header_params import mirrored_arguments
from arbormcp._declare.injection import Provider
from arbormcp._declare.unchecked import UncheckedOutput
from arbormcp._schema.writer import encode_untyped
from arbormcp._wire.content import Text, ToolResult
from arbormcp._wire.errors import ArgumentError
from arbormcp._wire.messages import Json, WireResult
from arbormcp._wire.params import PREFIX
from arbormcp._wire.revisions import Revision

# A result, of which only the top level has been read.
Members = dict[str, Raw]
RewriteLink = Callable[[str], str]

_STRUCTURED = "structuredContent"
_SHORT_META_BYTES = 1024
_FOR_NEWER = ("audio", "resource_link")

_read_members = msgspec.json.Decoder(Members).decode
_encode = msgspec.json.Encoder().encode


class _Block(Struct, gc=False):
    type: str
    uri: Any = None


_read_blocks = msgspec.json.Decoder(list[_Block]).decode


class _Written(float):
    """A number that a float would spell otherwise, such as 1.50 or 1E400."""

    text: str


def _number(text: str) -> float:
    number = float(text)
    if repr(number) == text:
        return number
    written = _Written(text)
    written.text = text
    return written


def _spelling(value: Any) -> Raw:
    if isinstance(value, _Written):
        return Raw(value.text)
    return Raw(encode_untyped(value))  # Middleware put it there.


_decode_arguments = msgspec.json.Decoder(float_hook=_number).decode
_encode_arguments = msgspec.json.Encoder(enc_hook=_spelling).encode


def encode_arguments(arguments: dict[str, Any]) -> Raw:
    """Encoded afresh, so that the server reads just what middleware has seen."""
    return Raw(_encode_arguments(arguments))


class RemoteArguments:
    """Those of a remote tool. Raises `DefinitionError` for a bad `x-mcp-header`."""

    summary = None
    context_name = None
    inline_bytes = sys.maxsize  # They are only parsed.
    providers: Mapping[str, Provider] = MappingProxyType({})

    def __init__(self, schema: dict[str, Any], tool: str) -> None:
        self.schema = schema
        self.headers = mirrored_arguments(schema, tool)

    def decode(self, raw: bytes | Raw, /) -> dict[str, Any]:
        try:
            arguments = _decode_arguments(raw)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise ArgumentError(f"Invalid arguments: {error}") from None
        if type(arguments) is not dict:
            raise ArgumentError("Invalid arguments: expected an object.")
        return arguments

    def recover(
        self, raw: bytes | Raw, *, repair: bool, ignore: frozenset[str]
    ) -> dict[str, Any]:
        """What to repair is for the remote server to say."""
        return self.decode(raw)


def members_of(body: bytes) -> Members:
    """Raises `ConnectionFailed`."""
    try:
        if b"\n" in body or b"\r" in body:  # They would end a line of our own reply.
            body = msgspec.json.format(body, indent=-1)
        return _read_members(body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise not_mcp(error) from None


def member(result: Members, name: str, shape: Any) -> Any:
    """One member as `shape`, or None if it is absent. Raises `ConnectionFailed`."""
    if name not in result:
        return None
    try:
        return _reader_of(shape)(result[name])
    except (msgspec.DecodeError, RecursionError) as error:
        raise not_mcp(f"its {name} is invalid: {error}") from None


@cache
def _reader_of(shape: Any) -> Callable[[Raw], Any]:
    return msgspec.json.Decoder(shape | None).decode


def passed_on(meta: Json | None) -> Json:
    """A `_meta` without the protocol's own keys, which each hop writes itself."""
    if not meta:
        return {}
    return {key: one for key, one in meta.items() if not key.startswith(PREFIX)}


def _read_passed_on(meta: bytes) -> Json:
    return passed_on(member({"_meta": Raw(meta)}, "_meta", dict))


@lru_cache(maxsize=256)
def _passes_anything_on(meta: bytes) -> bool:
    """Most results have only their server's name there, in the same bytes each time."""
    return bool(_read_passed_on(meta))


class ToolReply:
    """A remote tool's result. Raises `ConnectionFailed` if it is not one."""

    __slots__ = ("blocks", "is_error", "members", "meta")

    def __init__(self, members: Members) -> None:
        self.is_error = "isError" in members and bool(member(members, "isError", bool))
        meta = bytes(members.pop("_meta", b"{}"))
        self.meta: Json = {}
        if len(meta) > _SHORT_META_BYTES or _passes_anything_on(meta):
            self.meta = _read_passed_on(meta)
        members.pop("resultType", None)
        if "content" not in members:
            if _STRUCTURED not in members:
                raise not_mcp("a tool's result has no content")
            members["content"] = Raw(b"[]")
        try:
            self.blocks = _read_blocks(members["content"])
        except msgspec.DecodeError as error:
            raise not_mcp(f"the content of a result is invalid: {error}") from None
        self.members = members

    def rewrite_links(self, rewrite: RewriteLink) -> None:
        """Give each resource link the URI that `rewrite` makes of it."""
        changed = {}
        for index, block in enumerate(self.blocks):
            if isinstance(block.uri, str) and (uri := rewrite(block.uri)) != block.uri:
                changed[index] = Raw(_encode(uri))
        if changed:
            content = member(self.members, "content", list[Members])
            for index, encoded in changed.items():
                content[index]["uri"] = encoded
            self.members["content"] = Raw(_encode(content))

    def for_middleware(self) -> "SeenResult":
        content = [_typed(block) for block in member(self.members, "content", list)]
        structured = member(self.members, _STRUCTURED, Any)
        meta = msgspec.json.decode(_encode(self.meta)) or None
        return SeenResult(content, structured, self.is_error, meta, self)


class SeenResult(ToolResult, frozen=True):
    """What middleware gets. If that changes nothing, `original` is what is sent."""

    original: ToolReply | None = None

    def is_unchanged(self) -> bool:
        return self.original is not None and self == self.original.for_middleware()


class RemoteOutput(UncheckedOutput):
    """Publishes a remote tool's schema, and holds no result against it."""

    def render(self, value: Any, revision: Revision) -> bytes | Json:
        if type(value) is SeenResult and value.is_unchanged():
            value = value.original
        if type(value) is not ToolReply:
            return super().render(value, revision)
        result: Json = value.members
        if not revision.structured_any:
            result = self._for_older(value, revision)
        if value.meta:
            result = {**result, "_meta": value.meta}
        if value.is_error:
            return {**result, "isError": True}  # Where tracing can see it.
        if value.meta:
            return result
        return _encode(result)

    def _for_older(self, reply: ToolReply, revision: Revision) -> Json:
        result: Json = dict(reply.members)
        if not revision.resource_links:
            content = member(reply.members, "content", list)
            result["content"] = [_for_revision(block, revision) for block in content]
        data = bytes(result.pop(_STRUCTURED, b""))
        if not data or (data == b"null" and self._goes_bare(b"{}", revision)):
            return result
        if not revision.structured:
            if not reply.blocks:
                result["content"] = [{"type": "text", "text": data.decode()}]
        elif data.startswith(b"{") and self._goes_bare(data, revision):
            result[_STRUCTURED] = Raw(data)
        else:
            result[_STRUCTURED] = {"result": Raw(data)}
        return result


def whole_result(members: Members, name: str, shape: Any) -> WireResult:
    """The result of another method, whose member `name` must be a `shape`."""
    result = WireResult(decode(_encode(members), dict))
    convert(result.get(name), shape)
    result.pop("resultType", None)
    meta = passed_on(convert(result.pop("_meta", None) or {}, dict))
    if meta:
        result["_meta"] = meta
    return result


def prompt_result(
    members: Members, revision: Revision, rewrite: RewriteLink
) -> WireResult:
    result = whole_result(members, "messages", list[Json])
    for message in result["messages"]:
        block = message.get("content")
        if isinstance(block, dict) and isinstance(block.get("uri"), str):
            block["uri"] = rewrite(block["uri"])
        message["content"] = _for_revision(block, revision)
    return result


def resource_result(members: Members, revision: Revision) -> WireResult:
    result = whole_result(members, "contents", list[Json])
    # It was read with credentials, so no shared cache may keep it.
    result.pop("cacheScope", None)
    ttl = result.pop("ttlMs", None)
    if revision.stateless and type(ttl) is int and ttl > 0:
        result["ttlMs"] = ttl
    return result


def _for_revision(block: Any, revision: Revision) -> Any:
    """A block that the revision lacks becomes text."""
    if revision.resource_links or convert(block, _Block).type not in _FOR_NEWER:
        return block
    return block_to_wire(_typed(block), revision)


def _typed(block: Json) -> Any:
    try:
        return block_from_wire(block)
    except ValueError:
        return Text(_encode(block).decode())
