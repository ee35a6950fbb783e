"""A server's questions, asked on stderr and answered on stdin."""

import signal
import sys
from typing import Any

from arbormcp._client.base import Json
from arbormcp._schema.forms import form_for
from arbormcp._wire.errors import ArgumentError

from .terminal import note, one_line
from .values import interpret

MAX_TRIES = 3
MAX_LINE = 1024 * 1024


def answer(params: Json) -> Json:
    """Ctrl-C and the end of input dismiss the question."""
    form = params.get("requestedSchema", {})
    previous = signal.signal(
        signal.SIGINT, signal.default_int_handler
    )  # the loop's cannot end a read
    try:
        note("The server asks: " + params["message"])
        if "url" in params:
            note("Open this page if you trust it: " + one_line(params["url"]))
        if not form.get("properties"):
            if _read("Go on? [y/N] ").strip().lower() not in ("y", "yes"):
                return {"action": "decline"}
            return (
                {"action": "accept"}
                if "url" in params
                else {"action": "accept", "content": {}}
            )
        values = {name: _field(name, form) for name in form["properties"]}
        return {
            "action": "accept",
            "content": {name: one for name, one in values.items() if one is not None},
        }
    except (EOFError, KeyboardInterrupt):
        note("")
        return {"action": "cancel"}
    finally:
        signal.signal(signal.SIGINT, previous)


def _field(name: str, form: Json) -> Any:
    field, required = form["properties"][name], name in form.get("required", ())
    options = field.get("items", field)
    choices = options.get("enum") or [
        one["const"] for one in options.get("oneOf", options.get("anyOf", ()))
    ]
    kind = {"boolean": "y/n", "array": "any, with commas"}.get(
        field["type"], field["type"]
    )
    hints = [field.get("description"), kind, " | ".join(map(str, choices))]
    hints.append(
        f"default {field['default']}"
        if "default" in field
        else not required and "optional"
    )
    prompt = (
        one_line(f"{field.get('title', name)} ({'; '.join(filter(None, hints))}):")
        + " "
    )
    check = form_for(
        {"type": "object", "properties": {name: field}, "required": [name] * required}
    )
    for _ in range(MAX_TRIES):
        text = _read(prompt)
        if not text.strip():
            value = field.get("default")
        elif field["type"] == "array":
            value = [part.strip() for part in text.split(",")]
        else:
            value = interpret(text, field, form)
        try:
            return check.parse({} if value is None else {name: value}).get(name)
        except ArgumentError as error:
            note(str(error))
    raise EOFError


def _read(prompt: str) -> str:
    note(prompt, end="")
    if not (line := sys.stdin.readline(MAX_LINE)):
        raise EOFError
    if len(line) == MAX_LINE:
        note(f"An answer must be shorter than {MAX_LINE:,} characters.")
        raise EOFError
    if not sys.stdin.isatty():
        note("")  # no echo has ended the prompt's line
    return line.rstrip("\r\n")
