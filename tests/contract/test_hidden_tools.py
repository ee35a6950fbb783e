"""How a contract records tools that are hidden, behind search or only for apps."""

from arbormcp import Server
from arbormcp._cli.check import contract_from_inside
from arbormcp._contract.changes import changes


def shop(*, tool_search=True, number=float, visibility=("model", "app")):
    server = Server("shop", tool_search=tool_search)

    @server.tool(scopes=["billing"])
    def searched(invoice: number) -> str: ...

    server.tool(lambda: 1, name="pinned", pinned=True)
    server.tool(lambda: 1, name="invisible", pinned=True, visible=lambda ctx: False)
    server.tool(lambda: 1, name="app_only", visibility=["app"])
    server.tool(lambda: 1, name="both", visibility=visibility)
    return contract_from_inside(server, 30)


def hidden(contract):
    return {tool["name"] for tool in contract["tools"] if tool.get("hidden")}


def breaks(old, new):
    found = changes(old, new, declared_only=False)
    return [text for verdict, text in found if verdict == "breaks"]


def test_only_what_is_not_listed_is_marked_hidden():
    assert hidden(shop(tool_search=False)) == {"invisible"}
    contract = shop()
    assert hidden(contract) == {"searched", "invisible"}
    tools = {tool["name"]: tool for tool in contract["tools"]}
    assert {"search_tools", "call_read_only_tool", "call_tool"} < tools.keys()
    assert tools["searched"]["scopes"] == ["billing"]
    assert tools["app_only"]["_meta"]["ui"]["visibility"] == ["app"]


def test_their_breaks_are_found():
    assert breaks(shop(), shop()) == []
    assert breaks(shop(), shop(number=int)) == [
        "tool 'searched': the argument 'invoice' can no longer be a fraction"
    ]
    assert breaks(shop(tool_search=False), shop()) == [
        "tool 'searched': it is no longer listed"
    ]
    assert breaks(shop(), shop(visibility=["app"])) == [
        "tool 'both': hosts no longer let the model call it"
    ]
    assert breaks(shop(visibility=["app"]), shop()) == []


def test_a_rename_is_compatible_while_the_alias_stays():
    def named(name, number=float, **options):
        server = Server("shop")

        @server.tool(name=name, **options)
        def tool(invoice: number) -> str: ...

        return contract_from_inside(server, 30)

    before, renamed = named("find"), named("search", aliases=["find"])
    assert [verdict for verdict, _ in changes(before, renamed)] == ["ok"]
    assert breaks(before, named("search", int, aliases=["find"])) == [
        "tool 'find': the argument 'invoice' can no longer be a fraction"
    ]
    assert breaks(renamed, named("search")) == [
        "tool 'search': its alias 'find' was removed"
    ]
