"""`arbormcp list`."""

import shutil
import sys
from argparse import Namespace

from arbormcp._client.base import Json
from arbormcp._wire.errors import METHOD_NOT_FOUND, RPCError
from arbormcp._wire.params import PREFIX

from .session import Session, with_session
from .terminal import one_line, print_json

MAX_COLUMN = 48

# The member of the result, then its heading, capability and method.
_KINDS = {
    "tools": ("Tools", "tools", "tools/list"),
    "resources": ("Resources", "resources", "resources/list"),
    "resourceTemplates": (
        "Resource templates",
        "resources",
        "resources/templates/list",
    ),
    "prompts": ("Prompts", "prompts", "prompts/list"),
}


def main(options: Namespace) -> int:
    async def fetch(session: Session) -> tuple[Json, list[str]]:
        about = session.introduction
        server = about.get("serverInfo") or about.get("_meta", {}).get(
            PREFIX + "serverInfo", {}
        )
        listing: Json = {"server": server, "protocolVersion": session.revision.version}
        lines = [
            one_line(
                f"{server.get('name', '')} {server.get('version', '')} (MCP {session.revision.version})"
            )
        ]
        for member, (heading, capability, method) in _KINDS.items():
            try:
                listing[member] = (
                    await session.entries(method, member)
                    if capability in about["capabilities"]
                    else []
                )
            except RPCError as error:
                if (
                    error.code != METHOD_NOT_FOUND
                ):  # many servers have resources and no templates
                    raise
                listing[member] = []
            if listing[member]:
                lines += ["", heading, *_table(listing[member])]
        return listing, lines

    listing, lines = with_session(options, fetch)
    if options.json:
        print_json(listing)
    else:
        print(*lines, sep="\n")
    return 0


def _table(entries: list[Json]) -> list[str]:
    names = [one_line(_usage(entry)) for entry in entries]
    width = max((len(name) for name in names if len(name) <= MAX_COLUMN), default=0)
    room = (
        max(20, shutil.get_terminal_size().columns - width - 4)
        if sys.stdout.isatty()
        else sys.maxsize
    )
    rows = []
    for name, entry in zip(names, entries, strict=True):
        summary = one_line(
            (entry.get("description") or entry.get("title") or "")
            .strip()
            .partition("\n\n")[0]
        )
        summary = summary if len(summary) <= room else summary[: room - 3] + "..."
        gap = " " * (width - len(name)) if len(name) <= width else "\n  " + " " * width
        rows.append(f"  {name}{gap}  {summary}".rstrip())
    return rows


def _usage(entry: Json) -> str:
    if address := entry.get("uri") or entry.get("uriTemplate"):
        return str(address)
    schema = entry.get("inputSchema", {})
    required = {
        name: name in schema.get("required", ())
        for name in schema.get("properties", ())
    }
    required |= {
        argument["name"]: argument.get("required")
        for argument in entry.get("arguments") or ()
    }
    return " ".join(
        [
            entry["name"],
            *(
                f"{name}=" if needed else f"[{name}=]"
                for name, needed in required.items()
            ),
        ]
    )
