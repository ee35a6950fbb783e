"""The plugin lifecycle."""

import asyncio
import contextvars
import threading
import traceback
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

import anyio
import pytest

from arbormcp import (
    Context,
    DefinitionError,
    Error,
    HTTPConfig,
    Limits,
    Plugin,
    RPCError,
    Server,
    StartupError,
    tool,
)
from arbormcp.retry import Backoff
from arbormcp.testing import Client
from tests.support import Child

pytestmark = pytest.mark.anyio

HOOKS = ("setup", "on_init", "on_ready", "on_shutdown")


class Recorder(Plugin):
    def __init__(self, name, journal, fault=None):
        self.name, self.journal, self.fault = name, journal, fault

    async def note(self, hook):
        self.journal.append(f"{self.name}.{hook}")
        if self.fault and self.fault[:2] == (self.name, hook):
            await self.fault[2]()

    async def background(self):
        try:
            await anyio.sleep_forever()
        finally:
            self.journal.append(f"{self.name}.task ended")

    async def setup(self, ctx, config):
        ctx.spawn(self.background)
        await self.note("setup")

    async def on_init(self, ctx):
        await self.note("on_init")

    async def on_ready(self, ctx):
        await self.note("on_ready")

    async def on_shutdown(self):
        await self.note("on_shutdown")


def three(journal, fault=None, **limits):
    server = Server("three", limits=Limits(**limits))
    for name in "abc":
        server.use(Recorder(name, journal, fault))
    return server


def with_plugin(*, config=None, limits=None, **members):
    server = Server("one", limits=limits)
    server.use(type("Only", (Plugin,), members)(), config)
    return server


async def run_once(server):
    async with server.running():
        pass


async def test_the_order_of_hooks_on_each_run():
    journal = []
    server = three(journal)
    for _ in range(2):
        journal.clear()
        async with server.running():
            journal.append("serving")
        assert journal == [
            *(f"{name}.{hook}" for name in "abc" for hook in ("setup", "on_init")),
            *(f"{name}.on_ready" for name in "abc"),
            "serving",
            *(
                f"{name}.{step}"
                for name in "cba"
                for step in ("task ended", "on_shutdown")
            ),
        ]


@pytest.mark.parametrize("kind", ["failure", "hang", "cancellation"])
@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize("name", "abc")
async def test_a_fault_at_any_hook_leaves_nothing_running(name, hook, kind, caplog):
    journal, outer = [], anyio.CancelScope()

    async def fault():
        if kind == "failure":
            raise ValueError("injected")
        if kind == "cancellation":
            outer.cancel()
        await (
            anyio.sleep(0.01)
            if (kind, hook) == ("cancellation", "on_shutdown")
            else anyio.sleep_forever()
        )
        journal.append("cleanup finished")

    timeout = (
        {"cleanup_timeout" if hook == "on_shutdown" else "startup_timeout": 0.3}
        if kind == "hang"
        else {}
    )
    server = three(journal, (name, hook, fault), **timeout)
    before = {task.id for task in anyio.get_running_tasks()}
    raised = None
    with outer:
        try:
            await run_once(server)
        except StartupError as error:
            raised = error

    started = (
        "abc"[: "abc".index(name) + (hook == "on_init")]
        if hook in ("setup", "on_init")
        else "abc"
    )
    assert [entry[0] for entry in journal if entry.endswith("on_shutdown")] == list(
        reversed(started)
    )
    assert len(journal) == len(set(journal))
    assert {task.id for task in anyio.get_running_tasks()} <= before
    if kind == "cancellation":
        assert raised is None
        assert ("cleanup finished" in journal) == (hook == "on_shutdown")
    elif hook == "on_shutdown":
        assert raised is None
        assert (
            f"Plugin '{name}' "
            + ("failed while stopping" if kind == "failure" else "did not stop")
            in caplog.text
        )
    else:
        assert f"Plugin '{name}' ({hook})" in str(raised)
        assert ("injected" if kind == "failure" else "MCP_STARTUP_TIMEOUT") in str(
            raised
        )


async def test_a_plain_hook_that_hangs_blocks_no_other():
    journal, release = [], threading.Event()
    server = three(journal, cleanup_timeout=0.3)
    server.use(
        type("Stuck", (Plugin,), {"on_shutdown": lambda self: release.wait(60)})()
    )
    await run_once(server)
    release.set()
    assert journal[-1] == "a.on_shutdown"


async def test_plain_hooks_can_register_and_spawn():
    ran = anyio.Event()

    async def background():
        ran.set()

    server = with_plugin(
        on_init=lambda self, ctx: ctx.add_method("only.sum", lambda a, b=1: a + b),
        on_ready=lambda self, ctx: ctx.spawn(background),
    )
    async with Client(server) as client:
        await ran.wait()
        assert (await client.request("only.sum", {"a": 2}))["result"] == 3


