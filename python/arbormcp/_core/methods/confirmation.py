"""Asks the user before a tool runs: `confirm=` and `MCP_CONFIRM`."""

import msgspec

from arbormcp._core.call.call import Call
from arbormcp._core.call.questions import read_accepted
from arbormcp._declare.definitions import Tool
from arbormcp._schema.forms import form_for
from arbormcp._support.signing import digest
from arbormcp._wire.errors import ToolError
from arbormcp._wire.messages import encodable
from arbormcp._wire.params import Named, canonical_arguments

# Of each argument. Whatever one holds, the others must still be seen.
MAX_SHOWN = 2_000


def confirm(call: Call, tool: Tool) -> None:
    """Return after a yes to these very arguments. Raises RerunHandler or Declined."""
    if not call.supports("elicitation"):
        raise ToolError(
            f"{tool.name} was not run. It needs the user's confirmation, and this "
            "client cannot be asked: it does not support elicitation."
        )
    assert isinstance(call.params, Named)
    arguments = canonical_arguments(call.params.arguments)
    params = {
        "message": encodable(_message(tool, arguments)),
        "requestedSchema": form_for(None).schema(call.revision),
    }
    # The key holds all of the arguments, even those that the message cuts short.
    key = f"confirm-{digest([tool.name, arguments])[:16]}"
    questions = call.open_questions()
    questions.offered.pop(key, None)  # A yes counts only after the question.
    # Once, however often middleware retries the call.
    questions.ask("elicitation/create", params, key, read_accepted, once=True)


def _message(tool: Tool, arguments: object) -> str:
    heading = f"Run {tool.name}?"
    if isinstance(tool.confirm, str):
        heading = f"{tool.confirm}\n\nTool: {tool.name}"
    if not arguments:
        return heading
    if not isinstance(arguments, dict):
        return f"{heading}\n\n{_shown(arguments)}"
    lines = [
        f"{_shown(name)[1:-1]}: {_shown(one)}"
        for name, one in sorted(arguments.items())
    ]
    return "\n".join([heading, "", *lines])


def _shown(value: object) -> str:
    """On one line, with nothing that could hide or reorder the text around it."""
    text = msgspec.json.encode(value, order="sorted").decode()
    missing = len(text) - MAX_SHOWN
    text = "".join(map(_printable, text[:MAX_SHOWN]))
    if missing > 0:
        return f"{text}… ({missing:,} more characters)"
    return text


def _printable(character: str) -> str:
    if character.isprintable():
        return character
    return character.encode("unicode_escape").decode()
