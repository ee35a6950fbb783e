"""The Redis store by itself, and the formats that later releases must go on reading."""

import signal

import anyio
import pytest

from arbormcp import RPCError, Server, StartupError
from arbormcp._store.broadcasts import Broadcasts
from arbormcp._store.lock import locked
from arbormcp._store.redis import RedisStore
from arbormcp._store.store import LocalStore, unavailable
from tests.support import (
    PATIENCE,
    Child,
    call,
    events,
    free_port,
    legacy,
    request,
    serving_http,
    suspend,
    text_of,
    until,
    wait_until,
)
from tests.support.fleet import (
    SERVER,
    STATE_KEY,
    TASKS,
    about_task,
    accept,
    assert_needs_store,
    posix_only,
)

# Written by the first release. Never edit these; add the next format beside them.
RECORDS = {
    "task:t1": '{"format":1,"id":"t1","owner":"api-key","lease":"l1",'
    '"status":"completed",'
    '"created":1800000000.0,"updated":1800000001.5,"ttl":86400.0,'
    '"result":{"content":[{"type":"text","text":"kept"}]}}',
    "task:t2": '{"format":1,"id":"t2","owner":"api-key","lease":"l1",'
    '"status":"input_required",'
    '"created":1800000000.0,"updated":1800000000.0,"ttl":86400.0,'
    '"input_requests":{"k":{"method":"roots/list"}}}',
    "lease:l1": '{"format":1}',
    "session:level:s1 ": '{"format":1,"topic":"level","key":"s1 ",'
    '"value":"debug","expires":4102444800.0}',
}
EVENT = (
    '{"format":1,"origin":"w1","topic":"fact",'
    '"arguments":["ended","s1 ","1",4102444800.0]}'
)
SESSION_ID = (
    "WzQxMDI0NDQ4MDAsWyJzMSIsIjIwMjUtMTEtMjUiLFsiZWxpY2l0YXRpb24iXV1d"
    ".F0bvy5x30-5_iW0Ad_93-0CNlFSnjWu3I_7qdtERygg"
)
REQUEST_STATE = (
    "WzQwOTgyMjIzOTcsWzEseyJuYW1lIjoiNzhhZWRkYzE1ZDQwZTM5NGRiOTljNzBiNzM1NDYxZTIifSx7fV1d"
    ".8hmx5kD5eUqW0xDFpydWWU6bxXk5Jr74udowWJQqFY0"
)


async def nothing():
    pass


def connected(store, receive=print):
    return store.connected(receive, nothing)


def test_records_of_format_1_are_read_and_others_refused(redis):
    unreadable = {
        "task:new": '{"format":2}',
        "task:junk": "junk",
        "session:ended:x": '{"format":2}',
    }
    for key, value in (RECORDS | unreadable).items():
        redis.command("SET", f"arbormcp:fleet:{key}", value)
    with serving_http(
        SERVER, env={"MCP_STORE_URL": redis.url, "MCP_STATE_KEY": STATE_KEY}
    ) as web:
        task = about_task(web, "get", "t1").json()["result"]
        assert (text_of(task), task["lastUpdatedAt"]) == (
            "kept",
            "2027-01-15T08:00:01.500Z",
        )
        assert about_task(web, "get", "t2").json()["result"]["inputRequests"] == {
            "k": {"method": "roots/list"}
        }
        assert (
            "has format 2" in about_task(web, "get", "new").json()["error"]["message"]
        )
        assert "is damaged" in about_task(web, "get", "junk").json()["error"]["message"]

        session = {"Mcp-Session-Id": SESSION_ID}
        with web.streamed(legacy("tools/call", {"name": "chat"}), session) as response:
            assert next(events(response))["params"]["data"] == "small"
        for event in ('{"format":2}', EVENT):
            redis.command("PUBLISH", "arbormcp:fleet:events:0", event)
        web.child.logged("Dropped a broadcast")
        wait_until(lambda: web.ask(legacy("ping"), session).status_code == 404)


def test_request_state_of_format_1_is_read():
    message = call("greet", capabilities={"elicitation": {}})
    message["params"] |= {
        "requestState": REQUEST_STATE,
        "inputResponses": {"name": accept("Ada")},
    }
    with Child(SERVER, env={"MCP_STATE_KEY": STATE_KEY}) as child:
        assert text_of(child.ask(message)) == "Hello, Ada"


