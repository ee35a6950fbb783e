"""The LangChain adapter, in a real LangGraph ToolNode."""

import asyncio
import gc
import threading
from dataclasses import dataclass

import anyio
import pytest
from anyio.from_thread import start_blocking_portal
from langchain_core.messages import AIMessage
from langchain_core.tools import StructuredTool
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode

from arbormcp import (
    Client,
    Context,
    DefinitionError,
    Error,
    RPCError,
    Server,
    ToolError,
    service,
    tool,
)
from arbormcp.content import Image, Text, ToolResult
from arbormcp.langchain import to_tools
from tests.support import Child, wait_until

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"  # LangChain has no other


@dataclass
class Total:
    value: int


@service("maths")
class Maths:
    def __init__(self, offset=0):
        self.offset = offset

    @tool
    def add(self, a: int, b: int) -> Total:
        """Add two numbers."""
        return Total(a + b + self.offset)

    @tool
    async def fail(self, how: str) -> str:
        deliberate = {
            "politely": ToolError("Out of stock."),
            "rpc": RPCError(-32000, "Upstream is down."),
        }
        raise deliberate.get(how, RuntimeError(how))

    @tool(timeout=0.01)
    async def hang(self) -> None:
        await anyio.sleep_forever()

    @tool
    def picture(self) -> list[str | Image]:
        return ["A dot.", Image(b"dot", "image/png")]


def graph_of(tools):
    return (
        StateGraph(MessagesState)
        .add_node("tools", ToolNode(tools))
        .add_edge(START, "tools")
        .compile()
    )


def asking(*calls):
    tool_calls = [
        {"name": name, "args": args, "id": str(id)}
        for id, (name, args) in enumerate(calls)
    ]
    return {"messages": [AIMessage("", tool_calls=tool_calls)]}


async def run(tools, *calls):
    return (await graph_of(tools).ainvoke(asking(*calls)))["messages"][1:]


async def test_success_and_every_kind_of_failure_in_one_step():
    good, *failed = await run(
        await to_tools(Maths),
        ("add", {"a": 1, "b": "2"}),
        ("add", {"a": "one"}),
        ("fail", {"how": "politely"}),
        ("fail", {"how": "rpc"}),
        ("fail", {"how": "hunter2"}),
        ("hang", {}),
    )
    assert (good.status, good.content, good.artifact) == (
        "success",
        '{"value":3}',
        {"value": 3},
    )
    expected = ["- b: ", "Out of stock.", "Upstream is down.", "incident", "timed out"]
    for message, words in zip(failed, expected, strict=True):
        assert message.status == "error"
        assert words in message.content and "hunter2" not in message.content


async def test_a_model_sees_the_schema_and_gets_images():
    tools = await to_tools(Maths)
    assert all(isinstance(one, StructuredTool) for one in tools)
    offered = convert_to_openai_tool(tools[0])["function"]
    assert (offered["description"], offered["parameters"]["required"]) == (
        "Add two numbers.",
        ["a", "b"],
    )
    assert tools[-1].args == {}
    [message] = await run(tools, ("picture", {}))
    image = {"type": "image", "base64": "ZG90", "mime_type": "image/png"}
    assert message.content == [{"type": "text", "text": "A dot."}, image]


async def test_resolvers_of_both_kinds():
    async def later(cls):
        return cls(20)

    for resolver, value in [(lambda cls: cls(10), 12), (later, 22)]:
        [message] = await run(
            await to_tools(Maths, resolver=resolver), ("add", {"a": 1, "b": 1})
        )
        assert message.artifact == {"value": value}
    with pytest.raises(DefinitionError, match="returned None"):
        await to_tools(Maths, resolver=lambda cls: None)


async def test_an_instance_that_needs_closing_is_refused():
    class Closing(Maths):
        def __enter__(self): ...
        def __exit__(self, *exception): ...

    for cls, resolver in [(Closing, None), (Maths, lambda cls: Closing())]:
        with pytest.raises(DefinitionError, match=r"server\.running\(\)"):
            await to_tools(cls, resolver=resolver)


async def test_a_running_server_keeps_its_state_middleware_and_argument_names():
    def lifespan():
        yield "state"

    server = Server("x", lifespan=lifespan)

    @server.tool
    def names(config: str, run_manager: str, self: str, ctx: Context) -> str:
        return " ".join([config, run_manager, self, ctx.state])

    @server.middleware
    async def shout(ctx, call_next):
        return (await call_next()).upper()

    arguments = {"config": "a", "run_manager": "b", "self": "c"}
    with pytest.raises(Error, match="not running"):
        await to_tools(server)
    async with server.running():
        tools = await to_tools(server)
        assert (await run(tools, ("names", arguments)))[0].content == "A B C STATE"
        with pytest.raises(Error, match="ainvoke"):
            tools[0].invoke(arguments)
    with pytest.raises(Error, match="not running"):
        await tools[0].ainvoke(arguments)


def test_a_synchronous_graph():
    graph = graph_of(asyncio.run(to_tools(Maths)))
    messages = graph.invoke(asking(*[("add", {"a": n, "b": 1}) for n in range(8)]))[
        "messages"
    ][1:]
    assert [message.artifact["value"] for message in messages] == list(range(1, 9))


def test_a_server_on_another_loop(backend):
    server = Server("x")

    @server.tool
    async def where() -> str:
        return threading.current_thread().name

    with (
        start_blocking_portal(backend) as portal,
        portal.wrap_async_context_manager(server.running()),
    ):
        home = portal.call(where)
        [found] = portal.call(to_tools, server)
        assert found.invoke({}) == asyncio.run(found.ainvoke({})) == home


def test_threads_end_with_the_tools():
    before = set(threading.enumerate())
    tools = asyncio.run(to_tools(Maths))
    [worker] = [
        one
        for one in set(threading.enumerate()) - before
        if one.name == "arbormcp worker"
    ]
    del tools
    wait_until(lambda: gc.collect() >= 0 and not worker.is_alive(), "the thread to end")


def test_without_the_extra_it_says_what_to_install():
    with Child(
        "-c",
        "import sys; sys.modules['langchain_core'] = None; import arbormcp.langchain",
    ) as child:
        assert child.wait() == 1
        assert "'langchain' extra" in child.stderr


@pytest.mark.parametrize("content", [[], [Text("")], [Image(b"dot", "image/png")]])
@pytest.mark.parametrize("is_error", [False, True])
async def test_the_model_reads_the_data_of_a_result_with_no_text(content, is_error):
    server = Server("s")

    @server.tool
    def total() -> ToolResult:
        return ToolResult(content, {"total": 3641}, is_error)

    async with server.running():
        (message,) = await run(await to_tools(server), ("total", {}))
    assert '{"total":3641}' in str(message.content)


async def test_the_model_reads_that_a_call_which_timed_out_may_have_run():
    server = Server("s")
    server.tool(name="pay")(anyio.sleep_forever)
    async with Client(server, timeout=1) as client:
        (message,) = await run(await to_tools(client), ("pay", {}))
    assert message.status == "error" and "may have run" in message.content
