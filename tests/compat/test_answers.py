"""What a ported server says. Expected values were observed on the frameworks."""

import functools
import itertools
import os
import sys
from pathlib import Path
from typing import Any, TypedDict

import pytest
from pydantic import BaseModel, Field, computed_field

import arbormcp
from arbormcp.compat import FastMCP, Middleware, get_context
from arbormcp.testing import Client
from tests.compat.compare import differences, observe, on_arbormcp
from tests.compat.examples import excused
from tests.compat.wire import connected

HERE = Path(__file__).parent
BACKENDS = {"mcp 1.30": "asyncio", "mcp 2.4": "trio", "fastmcp 4.2": "asyncio"}


@pytest.fixture(scope="module", params=BACKENDS)
def server(request):
    env = os.environ | {"MCP_BACKEND": BACKENDS[request.param]}
    with connected([sys.executable, HERE / "ported.py", request.param], env) as server:
        server.dialect = request.param
        server.tools = {tool["name"]: tool for tool in server.listing("tools/list")}
        yield server


def texts(result):
    return [block["text"] for block in result["content"]]


def by_dialect(server, *values):
    return dict(zip(BACKENDS, values, strict=True))[server.dialect]


def test_the_start_says_what_differs(server):
    [line] = [one for one in server.stderr().splitlines() if server.dialect in one]
    assert "MCP_AUTH_DISABLED" in line and "redacted" in line
    assert server.greeting["instructions"] == "Buy."


def test_descriptions_and_schemas(server):
    echo = server.tools["echo"]
    whole = "Repeat.\n\n    Args:\n        text: What to say\n    "
    if sys.version_info >= (3, 13):
        whole = whole.replace("\n    ", "\n")
    assert echo["description"] == by_dialect(server, whole, whole, "Repeat.")
    assert echo["inputSchema"]["properties"]["text"] == {"type": "string"} | by_dialect(
        server, {"title": "Text"}, {}, {"description": "What to say"}
    )
    assert echo["inputSchema"]["properties"]["times"]["description"] == "How often"
    assert echo["inputSchema"]["required"] == ["text"]
    assert echo["outputSchema"]["required"] == ["result"]
    assert server.tools["items"]["annotations"] == {"readOnlyHint": True}
    for supplied in ("about", "order"):
        assert server.tools[supplied]["inputSchema"]["properties"] == {}
    assert list(server.tools["query"]["inputSchema"]["properties"]) == ["sql"]


def test_text_is_wrapped(server):
    result = server.call("echo", text="é", times="2")
    assert (texts(result), result["structuredContent"]) == (["éé"], {"result": "éé"})


def test_lists_and_nested_models(server):
    result = server.call("items", like={"name": "a", "unknown": 1})
    items = [{"name": "a", "price": 1.5}, {"name": "None", "price": 1.5}]
    assert result["structuredContent"] == {"result": items}
    assert len(result["content"]) == by_dialect(server, 2, 2, 1)


def test_json_in_a_string(server):
    result = server.call("items", like='{"name": "a"}', tags='["x"]')
    assert result.get("isError", False) == by_dialect(server, False, False, True)


def test_an_untyped_object(server):
    result = server.call("untyped")
    compact = '{"a":"é"}'
    assert texts(result) == [by_dialect(server, '{\n  "a": "é"\n}', compact, compact)]
    assert result.get("structuredContent") == by_dialect(server, None, None, {"a": "é"})


def test_an_image(server):
    block = {"type": "image", "data": "eA==", "mimeType": "image/png"}
    assert server.call("picture")["content"] == [block]
    assert "outputSchema" not in server.tools["picture"]


def test_error_texts(server):
    lead = "Error executing tool fail"
    assert texts(server.call("fail", on_purpose=True)) == [
        by_dialect(server, f"{lead}: sold out", f"{lead}: sold out", "sold out")
    ]
    assert texts(server.call("fail", on_purpose=False)) == [
        by_dialect(server, f"{lead}: broken", lead, "Error calling tool 'fail': broken")
    ]
    title = by_dialect(server, "failArguments", "failArguments", "call[fail]")
    assert f"1 validation error for {title}" in texts(server.call("fail"))[0]


def test_a_plain_function_runs_where_it_did(server):
    assert texts(server.call("where")) == [
        by_dialect(server, "loop", "thread", "thread")
    ]


def test_the_context(server):
    assert texts(server.call("about")) == ["shop cheap comparer"]


@pytest.mark.parametrize(
    ("action", "outcome"), [("accept", "Yes(sure=True)"), ("decline", "decline")]
)
def test_code_before_a_question_runs_once(server, action, outcome):
    server.action, server.asked = action, []
    assert texts(server.call("ask")) == [f"{outcome} after acted, 0 left"]
    assert len(server.asked) == 2


