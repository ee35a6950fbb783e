"""A server that uses every part of the protocol. `build` makes a fresh one."""

import os
import signal
from dataclasses import dataclass
from enum import Enum
from typing import Annotated, Literal

import anyio
from msgspec import Meta

from arbormcp import Context, RPCError, Server, ToolAnnotations
from arbormcp._transport.asgi import exchange
from arbormcp.content import Audio, ResourceLink, ToolResult

ICON = "https://example.com/icon.png"


@dataclass
class Reason:
    text: str
    urgent: bool = False


class Tone(Enum):
    FORMAL = "formal"
    FRIENDLY = "friendly"


@dataclass
class Target:
    zone: Annotated[str, Meta(extra_json_schema={"x-mcp-header": "Zone"})]


def build(name="protocol", **options):
    server = Server(
        name,
        "1.0.0",
        title="Protocol",
        icons=[ICON],
        instructions="Be brief.",
        **options,
    )
    described = {"title": "Title", "icons": [ICON], "meta": {"example.com/rank": 1}}

    @server.tool(annotations=ToolAnnotations.READ_ONLY, **described)
    async def add(a: int, b: int) -> int:
        return a + b

    @server.tool
    async def media():
        return ToolResult(
            [Audio(b"RIFF", "audio/wav"), ResourceLink("note://1", "one")],
            meta={"trace": "t"},
        )

    @server.tool
    async def fail(code: int):
        raise RPCError(code, "As asked.")

    @server.tool
    async def wait(ctx: Context):
        await ctx.report_progress(0)
        await anyio.sleep_forever()

    @server.tool
    @server.tool("erase")
    async def delete(path: str, ctx: Context, size: float = 0) -> str:
        reason = await ctx.elicit(f"Delete {path}?", Reason, key="reason")
        return f"Deleted {path}: {reason.text}"

    @server.tool
    async def interview(ctx: Context) -> str:
        name = await ctx.elicit("Name?", str, key="name")
        age = await ctx.elicit("Age?", int, key="age")
        return f"{name}, {age}"

    @server.tool
    async def sign_in(ctx: Context) -> str:
        await ctx.elicit_url("Sign in.", "https://example.com/login", key="login")
        return "Consented."

    @server.tool
    async def summarize(ctx: Context, with_tools: bool = False) -> str:
        tools = (
            [{"name": "look", "inputSchema": {"type": "object"}}] if with_tools else []
        )
        return (
            await ctx.sample("Summarize.", max_tokens=9, tools=tools, key="summary")
        ).text

    @server.tool
    async def roots(ctx: Context) -> str:
        return " ".join(root.uri for root in await ctx.list_roots(key="roots"))

    @server.tool
    async def chatter(ctx: Context):
        await ctx.report_progress(1, 2, "half")
        for level in ("debug", "info", "error"):
            await ctx.log(level, level)

    @server.tool
    async def touch(uri: str, ctx: Context):
        await ctx.notify_resource_updated(uri)

    @server.tool
    def change(kind: str, name: str, remove: bool = False):
        """A plain function, so the change comes from another thread."""
        if remove:
            getattr(server, f"remove_{kind}")(name)
        else:
            getattr(server, kind)(name)(motd)

    @server.tool
    async def terminate():
        signal.raise_signal(signal.SIGTERM)

    @server.tool
    async def route(
        region: Annotated[
            str | None, Meta(extra_json_schema={"x-mcp-header": "Region"})
        ] = None,
        shard: Annotated[int, Meta(extra_json_schema={"x-mcp-header": "Shard"})] = 0,
        dry: Annotated[bool, Meta(extra_json_schema={"x-mcp-header": "Dry"})] = False,
        target: Target | None = None,
    ) -> str:
        return "Routed."

    @server.resource("text://motd", cache_ttl=1.5, cache_scope="public", **described)
    def motd() -> str:
        return "Be kind."

    @server.resource(
        "note://{id}", complete={"id": lambda typed: range(150)}, **described
    )
    async def note(id: int) -> str | None:
        return "A note." if id == 1 else None

    @server.resource("diary://{day}", cache_ttl=60, cache_scope="public")
    async def diary(day: str, ctx: Context) -> str:
        return f"{day}: {await ctx.elicit('Why?', str, key='why')}"

    @server.prompt(**described)
    async def letter(tone: Tone, length: Literal["short", "long"] = "short"):
        return f"Write a {length}, {tone.value} letter."

    @server.prompt
    async def brief(ctx: Context):
        return f"Write about {await ctx.elicit('Topic?', str, key='topic')}."

    return server


if __name__ == "__main__":
    exchange.KEEP_ALIVE_SECONDS = float(
        os.environ.get("KEEP_ALIVE", exchange.KEEP_ALIVE_SECONDS)
    )
    build().run()
