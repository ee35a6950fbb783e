"""A run owns its state, and mistakes in how a server is run are named."""

import gc
import json
import weakref
from contextlib import asynccontextmanager
from itertools import count

import pytest

from arbormcp import (
    Context,
    DefinitionError,
    HTTPConfig,
    Plugin,
    Server,
    StartupError,
    tool,
)
from arbormcp.testing import Client
from tests.support import KEY, Child, initialize


class Stock:
    made = count()

    def __init__(self):
        self.number = next(self.made)

    @tool
    async def instance(self) -> int:
        return self.number


def counting_child():
    runs = count(1)

    @asynccontextmanager
    async def lifespan():
        yield next(runs)

    child = Server("child", lifespan=lifespan)
    child.add(Stock)

    @child.tool
    async def state(ctx: Context) -> int:
        return ctx.state

    return child


def parent_of(child):
    parent = Server("parent")
    parent.mount(child)
    return parent


@pytest.mark.anyio
async def test_two_runs_of_one_child_do_not_disturb_each_other():
    child = counting_child()
    async with Client(parent_of(child)) as first:
        instance = (await first.call_tool("instance")).text
        async with Client(parent_of(child)) as second:
            assert (await second.call_tool("state")).text == "2"
            assert (await second.call_tool("instance")).text != instance
            assert (await first.call_tool("state")).text == "1"
        assert (await first.call_tool("state")).text == "1"
        assert (await first.call_tool("instance")).text == instance


@pytest.mark.anyio
async def test_a_plugin_cannot_run_twice_at_once():
    child = Server("child")
    child.use(Plugin())
    async with parent_of(child).running():
        for other in (parent_of(child), child):
            with pytest.raises(StartupError, match="running in another server"):
                async with other.running():
                    pass


@pytest.mark.anyio
async def test_a_child_takes_no_parts_while_its_parent_runs():
    child = Server("child")
    changes = (
        lambda: child.add(Stock),
        lambda: child.use(Plugin()),
    )
    async with parent_of(child).running():
        for change in changes:
            with pytest.raises(DefinitionError, match="before the server starts"):
                change()
    for change in changes:
        change()


@pytest.mark.anyio
async def test_nothing_of_a_run_stays_in_the_server():
    made = []

    class Held:
        def __init__(self):
            made.append(weakref.ref(self))

        @tool
        def plain(self) -> None:
            pass

    server = Server("s", lifespan=lambda: Held())
    server.add(Held)
    async with Client(server) as client:
        await client.call_tool("plain")
        await server.handle(b'{"jsonrpc":"2.0","id":1,"method":"ping"}')
    del client
    gc.collect()
    assert [reference() for reference in made] == [None, None]


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("fresh", [False, True], ids=["one server", "new servers"])
async def test_a_process_can_have_more_runs_than_secrets(fresh):
    server = Server("s")
    for _ in range(1_040):
        if fresh:
            server = Server("s")
        async with server.running():
            reply = await server.handle(json.dumps(initialize()).encode())
        assert "result" in json.loads(reply)


def test_a_parent_that_is_gone_has_no_hold_on_its_child():
    def mount_in_a_parent():
        parent = Server("parent")
        parent.tool(lambda: id(parent), name="taken")
        parent.mount(child)

    child = Server("child")
    mount_in_a_parent()
    gc.collect()
    child.tool(lambda: 2, name="taken")
    child.remove_tool("taken")


def test_a_script_that_is_imported_twice_gets_a_warning(tmp_path):
    (tmp_path / "tools.py").write_text(
        "from main import server\nserver.tool(lambda: 1, name='one')\n"
    )
    (tmp_path / "main.py").write_text(
        "from arbormcp import Server\nserver = Server('s')\n"
        "if __name__ == '__main__':\n    import tools\n    server.run()\n"
    )
    with Child(tmp_path / "main.py") as child:
        child.rest()
        assert "main.py was imported twice" in child.stderr


@pytest.mark.parametrize("kind", ["async def", "def"])
def test_a_failed_lifespan_prints_its_cause_and_few_frames(tmp_path, backend, kind):
    (tmp_path / "main.py").write_text(
        f"from arbormcp import Server\n{kind} lifespan():\n"
        "    raise OSError('no database')\n    yield\n"
        "Server('s', lifespan=lifespan).run()\n"
    )
    with Child(tmp_path / "main.py", env={"MCP_BACKEND": backend}) as child:
        assert child.wait() == 1
    frames = [line for line in child.stderr.splitlines() if 'File "' in line]
    assert "OSError: no database" in child.stderr
    assert any("line 3, in lifespan" in frame for frame in frames)
    assert sum("main.py" not in frame for frame in frames) <= 1


@pytest.mark.parametrize("key", ["", "k" * 32])
def test_a_foreign_hosts_workers_need_a_state_key(monkeypatch, caplog, key):
    monkeypatch.setenv("WEB_CONCURRENCY", "2")
    monkeypatch.setenv("MCP_STATE_KEY", key)
    Server("s").http_app(HTTPConfig(api_key=KEY))
    assert ("MCP_STATE_KEY" in caplog.text) == (not key)


@pytest.mark.parametrize("threshold", [None, 12_345])
def test_a_run_leaves_the_collector_as_it_was(threshold, backend):
    script = f"""
import contextlib, gc, sys
from arbormcp import Server

def state():
    return gc.get_threshold()[0], gc.get_freeze_count() > 1000, gc.isenabled()

@contextlib.contextmanager
def lifespan(server):
    print("during", state(), file=sys.stderr)
    yield

if {threshold}:
    gc.set_threshold({threshold})
before = state()
Server("s", lifespan=lifespan).run()
assert state() == before
"""
    with Child("-c", script, env={"MCP_BACKEND": backend}) as child:
        child.rest()
        assert child.wait() == 0, child.stderr
        assert f"during {threshold or 2000, not threshold, True}" in child.stderr