def test_a_resolver_guards_its_tool(server):
    server.action = "decline"
    result = server.call(
        "order", **by_dialect(server, *[{"yes": {"sure": True}}] * 2, {})
    )
    assert result["isError"] and "elicitation was decline" in texts(result)[0]
    server.action = "accept"
    assert texts(server.call("order")) == ["ordered True"]


def test_dependencies_of_both_kinds(server):
    assert server.call("query", sql="bad")["isError"]
    assert texts(server.call("query", sql="ok", area="us")) == ["db eu rolled back"]


def test_a_template_without_a_scheme(server):
    [item] = server.request("resources/read", uri="/stock/a%20b/2")["contents"]
    assert item["text"] == by_dialect(
        server, '[\n  "a%20b",\n  2\n]', '["a b",2]', '["a b", 2]'
    )
    assert (item["uri"], item["mimeType"]) == ("/stock/a%20b/2", "text/plain")


def test_prompts_and_completion(server):
    result = server.request("prompts/get", name="greet", arguments={"who": "Ada"})
    turns = [(one["role"], one["content"]["text"]) for one in result["messages"]]
    assert turns == [("user", "Hello, Ada"), ("assistant", "Hi")]
    error = server.request("prompts/get", name="greet")["error"]
    assert error["message"] == "Missing required arguments: {'who'}"
    completed = server.request(
        "completion/complete",
        ref={"type": "ref/prompt", "name": "greet"},
        argument={"name": "who", "value": "A"},
    )
    assert completed["completion"]["values"] == ["greet who A"]


def test_an_unedited_server_agrees_with_the_installed_sdk(tmp_path):
    env = os.environ | {"HOME": str(tmp_path)}
    script = HERE / "unedited.py"
    theirs = observe([sys.executable, script], env)
    ours = observe(*on_arbormcp(Path(sys.executable).parent, script, [], env))
    assert len(theirs) > 20
    assert differences(theirs, ours) == []


async def listed(server, what):
    async with Client(server) as client:
        return await getattr(client, f"list_{what}")()


@pytest.mark.anyio
async def test_a_made_up_title_follows_the_namespace():
    parent, child = (FastMCP(name, dialect="fastmcp 4.2") for name in "ab")
    child.tool(lambda: 1, name="get_news")
    parent.mount(child, namespace="daily")
    parent.add_middleware(Middleware())
    assert (await listed(parent, "tools"))[0].title == "Daily Get News"


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("dialect", "uri"), [("mcp 1", "file://docs/"), ("mcp 2", "file://docs")]
)
async def test_a_fixed_uri_is_listed_as_before(dialect, uri):
    server = FastMCP("uris", dialect=dialect)
    server.resource("file://docs", name="docs")(lambda: "text")
    assert (await listed(server, "resources"))[0].uri == uri
    assert (await server.read_resource("file://docs"))[0].content == "text"


@pytest.mark.anyio
@pytest.mark.parametrize(("version", "misread"), [("4.1", True), ("4.2", False)])
async def test_hints_written_as_text(version, misread):
    def ask(topic: "str") -> "None":
        pass

    server = FastMCP("quoted", dialect=f"fastmcp {version}")
    server.tool(ask)
    [argument] = server.add_prompt(ask).arguments
    assert ("JSON schema" in (argument.description or "")) == misread
    assert bool((await listed(server, "tools"))[0].output_schema) == misread


@pytest.mark.anyio
@pytest.mark.parametrize(("dialect", "data"), [("mcp 1", {"x": None}), ("mcp 2", {})])
async def test_an_optional_key_that_is_missing(dialect, data):
    class Sparse(TypedDict, total=False):
        x: int

    def sparse() -> Sparse:
        return {}

    server = FastMCP("keys", dialect=dialect)
    result = await server.add_tool(sparse).run({})
    assert result.structured_content == data


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("items", "shown"),
    [
        ([{"a": '","'}, {"b": "é"}], ['{"a":"\\",\\""}', '{"b":"é"}']),
        ([{"a": 1}, None, "b", [2]], ['{"a":1}', "b", "2"]),
    ],
)
async def test_the_sdk_shows_each_item_as_a_block(items, shown):
    def rows() -> list[Any]:
        return items

    server = FastMCP("rows", dialect="mcp 2.4")
    server.tool(rows)
    async with Client(server) as client:
        result = await client.call_tool("rows")
    assert [block.text for block in result.content] == shown
    assert len(result.structured_content["result"]) == len(items)


