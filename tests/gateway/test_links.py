"""A resource link leads back to the server that gave it."""

import pytest

from arbormcp import Client, RPCError, Server, ToolError
from tests.gateway.rig import client_of, gateway_of, scripted

pytestmark = pytest.mark.anyio

URI = "export://latest"
LISTS = {
    "unlisted": {},
    "listed": {"resources/list": {"resources": [{"name": "e", "uri": URI}]}},
    "template": {
        "resources/templates/list": {
            "resourceTemplates": [{"name": "e", "uriTemplate": "export://{name}"}]
        }
    },
}


def copies(lists=None):
    server = Server("gateway")
    for name in "staging", "production":
        read = {"resources/read": {"contents": [{"uri": URI, "text": name}]}}
        server.mount(scripted(read | (lists or {}), required=True), name)
    return server


async def link_from(client, server, uri=URI):
    link = {"type": "resource_link", "uri": uri, "name": "export"}
    result = await client.call_tool(f"{server}_answer", {"result": {"content": [link]}})
    return result.content[0].uri


async def read(client, uri):
    return (await client.read_resource(uri))[0].text


@pytest.mark.parametrize("lists", LISTS.values(), ids=LISTS)
async def test_two_servers_may_link_to_one_uri_also_across_a_restart(lists):
    async with Client(copies(lists)) as client:
        links = {
            name: await link_from(client, name) for name in ("staging", "production")
        }
        for name, uri in links.items():
            assert await read(client, uri) == name
    async with Client(copies(lists)) as client:
        await link_from(client, "staging")
        for name, uri in links.items():
            assert await read(client, uri) == name


async def test_a_bare_uri_is_read_only_where_it_is_not_in_doubt():
    server = copies()
    async with client_of(server, "ann") as ann, client_of(server, "bob") as bob:
        await link_from(ann, "production")
        assert await read(ann, URI) == "production"
        with pytest.raises(RPCError, match="not found"):
            await read(bob, URI)
        await link_from(ann, "staging")
        with pytest.raises(RPCError, match="not found"):
            await read(ann, URI)


async def test_a_bare_uri_leads_to_the_mount_that_replaces_its_server():
    server = copies()
    async with Client(server) as client:
        await link_from(client, "production")
        server.unmount("production")
        contents = [{"uri": URI, "text": "new"}]
        server.mount(scripted({"resources/read": {"contents": contents}}), "production")
        await link_from(client, "production")
        assert await read(client, URI) == "new"


async def test_a_link_keeps_its_uri_where_that_is_enough():
    async with Client(gateway_of(scripted())) as client:
        assert await link_from(client, "up") == URI
    async with Client(copies(LISTS["listed"])) as client:
        assert await link_from(client, "staging") == URI
        page = "https://example.com/report"
        assert await link_from(client, "production", page) == page


async def test_a_link_gets_past_neither_middleware_nor_a_local_resource():
    server = copies()
    server.resource("local://a", name="a")(lambda: "local")

    @server.middleware
    async def guard(ctx, call_next):
        if ctx.uri == URI:
            raise ToolError("Not that one.")
        return await call_next()

    async with Client(server) as client:
        with pytest.raises(RPCError, match="Not that one"):
            await read(client, await link_from(client, "production"))
        with pytest.raises(RPCError, match="not found"):
            await read(client, "arbormcp://production/local%3A%2F%2Fa")
