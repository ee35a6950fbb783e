"""`arbormcp call`."""

import sys
from argparse import Namespace

from arbormcp._client.base import Json

from .options import UsageError
from .session import Session, with_session
from .terminal import harmless, print_json
from .values import interpret


def main(options: Namespace) -> int:
    texts = _named(options.arguments)

    async def call(session: Session) -> tuple[Json, list[str]]:
        for tool in await session.entries("tools/list", "tools"):
            if tool["name"] == options.tool:
                session.input_schema = tool["inputSchema"]
        schema = session.input_schema
        known, other = schema.get("properties", {}), schema.get("additionalProperties")
        arguments = {
            name: interpret(text, known.get(name, other), schema)
            for name, text in texts.items()
        }
        result = await session.request(
            "tools/call", {"name": options.tool, "arguments": arguments}
        )
        return result, [harmless(_readable(block)) for block in result["content"]]

    result, blocks = with_session(options, call)
    failed = bool(result.get("isError"))
    if options.json:
        print_json(result)
    elif blocks:
        print(*blocks, sep="\n", file=sys.stderr if failed else sys.stdout)
    elif "structuredContent" in result:
        print_json(result["structuredContent"])
    return int(failed)


def _named(pairs: list[str]) -> dict[str, str]:
    texts: dict[str, str] = {}
    for position, pair in enumerate(pairs, 1):
        name, equals, text = pair.partition("=")
        if not (equals and (name := name.strip())):
            raise UsageError(
                f"Write argument {position} as name=value, in quotes if it has spaces."
            )
        if name in texts:
            raise UsageError(
                f"{name} is given twice. For a list, write '{name}=[1, 2]'."
            )
        try:
            pair.encode()
        except UnicodeEncodeError:
            raise UsageError(
                f"Argument {position} is not valid text in this terminal's encoding."
            ) from None
        texts[name] = text
    return texts


def _readable(block: Json) -> str:
    inner = block.get("resource", block)
    if "text" in inner:
        return str(inner["text"])
    details = (block["type"], inner.get("mimeType"), inner.get("uri"))
    return f"[{' '.join(filter(None, details))}; --json shows it in full]"
