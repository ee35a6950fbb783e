"""`arbormcp read`: read one resource."""

from argparse import Namespace
from base64 import b64decode
from pathlib import Path

from arbormcp._client.messages import Json
from arbormcp._wire.errors import Error

from .asking import ask, readable
from .options import UsageError
from .session import Session
from .terminal import print_json


def main(options: Namespace) -> int:
    """Print the resource's contents, or save them with `--output`."""
    if options.json and options.output:
        raise UsageError("Choose one of --json and --output.")

    async def read(session: Session) -> tuple[Json, list[str], list[bytes]]:
        result = await session.request("resources/read", {"uri": options.uri.strip()})
        if options.output:
            return result, [], [_exact(item) for item in result["contents"]]
        hint = "--output FILE saves it"
        texts = [readable({"type": "blob", **one}, hint) for one in result["contents"]]
        return result, texts, []

    result, texts, data = ask(options, read)
    if options.json:
        print_json(result)
    elif options.output:
        _save(data, Path(options.output).expanduser())
    else:
        for text in texts:
            print(text.removesuffix("\n"))
    return 0


def _exact(item: Json) -> bytes:
    if "text" in item:
        return str(item["text"]).encode()
    return b64decode(item["blob"])


def _save(data: list[bytes], path: Path) -> None:
    if len(data) != 1:
        raise Error(
            f"The resource has {len(data)} parts, and --output saves one. Use --json."
        )
    try:
        path.write_bytes(data[0])
    except OSError as error:
        raise Error(f"Cannot write {path}: {error.strerror}.") from None
