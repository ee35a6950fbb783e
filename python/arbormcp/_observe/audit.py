"""Gives each record to the audit log and to the `on_audit` hooks.

Neither may lose one in silence. So each keeps what it could not pass on, and calls are
refused until it has caught up. What does not fit, or is left at the end, goes to the
server's own log.
"""

from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from inspect import isawaitable
from time import monotonic
from typing import Any

import anyio
from msgspec.structs import replace

from arbormcp._core.call.call import Call
from arbormcp._core.methods.extension import Extension
from arbormcp._core.methods.server_run import ServerRun
from arbormcp._declare.node import ServerNode
from arbormcp._log.logger import get_logger
from arbormcp._loops.tasks import background
from arbormcp._loops.waiting import RepeatingEvent
from arbormcp._support.callables import is_async, label
from arbormcp._support.settings import MIB
from arbormcp._threads.pool import Threads

from .outputs import PAUSE_SECONDS, Output, json_line
from .record import AuditRecord

MAX_UNWRITTEN_BYTES = 16 * MIB
# A hook that is this far behind has calls refused. It keeps five times as many.
MAX_WAITING_RECORDS = 10_000
# Refusals of strangers are written singly up to this many a minute, and then summed.
SINGLE_REFUSALS = 10
SUM_SECONDS = 10
TICK_SECONDS = 1

log = get_logger("arbormcp.audit")


class Audit(Extension):
    """Starts after the lifespan and stops before it, so a hook can use its state."""

    name = "The audit log"

    def __init__(self, run: ServerRun, output: Output | None) -> None:
        self._log = None if output is None else AuditLog(output)
        self._hooks = [
            Hook(function, None if node is run.node else node, run.services.threads)
            for node in dict.fromkeys(run.node.family())
            for function in node.audit_hooks
        ]
        self._patience = run.limits.cleanup_timeout
        self.stop_timeout = self._patience + 2
        self.is_fine_until = 0.0  # Until then, `trouble` need not be asked again.
        self._singles_left = SINGLE_REFUSALS
        self._sums: dict[tuple[str | None, str], AuditRecord] = {}

    def read(self, record: AuditRecord, call: Call | None) -> None:
        if self._log is not None and not self._log.write(record):
            self.is_fine_until = 0.0
        for hook in self._hooks:
            hook.offer(record, call)

    def read_strangers(self, record: AuditRecord, call: Call | None) -> None:
        """For a refusal that anyone can bring about, as often as they like."""
        if self._singles_left:
            self._singles_left -= 1
            return self.read(record, call)
        key = record.method, record.outcome
        earlier = self._sums.get(key)
        self._sums[key] = record if earlier is None else _sum(earlier, record)

    async def why_unready(self) -> str | None:
        return self.trouble()

    def trouble(self) -> str | None:
        """Why the record of a call could not be kept now."""
        if self._log is not None and not self._log.is_writable():
            return "The audit log cannot be written."
        for hook in self._hooks:
            if len(hook.waiting) >= MAX_WAITING_RECORDS:
                return "An audit hook has fallen behind."
        if not self._hooks:  # How far one is behind changes with each record.
            self.is_fine_until = monotonic() + PAUSE_SECONDS
        return None

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        try:
            async with background() as group:
                group.start_soon(self._tick)
                for hook in self._hooks:
                    group.start_soon(hook.run)
                yield
                self._write_sums()
                with anyio.move_on_after(self._patience):
                    for hook in self._hooks:
                        await hook.caught_up()
        finally:
            self._write_sums()
            for hook in self._hooks:
                hook.give_up()
            if self._log is not None:
                self._log.close()

    async def _tick(self) -> None:
        while True:
            for second in range(TICK_SECONDS, 61, TICK_SECONDS):
                await anyio.sleep(TICK_SECONDS)
                if self._log is not None:
                    self._log.is_writable()  # Which writes what it has kept.
                if second % SUM_SECONDS == 0:
                    self._write_sums()
            self._singles_left = SINGLE_REFUSALS

    def _write_sums(self) -> None:
        sums, self._sums = self._sums, {}
        for record in sums.values():
            self.read(record, None)


