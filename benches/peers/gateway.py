"""A gateway to one arbormcp server: `ours`, FastMCP's proxy, or `mcp_proxy`.

The server is at BENCH_BEHIND or, without that, a child on the core BENCH_CORE.
`fastmcp` has its defaults. `fastmcp_shared` is given a connected client, which is its
fastest way, and which it warns against when there are several callers.
"""

import asyncio
import os
import sys
from pathlib import Path

from benches.peers.tools import UVICORN

URL = os.environ.get("BENCH_BEHIND")
KEY = os.environ.get("BENCH_KEY")
SERVE = (
    f"import os; os.sched_setaffinity(0, [{os.environ['BENCH_CORE']}]);"
    "from benches.peers.ours import server; server.run()"
)
COMMAND = [os.environ["BENCH_PYTHON"], "-c", SERVE]
LEGACY = "2025-11-25"
SETTINGS = {"BENCH_TOOLS": "0"}


async def settings_of(ctx):
    return SETTINGS


# How a child with sessions is mounted, by BENCH_SHARING.
SHARING = {
    "shared": {"env": SETTINGS, "shared": True},
    "own": {"env": SETTINGS},
    "async credentials": {"env": settings_of},
    "plain credentials": {"env": lambda ctx: SETTINGS},
}


def for_many_principals():
    """Whoever the header X-User names gets a small child, up to the default cap."""
    from arbormcp import HTTPConfig, Remote, Server
    from arbormcp.auth import Principal

    async def named(headers):
        return Principal(headers["x-user"])

    server = Server("gateway")
    command = [sys.executable, "-S", Path(__file__).with_name("one_user.py")]
    server.mount(Remote(command, revision=LEGACY, required=True))
    server.run(http=HTTPConfig(auth=[named]))


def guarded(contract):
    """Named keys, scopes and a contract. The audit log and metrics are settings."""
    from arbormcp import HTTPConfig, Remote, Server
    from arbormcp.auth import APIKey

    secrets = [f"the-key-of-caller-{number}" for number in range(19)]
    secrets.append(os.environ.pop("MCP_API_KEY"))
    keys = [
        APIKey(f"caller-{number}", secret, scopes=["bench"])
        for number, secret in enumerate(secrets)
    ]
    server = Server("gateway")
    remote = Remote(URL, auth=KEY, required=True)
    server.mount(remote, scopes=["bench"], contract=contract)
    server.run(http=HTTPConfig(auth=keys))


def ours():
    from arbormcp import Remote, Server

    sharing = os.environ.get("BENCH_SHARING")
    if sharing == "many":
        return for_many_principals()
    if contract := os.environ.get("BENCH_CONTRACT"):
        return guarded(contract)
    server = Server("gateway")
    if sharing:
        options = SHARING[sharing]
        server.mount(Remote(COMMAND, revision=LEGACY, required=True, **options))
    elif URL:
        server.mount(Remote(URL, auth=KEY, required=True))
    else:
        server.mount(Remote(COMMAND, env=SETTINGS, required=True))
    server.run()


async def fastmcp(shared):
    from fastmcp import Client
    from fastmcp.client.transports import StdioTransport, StreamableHttpTransport
    from fastmcp.server import create_proxy

    if URL:
        transport = StreamableHttpTransport(URL, auth=KEY)
    else:
        transport = StdioTransport(COMMAND[0], COMMAND[1:], env=SETTINGS)
    if not shared:
        return await serve(create_proxy(transport))
    async with Client(transport) as client:
        await serve(create_proxy(client))


async def serve(proxy):
    if "PORT" not in os.environ:
        return await proxy.run_async(show_banner=False, log_level="WARNING")
    import uvicorn

    app = proxy.http_app(stateless_http=True, json_response=True)
    port = int(os.environ["PORT"])
    config = uvicorn.Config(app, port=port, http="httptools", **UVICORN)
    await uvicorn.Server(config).serve()


def mcp_proxy():
    """It serves only a child over HTTP, so for a URL that child is a second one."""
    command = [sys.executable, "-m", "mcp_proxy", "--log-level", "WARNING"]
    child = COMMAND
    if URL:
        key = ["--headers", "Authorization", f"Bearer {KEY}"]
        child = [*command, "--transport", "streamablehttp", *key, URL]
    serving = ["--port", os.environ["PORT"], "--pass-environment"]
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith("MCP_")
    }
    os.execve(command[0], [*command, *serving, "--", *child], environment)


if __name__ == "__main__":
    if sys.argv[1] == "ours":
        ours()
    elif sys.argv[1] == "mcp_proxy":
        mcp_proxy()
    else:
        import uvloop

        with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
            runner.run(fastmcp(shared=sys.argv[1] == "fastmcp_shared"))
