"""Keeps one connection to a remote server alive: restarts, pings and the idle stop.

    starting --handshake and lists--> up
    starting --fails--> down
    up --dies--> down
    down --a later attempt succeeds--> up
    up --is frozen, in doubt, or exits with status 0--> starting
    any --idle for too long, or its room is needed--> closed

A call waits for a connection that is starting, and fails at once on one that is down.
"""

import math
import os
import time
from collections import deque
from collections.abc import Hashable
from contextlib import suppress
from copy import copy
from functools import lru_cache, partial
from itertools import count
from typing import TYPE_CHECKING, NamedTuple, Protocol

import anyio
import msgspec

from arbormcp._client.answers import CAPABILITIES
from arbormcp._client.connection import Connection, connect
from arbormcp._client.errors import ConnectionFailed, SignInFailed, TimedOut, TLSRefused
from arbormcp._client.messages import Handlers
from arbormcp._client.negotiation import Handshake
from arbormcp._client.remote import Remote
from arbormcp._core.call.call import Call
from arbormcp._core.call.replies import leaves
from arbormcp._declare.definitions import Kind
from arbormcp._log.logger import get_logger
from arbormcp._log.redaction import redact
from arbormcp._loops.tasks import background
from arbormcp._loops.waiting import RepeatingEvent
from arbormcp._support.accounts import Term
from arbormcp._support.retry import Backoff, keep_trying
from arbormcp._support.signing import digest
from arbormcp._wire.ambient import Tap
from arbormcp._wire.errors import INVALID_REQUEST, Error, RPCError
from arbormcp._wire.messages import Json
from arbormcp._wire.params import CALLER_META
from arbormcp._wire.principal import is_one_person

from .list_sync import KINDS, ListSync
from .other_workers import OtherWorkers
from .subscriptions import RemoteSubscriptions

if TYPE_CHECKING:
    from .contracts import Review

RESTART = Backoff(initial_delay=0.25, max_delay=30.0)
# The first start of `npx` or `uvx` downloads the server.
CONNECT_SECONDS = 120.0
# How long the first call waits for the other lists, once the tools are there.
OTHER_LISTS_SECONDS = 1.0
IDLE_SECONDS = 600.0
PING_EVERY_SECONDS = 15.0
SILENCE_SECONDS = 10.0
MAX_EXPECTED_RETRIES = 1_000

_request_numbers = count()

log = get_logger("arbormcp.gateway")


class Key(NamedTuple):
    """Whose a connection is. Requests with equal keys may share one."""

    owner: str  # The principal's id, which is empty for an anonymous caller.
    settings: Hashable = None  # What the functions of the `Remote` gave.
    terms: tuple[Term, ...] = ()  # Of the connected accounts that they used.

    @property
    def has_ended(self) -> bool:
        """Whether its owner has replaced or removed one of those accounts."""
        return any(term.has_ended for term in self.terms)


class Pool(Protocol):
    """What a connection needs of its `Upstream`."""

    id: str
    name: str
    depends_on_caller: bool
    pool: "dict[Key | None, PooledConnection]"
    slots: anyio.Semaphore
    changed: RepeatingEvent
    workers: OtherWorkers
    restarts: int
    last_error: str | None
    tap: Tap | None

    def note_handshake(self, connection: Connection) -> None: ...

    def on_list(
        self, pooled: "PooledConnection", kind: Kind, entries: list[Json]
    ) -> None: ...

    def close(self, pooled: "PooledConnection") -> None: ...


class _Replace(ConnectionFailed):
    """Ends a connection that is to be opened again without a delay."""


