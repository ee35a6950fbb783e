"""The three tools that stand in for all the others, as the model reads them."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any

from msgspec import Meta

from arbormcp._declare.arguments import Arguments
from arbormcp._declare.builders import build_tool
from arbormcp._declare.definitions import Tool
from arbormcp._wire.listings import ToolAnnotations, ToolInfo
from arbormcp._wire.revisions import Revision

SEARCH = "search_tools"
READ = "call_read_only_tool"
CALL = "call_tool"

Query = Annotated[str, Meta(max_length=2_000)]
Limit = Annotated[int, Meta(ge=1, le=50)]

_DESCRIPTIONS = {
    SEARCH: (
        "Find this server's tools. It has more than are listed, so search before you "
        "conclude that it cannot do something. Gives the best matches with their "
        f"input schemas; run one with {READ} or {CALL}. If none fits, try other words."
    ),
    READ: f"Run a tool from {SEARCH} whose annotations have readOnlyHint: true.",
    CALL: f"Run any tool from {SEARCH}. For a read-only one, use {READ} instead.",
}


def search_tool(search: Callable[..., Awaitable[Any]]) -> Tool:
    """The definition of `search_tools`, around the function that does the work."""
    options = {
        "name": SEARCH,
        "description": _DESCRIPTIONS[SEARCH],
        "annotations": ToolAnnotations(read_only_hint=True, open_world_hint=False),
    }
    return build_tool(search, options, None)


def caller_info(name: str, hints: ToolAnnotations, revision: Revision) -> ToolInfo:
    """How one of the two callers is listed. They have no handler of their own."""
    annotations = None
    if revision.tool_annotations:
        annotations = hints
    return ToolInfo(
        name=name,
        description=_DESCRIPTIONS[name],
        input_schema=CALLER_ARGUMENTS.schema,
        annotations=annotations,
    )


def _signature(name: str, arguments: dict[str, Any] | None = None) -> None:
    """What both callers take.

    Args:
        name: The tool's exact name.
        arguments: The tool's arguments, by its inputSchema.
    """


CALLER_ARGUMENTS = Arguments(_signature)
