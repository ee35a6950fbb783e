"""The server of the recipe for signing in, with one more tool that needs no scope."""

from arbormcp import Context, Server

server = Server("Orders", "1.0.0")


@server.tool(scopes=["orders:read"])
async def whoami(ctx: Context) -> str:
    return ctx.principal.id


@server.tool(scopes=["orders:write"])
async def refund(order: int) -> str:
    return f"Refunded order {order}."


@server.tool
async def opening_hours() -> str:
    return "9 to 5"


if __name__ == "__main__":
    server.run()
