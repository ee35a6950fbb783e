"""Finds Redis's primaries, and holds a connection to each. Needs the redis extra.

coredis's `Sentinel` and `RedisCluster` clients say where the primaries are. Commands
then go over connections that are held here, since those clients reconnect unseen. A
gap has to be followed by a resync, and WAIT has to follow a write on its connection.
"""

import itertools
import random
from binascii import crc_hqx
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager, suppress
from typing import Any

import anyio
from anyio.abc import TaskGroup, TaskStatus
from coredis import BaseConnection, RedisCluster, Sentinel
from coredis.connection import Location, TCPLocation
from coredis.exceptions import (
    AskError,
    ClusterDownError,
    MovedError,
    PrimaryNotFoundError,
    ReadOnlyError,
    ReplicationError,
    ResponseError,
)

from arbormcp._log.logger import get_logger

from .redis_url import Target
from .store import TIMEOUT

HEARTBEAT = 1.0
# For one sentinel or one seed of a cluster, after which the next is asked.
DISCOVERY_TIMEOUT = 1.0
REPLICATION_TIMEOUT_MS = 1000
# Replicas report each second. One that has been silent for longer is not waited for.
MAX_REPLICA_LAG = 2
MAX_REDIRECTIONS = 3
SLOTS = 16384

log = get_logger("arbormcp.store")


class Unusable(Exception):
    """`MCP_STORE_URL` is wrong in a way that waiting will not mend."""


class ReadOnlyReplica(ConnectionError):
    """The address leads to a replica, by mistake or since a failover."""

    def __init__(self) -> None:
        super().__init__("it is a read-only replica")


class Node:
    """The connection for commands to one primary."""

    def __init__(self, connection: BaseConnection) -> None:
        self.connection = connection
        # A key of this node that holds nothing, for writes that only test the node.
        # A node of a cluster that is being given its first slot has none.
        self.probe: str | None = None
        self._replicas = 0  # how many must have a write before it counts as done
        self._can_wait = True
        self._sent = 0
        self._last_wait: tuple[int, Awaitable[Any]] | None = None  # after which command

    async def ask(self, *words: Any, replicated: bool = False) -> Any:
        """With `replicated`, no failover can undo what the command wrote or read."""
        self._sent += 1
        position = self._sent
        answer = await self.connection.create_request(*words)
        if replicated and self._replicas:
            await self._wait_for_replicas(position)
        return answer

    async def check_primary(self) -> None:
        """Raise if the node is a replica. Only a write shows that."""
        if self.probe is None:
            return
        try:
            await self.ask(b"DEL", self.probe)
        except ReadOnlyError:
            raise ReadOnlyReplica from None
        except (MovedError, ClusterDownError):
            raise
        except ResponseError as error:
            log.debug("Cannot tell whether the store is a replica: %s", error)

    async def facts(self, section: bytes = b"default") -> dict[str, str]:
        """A section of INFO, which hosted services leave on, unlike CONFIG."""
        try:
            report = (await self.ask(b"INFO", section)).decode()
        except ResponseError as error:
            log.debug("Cannot read the store's INFO: %s", error)
            return {}
        return dict(line.split(":", 1) for line in report.splitlines() if ":" in line)

    async def count_replicas(self) -> None:
        facts = await self.facts(b"replication")
        if not self._can_wait:
            return
        # Present under min-replicas-to-write. A primary that has then lost its replicas
        # may have been replaced, so it must not count as having all of none.
        if "min_slaves_good_slaves" in facts:
            self._replicas = max(1, int(facts["min_slaves_good_slaves"]))
            return
        replicas = [
            dict(pair.partition("=")[::2] for pair in text.split(","))
            for text in facts.values()
            if "state=online" in text
        ]
        self._replicas = sum(
            int(replica.get("lag", 0)) <= MAX_REPLICA_LAG for replica in replicas
        )

    async def _wait_for_replicas(self, position: int) -> None:
        """One WAIT serves all commands that were sent before it."""
        if self._last_wait is None or self._last_wait[0] < position:
            request = self.connection.create_request
            if self.probe is not None:
                # WAIT covers the stream of writes up to this connection's last. So this
                # one makes it cover what others wrote, and we may have just read.
                request(b"SET", self.probe, b"", b"PX", 1000)
            wait = request(b"WAIT", self._replicas, REPLICATION_TIMEOUT_MS)
            self._last_wait = self._sent, wait
        try:
            confirmed: Any = await self._last_wait[1]
        except ResponseError as error:
            await self.check_primary()  # A demotion ends a WAIT with an error too.
            if self._can_wait and not str(error).startswith("UNBLOCKED"):
                self._can_wait, self._replicas = False, 0
                log.warning(
                    "The store (MCP_STORE_URL) has replicas but refuses WAIT (%s), so "
                    "a failover may lose its latest writes",
                    error,
                )
            if self._can_wait:
                raise
            return
        if confirmed < self._replicas:
            await self.count_replicas()  # One may have left since they were counted.
        if confirmed < self._replicas:
            raise ReplicationError(b"WAIT", self._replicas, REPLICATION_TIMEOUT_MS)


