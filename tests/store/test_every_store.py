"""One set of rules for every store: in process, SQLite, Redis, Sentinel and Cluster."""

import random
from contextlib import AsyncExitStack
from uuid import uuid4

import anyio
import pytest

from arbormcp import RPCError
from arbormcp._store.shared import shared_store
from arbormcp._store.store import LocalStore
from tests.support import PATIENCE, call, legacy, serving_http, text_of, until
from tests.support.fleet import SERVER, STATE_KEY, about_task, start_task, task_when
from tests.support.stores import store_url, worker

pytestmark = pytest.mark.anyio

BRIEF = 0.05
LONG = 600
# Operations at once. On a busy machine, many more would pass a store's time limit.
BURST = 40


@pytest.fixture(
    scope="module", params=["local", "sqlite", "redis", "sentinel", "cluster"]
)
def url(request, tmp_path_factory):
    if request.param == "local":
        yield None
        return
    with store_url(request.param, tmp_path_factory.mktemp(request.param)) as url:
        yield url


@pytest.fixture(autouse=True)
def patient_stores(monkeypatch):
    """No store is down in these tests, though a busy machine can make it seem so."""
    for module in "redis", "redis_nodes", "sqlite", "sqlite_file":
        monkeypatch.setattr(f"arbormcp._store.{module}.TIMEOUT", PATIENCE)
    nodes = "arbormcp._store.redis_nodes"
    monkeypatch.setattr(f"{nodes}.DISCOVERY_TIMEOUT", PATIENCE)
    monkeypatch.setattr(f"{nodes}.REPLICATION_TIMEOUT_MS", 1000 * PATIENCE)


@pytest.fixture
def shared_url(url):
    return url or pytest.skip("the in-process store is not shared")


@pytest.fixture
async def workers(url):
    """Two workers of one server, which in process are one, and one of another."""
    this_server, in_process = f"a*{uuid4()}", {}

    async def connect(name):
        if url is None:
            return in_process.setdefault(name, LocalStore())
        return await stack.enter_async_context(worker(url, name))

    async with AsyncExitStack() as stack:
        yield [await connect(name) for name in (this_server, this_server, str(uuid4()))]


@pytest.fixture
def one(workers):
    return workers[0]


@pytest.fixture
def other(workers):
    return workers[1]


@pytest.fixture
def stranger(workers):
    """A worker of a server with another name."""
    return workers[2]


async def at_once(*operations):
    results = [None] * len(operations)

    async def run(index):
        results[index] = await operations[index]

    async with anyio.create_task_group() as group:
        for index in range(len(operations)):
            group.start_soon(run, index)
    return results


async def nothing_to_take(queue):
    with anyio.move_on_after(0.1):
        return not await queue.take(10)
    return True


async def test_any_sequence_of_operations_matches_a_dict(one, other, stranger):
    chance, model = random.Random(1), {}
    keys = [
        "a",
        "A",
        "a:1",
        "a:{x}",
        "a:{}",
        "a*",
        "a%_",
        "[a]",
        "é \0'\"\r\n",
        "b" * 999,
    ]
    values = [b"", b"x", b"xy", b"\0\xff\r\n", b"x" * 300_000]
    for _ in range(300):
        store = chance.choice([one, other])
        key, value = chance.choice(keys), chance.choice(values)
        match chance.choice(["put", "add", "replace", "if", "get", "take", "scan"]):
            case "put":
                await store.put(key, value, LONG)
                model[key] = value
            case "add":
                assert await store.add(key, value, LONG) == (key not in model)
                model.setdefault(key, value)
            case "replace":
                assert await store.replace(key, value, LONG) == (key in model)
                model |= {key: value} if key in model else {}
            case "if":
                prefix, new = chance.choice(values), chance.choice([value, None])
                fits = key in model and model[key].startswith(prefix)
                assert await store.replace_if(key, prefix, new, LONG) == fits
                if fits:
                    model[key] = new
                model = {key: kept for key, kept in model.items() if kept is not None}
            case "get":
                assert await store.get(key) == model.get(key)
            case "take":
                assert await store.take(key) == model.pop(key, None)
            case "scan":
                expected = [model[each] for each in model if each.startswith(key)]
                assert sorted(await store.scan(key)) == sorted(expected)
    assert model and await stranger.scan("") == []


async def test_an_expired_record_is_gone_for_every_operation(one, other):
    await one.put("kept", b"old", BRIEF)
    await one.put("kept", b"new", 1e30)
    for key in "abcde":
        await one.put(key, b"old", LONG)
        await one.replace(key, b"old", BRIEF)
    await until(lambda: is_missing(other, "e"))
    assert await other.scan("") == [b"new"]
    assert await other.take("a") is None
    assert not await other.replace("b", b"new", LONG)
    assert not await other.replace_if("c", b"old", b"new", LONG)
    assert await other.add("d", b"new", LONG)


async def is_missing(store, key):
    return await store.get(key) is None


async def test_of_all_who_try_at_once_one_wins(one, other):
    stores = list(enumerate([one, other] * 10))
    added = await at_once(*(s.add("k", b"%d:" % n, LONG) for n, s in stores))
    assert added.count(True) == 1
    first = b"%d:" % added.index(True)
    swapped = await at_once(
        *(s.replace_if("k", first, b"next %d" % n, LONG) for n, s in stores)
    )
    assert swapped.count(True) == 1
    taken = await at_once(*(store.take("k") for _, store in stores))
    assert [*filter(None, taken)] == [b"next %d" % swapped.index(True)]


