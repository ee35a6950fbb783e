"""FastMCP's session state, with several workers."""

from contextlib import contextmanager

from tests.support import legacy, serving_http, text_of
from tests.support.fleet import posix_only
from tests.support.workers import on_each_worker

pytestmark = posix_only

SCRIPT = """
import os
from arbormcp.compat import Context, FastMCP

mcp = FastMCP("cart", dialect="fastmcp 3")
mcp.tool(lambda: str(os.getpid()), name="pid")

@mcp.tool
async def put(ctx: Context) -> str:
    await ctx.set_state("cart", {"pears": 2})
    return str(await ctx.get_state("cart"))

@mcp.tool
async def get(ctx: Context) -> str:
    return str(await ctx.get_state("cart"))

@mcp.tool
async def drop(ctx: Context) -> None:
    await ctx.delete_state("cart")

if __name__ == "__main__":
    mcp.run()
"""


@contextmanager
def two_workers(tmp_path, **env):
    (tmp_path / "cart.py").write_text(SCRIPT)
    with (
        serving_http(tmp_path / "cart.py", env={"MCP_WORKERS": 2, **env}) as web,
        on_each_worker(web) as workers,
    ):
        yield workers


def use(worker, name, session):
    return worker.ask(legacy("tools/call", {"name": name}), session)


def test_with_a_store_every_worker_has_a_sessions_state(tmp_path):
    url = f"sqlite:///{tmp_path}/state.db"
    with two_workers(tmp_path, MCP_STORE_URL=url) as (one, other):
        session = one.session()
        use(one, "put", session)
        assert text_of(use(other, "get", session).json()) == "{'pears': 2}"
        assert text_of(use(other, "get", other.session()).json()) == "None"
        use(other, "drop", session)
        assert text_of(use(one, "get", session).json()) == "None"


def test_with_no_store_it_serves_one_request_and_a_later_read_is_refused(tmp_path):
    with two_workers(tmp_path) as (one, other):
        session = one.session()
        assert text_of(use(one, "put", session).json()) == "{'pears': 2}"
        assert "MCP_STORE_URL" in use(other, "get", session).text
