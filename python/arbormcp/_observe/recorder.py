"""Makes the one record of each request that ends, and gives it to its readers.

Every call, of any transport and source, passes `InFlight.begin` with the function that
will deliver its reply, exactly once. The recorder puts itself before that function.
What is turned away before there is a call comes through `record`.
"""

from collections.abc import Callable, Container, Mapping
from datetime import UTC, datetime
from functools import partial
from time import monotonic, perf_counter
from typing import TYPE_CHECKING, Any, Literal, NamedTuple
from weakref import WeakSet

from arbormcp._core.call.call import Call, Deliver, Observer
from arbormcp._core.call.in_flight import Serve
from arbormcp._core.call.peer import Peer
from arbormcp._core.methods.extension import Extension
from arbormcp._core.methods.server_run import ExtensionType, ServerRun
from arbormcp._declare.definitions import Definition, Resource
from arbormcp._log.logger import get_logger
from arbormcp._native import FAULT, REQUEST
from arbormcp._support.settings import setting
from arbormcp._support.signing import random_id
from arbormcp._support.tables import BoundedDict
from arbormcp._wire.ambient import Tap
from arbormcp._wire.errors import UNAVAILABLE, Refusal, StartupError
from arbormcp._wire.outcomes import Outcome, outcome_of_failure
from arbormcp._wire.params import Named

from .arguments import call_without_secrets, decoded, shortened, without_secrets
from .audit import Audit
from .outputs import output_for
from .record import (
    FORMAT,
    NOT_RECORDED,
    AuditRecord,
    Sent,
    callers_text,
    detail_of,
    guarded,
    mount_of,
    name_of,
    outcome_of,
    sent_with,
    task_stage,
)
from .trace import Begin, WireTrace

if TYPE_CHECKING:
    from .metrics import Metrics
    from .telemetry import Telemetry

_CALLS = frozenset(["tools/call", "resources/read", "prompts/get"])
MAX_REMEMBERED_TOOLS = 1000

log = get_logger("arbormcp")


