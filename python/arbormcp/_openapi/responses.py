"""Turns the API's HTTP response into a tool's result or error."""

from codecs import BOM_UTF8
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from http import HTTPStatus
from typing import Any
from urllib.parse import quote

import msgspec

from arbormcp._core.call.context import Context
from arbormcp._declare.results import Output
from arbormcp._http.media_types import essence, is_json, is_text
from arbormcp._http.reply import Reply, UpstreamError
from arbormcp._jsonschema.validator import Validator
from arbormcp._log.redaction import redact
from arbormcp._support.numbers import read_float, to_json
from arbormcp._wire.content import Audio, EmbeddedResource, Image, ToolResult
from arbormcp._wire.errors import ToolError
from arbormcp._wire.messages import Json
from arbormcp._wire.revisions import Revision

from .schema_graph import Node
from .schema_views import publish

MAX_EXCERPT_BYTES = 1024

_PHRASES = {status.value: status.phrase for status in HTTPStatus}
_STREAMS = ("/event-stream", "ndjson", "jsonl", "jsonlines", "json-seq", "stream+json")
_REPORTED = ("Link", "Location")
_REPORTED_WITHOUT_BODY = (*_REPORTED, "Content-Type", "ETag", "Last-Modified", "Allow")


def _read_number(text: str) -> Any:
    """The writer of results would round a `Rounded`, and leaves `Raw` as it is."""
    number = read_float(text)
    return number if type(number) is float else msgspec.Raw(text)


_decode = msgspec.json.Decoder(float_hook=_read_number).decode


def summary_of(status: int, headers: Mapping[str, str]) -> str:
    """The result for a response that has no body."""
    summary = f"The upstream API answered {status} {_PHRASES.get(status, '')}"
    lines = _header_lines(headers, _REPORTED_WITHOUT_BODY)
    return "\n".join([summary.strip() + ".", *lines])


def result_of(reply: Reply, target: str) -> Any:
    """Data, text or a block, whatever was documented. `target` names a binary body."""
    if not reply.body:
        return summary_of(reply.status, reply.headers)
    value = _value(reply, target)
    lines = _header_lines(reply.headers, _REPORTED)
    if not lines:
        return value
    if isinstance(value, str | Image | Audio | EmbeddedResource):
        return ToolResult([value, "\n".join(lines)])
    return ToolResult([to_json(value).decode(), "\n".join(lines)], value)


def is_stream(media_type: str) -> bool:
    """Whether it is that of server-sent events, or of a JSON value on each line."""
    return essence(media_type).endswith(_STREAMS)


class EventReporter:
    """Reports the events of a streamed response as progress, while they arrive."""

    def __init__(self) -> None:
        self._line = bytearray()
        self._count = 0

    async def take(self, content_type: str, chunk: bytes) -> None:
        """Events that arrive together are reported together."""
        if essence(content_type) == "text/event-stream":
            events = self._read_events(chunk)
        elif is_stream(content_type):
            events = self._lines(chunk)
        else:
            return
        if events:
            self._count += len(events)
            message = _excerpt(b"\n".join(events))
            await Context.current().report_progress(self._count, None, message)

    @cached_property
    def _read_events(self) -> Callable[[bytes], list[bytes]]:
        from arbormcp._client.http.events import Events  # Few APIs stream.

        return Events(of_any_type=True).feed

    def _lines(self, chunk: bytes) -> list[bytes]:
        ended, newline, rest = chunk.rpartition(b"\n")
        lines = []
        if newline:
            lines = (bytes(self._line) + ended).split(b"\n")
            self._line.clear()
        self._line += rest
        return [line for line in lines if line.strip()]


def failure_of(error: UpstreamError, advice: str) -> ToolError:
    """The error with what a model needs for its next step."""
    status = error.status or 0
    lines = [str(error)]
    if 300 <= status < 400:  # Such as a download on another host.
        lines += _header_lines(error.headers, ("Location",))
    if advice:
        lines.append(advice)
    # A server's own failure may describe its insides, and is no caller's to mend.
    if 400 <= status < 500 and error.body:
        lines.append(_excerpt(error.body))
    return UpstreamError(
        "\n".join(lines),
        status=error.status,
        headers=error.headers,
        body=error.body,
        retry_after=error.retry_after,
        retryable=error.retryable,
    )


def _excerpt(body: bytes) -> str:
    # Far more than is shown, so that the cut cannot hide a secret from redaction.
    text = redact(body[: 64 * MAX_EXCERPT_BYTES].decode(errors="replace"))
    shown = " ".join(text.split()).encode()
    if len(shown) > MAX_EXCERPT_BYTES:
        shown = shown[:MAX_EXCERPT_BYTES] + b"..."
    return shown.decode(errors="ignore")


def _header_lines(headers: Mapping[str, str], names: tuple[str, ...]) -> list[str]:
    # A link to the next page can repeat a key from the query.
    return [
        f"{name}: {redact(headers[name.lower()])}"
        for name in names
        if name.lower() in headers
    ]


def _value(reply: Reply, target: str) -> Any:
    media_type, body = essence(reply.content_type), reply.body
    if is_json(media_type) or not media_type:
        try:
            value = _decode(body.removeprefix(BOM_UTF8))
        except (ValueError, RecursionError):
            return _text_or_bytes(reply, target)
        if value is None:
            return "null"
        return value
    if media_type.startswith("image/") and not is_text(media_type):
        return Image(body, media_type)
    if media_type.startswith("audio/"):
        return Audio(body, media_type)
    return _text_or_bytes(reply, target)


def _text_or_bytes(reply: Reply, target: str) -> str | EmbeddedResource:
    label = reply.content_type
    if not label or is_text(label) or is_json(label) or "charset=" in label.lower():
        with suppress(ValueError):
            return reply.text()
    uri = "upstream://" + quote(target.partition("?")[0], safe="/%")
    media_type = essence(label) or "application/octet-stream"
    return EmbeddedResource(uri, blob=reply.body, mime_type=media_type)


def _anything() -> Any:
    """Stands for a tool that declares no type of result."""


UNDOCUMENTED = Output(_anything)


class DocumentedOutput:
    """A `ResultWriter` that publishes the documented reply, and holds no reply to it.

    Clients refuse structured content that contradicts the output schema. So nothing
    in it is required, and a reply that departs from it goes under a key of its own.
    """

    def __init__(self, schema: Node, budget: int) -> None:
        self._is_wrapped = "properties" not in schema
        self._root = Node(properties=schema.get("properties", {"result": schema}))
        self._budget = budget

    def schema(self, revision: Revision) -> Json | None:
        if not revision.structured:
            return None
        return publish(self._root, self._budget)

    @cached_property
    def _validator(self) -> Validator:
        return Validator(publish(self._root, self._budget))

    def render(self, value: Any, revision: Revision) -> bytes | Json:
        if isinstance(value, str | Image | Audio | EmbeddedResource):
            value = ToolResult(value)
        elif not isinstance(value, ToolResult):
            value = ToolResult(None, value)
        if not value.is_error:
            structured = self._fitted(value)
            value = msgspec.structs.replace(value, structured_content=structured)
        return UNDOCUMENTED.render(value, revision)

    def _fitted(self, result: ToolResult) -> Any:
        data = result.structured_content
        if data is None and isinstance(result.content, str):
            data = result.content
        if data is None:
            return {}
        candidate = data
        if self._is_wrapped:
            candidate = {"result": data}
        if self._validator.accepts(candidate):
            return candidate
        return {"undocumented_reply": data}
