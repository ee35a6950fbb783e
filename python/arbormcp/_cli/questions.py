"""A server's questions, asked on stderr and answered on stdin."""

import signal
import sys
from typing import Any

from arbormcp._client.messages import Json
from arbormcp._schema.forms import form_for
from arbormcp._wire.errors import ArgumentError

from .terminal import note, one_line
from .values import interpret

MAX_TRIES = 3
MAX_LINE = 1024 * 1024

_HOW_TO_ANSWER = {"boolean": "y/n", "array": "any, with commas"}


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