class Primaries:
    """One unbroken spell of contact with Redis.

    Whatever may have lost a write or a broadcast fails `group`: the end or silence of a
    connection, a node's demotion, or sentinels that name another primary.
    """

    # Every worker publishes and subscribes at this node, also in a cluster, so that a
    # broadcast cannot be lost between nodes.
    home: Node

    def __init__(self, target: Target, probe: str, group: TaskGroup) -> None:
        self._target = target
        self._probe = probe
        self._group = group
        self._nodes: dict[Location, Node] = {}
        self._slots: list[Node] = []  # In a cluster, the primary of each slot.
        self._joining = anyio.Lock()

    @property
    def nodes(self) -> list[Node]:
        return list(self._nodes.values())

    def node_for(self, key: str) -> Node:
        return self._slots[_slot(key)] if self._slots else self.home

    async def connect(self) -> None:
        target = self._target
        if target.service is not None:
            location = await self._group.start(self._follow_sentinels, target.service)
            self.home = await self._join(location)
        elif target.seeds:
            await self._join_cluster()
        else:
            assert target.pool.location is not None
            await self._join_address(target.pool.location)
        self.home.probe = self._probe
        for node in self.nodes:
            await node.check_primary()

    async def ask(self, key: str, *words: Any, replicated: bool) -> Any:
        """Send a command to the primary of `key`, wherever a cluster has moved it."""
        node, is_migrating = self.node_for(key), False
        for _ in range(MAX_REDIRECTIONS):
            try:
                if is_migrating:  # Nothing is awaited between this and the command.
                    node.connection.create_request(b"ASKING")
                return await node.ask(*words, replicated=replicated)
            except AskError as redirection:  # The command was not run.
                host = redirection.host or _host_of(node)
                node = await self._join(TCPLocation(host, redirection.port))
                is_migrating = not isinstance(redirection, MovedError)
                if not is_migrating:
                    self._slots[redirection.slot_id] = node
                    node.probe = node.probe or self._probe_for(node)
        raise ConnectionError("the cluster keeps redirecting")

    async def read_all(self, node: Node, keys: list[bytes]) -> dict[bytes, Any]:
        """The values of keys that `node` has listed, or None where no string is."""
        if not keys:
            return {}
        if not self._slots:
            return dict(zip(keys, await node.ask(b"MGET", *keys), strict=True))
        # MGET cannot cross slots. These all go out before the first answer is read.
        reads = {key: node.connection.create_request(b"MGET", key) for key in keys}
        values = {}
        for key, read in reads.items():
            try:
                answer: Any = await read
            except AskError:  # It has just moved to another node.
                answer = await self.ask(key.decode(), b"MGET", key, replicated=False)
            values[key] = answer[0]
        return values

    async def open(self, location: Location) -> BaseConnection:
        """A further connection, whose end fails the group."""
        if self._group.cancel_scope.cancel_called:  # since a command was redirected
            raise ConnectionError("the connection was lost")
        connection: BaseConnection = self._target.pool.connection_class(
            location, **self._target.options
        )
        await self._group.start(_hold, connection)
        return connection

    async def _join(self, location: Location) -> Node:
        async with self._joining:
            if location not in self._nodes:
                node = Node(await self.open(location))
                await node.count_replicas()
                self._nodes[location] = node
                self._group.start_soon(_watch, node)
        return self._nodes[location]

    async def _join_address(self, location: Location) -> None:
        """A plain URL may name a node of a cluster, as hosted services' do."""
        try:
            self.home = await self._join(location)
        except ResponseError as error:
            if "cluster mode" in str(error):
                raise _no_databases() from None
            raise
        mode = (await self.home.ask(b"HELLO", 3)).get(b"mode")
        if mode == b"sentinel":
            raise Unusable(
                f"{location} is a sentinel. Write redis+sentinel://{location}/SERVICE"
            )
        if mode == b"cluster" and isinstance(location, TCPLocation):
            self._target.seeds = [location]
            await self._join_cluster()

    async def _join_cluster(self) -> None:
        target = self._target
        if target.database:
            raise _no_databases()
        cluster: RedisCluster[bytes] = RedisCluster(
            startup_nodes=_shuffled(target.seeds),
            skip_full_coverage_check=True,  # It needs CONFIG, which hosts turn off.
            **self._discovery_options("username", "password"),
        )
        async with cluster:
            layout = cluster.connection_pool.cluster_layout
        # Any node can give the layout later, when those of the URL are gone.
        known = [TCPLocation(node.host, node.port) for node in layout.nodes]
        target.seeds = list({*target.seeds, *known})
        primaries = {
            (node.host, node.port): await self._join(TCPLocation(node.host, node.port))
            for node in layout.primaries
        }
        owners = map(layout.node_for_slot, range(SLOTS))
        self._slots = [primaries[owner.host, owner.port] for owner in owners]
        self.home = self.node_for(self._probe)
        for node in primaries.values():
            node.probe = self._probe_for(node)

    def _probe_for(self, node: Node) -> str:
        """The node must have a slot."""
        keys = (f"{self._probe}:{number}" for number in itertools.count())
        return next(key for key in keys if self.node_for(key) is node)

    async def _follow_sentinels(
        self, service: str, task_status: TaskStatus[TCPLocation]
    ) -> None:
        """A primary that has been replaced goes on taking writes, until it is told."""
        options = self._discovery_options() | self._target.sentinel_login
        async with _sentinels(_shuffled(self._target.seeds), options) as sentinels:
            primary = await sentinels.discover_primary(service)
            task_status.started(TCPLocation(*primary))
            while True:
                await anyio.sleep(HEARTBEAT)
                with suppress(PrimaryNotFoundError):  # Redis can do without them.
                    if await sentinels.discover_primary(service) != primary:
                        raise ConnectionError("the sentinels name another primary")

    def _discovery_options(self, *names: str) -> dict[str, Any]:
        options = self._target.options
        return {
            "connect_timeout": DISCOVERY_TIMEOUT,
            "stream_timeout": DISCOVERY_TIMEOUT,
            **{name: options.get(name) for name in ("ssl_context", *names)},
        }


