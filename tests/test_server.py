"""Declarations, settings, errors and limits, through an embedded server."""

import asyncio
import functools
import json
import random
import threading
from typing import Annotated

import anyio
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from arbormcp import (
    Context,
    DefinitionError,
    Error,
    HTTPConfig,
    Limits,
    NotFound,
    RPCError,
    Server,
    StartupError,
    ToolAnnotations,
    ToolError,
)
from arbormcp.content import Image
from arbormcp.testing import Client
from tests.support import call, legacy, notification, request
from tests.support.sample_server import server as sample

pytestmark = pytest.mark.anyio


def serving(function, server=None, **options):
    server = server or Server("s")
    server.tool(function, name="it", **options)
    return Client(server)


async def handle(server, message):
    reply = await server.handle(json.dumps(message).encode())
    return reply and json.loads(reply)


async def test_decorators_return_their_function_and_take_options():
    server = Server("s")

    def plain() -> str:
        """From the docstring."""

    assert (
        server.tool(plain)
        is server.tool("other")(plain)
        is server.prompt()(plain)
        is server.resource("a://b")(plain)
        is plain
    )
    server.tool(
        plain,
        name="third",
        title="Third",
        description="Given.",
        annotations=ToolAnnotations.READ_ONLY,
    )
    async with Client(server) as client:
        listed = await client.list_tools()
    assert [(one.name, one.title, one.description) for one in listed] == [
        ("plain", None, "From the docstring."),
        ("other", None, "From the docstring."),
        ("third", "Third", "Given."),
    ]
    assert listed[2].annotations.read_only_hint


@pytest.mark.parametrize(
    ("preset", "hints"),
    [
        ("READ_ONLY", (True, False, True)),
        ("IDEMPOTENT_WRITE", (False, False, True)),
        ("MUTABLE_WRITE", (False, False, False)),
        ("DESTRUCTIVE", (False, True, False)),
    ],
)
async def test_annotation_presets(preset, hints):
    async with serving(
        lambda: None, annotations=getattr(ToolAnnotations, preset)
    ) as client:
        [listed] = (await client.request("tools/list"))["tools"]
    assert listed["annotations"] == dict(
        zip(("readOnlyHint", "destructiveHint", "idempotentHint"), hints, strict=True)
    )


def lookup(id: int): ...


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda server: server.tool(server.tool(lookup)), "already declared"),
        (lambda server: server.tool(lookup, timeot=3), "unknown option timeot="),
        (lambda server: server.tool(lookup, timeout=-1), "positive"),
        (lambda server: server.tool(lookup, task="maybe"), "task="),
        (lambda server: server.tool(lookup, scopes=['a"b']), "scope"),
        (lambda server: server.tool(lookup, annotations="safe"), "ToolAnnotations"),
        (lambda server: server.tool(lookup, meta={"a": object()}), "JSON"),
        (lambda server: server.resource(lookup), "needs a URI"),
        (lambda server: server.resource("no scheme")(lookup), "not a URI"),
        (
            lambda server: server.resource("a://{key}")(lookup),
            "add a parameter for {key}",
        ),
        (lambda server: server.resource("a://b")(lookup), "give 'id' a default"),
        (
            lambda server: server.prompt(lookup, complete={"key": str}),
            "not a parameter",
        ),
        (lambda server: server.middleware(lookup), "async def"),
    ],
)
def test_a_mistake_names_the_function_and_the_fix(declare, message):
    with pytest.raises(DefinitionError, match=f"lookup.*{message}"):
        declare(Server("s"))


def test_a_name_that_hosts_refuse_gets_a_warning_at_its_declaration():
    with pytest.warns(UserWarning, match="Some hosts refuse") as caught:
        Server("s").tool(name="files.read")(lookup)
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("MCP_TRANSPORT", "pigeon"),
        ("PORT", "99999"),
        ("PORT", "eighty"),
        ("MCP_AUTH_DISABLED", "maybe"),
        ("MCP_AUTH_DISABLED", "true"),  # beside a key
        ("MCP_MAX_BODY_BYTES", "0"),
        ("MCP_ALLOWED_HOSTS", "https://a.example"),
        ("MCP_ALLOWED_ORIGINS", "a.example"),
        ("MCP_HTTP_SERVER", "apache"),
        ("MCP_STATE_KEY", "hunter2"),
        ("MCP_STORE_URL", "postgres://app:hunter2@db"),
        ("MCP_CALL_TIMEOUT", "nan"),
        ("MCP_TLS_CERTFILE", "absent.pem"),
    ],
)
async def test_a_bad_setting_stops_start_up_and_is_named(monkeypatch, variable, value):
    for name, text in {
        "MCP_TRANSPORT": "http",
        "MCP_API_KEY": "key",
        "PORT": "0",
        variable: value,
    }.items():
        monkeypatch.setenv(name, text)
    with pytest.raises(StartupError, match=variable) as caught, anyio.fail_after(20):
        await Server("s").serve(
            host="127.0.0.1", http=HTTPConfig() if "TLS" in variable else None
        )
    assert "hunter2" not in str(caught.value)


