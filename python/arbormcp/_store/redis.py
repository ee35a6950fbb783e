"""The store on Redis or Valkey: one connection for commands, and one for broadcasts."""

import logging
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import parse_qs, quote, unquote, urlsplit

import anyio
from anyio.abc import TaskGroup

from arbormcp._log.logger import get_logger
from arbormcp._log.redaction import add_secret, redact
from arbormcp._wire.errors import UNAVAILABLE, Refusal, StartupError, missing_extra

from .store import FORMAT

try:
    from coredis import BaseConnection, ConnectionPool
    from coredis.exceptions import (
        AuthenticationError,
        AuthorizationError,
        ReadOnlyError,
        RedisError,
    )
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

log = get_logger("arbormcp.store")
# It would log a traceback for each attempt to reach a frozen server. The outage is logged here, once.
logging.getLogger("coredis").addFilter(
    lambda record: "Connection attempt failed" not in str(record.msg)
)


class RedisStore:
    shared = True

    def __init__(self, url: str, server_name: str) -> None:
        # The pool only reads the URL. It would reconnect unseen, and a gap has to be followed by a resync.
        self._target = _parse(url)
        self._prefix = f"arbormcp:{quote(server_name, safe='')}:"
        # Channels, unlike keys, are common to all of a server's databases.
        self._channel = (
            f"{self._prefix}events:{self._target.connection_kwargs.get('db') or 0}"
        )
        self._commands: BaseConnection | None = None
        self._turns = anyio.Semaphore(MAX_PIPELINED, fast_acquire=True)
        self._problem: BaseException | None = None

    @asynccontextmanager
    async def connected(
        self, receive: Callable[[bytes], None], resync: Callable[[], Awaitable[None]]
    ) -> AsyncIterator[None]:
        """An outage does not stop start-up, since plain calls need no store. Refused credentials do."""
        tried = anyio.Event()
        async with anyio.create_task_group() as group:
            group.start_soon(self._stay_connected, receive, resync, tried)
            await tried.wait()
            if isinstance(self._problem, AuthenticationError | AuthorizationError):
                raise StartupError(
                    f"The credentials in MCP_STORE_URL were refused: {_reason(self._problem)}"
                )
            yield
            group.cancel_scope.cancel()

    def check(self) -> None:
        if self._commands is None:
            raise _unavailable("is out of reach")

    async def publish(self, message: bytes) -> None:
        await self._ask(b"PUBLISH", self._channel, message)

    async def put(self, key: str, value: bytes, ttl: float) -> None:
        await self._ask(b"SET", self._prefix + key, value, b"PX", _milliseconds(ttl))

    async def get(self, key: str) -> bytes | None:
        value: bytes | None = await self._ask(b"GET", self._prefix + key)
        return value

    async def scan(self, prefix: str) -> list[bytes]:
        values: list[bytes] = []
        cursor = b"0"
        while True:
            cursor, keys = await self._ask(
                b"SCAN", cursor, b"MATCH", f"{self._prefix}{prefix}*", b"COUNT", 1000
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

    async def _ask(self, command: bytes, *arguments: Any) -> Any:
        with anyio.move_on_after(TIMEOUT):
            async with self._turns:
                if (connection := self._commands) is None:
                    raise _unavailable("is out of reach")
                try:
                    return await connection.create_request(command, *arguments)
                except (RedisError, OSError) as error:
                    if isinstance(
                        error, ReadOnlyError
                    ):  # after a failover, the address leads elsewhere
                        connection.invalidate()
                    raise _unavailable(f"failed ({_reason(error)})") from None
        raise _unavailable(f"did not answer within {TIMEOUT:g} s")

    async def _stay_connected(
        self,
        receive: Callable[[bytes], None],
        resync: Callable[[], Awaitable[None]],
        tried: anyio.Event,
    ) -> None:
        while True:
            try:
                async with anyio.create_task_group() as group:
                    with anyio.fail_after(TIMEOUT):
                        commands, broadcasts = (
                            await self._open(group),
                            await self._open(group),
                        )
                        broadcasts.send_command(b"SUBSCRIBE", self._channel)
                        await anext(broadcasts.push_messages)
                    group.start_soon(_relay, broadcasts, receive)
                    self._commands = commands
                    await resync()
                    if self._problem is not None:
                        log.info("The store is back")
                    self._problem = None
                    tried.set()
            except* Exception as errors:
                if self._problem is None:
                    log.error(
                        "The store at %s (MCP_STORE_URL) is out of reach: %s. Plain calls go on",
                        self._target.location,
                        _reason(errors.exceptions[0]),
                    )
                self._problem = errors.exceptions[0]
            finally:
                self._commands = None
            tried.set()
            await anyio.sleep(RECONNECT_AFTER)

    async def _open(self, group: TaskGroup) -> BaseConnection:
        """A connection whose end, or silence, fails `group`."""
        target = self._target
        connection: BaseConnection = target.connection_class(
            target.location, **target.connection_kwargs
        )

        async def beat() -> None:
            while True:
                await anyio.sleep(HEARTBEAT)
                with anyio.fail_after(TIMEOUT):
                    await connection.create_request(b"PING")

        await group.start(connection.run)
        group.start_soon(beat)
        return connection


async def _relay(broadcasts: BaseConnection, receive: Callable[[bytes], None]) -> None:
    async for kind, *_, message in broadcasts.push_messages:
        if kind == b"message" and isinstance(message, bytes):
            receive(message)


def _parse(url: str) -> ConnectionPool[Any]:
    try:
        parts = urlsplit(url)
        options = parse_qs(parts.query)
        for password in (parts.password or "", *options.get("password", ())):
            add_secret(password)
            add_secret(unquote(password))
        well_formed = (
            parts.hostname
            and (parts.path.strip("/") or "0").isdecimal()
            and "@" not in parts.query
        )
        if parts.fragment or not (well_formed or parts.scheme == "unix"):
            raise ValueError
        if parts.scheme == "rediss" and options.get("ssl_cert_reqs") != ["none"]:
            # Left alone, coredis accepts a certificate for any name. An earlier value in the URL wins.
            url += f"{'&' if parts.query else '?'}ssl_check_hostname=true"
        return ConnectionPool.from_url(url, decode_components=True)
    except OSError as error:
        raise StartupError(
            f"Cannot load the TLS files that MCP_STORE_URL names: {error}"
        ) from None
    except (ValueError, KeyError):  # their text can quote part of the password
        raise StartupError(
            "MCP_STORE_URL must look like redis://user:password@host:6379/0, the password percent-encoded."
        ) from None


def _milliseconds(seconds: float) -> int:
    return math.ceil(min(seconds, 1e10) * 1000)


def _reason(error: BaseException) -> str:
    if isinstance(error, TimeoutError):
        return f"no answer within {TIMEOUT:g} s"
    return str(
        redact(str(error.__cause__ or "") or str(error) or type(error).__name__)
    ).rstrip(".")


def _unavailable(what: str) -> Refusal:
    return Refusal(
        UNAVAILABLE,
        f"The store (MCP_STORE_URL) {what}. Retry shortly.",
        {"retryAfter": 1},
    )
