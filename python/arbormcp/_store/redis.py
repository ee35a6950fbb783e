"""The store on Redis or Valkey: one connection for commands, one for broadcasts."""

import logging
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import quote

import anyio
from anyio.abc import TaskGroup

from arbormcp._log.logger import get_logger
from arbormcp._log.redaction import redact
from arbormcp._wire.errors import UNAVAILABLE, Refusal, StartupError, missing_extra

from .store import FORMAT, Receive, Resync
from .work_queue import LocalQueue, WorkQueue

try:
    from coredis import BaseConnection
    from coredis.exceptions import (
        AuthenticationError,
        AuthorizationError,
        ReadOnlyError,
        RedisError,
        ResponseError,
    )

    from .redis_url import parse
except ImportError:
    raise StartupError(missing_extra("MCP_STORE_URL", "redis")) from None

TIMEOUT = 3.0
HEARTBEAT = 1.0
RECONNECT_AFTER = 0.5
MAX_PIPELINED = 64  # other callers wait their turn, within the time-out

_COUNT = """
local count = redis.call('HINCRBY', KEYS[1], 'count', 1)
if count == 1 then
    redis.call('HSET', KEYS[1], 'format', ARGV[2])
    redis.call('PEXPIRE', KEYS[1], ARGV[1])
end
return {count, redis.call('PTTL', KEYS[1])}
"""
# Redis 6.0 has no GETDEL.
_TAKE = """
local value = redis.call('GET', KEYS[1])
redis.call('DEL', KEYS[1])
return value
"""
_REPLACE_IF = """
if redis.call('GETRANGE', KEYS[1], 0, #ARGV[1] - 1) ~= ARGV[1] then return 0 end
if ARGV[3] then
    redis.call('SET', KEYS[1], ARGV[3], 'PX', ARGV[2])
else
    redis.call('DEL', KEYS[1])
end
return 1
"""

log = get_logger("arbormcp.store")
# It would log a traceback for each attempt to reach a frozen server. The outage is
# logged here, once.
logging.getLogger("coredis").addFilter(
    lambda record: "Connection attempt failed" not in str(record.msg)
)


class _ChannelForbidden(Exception):
    """The user's ACL lets it connect, but not hear the other workers."""