@pytest.mark.anyio
async def test_names_and_databases_keep_servers_apart(redis):
    places = [("", "a*"), ("", "a*"), ("", "ab"), ("/1", "a*")]
    stores = [RedisStore(redis.url + database, name) for database, name in places]
    heard = [[] for _ in stores]
    async with (
        connected(stores[0], heard[0].append),
        connected(stores[1], heard[1].append),
        connected(stores[2], heard[2].append),
        connected(stores[3], heard[3].append),
    ):
        for number, store in enumerate(stores):
            await store.put(f"k:{number}", b"%d" % number, 60)
            await store.publish(b"%d" % number)
        assert [sorted(await store.scan("k:")) for store in stores] == [
            [b"0", b"1"]
        ] * 2 + [[b"2"], [b"3"]]
        await until(lambda: sum(map(len, heard)) >= 6)
        assert heard == [[b"0", b"1"]] * 2 + [[b"2"], [b"3"]]


@posix_only
@pytest.mark.anyio
async def test_thousands_of_callers_and_a_frozen_store(redis, monkeypatch):
    monkeypatch.setattr("arbormcp._store.redis.TIMEOUT", PATIENCE)
    store, outcomes = RedisStore(redis.url, "crowd"), []

    async def count():
        try:
            outcomes.append((await store.count("calls", 60))[0])
        except RPCError as error:
            outcomes.append(error.code if "MCP_STORE_URL" in error.message else error)

    async def crowd():
        outcomes.clear()
        async with anyio.create_task_group() as group:
            for _ in range(2_000):
                group.start_soon(count)
        return sorted(outcomes)

    async with connected(store):
        assert await crowd() == list(range(1, 2_001))
        assert "connected_clients:3" in redis.command("INFO", "clients").split()
        monkeypatch.setattr("arbormcp._store.redis.TIMEOUT", 0.5)
        suspend(redis.process.pid)
        assert await crowd() == [503] * 2_000
        redis.process.send_signal(signal.SIGCONT)
        with anyio.fail_after(30):
            while outcomes[-1] == 503:
                await anyio.sleep(0.05)
                await count()
        assert outcomes[-1] > 2_000


@pytest.mark.anyio
async def test_a_command_at_any_moment_of_a_closing_is_refused(redis):
    store, refusals = RedisStore(redis.url, "s"), []

    async def ask_after(turns):
        for _ in range(turns):
            await anyio.lowlevel.checkpoint()
        try:
            await store.get("k")
        except RPCError as error:
            refusals.append(error.code)

    async with anyio.create_task_group() as group, connected(store):
        for turns in range(50):
            group.start_soon(ask_after, turns)
    assert set(refusals) == {503}


@pytest.mark.anyio
async def test_tls_checks_the_name(redis, certificate):
    port, (cert, key) = free_port(), certificate
    redis.stop()
    redis.start(
        "--tls-port",
        port,
        "--tls-cert-file",
        cert,
        "--tls-key-file",
        key,
        "--tls-auth-clients",
        "no",
    )
    url = redis.url.replace("redis:", "rediss:").replace(
        f":{redis.port}", f":{port}?ssl_ca_certs={cert}"
    )
    right, wrong = (
        RedisStore(url.replace("127.0.0.1", "localhost"), "s"),
        RedisStore(url, "s"),
    )
    async with connected(right), connected(wrong):
        assert await right.get("k") is None
        with pytest.raises(RPCError, match="out of reach"):
            await wrong.get("k")


@pytest.mark.anyio
@pytest.mark.parametrize(
    "password", ["wrong-sesame", "open/sesame", "open#sesame", "12/sesame"]
)
async def test_a_bad_url_stops_start_up_and_keeps_its_password(redis, password, caplog):
    with pytest.raises(StartupError, match="MCP_STORE_URL") as raised:
        async with Server(
            "s", store_url=f"redis://default:{password}@127.0.0.1:{redis.port}"
        ).running():
            pass
    assert "sesame" not in str(raised.value) + caplog.text


def test_a_missing_extra_is_named():
    script = "import sys, arbormcp; sys.modules['coredis'] = None\n"
    script += "arbormcp.Server('s').run()"
    with Child(
        "-c", script, env={"MCP_STORE_URL": f"redis://127.0.0.1:{free_port()}"}
    ) as child:
        assert child.wait() == 1
        assert "needs the 'redis' extra" in child.stderr.splitlines()[-1]


def test_a_server_starts_without_its_store_and_finds_it_later(redis):
    redis.stop()
    with serving_http(SERVER, env={"MCP_STORE_URL": redis.url}) as web:
        assert text_of(web.ask(call("work")).json()) == "work"
        assert_needs_store(
            web.ask(request("tasks/get", {"taskId": "t"}, capabilities=TASKS))
        )
        redis.start()
        web.child.logged("The store is back")
        assert (
            web.ask(call("work", capabilities=TASKS)).json()["result"]["status"]
            == "working"
        )
        assert "hunter2" not in web.child.stderr


