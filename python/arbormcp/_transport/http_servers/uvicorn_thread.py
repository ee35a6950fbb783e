"""Lets uvicorn, which needs asyncio, serve a server that runs on trio.

uvicorn has a thread and an event loop of its own, and only reads and writes. Each
request is served on trio, and its ASGI messages are relayed between the two threads.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, MutableMapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import Any

import anyio

from arbormcp._loops.loop import Loop
from arbormcp._loops.on_asyncio import AsyncioLoop
from arbormcp._loops.process import uvloop_factory
from arbormcp._loops.tasks import background
from arbormcp._loops.waiting import RepeatingEvent
from arbormcp._support.settings import setting
from arbormcp._transport.asgi.app import App
from arbormcp._transport.asgi.exchange import HTTPExchange, Receive, Scope, Send

Message = MutableMapping[str, Any]
Trigger = Callable[[], Awaitable[object]]


async def serve_from_thread(
    serve: Callable[[Any, Trigger], Awaitable[None]],
    app: App,
    trigger: Trigger,
    loop: Loop,
) -> None:
    """Await `serve(application, trigger)` on asyncio. Never cancel this."""
    factory = uvloop_factory() if setting("MCP_UVLOOP") else None
    context = copy_context()
    stop, ended = asyncio.Event(), anyio.Event()

    async def main() -> None:
        thread_loop = AsyncioLoop()

        async def application(scope: Scope, receive: Receive, send: Send) -> None:
            exchange = RelayedExchange(scope, receive, loop, thread_loop)
            await exchange.take_what_has_come()
            loop.call_from_thread(
                partial(context.run, loop.start_task, exchange.serve, app)
            )
            await exchange.send_all(send)

        await serve(application, stop.wait)

    def run() -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: event_loop) as runner:
                runner.run(main())
        finally:
            loop.call_from_thread(ended.set)

    async def pass_trigger_on() -> None:
        try:
            await trigger()
        finally:  # Also after a KeyboardInterrupt, since the thread is joined.
            with suppress(RuntimeError):  # It has failed, and its loop is closed.
                event_loop.call_soon_threadsafe(stop.set)

    with ThreadPoolExecutor(1, "arbormcp uvicorn") as thread:
        # Made in the main thread, Windows' loop would take the signals' wake-up call
        # from trio, and an idle server would not notice Ctrl-C.
        event_loop = thread.submit(factory or asyncio.new_event_loop).result()
        async with background() as group:
            group.start_soon(pass_trigger_on)
            outcome = thread.submit(run)
            await ended.wait()
    outcome.result()


class RelayedExchange(HTTPExchange):
    """One request. Each of its methods belongs to one thread, as does each field."""

    def __init__(
        self, scope: Scope, receive: Receive, loop: Loop, thread_loop: Loop
    ) -> None:
        super().__init__(scope, self._next_message, self._queue_message)
        self._loop, self._thread_loop = loop, thread_loop
        # trio's, once the request has been handed over.
        self._received: deque[Message] = deque()
        self._is_receiving = self._is_sending = self._is_over = False
        self._changed = RepeatingEvent()
        # uvicorn's. The last to send is the outcome: None, or an exception.
        self._uvicorn_receive = receive
        self._unsent: asyncio.Queue[Message | Exception | None] = asyncio.Queue()

    # On trio.

    async def serve(self, app: App) -> None:
        failure = None
        try:
            await app._serve(self)
        except Exception as error:
            failure = error
        finally:
            self._put(failure)

    def whole_body(self) -> bytes | None:
        if not self._received or self._received[0].get("more_body", True):
            return None
        self._body_ended = True
        return bytes(self._received.popleft()["body"])

    async def _next_message(self) -> Message:
        # A message that comes after this was cancelled is kept for the next call.
        while not self._received:
            if not self._is_receiving:
                self._is_receiving = True
                self._thread_loop.call_from_thread(
                    partial(self._thread_loop.start_task, self._receive_one)
                )
            await self._changed.wait()
        return self._received.popleft()

    async def _queue_message(self, message: Message) -> None:
        """One piece of a stream is under way at a time, so a slow client holds it."""
        while self._is_sending and not self._is_over:
            await self._changed.wait()
        self._is_sending = bool(message.get("more_body"))
        self._put(message)

    def _put(self, item: Message | Exception | None) -> None:
        if not self._is_over:
            self._thread_loop.call_from_thread(partial(self._unsent.put_nowait, item))

    def _on_received(self, message: Message) -> None:
        self._received.append(message)
        self._is_receiving = False
        self._changed.fire()

    def _on_sent(self) -> None:
        self._is_sending = False
        self._changed.fire()

    def _on_abandoned(self) -> None:
        self._is_over = True
        self._changed.fire()

    # In uvicorn's thread.

    async def take_what_has_come(self) -> None:
        """A body that is here already saves a trip between the threads."""
        cycle = getattr(self._uvicorn_receive, "__self__", None)
        if not getattr(cycle, "more_body", True):
            self._received.append(await self._uvicorn_receive())

    async def send_all(self, send: Send) -> None:
        try:
            while (message := await self._unsent.get()) is not None:
                if isinstance(message, Exception):
                    raise message
                await send(message)
                if message.get("more_body"):
                    self._loop.call_from_thread(self._on_sent)
        except BaseException:
            self._loop.call_from_thread(self._on_abandoned)
            raise

    async def _receive_one(self) -> None:
        message = await self._uvicorn_receive()
        self._loop.call_from_thread(partial(self._on_received, message))