class PooledConnection:
    """One child process, or one session or client at a URL, through its restarts.

    `key` is None while it serves every caller, or none yet.
    """

    def __init__(self, upstream: Pool, remote: Remote, key: Key | None) -> None:
        self.upstream = upstream
        self.remote = remote
        self.assign(key)
        self.backoff = remote.restart or RESTART
        self.changed = RepeatingEvent()
        self.ended = anyio.Event()
        self.connection: Connection | None = None  # Set while it takes calls.
        self.handshake: Handshake | None = None
        # Its lists since the latest handshake, and its tools against the contract.
        self.listed: dict[Kind, list[Json]] = {}
        self.review: Review | None = None
        self.is_down = False
        self.trouble = "It is still starting."
        # Until a caller has sent something, what the server lists is no caller's own.
        self.is_used = False
        self.holds = 0  # Calls, listings and subscriptions that keep it open.
        self.calls = 0  # Those of them that are calls, sent or waiting.
        self.open_requests = 0
        self.last_used = time.monotonic()
        self.lists = ListSync(self, partial(upstream.on_list, self))
        self.subscriptions = RemoteSubscriptions(self, upstream.workers)
        self._scope = anyio.CancelScope()
        self.is_wanted = True  # False while it waits for a call to start again.
        self._has_been_up = False
        self._wanted = RepeatingEvent()
        self._emptied = RepeatingEvent()
        self._suspected = anyio.Event()
        self._is_logged_as_down = False
        self._replies = 0
        self._expected_retries: deque[float] = deque(maxlen=MAX_EXPECTED_RETRIES)

    @property
    def name(self) -> str:
        """For the log."""
        if self.key is None or not self.key.owner:
            return self.upstream.name
        return f"{self.upstream.name} (for {self.key.owner!r})"

    @property
    def state(self) -> str:
        """As `Server.status` names it."""
        if self.is_down or self._is_logged_as_down:
            return "down"
        if self.connection is not None:
            return "up"
        return "starting" if self.is_wanted else "idle"

    @property
    def may_have_wrong_account(self) -> bool:
        """Whether it uses what its owner has connected, and has yet to list with it."""
        if self.key is None or not self.key.terms:
            return False
        return not self.lists.states["tool"].was_fetched

    def assign(self, key: Key | None) -> None:
        """Say whose it is. `address` is the same in every worker for the same key."""
        self.key = key
        # An `httpx.Auth` differs between workers, and its principal does not.
        described = msgspec.to_builtins(key, enc_hook=_path_or_class)
        self.address = digest([self.upstream.id, described])

    # Using it

    def hold(self) -> None:
        """Keep it open until `release`."""
        self.holds += 1
        if not self.is_wanted:
            self.is_wanted = True
            self._wanted.fire()

    def release(self) -> None:
        self.holds -= 1
        self.last_used = time.monotonic()

    def expect_retry(self, seconds: float) -> None:
        """Keep a child while a caller answers it, since no other can read its state."""
        if self.remote.url is None:
            self._expected_retries.append(time.monotonic() + seconds)

    def note_retry(self) -> None:
        if self._expected_retries:
            self._expected_retries.popleft()

    def expects_retry(self) -> bool:
        retries = self._expected_retries
        while retries and retries[0] < time.monotonic():
            retries.popleft()
        return bool(retries)

    def is_idle(self) -> bool:
        """Whether it has no call, question or subscription."""
        return not (self.holds or self.expects_retry())

    async def ready(self) -> Connection:
        """Waits while it starts. Raises `ConnectionFailed` while it is down."""
        if not self._is_settled():
            await self.changed.until(self._is_settled)
        if self.subscriptions.is_catching_up:
            await self.subscriptions.caught_up()
            await self.changed.until(self._is_settled)
        if self.connection is None:
            raise ConnectionFailed(self.trouble)
        return self.connection

    def _is_settled(self) -> bool:
        if self.connection is None:
            return self.is_down
        # After a child's exit, wait for the supervisor to say whether it was orderly.
        return self.connection.failure is None

    async def request(
        self,
        call: Call,
        params: Json,
        handlers: Handlers,
        capabilities: Json | None = None,
    ) -> bytes:
        """Send a caller's request, as `Connection.request` does."""
        connection = self.connection
        if (
            connection is None
            or connection.failure
            or self.subscriptions.is_catching_up
        ):
            connection = await self.ready()
        user, client = identity_of(call)
        if is_known_person(call) and self._tells_callers_apart(connection):
            caller = _caller_digest(call)
            params = {
                **params,
                "_meta": {**params.get("_meta", {}), CALLER_META: caller},
            }
        self.is_used = True
        self.open_requests += 1
        try:
            body = await connection.request(
                call.method,
                params,
                handlers,
                capabilities=capabilities,
                user=user,
                client=client,
            )
        except RPCError:
            self._replies += 1
            raise
        except BaseException as error:
            if call.timed_out or isinstance(error, ConnectionFailed):
                self._suspected.set()
            raise
        finally:
            self.open_requests -= 1
            if not self.open_requests:
                self._emptied.fire()
        self._replies += 1
        if self._is_logged_as_down:
            self._log_back()
        return body

    def _tells_callers_apart(self, connection: Connection) -> bool:
        """Whether the server may need to, to join repeated calls or as a gateway.

        An arbormcp server does. It has Tasks, unless it is held to an old revision.
        """
        return connection.handshake.has_tasks or self.remote.revision is not None

    # Supervising it

    async def run(self, after: "PooledConnection | None") -> None:
        """Until `close`. `after` is a connection that has to be gone first."""
        try:
            if after is not None:
                await after.ended.wait()
            with self._scope:
                async with self.upstream.slots, background() as group:
                    group.start_soon(self._close_when_idle)
                    await keep_trying(self._attempt, self.backoff)
                    await anyio.sleep_forever()
        finally:
            self.ended.set()

    def close(self) -> None:
        self._scope.cancel()
        self.is_down = True  # A listing may be waiting for it without holding it.
        self.announce_change()

    def announce_change(self) -> None:
        """Wake whoever waits for its state or its lists."""
        self.changed.fire()
        self.upstream.changed.fire()

    async def _close_when_idle(self) -> None:
        while True:
            # Looked up each time, since a caller may have claimed it meanwhile.
            limit = self.remote.idle_timeout
            if limit is None and self.key is not None and self.key.owner:
                limit = IDLE_SECONDS
            left = (limit or math.inf) - (time.monotonic() - self.last_used)
            is_first_start = self.lists.is_starting("tool") and self.key is None
            if left <= 0 and self.is_idle() and not is_first_start:
                # No await since the test, so no call can have taken it.
                return self.upstream.close(self)
            if left <= 0:
                left = (limit or math.inf) / 4
            await anyio.sleep(min(left, IDLE_SECONDS))

    async def _attempt(self) -> bool:
        """Connect, and again while that is no failure. True gives up for good."""
        has_started = self.lists.states["tool"].was_fetched
        if self.is_down and self.key is not None and not has_started:
            # A copy that has never started is tried again only for a call.
            await self._wait_until_wanted()
        while True:
            try:
                await self._connect_once()
            except _Replace:
                continue
            except Exception as error:
                cause = next(leaves(error))
                if not self.is_down:
                    self._go_down(cause)
                else:
                    self.note_trouble(cause)
                return self.needs_a_person(cause)
            await self._wait_until_wanted()

    async def _wait_until_wanted(self) -> None:
        self.is_down = False
        # A flag, since a listing may have let go again before this task wakes.
        self.is_wanted = bool(self.holds)
        await self._wanted.until(lambda: self.is_wanted)

    async def _connect_once(self) -> None:
        """Returns after an orderly exit. Otherwise it raises why it ended."""

        async def raise_at_end() -> None:
            raise await connection.wait_ended()

        handlers = Handlers(
            on_question=_refuse_question, on_notice=self.subscriptions.on_notification
        )
        # A session outlasts its callers, so it declares all that any may answer.
        async with connect(
            _without_approval_page(self.remote),
            capabilities=CAPABILITIES,
            handlers=handlers,
            timeout=CONNECT_SECONDS,
            name=self.upstream.name,
            tap=self.upstream.tap,
        ) as connection:
            self.is_used = False
            self.listed, self.review = {}, None
            self.lists.untried.update(KINDS)
            self.handshake = connection.handshake
            self.upstream.note_handshake(connection)
            replies = self._replies
            try:
                async with background() as group:
                    group.start_soon(raise_at_end)
                    group.start_soon(self.lists.keep, connection)
                    await self._wait_for_lists()
                    await group.start(self.subscriptions.keep, connection)
                    self._go_up(connection)
                    group.start_soon(self._replace_if_in_doubt, connection)
                    await self._replace_if_frozen(connection)
            except Exception as error:
                # The state changes here, since stopping the child may take seconds.
                cause = next(leaves(error))
                was_up, self.connection = self.connection is not None, None
                # With a call waiting and none served, restarting at once would spin.
                can_rest = self._replies > replies or not self.holds
                if was_up and connection.exit_status == 0 and can_rest:
                    log.debug("%s has exited, and starts when it is called", self.name)
                    self.announce_change()
                    return
                if not isinstance(cause, _Replace):
                    self._go_down(cause)
                raise cause from None
            finally:
                self.connection = None

    async def _wait_for_lists(self) -> None:
        """What is listed before the first call can be shown to every caller."""
        untried = self.lists.untried
        await self.changed.until(lambda: "tool" not in untried)
        with anyio.move_on_after(OTHER_LISTS_SECONDS):
            await self.changed.until(lambda: not untried)

    async def _replace_if_in_doubt(self, connection: Connection) -> None:
        """Only a new connection is sure to have no cancelled call still running."""
        await connection.wait_question_withheld()
        await self._emptied.until(lambda: not self.open_requests)
        # No await since the test, so no request can be on its way.
        self.connection = None
        log.warning(
            "%s is being restarted: a cancelled call may still be running, and its "
            "questions could not be told from another client's",
            self.name,
        )
        raise _Replace("It is being restarted.")

    async def _replace_if_frozen(self, connection: Connection) -> None:
        """Pings only when idle or after a failed call: a busy server may not answer."""
        # Such a URL holds nothing of ours, and its lists are polled anyway.
        is_stateless_url = connection.revision.stateless and self.remote.url is not None
        self._suspected = anyio.Event()
        while True:
            with anyio.move_on_after(PING_EVERY_SECONDS):
                await self._suspected.wait()
            if not self._suspected.is_set():
                if self.open_requests:
                    continue
                if is_stateless_url and not self._is_logged_as_down:
                    continue
            if not await self._answers_ping(connection):
                break
            self._suspected = anyio.Event()
        reason = f"It was silent for {SILENCE_SECONDS:g} s after a ping."
        self.connection = None
        self._log_down(ConnectionFailed(reason))
        connection.transport.kill()
        raise _Replace(reason)

    async def _answers_ping(self, connection: Connection) -> bool:
        """Anything counts: an error, the reply to a call, or a notification."""
        method = "server/discover" if connection.revision.stateless else "ping"
        before = self._replies, connection.heard
        try:
            with suppress(RPCError):
                await connection.request(method, timeout=SILENCE_SECONDS)
        except TimedOut:
            return (self._replies, connection.heard) != before
        except ConnectionFailed as error:
            # At a URL each call is still tried. A child's death is noticed elsewhere.
            is_out_of_reach = error.retryable or (error.status or 0) > 501
            is_out_of_reach |= isinstance(error, TLSRefused)
            if self.remote.url is not None and is_out_of_reach:
                self._log_down(error)
            return True
        if self._is_logged_as_down:
            self._log_back()
        return True

    def _go_up(self, connection: Connection) -> None:
        self.connection, self.is_down = connection, False
        self.upstream.restarts += self._has_been_up
        self._has_been_up = True
        self.last_used = time.monotonic()
        if self._is_logged_as_down:
            self._log_back()
        else:
            log.info("%s is connected, on %s", self.name, connection.revision.version)
        self.announce_change()

    def _go_down(self, error: BaseException) -> None:
        self.is_down = True
        self._log_down(error)
        self.announce_change()

    def note_trouble(self, error: BaseException) -> None:
        """Keep the reason that callers are told."""
        self.trouble = self.upstream.last_error = self._in_words(error)

    def _in_words(self, error: BaseException) -> str:
        if not isinstance(error, Error):  # Such as what a user's auth= raised.
            return "The gateway's log has the cause."
        words = reason(error)
        if self.needs_a_person(error):
            words += " Restart the gateway to sign in again."
        elif self.key and self.may_have_wrong_account:
            if (page := self.key.terms[0].page) not in words:
                words += f" The user can open {page} to replace what they connected."
        elif self._is_a_failed_copy():
            words += (
                " Each principal has a copy of this server, and another is running. "
                "If only one can run, mount it with shared=True."
            )
        return words

    def _is_a_failed_copy(self) -> bool:
        if self.upstream.depends_on_caller or self.lists.states["tool"].was_fetched:
            return False
        others = self.upstream.pool.values()
        return any(one is not self and one.connection for one in others)

    def needs_a_person(self, error: BaseException) -> bool:
        """Whether every further attempt would open another browser window."""
        if not isinstance(error, SignInFailed):
            return False
        from arbormcp._client.oauth.browser import BrowserLogin

        auth = self.remote.auth
        return isinstance(auth, BrowserLogin) and auth._has_troubled_user

    def _log_down(self, error: BaseException) -> None:
        """Once for each outage, however many attempts fail."""
        self.note_trouble(error)
        if self._is_logged_as_down:
            return
        self._is_logged_as_down = True
        if self.needs_a_person(error):
            log.error("%s is down. %s", self.name, self.trouble)
        elif isinstance(error, Error):
            words = "\n".join([self.trouble, *getattr(error, "__notes__", ())])
            log.warning("%s is down, and will be tried again. %s", self.name, words)
        else:
            log.error("%s is down, and will be tried again", self.name, exc_info=error)

    def _log_back(self) -> None:
        self._is_logged_as_down = False
        log.warning("%s is back", self.name)