async def test_a_plugin_can_hold_a_task_group_from_setup_to_shutdown(caplog):
    stack = AsyncExitStack()

    async def setup(self, ctx, config):
        await stack.enter_async_context(anyio.create_task_group())

    async def on_shutdown(self):
        await stack.aclose()
        self.closed = True

    server = Server("holder")
    server.use(
        plugin := type(
            "Holder", (Plugin,), {"setup": setup, "on_shutdown": on_shutdown}
        )()
    )
    await run_once(server)
    assert (plugin.closed, caplog.text) == (True, "")


@dataclass
class Config:
    path: str
    size: int = 1


async def test_every_config_is_checked_before_any_plugin_starts():
    journal = []
    server = three(journal)
    server.use(type("Strict", (Plugin,), {"schema": Config})(), {"pth": "hunter2"})
    with pytest.raises(StartupError, match=r"(?s)Strict.*pth") as caught:
        await run_once(server)
    assert (journal, "hunter2" in str(caught.value)) == ([], False)


@pytest.mark.parametrize("config", [{"path": "x", "size": "5"}, Config("x", 5)])
async def test_setup_gets_the_typed_config(config):
    seen = []
    await run_once(
        with_plugin(
            schema=Config,
            config=config,
            setup=lambda self, ctx, config: seen.append(config),
        )
    )
    assert seen == [Config("x", 5)]


@pytest.mark.parametrize("hook", ["setup", "on_ready"])
async def test_registration_belongs_to_on_init(hook):
    server = with_plugin(**{hook: lambda self, ctx, *_: ctx.add_list("a", [])})
    with pytest.raises(StartupError, match=f"registers in {hook}. Register in on_init"):
        await run_once(server)


@pytest.mark.parametrize(
    "method",
    ["tools/call", "initialize", "lists.get", "notifications/cancelled", "ping"],
)
async def test_core_methods_cannot_be_shadowed(method):
    with pytest.raises(StartupError, match="reserved"):
        await run_once(
            with_plugin(on_init=lambda self, ctx: ctx.add_method(method, lambda: None))
        )


async def test_what_a_plugin_registers_lasts_for_one_run():
    class Shop(Plugin):
        @tool
        async def price(self) -> int:
            return self.amount

        async def stats(self, ctx: Context, detail: bool = False) -> dict:
            return {"detail": detail, "method": ctx.method}

        async def on_init(self, ctx):
            self.amount = 5
            ctx.add(self)
            ctx.add_method("shop.stats", self.stats)
            ctx.add_list("sizes", ["S", {"code": "M"}], title="Sizes")

    server = Server("shop")
    server.use(Shop())
    for _ in range(2):
        async with Client(server, revision="2025-11-25") as client:
            assert (await client.call_tool("price")).text == "5"
            assert await client.request("shop.stats", {"detail": True}) == {
                "detail": True,
                "method": "shop.stats",
            }
            assert await client.request("lists.list") == {
                "lists": [{"id": "sizes", "title": "Sizes", "count": 2}]
            }
            assert (await client.request("lists.get", {"id": "sizes"}))["items"] == [
                "S",
                {"code": "M"},
            ]
            [listed] = await client.list_resources()
            assert (await client.read_resource(listed.uri))[
                0
            ].text == '["S",{"code":"M"}]'
            for method, params in [
                ("lists.get", {"id": "nope"}),
                ("shop.stats", {"detial": True}),
            ]:
                with pytest.raises(RPCError) as caught:
                    await client.request(method, params)
                assert caught.value.code == -32602


@pytest.mark.parametrize(
    ("restart", "attempts"),
    [(None, 1), (Backoff(max_retries=2, initial_delay=0.001), 3)],
)
async def test_a_crash_shuts_the_server_down_once_retries_run_out(restart, attempts):
    journal, serving = [], anyio.Event()

    async def crash(label):
        await serving.wait()
        journal.append(label)
        raise OSError("disk gone")

    server = three(journal)
    server.use(
        type(
            "Crasher",
            (Plugin,),
            {"on_ready": lambda self, ctx: ctx.spawn(crash, "try", restart=restart)},
        )()
    )
    with pytest.raises(Error, match=r"Crasher.*disk gone"):
        async with server.running():
            serving.set()
            await anyio.sleep_forever()
    assert journal.count("try") == attempts
    assert [entry[0] for entry in journal if entry.endswith("on_shutdown")] == list(
        "cba"
    )


