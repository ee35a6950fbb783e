"""Real servers for each kind of store: Redis alone, under Sentinel, as a cluster."""

import subprocess
from contextlib import ExitStack, asynccontextmanager, contextmanager

from arbormcp._store.shared import shared_store
from tests.support import free_port, wait_until
from tests.support.fleet import Redis

LOGIN = ":hunter2%2Fwith%40signs@"
PERSISTENT = "--appendonly", "yes", "--appendfsync", "always"
REPLICATING = "--masterauth", Redis.password, "--repl-diskless-sync-delay", 0


def started(stack, directory, *options, kind=Redis):
    """A server in a folder of its own, which `stack` stops."""
    directory.mkdir()
    server = kind(directory)
    server.options = options
    server.start(*options)
    stack.callback(server.stop)
    return server


def has_replicas(server, count):
    return server.command("INFO", "replication").count("state=online") == count


def addresses(servers):
    return ",".join(f"127.0.0.1:{server.port}" for server in servers)


class Sentinel(Redis):
    def start(self, *lines):
        config = self.directory / "sentinel.conf"
        own = "bind 127.0.0.1", f"port {self.port}", f"requirepass {self.password}"
        config.write_text("\n".join([*own, *lines, ""]))
        self.process = subprocess.Popen(
            ["redis-server", config, "--sentinel"],
            cwd=self.directory,
            stdout=subprocess.DEVNULL,
        )
        wait_until(lambda: self.command("PING") == "PONG", "a sentinel to listen")


class Watched:
    """A primary and its replica, and a sentinel that can swap them."""

    def __init__(self, stack, directory, *options):
        options += REPLICATING
        first = started(stack, directory / "first", *options)
        following = "--replicaof", "127.0.0.1", first.port
        self.nodes = [first, started(stack, directory / "second", *options, *following)]
        self.options = options
        wait_until(lambda: has_replicas(first, 1), "the replica")
        # Writes reach it up to a second after it is online.
        first.command("SET", "probe", "sent")
        wait_until(lambda: self.nodes[1].command("GET", "probe") == "sent", "a write")
        first.command("DEL", "probe")
        self.sentinel = started(
            stack,
            directory / "sentinel",
            f"sentinel monitor main 127.0.0.1 {first.port} 1",
            f"sentinel auth-pass main {Redis.password}",
            kind=Sentinel,
        )
        # It then notices changes sooner, and takes a busy machine for no clock fault.
        haste = "INFO-PERIOD", "100", "PING-PERIOD", "100", "TILT-TRIGGER", "60000"
        self.sentinel.command("SENTINEL", "DEBUG", *haste)
        # Nothing listens at the first address, as when a sentinel is down.
        sentinels = f"127.0.0.1:{free_port()},{addresses([self.sentinel])}"
        self.url = f"redis+sentinel://{LOGIN}{sentinels}/main"

    def roles(self):
        """The primary and the replica, as the sentinel sees them."""
        answer = self.sentinel.command("SENTINEL", "GET-MASTER-ADDR-BY-NAME", "main")
        return sorted(self.nodes, key=lambda node: str(node.port) not in answer.split())

    def fail_over(self):
        """The old primary is left running, and takes itself for the primary still."""
        old, new = self.roles()
        command = "SENTINEL", "FAILOVER", "main"
        wait_until(lambda: self.sentinel.command(*command) == "OK", "a fit replica")
        wait_until(lambda: self.roles()[0] is new, "the failover")
        return old, new

    def follow(self, replica, primary):
        """The sentinel would do this too, but only after several seconds."""
        replica.command("REPLICAOF", "127.0.0.1", str(primary.port))
        wait_until(lambda: has_replicas(primary, 1), "the replica")


class Cluster:
    """Three primaries."""

    def __init__(self, stack, directory):
        self.stack, self.directory, self.nodes = stack, directory, []
        for first, last in (0, 5460), (5461, 10922), (10923, 16383):
            self.add_node("ADDSLOTS", *map(str, range(first, last + 1)))
        self.settle()
        self.url = f"redis+cluster://{LOGIN}{addresses(self.nodes)}"

    def add_node(self, *first_command):
        bus = free_port()
        options = "--cluster-enabled", "yes", "--cluster-port", bus, *REPLICATING
        node = started(self.stack, self.directory / str(len(self.nodes)), *options)
        node.id = node.command("CLUSTER", "MYID")
        node.command("CLUSTER", "SET-CONFIG-EPOCH", str(len(self.nodes) + 1))
        if first_command:
            node.command("CLUSTER", *first_command)
        for other in self.nodes:
            other.command("CLUSTER", "MEET", "127.0.0.1", str(node.port), str(bus))
        self.nodes.append(node)
        return node

    def settle(self):
        def agree():
            return all(
                "cluster_state:ok" in node.command("CLUSTER", "INFO")
                and all(
                    other.id in node.command("CLUSTER", "NODES") for other in self.nodes
                )
                for node in self.nodes
            )

        wait_until(agree, "the cluster to form")

    def owner_of(self, key):
        (owner,) = [
            node
            for node in self.nodes
            if not node.command("EXISTS", key).startswith("MOVED")
        ]
        return owner


@contextmanager
def store_url(kind, directory):
    """Gives `MCP_STORE_URL` for "sqlite", "redis", "sentinel" or "cluster"."""
    with ExitStack() as stack:
        if kind == "sqlite":
            yield f"sqlite:///{directory / 'store.db'}"
        elif kind == "redis":
            yield started(stack, directory / "redis").url
        else:
            yield {"sentinel": Watched, "cluster": Cluster}[kind](stack, directory).url


@asynccontextmanager
async def worker(url, name="s"):
    """A connected store, with the broadcasts that it `heard`, and its `resyncs`."""
    store = shared_store(url, name)
    store.heard, store.resyncs = [], 0

    async def resync():
        await store.scan("session:")  # as a server does, before it counts as connected
        store.resyncs += 1

    async with store.connected(store.heard.append, resync):
        yield store