def is_known_person(call: Call) -> bool:
    return is_one_person(call.peer.owner)


def _caller_digest(call: Call) -> str:
    """Of the principal and, if that is a gateway too, of the caller that it names."""
    if call.meta.caller is None:
        return _principal_digest(call.peer.owner)
    return digest([call.peer.owner, call.meta.caller])


@lru_cache(maxsize=1024)
def _principal_digest(owner: str) -> str:
    return digest([owner, None])


def identity_of(call: Call) -> tuple[str, str | None]:
    """The user and the client, by which a message that names no call is routed."""
    peer = call.peer
    client = peer.key
    if is_known_person(call):
        user, client = f"principal {peer.owner}", client or peer.owner
    else:
        # Any client may be another person, and a request with no session any client.
        user = client or f"request {next(_request_numbers)}"
    if client is not None and call.meta.caller is not None:
        client = digest([client, call.meta.caller])  # It is a gateway, with many.
    return user, client


def _without_approval_page(remote: Remote) -> Remote:
    """A child of ours would put a caller's question to whoever is at this machine."""
    if remote.url is None:
        remote = copy(remote)
        remote.env = remote.env | {"MCP_APPROVAL_PAGE": "false"}
    return remote


async def _refuse_question(method: str, params: Json) -> Json:
    """Answers a question that belongs to no call, or whose owner is in doubt."""
    if method == "roots/list":  # Many servers ask as soon as they have started.
        raise RPCError(INVALID_REQUEST, "A gateway has no roots of its own.")
    raise RPCError(
        INVALID_REQUEST,
        "The gateway cannot tell whom to ask: no call is open, or several clients "
        "have one, or another client's cancelled call may still be running. Give each "
        "client a key of its own, or set concurrency to 1.",
    )


def _path_or_class(value: object) -> str:
    if isinstance(value, os.PathLike):
        return str(value)
    return type(value).__name__


def reason(error: BaseException) -> str:
    """An error as one short sentence with no secret in it."""
    text = str(redact(str(error)))[:500].strip()
    return text.removesuffix(".") + "."