def test_an_ended_session_stays_ended_while_the_store_is_down_at_start(redis):
    env, ping = {"MCP_STORE_URL": redis.url, "MCP_STATE_KEY": STATE_KEY}, legacy("ping")
    with serving_http(SERVER, env=env) as web:
        ended, live = web.session(), web.session()
        assert web.delete("/mcp", headers=ended).is_success
    redis.command("SAVE")
    redis.stop()
    with serving_http(SERVER, env=env) as web:
        sessions = ended, live, web.session()
        assert [web.ask(ping, one).status_code for one in sessions] == [503, 503, 200]
        redis.start()
        web.child.logged("The store is back")
        assert [web.ask(ping, one).status_code for one in sessions] == [404, 200, 200]


@pytest.mark.anyio
async def test_a_lock_that_has_lapsed_is_not_released_for_its_next_holder():
    store = LocalStore()
    async with locked(store, "k", unavailable("is slow")):
        await store.put("k", b"the next holder", 60)
    assert await store.get("k") == b"the next holder"


@pytest.mark.anyio
async def test_a_change_made_while_cut_off_is_broadcast_later(redis):
    cut_off, other, heard = (
        Broadcasts(RedisStore(redis.url, "s")),
        Broadcasts(RedisStore(redis.url, "s")),
        anyio.Event(),
    )
    cut_off.handlers["updated"] = lambda uri: None
    other.handlers["updated"] = lambda uri: heard.set()
    async with other.connected():
        with pytest.raises(RPCError):
            await cut_off.emit("updated", "a://b", resend=True)
        async with cut_off.connected():
            with anyio.fail_after(PATIENCE):
                await heard.wait()


@pytest.mark.anyio
async def test_a_demoted_node_is_left_and_its_broadcasts_are_sent_again(redis, caplog):
    writer, reader = (Broadcasts(RedisStore(redis.url, "s")) for _ in range(2))
    heard = anyio.Event()
    writer.handlers["updated"] = lambda uri: None
    reader.handlers["updated"] = lambda uri: heard.set()
    with anyio.fail_after(PATIENCE):
        async with writer.connected():
            redis.command("REPLICAOF", "127.0.0.1", str(redis.port))
            with pytest.raises(RPCError):
                await writer.emit("updated", "a://b", resend=True)
        redis.command("REPLICAOF", "NO", "ONE")
        async with reader.connected():
            async with writer.connected():
                await heard.wait()
            caplog.clear()
            redis.command("REPLICAOF", "127.0.0.1", str(redis.port))
            while "read-only replica" not in caplog.text:  # though it writes nothing
                await anyio.sleep(0.05)


@pytest.mark.anyio
async def test_a_store_that_may_evict_gets_a_warning(redis, caplog):
    async def warnings_with(memory, policy, url=redis.url):
        redis.command("CONFIG", "SET", "maxmemory", memory)
        redis.command("CONFIG", "SET", "maxmemory-policy", policy)
        caplog.clear()
        async with Server("s", store_url=url).running():
            return [text for text in caplog.messages if "MCP_STORE_URL" in text]

    for policy in "allkeys-lru", "volatile-ttl":
        (warning,) = await warnings_with("100mb", policy)
        assert policy in warning and "evict tasks" in warning
    assert await warnings_with("100mb", "noeviction") == []
    assert await warnings_with("0", "allkeys-lru") == []
    discreet = with_acl(redis, "~*", "&*", "+@all", "-info")
    assert await warnings_with("100mb", "allkeys-lru", discreet) == []


def with_acl(redis, *rules):
    """The URL of a user with just these rules."""
    words = "ACL", "SETUSER", "app", "reset", "resetchannels", "on", ">open-sesame"
    assert redis.command(*words, *rules) == "OK"
    return f"redis://app:open-sesame@127.0.0.1:{redis.port}"


@pytest.mark.anyio
@pytest.mark.parametrize("rules", ["~* +@all", "~* +@all -@pubsub"])
async def test_a_missing_permission_is_named(redis, rules):
    with pytest.raises(StartupError, match="channel arbormcp:s:events:0") as raised:
        async with Server("s", store_url=with_acl(redis, *rules.split())).running():
            pass
    remedy = str(raised.value).partition("ACL: ")[2].rstrip(".").split()
    assert "&arbormcp:s:*" in remedy
    store = RedisStore(with_acl(redis, *rules.split(), *remedy), "s")
    async with connected(store):
        await store.publish(b"{}")
