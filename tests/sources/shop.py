"""The same two tools, offered in each way that a server can come by tools.

Each refund adds a line to the file that SHOP_LEDGER names, so that a test sees what
ran, in whichever process. Run as a script, this is the remote server.
"""

import os
import sys
from functools import partial
from pathlib import Path

from arbormcp import Plugin, Remote, Server, ToolAnnotations, tool

READ_ONLY = ToolAnnotations.READ_ONLY


def find(count: int) -> list[str]:
    """List orders."""
    return [f"order {number}" for number in range(count)]


def refund(order: str, amount: int) -> str:
    """Refund an order."""
    with Path(os.environ["SHOP_LEDGER"]).open("a") as ledger:
        ledger.write(f"{order} {amount!r}\n")
    return f"Refunded {order}."


def from_functions(scopes):
    server = Server("shop")
    server.tool(find, annotations=READ_ONLY, scopes=scopes)
    server.tool(refund, scopes=scopes)
    return server


def shop_class(scopes, base=object):
    class Shop(base):
        @tool(annotations=READ_ONLY, scopes=scopes)
        def find(self, count: int) -> list[str]:
            return find(count)

        @tool(scopes=scopes)
        def refund(self, order: str, amount: int) -> str:
            return refund(order, amount)

    return Shop


def from_class(scopes):
    server = Server("shop")
    server.add(shop_class(scopes))
    return server


def from_plugin(scopes):
    class ShopPlugin(shop_class(scopes, Plugin)):
        name = "shop"

        async def on_init(self, ctx):
            ctx.add(self)

    server = Server("shop")
    server.use(ShopPlugin())
    return server


def from_mounted_server(scopes):
    server = Server("front")
    server.mount(from_functions(scopes))
    return server


def from_compat(scopes):
    from arbormcp.compat import FastMCP

    server = FastMCP("shop", dialect="fastmcp 4")
    server.tool(find, annotations={"readOnlyHint": True}, scopes=scopes)
    server.tool(refund, scopes=scopes)
    return server


def from_openapi(scopes):
    from fastapi import FastAPI

    app = FastAPI(title="shop")
    app.get("/orders")(find)
    app.post("/refunds")(refund)
    return Server.from_openapi(app, scopes=scopes)


def from_remote(revision, scopes):
    env = {"SHOP_LEDGER": os.environ["SHOP_LEDGER"]}
    child = Remote(
        [sys.executable, __file__], env=env, revision=revision, required=True
    )
    server = Server("front")
    server.mount(child, scopes=scopes)
    return server


SOURCES = {
    "function": from_functions,
    "class": from_class,
    "plugin": from_plugin,
    "mounted": from_mounted_server,
    "compat": from_compat,
    "openapi": from_openapi,
    "remote": partial(from_remote, "2026-07-28"),
    "old-remote": partial(from_remote, "2025-11-25"),
}

if __name__ == "__main__":
    from_functions(()).run()
