"""The help desk of examples/: on SQLite, and on PostgreSQL with two workers."""

import importlib.util
import json
import random
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager

import anyio
import asyncpg
import httpx2
import mcp
import pytest
from mcp.client.streamable_http import streamable_http_client
from mcp.types import ElicitResult

from arbormcp import RPCError, testing
from arbormcp.auth import Principal
from tests.examples.postgres import cluster
from tests.support import PATIENCE, ROOT, serving_http, until
from tests.support.fleet import Redis, posix_only

pytestmark = pytest.mark.anyio

EXAMPLE = ROOT / "examples" / "helpdesk.py"
TENANTS = ["acme", "bolt", "core", "dash"]
USERS = [f"admin@{tenant}" for tenant in TENANTS] + ["bob@acme"]


@pytest.fixture
def anyio_backend():
    return "asyncio"  # As SQLAlchemy needs.


def test_it_is_short():
    assert len(EXAMPLE.read_text().splitlines()) < 250


async def test_it_runs_on_sqlite_by_default(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("HELPDESK_DB", raising=False)
    spec = importlib.util.spec_from_file_location("helpdesk", EXAMPLE)
    spec.loader.exec_module(helpdesk := importlib.util.module_from_spec(spec))
    async with (
        testing.Client(helpdesk.server, answers=[True], raise_errors=True) as local,
        testing.Client(helpdesk.server, principal=Principal("bob@bolt")) as bob,
    ):
        for subject in ["100% broken", "Fine"]:
            await local.call_tool("open_ticket", {"subject": subject})
        found = await local.call_tool("search_tickets", {"text": "%"})
        assert [one["id"] for one in found.structured_content] == [1]
        assert (await bob.call_tool("search_tickets")).structured_content == []

        async with local.listen(["ticket://local/1"]) as changes:
            for ids, comment in [([1, 3], "Never"), ([1, 2], "Mended")]:
                await local.call_tool("close_tickets", {"ids": ids, "comment": comment})
            with anyio.fail_after(PATIENCE):
                assert (await anext(aiter(changes))).uri == "ticket://local/1"
        [contents] = await local.read_resource("ticket://local/1")
        assert contents.text == "100% broken\n\nMended"
        for uri in ["ticket://local/1", "ticket://bolt/1"]:
            with pytest.raises(RPCError, match="not found"):
                await bob.read_resource(uri)

        await local.call_tool("delete_ticket", {"id": 1})
        assert [one.uri for one in await local.list_resources()] == ["ticket://local/2"]
    assert (tmp_path / "helpdesk.db").exists()


def key_of(user):
    return f"the-key-of-{user.replace('@', '-')}-0123456789"


@pytest.fixture
def address():
    with cluster() as address:
        yield address


@pytest.fixture
def web(address, tmp_path):
    # An older client's answer or cancellation may reach the other worker.
    redis = Redis(tmp_path)
    redis.start()
    env = {
        "HELPDESK_DB": f"postgresql+asyncpg://{address}",
        "HELPDESK_KEYS": ",".join(f"{user}={key_of(user)}" for user in USERS),
        "MCP_API_KEY": "",
        "MCP_WORKERS": 2,
        "MCP_STORE_URL": redis.url,
    }
    try:
        with serving_http(EXAMPLE, env=env) as web:
            try:
                yield web
            finally:
                web.child.process.terminate()
                assert web.child.wait() == 0
    finally:
        redis.stop()


@pytest.fixture
async def db(address, web):
    db = await asyncpg.connect(f"postgresql://{address}")
    yield db
    await db.close()


@asynccontextmanager
async def official(web, user, mode, **options):
    async with (
        httpx2.AsyncClient(
            headers={"Authorization": f"Bearer {key_of(user)}"},
            # A new connection for each request, so that both workers get some.
            limits=httpx2.Limits(max_keepalive_connections=0),
            timeout=2 * PATIENCE,
            verify=False,  # There is no TLS, and loading certificates is slow.
            trust_env=False,
        ) as http,
        mcp.Client(
            streamable_http_client(web.url, http_client=http), mode=mode, **options
        ) as client,
    ):
        yield client


async def add_tickets(db, tenant, count):
    rows = await db.fetch(
        "INSERT INTO tickets (tenant, subject, closed) "
        "SELECT $1::text, $1::text || ' ' || n, false "
        "FROM generate_series(1, $2::int) n RETURNING id",
        tenant,
        count,
    )
    return [row["id"] for row in rows]


async def listed(client):
    page = await client.list_resources()
    resources = list(page.resources)
    while page.next_cursor:
        page = await client.list_resources(cursor=page.next_cursor)
        resources += page.resources
    return [str(resource.uri) for resource in resources]


async def until_both_pools_are_whole(web):
    in_use = {}
    with anyio.fail_after(PATIENCE):
        while len(in_use) < 2 or any(in_use.values()):
            status = web.get("/status", headers={"Connection": "close"}).json()
            in_use[status["worker"]] = status["connections"]
            await anyio.sleep(0.01)


async def check_every_feature(web, db, mode):
    ids = await add_tickets(db, "acme", 2_300)
    [foreign] = await add_tickets(db, "bolt", 1)
    answers = ["decline", "accept", "accept"]

    async def answer(context, params):
        assert "for good?" in params.message and "id: " in params.message
        return ElicitResult(action=answers.pop(0))

    async def tools(client):
        return {tool.name for tool in (await client.list_tools()).tools}

    async with (
        official(web, "admin@acme", mode, elicitation_callback=answer) as admin,
        official(web, "admin@acme", mode) as unaskable,
        official(web, "bob@acme", mode, elicitation_callback=answer) as bob,
    ):
        assert await listed(bob) == [f"ticket://acme/{id}" for id in ids]
        found = await bob.call_tool("search_tickets")
        assert "of 500 items" in found.content[-1].text
        prompt = await bob.get_prompt("draft_reply", {"id": str(ids[0])})
        assert prompt.messages[0].content.text.endswith("acme 1")

        assert await tools(admin) - await tools(bob) == {"delete_ticket"}
        assert await tools(unaskable) == await tools(bob)
        with pytest.raises(mcp.MCPError, match="Unknown tool"):
            await bob.call_tool("delete_ticket", {"id": ids[0]})
        assert (await unaskable.call_tool("delete_ticket", {"id": ids[0]})).is_error
        for id, fails in [(ids[0], True), (foreign, True), (ids[1], False)]:
            result = await admin.call_tool("delete_ticket", {"id": id})
            assert result.is_error == fails
    left = {row["id"] for row in await db.fetch("SELECT id FROM tickets")}
    assert {*ids, foreign} - left == {ids[1]}


async def check_the_webhook(web, db):
    bolt = {"Authorization": f"Bearer {key_of('admin@bolt')}"}
    assert web.post("/inbound", json={"subject": "No key"}).status_code == 401
    assert web.post("/inbound", json={"subject": 1}, headers=bolt).status_code == 400
    assert web.post("/inbound", json={"subject": "Hi"}, headers=bolt).status_code == 200
    rows = await db.fetch("SELECT tenant, subject FROM tickets")
    assert [tuple(row) for row in rows] == [("bolt", "Hi")]


class Storm:
    """Calls of every kind. Each has a ticket of its own, and notes what it leaves."""

    def __init__(self, locked):
        self.locked = locked  # By tenant: a ticket at which a call waits for ever.
        self.comments = set()
        self.opened = set()
        self.done = Counter()

    async def close(self, client, tenant, id):
        result = await client.call_tool("close_tickets", {"ids": [id], "comment": "ok"})
        assert not result.is_error, result
        self.comments.add((id, "ok"))

    async def open(self, client, tenant, id):
        result = await client.call_tool("open_ticket", {"subject": f"{tenant} new"})
        self.opened.add((result.structured_content["id"], tenant))

    async def look(self, client, tenant, id):
        found = json.loads((await client.call_tool("search_tickets")).content[0].text)
        if isinstance(found, dict):
            found = found["result"]
        assert {one["subject"].split()[0] for one in found} == {tenant}
        assert {uri.split("/")[2] for uri in await listed(client)} == {tenant}

    async def fail_after_a_write(self, client, tenant, id):
        foreign = self.locked[TENANTS[TENANTS.index(tenant) - 1]]
        arguments = {"ids": [id, foreign], "comment": "failed"}
        result = await client.call_tool("close_tickets", arguments)
        assert result.content[0].text == f"There is no ticket {foreign}."
        with pytest.raises(mcp.MCPError):
            await client.read_resource(f"ticket://{tenant}/{foreign}")

    async def cancel_after_a_write(self, client, tenant, id):
        async def on_progress(*report):
            scope.deadline = anyio.current_time() + random.Random(id).random() / 20

        arguments = {"ids": [id, self.locked[tenant]], "comment": "cancelled"}
        with anyio.CancelScope() as scope:
            await client.call_tool(
                "close_tickets", arguments, progress_callback=on_progress
            )
        assert scope.cancelled_caught

    async def cancel_at_any_time(self, client, tenant, id):
        """Before the call has a connection, perhaps, or while it gives one back."""
        with anyio.move_on_after(random.Random(id).random() * 2):
            await client.call_tool("search_tickets")

    async def run(self, kind, *arguments):
        await kind(*arguments)
        self.done[kind.__name__] += 1


async def check_200_concurrent_calls(web, db, mode):
    tickets = {tenant: await add_tickets(db, tenant, 50) for tenant in TENANTS}
    storm = Storm({one: (await add_tickets(db, one, 1))[0] for one in TENANTS})
    kinds = [storm.close, storm.open, storm.look, storm.cancel_at_any_time]
    kinds += [storm.fail_after_a_write, storm.cancel_after_a_write] * 3
    last_comment = "SELECT nextval('comments_id_seq')"
    before = await db.fetchval(last_comment)

    async with AsyncExitStack() as stack:
        clients = {}
        for tenant in TENANTS:
            client = official(web, f"admin@{tenant}", mode)
            clients[tenant] = await stack.enter_async_context(client)
        async with db.transaction():
            lock = "SELECT FROM tickets WHERE id = any($1) FOR UPDATE"
            await db.execute(lock, list(storm.locked.values()))
            async with anyio.create_task_group() as group:
                for tenant, client in clients.items():
                    for id, kind in zip(tickets[tenant], kinds * 5, strict=True):
                        group.start_soon(storm.run, kind, client, tenant, id)
            await until_both_pools_are_whole(web)

    assert storm.done.total() == 200
    # 140 comments were written, and only the 20 of the calls that succeeded are left.
    assert await db.fetchval(last_comment) - before - 1 == 140
    comments = await db.fetch("SELECT ticket_id, text FROM comments")
    assert len(comments) == 20 and set(map(tuple, comments)) == storm.comments
    closed = await db.fetch("SELECT id, 'ok' FROM tickets WHERE closed")
    assert set(map(tuple, closed)) == storm.comments
    opened = await db.fetch("SELECT id, tenant FROM tickets WHERE subject LIKE '% new'")
    assert len(opened) == 20 and set(map(tuple, opened)) == storm.opened

    unfinished = (
        "SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'client backend' "
        "AND state <> 'idle' AND pid <> pg_backend_pid()"
    )
    await until(lambda: db.fetchval(f"SELECT ({unfinished}) = 0"))
    for complaint in ["Traceback", "garbage collector", "did not close"]:
        assert complaint not in web.child.stderr, web.child.stderr


@posix_only
@pytest.mark.timeout(300)
async def test_on_postgresql_with_two_workers_through_the_official_client(
    web, db, monkeypatch
):
    """One test, so that a parallel run starts the cluster once."""
    # The client sends a session's cancellations one by one, and drops any that has
    # waited for 5 s. On a busy machine, their calls would then never end.
    limit = "mcp.shared.jsonrpc_dispatcher._ABANDON_WRITE_TIMEOUT"
    monkeypatch.setattr(limit, 4 * PATIENCE)
    await check_the_webhook(web, db)
    for mode in ["auto", "legacy"]:
        for check in [check_every_feature, check_200_concurrent_calls]:
            await db.execute("TRUNCATE tickets, comments")
            await check(web, db, mode)
    # Whichever worker a session began on, each knows its client.
    assert "client={'name': 'mcp'" in web.child.stderr
    assert "client=None" not in web.child.stderr
