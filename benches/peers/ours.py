"""arbormcp, with every check and default left on. The environment picks the transport."""

from arbormcp import Context, Server
from benches.peers.tools import UPSTREAM, register


async def fetch(item: int, ctx: Context) -> int:
    return (await ctx.state.get(f"/{item}"))["id"]


def upstream(_server):
    from arbormcp.http import Client

    return Client(UPSTREAM)


server = Server("bench", "1.0.0", lifespan=upstream if UPSTREAM else None)
register(server, fetch)

if __name__ == "__main__":
    server.run()
