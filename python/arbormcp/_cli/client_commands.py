"""`arbormcp call`, `read`, `prompt` and `list`: ask a server, and print its answer."""

import json
import os
import shutil
import sys
from argparse import Namespace
from base64 import b64decode
from pathlib import Path

from arbormcp._contract.file import SECTIONS, noun
from arbormcp._log.hidden_characters import escape_hidden
from arbormcp._support.documents import read_bytes
from arbormcp._support.settings import MIB
from arbormcp._wire.errors import Error
from arbormcp._wire.messages import Json, params_to_wait

from .options import UsageError
from .questions import interpret, interpret_file
from .session import Session, ask, fetch_listing
from .terminal import one_line, print_json

MAX_COLUMN = 48
MAX_ARGUMENT_FILE_BYTES = 256 * MIB


def call_tool(options: Namespace) -> int:
    """Print the tool's result. The status is 1 if that is an error."""
    texts = _named_texts(options.arguments)
    files = _files_in(texts)
    output = _output_path(options)

    async def call(session: Session) -> tuple[Json, list[str]]:
        schema: Json = {}
        for tool in await session.entries("tools/list", "tools"):
            if tool["name"] == options.tool:
                schema = tool["inputSchema"]
        params = {"name": options.tool, "arguments": _arguments(texts, files, schema)}
        result = await session.request("tools/call", params)
        while wait := params_to_wait(result.get("_meta")):
            result = await session.request("tools/call", wait)
        if output and not result.get("isError"):
            return {}, _save_result(result, output)
        if "structuredContent" in result and "content" not in result:
            return result, []
        return result, [_readable(block) for block in result["content"]]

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


def _files_in(texts: dict[str, str]) -> dict[str, tuple[Path, bytes]]:
    """The file of each argument that is written name=@FILE."""
    files = {}
    for name, text in texts.items():
        if text.startswith("@") and not text.startswith("@@"):
            path = Path(os.path.expanduser(text[1:]))
            try:
                files[name] = path, read_bytes(path, MAX_ARGUMENT_FILE_BYTES)
            except ValueError as error:
                raise UsageError(
                    f"{name}={text}: {error} For text that begins with @, write @@."
                ) from None
    return files


def _arguments(
    texts: dict[str, str], files: dict[str, tuple[Path, bytes]], schema: Json
) -> Json:
    known = schema.get("properties", {})
    arguments = {}
    for name, text in texts.items():
        wanted = known.get(name, schema.get("additionalProperties"))
        if name not in files:
            arguments[name] = interpret(text.removeprefix("@"), wanted, schema)
            continue
        try:
            arguments[name] = interpret_file(*files[name], wanted, schema)
        except ValueError as error:
            raise UsageError(f"{name}={text}: {error}") from None
    return arguments


def _output_path(options: Namespace) -> Path | None:
    """Checked beforehand, so that no call runs whose result cannot be saved."""
    if not options.output:
        return None
    if options.json:
        raise UsageError("Choose one of --json and --output.")
    path = Path(os.path.expanduser(options.output))
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise UsageError(f"--output takes a file that can be written, unlike {path}.")
    return path


def _save_result(result: Json, path: Path) -> list[str]:
    """Saves the binary blocks, or else the text. Gives what is left to print."""
    binary: list[bytes] = []
    others: list[Json] = []
    for block in result.get("content", ()):
        inner = block.get("resource", block)
        if "data" in inner or "blob" in inner:
            binary.append(b64decode(inner.get("data", inner.get("blob"))))
        else:
            others.append(block)
    if not binary:
        texts = [one.get("resource", one).get("text", _readable(one)) for one in others]
        if not texts and "structuredContent" in result:
            texts = [json.dumps(result["structuredContent"], ensure_ascii=False)]
        _write("\n".join(texts).encode(), path)
        return []
    left = [_readable(block) for block in others]
    _write(binary[0], path)
    for number, data in enumerate(binary[1:], 2):
        numbered = path.with_stem(f"{path.stem}-{number}")
        _write(data, numbered)
        left.append(escape_hidden(f"Part {number} is in {numbered}."))
    return left


def read_resource(options: Namespace) -> int:
    """Print the resource's contents, or save them with `--output`."""
    output = _output_path(options)

    async def read(session: Session) -> tuple[Json, list[str], list[bytes]]:
        result = await session.request("resources/read", {"uri": options.uri.strip()})
        if options.output:
            return result, [], [_exact(item) for item in result["contents"]]
        hint = "--output FILE saves it"
        texts = [_readable({"type": "blob", **one}, hint) for one in result["contents"]]
        return result, texts, []

    result, texts, data = ask(options, read)
    if options.json:
        print_json(result)
    elif output:
        _save(data, output)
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
    _write(data[0], path)


def _write(data: bytes, path: Path) -> None:
    try:
        path.write_bytes(data)
    except OSError as error:
        raise Error(f"Cannot write {path}: {error.strerror}.") from None


def get_prompt(options: Namespace) -> int:
    """Print the prompt's messages, each after its role."""
    # The protocol carries a prompt's arguments as text.
    params = {"name": options.prompt, "arguments": _named_texts(options.arguments)}

    async def get(session: Session) -> tuple[Json, list[str]]:
        result = await session.request("prompts/get", params)
        messages = [
            f"{one_line(message['role'])}: {_readable(message['content'])}"
            for message in result["messages"]
        ]
        return result, messages

    result, messages = ask(options, get)
    if options.json:
        print_json(result)
    else:
        print(*messages, sep="\n\n")
    return 0


def list_server(options: Namespace) -> int:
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
            lines += ["", f"{noun(section).capitalize()}s", *_table(entries)]
    if len(lines) == 1:
        lines.append(
            "It offers nothing. Perhaps a module that declares tools was never "
            "imported, or this caller may use none."
        )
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


def _named_texts(pairs: list[str]) -> dict[str, str]:
    """The arguments that were typed as name=value. Raises `UsageError`."""
    texts: dict[str, str] = {}
    for position, pair in enumerate(pairs, 1):
        name, equals, text = pair.partition("=")
        name = name.strip()
        if not (equals and name):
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


def _readable(block: Json, hint: str = "--json shows it in full") -> str:
    """A block of content as text that is safe to print. Binary data is described."""
    inner = block.get("resource", block)
    if "text" in inner:
        return escape_hidden(str(inner["text"]))
    details = block["type"], inner.get("mimeType"), inner.get("uri")
    return escape_hidden(f"[{' '.join(filter(None, details))}; {hint}]")