class RedisStore:
    """A `Store` whose keys and channel are named after the server."""

    shared = True

    def __init__(self, url: str, server_name: str) -> None:
        # The pool only reads the URL. It would reconnect unseen, and a gap has to be
        # followed by a resync.
        self._target = parse(url)
        self._prefix = f"arbormcp:{quote(server_name, safe='')}:"
        # Deleting it is a write that changes nothing, and that only a replica refuses.
        self._absent_key = f"{self._prefix}absent"
        # Channels, unlike keys, are common to all of a server's databases.
        database = self._target.connection_kwargs.get("db") or 0
        self._channel = f"{self._prefix}events:{database}"
        self._commands: BaseConnection | None = None
        self._turns = anyio.Semaphore(MAX_PIPELINED, fast_acquire=True)
        self._problem: BaseException | None = None
        self._policy_checked = False

    @asynccontextmanager
    async def connected(self, receive: Receive, resync: Resync) -> AsyncIterator[None]:
        """An outage does not stop start-up, since plain calls need no store.

        Refused credentials and missing permissions do.
        """
        tried = anyio.Event()
        async with anyio.create_task_group() as group:
            group.start_soon(self._stay_connected, receive, resync, tried)
            await tried.wait()
            if isinstance(self._problem, _ChannelForbidden):
                raise StartupError(f"MCP_STORE_URL cannot be used: {self._problem}.")
            if isinstance(self._problem, AuthenticationError | AuthorizationError):
                reason = _reason(self._problem)
                raise StartupError(
                    f"The credentials in MCP_STORE_URL were refused: {reason}"
                )
            yield
            group.cancel_scope.cancel()

    def check(self) -> None:
        if self._commands is None:
            raise _unavailable("is out of reach")

    def check_room(self) -> None:
        """A full Redis refuses the task's first record."""

    def allow_eviction(self, key: str) -> None:
        """Records stay until they expire."""

    async def publish(self, message: bytes) -> None:
        connection = self._commands
        try:
            await self._ask(b"PUBLISH", self._channel, message)
            # A node that a failover has just demoted takes a broadcast, and passes it
            # to nobody. Only a write shows that.
            await self._ask(b"DEL", self._absent_key)
        except Refusal:
            if connection is not None:  # Reconnecting is what sends it again.
                connection.invalidate()
            raise

    async def put(self, key: str, value: bytes, ttl: float) -> None:
        await self._set(key, value, ttl)

    async def add(self, key: str, value: bytes, ttl: float) -> bool:
        return await self._set(key, value, ttl, b"NX")

    async def replace(self, key: str, value: bytes, ttl: float) -> bool:
        return await self._set(key, value, ttl, b"XX")

    async def replace_if(
        self, key: str, prefix: bytes, value: bytes | None, ttl: float
    ) -> bool:
        arguments = [prefix, _milliseconds(ttl), *([] if value is None else [value])]
        key = self._prefix + key
        return bool(await self._ask(b"EVAL", _REPLACE_IF, 1, key, *arguments))

    def work_queue(self, lease: float) -> WorkQueue:
        """Other workers find a task only when a client asks them about it."""
        return LocalQueue(lease)

    async def get(self, key: str) -> bytes | None:
        value: bytes | None = await self._ask(b"GET", self._prefix + key)
        return value

    async def take(self, key: str) -> bytes | None:
        value: bytes | None = await self._ask(b"EVAL", _TAKE, 1, self._prefix + key)
        return value

    async def scan(self, prefix: str) -> list[bytes]:
        values: list[bytes] = []
        pattern = f"{self._prefix}{prefix}*"
        cursor = b"0"
        while True:
            cursor, keys = await self._ask(
                b"SCAN", cursor, b"MATCH", pattern, b"COUNT", 1000
            )
            if keys:
                values += filter(None, await self._ask(b"MGET", *keys))
            if cursor == b"0":
                return values

    async def count(self, key: str, window: float) -> tuple[int, float]:
        count, left = await self._ask(
            b"EVAL", _COUNT, 1, self._prefix + key, _milliseconds(window), FORMAT
        )
        return count, left / 1000

    async def _set(self, key: str, value: bytes, ttl: float, *options: bytes) -> bool:
        answer = await self._ask(
            b"SET", self._prefix + key, value, b"PX", _milliseconds(ttl), *options
        )
        return answer is not None

    async def _ask(self, command: bytes, *arguments: Any) -> Any:
        with anyio.move_on_after(TIMEOUT):
            async with self._turns:
                connection = self._commands
                if connection is None:
                    raise _unavailable("is out of reach")
                try:
                    return await connection.create_request(command, *arguments)
                except (RedisError, OSError) as error:
                    # After a failover, the address leads elsewhere.
                    if isinstance(error, ReadOnlyError):
                        connection.invalidate()
                    raise _unavailable(f"failed ({_reason(error)})") from None
        raise _unavailable(f"did not answer within {TIMEOUT:g} s")

    async def _stay_connected(
        self, receive: Receive, resync: Resync, tried: anyio.Event
    ) -> None:
        while True:
            try:
                async with anyio.create_task_group() as group:
                    await self._connect(group, receive)
                    await resync()
                    if self._problem is not None:
                        log.info("The store is back")
                    self._problem = None
                    tried.set()
            except* Exception as errors:
                self._note_outage(errors.exceptions[0])
            finally:
                self._commands = None
            tried.set()
            await anyio.sleep(RECONNECT_AFTER)

    async def _connect(self, group: TaskGroup, receive: Receive) -> None:
        with anyio.fail_after(TIMEOUT):
            commands = await self._open(group)
            broadcasts = await self._open(group)
            await self._subscribe(broadcasts)
            await self._check_primary(commands)
            if not self._policy_checked:
                await _warn_of_eviction(commands)
                self._policy_checked = True
        group.start_soon(_relay, broadcasts, receive)
        self._commands = commands

    async def _check_primary(self, connection: BaseConnection) -> None:
        """After a failover the address leads to another node, so we must reconnect."""
        try:
            await connection.create_request(b"DEL", self._absent_key)
        except ReadOnlyError:
            raise ConnectionError("it is a read-only replica") from None
        except (ResponseError, AuthorizationError) as error:
            log.debug("Cannot tell whether the store is a replica: %s", _reason(error))

    async def _subscribe(self, connection: BaseConnection) -> None:
        # Success comes as a push, and refusal as an ordinary reply. So the first reply
        # after this pair is either the refusal or the answer to the ping.
        connection.send_command(b"SUBSCRIBE", self._channel)
        try:
            await connection.create_request(b"PING")
        except AuthorizationError as error:
            raise _ChannelForbidden(
                f"its user may not use the channel {self._channel} ({_reason(error)}). "
                f"Add to the user's ACL: &{self._prefix}* +subscribe +publish +ping"
            ) from None
        await anext(connection.push_messages)

    def _note_outage(self, problem: BaseException) -> None:
        if self._problem is None:
            log.error(
                "The store at %s (MCP_STORE_URL) is out of reach: %s. "
                "Plain calls go on",
                self._target.location,
                _reason(problem),
            )
        self._problem = problem

    async def _open(self, group: TaskGroup) -> BaseConnection:
        """A connection whose end, silence or demotion to a replica fails `group`."""
        target = self._target
        connection: BaseConnection = target.connection_class(
            target.location, **target.connection_kwargs
        )

        async def beat() -> None:
            while True:
                await anyio.sleep(HEARTBEAT)
                with anyio.fail_after(TIMEOUT):
                    await connection.create_request(b"PING")
                    await self._check_primary(connection)

        await group.start(connection.run)
        group.start_soon(beat)
        return connection


async def _relay(broadcasts: BaseConnection, receive: Receive) -> None:
    async for kind, *_, message in broadcasts.push_messages:
        if kind == b"message" and isinstance(message, bytes):
            receive(message)


async def _warn_of_eviction(connection: BaseConnection) -> None:
    """Every record here has an expiry, so the `volatile-*` policies evict them too."""
    try:
        # Hosted services turn CONFIG off, and leave INFO on.
        report: Any = await connection.create_request(b"INFO", b"memory", decode=True)
    except ResponseError as error:
        log.debug("Cannot read the store's eviction policy: %s", _reason(error))
        return
    facts = dict(line.split(":", 1) for line in report.splitlines() if ":" in line)
    policy = facts.get("maxmemory_policy", "noeviction")
    if policy != "noeviction" and facts.get("maxmemory") != "0":
        log.warning(
            "The store (MCP_STORE_URL) has the maxmemory-policy %s, so when it is full "
            "it may evict tasks, their results and sign-ins. Set it to noeviction",
            policy,
        )


def _milliseconds(seconds: float) -> int:
    return math.ceil(min(seconds, 1e10) * 1000)


def _reason(error: BaseException) -> str:
    if isinstance(error, TimeoutError):
        return f"no answer within {TIMEOUT:g} s"
    text = str(error.__cause__ or "") or str(error) or type(error).__name__
    return str(redact(text)).rstrip(".")


def _unavailable(what: str) -> Refusal:
    message = f"The store (MCP_STORE_URL) {what}. Retry shortly."
    return Refusal(UNAVAILABLE, message, {"retryAfter": 1})
