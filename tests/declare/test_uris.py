"""Which definition answers a URI, with what values, and under whose scopes."""

import re
from uuid import UUID

import pytest

from arbormcp import DefinitionError, RPCError, Server
from arbormcp.auth import Principal
from arbormcp.testing import Client

pytestmark = pytest.mark.anyio


def echo(**values: str) -> str:
    return str(values)


def serving(*declared):
    """Each resource answers with its declared URI. One after a `!` needs a scope."""
    server = Server("s")
    for uri in declared:
        scopes = ["hr"] if uri.startswith("!") else []
        server.resource(uri.lstrip("!"), name="r", scopes=scopes)(saying(uri))
    return server


def saying(uri):
    names = re.findall(r"\w+", " ".join(re.findall(r"\{.*?\}", uri)))
    return eval(f"lambda {', '.join(name + '=None' for name in names)}: {uri!r}")


async def read(server, uri, scopes=()):
    async with Client(server, principal=Principal("ada", scopes=scopes)) as client:
        try:
            result = await client.request("resources/read", {"uri": uri})
        except RPCError as error:
            return f"refused: {error}"
    return result["contents"][0]["text"]


@pytest.mark.parametrize(
    ("declared", "sent"),
    [
        ("myApp://config", "myapp://config"),
        ("myapp://{x}", "MYAPP://config"),
        ("docs://Menu/a", "docs://menu/a"),
        ("docs://menu/café", "docs://menu/caf%C3%A9"),
        ("docs://menu/caf%c3%a9", "docs://menu/café"),
        ("docs://café/{x}", "docs://caf%c3%a9/1"),
        ("docs://%7Eada/{x}", "docs://~%61da/1"),
        ("file:///My%20Notes.txt", "file:///My Notes.txt"),
        ("docs://a|b", "docs://a%7Cb"),
    ],
)
async def test_equivalent_spellings_meet_one_definition(declared, sent):
    assert await read(serving(declared), sent) == declared


def test_two_spellings_of_one_uri_cannot_both_be_declared():
    with pytest.raises(DefinitionError, match="already declared"):
        serving("docs://payroll", "DOCS://payrol%6c")


async def test_a_removed_resource_is_gone_in_every_spelling():
    server = serving("!docs://payroll", "docs://{name}")
    server.remove_resource("docs://payroll")
    assert await read(server, "docs://payrol%6C") == "docs://{name}"


@pytest.mark.parametrize(
    ("guarded", "open_to_all", "sent"),
    [
        ("docs://payroll", "docs://{name}", "docs://payrol%6C"),
        ("docs://payroll", "docs://{name}", "DOCS://payroll"),
        ("docs://payroll", "docs://{name}", "docs://PAYROLL"),
        ("docs://payroll", "docs://{name}", "docs://payrol%256C"),
        ("docs://payroll", "docs://{name}{?v}", "docs://payroll?"),
        ("docs://payroll", "docs://{name}{?v}", "docs://payroll#top"),
        ("docs://a@b", "docs://{name}", "docs://a%40b"),
        ("docs://café", "docs://{name}", "docs://cafe%CC%81"),
        ("docs://hr/pay", "docs://{name}", "docs://hr%2Fpay"),
        ("docs://hr/pay", "docs://{+path}", "docs://hr/.//pay/"),
        ("docs://hr/{name}", "docs://{+path}", "docs://hr/pay"),
        ("docs://hr/{name}", "docs://{+path}", "docs://%68r/pay"),
        ("docs://hr/{name}", "docs://{+path}", "docs://hr%2fpay"),
        ("docs://hr/{+rest}", "docs://{+path}", "docs://./hr/a/b"),
        ("user://10", "user://{id}", "user://010"),
        ("user://10", "user://{id}", "user://%20+1e1"),
        (f"user://{UUID(int=10)}", "user://{id}", f"user://{UUID(int=10).hex}"),
        ("r://q?a=1&b=2", "r://q{?a,b}", "r://q?b=2&a=1"),
    ],
)
async def test_no_spelling_gets_past_a_scope(guarded, open_to_all, sent):
    server = serving(open_to_all, "!" + guarded)
    assert "scope" in await read(server, sent)
    assert not (await read(server, sent, ["hr"])).startswith("refused")


