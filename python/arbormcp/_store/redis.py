"""The store on Redis or Valkey, alone, under Sentinel or as a cluster.

It holds one connection for commands to each primary, and one for broadcasts.
"""

import logging
import math
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, TypeVar
from urllib.parse import quote

import anyio
from anyio.abc import TaskGroup

from arbormcp._log.logger import get_logger
from arbormcp._log.redaction import redact
from arbormcp._wire.errors import UNAVAILABLE, Refusal, StartupError, missing_extra

from .redis_queue import RedisQueue
from .store import FORMAT, TIMEOUT, Receive, Resync, unavailable
from .work_queue import WorkQueue

try:
    from coredis import BaseConnection
    from coredis.exceptions import (
        AuthenticationError,
        AuthorizationError,
        ReadOnlyError,
        RedisError,
        ReplicationError,
    )

    from .redis_nodes import (
        Node,
        Primaries,
        ReadOnlyReplica,
        Unusable,
        first_error,
        keep_pinging,
    )
    from .redis_url import parse
except ImportError:
    raise StartupError(missing_extra("MCP_STORE_URL", "redis")) from None

T = TypeVar("T")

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
if redis.call('EXISTS', KEYS[1]) == 0 then return 0 end
if ARGV[1] ~= '' and redis.call('GETRANGE', KEYS[1], 0, #ARGV[1] - 1) ~= ARGV[1] then
    return 0
end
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


class RedisStore:
    """A `Store` whose keys and channel are named after the server."""

    shared = True

    def __init__(self, url: str, server_name: str) -> None:
        self._target = parse(url)
        self._address = str(self._target)
        self._prefix = f"arbormcp:{quote(server_name, safe='')}:"
        self._probe = f"{self._prefix}absent"  # See `Node.probe`.
        # Channels, unlike keys, are common to all of a server's databases.
        self._channel = f"{self._prefix}events:{self._target.database}"
        self._primaries: Primaries | None = None
        self._turns = anyio.Semaphore(MAX_PIPELINED, fast_acquire=True)
        self._problem: BaseException | None = None
        self._eviction_policy: str | None = None  # If it lets some node evict.
        self._may_forget = False  # Until that has been logged.

    @asynccontextmanager
    async def connected(self, receive: Receive, resync: Resync) -> AsyncIterator[None]:
        """An outage does not stop start-up, since plain calls need no store.

        Refused credentials and missing permissions do.
        """
        tried = anyio.Event()
        async with anyio.create_task_group() as group:
            group.start_soon(self._stay_connected, receive, resync, tried)
            await tried.wait()
            if isinstance(self._problem, Unusable):
                raise StartupError(f"MCP_STORE_URL cannot be used: {self._problem}.")
            if isinstance(self._problem, AuthenticationError | AuthorizationError):
                reason = _reason(self._problem)
                raise StartupError(
                    f"The credentials in MCP_STORE_URL were refused: {reason}"
                )
            yield
            group.cancel_scope.cancel()

    def check(self) -> None:
        self._reachable()

    def check_room(self) -> None:
        """A full Redis refuses the task's first record."""

    def check_lasting(self) -> None:
        """A cache is full as a rule. A restart is rare, and workers make up for it."""
        if self._eviction_policy is not None:
            raise Refusal(
                UNAVAILABLE,
                "Tools with durable= or once= need a store that evicts nothing, and "
                f"MCP_STORE_URL has the maxmemory-policy {self._eviction_policy}. Set "
                "it to noeviction.",
            )
        if self._may_forget:
            self._may_forget = False
            log.warning(
                "The store (MCP_STORE_URL) has no append-only file and no replica. If "
                "it crashes, it loses what no running worker knows of durable= and "
                "once= calls. Set appendonly yes"
            )

    def allow_eviction(self, key: str) -> None:
        """Records stay until they expire."""

    async def publish(self, message: bytes) -> None:
        home = self._reachable().home

        async def send(primaries: Primaries) -> None:
            await home.ask(b"PUBLISH", self._channel, message)
            # A node that a failover has just demoted takes a broadcast, and passes it
            # to nobody.
            await home.check_primary()

        try:
            await self._attempt(send)
        except Refusal:
            home.connection.invalidate()  # Reconnecting is what sends it again.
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
        return bool(await self._evaluate(key, _REPLACE_IF, *arguments))

    def work_queue(self, lease: float) -> WorkQueue:
        return RedisQueue(partial(self._evaluate, "queue"), lease)

    async def get(self, key: str) -> bytes | None:
        key = self._prefix + key
        value: bytes | None = await self._ask(key, b"GET", key)
        return value

    async def take(self, key: str) -> bytes | None:
        value: bytes | None = await self._evaluate(key, _TAKE)
        return value

    async def scan(self, prefix: str) -> list[bytes]:
        pattern = self._prefix + re.sub(r"[][*?\\]", r"\\\g<0>", prefix) + "*"
        found: dict[bytes, bytes | None] = {}  # SCAN may give a key twice.

        async def step(node: Node, cursor: Any, primaries: Primaries) -> Any:
            cursor, keys = await node.ask(
                b"SCAN", cursor, b"MATCH", pattern, b"COUNT", 1000
            )
            keys = [key for key in keys if not key.startswith(self._probe.encode())]
            found.update(await primaries.read_all(node, keys))
            return cursor

        for node in self._reachable().nodes:
            cursor = await self._attempt(partial(step, node, b"0"))
            while cursor != b"0":
                cursor = await self._attempt(partial(step, node, cursor))
        return [value for value in found.values() if value is not None]

    async def count(self, key: str, window: float) -> tuple[int, float]:
        count, left = await self._evaluate(
            key, _COUNT, _milliseconds(window), FORMAT, replicated=False
        )
        return count, left / 1000

    async def _set(self, key: str, value: bytes, ttl: float, *options: bytes) -> bool:
        key = self._prefix + key
        words = b"SET", key, value, b"PX", _milliseconds(ttl), *options
        return await self._ask(key, *words) is not None

    def _evaluate(
        self, key: str, script: str, *arguments: Any, replicated: bool = True
    ) -> Awaitable[Any]:
        key = self._prefix + key
        return self._ask(
            key, b"EVAL", script, 1, key, *arguments, replicated=replicated
        )

    def _ask(self, key: str, *words: Any, replicated: bool = True) -> Awaitable[Any]:
        return self._attempt(
            lambda primaries: primaries.ask(key, *words, replicated=replicated)
        )

    async def _attempt(self, commands: Callable[[Primaries], Awaitable[T]]) -> T:
        """Never repeats them, since one that got no answer may have been run."""
        with anyio.move_on_after(TIMEOUT):
            async with self._turns:
                primaries = self._reachable()
                try:
                    return await commands(primaries)
                except (ReadOnlyError, ReadOnlyReplica):
                    # After a failover, the address leads elsewhere.
                    primaries.home.connection.invalidate()
                    raise unavailable("is a read-only replica") from None
                except (anyio.ClosedResourceError, anyio.BrokenResourceError):
                    # coredis takes a connection for usable until it has fully closed.
                    raise unavailable("is out of reach") from None
                except (RedisError, OSError) as error:
                    raise unavailable(f"failed ({_reason(error)})") from None
        raise unavailable(f"did not answer within {TIMEOUT:g} s")

    def _reachable(self) -> Primaries:
        if self._primaries is not None:
            return self._primaries
        if isinstance(self._problem, ReadOnlyReplica):
            raise unavailable("is a read-only replica")
        raise unavailable("is out of reach")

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
                self._note_outage(first_error(errors))
            finally:
                self._primaries = None
            tried.set()
            await anyio.sleep(RECONNECT_AFTER)

    async def _connect(self, group: TaskGroup, receive: Receive) -> None:
        primaries = Primaries(self._target, self._probe, group)
        with anyio.fail_after(TIMEOUT):
            await primaries.connect()
            broadcasts = await primaries.open(primaries.home.connection.location)
            await self._subscribe(broadcasts)
            self._note_settings([await node.facts() for node in primaries.nodes])
        group.start_soon(_relay, broadcasts, receive)
        group.start_soon(keep_pinging, broadcasts)
        self._primaries = primaries

    def _note_settings(self, nodes: list[dict[str, str]]) -> None:
        """At each connection, since a failover may lead to a node with other ones."""
        self._may_forget = any(
            facts.get("aof_enabled") == facts.get("connected_slaves") == "0"
            for facts in nodes
        )
        policy = next(filter(None, map(_eviction_policy, nodes)), None)
        if policy not in (None, self._eviction_policy):
            log.warning(
                "The store (MCP_STORE_URL) has the maxmemory-policy %s, so when it is "
                "full it may evict tasks, their results and sign-ins. Set it to "
                "noeviction",
                policy,
            )
        self._eviction_policy = policy

    async def _subscribe(self, connection: BaseConnection) -> None:
        # Success comes as a push, and refusal as an ordinary reply. So the first reply
        # after this pair is either the refusal or the answer to the ping.
        connection.send_command(b"SUBSCRIBE", self._channel)
        try:
            await connection.create_request(b"PING")
        except AuthorizationError as error:
            raise Unusable(
                f"its user may not use the channel {self._channel} ({_reason(error)}). "
                f"Add to the user's ACL: &{self._prefix}* +subscribe +publish +ping"
            ) from None
        await anext(connection.push_messages)

    def _note_outage(self, problem: BaseException) -> None:
        if isinstance(problem, ReadOnlyReplica):
            if not isinstance(self._problem, ReadOnlyReplica):
                log.error(
                    "The store at %s (MCP_STORE_URL) is a read-only replica. Unless a "
                    "failover is under way, name the primary. Plain calls go on",
                    self._address,
                )
        elif self._problem is None:
            log.error(
                "The store at %s (MCP_STORE_URL) is out of reach: %s. "
                "Plain calls go on",
                self._address,
                _reason(problem),
            )
        self._problem = problem


async def _relay(broadcasts: BaseConnection, receive: Receive) -> None:
    async for kind, *_, message in broadcasts.push_messages:
        if kind == b"message" and isinstance(message, bytes):
            receive(message)


def _eviction_policy(facts: dict[str, str]) -> str | None:
    """Every record here has an expiry, so the `volatile-*` policies evict them too."""
    policy = facts.get("maxmemory_policy", "noeviction")
    return None if policy == "noeviction" or facts.get("maxmemory") == "0" else policy


def _milliseconds(seconds: float) -> int:
    return math.ceil(min(seconds, 1e10) * 1000)


def _reason(error: BaseException) -> str:
    if isinstance(error, TimeoutError):
        return f"no answer within {TIMEOUT:g} s"
    if isinstance(error, ReplicationError):
        return "its replicas did not confirm in time"
    text = str(error.__cause__ or "") or str(error) or type(error).__name__
    return str(redact(text)).rstrip(".")
