"""Where the public names are pinned, and those that no public module exports."""

from tests.support import ROOT

PINNED = ROOT / "tests" / "public_api.txt"

# Users hold these, though they never import them.
RETURNED = {
    "arbormcp._client.results": ["CallResult", "Contents", "PromptResult"],
    "arbormcp._declare.builders": ["PromptOptions", "ResourceOptions", "ToolOptions"],
    "arbormcp._declare.services": ["Description"],
    "arbormcp._core.call.questions": ["Root", "Sample"],
    "arbormcp._core.call.peer": ["ClientInfo"],
    "arbormcp._wire.listings": [
        "PromptArgument",
        "PromptInfo",
        "ResourceInfo",
        "ToolInfo",
    ],
    "arbormcp._transport.asgi.app": ["App"],
}
