"""Class servers, and servers mounted in servers."""

import sqlite3
from contextlib import asynccontextmanager

import anyio
import pytest

from arbormcp import (
    Context,
    DefinitionError,
    Plugin,
    Server,
    StartupError,
    describe,
    prompt,
    resource,
    service,
    tool,
)
from arbormcp.testing import Client
from tests.support import until

pytestmark = pytest.mark.anyio


@service("catalog", "1.0.0", instructions="Find things.")
class Catalog:
    def __init__(self, items=("pen",)):
        self.items = items

    @tool
    async def find(self, query: str) -> list[str]:
        """Find items."""
        return [item for item in self.items if query in item]

    @tool(name="size")
    def count(self) -> int:
        return len(self.items)

    @tool
    @staticmethod
    def motto() -> str:
        return "Buy more."

    @resource("item://{index}")
    def item(self, index: int) -> str:
        return self.items[index]

    def suggest(self, typed: str) -> list[str]:
        return [item for item in self.items if item.startswith(typed)]

    @prompt(complete={"item": suggest})
    def pitch(self, item: str) -> str:
        return f"Sell {item}"


class Outlet(Catalog):
    motto = None

    async def find(self, query: str) -> list[str]:
        return ["everything"]

    @tool(name="stock")
    def count(self) -> int:
        return 0


async def resolve_later(cls):
    await anyio.sleep(0)
    return cls(["ink", "nib"])


@pytest.mark.parametrize("resolver", [lambda cls: cls(["ink", "nib"]), resolve_later])
async def test_a_class_with_a_resolver(resolver):
    server = Server.from_class(Catalog, resolver=resolver)
    assert (server.name, server.version) == ("catalog", "1.0.0")
    async with Client(server) as client:
        assert (await client.call_tool("find", {"query": "k"})).structured_content == [
            "ink"
        ]
        assert [(await client.call_tool(name)).text for name in ("size", "motto")] == [
            "2",
            "Buy more.",
        ]
        assert (await client.read_resource("item://1"))[0].text == "nib"
        assert (await client.get_prompt("pitch", {"item": "ink"})).messages[
            0
        ].content.text == "Sell ink"
        assert await client.complete("pitch", "item", "n") == ["nib"]


async def test_inheritance_and_overriding():
    assert [one.name for one in describe(Outlet).tools] == ["find", "stock"]
    assert [one.name for one in describe(Catalog).tools] == ["find", "size", "motto"]
    async with Client(Server.from_class(Outlet)) as client:
        assert (await client.call_tool("find", {"query": "z"})).structured_content == [
            "everything"
        ]


def test_describe_gives_a_frozen_copy():
    described = describe(Catalog)
    assert (described.name, described.instructions, described.tools[0].description) == (
        "catalog",
        "Find things.",
        "Find items.",
    )
    assert (described.resources[0].uri_template, described.prompts[0].name) == (
        "item://{index}",
        "pitch",
    )
    with pytest.raises(AttributeError):
        described.tools[0].name = "other"
    described.tools[0].input_schema.clear()
    assert describe(Catalog).tools[0].input_schema["required"] == ["query"]
    assert Catalog(["a", "b"]).count() == 2


def test_mistakes_are_caught_before_any_instance_exists():
    class Twice(Catalog):
        def __init__(self):
            raise AssertionError("built")

        @tool(name="find")
        def search(self) -> None: ...

    class Needy(Catalog):
        def __init__(self, database): ...

    server = Server("s")
    for attempt, message in [
        (lambda: describe(Twice), r"Twice.search.*Catalog.find"),
        (lambda: server.add(Twice), "already declared"),
        (lambda: server.add(Needy), r"database.*resolver="),
        (lambda: describe(dict), "@service"),
        (lambda: server.add(object), "no method has"),
        (lambda: service(Catalog), "give a name"),
    ]:
        with pytest.raises(DefinitionError, match=message):
            attempt()
    server.add(Catalog)  # the failed attempts left nothing behind


async def test_a_failing_resolver_stops_start_up():
    with pytest.raises(StartupError, match=r"Catalog.*KeyError"):
        async with Server.from_class(Catalog, resolver={}.__getitem__).running():
            pass