@asynccontextmanager
async def _sentinels(
    seeds: list[TCPLocation], options: dict[str, Any]
) -> AsyncIterator[Sentinel[bytes]]:
    """coredis's task groups would wrap an error once for each sentinel."""
    try:
        async with Sentinel(seeds, sentinel_kwargs=options) as sentinels:
            yield sentinels
    except ExceptionGroup as errors:
        raise first_error(errors) from None


def first_error(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


async def _hold(connection: BaseConnection, task_status: TaskStatus[None]) -> None:
    await connection.run(task_status=task_status)
    raise ConnectionError("the connection was lost")


async def keep_pinging(connection: BaseConnection) -> None:
    """Raises once the server has fallen silent."""
    while True:
        await anyio.sleep(HEARTBEAT)
        with anyio.fail_after(TIMEOUT):
            await connection.create_request(b"PING")


async def _watch(node: Node) -> None:
    while True:
        await anyio.sleep(HEARTBEAT)
        with anyio.fail_after(TIMEOUT):
            await node.ask(b"PING")
            await node.check_primary()
            await node.count_replicas()


def _slot(key: str) -> int:
    """The cluster specification's hash: of the key's {hash tag}, if it has one."""
    tag, closed, _ = key.partition("{")[2].partition("}")
    return crc_hqx((tag if tag and closed else key).encode(), 0) % SLOTS


def _host_of(node: Node) -> str:
    assert isinstance(node.connection.location, TCPLocation)
    return node.connection.location.host


def _shuffled(seeds: list[TCPLocation]) -> list[TCPLocation]:
    """So that frozen ones cannot use up the time of every attempt."""
    return random.sample(seeds, len(seeds))


def _no_databases() -> Unusable:
    return Unusable("a cluster has only database 0, so leave out the number")
