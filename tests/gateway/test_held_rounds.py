"""A stateless child's question is answered through any worker."""

import pytest

from tests.support import call, serving_http, text_of

SHOP = """
from arbormcp import Context, Server

server = Server("shop")

@server.tool(confirm=True)
async def refund(ctx: Context) -> str:
    await ctx.elicit("Really?")
    await ctx.detach()
    return "refunded"

server.run()
"""
GATEWAY = f"""
import sys
from arbormcp import Remote, Server

server = Server("gateway")
server.mount(Remote([sys.executable, "-c", {SHOP!r}], required=True), "up")
server.run("http")
"""


@pytest.mark.parametrize("extensions", [{}, {"io.modelcontextprotocol/tasks": {}}])
def test_each_round_may_reach_another_worker(tmp_path, backend, extensions):
    capabilities = {"elicitation": {}, "extensions": extensions}
    env = {"MCP_STORE_URL": f"sqlite:///{tmp_path}/state.db", "MCP_BACKEND": backend}

    def ask(web, earlier=None, action="accept"):
        message = call("up_refund", capabilities=capabilities)
        if earlier is not None:
            asked = earlier["result"]
            answers = {key: {"action": action} for key in asked["inputRequests"]}
            message["params"]["requestState"] = asked["requestState"]
            message["params"]["inputResponses"] = answers
        return web.ask(message).json()

    with (
        serving_http("-c", GATEWAY, env=env) as one,
        serving_http("-c", GATEWAY, env=env) as other,
    ):
        assert text_of(ask(other, ask(other, ask(one)))) == "refunded"
        assert text_of(ask(one, ask(other, ask(one)))) == "refunded"
        assert "declined" in text_of(ask(other, ask(one), "decline"))
