"""One confirm-before-delete tool, for every client."""

from dataclasses import dataclass
from typing import Literal

from arbormcp import Context, Server, ToolAnnotations

server = Server("files", "1.0.0")
files = {"a.txt", "b.txt"}


@dataclass
class Confirmation:
    reason: str
    mode: Literal["trash", "shred"] = "trash"


@server.tool(annotations=ToolAnnotations.DESTRUCTIVE)
async def delete(name: str, ctx: Context) -> str:
    """Delete a file, once the user has agreed."""
    answer = await ctx.elicit(f"Delete {name}?", Confirmation)
    files.remove(name)
    return f"{answer.mode}: {name} ({answer.reason}). Left: {', '.join(files)}"


if __name__ == "__main__":
    server.run()
