"""The one table of what each revision has. Nothing else compares version strings."""

from msgspec import Struct


class Revision(Struct, frozen=True, eq=False):
    version: str
    stateless: bool  # `_meta` on every request, `resultType`, cache fields, rounds
    batches: bool
    null_id: bool  # an error whose id is unreadable says `"id": null`
    audio: bool
    tool_annotations: bool
    progress_message: bool
    completions: bool  # the capability; the method is older
    titles: bool  # also `_meta` on definitions and content, and `lastModified`
    resource_links: bool
    structured: bool  # `structuredContent` and `outputSchema`
    structured_any: bool  # the two may be any JSON value, not only an object
    elicitation: bool
    url_elicitation: bool
    multi_select: bool  # also titled enums and defaults in forms
    sampling_tools: bool
    icons: bool
    missing_resource: int


def _revision(version: str) -> Revision:
    return Revision(
        version=version,
        stateless=version >= "2026-07-28",
        batches=version == "2025-03-26",
        null_id=version < "2025-11-25",
        audio=version >= "2025-03-26",
        tool_annotations=version >= "2025-03-26",
        progress_message=version >= "2025-03-26",
        completions=version >= "2025-03-26",
        titles=version >= "2025-06-18",
        resource_links=version >= "2025-06-18",
        structured=version >= "2025-06-18",
        structured_any=version >= "2026-07-28",
        elicitation=version >= "2025-06-18",
        url_elicitation=version >= "2025-11-25",
        multi_select=version >= "2025-11-25",
        sampling_tools=version >= "2025-11-25",
        icons=version >= "2025-11-25",
        missing_resource=-32602 if version >= "2026-07-28" else -32002,
    )


REVISIONS = {
    version: _revision(version)
    for version in (
        "2026-07-28",
        "2025-11-25",
        "2025-06-18",
        "2025-03-26",
        "2024-11-05",
    )
}
STATELESS = {
    version: revision for version, revision in REVISIONS.items() if revision.stateless
}
LEGACY = {
    version: revision
    for version, revision in REVISIONS.items()
    if not revision.stateless
}

NEWEST = REVISIONS["2026-07-28"]
NEWEST_LEGACY = REVISIONS["2025-11-25"]
# What an HTTP request means when it names no version.
UNSTATED_HTTP = REVISIONS["2025-03-26"]
