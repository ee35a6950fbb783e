"""Turns what was logged into a redacted entry, and an entry into text or JSON."""

import logging
import time
import traceback
from collections.abc import Mapping
from typing import Any

from arbormcp._wire.ambient import current_call

from .redaction import redact

MAX_PART_LENGTH = (
    65_536  # characters in each of a record's message, fields and traceback
)

_SUBJECTS = {
    "tools/call": "tool",
    "prompts/get": "prompt",
    "resources/read": "resource",
}
_JSON_KEYS = {"time", "level", "context", "message", "exception"}
_NOT_FIELDS = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}
# Whatever could start a line or steer a terminal. Each escape is also valid in a JSON string.
_ESCAPES = {
    code: f"\\u{code:04x}"
    for code in (*range(0x20), *range(0x7F, 0xA0), 0x2028, 0x2029)
}
_ESCAPES |= {ord("\n"): "\\n", ord("\r"): "\\r", ord("\t"): "\\t"}


class Entry:
    """One record, redacted. Build it in the thread that logs, which knows the current call."""

    __slots__ = ("context", "fields", "message", "trace")

    def __init__(
        self, context: str, record: logging.LogRecord, fields: Mapping[str, object]
    ) -> None:
        if call := current_call.get():
            subject = (
                {_SUBJECTS.get(call.method, "name"): call.name} if call.name else {}
            )
            fields = {"request_id": call.id, **subject, **fields}
        try:
            message = record.getMessage()
        except Exception:
            message = (
                f"{redact(record.msg)} (cannot be formatted with {redact(record.args)})"
            )
        trace = record.exc_text or ""
        if record.exc_info and record.exc_info[1] is not None:
            trace = "".join(traceback.format_exception(*record.exc_info))
        # Clipping comes second: half a secret would not be recognised.
        self.context = context
        self.message = _clip(redact(message))
        self.fields: dict[str, Any] = redact(fields) if fields else {}
        self.trace = _clip(redact(f"{trace}\n{record.stack_info or ''}".strip()))

    def line(self) -> str:
        fields = "".join(
            f" {name}={_field_text(value)}" for name, value in self.fields.items()
        )
        return _escape(self.message + _clip(fields))

    def indented_trace(self) -> str:
        """Only a record starts at the margin, so an exception's text cannot pass for one."""
        return (
            "\n".join(f"    {_escape(line)}" for line in self.trace.split("\n"))
            if self.trace
            else ""
        )


def as_text(record: logging.LogRecord) -> str:
    entry = _entry(record)
    head = f"{_timestamp(record)} {record.levelname:<7} [{_escape(entry.context)}] {entry.line()}\n"
    return f"{head}{entry.indented_trace()}\n" if entry.trace else head


def as_json(record: logging.LogRecord) -> str:
    from msgspec.json import encode

    entry = _entry(record)
    head = {
        "time": _timestamp(record),
        "level": record.levelname.lower(),
        "context": entry.context,
        "message": entry.message,
    }
    tail = {"exception": entry.trace} if entry.trace else {}
    fields = {
        f"{name}_" if name in _JSON_KEYS else name: value
        for name, value in entry.fields.items()
    }
    try:
        fits = len(encode(fields)) <= MAX_PART_LENGTH
    except (
        TypeError,
        ValueError,
    ):  # JSON has no way to write a tuple as a key, for one
        fits = False
    if not fits:
        fields = {"fields": _clip(repr(fields))}
    return _escape(encode(head | fields | tail).decode()) + "\n"


def _entry(record: logging.LogRecord) -> Entry:
    if entry := vars(record).get("_arbormcp_entry"):
        return entry  # type: ignore[no-any-return]
    extra = {
        name: value for name, value in vars(record).items() if name not in _NOT_FIELDS
    }
    return Entry(record.name, record, extra)


def _timestamp(record: logging.LogRecord) -> str:
    return f"{time.strftime('%Y-%m-%dT%H:%M:%S', time.gmtime(record.created))}.{int(record.msecs):03}Z"


def _field_text(value: object) -> str:
    is_bare = (
        isinstance(value, str) and value and not any(mark in value for mark in " ='\"")
    )
    return str(value) if is_bare else repr(value)


def _escape(text: str) -> str:
    return text if text.isprintable() else text.translate(_ESCAPES)


def _clip(text: str) -> str:
    """Keeps both ends, because a traceback ends with its cause."""
    if len(text) <= MAX_PART_LENGTH:
        return text
    half = MAX_PART_LENGTH // 2
    return f"{text[:half]} [{len(text) - 2 * half} characters cut] {text[-half:]}"
