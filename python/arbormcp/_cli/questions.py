"""Values that a person types: the answers to elicitations, and a tool's arguments."""

import mimetypes
import signal
import sys
from base64 import b64encode
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from arbormcp._jsonschema.pointer import resolve
from arbormcp._jsonschema.walk import COMBINATIONS
from arbormcp._schema.forms import form_for
from arbormcp._support.documents import decode_text
from arbormcp._wire.errors import ArgumentError
from arbormcp._wire.messages import Json

from .terminal import note, one_line

MAX_TRIES = 3
MAX_LINE = 1024 * 1024

_HOW_TO_ANSWER = {"boolean": "y/n", "array": "any, with commas"}

_STRUCTURES: dict[type, str] = {dict: "object", list: "array"}
_WORDS = {"true": True, "yes": True, "y": True, "false": False, "no": False, "n": False}


def answer(params: Json) -> Json:
    """Put an elicitation to the user. Ctrl-C and the end of input dismiss it."""
    # The event loop's handler cannot end a read.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        return _ask(params)
    except (EOFError, KeyboardInterrupt):
        note("")
        return {"action": "cancel"}
    finally:
        signal.signal(signal.SIGINT, previous)


def _ask(params: Json) -> Json:
    note("The server asks: " + params["message"])
    if "url" in params:
        note("Open this page if you trust it: " + one_line(params["url"]))
    form = params.get("requestedSchema", {})
    content = {}
    if form.get("properties"):
        for name in form["properties"]:
            value = _field(name, form)
            if value is not None:
                content[name] = value
    elif _read("Go on? [y/N] ").strip().lower() not in ("y", "yes"):
        return {"action": "decline"}
    elif "url" in params:
        return {"action": "accept"}
    return {"action": "accept", "content": content}


def _field(name: str, form: Json) -> Any:
    """Ask until the answer fits. None leaves the field out."""
    field = form["properties"][name]
    is_required = name in form.get("required", ())
    alone = {"type": "object", "properties": {name: field}, "required": []}
    if is_required:
        alone["required"] = [name]
    check = form_for(alone)
    for _ in range(MAX_TRIES):
        text = _read(_prompt(name, field, is_required))
        if not text.strip():
            value = field.get("default")
        elif field["type"] == "array":
            value = [part.strip() for part in text.split(",")]
        else:
            value = interpret(text, field, form)
        content = {}
        if value is not None:
            content[name] = value
        try:
            return check.parse(content).get(name)
        except ArgumentError as error:
            note(str(error))
    raise EOFError


def _prompt(name: str, field: Json, is_required: bool) -> str:
    options = field.get("items", field)
    titled = options.get("oneOf", options.get("anyOf", ()))
    choices = options.get("enum") or [one["const"] for one in titled]
    hints = [
        field.get("description"),
        _HOW_TO_ANSWER.get(field["type"], field["type"]),
        " | ".join(map(str, choices)),
    ]
    if "default" in field:
        hints.append(f"default {field['default']}")
    elif not is_required:
        hints.append("optional")
    title = field.get("title", name)
    return one_line(f"{title} ({'; '.join(filter(None, hints))}):") + " "


def _read(prompt: str) -> str:
    note(prompt, end="")
    line = sys.stdin.readline(MAX_LINE)
    if not line:
        raise EOFError
    if len(line) == MAX_LINE:
        note(f"An answer must be shorter than {MAX_LINE:,} characters.")
        raise EOFError
    if not sys.stdin.isatty():
        note("")  # no echo has ended the prompt's line
    return line.rstrip("\r\n")


def interpret(text: str, schema: Any, root: Json) -> Any:
    """Text where the schema allows it, else JSON.

    What is neither stays text, for the server to judge.
    """
    members = list(_members(schema, root, set()))
    kinds = {kind for member in members for kind in _kinds(member)}
    word = text.strip().lower()
    if "boolean" in kinds and "string" not in kinds and word in _WORDS:
        return _WORDS[word]
    with suppress(msgspec.DecodeError, RecursionError):
        value = msgspec.json.decode(text)
        if _STRUCTURES.get(type(value)) in kinds:
            return value
        if not any(_takes_text(member, text) for member in members):
            return value
    return text


def interpret_file(path: Path, data: bytes, schema: Any, root: Json) -> Any:
    """Base64 or a file object where the schema asks for one, else as `interpret`.

    Raises ValueError if the file should be text, and is not.
    """
    for member in _members(schema, root, set()):
        if member.get("contentEncoding") == "base64" or member.get("format") == "byte":
            return b64encode(data).decode()
        if member.get("properties", {}).keys() == {"filename", "base64", "mime_type"}:
            mime_type, _ = mimetypes.guess_type(path)
            return {
                "filename": path.name,
                "base64": b64encode(data).decode(),
                "mime_type": mime_type or "application/octet-stream",
            }
    return interpret(decode_text(data), schema, root)


def _members(schema: Any, root: Json, seen: set[str]) -> Iterator[Json]:
    """The schema, and all that it refers to or combines."""
    if not isinstance(schema, dict):
        return
    yield schema
    reference = schema.get("$ref", "")
    if reference not in seen:
        seen.add(reference)
        with suppress(LookupError):
            yield from _members(resolve(root, reference), root, seen)
    for keyword in COMBINATIONS:
        for member in schema.get(keyword, ()):
            yield from _members(member, root, seen)


def _kinds(schema: Json) -> list[str]:
    kinds = schema.get("type", [])
    if isinstance(kinds, str):
        return [kinds]
    return list(kinds)


def _takes_text(schema: Json, text: str) -> bool:
    if "enum" in schema or "const" in schema:
        return text in schema.get("enum", [schema.get("const")])
    return "string" in _kinds(schema)