def test_an_argument_beats_the_environment(monkeypatch):
    for name, value in {
        "PORT": " 81 ",
        "MCP_API_KEY": "hunter2",
        "MCP_CALL_TIMEOUT": "7",
        "MCP_GRACE_PERIOD": "",
    }.items():
        monkeypatch.setenv(name, value)
    assert (
        HTTPConfig().port,
        HTTPConfig(port=0).port,
        HTTPConfig(auth_disabled=True).api_key,
    ) == (
        81,
        0,
        None,
    )
    assert (
        Limits().call_timeout,
        Limits(call_timeout=1).call_timeout,
        Limits().grace_period,
    ) == (7, 1, 10)
    assert "hunter2" not in repr(HTTPConfig())


async def test_handle_needs_a_running_server():
    with pytest.raises(Error, match="running"):
        await handle(sample, legacy("ping"))
    async with sample.running():
        assert await handle(sample, legacy("ping")) == {
            "jsonrpc": "2.0",
            "id": 1,
            "result": {},
        }
        assert await handle(sample, notification("anything")) is None


async def test_an_unknown_tool_gets_a_suggestion():
    async with Client(sample) as client:
        with pytest.raises(RPCError, match="Did you mean 'mirror'") as caught:
            await client.call_tool("mirorr")
    assert caught.value.code == -32602


@pytest.mark.parametrize(
    "params", [{}, {"arguments": None}, {"arguments": "{}"}, {"arguments": ""}]
)
async def test_absent_arguments_are_empty_ones(params):
    async with serving(lambda n=4: n) as client:
        assert (await client.request("tools/call", {"name": "it", **params}))[
            "content"
        ][0]["text"] == "4"


async def test_repair_can_be_turned_off_and_keys_ignored():
    def double(n: int) -> int:
        return 2 * n

    async with serving(
        double, Server("s", repair_arguments=False, ignored_arguments=["trace"])
    ) as client:
        assert (await client.call_tool("it", {"n": 5.0, "trace": 1})).text == "10"
        assert (await client.call_tool("it", {"n": "5"})).is_error


async def test_deliberate_errors_pass_through_task_groups():
    async def fail(kind: str) -> None:
        async def inner():
            raise {
                "tool": ToolError("No."),
                "rpc": RPCError(7, "Seven.", {"a": 1}),
                "gone": NotFound(),
            }[kind]

        async with anyio.create_task_group() as group:
            group.start_soon(inner)

    async with serving(fail) as client:
        assert (await client.call_tool("it", {"kind": "tool"})).text == "No."
        for kind, code, data in [("rpc", 7, {"a": 1}), ("gone", -32602, None)]:
            with pytest.raises(RPCError) as caught:
                await client.call_tool("it", {"kind": kind})
            assert (caught.value.code, caught.value.data) == (code, data)


@pytest.mark.parametrize(
    "error", [StopIteration(), TimeoutError(), SystemExit(3), asyncio.CancelledError()]
)
@pytest.mark.parametrize("kind", ["def", "async def"])
async def test_odd_exceptions_are_masked_too(error, kind):
    def plain():
        raise error

    async def coroutine():
        await anyio.sleep(0)
        raise error

    async with serving(plain if kind == "def" else coroutine) as client:
        assert "incident" in (await client.call_tool("it")).text


async def test_a_plain_wrapper_around_a_coroutine_function_is_awaited():
    async def inner(n: int) -> int:
        await anyio.sleep(0)
        return n

    async with serving(
        functools.wraps(inner)(lambda **arguments: inner(**arguments))
    ) as client:
        assert (await client.call_tool("it", {"n": 3})).structured_content == 3


@pytest.mark.parametrize(
    ("limits", "options"), [({"call_timeout": 0.05}, {}), ({}, {"timeout": 0.05})]
)
async def test_time_outs_work_for_plain_functions_too(limits, options):
    release = threading.Event()

    async def wait():
        await anyio.sleep_forever()

    for function in (wait, lambda: release.wait(60)):
        release.clear()
        async with serving(
            function, Server("s", limits=Limits(**limits)), **options
        ) as client:
            result = await client.call_tool("it")
            assert (result.is_error, "timed out after 0.05 s" in result.text) == (
                True,
                True,
            )
            release.set()  # Else the server would wait for the thread as it stops.


async def test_a_plain_function_that_timed_out_stops_at_its_next_use_of_the_context(
    hold_time_outs,
):
    release, ended, steps = threading.Event(), threading.Event(), []
    hold_time_outs(until=lambda: steps)

    def slow(ctx: Context) -> None:
        try:
            steps.append("began")
            release.wait(60)
            ctx.block_on(ctx.report_progress(1))
            steps.append("went on")
        finally:
            ended.set()

    async with serving(slow, timeout=0.05) as client:
        assert (await client.call_tool("it")).is_error
        release.set()
    assert (ended.wait(30), steps) == (True, ["began"])