def _sum(earlier: AuditRecord, record: AuditRecord) -> AuditRecord:
    """It names only what all of its refusals have in common."""
    differing = {
        field: None
        for field in ("client", "name", "server", "address", "detail", "arguments")
        if getattr(earlier, field) != getattr(record, field)
    }
    return replace(record, count=earlier.count + 1, **differing)


class AuditLog:
    """Writes a record before its reply is sent, so a killed server loses none."""

    def __init__(self, output: Output) -> None:
        self._output = output
        self._unwritten: deque[bytes] = deque()
        self._unwritten_bytes = 0
        self._is_failing = False

    def write(self, record: AuditRecord) -> bool:
        """False if it has to wait, or has gone to the server's log."""
        line = json_line(record)
        if not self._unwritten:  # Else it would overtake them.
            try:
                self._output.write(line)
                return True
            except OSError as error:
                self._note_failure(error)
        if self._unwritten_bytes > MAX_UNWRITTEN_BYTES:
            _log_instead("The audit log", line)
        else:
            self._unwritten.append(line)
            self._unwritten_bytes += len(line)
        return False

    def is_writable(self) -> bool:
        try:
            self._output.check()
            if self._unwritten:
                self._catch_up()
        except OSError as error:
            self._note_failure(error)
            return False
        if self._is_failing:
            self._is_failing = False
            log.warning("The audit log can be written again")
        return True

    def close(self) -> None:
        with suppress(OSError):
            self._catch_up()
        while self._unwritten:
            _log_instead("The audit log", self._unwritten.popleft())
        self._output.close()

    def _catch_up(self) -> None:
        while self._unwritten:
            self._output.write(self._unwritten[0])
            self._unwritten_bytes -= len(self._unwritten.popleft())

    def _note_failure(self, error: OSError) -> None:
        if not self._is_failing:
            self._is_failing = True
            log.error(
                "MCP_AUDIT_LOG cannot be written, so calls are refused: %s", error
            )


class Hook:
    """One `on_audit` function, which gets its records in order, after the replies.

    That of a mounted server, `node`, gets only the records of that server's calls.
    """

    def __init__(
        self,
        function: Callable[[AuditRecord], Any],
        node: ServerNode | None,
        threads: Threads,
    ) -> None:
        self.waiting: deque[AuditRecord] = deque()
        self._function = function
        self._name = f"The audit hook {label(function)}"
        self._node = node
        self._threads = threads
        self._changed = RepeatingEvent()

    def offer(self, record: AuditRecord, call: Call | None) -> None:
        if self._node is not None:
            definition = None if call is None else call.definition
            if definition is None or self._node not in definition.mounts:
                return
        if len(self.waiting) >= 5 * MAX_WAITING_RECORDS:
            return _log_instead(self._name, json_line(record))
        self.waiting.append(record)
        self._changed.fire()

    async def run(self) -> None:
        is_plain = not is_async(self._function)
        while True:
            await self._changed.until(lambda: self.waiting)
            try:
                if is_plain:
                    await self._threads.call(self._call_plain)
                else:
                    await self._finish(self._function(self.waiting[0]))
            except Exception:
                log.exception("%s failed", self._name)
                _log_instead(self._name, json_line(self.waiting.popleft()))
            if not self.waiting:
                self._changed.fire()

    def _call_plain(self) -> Any:
        """Many in one go, since a busy loop hands a thread one job a turn.

        A record stays in `waiting` until it is done, and only this takes from the left.
        """
        waiting = self.waiting
        for _ in range(len(waiting)):
            answer = self._function(waiting[0])
            if isawaitable(answer):  # A lambda around an async function looks plain.
                return self._finish(answer)
            waiting.popleft()
        return None

    async def _finish(self, answer: Any) -> None:
        await answer
        self.waiting.popleft()

    async def caught_up(self) -> None:
        await self._changed.until(lambda: not self.waiting)

    def give_up(self) -> None:
        # A copy, since a thread that is stuck in the function may yet take from it.
        for record in self.waiting.copy():
            _log_instead(self._name, json_line(record))


def _log_instead(reader: str, line: bytes) -> None:
    log.error("%s did not get this record: %s", reader, line.decode().rstrip())
