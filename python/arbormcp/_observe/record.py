"""`AuditRecord`, and how one is read off a call that has ended."""

from collections.abc import Callable
from datetime import datetime
from typing import Any, Literal

import msgspec
from msgspec import Raw, Struct, field

from arbormcp._core.call.call import Call
from arbormcp._declare.definitions import Definition
from arbormcp._declare.node import ServerNode, mounted_nodes
from arbormcp._log.logger import get_logger
from arbormcp._log.redaction import redact
from arbormcp._native import REQUEST
from arbormcp._wire.errors import (
    CAPABILITY_REQUIRED,
    ArgumentError,
    Declined,
    Denied,
    NotFound,
    Refusal,
)
from arbormcp._wire.messages import Json, encodable, is_tool_error
from arbormcp._wire.outcomes import Outcome, outcome_of_failure
from arbormcp._wire.params import PREFIX, REPEAT_META, TASK_META, Located

FORMAT = 1
MAX_TEXT_LENGTH = 500
NOT_RECORDED = "A request could not be recorded"
OTHER = "_OTHER"  # In a metric, stands for any name that a caller may have made up.
BUCKETS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 120, 300)  # Seconds.

log = get_logger("arbormcp")


class AuditRecord(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """One thing that happened: a call, a refusal, a sign-in.

    A line of the audit log has the same fields, less those that have their default.

    Attributes:
        format: The version of this layout.
        time: When it ended, in UTC.
        id: Shared by the rounds of one call, the end of its task, and its log lines.
        principal: The id of the authenticated caller.
        client: The name that the client gives for itself.
        method: The JSON-RPC method, or a word such as "route" or "sign-in".
        name: The tool, prompt or route, or the resource's URI.
        server: The mount that serves it. None for what is the server's own.
        outcome: How it ended.
        seconds: How long it took.
        confirmed: Whether the user agreed to this call, under `confirm=`.
        task: "started" if the call goes on as a task, "paused" if a task is left to
            another process, and "ended" for a task's outcome.
        secret: Which of its API key's secrets the caller sent, from 1, if it has
            several.
        address: Where an HTTP request that was turned away came from.
        detail: A few words more, for people.
        count: How many refusals of strangers this record stands for.
        arguments: As they were sent, redacted. Only with `MCP_AUDIT_ARGUMENTS`.
    """

    format: int
    time: datetime
    id: str
    principal: str | None
    client: str | None
    method: str | None
    name: str | None
    server: str | None
    outcome: Outcome
    seconds: float
    confirmed: bool
    task: Literal["started", "paused", "ended"] | None = None
    secret: int | None = None
    address: str | None = None
    detail: str | None = None
    count: int = 1
    arguments: Any = None


def guarded(function: Callable[..., None], *arguments: Any) -> None:
    """A fault in observing a call must not cost it its reply."""
    try:
        function(*arguments)
    except Exception:
        log.exception(NOT_RECORDED)


def callers_text(text: object) -> str | None:
    """What a caller chose, fit for a record. None for anything but text."""
    if type(text) is not str:
        return None
    # Cutting comes second: half a secret would not be recognized.
    redacted: str = redact(text if text.isascii() else encodable(text))
    if len(redacted) > MAX_TEXT_LENGTH:
        return redacted[:MAX_TEXT_LENGTH] + "…"
    return redacted


class _Client(Struct, gc=False):
    name: Any = None


class _Meta(Struct, gc=False):
    client: _Client | None = field(default=None, name=PREFIX + "clientInfo")


class Sent(Struct, gc=False):
    """What a record needs of the params, also of those that were refused."""

    name: Any = None
    uri: Any = None
    arguments: Raw = Raw()
    meta: _Meta | None = field(default=None, name="_meta")


class _SentWithBadMeta(Sent, gc=False):
    meta: None = field(default=None, name="")


_NOTHING_SENT = Sent()
_READERS = [msgspec.json.Decoder(shape).decode for shape in (Sent, _SentWithBadMeta)]


def sent_with(call: Call) -> Sent:
    if call.kind == REQUEST and call.is_mcp:
        for read in _READERS:
            try:
                sent: Sent = read(call.body)
                return sent
            except (ValueError, RecursionError, msgspec.DecodeError):
                continue
    return _NOTHING_SENT


def name_of(call: Call, sent: Sent) -> str | None:
    """The definition's comes first, since a tool search calls one tool by another."""
    if call.method.startswith("resources/"):
        return callers_text(sent.uri)
    if call.definition is not None:
        return callers_text(call.definition.name)
    return callers_text(sent.name)


def mount_of(definition: Definition, root: ServerNode) -> str | None:
    """The name of the innermost mounted `Server` that it came from."""
    *_, parent, child = root, *mounted_nodes(definition)
    mounts = [mount for mount in parent.children if mount.child is child]
    # A server that is mounted twice is told apart by the prefix of its names.
    named = [one for one in mounts if f"{one.namespace}_" in definition.name]
    return next((str(mount.name) for mount in named or mounts), None)


def outcome_of(call: Call) -> Outcome:
    """A handler that outran its time-out or cancellation counts by its own result."""
    result = call.result
    if call.error is None and result is not None:
        if type(result) is dict:
            if result.get("resultType") == "input_required":
                return "asked"
            if (about := _hand_over(result)) is not None:
                return "asked" if about.get("waitsForUser") else "ok"
        if not (is_tool_error(result) and call.method == "tools/call"):
            return "ok"
    if call.timed_out:
        return "timeout"
    if call.stopped:
        return "cancelled"
    return _failure_of(call)


def _failure_of(call: Call) -> Outcome:
    failed_with = call.failed_with or Exception
    if issubclass(failed_with, ArgumentError):
        return "invalid"
    if issubclass(failed_with, Declined):
        return "declined"
    if issubclass(failed_with, Denied):
        return "denied"
    if issubclass(failed_with, NotFound):
        # A tool that finds nothing is known all the same.
        has_run = call.method == "tools/call" and call.definition is not None
        return "error" if has_run else "unknown"
    if call.error is not None:
        # A remote server's missing resource may have the code of bad params.
        is_read = isinstance(call.params, Located) and not call.params.resumes
        if is_read and call.error.code == call.revision.missing_resource:
            return "unknown"
        return outcome_of_failure(call.error.code)
    if call.result is None and call.kind != REQUEST:
        return "ok"  # A notification, an answer or a batch.
    # The handler, or a remote server, has put the refusal in its own words.
    if call.questions is not None and call.questions.was_declined:
        return "declined"
    return "error"


def task_stage(call: Call) -> Literal["started", "paused", "ended"] | None:
    result = call.result
    if call.detached:
        return "paused" if _will_run_again(call) else "ended"
    if type(result) is not dict:
        return None
    is_task = result.get("resultType") == "task" or _hand_over(result) is not None
    return "started" if is_task else None


def detail_of(call: Call, outcome: Outcome) -> str | None:
    """What the outcome alone would leave a reader to guess, or to get wrong."""
    if type(call.result) is dict and _in_meta(call.result, REPEAT_META):
        return "It did not run again, and got the result of an earlier call."
    if outcome == "ok":
        return None
    if call.has_begun_commit:
        return f"Its work {'was' if call.commit == 'done' else 'may have been'} saved."
    if _will_run_again(call):
        return "It is stopped for now, and another process goes on with it."
    if outcome == "denied" and isinstance(call.error, Refusal):
        return callers_text(call.error.message)  # It names the scopes.
    if call.error is not None and call.error.code == CAPABILITY_REQUIRED:
        return "The client lacks a capability that it needs, such as elicitation."
    return callers_text(call.failure_detail)


def _will_run_again(call: Call) -> bool:
    task = call.background
    return task is not None and task.will_run_again and not call.has_begun_commit


def _in_meta(result: Json, key: str) -> Any:
    meta = result.get("_meta")
    return meta.get(key) if isinstance(meta, dict) else None


def _hand_over(result: Json) -> Json | None:
    """What a result says of its task, if it only tells that the call goes on."""
    about = _in_meta(result, TASK_META)
    return about if isinstance(about, dict) and result.get("isError") else None
