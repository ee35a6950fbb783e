"""Redis under Sentinel and as a cluster: failovers, moving slots and wrong URLs."""

import re
import signal
from contextlib import ExitStack, suppress

import anyio
import pytest

from arbormcp import RPCError, Server, StartupError
from tests.support import PATIENCE, suspend, until, wait_until
from tests.support.fleet import posix_only
from tests.support.stores import (
    LOGIN,
    Cluster,
    Watched,
    addresses,
    has_replicas,
    worker,
)

pytestmark = [pytest.mark.anyio, posix_only]


@pytest.fixture
def watched(tmp_path):
    with ExitStack() as stack:
        yield Watched(stack, tmp_path)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with ExitStack() as stack:
        yield Cluster(stack, tmp_path_factory.mktemp("cluster"))


async def patiently(operation, *arguments):
    with anyio.fail_after(PATIENCE):
        while True:
            with suppress(RPCError):
                return await operation(*arguments)
            await anyio.sleep(0.05)


def pings_of(redis):
    report = redis.command("INFO", "commandstats")
    return int(re.search(r"cmdstat_ping:calls=(\d+)", report)[1])


async def test_workers_follow_the_sentinel_from_a_primary_that_still_runs(watched):
    async with worker(watched.url) as one, worker(watched.url) as other:
        await patiently(one.put, "k", b"before", 60)
        _, new = await anyio.to_thread.run_sync(watched.fail_over)
        await until(lambda: one.resyncs > 1 and other.resyncs > 1)
        assert await patiently(other.get, "k") == b"before"
        await patiently(one.put, "k", b"after", 60)
        assert new.command("GET", "arbormcp:s:k") == "after"
        await patiently(one.publish, b"news")
        await until(lambda: b"news" in other.heard)
        watched.sentinel.stop()  # Redis is still there.
        resyncs = one.resyncs
        # Each heartbeat, at which a worker also asks the sentinel, pings twice.
        two_heartbeats_each = pings_of(new) + 8
        await until(lambda: pings_of(new) >= two_heartbeats_each)
        assert (await one.get("k"), one.resyncs) == (b"after", resyncs)


async def test_nothing_is_confirmed_or_shown_that_a_failover_could_undo(watched):
    primary, replica = watched.roles()
    primary.command("CONFIG", "SET", "min-replicas-to-write", "1")
    async with worker(watched.url) as writer, worker(watched.url) as reader:
        await patiently(writer.put, "k", b"safe", 60)
        assert replica.command("GET", "arbormcp:s:k") == "safe"
        suspend(replica.process.pid)
        with pytest.raises(RPCError, match="replicas did not confirm"):
            await writer.put("k", b"unsafe", 60)
        with pytest.raises(RPCError, match="replicas did not confirm"):
            await reader.get("k")
        replica.process.send_signal(signal.SIGCONT)
        assert await patiently(reader.get, "k") == b"unsafe"


async def test_a_primary_goes_on_without_a_replica_that_it_does_not_require(watched):
    async with worker(watched.url) as store:
        watched.roles()[1].stop()
        await patiently(store.put, "k", b"alone", 60)
        assert await store.get("k") == b"alone"


async def test_a_store_that_refuses_wait_gets_a_warning(watched, caplog):
    watched.roles()[0].command("ACL", "SETUSER", "default", "-wait")
    async with worker(watched.url) as store:
        for _ in range(2):
            await store.put("k", b"v", 60)
    assert caplog.text.count("a failover may lose") == 1


async def test_wrong_addresses_are_named(watched, caplog):
    replica, sentinel = watched.roles()[1], watched.sentinel
    async with worker(replica.url) as store:
        with pytest.raises(RPCError, match="is a read-only replica"):
            await store.get("k")
    assert "is a read-only replica" in caplog.text
    async with worker(watched.url.replace("/main", "/mian")):
        assert "'mian'" in caplog.text
    for url, cause in [
        (sentinel.url, r"is a sentinel. Write redis\+sentinel://"),
        (f"{watched.url}?sentinel_password=wrong-sesame", "credentials"),
        (watched.url.removesuffix("/main"), "must look like .*/service"),
        (watched.url.replace("%2F", "/"), "must look like"),
    ]:
        with pytest.raises(StartupError, match=cause) as raised:
            async with Server("s", store_url=url).running():
                pass
        assert "hunter2" not in str(raised.value) + caplog.text
        assert "sesame" not in str(raised.value) + caplog.text


async def test_one_plain_address_finds_the_whole_cluster(cluster):
    # A key is where any client of the cluster would put it.
    for number in range(12):
        key = f"arbormcp:plain:k{number}"
        cluster.owner_of(key).command("SET", key, "old")
    assert all(node.command("DBSIZE") != "0" for node in cluster.nodes)
    async with worker(cluster.nodes[0].url, "plain") as store:
        assert await store.scan("k") == [b"old"] * 12
    for url in cluster.url, cluster.nodes[0].url:
        with pytest.raises(StartupError, match="only database 0"):
            async with Server("s", store_url=f"{url}/3").running():
                pass


async def test_a_slot_moves_without_a_refusal(cluster, anyio_backend):
    moved, fresh = f"{{{anyio_backend}}}1", f"{{{anyio_backend}}}2"
    key = f"arbormcp:s:{moved}"
    source = cluster.owner_of(key)
    target = next(node for node in cluster.nodes if node is not source)
    slot = source.command("CLUSTER", "KEYSLOT", key)
    async with worker(cluster.url) as store:
        await store.put(moved, b"1", 60)
        target.command("CLUSTER", "SETSLOT", slot, "IMPORTING", source.id)
        source.command("CLUSTER", "SETSLOT", slot, "MIGRATING", target.id)
        assert await store.add(fresh, b"1", 60)
        there = "127.0.0.1", str(target.port), key, "0", "5000"
        assert source.command("MIGRATE", *there, "AUTH", target.password) == "OK"
        assert await store.replace_if(moved, b"1", b"2", 60)
        for node in target, *cluster.nodes:
            node.command("CLUSTER", "SETSLOT", slot, "NODE", target.id)
        assert [await store.get(moved), await store.get(fresh)] == [b"2", b"1"]


async def test_a_cluster_fails_over_and_loses_the_only_address_given(tmp_path):
    with ExitStack() as stack:
        cluster = Cluster(stack, tmp_path)
        old, new = cluster.owner_of("arbormcp:s:absent"), cluster.add_node()
        cluster.settle()
        assert new.command("CLUSTER", "REPLICATE", old.id) == "OK"
        wait_until(lambda: has_replicas(old, 1))
        url = f"redis+cluster://{LOGIN}{addresses([old])}"
        async with worker(url) as one, worker(cluster.url) as other:
            for number in range(20):
                # On a busy machine, the first attempt to connect may run out of time.
                await patiently(one.put, f"k{number}", b"kept", 60)
            await patiently(other.get, "k0")
            before = one.resyncs, other.resyncs
            old.stop()
            new.command("CLUSTER", "FAILOVER", "TAKEOVER")
            await until(lambda: one.resyncs > before[0] and other.resyncs > before[1])
            assert await patiently(one.scan, "k") == [b"kept"] * 20
            await patiently(one.publish, b"news")
            await until(lambda: b"news" in other.heard)