class Recorder(Observer):
    """Builds the readers that the settings ask for. Raises `StartupError`.

    `methods` are the JSON-RPC methods of the core and of its extensions.
    """

    def __init__(
        self, run: ServerRun, methods: Container[str], *, telemetry: bool
    ) -> None:
        self._run = run
        self._methods = methods
        self._audit: Audit | None = None
        self._metrics: Metrics | None = None
        self._telemetry: Telemetry | None = None
        self._trace: WireTrace | None = None
        # The transport goes on to reject these, which must not make a second record.
        self._refused_by_routes: WeakSet[Peer] = WeakSet()
        self._subjects: BoundedDict[Definition | None, _Subject] = BoundedDict(
            MAX_REMEMBERED_TOOLS
        )
        self._keeps_arguments = setting("MCP_AUDIT_ARGUMENTS")

        if path := setting("MCP_AUDIT_LOG"):
            self._audit = Audit(run, output_for("MCP_AUDIT_LOG", path))
        elif any(node.audit_hooks for node in run.node.family()):
            self._audit = Audit(run, None)
        elif self._keeps_arguments:
            raise StartupError("MCP_AUDIT_ARGUMENTS needs MCP_AUDIT_LOG, or on_audit.")
        if path := setting("MCP_TRACE"):
            self._trace = WireTrace(run, output_for("MCP_TRACE", path))
        if setting("MCP_METRICS"):
            from . import metrics

            self._metrics = metrics.Metrics(run, methods)
        if telemetry:
            from . import telemetry as spans

            self._telemetry = spans.Telemetry(methods)

    def extensions(self) -> list[ExtensionType]:
        """The readers that start and stop with the server."""
        readers = self._audit, self._metrics, self._trace
        return [partial(_built, one) for one in readers if one is not None]

    # Around each call. These are closures, which Python calls faster than partials.

    def around_dispatch(self, dispatch: Serve) -> Serve:
        if self._telemetry is None:
            return dispatch
        return partial(self._telemetry.in_span, dispatch)

    def around_begin(self, proceed: Begin) -> Begin:
        def begin(call: Call, deliver: Deliver) -> None:
            began = perf_counter()

            def record_and_deliver(call: Call, reply: bytes | None) -> None:
                self.ended(call, perf_counter() - began)
                deliver(call, reply)

            proceed(call, record_and_deliver)

        return begin if self._trace is None else partial(self._trace.begin, begin)

    def around_admit(self, proceed: Callable[[Call], None]) -> Callable[[Call], None]:
        audit = self._audit
        if audit is None:
            return proceed

        def admit(call: Call) -> None:
            if monotonic() > audit.is_fine_until and (trouble := audit.trouble()):
                message = f"{trouble} The call did not run. Retry shortly."
                raise Refusal(UNAVAILABLE, message, {"retryAfter": 1})
            proceed(call)

        return admit

    def ended(self, call: Call, seconds: float) -> None:
        """Every call pays for each function that this enters, so they are few."""
        try:
            outcome = outcome_of(call)
            is_kept = call.method in _CALLS or self._is_of_note(call, outcome)
            if not is_kept and self._telemetry is None:
                return
            record = self._record_of(call, outcome, seconds)
            if call.ends_as_its_task and outcome != "asked" and record.task is None:
                is_kept = False  # The end of its task is its one record.
            elif call.detached and outcome == "asked":
                is_kept = False  # Its request asks the questions, and has that record.
            if is_kept:
                if not call.is_mcp and isinstance(call.error, Refusal):
                    self._refused_by_routes.add(call.peer)
                # A public route is open to anyone.
                is_strangers = not (call.is_mcp or record.principal or outcome == "ok")
                self._hand_out(record, call, is_strangers)
            if self._telemetry is not None:
                self._telemetry.read(record, call)
        except Exception:
            log.exception(NOT_RECORDED)

    def _is_of_note(self, call: Call, outcome: Outcome) -> bool:
        """Handshakes, listings and polls have a record only if they fail."""
        if call.kind != REQUEST:
            return call.error is not None
        return (
            outcome not in ("ok", "cancelled")
            or not call.is_mcp
            or call.method in self._run.registry.methods
            or isinstance(call.definition, Resource)
        )

    def _record_of(self, call: Call, outcome: Outcome, seconds: float) -> AuditRecord:
        sent, peer = sent_with(call), call.peer
        if call.error is not None and call.questions is None:
            call.services.stateless_asker.recall_id(call)
        subject = self._subjects.get(call.definition) or self._subject_of(call, sent)
        client: Any = sent.meta and sent.meta.client
        if client is None and peer.session is not None:
            client = peer.session.client
        is_plain = (
            outcome == "ok" and type(call.result) is not dict and not call.detached
        )
        return AuditRecord(
            format=FORMAT,
            time=datetime.now(UTC),
            id=call.log_id,
            principal=None if peer.principal is None else peer.principal.id,
            client=None if client is None else callers_text(client.name),
            method=subject.method,
            name=subject.name,
            server=subject.server,
            outcome=outcome,
            seconds=int(seconds * 1e6) / 1e6,
            confirmed=call.confirmed,
            task=None if is_plain else task_stage(call),
            secret=peer.secret_number,
            detail=None if is_plain else detail_of(call, outcome),
            arguments=self._arguments(call, sent) if self._keeps_arguments else None,
        )

    def _subject_of(self, call: Call, sent: Sent) -> "_Subject":
        method = callers_text(call.method or None) if call.kind != FAULT else None
        subject = _Subject(
            method if call.is_mcp else "route",
            name_of(call, sent),
            self._server_of(call),
        )
        if method == "tools/call" and call.definition is not None:
            self._subjects[call.definition] = subject
        return subject

    def _server_of(self, call: Call) -> str | None:
        definition = call.definition
        if definition is None:
            return None
        for source in self._run.catalog.sources:
            if name := source.server_of(definition):
                return name
        return mount_of(definition, self._run.node) if definition.mounts else None

    def _arguments(self, call: Call, sent: Sent) -> Any:
        try:
            return shortened(self._redacted_arguments(call, sent))
        except Exception:  # No arguments may cost a call its record.
            return "[unreadable]"

    def _redacted_arguments(self, call: Call, sent: Sent) -> Any:
        definition, registry = call.definition, self._run.registry
        if isinstance(call.params, Named) and definition is not None:
            schema = definition.arguments.schema if definition.kind == "tool" else None
            return without_secrets(decoded(call.params.arguments), schema)
        if call.is_mcp and (method := registry.methods.get(call.method)):
            params = decoded(call.body)
            params.pop("_meta", None)
            return without_secrets(params, method.arguments.schema)
        if not sent.arguments:
            return None
        return call_without_secrets(sent.name, decoded(sent.arguments), registry.tools)

    def _hand_out(
        self, record: AuditRecord, call: Call | None, is_strangers: bool
    ) -> None:
        if self._audit is not None and is_strangers:
            self._audit.read_strangers(record, call)
        elif self._audit is not None:
            self._audit.read(record, call)
        if self._metrics is not None:
            self._metrics.read(record, call)

    # What has no call

    def record(
        self,
        method: str,
        outcome: Outcome,
        *,
        name: str | None = None,
        principal: str | None = None,
        client: str | None = None,
        server: str | None = None,
        id: str | None = None,
        task: Literal["started", "ended"] | None = None,
        address: str | None = None,
        detail: str | None = None,
        by_stranger: bool = False,
    ) -> None:
        record = AuditRecord(
            format=FORMAT,
            time=datetime.now(UTC),
            id=id or random_id(),
            principal=principal or None,
            client=callers_text(client),
            method=method,
            name=callers_text(name),
            server=server,
            outcome=outcome,
            seconds=0.0,
            confirmed=False,
            task=task,
            address=callers_text(address),
            detail=callers_text(detail),
        )
        guarded(self._hand_out, record, None, by_stranger)

    def rejected(
        self, peer: Peer, scope: Mapping[str, Any], status: int, reason: str
    ) -> None:
        if peer in self._refused_by_routes:
            return
        request = f"{scope['method']} {scope['path']}"
        # The body is unread, but from 2026-07-28 the headers say what is in it.
        method, name = peer.headers.get("mcp-method", ""), peer.headers.get("mcp-name")
        if method not in self._methods and method not in self._run.registry.methods:
            method, name = "http", request
        session = peer.session
        self.record(
            method,
            outcome_of_failure(status),
            name=name,
            principal=peer.owner,
            client=session.client.name if session and session.client else None,
            address=scope["client"][0] if scope.get("client") else None,
            detail=f"HTTP {status}: {reason}",
            by_stranger=peer.principal is None,
        )
        if self._trace is not None:
            guarded(self._trace.rejected, peer, request, status, reason)

    # For the trace alone

    def repaired(self, call: Call, sent: bytes, used: dict[str, Any]) -> None:
        if self._trace is not None:
            guarded(self._trace.repaired, call, sent, used)

    def watch(self, peer: Peer) -> None:
        if self._trace is not None:
            self._trace.watch(peer)

    def tap(self, server: str) -> Tap | None:
        if self._trace is None:
            return None
        return partial(guarded, self._trace.message, {"server": server})


def _built(extension: Extension, run: ServerRun) -> Extension:
    return extension


class _Subject(NamedTuple):
    """What a call was for. It is the same for every call of one tool."""

    method: str | None
    name: str | None
    server: str | None