async def test_counts_are_exact_and_begin_again_after_their_window(one, other):
    counts = await at_once(*(s.count("n", LONG) for s in [one, other] * (BURST // 2)))
    assert sorted(count for count, _ in counts) == list(range(1, BURST + 1))
    assert all(LONG - PATIENCE < left <= LONG + 0.001 for _, left in counts)

    async def begins_again():
        return (await other.count("brief", BRIEF))[0] == 1

    await one.count("brief", BRIEF)
    await until(begins_again)


async def test_a_scan_finds_thousands(one, other):
    values = [b"%d" % number for number in range(1_200)]
    for start in range(0, len(values), BURST):
        some = values[start : start + BURST]
        await at_once(*(one.put(f"many:{value}", value, LONG) for value in some))
    assert sorted(await other.scan("many:"), key=int) == values


async def test_broadcasts_arrive_once_and_in_order(shared_url, one, other, stranger):
    messages = [b"%d\xff" % number for number in range(50)]
    for message in messages:
        await one.publish(message)
    await stranger.publish(b"elsewhere")
    await until(lambda: len(other.heard) >= len(messages) and stranger.heard)
    assert (other.heard, stranger.heard) == (messages, [b"elsewhere"])
    assert other.resyncs == 1


async def test_a_store_that_is_not_connected_refuses(shared_url):
    with pytest.raises(RPCError, match="MCP_STORE_URL") as raised:
        await shared_store(shared_url, "s").get("k")
    assert raised.value.code == 503


async def test_an_entry_is_hidden_until_it_is_handed_back(one, other, stranger):
    queue = one.work_queue(LONG)
    theirs = queue if one is other else other.work_queue(LONG)
    assert await theirs.renew(["1-0"]) == ["1-0"]
    await theirs.hand_back(["1-0"])
    await theirs.finish(["1-0"])
    receipts = [await queue.offer(item) for item in "abcde"]
    assert await nothing_to_take(theirs)
    await queue.finish(receipts[4:])
    with anyio.fail_after(PATIENCE):
        first, _ = await at_once(theirs.take(2), queue.hand_back(receipts[1:]))
        assert await nothing_to_take(stranger.work_queue(LONG))
        rest = await queue.take(10)
    assert (len(first), sorted(first + rest, key=lambda entry: entry.item)) == (
        2,
        list(zip(receipts[1:4], "bcd", strict=True)),
    )
    assert await nothing_to_take(theirs)
    assert await theirs.renew(receipts) == receipts[4:]


async def test_an_entry_comes_back_when_its_lease_lapses(one, other):
    queue = one.work_queue(0.2)
    theirs = queue if one is other else other.work_queue(0.2)
    with anyio.fail_after(PATIENCE):
        began = anyio.current_time()
        taken, receipt = await at_once(theirs.take(10), queue.offer("é"))
        assert taken == [(receipt, "é")]
        assert anyio.current_time() - began > 0.19
        began = anyio.current_time()
        assert await theirs.renew([receipt]) == []
        assert await queue.take(10) == taken
        assert anyio.current_time() - began > 0.19


async def test_workers_share_out_a_long_queue(one, other):
    queue = one.work_queue(LONG)
    theirs = queue if one is other else other.work_queue(LONG)
    receipts, taken = [], []
    for start in range(0, 1_200, BURST):
        receipts += await at_once(*(queue.offer(str(start + n)) for n in range(BURST)))
    assert await queue.renew(receipts) == []
    await queue.hand_back(receipts[100:])

    async def drain(queue):
        while len(taken) < 1_100:
            taken.extend(await queue.take(70))
        group.cancel_scope.cancel()

    with anyio.fail_after(PATIENCE):
        async with anyio.create_task_group() as group:
            group.start_soon(drain, queue)
            group.start_soon(drain, theirs)
    assert sorted(int(entry.item) for entry in taken) == list(range(100, 1_200))
    await queue.finish(receipts)
    assert await theirs.renew(receipts) == receipts


def test_servers_share_tasks_and_sessions_also_after_a_restart(shared_url):
    env = {"MCP_STORE_URL": shared_url}
    if not shared_url.startswith("sqlite"):  # whose file has a key
        env["MCP_STATE_KEY"] = STATE_KEY
    with serving_http(SERVER, env=env) as one, serving_http(SERVER, env=env) as other:
        finished, running = start_task(one), start_task(one, seconds=LONG)
        task_when(other, finished, "completed")
        about_task(other, "cancel", running)
        task_when(one, running, "cancelled")
        kept, *ended = [one.session() for _ in range(4)]
        for session in ended:
            assert other.delete("/mcp", headers=session).is_success
    with serving_http(SERVER, env=env) as later:
        assert text_of(task_when(later, finished, "completed")) == "work"
        assert later.ask(legacy("ping"), kept).status_code == 200
        for session in ended:
            assert later.ask(legacy("ping"), session).status_code == 404
        assert text_of(later.ask(call("work")).json()) == "work"
        assert "MCP_ST" not in later.child.stderr
