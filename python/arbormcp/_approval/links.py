"""Takes a signed-in person's visit to the worker whose call is waiting for it.

A question lives only in that worker's memory, where its one answer is taken. Another
worker passes the visit on by broadcast, and shows what comes back. So the page never
says "Approved" unless a call has the answer.
"""

import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

import anyio

from arbormcp._core.methods.server_run import ServerRun
from arbormcp._pages.layout import notice
from arbormcp._pages.messages import PageRequest, Response
from arbormcp._store.store import MARKER
from arbormcp._support.signing import random_id
from arbormcp._wire.errors import Refusal
from arbormcp._wire.principal import Principal

from .page import QuestionPage, closed

# How long a visit waits for the worker that has the question.
REPLY_SECONDS = 5.0


class Links:
    """The open questions of this worker that have a link. `name` is their page's."""

    def __init__(self, run: ServerRun, name: str) -> None:
        self._run = run
        self._name = name
        self._pages: dict[str, QuestionPage] = {}
        self._waiting: dict[str, Callable[[Response], None]] = {}

    @asynccontextmanager
    async def link_to(
        self, page: QuestionPage, principal: Principal | None
    ) -> AsyncIterator[str]:
        """Gives an address of the page that only this person can open."""
        store, timeout = self._run.store, self._run.limits.answer_timeout
        store.check()  # Without it, another worker could not pass a visit on.
        subject = f"{int(time.time() + timeout) + 1}-{random_id()}"
        link = self._run.services.signed_in_pages.link(principal, self._name, subject)
        assert link is not None
        self._pages[subject] = page
        try:
            yield link
        finally:
            page.is_open = False
            # So that a later visit need not wait for a reply which will not come.
            with anyio.CancelScope(shield=True), suppress(Refusal):
                if store.shared:
                    await store.put(f"closed:{subject}", MARKER, timeout + 1)
            del self._pages[subject]

    async def serve(self, request: PageRequest, subject: str) -> Response:
        """`Login` has checked that the link was made for this visitor."""
        if page := self._pages.get(subject):
            return page.respond(request.method, request.body)
        store = self._run.store
        has_expired = not subject or time.time() > int(subject.partition("-")[0])
        if has_expired or not store.shared:
            return closed()
        with suppress(Refusal):
            if await store.get(f"closed:{subject}") is not None:
                return closed()
            if response := await self._pass_on(request, subject):
                return response
            # The page may have closed between the first look and the visit's arrival.
            if await store.get(f"closed:{subject}") is not None:
                return closed()
        return notice(
            "The call does not respond",
            "The server may have restarted. Reload this page in a moment. If nothing "
            "changes, ask your app to try again.",
            status=503,
        )

    async def _pass_on(self, request: PageRequest, subject: str) -> Response | None:
        visit, arrived = random_id(), anyio.Event()
        responses: list[Response] = []

        def deliver(response: Response) -> None:
            responses.append(response)
            arrived.set()

        # Before the broadcast, since the reply can come while that still waits.
        self._waiting[visit] = deliver
        try:
            body = request.body.decode("latin-1")
            await self._run.broadcast(
                "page_visit", subject, visit, request.method, body
            )
            with anyio.move_on_after(REPLY_SECONDS):
                await arrived.wait()
        finally:
            del self._waiting[visit]
        return responses[0] if responses else None

    def on_visit(self, subject: str, visit: str, method: str, body: str) -> None:
        if page := self._pages.get(subject):
            self._run.spawn(
                self._reply, visit, page.respond(method, body.encode("latin-1"))
            )

    def on_reply(
        self, visit: str, status: int, headers: dict[str, str], body: str
    ) -> None:
        if deliver := self._waiting.get(visit):
            deliver(Response(status, headers, body.encode()))

    async def _reply(self, visit: str, response: Response) -> None:
        with suppress(Refusal):
            parts = response.status, response.headers, response.body.decode()
            await self._run.broadcast("page_reply", visit, *parts)
