"""Keeps a call waiting while the user answers on a page."""

import hmac
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AsyncExitStack, contextmanager
from functools import partial
from weakref import WeakKeyDictionary

import anyio

from arbormcp._core.call.call import Call
from arbormcp._core.call.questions import Question
from arbormcp._core.methods.server_run import ServerRun
from arbormcp._loops.loop import Loop
from arbormcp._pages.browser import Command, open_in_browser
from arbormcp._pages.layout import notice
from arbormcp._pages.messages import PageRequest, Response
from arbormcp._support.signing import random_id
from arbormcp._wire.errors import ToolError
from arbormcp._wire.messages import Json

from .links import Links
from .page import QuestionPage

# For each caller, in each worker. A model in a loop must not bury the user in tabs.
MAX_OPEN_PAGES = 20

_IN_THE_BROWSER = "The user has been asked on a page that opened in their browser."
_AT_THE_LINK = "Give the user this link, where they sign in and answer:\n\n{}\n"


class PageAsker:
    """Asks one question at a time, each on a page of its own."""

    def __init__(self, run: ServerRun, page_name: str) -> None:
        self.links = Links(run, page_name)
        self._run = run
        self._open: Counter[str] = Counter()
        self._turns: WeakKeyDictionary[Call, anyio.Lock] = WeakKeyDictionary()

    async def answer_to(
        self, call: Call, question: Question, browsers: Sequence[Command]
    ) -> Json:
        """With no `browsers`, by a link. Raises ToolError if there is no answer."""
        ended = anyio.Event()
        page = QuestionPage(call, question, ended.set)
        timeout = call.services.limits.answer_timeout
        cause = f"gave no answer within {timeout:g} s (MCP_ANSWER_TIMEOUT)"

        def give_up(why: str) -> None:
            nonlocal cause
            cause, page.is_open = why, False
            ended.set()

        async with AsyncExitStack() as stack:
            # A call may ask twice at once, and its hand-over has room for one link.
            await stack.enter_async_context(self._turns.setdefault(call, anyio.Lock()))
            stack.enter_context(self._room_for(call))
            if browsers:
                stack.enter_context(
                    _in_browser(page, browsers, call.timer.loop, give_up)
                )
                for_model = _IN_THE_BROWSER
            else:
                link_to = self.links.link_to(page, call.peer.principal)
                link = await stack.enter_async_context(link_to)
                for_model = _AT_THE_LINK.format(link)
            if call.background is not None:
                await stack.enter_async_context(
                    call.background.waiting_for_user(for_model, at_once=not browsers)
                )
            with anyio.move_on_after(timeout):
                await self._wait(call, ended, give_up)
            page.is_open = False
        if page.answer is None:
            raise ToolError(f"{call.name} went no further: the user {cause}.")
        return page.answer

    async def _wait(
        self, call: Call, ended: anyio.Event, give_up: Callable[[str], None]
    ) -> None:
        async def watch_for_shutdown() -> None:
            await self._run.stopping.wait()
            if call.background is not None and call.background.is_durable:
                return  # It is handed back, and asks again in its next run.
            give_up("had not answered when the server shut down")

        async with anyio.create_task_group() as group:
            group.start_soon(watch_for_shutdown)
            await ended.wait()
            group.cancel_scope.cancel()

    @contextmanager
    def _room_for(self, call: Call) -> Iterator[None]:
        owner = call.peer.owner
        if self._open[owner] >= MAX_OPEN_PAGES:
            raise ToolError(
                f"{call.name} went no further: the user has yet to answer "
                f"{MAX_OPEN_PAGES} other questions."
            )
        self._open[owner] += 1
        try:
            yield
        finally:
            self._open[owner] -= 1
            if not self._open[owner]:
                del self._open[owner]


@contextmanager
def _in_browser(
    page: QuestionPage,
    browsers: Sequence[Command],
    loop: Loop,
    give_up: Callable[[str], None],
) -> Iterator[None]:
    """Serve the page on loopback, at an address that only the browser is told."""
    from arbormcp._pages.loopback import REQUEST_SECONDS, LoopbackSite

    path = "/" + random_id(32)

    def respond(request: PageRequest) -> Response:
        """In one of the site's threads."""
        if not hmac.compare_digest(request.path.encode(), path.encode()):
            return notice("There is no such page", status=404)
        response: Future[Response] = Future()
        visit = partial(page.respond, request.method, request.body)
        loop.call_from_thread(lambda: response.set_result(visit()))
        return response.result(REQUEST_SECONDS)

    def browser_failed() -> None:
        if not page.was_seen:  # Else it was only closed, with whatever status.
            give_up("could not be asked, since no browser would open (BROWSER)")

    def launch() -> None:
        if not open_in_browser(browsers, site.origin + path):
            loop.call_from_thread(browser_failed)

    # The address may be on the browser's command line, which any user can read.
    site = LoopbackSite(0, respond, own_user_only=True)
    try:
        # Not one of the run's threads: a shutdown must not wait for a browser.
        threading.Thread(target=launch, name="arbormcp browser", daemon=True).start()
        yield
    finally:
        page.is_open = False
        site.close_after(0)