def managed(journal):
    @service("managed")
    class Managed:
        calls = 0

        async def __aenter__(self):
            journal.append("enter")

        async def __aexit__(self, *exception):
            await anyio.sleep(0)
            journal.append("exit")

        @tool(timeout=0.2)
        async def hit(self, seconds: float = 0) -> int:
            self.calls += 1
            await anyio.sleep(seconds)
            return self.calls

    return Managed


@pytest.mark.parametrize(
    ("per_request", "counts", "lives"), [(False, ["1", "2"], 1), (True, ["1", "1"], 3)]
)
async def test_instances_are_entered_and_exited(
    per_request, counts, lives, hold_time_outs
):
    journal, answers = [], []
    hold_time_outs(until=lambda: answers)
    async with Client(
        Server.from_class(managed(journal), per_request=per_request)
    ) as client:
        answers += [(await client.call_tool("hit")).text for _ in range(2)]
        assert answers == counts
        assert "timed out" in (await client.call_tool("hit", {"seconds": 60})).text
    assert journal == ["enter", "exit"] * lives


@pytest.mark.parametrize("threads", [0, 1])
async def test_sync_tools_and_their_set_up_can_share_one_thread(threads):
    @service("db")
    class Database:
        def __init__(self):
            self.db = sqlite3.connect(":memory:")

        def __enter__(self):
            self.db.execute("CREATE TABLE hits (n)")

        def __exit__(self, *exception):
            self.db.close()
            closed.append(True)

        @tool
        def hit(self) -> int:
            return self.db.execute("INSERT INTO hits VALUES (1)").lastrowid

    closed, rows = [], []

    async def hit():
        rows.append((await client.call_tool("hit")).structured_content)

    async with (
        Client(Server.from_class(Database, threads=threads)) as client,
        anyio.create_task_group() as group,
    ):
        for _ in range(20):
            group.start_soon(hit)
    assert (sorted(rows), closed) == (list(range(1, 21)), [True])


def stateful(name, journal):
    @asynccontextmanager
    async def lifespan(server):
        journal.append(f"{name} up")
        yield name
        journal.append(f"{name} down")

    server = Server(name, lifespan=lifespan)

    @server.tool
    def who(ctx: Context) -> str:
        return ctx.state

    return server


async def test_mounting_includes_lifecycles_state_and_later_changes():
    journal = []
    shop, billing, tax = (
        stateful(name, journal) for name in ("shop", "billing", "tax")
    )
    billing.add(Catalog)
    billing.use(
        type(
            "Rates",
            (Plugin,),
            {"on_init": lambda self, ctx: ctx.add_list("rates", [20])},
        )()
    )
    shop.mount(billing, namespace="billing")
    billing.mount(tax, "tax")
    async with Client(shop, revision="2025-11-25") as client:
        answers = [
            (await client.call_tool(name)).text
            for name in ("who", "billing_who", "billing_tax_who", "billing_size")
        ]
        assert answers == ["shop", "billing", "tax", "1"]
        assert await client.complete("billing_pitch", "item") == ["pen"]
        assert (await client.read_resource("item://0"))[0].text == "pen"
        assert (await client.request("lists.get", {"id": "billing_rates"}))[
            "items"
        ] == [20]

        await client.request("resources/subscribe", {"uri": "item://0"})
        tax.remove_tool("who")
        await billing.notify_resource_updated("item://0")
        await until(lambda: len(client.notifications) >= 2)
        assert {one["method"] for one in client.notifications} == {
            "notifications/tools/list_changed",
            "notifications/resources/updated",
        }
        assert "billing_tax_who" not in [one.name for one in await client.list_tools()]
    assert journal == [
        "shop up",
        "billing up",
        "tax up",
        "tax down",
        "billing down",
        "shop down",
    ]


def test_mounting_mistakes():
    parent, child = stateful("parent", []), stateful("child", [])
    with pytest.raises(DefinitionError, match="already declared"):
        parent.mount(child)
    with pytest.raises(DefinitionError, match="namespace"):
        parent.mount(child, "no spaces")
    parent.mount(child, "child")
    with pytest.raises(DefinitionError, match="inside itself"):
        child.mount(parent, "parent")