@pytest.mark.parametrize(
    ("guarded", "open_to_all", "sent"),
    [
        ("docs://payroll", "docs://{name}", "docs://payroll2"),
        ("user://10", "user://{id}", "user://1"),
        ("user://{id}", "user://{id}/avatar", "user://1/avatar"),
        ("docs://{+path}", "docs://public/{name}", "docs://public/a%2Fb"),
        ("docs://{name}", "docs://{name}/", "docs://a/"),
        ("r://q?a=1", "r://q{?a}", "r://q?a=2"),
    ],
)
async def test_a_scope_does_not_spread_to_other_uris(guarded, open_to_all, sent):
    assert await read(serving("!" + guarded, open_to_all), sent) == open_to_all


@pytest.mark.parametrize("sent", ["docs://hr%2Fpay", "docs://HR/pay"])
async def test_no_spelling_reaches_what_the_caller_cannot_see(sent):
    server = serving("docs://{+path}")
    server.resource(
        "docs://hr/pay", name="pay", visible=lambda ctx: "hr" in ctx.principal.scopes
    )(saying("pay"))
    assert "not found" in await read(server, sent)
    assert await read(server, sent, ["hr"]) == "docs://{+path}"


@pytest.mark.parametrize(
    ("wide", "narrow", "sent"),
    [
        ("files://{+path}", "files://{name}/meta", "files://a/meta"),
        ("files://{name}", "files://{name}.json", "files://a.json"),
        ("files://{a}/{b}", "files://own/{b}", "files://own/1"),
    ],
)
async def test_the_more_specific_template_answers(wide, narrow, sent):
    assert await read(serving(wide, narrow), sent) == narrow
    assert await read(serving(narrow, wide), sent) == narrow


async def test_of_two_that_merely_overlap_the_first_answers():
    assert await read(serving("x://{a}/b", "x://aaa/{b}"), "x://aaa/b") == "x://{a}/b"


def numbers(ids: list[int]) -> str:
    return str(ids)


def words(ids: list[str] | None = None) -> str:
    return str(ids)


def manual(page: str = "index", part: str = "all") -> str:
    return f"{page} {part}"


def item(shop: str, id: int) -> str:
    return f"{shop!r} {id!r}"


def counted(shop: str, **parts: int) -> str:
    return f"{shop} {parts}"


@pytest.mark.parametrize(
    ("declared", "function", "sent", "text"),
    [
        ("x://all/{ids}", numbers, "x://all/1,2,3", "[1, 2, 3]"),
        ("x://all/{ids}", numbers, "x://all/1", "[1]"),
        ("x://all/{ids}", numbers, "x://all/[1,2]", "[1, 2]"),
        ("x://all{/ids*}", numbers, "x://all/1/2", "[1, 2]"),
        ("x://all{;ids*}", numbers, "x://all;ids=1;ids=2", "[1, 2]"),
        ("x://all{?ids}", words, "x://all?ids=a%2Cb,c", "['a,b', 'c']"),
        ("x://all{/ids*}", words, "x://all", "None"),
        ("x://all/{ids}", words, "x://all/a,..", "refused"),
        ("x://manual{/page}", manual, "x://manual", "index all"),
        ("x://manual{/page,part}", manual, "x://manual/a", "a all"),
        ("x://manual{/page}{.part}", manual, "x://manual.b", "index b"),
        ("x://manual{/page}/raw{#part}", manual, "x://manual/raw#b", "index b"),
        ("x://all{/ids}", numbers, "x://all", "refused"),
        ("x://{shop}/{id}", item, "x://007/007", "'007' 7"),
        ("x://{shop}/{id}", item, "x://a/-7", "'a' -7"),
        ("x://{shop}/{id}", item, "x://a/1_0", "refused"),
        ("x://{shop}/{id}", item, "x://a/%C2%B2", "refused"),
        ("x://{shop}/{id}", item, "x://a/" + "9" * 5000, "refused"),
        ("x://{shop}/{id}", echo, "x://a/1", "{'shop': 'a', 'id': '1'}"),
        ("x://{shop}/{id}{?n}", counted, "x://a/1", "a {'id': 1}"),
    ],
)
async def test_variables_reach_the_handler(declared, function, sent, text):
    server = Server("s")
    server.resource(declared)(function)
    assert (await read(server, sent)).startswith(text)


async def test_a_long_uri_finds_its_template_among_many():
    server = Server("s")
    for n in range(50):
        server.resource(f"x://{{a}}/t{n}+{{+b}}", name=f"t{n}")(echo)
    long = "é" * 2000
    assert await read(server, f"x://{long}/t49+c/d") == str({"a": long, "b": "c/d"})
    assert (await read(server, f"x://{long}/x/t49+c")).startswith("refused")
