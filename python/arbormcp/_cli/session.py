"""A client for a person at a terminal, whatever carries its messages."""

import time
from argparse import Namespace
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Protocol, TypeVar

import anyio

from arbormcp._client.base import BaseClient, Json
from arbormcp._support.settings import MIB
from arbormcp._wire.errors import Error, RPCError
from arbormcp._wire.revisions import NEWEST, NEWEST_LEGACY, Revision

from .questions import answer
from .targets import is_url
from .terminal import note, one_line

T = TypeVar("T")

MAX_MESSAGE_BYTES = 256 * MIB
TOO_LARGE = f"The server sent a message of over {MAX_MESSAGE_BYTES // MIB} MiB."


class Link(Protocol):
    async def exchange(self, message: Json, session: "Session") -> Json | None: ...


class Session(BaseClient):
    def __init__(self, link: Link, patience: anyio.CancelScope) -> None:
        super().__init__(NEWEST.version, {"elicitation": {"form": {}, "url": {}}})
        self.introduction: Json = {}
        self.input_schema: Json = {}  # of the tool that is being called
        self._link = link
        self._patience = patience

    @property
    def revision(self) -> Revision:
        return self._revision

    async def open(self) -> None:
        try:
            self.introduction = await self.request("server/discover")
            if NEWEST.version in self.introduction.get("supportedVersions", ()):
                return
        except RPCError:
            pass  # older servers refuse it in many ways
        self._revision = NEWEST_LEGACY
        self.introduction = await self._initialize()

    async def entries(self, method: str, member: str) -> list[Json]:
        return await self._list(method, member, dict)

    async def is_reply(self, received: Json, sent: Json) -> bool:
        """Anything else is dealt with here."""
        if "method" in received:
            await self._incoming(received)
            return False
        return received.get("id") in (
            sent["id"],
            None,
        )  # an unreadable request is refused without its id

    async def _exchange(self, message: Json) -> Json | None:
        return await self._link.exchange(message, self)

    async def _answer(self, method: str, params: Json) -> Json:
        if method != "elicitation/create":
            return await super()._answer(method, params)
        asked_at = time.monotonic()
        try:
            return answer(params)
        finally:
            self._patience.deadline += time.monotonic() - asked_at

    def _notified(self, method: str, params: Json) -> None:
        if method == "notifications/progress":
            total = f"/{params['total']}" if params.get("total") is not None else ""
            note(
                one_line(f"[{params['progress']}{total}] {params.get('message') or ''}")
            )
        elif method == "notifications/message" and params["level"] != "debug":
            note(f"{params['level']}: {params.get('data')}")


def with_session(options: Namespace, work: Callable[[Session], Awaitable[T]]) -> T:
    connection: AbstractAsyncContextManager[Link]
    if is_url(options.target):
        from .http_link import connect

        connection = connect(options.target)
    else:
        from .stdio_link import start

        connection = start(options.target)

    async def converse() -> T:
        async with connection as link:
            with anyio.move_on_after(options.timeout) as patience:
                session = Session(link, patience)
                try:
                    await session.open()
                    return await work(session)
                except (
                    KeyError,
                    TypeError,
                    AttributeError,
                    ValueError,
                    RecursionError,
                ) as error:
                    raise Error(
                        f"The server's answer is not MCP ({type(error).__name__}: {error})."
                    ) from None
            raise Error(
                f"The server had not finished after {options.timeout:g} s (--timeout)."
            )

    try:
        return anyio.run(converse)
    except BaseExceptionGroup as group:
        raise group.exceptions[0] from None
