"""Two replicas, on asyncio and on trio, and a real Redis behind a round-robin proxy."""

from contextlib import ExitStack, asynccontextmanager, contextmanager
from types import SimpleNamespace
from typing import Literal

import anyio
import httpx2
import pytest
from mcp import Client, MCPError, Method
from mcp.client.extension import ClientExtension, ResultClaim
from mcp.client.streamable_http import streamable_http_client
from mcp_types import CallToolResult, ElicitResult, RequestParams, Result

from tests.support import (
    KEY,
    PATIENCE,
    call,
    events,
    legacy,
    request,
    serving_http,
    text_of,
    until,
    wait_until,
)
from tests.support.fleet import (
    SERVER,
    STATE_KEY,
    TASKS,
    Redis,
    about_task,
    accept,
    assert_needs_store,
    posix_only,
    round_robin,
    start_task,
    task_when,
)

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.filterwarnings("ignore::mcp.MCPDeprecationWarning"),
]
both_eras = pytest.mark.parametrize("mode", ["auto", "legacy"])


@pytest.fixture
def anyio_backend():
    """Of the client."""
    return "asyncio"


@contextmanager
def replicas(redis, **env):
    env |= {"MCP_STORE_URL": redis.url, "MCP_STATE_KEY": STATE_KEY}
    with (
        serving_http(SERVER, env=env) as one,
        serving_http(SERVER, env={**env, "MCP_BACKEND": "trio"}) as other,
    ):
        yield one, other


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    redis = Redis(tmp_path_factory.mktemp("redis"))
    with ExitStack() as stack:
        redis.start()
        stack.callback(redis.stop)
        webs = stack.enter_context(replicas(redis))
        port = stack.enter_context(round_robin(*(web.port for web in webs)))
        yield SimpleNamespace(
            webs=webs, port=port, log=lambda: "".join(web.child.stderr for web in webs)
        )


class TaskId(RequestParams):
    task_id: str
    input_responses: dict | None = None


class Started(Result):
    result_type: Literal["task"]
    task_id: str


class Polled(Result):
    status: str = ""
    input_requests: dict | None = None
    result: dict | None = None


class Tasks(ClientExtension):
    """The official client has a place for this extension, but does not come with it."""

    identifier = "io.modelcontextprotocol/tasks"
    resolved = 0

    def claims(self):
        return [ResultClaim(result_type="task", model=Started, resolve=self.resolve)]

    async def resolve(self, started, context):
        async def send(verb, **params):
            method = Method(f"tasks/{verb}", TaskId, Polled, name_param="taskId")
            return await context.session.request(
                method, TaskId(task_id=started.task_id, **params)
            )

        while (task := await send("get")).status != "completed":
            if task.input_requests:
                await send(
                    "update",
                    input_responses=dict.fromkeys(task.input_requests, accept("Task")),
                )
        self.resolved += 1
        return CallToolResult.model_validate(task.result)


@asynccontextmanager
async def official(port, mode, **options):
    async def answer(context, params):
        return ElicitResult(**accept("Ada"))

    with anyio.fail_after(PATIENCE):
        async with httpx2.AsyncClient(
            headers={"Authorization": f"Bearer {KEY}"},
            trust_env=False,
            timeout=PATIENCE,
        ) as http:
            transport = streamable_http_client(
                f"http://127.0.0.1:{port}/mcp", http_client=http
            )
            async with Client(
                transport, mode=mode, elicitation_callback=answer, **options
            ) as client:
                yield client


async def said(client, tool):
    return (await client.call_tool(tool)).content[0].text


@both_eras
async def test_elicitation(fleet, mode):
    async with official(fleet.port, mode) as client:
        assert len({await said(client, "pid") for _ in range(6)}) == 2
        assert [await said(client, "greet") for _ in range(3)] == ["Hello, Ada"] * 3


@both_eras
async def test_cancellation(fleet, mode):
    async with official(fleet.port, mode) as client:
        await client.list_tools()
        async with anyio.create_task_group() as group:
            group.start_soon(client.call_tool, "work", {"label": mode, "seconds": 100})
            await until(lambda: f"<{mode} began>" in fleet.log())
            group.cancel_scope.cancel()
        await until(lambda: f"<{mode} cancelled>" in fleet.log())