async def test_a_result_past_the_cap_points_to_pagination():
    async with serving(
        lambda: "x" * 2000, Server("s", limits=Limits(max_result_bytes=1000))
    ) as client:
        result = await client.call_tool("it")
    assert result.is_error
    assert "MCP_MAX_RESULT_BYTES" in result.text
    assert "pagination" in result.text


@pytest.mark.parametrize("seed", range(3))
async def test_each_request_gets_at_most_one_reply_under_random_cancellation(seed):
    generator, server, replies = random.Random(seed), Server("s"), {}

    async def pause(turns):
        for _ in range(turns):
            await anyio.sleep(0)

    @server.tool
    async def work(turns: int, id: int) -> int:
        await pause(turns)
        return id

    async def ask(id, turns):
        replies[id] = await handle(
            server, call("work", {"turns": turns, "id": id}, id=id)
        )

    async def cancel(id, turns):
        await pause(turns)
        await handle(server, notification("notifications/cancelled", {"requestId": id}))

    async with server.running(), anyio.create_task_group() as group:
        for id in range(200):
            group.start_soon(ask, id, generator.randrange(6))
            if id % 2:
                group.start_soon(cancel, id, generator.randrange(6))
    answered = {
        id: reply["result"]["structuredContent"]
        for id, reply in replies.items()
        if reply
    }
    assert all(id == value for id, value in answered.items())
    assert set(range(0, 200, 2)) < set(answered) < set(range(200))


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(st.characters(), max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.text(max_size=3), inner, max_size=3)
    ),
    max_leaves=6,
)
METHODS = [
    "tools/call",
    "tools/list",
    "prompts/get",
    "resources/read",
    "completion/complete",
    "initialize",
    "tasks/get",
]
FIELDS = {
    "name": st.sampled_from(["add", "mirror", "review"]),
    "uri": st.sampled_from(["text://motd", "point://1/x"]),
    "arguments": st.dictionaries(st.sampled_from(["a", "b", "point", "code"]), JSON),
    **dict.fromkeys(
        [
            "cursor",
            "requestState",
            "inputResponses",
            "protocolVersion",
            "taskId",
            "ref",
        ],
        JSON,
    ),
}
PARAMS = st.fixed_dictionaries(
    {}, optional={name: values | JSON for name, values in FIELDS.items()}
)
MESSAGES = st.builds(
    lambda build, *parts: json.dumps(build(*parts)).encode(),
    st.sampled_from([request, legacy]),
    st.sampled_from(METHODS),
    PARAMS,
)


@settings(max_examples=40)
@given(
    st.lists(
        MESSAGES | st.binary() | JSON.map(lambda value: json.dumps(value).encode()),
        max_size=15,
    )
)
async def test_any_bytes_get_a_reply_or_nothing_and_never_an_incident(messages):
    async with sample.running():
        for message in messages:
            if reply := await sample.handle(message):
                assert json.loads(reply)["jsonrpc"] == "2.0"
                assert b"incident" not in reply


def test_what_another_framework_would_inject_is_never_left_to_the_model():
    from mcp.server import mcpserver as sdk

    def resolved(sure: Annotated[bool, sdk.Resolve(lambda: True)]): ...
    def foreign(context: sdk.Context | None = None): ...
    def bare(ctx): ...
    def picture() -> sdk.Image: ...

    for function, advice in [
        (resolved, "Resolve is mcp's"),
        (foreign, "arbormcp's Context"),
        (bare, "ctx: Context"),
        (picture, "arbormcp.content.Image"),
    ]:
        with pytest.raises(DefinitionError, match=advice):
            Server("s").tool(function)


async def test_a_format_in_place_of_a_mime_type_is_refused():
    async with serving(lambda: Image(b"", "png")) as client:
        assert "as image/png" in (await client.call_tool("it")).text


async def test_large_requests_in_flight_are_bounded_together():
    server, release, replies = Server("s"), anyio.Event(), []

    @server.tool
    async def hold() -> None:
        await release.wait()

    async def send():
        replies.append(json.loads(await server.handle(message)))
        release.set()

    message = json.dumps(call("hold", meta={"padding": "x" * 4_000_000})).encode()
    async with server.running():
        async with anyio.create_task_group() as group:
            for _ in range(140):
                group.start_soon(send)
        assert "512 MiB" in replies[0]["error"]["message"]
        assert sum("result" in reply for reply in replies) >= 134
        assert "result" in json.loads(await server.handle(message))


async def test_an_infinite_time_is_a_very_long_one():
    server = Server(
        "s", limits=Limits(session_ttl=float("inf"), answer_timeout=float("inf"))
    )

    async def confirm(ctx: Context) -> str:
        await ctx.elicit("Sure?")
        return "done"

    server.tool(confirm)
    async with Client(server, answers=[{}]) as client:
        assert (await client.call_tool("confirm")).text == "done"
