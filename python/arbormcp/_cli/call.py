"""`arbormcp call`: call one tool."""

import sys
from argparse import Namespace

from arbormcp._client.messages import Json

from .asking import ask, named_texts, readable
from .session import Session
from .terminal import print_json
from .values import interpret


def main(options: Namespace) -> int:
    """Print the tool's result. The status is 1 if that is an error."""
    texts = named_texts(options.arguments)

    async def call(session: Session) -> tuple[Json, list[str]]:
        schema: Json = {}
        for tool in await session.entries("tools/list", "tools"):
            if tool["name"] == options.tool:
                schema = tool["inputSchema"]
        params = {"name": options.tool, "arguments": _arguments(texts, schema)}
        result = await session.request("tools/call", params)
        if "structuredContent" in result and "content" not in result:
            return result, []
        return result, [readable(block) for block in result["content"]]

    result, blocks = ask(options, call)
    failed = bool(result.get("isError"))
    if options.json:
        print_json(result)
    elif blocks and failed:
        print(*blocks, sep="\n", file=sys.stderr)
    elif blocks:
        print(*blocks, sep="\n")
    elif "structuredContent" in result:
        print_json(result["structuredContent"])
    return int(failed)


def _arguments(texts: dict[str, str], schema: Json) -> Json:
    known = schema.get("properties", {})
    other = schema.get("additionalProperties")
    return {
        name: interpret(text, known.get(name, other), schema)
        for name, text in texts.items()
    }