@pytest.mark.anyio
@pytest.mark.parametrize("dialect", BACKENDS)
async def test_plain_arguments_are_read_as_pydantic_reads_them(dialect):
    async def show(a: int, b: float, c: str = "", d: bool = False) -> str:
        return repr((a, b, c, d))

    quick, checked = (FastMCP("plain", dialect=dialect) for _ in "12")
    quick.tool(show)
    checked.tool(show, timeout=60)  # which always goes through pydantic
    usual = {"d": True, "c": "[1]", "b": 1.5, "a": 2**70}
    values = [1, 1.0, True, "1", "null", None, [1]]
    cases = [usual, {"a": 1, "b": 2.0}, {"a": 1, "b": 2.0, "c": "", "e": True}]
    cases += [usual | {key: one} for key, one in itertools.product("abcde", values)]
    async with Client(quick) as first, Client(checked) as second:
        for sent in cases:
            ours = await first.call_tool("show", sent)
            assert ours == await second.call_tool("show", sent), sent


@pytest.mark.anyio
async def test_constraints_and_wrappers_still_get_pydantic():
    async def least(a: int = Field(ge=5)) -> int:
        return a

    @functools.wraps(lambda a, b: None, assigned=())
    async def order(**arguments):
        return "".join(arguments)

    order.__wrapped__.__annotations__ = {"a": int, "b": int}
    server = FastMCP("plain", dialect="mcp 2.4", tools=[least, order])
    async with Client(server) as client:
        assert (await client.call_tool("least", {"a": 1})).is_error
        assert (await client.call_tool("order", {"b": 1, "a": 2})).text == "ab"


@pytest.mark.anyio
async def test_a_context_that_is_asked_for_late_is_the_handlers_own():
    parent, child = (FastMCP(name, dialect="fastmcp 4.2") for name in ("a", "b"))
    child.resource("notes://all", name="notes")(lambda: "text")

    @child.tool
    async def late(n: int) -> str:
        await child.read_resource("notes://all")
        await get_context().set_state("n", n, serializable=False)
        context = get_context()
        native = context.native
        kept = await context.get_state("n")
        return f"{context.fastmcp.name} {native.method} {native.arguments} {kept}"

    parent.mount(child)
    async with Client(parent) as client:
        result = await client.call_tool("late", {"n": 3})
    assert result.text == "b tools/call {'n': 3} 3"
    assert result.meta["fastmcp"] == {"wrap_result": True}
    assert result.meta["io.modelcontextprotocol/serverInfo"]["name"] == "a"
    with pytest.raises(RuntimeError, match="No active context"):
        get_context()


def test_there_is_no_current_context_outside_a_request():
    with pytest.raises(LookupError):
        arbormcp.Context.current()


def test_only_what_varies_in_the_original_is_excused():
    theirs, again = ({"call": [{"ms": ms, "n": 1}]} for ms in (0.01, 0.02))
    assert excused({"call": [{"ms": 0, "n": 1}]}, theirs, again) == theirs
    for call in ([{"ms": 0, "n": 2}], [{"ms": None, "n": 1}], [{"n": 1}], []):
        assert excused({"call": call}, theirs, again) != theirs


class Reading(BaseModel):
    mean: float
    note: str | None = None


class Sum(BaseModel):
    text: str

    @computed_field
    def total(self) -> float:
        return float(self.text)


@pytest.mark.anyio
@pytest.mark.parametrize("dialect", ["mcp 1", "mcp 2", "fastmcp 2", "fastmcp 4"])
@pytest.mark.parametrize("number", [float("nan"), float("-inf")])
@pytest.mark.parametrize(
    ("hint", "make"),
    [
        (float, lambda number: number),
        (float | None, lambda number: number),
        (dict[str, float], lambda number: {"mean": number}),
        (dict[str, Any], lambda number: {"big": 2**70, "rows": [{"mean": number}]}),
        (Reading, lambda number: Reading(mean=number)),
        (list[Reading], lambda number: [Reading(mean=number)]),
        (Any, lambda number: Sum(text=str(number))),
        (Any, lambda number: [Reading(mean=number)]),
    ],
)
async def test_a_nan_is_never_sent_as_null(dialect, number, hint, make):
    server = FastMCP("numbers", dialect=dialect)

    @server.tool()
    def measure(is_finite: bool) -> hint:
        return make(1.5 if is_finite else number)

    async with Client(server) as client:
        assert "1.5" in (await client.call_tool("measure", {"is_finite": True})).text
        result = await client.call_tool("measure", {"is_finite": False})
    assert result.is_error and f"is {number}, which JSON cannot" in result.text
