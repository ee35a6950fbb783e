"""Apps: the page, its policy, and the keys that tie a tool to it."""

import pytest

from arbormcp import DefinitionError, Error, Plugin, RPCError, Server, tool
from arbormcp.auth import Principal
from arbormcp.testing import Client
from tests.support import initialize

pytestmark = pytest.mark.anyio

EXTENSION = "io.modelcontextprotocol/ui"
URI = "ui://shop/chart.html"
HTML = "<!doctype html><h1>Café</h1>"


async def page_of(server, **options):
    async with Client(server, **options) as client:
        [listed] = await client.list_resources()
        [content] = (await client.request("resources/read", {"uri": URI}))["contents"]
    assert (listed.mime_type, listed.meta) == (
        content["mimeType"],
        content.get("_meta"),
    )
    return content


async def declared(server):
    """Whether each era is told of the extension."""
    async with Client(server) as client:
        modern = await client.request("server/discover")
    async with Client(server, revision="2025-11-25") as client:
        legacy = await client.request("initialize", initialize()["params"])
    return [
        EXTENSION in found["capabilities"].get("extensions", {})
        for found in (modern, legacy)
    ]


async def test_a_page_is_granted_nothing_by_default(tmp_path):
    (tmp_path / "chart.html").write_text(HTML, encoding="utf-8-sig")
    server = Server("shop")
    assert await declared(server) == [False, False]
    assert server.app(URI, tmp_path / "chart.html") == URI
    assert await page_of(server) == {
        "uri": URI,
        "mimeType": "text/html;profile=mcp-app",
        "text": HTML,
    }
    assert await declared(server) == [True, True]


@pytest.mark.parametrize("revision", ["2026-07-28", "2025-06-18"])
async def test_the_policy_is_listed_and_read(revision):
    server = Server("shop")
    server.app(
        URI,
        HTML,
        connect=[" HTTPS://API.example.com/ ", "wss://live.example.com:8443"],
        assets="https://*.example.com",
        frames=["https://maps.example.com"],
        base_uris=["http://localhost:3000"],
        permissions=["camera", "clipboard-write"],
        domain="shop.example.com",
        border=False,
        meta={"ui": {"preferredDisplayMode": "pip"}, "shop/team": "sales"},
    )
    assert (await page_of(server, revision=revision))["_meta"] == {
        "shop/team": "sales",
        "ui": {
            "preferredDisplayMode": "pip",
            "csp": {
                "connectDomains": [
                    "https://api.example.com",
                    "wss://live.example.com:8443",
                ],
                "resourceDomains": ["https://*.example.com"],
                "frameDomains": ["https://maps.example.com"],
                "baseUriDomains": ["http://localhost:3000"],
            },
            "permissions": {"camera": {}, "clipboardWrite": {}},
            "domain": "shop.example.com",
            "prefersBorder": False,
        },
    }


@pytest.mark.parametrize(
    "origin",
    [
        "*",
        "https://*",
        "example.com",
        "https://example.com/v1",
        "https://example.com?q",
        "https://ann@example.com",
        "https://example.com; script-src *",
        "https://a.example https://b.example",
        "'unsafe-eval'",
    ],
)
def test_only_an_origin_enters_the_policy(origin):
    with pytest.raises(DefinitionError, match="connect= takes origins"):
        Server("shop").app(URI, HTML, connect=[origin])


@pytest.mark.parametrize(
    ("uri", "page", "options", "fault"),
    [
        ("https://shop/chart", HTML, {}, "URI like"),
        ("ui://shop/{id}", HTML, {}, "URI like"),
        (URI, "chart.html", {}, "Path"),
        (URI, HTML, {"csp": {}}, "unknown option csp="),
        (URI, HTML, {"permissions": ["usb"]}, "unknown permission"),
        (URI, HTML, {"assets": [1]}, "list of strings"),
        (URI, HTML, {"border": "yes"}, "True or False"),
        (URI, HTML, {"domain": "a", "meta": {"ui": {"domain": "b"}}}, "Keep one"),
    ],
)
def test_a_wrong_declaration_is_refused(uri, page, options, fault):
    with pytest.raises(DefinitionError, match=f"App '.*{fault}"):
        Server("shop").app(uri, page, **options)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(DefinitionError, match=r"gone\.html: Cannot read"):
        Server("shop").app(URI, tmp_path / "gone.html")


async def test_the_tools_of_a_mounted_class_keep_their_page():
    class Shop:
        @tool(app=URI, meta={"ui": {"entrypoints": []}})
        def sales(self) -> dict[str, int]:
            return {"units": 3}

        @tool(visibility=["app"])
        def more(self) -> int:
            return 4

    inner, server = Server("shop"), Server("outer")
    inner.app(URI, HTML)
    inner.add(Shop)
    server.mount(inner, "shop")
    async with Client(server) as client:
        metas = {one.name: one.meta for one in await client.list_tools()}
        assert (await client.call_tool("shop_sales")).text == '{"units":3}'
    assert metas == {
        "shop_sales": {
            "ui": {"entrypoints": [], "resourceUri": URI},
            "ui/resourceUri": URI,
        },
        "shop_more": {"ui": {"visibility": ["app"]}},
    }
    assert (await page_of(server))["text"] == HTML
    assert await declared(server) == [True, True]


async def test_a_plugin_brings_a_page():
    class Charts(Plugin):
        def on_init(self, ctx):
            ctx.tool(lambda: 3, name="sales", app=ctx.app(URI, HTML))

    server = Server("shop")
    server.use(Charts())
    assert (await page_of(server))["text"] == HTML
    assert await declared(server) == [True, True]


async def test_an_unknown_app_stops_the_start():
    server = Server("shop")
    server.tool(lambda: 3, name="sales", app=URI)
    with pytest.raises(Error, match=f"'sales' has app='{URI}', which is not declared"):
        async with server.running():
            pass


async def test_a_page_can_need_scopes():
    server = Server("shop")
    server.app(URI, HTML, scopes=["sales"])
    async with Client(server, principal=Principal("guest")) as client:
        assert await client.list_resources() == []
        with pytest.raises(RPCError, match="needs the scopes"):
            await client.read_resource(URI)


async def test_the_page_of_a_tool_added_at_run_time_must_exist():
    server = Server("s")
    async with Client(server) as client:
        with pytest.raises(DefinitionError, match="not declared"):
            server.tool(lambda: None, name="chart", app="ui://s/chart.html")
        assert await client.list_tools() == []
        page = server.app("ui://s/chart.html", "<p>")
        server.tool(lambda: None, name="chart", app=page)
        assert len(await client.list_tools()) == 1
