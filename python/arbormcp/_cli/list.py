"""`arbormcp list`: show what a server offers."""

import shutil
import sys
from argparse import Namespace

from arbormcp._client.messages import Json

from .asking import ask
from .listing import SECTIONS, fetch_listing
from .session import Session
from .terminal import one_line, print_json

MAX_COLUMN = 48


def main(options: Namespace) -> int:
    """Print a table for each list that has entries."""

    async def fetch(session: Session) -> tuple[Json, list[str]]:
        # Worded here, where a malformed answer is reported as the server's fault.
        listing = await fetch_listing(session)
        return listing, _lines(listing)

    listing, lines = ask(options, fetch)
    if options.json:
        print_json(listing)
    else:
        print(*lines, sep="\n")
    return 0


def _lines(listing: Json) -> list[str]:
    name = listing["server"].get("name", "")
    version = listing["server"].get("version", "")
    lines = [one_line(f"{name} {version} (MCP {listing['protocolVersion']})")]
    for section in SECTIONS:
        entries = listing[section.member]
        if entries:
            lines += ["", f"{section.noun.capitalize()}s", *_table(entries)]
    return lines


def _table(entries: list[Json]) -> list[str]:
    names = [one_line(_usage(entry)) for entry in entries]
    width = max((len(name) for name in names if len(name) <= MAX_COLUMN), default=0)
    room = sys.maxsize
    if sys.stdout.isatty():
        room = max(20, shutil.get_terminal_size().columns - width - 4)
    rows = []
    for name, entry in zip(names, entries, strict=True):
        if len(name) > width:
            name += "\n  " + " " * width
        rows.append(f"  {name:{width}}  {_summary(entry, room)}".rstrip())
    return rows


def _summary(entry: Json, room: int) -> str:
    """The first paragraph of the description, cut to fit."""
    text = entry.get("description") or entry.get("title") or ""
    paragraph, _, _ = text.strip().partition("\n\n")
    summary = one_line(paragraph)
    if len(summary) > room:
        return summary[: room - 3] + "..."
    return summary


def _usage(entry: Json) -> str:
    """The entry as it is written on the command line."""
    address = entry.get("uri") or entry.get("uriTemplate")
    if address:
        return str(address)
    schema = entry.get("inputSchema", {})
    is_required = {}
    for name in schema.get("properties", ()):
        is_required[name] = name in schema.get("required", ())
    for argument in entry.get("arguments") or ():
        is_required[argument["name"]] = argument.get("required")
    words = [entry["name"]]
    for name, required in is_required.items():
        if required:
            words.append(f"{name}=")
        else:
            words.append(f"[{name}=]")
    return " ".join(words)
