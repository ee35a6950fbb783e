"""Wraps a paginated, rate-limited REST API: the issues of one GitHub repository.

export API_URL=https://api.github.com/repos/OWNER/NAME API_TOKEN=...
python examples/rest_api.py
"""

import os

from msgspec import Struct

from arbormcp import Context, Server, ToolAnnotations
from arbormcp.http import Client


class Issue(Struct):
    number: int
    title: str
    state: str


def connect(server: Server) -> Client:
    """One client for the server's life. It waits out 429s, and masks the token."""
    return Client(
        os.environ["API_URL"],
        headers={"Authorization": f"Bearer {os.environ['API_TOKEN']}"},
    )


server = Server("issues", "1.0.0", lifespan=connect)


@server.tool(annotations=ToolAnnotations.READ_ONLY)
async def list_issues(ctx: Context, page: int = 1, per_page: int = 20) -> list[Issue]:
    """List open issues, up to 100 a page."""
    return (
        await ctx.state.get_paginated(
            "/issues", page=page, per_page=per_page, type=Issue
        )
    ).items


@server.tool(annotations=ToolAnnotations.READ_ONLY)
async def find_issue(ctx: Context, text: str) -> Issue | None:
    """Find the newest open issue with this text in its title."""
    async for issue in ctx.state.iterate(
        "/issues", params={"per_page": 100}, type=Issue
    ):
        if text.casefold() in issue.title.casefold():
            return issue
    return None


@server.tool(annotations=ToolAnnotations.IDEMPOTENT_WRITE)
async def remove_label(ctx: Context, number: int, label: str) -> str:
    """Take a label off an issue."""
    await ctx.state.delete(
        "/issues", number, "labels", label
    )  # each argument is escaped as one name
    return "Removed."


if __name__ == "__main__":
    server.run()