@both_eras
async def test_log_levels(fleet, mode):
    heard = []

    async def hear(params):
        heard.append(params.data)

    async with official(
        fleet.port, mode, logging_callback=hear, log_level="debug"
    ) as client:
        if mode == "legacy":
            await client.set_logging_level("debug")
        for _ in range(4):
            await client.call_tool("chat")
        await until(lambda: heard.count("big") == 4)
    assert heard.count("small") == 4


@both_eras
async def test_subscriptions(fleet, mode):
    heard = []

    async def hear(message):
        heard.append(str(message.params.uri))

    async def hear_from_each():
        for number, web in enumerate(fleet.webs):
            while (
                f"a://{number}" not in heard
            ):  # a session's stream opens in the background
                web.ask(call("touch", {"uri": "a://unwatched"}))
                web.ask(call("touch", {"uri": f"a://{number}"}))
                await anyio.sleep(0.05)

    async with official(fleet.port, mode, message_handler=hear) as client:
        if mode == "legacy":
            await client.subscribe_resource("a://0")
            await client.subscribe_resource("a://1")
            await hear_from_each()
        else:
            async with client.listen(resource_subscriptions=["a://0", "a://1"]):
                await hear_from_each()
    assert set(heard) == {"a://0", "a://1"}


async def test_tasks(fleet):
    tasks = Tasks()
    async with official(fleet.port, "auto", extensions=[tasks]) as client:
        assert [await said(client, "greet") for _ in range(3)] == ["Hello, Task"] * 3
        assert await said(client, "ask_then_detach") == "Later, Ada"
    assert tasks.resolved == 4


@pytest.mark.parametrize("step", [1, -1])
def test_what_one_replica_ends_is_ended_on_the_other(fleet, step):
    one, other = fleet.webs[::step]
    id = start_task(one, label="far", seconds=100)
    about_task(other, "cancel", id)
    one.child.logged("<far cancelled>")
    task_when(other, id, "cancelled")

    session = one.session()
    with one.stream("GET", "/mcp", headers=session) as stream:
        assert other.delete("/mcp", headers=session).status_code == 200
        assert list(events(stream)) == []
    assert one.ask(legacy("ping"), session).status_code == 404


@contextmanager
def cut_off(redis):
    """Keeps the user "one" from the store. Other workers reach it as usual."""
    redis.command("ACL", "SETUSER", "one", "off")
    redis.command("CLIENT", "KILL", "USER", "one")
    yield
    redis.command("ACL", "SETUSER", "one", "on")


def test_a_worker_that_was_cut_off_gets_its_answers_and_cancellations(redis, backend):
    redis.command("ACL", "SETUSER", "one", "on", ">open-sesame", "~*", "&*", "+@all")
    env = {"MCP_BACKEND": backend, "MCP_STORE_URL": redis.url}
    own_url = f"redis://one:open-sesame@127.0.0.1:{redis.port}"
    with (
        serving_http(SERVER, env={**env, "MCP_STORE_URL": own_url}) as one,
        serving_http(SERVER, env=env) as other,
    ):
        asking, working = start_task(one, "greet"), start_task(one, seconds=100)
        task_when(other, asking, "input_required")
        with cut_off(redis):
            answer = {"name": accept("Ada")}
            assert about_task(other, "update", asking, inputResponses=answer).is_success
            assert about_task(other, "cancel", working).is_success
        assert text_of(task_when(other, asking, "completed")) == "Hello, Ada"
        task_when(other, working, "cancelled")


async def test_the_rate_limit_counts_across_replicas(redis):
    with (
        replicas(redis, MCP_CALLS_PER_MINUTE=4) as webs,
        round_robin(*(web.port for web in webs)) as port,
    ):
        async with official(port, "auto") as modern, official(port, "legacy") as older:
            for client in (modern, modern, older, older):
                await said(client, "pid")
            for client in (modern, older):
                with pytest.raises(MCPError, match=r"4 calls a minute\. Retry in"):
                    await said(client, "pid")
        redis.stop()
        assert_needs_store(webs[0].ask(call("pid")))


