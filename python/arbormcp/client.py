"""Call MCP servers: over stdio, over HTTP, or in this process."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from arbormcp._client.answers import CAPABILITIES, Answers, Script
from arbormcp._client.calls import BaseClient, OnLog, Task, check_timeout
from arbormcp._client.connection import Connection, connect_through
from arbormcp._client.errors import ConnectionFailed, SignInFailed
from arbormcp._client.messages import Handlers
from arbormcp._client.remote import Remote, Word, check_revision
from arbormcp._client.results import CallResult, Change, LogMessage, Progress
from arbormcp._client.transport import Transport, transport_for
from arbormcp._core.call.call import Call
from arbormcp._core.call.questions import RerunHandler
from arbormcp._in_process import InProcessTransport, joined
from arbormcp._loops.tasks import ContextTask
from arbormcp._server.server import Server
from arbormcp._wire.ambient import current_call
from arbormcp._wire.errors import Error
from arbormcp._wire.messages import Json
from arbormcp._wire.params import SEVERITY
from arbormcp._wire.revisions import NEWEST

if TYPE_CHECKING:
    import httpx

    from arbormcp._client.oauth.browser import BrowserLogin
    from arbormcp._client.oauth.credentials import ClientCredentials, EnterpriseLogin

__all__ = [
    "BrowserLogin",
    "CallResult",
    "Change",
    "Client",
    "ClientCredentials",
    "ConnectionFailed",
    "EnterpriseLogin",
    "LogMessage",
    "Progress",
    "Remote",
    "SignInFailed",
    "Task",
]


class Client(BaseClient):
    """`async with Client(target) as client:` connects, and settles the revision.

    Any number of tasks may call at once, and any task may leave the block. Leaving
    fails the calls that are open and stops a child process, even when cancelled.

    Entering and each method raise `RPCError` for the server's refusal,
    `ConnectionFailed` if no answer came, and `TimeoutError`. Cancelling a call tells
    the server to stop it. A call that may have run is never sent again.

    Args:
        target: A `Remote`, a URL, a command as a list, or a `Server`. That is
            started if need be, and trusts its caller as on stdio.
        auth: For a URL: a bearer key, or an `httpx.Auth` such as `BrowserLogin`.
        revision: The protocol revision to speak. With none, the newest in common.
        answers: Replies to the server's questions, in order; or a function, plain or
            async, from a question's params to its reply. With none, the client
            declares that it cannot be asked.
        timeout: Seconds for each call, not counting the time taken to answer.
        connect_timeout: Seconds for the handshake, unless `timeout` is shorter.
        on_log: Takes each `LogMessage` that the server sends.
        log_level: The lowest level that `on_log` is sent.
    """

    _offers_tasks = True
    _on_notice: Callable[[str, Json], Awaitable[None]] | None = None

    def __init__(
        self,
        target: Remote | Server | str | Sequence[Word],
        *,
        auth: "str | httpx.Auth | None" = None,
        revision: str | None = None,
        answers: Script | None = None,
        timeout: float = 600.0,
        connect_timeout: float = 60.0,
        on_log: OnLog | None = None,
        log_level: str = "debug",
    ) -> None:
        check_revision(revision)
        check_timeout(timeout)
        check_timeout(connect_timeout)
        if log_level not in SEVERITY:
            levels = ", ".join(SEVERITY)
            raise ValueError(f"Unknown level {log_level!r}. Choose from: {levels}.")
        if isinstance(target, Remote | Server):
            if auth is not None:
                raise ValueError("`auth=` goes with a URL. A Remote takes its own.")
        else:
            target = Remote(target, auth=auth)
        self._target = target
        self._revision = revision
        self._concurrency = None
        if isinstance(target, Remote):
            self._revision = revision or target.revision
            self._concurrency = target.concurrency
        self._capabilities = {}
        if answers is not None:
            self._answers = Answers(answers)
            self._answer = self._answer_question
            self._capabilities = CAPABILITIES
        self._timeout = timeout
        self._connect_timeout = min(timeout, connect_timeout)
        self._on_log = on_log
        self._log_level = log_level
        self._held: ContextTask[Connection] | None = None
        self._connection: Connection | None = None

    async def __aenter__(self) -> Self:
        if self._held is not None:
            raise Error(
                "This client is open already. Make another for a second connection."
            )
        transport = self._transport()
        known = None
        is_stateless = self._revision in (None, NEWEST.version)
        if is_stateless and isinstance(transport, InProcessTransport):
            known = transport.handshake
        shared = self._handlers()
        connecting = connect_through(
            transport,
            revision=self._revision,
            known=known,
            capabilities=self._capabilities,
            handlers=Handlers(
                on_log=shared.on_log,
                on_question=shared.on_question,
                on_notice=self._on_notice,
                log_level=self._log_level,
            ),
            timeout=self._connect_timeout,
            concurrency=self._concurrency,
        )
        self._held = ContextTask(connecting)
        try:
            self._connection = await self._held.opened()
        except BaseException as error:
            await self.__aexit__()
            if isinstance(error, SignInFailed):  # Its one line says all that there is.
                raise error.with_traceback(None) from None
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        held, self._held = self._held, None
        self._connection = None
        if held is not None:
            await held.close()

    @property
    def revision(self) -> str:
        """The protocol revision in use."""
        return self._connected().revision.version

    @property
    def server_info(self) -> Json:
        """What the server calls itself: `name`, `version`, and perhaps more."""
        return self._connected().handshake.server_info

    @property
    def capabilities(self) -> Json:
        """The capabilities that the server declared."""
        return self._connected().handshake.capabilities

    @property
    def instructions(self) -> str | None:
        """The server's advice to a model."""
        return self._connected().handshake.instructions

    def _connected(self) -> Connection:
        if self._connection is None:
            raise Error("Use the client inside `async with Client(...) as client:`.")
        return self._connection

    def _transport(self) -> Transport:
        target = self._target
        if isinstance(target, Remote):
            return transport_for(target)
        return InProcessTransport(target.name, partial(joined, target))

    async def _answer_question(self, method: str, params: Json) -> Json:
        try:
            return await self._answers.result_for(method, params)
        except RerunHandler:
            call = current_call.get()
            if isinstance(call, Call) and call.questions is not None:
                call.questions.open.clear()  # Or a handler that catches this reruns.
            raise Error(
                "answers= cannot ask through ctx: the handler would run again, and "
                "repeat this call. Ask before the call, or mount the Remote."
            ) from None


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """Signing in needs httpx, which a client of a child process does not load."""
        if name == "BrowserLogin":
            from arbormcp._client.oauth.browser import BrowserLogin

            return BrowserLogin
        if name in ("ClientCredentials", "EnterpriseLogin"):
            from arbormcp._client.oauth import credentials

            return getattr(credentials, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
