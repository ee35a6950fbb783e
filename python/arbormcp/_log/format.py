"""Turns what was logged into a redacted entry, and an entry into text or JSON."""

import logging
import os
import traceback
from collections.abc import Mapping
from typing import Any

from arbormcp._wire.ambient import current_call
from arbormcp._wire.messages import timestamp

from .hidden_characters import on_one_line
from .redaction import redact

# Characters in each of a record's message, fields and traceback.
MAX_PART_LENGTH = 65_536

_SUBJECTS = {
    "tools/call": "tool",
    "prompts/get": "prompt",
    "resources/read": "resource",
}
_FIELD_MARKS = set(" ='\"")
_JSON_KEYS = {"time", "level", "context", "message", "exception"}
_NOT_FIELDS = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}


class Entry:
    """One record, redacted. Built in the thread that logs, which knows the call."""

    __slots__ = ("context", "fields", "message", "trace")

    def __init__(
        self, context: str, record: logging.LogRecord, fields: Mapping[str, object]
    ) -> None:
        self.context = context
        self.fields: dict[str, Any] = redact(_with_call_fields(fields))
        # Clipping comes second: half a secret would not be recognised.
        self.message = _clip(redact(_message(record)))
        self.trace = _clip(redact(_trace(record)))

    def line(self) -> str:
        """The message and the fields, on one line."""
        fields = "".join(
            f" {name}={_field_text(value)}" for name, value in self.fields.items()
        )
        return on_one_line(self.message + _clip(fields))

    def indented_trace(self) -> str:
        """Only a record starts at the margin, so no exception can pass for one."""
        if not self.trace:
            return ""
        return "\n".join(f"    {on_one_line(line)}" for line in self.trace.split("\n"))


def as_text(record: logging.LogRecord) -> str:
    """A line for people, and the traceback under it."""
    entry = _entry(record)
    time = timestamp(record.created)
    head = f"{time} {record.levelname:<7} [{on_one_line(entry.context)}]"
    text = f"{head} {entry.line()}\n"
    if entry.trace:
        text += f"{entry.indented_trace()}\n"
    return text


def as_json(record: logging.LogRecord) -> str:
    """One line of JSON."""
    from msgspec.json import encode

    entry = _entry(record)
    fields = {}
    for name, value in entry.fields.items():
        if name in _JSON_KEYS:
            name += "_"
        fields[name] = value
    try:
        fits = len(encode(fields)) <= MAX_PART_LENGTH
    except (TypeError, ValueError):  # JSON cannot write a tuple as a key, for one
        fits = False
    if not fits:
        fields = {"fields": _clip(repr(fields))}
    document = {
        "time": timestamp(record.created),
        "level": record.levelname.lower(),
        "context": entry.context,
        "message": entry.message,
        **fields,
    }
    if entry.trace:
        document["exception"] = entry.trace
    return on_one_line(encode(document).decode()) + "\n"


def _entry(record: logging.LogRecord) -> Entry:
    """The entry that our own logger made, or a new one for another's record."""
    attributes = vars(record)
    entry: Entry | None = attributes.get("_arbormcp_entry")
    if entry:
        return entry
    extra = {name: attributes[name] for name in attributes if name not in _NOT_FIELDS}
    return Entry(record.name, record, extra)


def _with_call_fields(given: Mapping[str, object]) -> dict[str, object]:
    call = current_call.get()
    if not call:
        return dict(given)
    fields: dict[str, object] = {"request_id": call.id}
    if call.name:
        fields[_SUBJECTS.get(call.method, "name")] = call.name
    fields["call_id" if "id" in given else "id"] = call.log_id
    if call.peer.owner:
        fields["principal"] = call.peer.owner
    return {**fields, "pid": os.getpid(), **given}


def _message(record: logging.LogRecord) -> str:
    try:
        return record.getMessage()
    except Exception:
        return f"{redact(record.msg)} (cannot be formatted with {redact(record.args)})"


def _trace(record: logging.LogRecord) -> str:
    trace = record.exc_text or ""
    if record.exc_info and record.exc_info[1] is not None:
        trace = "".join(traceback.format_exception(*record.exc_info))
    return f"{trace}\n{record.stack_info or ''}".strip()


def _field_text(value: object) -> str:
    """Text stands bare unless it could be read as more than one field."""
    if isinstance(value, str) and value and _FIELD_MARKS.isdisjoint(value):
        return value
    return repr(value)


def _clip(text: str) -> str:
    """Keeps both ends, because a traceback ends with its cause."""
    if len(text) <= MAX_PART_LENGTH:
        return text
    half = MAX_PART_LENGTH // 2
    return f"{text[:half]} [{len(text) - 2 * half} characters cut] {text[-half:]}"
