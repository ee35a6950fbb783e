"""The client of the commands that ask a server, for a person at a terminal."""

import codecs
import math
import os
import time
from argparse import Namespace
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, TypeVar
from urllib.parse import urlsplit

import anyio

from arbormcp._client.answers import CAPABILITIES
from arbormcp._client.calls import BaseClient
from arbormcp._client.connection import Connection, connect
from arbormcp._client.errors import ConnectionFailed
from arbormcp._client.messages import Handlers
from arbormcp._client.remote import Remote
from arbormcp._client.results import LogMessage, Progress
from arbormcp._client.stdio.transport import StdioTransport
from arbormcp._contract.file import SECTIONS
from arbormcp._support.settings import is_set, setting
from arbormcp._support.urls import is_loopback
from arbormcp._wire.errors import METHOD_NOT_FOUND, Error, RPCError
from arbormcp._wire.messages import Json
from arbormcp._wire.params import PREFIX
from arbormcp._wire.revisions import NEWEST, Revision

from .options import UsageError
from .questions import answer
from .targets import command_line, is_foreign
from .terminal import note, one_line

if TYPE_CHECKING:
    import httpx

    Auth = httpx.Auth | str | None

T = TypeVar("T")

# Time for a local server's own cleanup.
EXIT_SECONDS = 60

# What a command raises when it reads a result of the wrong shape.
_WRONG_SHAPE = (KeyError, TypeError, AttributeError, ValueError, RecursionError)


class Session(BaseClient):
    """Shows progress and logs on stderr, and asks the server's questions there."""

    _connection: Connection

    def __init__(self, patience: anyio.CancelScope) -> None:
        self._capabilities = {"elicitation": {"form": {}, "url": {}}}
        self._answer = self._ask_the_user
        self._on_progress = _show_progress
        self._on_log = _show_log
        self._log_level = "info"
        self._patience = patience

    @property
    def revision(self) -> Revision:
        return self._connection.revision

    @property
    def introduction(self) -> Json:
        """The server's whole reply to the handshake."""
        return self._connection.handshake.introduction

    async def entries(self, method: str, member: str) -> list[Json]:
        """The entries of every page, as the server sent them."""
        return await self._connection.list_all(method, member)

    def _connected(self) -> Connection:
        return self._connection

    async def _ask_the_user(self, method: str, params: Json) -> Json:
        if method != "elicitation/create":
            message = f"The server sent {method}, which this command cannot answer."
            raise RPCError(METHOD_NOT_FOUND, message)
        asked_at = time.monotonic()
        try:
            return answer(params)
        finally:
            self._patience.deadline += time.monotonic() - asked_at


class _Stderr:
    """Passes on a child's stderr as it comes."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._end = ""

    def relay(self, chunk: bytes) -> None:
        text = self._decoder.decode(chunk)
        self._end = (self._end + text)[-65536:]
        note(text, end="")

    @property
    def ends_in_a_complaint(self) -> bool:
        """Whether the child was `arbormcp run`, and has said what is wrong."""
        last_line = self._end.rstrip().rpartition("\n")[2]
        return last_line.startswith("arbormcp: ")


def ask(
    options: Namespace, work: Callable[[Session], Awaitable[T]], auth: "Auth" = None
) -> T:
    """Connect to the target, do the work and disconnect. Raises `Error`."""
    stderr = _Stderr()
    try:
        return anyio.run(_converse, options, work, stderr, auth)
    except ConnectionFailed as error:
        if stderr.ends_in_a_complaint:
            raise Error from None
        if error.status == 401 and auth is None:
            raise Error(
                f"{error} Sign in with `arbormcp login URL`, or put a key in "
                "MCP_CLIENT_KEY. MCP_API_KEY is sent to this machine only."
            ) from None
        raise


async def _converse(
    options: Namespace,
    work: Callable[[Session], Awaitable[T]],
    stderr: _Stderr,
    auth: "Auth",
) -> T:
    transport = None
    command = None if auth else command_line(options)
    if command is None:
        remote = remote_at(
            options.target, auth or await credentials_for(options.target)
        )
    else:
        revision = None
        if not is_foreign(options):
            # Or a failed start would be taken for an old server's, and be repeated.
            revision = NEWEST.version
        remote = Remote(command, env=os.environ, revision=revision)
        transport = StdioTransport(remote, grace=EXIT_SECONDS, on_stderr=stderr.relay)
    with anyio.move_on_after(options.timeout) as patience:
        session = Session(patience)
        if options.command == "check":
            # As a gateway does: some servers list a tool only to a client that could
            # answer its questions, and the contract has to cover those too.
            session._capabilities = CAPABILITIES
        handlers = Handlers(on_question=session._answer)
        async with connect(
            remote,
            capabilities=session._capabilities,
            handlers=handlers,
            transport=transport,
        ) as session._connection:
            try:
                result = await work(session)
            except _WRONG_SHAPE as error:
                problem = f"{type(error).__name__}: {error}"
                raise Error(f"The server's answer is not MCP ({problem}).") from None
            patience.deadline = math.inf  # A slow cleanup must not cost the result.
        return result
    raise Error(f"The server had not finished after {options.timeout:g} s (--timeout).")


def remote_at(url: str, auth: "Auth") -> Remote:
    """Raises `UsageError` for a malformed URL."""
    try:
        urlsplit(url)
        return Remote(url, auth=auth)
    except ValueError:
        raise UsageError("Write the URL like https://mcp.example.com/mcp.") from None


async def credentials_for(target: str) -> "Auth":
    """`MCP_CLIENT_KEY`, or else the sign-in of `arbormcp login`, or else `MCP_API_KEY`.

    The last is the key of the user's own server, so only loopback gets it.
    """
    from arbormcp._client.oauth.browser import StoredLogin

    url, variable = str(remote_at(target, None).url), "MCP_CLIENT_KEY"
    if not is_set(variable):
        if await (login := StoredLogin()).exists(url):
            return login
        if is_loopback(urlsplit(url).hostname or ""):
            variable = "MCP_API_KEY"
            if is_set(variable):
                os.environ["no_proxy"] = "*"  # A proxy is not this machine.
    key: str | None = setting(variable)
    if key and not (key.isascii() and key.isprintable()):
        raise UsageError(f"{variable} must be printable ASCII.")
    return key


def _show_progress(report: Progress) -> None:
    amount = str(report.progress)
    if report.total is not None:
        amount += f"/{report.total}"
    note(one_line(f"[{amount}] {report.message or ''}"))


def _show_log(message: LogMessage) -> None:
    if message.level != "debug":
        note(f"{message.level}: {message.data}")


async def fetch_listing(session: Session) -> Json:
    """The server's identity and instructions, and every page of its lists."""
    about = session.introduction
    server = about.get("serverInfo")
    if not server:
        server = about.get("_meta", {}).get(PREFIX + "serverInfo", {})
    listing: Json = {"server": server, "protocolVersion": session.revision.version}
    if about.get("instructions"):
        listing["instructions"] = about["instructions"]
    for section in SECTIONS:
        listing[section.member] = []
        if section.capability not in about["capabilities"]:
            continue
        try:
            entries = await session.entries(section.method, section.member)
        except RPCError as error:
            # Many servers have resources and no templates.
            if error.code != METHOD_NOT_FOUND:
                raise
        else:
            listing[section.member] = entries
    return listing
