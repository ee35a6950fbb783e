"""`arbormcp.testing.Client`."""

from dataclasses import dataclass
from typing import Literal

import anyio
import pytest

from arbormcp import (
    Context,
    Declined,
    Error,
    Limits,
    RPCError,
    Server,
    StartupError,
    ToolError,
)
from arbormcp.auth import Principal
from arbormcp.content import Image, Message, Text
from arbormcp.testing import Client

pytestmark = pytest.mark.anyio

REVISIONS = ["2026-07-28", "2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05"]
both_eras = pytest.mark.parametrize("revision", REVISIONS[:2])


@dataclass
class Point:
    x: int
    y: int


@pytest.fixture
def events():
    return []


@pytest.fixture
def server(events):
    async def lifespan():
        events.append("start")
        yield
        events.append("stop")

    server = Server("shop", lifespan=lifespan, limits=Limits(max_body_bytes=10_000))

    @server.tool
    def mirror(point: Point) -> Point:
        return Point(point.y, point.x)

    @server.tool
    async def work(ctx: Context) -> Image:
        await ctx.report_progress(1, 2, "half")
        await ctx.debug({"step": 1})
        return Image(b"\x00\xff", "image/png")

    @server.tool
    async def interview(ctx: Context) -> str:
        await ctx.elicit("Ready?")
        point, count = (
            await ctx.elicit("Where?", Point),
            await ctx.elicit("How many?", int),
        )
        await ctx.elicit_url("Sign in.", "https://example.com")
        answer, roots = await ctx.sample("Hi"), await ctx.list_roots()
        return f"{point} {count} {answer.text} {roots[0].uri}"

    @server.tool(scopes=["admin"])
    async def whoami(ctx: Context) -> str:
        return ctx.principal.id if ctx.principal else "local"

    @server.tool
    async def fail(politely: bool = False) -> None:
        raise ToolError("Sorry.") if politely else KeyError("hunter2")

    @server.resource("point://{x}")
    def point(x: int) -> bytes:
        return bytes([10 // x])

    @server.prompt
    def greet(tone: Literal["warm", "wry", "cold"]) -> str:
        return f"Be {tone}."

    return server


@pytest.mark.parametrize("revision", REVISIONS)
async def test_every_feature_at_every_revision(server, revision):
    async with Client(server, revision=revision) as client:
        assert (await client.list_tools())[0].name == "mirror"
        result = await client.call_tool("mirror", {"point": Point(1, 2)})
        assert (result.text, result.is_error) == ('{"x":2,"y":1}', False)
        assert result.structured_content == (
            {"x": 2, "y": 1} if revision >= "2025-06-18" else None
        )

        assert (await client.call_tool("work")).content == [
            Image(b"\x00\xff", "image/png")
        ]
        assert client.progress == [(1, 2, "half" if revision >= "2025-03-26" else None)]
        assert client.logs == [("debug", {"step": 1})]

        assert await client.list_resources() == []
        assert (await client.list_resource_templates())[0].uri_template == "point://{x}"
        assert (await client.read_resource("point://5"))[0].blob == b"\x02"
        assert (await client.list_prompts())[0].arguments[0].name == "tone"
        prompt = await client.get_prompt("greet", {"tone": "wry"})
        assert prompt.messages == [Message("user", Text("Be wry."))]
        assert await client.complete("greet", "tone", "w") == ["warm", "wry"]


async def test_the_newest_revision_is_the_default_and_the_codec_is_real(server):
    async with Client(server) as client:
        assert (await client.request("tools/list"))["resultType"] == "complete"
        with pytest.raises(RPCError, match=r"10,?000"):
            await client.call_tool("mirror", {"point": "x" * 10_000})


async def test_lists_are_read_to_their_last_page():
    server = Server("many")
    for number in range(2500):
        server.resource(f"n://{number}", name="n")(lambda: "")
    async with Client(server) as client:
        assert "nextCursor" in await client.request("resources/list")
        assert len(await client.list_resources()) == 2500


@both_eras
async def test_scripted_answers(server, revision):
    answers = [True, Point(1, 2), 3, True, "Hello", ["file:///home"]]
    async with Client(server, revision=revision, answers=answers) as client:
        assert (
            await client.call_tool("interview")
        ).text == "Point(x=1, y=2) 3 Hello file:///home"
        assert [asked["message"] for asked in client.questions[:3]] == [
            "Ready?",
            "Where?",
            "How many?",
        ]


@both_eras
@pytest.mark.parametrize(
    ("answer", "words"),
    [(False, "declined"), (Declined(), "declined"), (Declined("cancel"), "dismissed")],
)
async def test_refusals_from_a_function(server, revision, answer, words):
    async def later(params):
        return answer

    for answers in (lambda params: answer, later):
        async with Client(server, revision=revision, answers=answers) as client:
            result = await client.call_tool("interview")
            assert result.is_error and words in result.text


@both_eras
async def test_a_faulty_script_fails_the_test(server, revision):
    for answers, words in [
        ([True], r"No scripted answer .* Where\?"),
        ([True, 5], "fields x, y"),
    ]:
        async with Client(server, revision=revision, answers=answers) as client:
            with pytest.raises(AssertionError, match=words):
                await client.call_tool("interview")
            assert not (await client.call_tool("work")).is_error
    async with Client(server, revision=revision) as client:
        with pytest.raises(RPCError, match="supports elicitation"):
            await client.call_tool("interview")


@both_eras
async def test_principals_and_scopes(server, revision):
    async with (
        Client(server, revision=revision) as local,
        Client(
            server, revision=revision, principal=Principal("ada", ["admin"])
        ) as admin,
        Client(server, revision=revision, principal=Principal("bob")) as guest,
    ):
        assert [(await one.call_tool("whoami")).text for one in (local, admin)] == [
            "local",
            "ada",
        ]
        assert "whoami" not in [tool.name for tool in await guest.list_tools()]
        with pytest.raises(RPCError) as refused:
            await guest.call_tool("whoami")
        assert refused.value.code == 403


@both_eras
async def test_the_real_exception_on_request(server, revision):
    async with Client(server, revision=revision) as client:
        masked = await client.call_tool("fail")
        assert masked.is_error and "hunter2" not in masked.text
    async with Client(server, revision=revision, raise_errors=True) as client:
        with pytest.raises(KeyError, match="hunter2") as raised:
            await client.call_tool("fail")
        assert raised.traceback[-1].name == "fail"
        with pytest.raises(ZeroDivisionError):
            await client.read_resource("point://0")
        assert (await client.call_tool("fail", {"politely": True})).text == "Sorry."


@both_eras
async def test_the_server_runs_as_long_as_whoever_started_it(server, events, revision):
    client = Client(server, revision=revision)
    with pytest.raises(ValueError, match="bare"):
        async with client:
            async with Client(server):
                pass
            assert events == ["start"]
            raise ValueError("bare")
    assert events == ["start", "stop"]
    with pytest.raises(Error, match="async with"):
        await client.list_tools()
    async with server.running():
        for _ in range(2):
            async with client:
                assert await client.list_tools()
        assert events == ["start", "stop", "start"]


async def test_a_failed_start_is_raised():
    with pytest.raises(StartupError, match="ZeroDivisionError"):
        async with Client(Server("x", lifespan=lambda: 1 / 0)):
            pass


@both_eras
async def test_calls_overlap_and_can_be_cancelled(server, revision):
    began, ended = anyio.Event(), anyio.Event()

    @server.tool
    async def hang() -> None:
        began.set()
        try:
            await anyio.sleep_forever()
        finally:
            ended.set()

    async with Client(server, revision=revision) as client:
        async with anyio.create_task_group() as group:
            group.start_soon(client.call_tool, "hang")
            await began.wait()
            assert not (await client.call_tool("work")).is_error
            group.cancel_scope.cancel()
        assert ended.is_set()


async def test_other_notifications_are_captured(server):
    async with Client(server, revision="2025-11-25") as client:
        server.remove_tool("fail")
        with anyio.fail_after(30):
            while not client.notifications:
                await anyio.wait_all_tasks_blocked()
        assert client.notifications[0]["method"] == "notifications/tools/list_changed"


def test_misuse_is_explained(server):
    with pytest.raises(ValueError, match="2025-11-25"):
        Client(server, revision="latest")
    with pytest.raises(TypeError, match="a list"):
        Client(server, answers="yes")
    with pytest.raises(TypeError, match="from_class"):
        Client(Point)
