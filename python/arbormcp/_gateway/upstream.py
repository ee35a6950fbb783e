"""Keeps one remote server connected, for as long as the gateway runs."""

from collections.abc import Awaitable, Callable

import anyio

from arbormcp._client.answers import CAPABILITIES
from arbormcp._client.connection import Connection, connect
from arbormcp._client.errors import ConnectionFailed, SignInFailed
from arbormcp._client.messages import Handlers, Json
from arbormcp._core.call.replies import leaves
from arbormcp._log.logger import get_logger
from arbormcp._log.redaction import redact
from arbormcp._loops.tasks import background
from arbormcp._support.retry import Backoff
from arbormcp._wire.errors import INVALID_REQUEST, Error, RPCError, ToolError

from .mounts import Place
from .pulse import Pulse

# The first start of `npx` or `uvx` downloads the server.
CONNECT_SECONDS = 120.0
# After a connection that lasted this long, the delays begin afresh.
STABLE_SECONDS = 10.0
IDLE_CHECK_SECONDS = 0.05
RESTART = Backoff(initial_delay=0.25, max_delay=30.0)


log = get_logger("arbormcp.gateway")


class Upstream:
    """One mounted server in one run. `changed` fires when its state does."""

    def __init__(self, place: Place, changed: Pulse) -> None:
        self.place = place
        self.mount = place.mount
        self.name = place.mount.name
        self.backoff = place.mount.remote.restart or RESTART
        self.changed = changed
        self.connection: Connection | None = None  # Set once it may take calls.
        self.open_calls = 0
        self.has_failed = False
        self.trouble = "It is still starting."
        self._retries = True

    def connected(self) -> Connection:
        """Raises `ConnectionFailed` while the server is down."""
        if self.connection is None:
            raise ConnectionFailed(self.trouble)
        return self.connection

    def failure(self, error: Error) -> ToolError:
        """What a caller reads when the server gave no answer of its own."""
        outcome = "The call did not run."
        if getattr(error, "may_have_run", True):
            outcome = "The call may have run, and was not repeated."
        return ToolError(f"The server {self.name!r} failed. {reason(error)} {outcome}")

    def needs_a_person(self, error: BaseException) -> bool:
        """Whether every further attempt would open another browser window."""
        if not isinstance(error, SignInFailed):
            return False
        from arbormcp._client.oauth.browser import BrowserLogin

        return isinstance(self.mount.remote.auth, BrowserLogin)

    async def supervise(self, tend: Callable[[Connection], Awaitable[None]]) -> None:
        """Connect, run `tend`, and begin again when either ends. Never raises."""
        failures = 0
        while self._retries:
            try:
                lasted = await self._connect_once(tend)
            except Exception as error:
                self._report(error)
                lasted = 0.0
            if lasted >= STABLE_SECONDS:
                failures = 0
            await anyio.sleep(self.backoff.delay(failures))
            failures += 1

    async def _connect_once(
        self, tend: Callable[[Connection], Awaitable[None]]
    ) -> float:
        """For how long it was connected."""

        async def raise_at_end() -> None:
            raise await connection.wait_ended()

        async with connect(
            self.mount.remote,
            # A session is shared, so it declares all that any caller may answer.
            capabilities=CAPABILITIES,
            handlers=Handlers(on_question=self._refuse_question),
            timeout=CONNECT_SECONDS,
        ) as connection:
            log.info("%s is connected, on %s", self.name, connection.revision.version)
            began = anyio.current_time()
            try:
                async with background() as group:
                    group.start_soon(raise_at_end)
                    group.start_soon(self._replace_if_in_doubt, connection)
                    await tend(connection)
            except Exception as error:
                self._report(error)
            finally:
                self.connection = None
            return anyio.current_time() - began

    async def _replace_if_in_doubt(self, connection: Connection) -> None:
        """Only a new connection is sure to have no cancelled call still running."""
        await connection.wait_question_withheld()
        while self.open_calls:
            await anyio.sleep(IDLE_CHECK_SECONDS)
        self.connection = None
        raise ConnectionFailed(
            "It is being restarted, since a cancelled call may still be running."
        )

    def _report(self, error: BaseException) -> None:
        error = next(leaves(error))
        if self.needs_a_person(error):
            self._retries = False
            self.trouble = f"{reason(error)} Restart the gateway to sign in again."
            log.error("%s is down. %s", self.name, self.trouble)
        elif isinstance(error, Error):
            self.trouble = reason(error)
            words = "\n".join([self.trouble, *getattr(error, "__notes__", ())])
            log.warning("%s is down, and will be tried again. %s", self.name, words)
        else:  # Such as what a user's auth= raised.
            self.trouble = "The gateway's log has the cause."
            log.error("%s is down, and will be tried again", self.name, exc_info=error)
        self.has_failed = True
        self.changed.fire()

    async def _refuse_question(self, method: str, params: Json) -> Json:
        if method == "roots/list":  # Many servers ask as soon as they have started.
            raise RPCError(INVALID_REQUEST, "A gateway has no roots of its own.")
        raise RPCError(
            INVALID_REQUEST,
            "The gateway cannot tell whom to ask, since no call or more than one is "
            "open, or another user's cancelled call may still be running. With "
            "concurrency set to 1, it opens one at a time.",
        )


def reason(error: BaseException) -> str:
    """An error as one short sentence with no secret in it."""
    text = str(redact(str(error)))[:500].strip()
    return text.removesuffix(".") + "."
