"""All that a server lists, as one JSON object."""

from typing import NamedTuple

from arbormcp._client.messages import Json
from arbormcp._wire.errors import METHOD_NOT_FOUND, RPCError
from arbormcp._wire.params import PREFIX

from .session import Session


class Section(NamedTuple):
    """One of the four lists."""

    member: str  # of the result
    noun: str
    key: str  # the member that identifies an entry
    capability: str
    method: str


TOOLS = Section("tools", "tool", "name", "tools", "tools/list")
RESOURCES = Section("resources", "resource", "uri", "resources", "resources/list")
TEMPLATES = Section(
    "resourceTemplates",
    "resource template",
    "uriTemplate",
    "resources",
    "resources/templates/list",
)
PROMPTS = Section("prompts", "prompt", "name", "prompts", "prompts/list")
SECTIONS = TOOLS, RESOURCES, TEMPLATES, PROMPTS


async def fetch_listing(session: Session) -> Json:
    """The server's identity and instructions, and every page of its lists."""
    about = session.introduction
    server = about.get("serverInfo")
    if not server:
        server = about.get("_meta", {}).get(PREFIX + "serverInfo", {})
    listing: Json = {"server": server, "protocolVersion": session.revision.version}
    if about.get("instructions"):
        listing["instructions"] = about["instructions"]
    for section in SECTIONS:
        listing[section.member] = []
        if section.capability not in about["capabilities"]:
            continue
        try:
            entries = await session.entries(section.method, section.member)
        except RPCError as error:
            # Many servers have resources and no templates.
            if error.code != METHOD_NOT_FOUND:
                raise
        else:
            listing[section.member] = entries
    return listing
