"""A server with one of everything in the open, and again behind the scope `admin`."""

import os
import threading
from typing import Literal

import anyio

from arbormcp import Context, HTTPConfig, Plugin, Server
from arbormcp._auth import issuer as issuer_keys
from arbormcp.auth import APIKey, Principal

server = Server("guarded", "1.0.0", cache_ttl=60, cache_scope="public")
ADMIN = ["admin"]
waiting = []


@server.tool
def whoami(ctx: Context) -> dict:
    principal = ctx.principal
    return {
        "id": principal.id,
        "scopes": sorted(principal.scopes),
        "headers": dict(ctx.headers),
    }


@server.tool
async def meet(ctx: Context) -> list[str]:
    """Answers once a second caller is in flight too."""
    if waiting:
        waiting.pop().set()
    else:
        waiting.append(event := anyio.Event())
        await event.wait()
    return [ctx.principal.id, ctx.headers["X-Tenant"]]


@server.tool(scopes=ADMIN)
async def purge(days: int = 1) -> str:
    return "purged"


@server.tool(task=True)
async def report() -> str:
    return "reported"


@server.tool
async def confirm(ctx: Context) -> str:
    await ctx.elicit("Sure?", key="sure")
    return "confirmed"


@server.resource("text://motd")
def motd() -> str:
    return "hello"


@server.resource("text://payroll", scopes=ADMIN)
def payroll() -> str:
    return "salaries"


@server.resource("item://{name}")
def item(name: str) -> str:
    return name


@server.resource(
    "staff://{name}", scopes=ADMIN, complete={"name": lambda typed: ["ada"]}
)
def staff(name: str) -> str:
    return name


@server.prompt
def greet() -> str:
    return "hello"


@server.prompt(scopes=ADMIN)
def audit(area: Literal["finance", "legal"] = "legal") -> str:
    return area


class Extras(Plugin):
    def on_init(self, ctx):
        ctx.add_method("ops.restart", lambda: "restarted", scopes=ADMIN)
        ctx.add_list("colours", ["red"])
        ctx.add_list("customers", ["acme"], scopes=ADMIN)


server.use(Extras())


def by_plain_function(headers):
    if "X-Broken" in headers:
        raise LookupError(f"no such user: {headers['authorization'].split()[-1]}")
    if "x-confused" in headers:
        return True
    if (
        "x-plain" in headers
        and threading.current_thread() is not threading.main_thread()
    ):
        return Principal(headers["x-plain"], ["admin"])


async def by_coroutine(headers):
    await anyio.sleep(0)
    return Principal(headers["x-async"]) if "x-async" in headers else None


async def look_up(name):
    return name and Principal(name)


AUTH = [
    APIKey("reader", "reader-key-0123456789", scopes=["read"]),
    APIKey("reader", "reader-next-key-0123456789", scopes=["read"]),
    APIKey("admin", " admin-key-0123456789\n", scopes="read admin"),
    by_plain_function,
    by_coroutine,
    lambda headers: look_up(headers.get("x-lambda")),
]

if __name__ == "__main__":
    if "FETCH_PAUSE" in os.environ:
        issuer_keys.FETCH_PAUSE = float(os.environ["FETCH_PAUSE"])
    server.run(http=HTTPConfig(auth=AUTH))