async def test_the_lifespan_runs_once_per_run_and_gives_the_state():
    journal = []

    @asynccontextmanager
    async def lifespan(server):
        async with anyio.create_task_group():
            journal.append("up")
            yield server.name
            journal.append("down")

    server = Server("named", lifespan=lifespan)

    @server.tool
    def state(ctx: Context) -> str:
        return ctx.state

    async with Client(server) as client:
        assert [(await client.call_tool("state")).text for _ in range(2)] == [
            "named",
            "named",
        ]
    assert journal == ["up", "down"]


async def test_an_error_in_the_block_comes_out_bare_after_the_shutdown():
    journal = []
    server = three(journal)
    with pytest.raises(KeyError):
        async with server.running():
            with pytest.raises(StartupError, match="already running"):
                await run_once(server)
            with pytest.raises(DefinitionError, match="before the server starts"):
                server.use(Plugin())
            raise KeyError
    assert journal[-1] == "a.on_shutdown"


def test_mistakes_in_a_plugin_are_caught_when_it_is_added():
    server = three([])
    with pytest.raises(DefinitionError, match="Two plugins"):
        server.use(Recorder("a", []))
    with pytest.raises(DefinitionError, match="instance"):
        server.use(Recorder)
    with pytest.raises(DefinitionError, match=r"on_shutdown\(self\)"):
        with_plugin(on_shutdown=lambda self, ctx: None)
    with pytest.raises(DefinitionError, match=r"use\(\)"):
        server.add(Recorder("z", []))
    with pytest.warns(
        UserWarning, match="on_stop is not a hook. Did you mean on_shutdown"
    ):
        with_plugin(on_stop=lambda self: None)
    with pytest.warns(UserWarning, match=r"ctx.add\(self\)"):
        with_plugin(find=tool(lambda self: None, name="find"))


async def test_a_lifespan_that_is_cancelled_from_within_is_a_crash():
    async def lifespan():
        with anyio.CancelScope() as scope:
            yield scope

    server = Server("s", lifespan=lifespan)
    with pytest.raises(Error, match="The lifespan crashed"):
        async with server.running():
            server._node.runs[0].states[server._node].cancel()
            await anyio.sleep_forever()


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_task_that_awaits_a_cancelled_future_has_crashed(anyio_backend):
    runs, restarted = [], anyio.Event()

    async def job():
        if runs:
            return restarted.set()
        runs.append(future := asyncio.Future())
        future.cancel()
        await future

    async with with_plugin(
        on_ready=lambda self, ctx: ctx.spawn(job, restart=Backoff(initial_delay=0.01))
    ).running():
        await restarted.wait()
    assert len(runs) == 1


async def test_a_task_spawned_in_a_call_has_none_of_its_context_variables():
    caller, seen, done = (
        contextvars.ContextVar("caller", default="nobody"),
        [],
        anyio.Event(),
    )

    async def job():
        seen.append(caller.get())
        done.set()

    def on_init(self, ctx):
        @ctx.tool
        async def start() -> None:
            caller.set("ada")
            ctx.spawn(job)

    async with Client(with_plugin(on_init=on_init)) as client:
        await client.call_tool("start")
        await done.wait()
    assert seen == ["nobody"]


async def test_a_failure_under_serve_carries_no_secret_to_the_host():
    def setup(self, ctx, config):
        raise RuntimeError("password=" + "hunter2")

    with pytest.raises(StartupError) as failure:
        await with_plugin(setup=setup).serve(
            "http", http=HTTPConfig(host="127.0.0.1", port=0, api_key="k" * 32)
        )
    assert "hunter2" not in "".join(traceback.format_exception(failure.value))


SCRIPT = """
import sys, anyio
from arbormcp import Plugin, Server

class First(Plugin):
    def on_shutdown(self): print("<rolled back>")

class Second(Plugin):
    async def crash(self):
        await anyio.sleep(0.05)
        raise RuntimeError("password=hunter2")

    async def on_ready(self, ctx):
        print("<on_ready>")
        if sys.argv[1] == "later": ctx.spawn(self.crash)
        else: await (self.crash() if sys.argv[1] == "now" else anyio.sleep_forever())

server = Server("failing")
server.use(First())
server.use(Second())
server.run()
"""


@pytest.mark.parametrize(("when", "status"), [("now", 1), ("later", 1), ("never", 0)])
def test_the_process_rolls_back_on_a_failure_or_a_signal(backend, when, status):
    with Child("-c", SCRIPT, when, env={"MCP_BACKEND": backend}) as child:
        if when == "never":
            child.logged("<on_ready>")
            child.process.terminate()
        assert child.wait() == status
        assert child.stderr.count("<rolled back>") == 1
        assert "hunter2" not in child.stderr