async def test_killing_a_replica(redis):
    with replicas(redis) as (one, other), round_robin(one.port, other.port) as port:
        async with official(port, "auto") as modern, official(port, "legacy") as older:
            finished, orphan, alive = (
                start_task(one),
                start_task(one, "greet"),
                start_task(other, "greet"),
            )
            task_when(other, finished, "completed")
            one.child.process.kill()
            one.child.wait()
            assert [await said(modern, "greet"), await said(older, "greet")] == [
                "Hello, Ada"
            ] * 2
        assert "has died" in task_when(other, orphan, "failed")["error"]["message"]
        assert text_of(task_when(other, finished, "completed")) == "work"
        assert (
            redis.command("KEYS", "*:lease:*").count("lease") == 1
        )  # renewed, past its first ten seconds
        task_when(other, alive, "input_required")


def test_restarting_redis(redis, tmp_path):
    listen = request(
        "subscriptions/listen", {"notifications": {"resourceSubscriptions": ["a://b"]}}
    )
    with replicas(redis) as (one, other), other.streamed(listen) as listening:
        heard = events(listening)
        next(heard)
        session, ended = one.session(capabilities={"elicitation": {}}), one.session()
        forgotten = start_task(one, "greet")
        leases = redis.command("KEYS", "*:lease:*").split()
        redis.command("SAVE")  # it comes back knowing only this much
        about_task(one, "cancel", forgotten)
        one.delete("/mcp", headers=ended)
        asking, finishing = (
            start_task(one, "greet"),
            start_task(other, until=str(tmp_path / "go")),
        )

        redis.stop()
        (tmp_path / "go").touch()
        for web in (one, other):
            web.child.logged("is out of reach")
            assert web.get("/readyz").status_code == 200
            assert text_of(web.ask(call("work")).json()) == "work"
            assert (
                text_of(web.ask(legacy("tools/call", {"name": "work"}), session).json())
                == "work"
            )
            assert web.ask(legacy("ping"), ended).status_code == 404
            assert (
                not web.ask(call("touch", {"uri": "a://b"}))
                .json()["result"]
                .get("isError")
            )
            assert_needs_store(web.ask(call("work", capabilities=TASKS)))
            assert_needs_store(web.ask(listen))
            assert_needs_store(
                web.ask(legacy("tools/call", {"name": "greet"}), session)
            )
        assert_needs_store(about_task(other, "get", asking))

        redis.start()
        assert next(heard)["params"]["uri"] == "a://b"
        assert text_of(task_when(one, finishing, "completed")) == "work"
        task_when(other, asking, "input_required")
        redis.command("DEL", *leases)  # rather than wait for them to lapse
        task_when(other, forgotten, "failed")
        about_task(other, "update", asking, inputResponses={"name": accept("Ada")})
        assert text_of(task_when(other, asking, "completed")) == "Hello, Ada"
        wait_until(
            lambda: redis.command("KEYS", "*:session:ended:*"),
            "the ended session to be saved again",
        )
        assert "Traceback" not in one.child.stderr + other.child.stderr


@posix_only
async def test_workers_without_a_store_serve_ordinary_clients():
    with serving_http(SERVER, env={"MCP_WORKERS": 2}) as web:
        async with (
            official(web.port, "auto") as modern,
            official(web.port, "legacy") as older,
        ):
            assert await said(modern, "greet") == "Hello, Ada"
            for client in (modern, older):
                with anyio.move_on_after(0.1):
                    await client.call_tool("work", {"seconds": 0.5})
                assert await said(client, "work") == "work"


@posix_only
def test_shutdown_saves_a_task_that_finishes_during_an_outage(backend, redis, tmp_path):
    env = {"MCP_BACKEND": backend, "MCP_STORE_URL": redis.url}
    with serving_http(SERVER, env=env) as web:
        id = start_task(web, label="saved", until=str(tmp_path / "go"))
        redis.stop()
        web.child.process.terminate()
        web.child.logged("is out of reach")
        wait_until(lambda: web.get("/readyz").status_code == 503)
        (tmp_path / "go").touch()
        web.child.logged("<saved ended>")
        # The first save follows the handler at once. The server still waits to save.
        assert web.get("/readyz").status_code == 503
        redis.start()
        assert web.child.wait() == 0
    with serving_http(SERVER, env=env) as web:
        assert text_of(task_when(web, id, "completed")) == "saved"
