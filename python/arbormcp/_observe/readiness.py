"""Runs the checks of `@server.readiness` for `/readyz`.

Anyone can ask that path, so each check runs once at a time, and all who ask meanwhile
share its answer.
"""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

import anyio

from arbormcp._core.methods.extension import Extension
from arbormcp._core.methods.server_run import ServerRun
from arbormcp._declare.node import ServerNode
from arbormcp._log.logger import get_logger
from arbormcp._loops.tasks import background
from arbormcp._schema.signatures import can_take
from arbormcp._support.callables import is_async, label

PATIENCE = 3.0

log = get_logger("arbormcp")


class Readiness(Extension):
    name = "The readiness checks"

    def __init__(self, run: ServerRun) -> None:
        self._root = run.node
        self._checks = [
            Check(function, node, run)
            for node in dict.fromkeys(run.node.family())
            for function in node.readiness_checks
        ]

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with background() as self._group:
            yield

    async def why_unready(self) -> str | None:
        mounted = set(self._root.family())
        self._checks = [check for check in self._checks if check.node in mounted]
        for check in self._checks:
            if check.finished is None or check.finished.is_set():
                check.finished = anyio.Event()
                self._group.start_soon(check.run, check.finished)
        runs = [(check, check.finished) for check in self._checks if check.finished]
        with anyio.move_on_after(PATIENCE):
            for _, finished in runs:
                await finished.wait()
        for check, finished in runs:
            if not finished.is_set():
                check.fail(f"it took over {PATIENCE:g} s")
        failing = [check.name for check in self._checks if check.is_failing]
        return f"Not ready: {', '.join(failing)}." if failing else None


class Check:
    def __init__(
        self, function: Callable[..., Any], node: ServerNode, run: ServerRun
    ) -> None:
        self.name = label(function).rpartition(".")[2]
        self.finished: anyio.Event | None = None  # Of its latest run.
        self.is_failing = False
        self._function = function
        self._takes_state = not can_take(function, 0)
        self.node = node
        self._run = run

    async def run(self, finished: anyio.Event) -> None:
        state = self._run.services.state.states.get(self.node)
        arguments = [state] if self._takes_state else []
        # A thread cannot be cancelled, so a stuck one is waited for and not joined by
        # another at each probe.
        limit = PATIENCE if is_async(self._function) else None
        try:
            with anyio.fail_after(limit):
                answer = await self._run.services.threads.call(
                    self._function, *arguments
                )
        except Exception as error:
            self.fail(repr(error))
        else:
            if answer is False:
                self.fail("it returned False")
            elif self.is_failing:
                self.is_failing = False
                log.warning("The readiness check %s passes again", self.name)
        finally:
            finished.set()

    def fail(self, reason: str) -> None:
        """The reason is for the log alone, and is logged once for each outage."""
        if not self.is_failing:
            self.is_failing = True
            log.warning("The readiness check %s fails: %s", self.name, reason)
