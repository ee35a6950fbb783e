"""Asks the user before a tool runs, by elicitation: `confirm=` and `MCP_CONFIRM`.

The question shows all that the tool will run with: every argument whole, the defaults
of those that were left out, and what middleware has changed.
"""

import re
from collections.abc import Callable
from typing import Any

import msgspec

from arbormcp._core.call.call import Call
from arbormcp._core.call.questions import Summary, read_accepted
from arbormcp._declare.definitions import Tool
from arbormcp._log.hidden_characters import on_one_line
from arbormcp._log.redaction import redact
from arbormcp._schema.forms import form_for
from arbormcp._support.numbers import WHOLE_NUMBERS, all_digits
from arbormcp._support.signing import digest
from arbormcp._wire.errors import Denied
from arbormcp._wire.messages import encodable
from arbormcp._wire.params import Named, decoded_arguments, unquoted_arguments

MAX_SHOWN_CHARACTERS = 100_000
# Longer arguments come last, so that they do not push the others out of sight.
LONG_LINE = 200
# Middleware that gives the tool something new each time can never be agreed to.
MAX_CONFIRMATIONS = 3

_KEY = "confirm-"

Bind = Callable[[Call, Tool, Named], dict[str, Any]]


class Confirmation:
    """The steps of one call that come before and after its middleware."""

    def __init__(self, bind: Bind) -> None:
        self._bind = bind
        self._before_middleware: dict[str, str] = {}

    def bind(self, call: Call, tool: Tool, params: Named) -> dict[str, Any]:
        arguments = self._bind(call, tool, params)
        self._before_middleware = _reprs(arguments)
        return arguments

    def guard(self, call: Call, tool: Tool) -> None:
        """Return after a yes to these arguments. Raises RerunHandler or Declined."""
        if not call.supports("elicitation"):
            raise Denied(
                "It needs confirmation, and the client cannot ask its user.",
                f"{tool.name} was not run. It needs the user's confirmation, and this "
                "client cannot be asked: it does not support elicitation."
                + call.advice_on_asking(),
            )
        summary = Summary(
            tool.confirm if isinstance(tool.confirm, str) else f"Run {tool.name}?",
            shown_arguments(call, tool, self._before_middleware),
        )
        message = _message(tool, summary)
        params = {
            "message": message,
            "requestedSchema": form_for(None).schema(call.revision),
        }
        key = _KEY + digest(message)[:16]
        questions = call.open_questions()
        others = [one for one in questions.answered_keys() if one != key]
        if sum(one.startswith(_KEY) for one in others) >= MAX_CONFIRMATIONS:
            raise Denied(
                "Middleware changes the arguments after each confirmation.",
                f"{tool.name} was not run with these arguments. Middleware changes "
                "them after each confirmation, so the user cannot agree to them.",
            )
        questions.offered.pop(key, None)  # A yes counts only after the question.
        # Once, however often middleware retries the call.
        questions.ask(
            "elicitation/create",
            params,
            key,
            read_accepted,
            once=True,
            confirms=True,
            summary=summary,
        )
        call.confirmed = True


def _reprs(arguments: dict[str, Any]) -> dict[str, str]:
    return {name: repr(value) for name, value in arguments.items()}


def shown_arguments(
    call: Call, tool: Tool, before_middleware: dict[str, str] | None = None
) -> list[tuple[str, str]]:
    """Each argument's name and its value as JSON, both fit to be shown.

    Given the repr of each before middleware ran, it adds what middleware has changed.
    """
    arguments = _reprs(call.arguments or {})
    before = arguments if before_middleware is None else before_middleware
    sent = _as_sent(call)
    schema = tool.arguments.schema
    for name, value in tuple(sent.items()):
        # Repair takes these for a missing argument, where they do not fit.
        is_blank = value is None or value == ""
        was_replaced = is_blank and before.get(name) != repr(value)
        if was_replaced and "default" in _property(schema, name):
            del sent[name]
    shown = [
        (_shown(name)[1:-1], _shown(value))
        for name, value in _with_defaults(sent, schema).items()
    ]
    for name, value in (call.arguments or {}).items():
        if before.get(name) != arguments[name]:
            shown.append((_as_set(name), _set_by_middleware(name, value)))
    shown += [(_as_set(name), "left out") for name in before.keys() - arguments.keys()]
    return sorted(shown, key=_place)


def _as_set(name: str) -> str:
    return f"{_shown(name)[1:-1]}, as the server has set it"


def _place(argument: tuple[str, str]) -> tuple[bool, str]:
    line = ": ".join(argument)
    return len(line) > LONG_LINE, line


def _message(tool: Tool, summary: Summary) -> str:
    heading = summary.heading
    if isinstance(tool.confirm, str):
        heading += f"\n\nTool: {tool.name}"
    lines = [": ".join(argument) for argument in summary.arguments]
    message = "\n".join([heading, "", *lines]) if lines else heading
    if len(message) > MAX_SHOWN_CHARACTERS:
        raise Denied(
            "It needs confirmation, and its arguments are too long to show.",
            f"{tool.name} was not run. It needs the user's confirmation, and its "
            f"arguments are too long to show: over {MAX_SHOWN_CHARACTERS:,} "
            "characters. Split the work into smaller calls.",
        )
    return encodable(message)


_ENCODER = msgspec.json.Encoder(enc_hook=all_digits, order="sorted")


def _as_sent(call: Call) -> dict[str, Any]:
    """Not as validated, since a type may hide a field when it is written."""
    assert isinstance(call.params, Named)
    sent = unquoted_arguments(call.params.arguments)
    return decoded_arguments(sent, WHOLE_NUMBERS) or {}


def _property(schema: dict[str, Any], name: str) -> dict[str, Any]:
    found = schema.get("properties", {}).get(name)
    return found if isinstance(found, dict) else {}


def _with_defaults(value: Any, schema: Any) -> Any:
    if not isinstance(schema, dict):
        return value
    if isinstance(value, list):
        return [_with_defaults(item, schema.get("items")) for item in value]
    if not (isinstance(value, dict) and isinstance(schema.get("properties"), dict)):
        return value
    filled = dict(value)
    for name in schema["properties"]:
        described = _property(schema, name)
        if name in value:
            filled[name] = _with_defaults(value[name], described)
        elif described.get("default") is not None:
            filled[name] = described["default"]
    return filled


def _set_by_middleware(name: str, value: object) -> str:
    """Redacted, since middleware may well add a credential."""
    [redacted] = redact({name: value}).values()
    text = msgspec.json.encode(redacted, enc_hook=repr).decode()
    # An object's address differs from round to round, and would void the yes.
    return _escaped(re.sub(r" at 0x[0-9A-Fa-f]+>", ">", text))


def _shown(value: object) -> str:
    return _escaped(_ENCODER.encode(value).decode())


def _escaped(text: str) -> str:
    """On one line, with nothing that could hide or reorder the text around it."""
    if len(text) > MAX_SHOWN_CHARACTERS:  # That is refused.
        return text
    return on_one_line(text)
