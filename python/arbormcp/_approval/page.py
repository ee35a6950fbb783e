"""One question as a page: what the user sees, and what their answer comes to."""

import re
import string
from collections.abc import Callable
from urllib.parse import quote, urlsplit

import msgspec

from arbormcp._core.call.call import Call
from arbormcp._core.call.questions import Question
from arbormcp._core.methods.confirmation import MAX_SHOWN_CHARACTERS, shown_arguments
from arbormcp._declare.definitions import Tool
from arbormcp._log.hidden_characters import escape_hidden
from arbormcp._pages.layout import Html, fill, join, notice, page
from arbormcp._pages.messages import BadRequest, Parameters, Response, redirect
from arbormcp._schema.forms import form_for
from arbormcp._wire.errors import ArgumentError, DefinitionError, RPCError, ToolError
from arbormcp._wire.messages import Json
from arbormcp._wire.params import Located

from .fields import Field, content_of, fields_of

DECISION = "arbormcp.decision"  # The buttons' name, which no field is likely to have.

# Nothing has the focus: the page opens by surprise, perhaps while the user is typing.
_CONTENT = f"""<h1 class="text">{{heading}}</h1>
{{problem}}{{message}}
<div class="box"><p>The {{kind}} <code>{{subject}}</code> of {{server}}</p>
{{arguments}}</div>
<form method="post" autocomplete="off">{{fields}}
<div class="actions">
<button class="primary" name="{DECISION}" value="approve">Approve</button>
<button name="{DECISION}" value="deny" formnovalidate>Deny</button>
</div></form>
<p>Your answer is for this one call. The question expires {{patience}} after it was
asked.</p>"""
_ARGUMENT = '<dt>{name}</dt><dd><code class="text">{value}</code></dd>'
_DESTINATION = """<p class="warning">Approving takes you to <strong>{host}</strong>.</p>
<p><code>{url}</code></p>"""
_RETURN = "You can close this page and return to your app."


class QuestionPage:
    """Takes the first answer that fits, and calls `on_answer`. Use it on the loop.

    Raises `ToolError` for a question that cannot be shown.
    """

    def __init__(
        self, call: Call, question: Question, on_answer: Callable[[], object]
    ) -> None:
        self.answer: Json | None = None
        self.is_open = True
        self.was_seen = False
        self._on_answer = on_answer
        self._read = question.read
        self._params = params = question.request["params"]
        self._url = None
        self._fields: list[Field] = []
        if question.feature == "elicitation.url":
            self._url = _web_address(params.get("url"))
        else:
            self._fields = _checked_fields(params.get("requestedSchema"))
        self._parts = _describe(call, question, self._url)

    def respond(self, method: str, body: bytes) -> Response:
        """Answers a visit from the user, who must have been identified already."""
        if not self.is_open:
            return closed()
        self.was_seen = True
        if method != "POST":
            return self._form(None, "")
        try:
            return self._decide(Parameters(body))
        except BadRequest as error:
            return self._form(None, str(error))

    def _decide(self, sent: Parameters) -> Response:
        decision = sent.get(DECISION)
        if decision == "deny":
            self._settle({"action": "decline"})
            return notice("Denied", _RETURN)
        if decision != "approve":
            return self._form(sent, "Choose Approve or Deny.")
        if self._url is not None:
            self._settle({"action": "accept"})
            return redirect(self._url)
        answer = {"action": "accept", "content": content_of(self._fields, sent)}
        if problem := self._problem_with(answer):
            return self._form(sent, problem)
        self._settle(answer)
        return notice("Approved", _RETURN)

    def _problem_with(self, answer: Json) -> str:
        """Found now, while the user can still mend it."""
        try:
            if self._read is not None:
                self._read(answer)
            else:  # A mounted server's form, of which only the schema is known.
                form_for(self._params["requestedSchema"]).parse(answer["content"])
        except (ArgumentError, ValueError) as error:
            return str(error)
        except Exception:
            pass  # A validator's own failure. It recurs in the call, which reports it.
        return ""

    def _settle(self, answer: Json) -> None:
        # Nothing is awaited since `is_open` was read, so of two answers one is taken.
        self.answer, self.is_open = answer, False
        self._on_answer()

    def _form(self, sent: Parameters | None, problem: str) -> Response:
        warning = '<p class="warning text" role="alert">{problem}</p>'
        content = fill(
            _CONTENT,
            problem=fill(warning, problem=problem) if problem else "",
            fields=join(field.html(sent) for field in self._fields),
            **self._parts,
        )
        title = f"{self._parts['server']} asks for your approval"
        return page(title, content, 400 if problem else 200)


def closed() -> Response:
    return notice(
        "This question is closed",
        "It has been answered, or it has expired, or its call has ended. Nothing more "
        "can be done from this page.",
        status=410,
    )


def _describe(call: Call, question: Question, url: str | None) -> dict[str, str]:
    """The parts of the page that no answer changes."""
    options = call.services.options
    server = options.title or options.name
    if question.summary is not None:
        (heading, arguments), text = question.summary, ""
    else:
        heading, arguments = f"{server} has a question", _arguments(call)
        text = str(question.request["params"].get("message", ""))
    if sum(len(name) + len(value) for name, value in arguments) > MAX_SHOWN_CHARACTERS:
        raise ToolError(
            f"{call.name} needs an answer from the user, and its arguments are too "
            f"long to show: over {MAX_SHOWN_CHARACTERS:,} characters."
        )
    message = (
        [fill('<p class="text">{text}</p>', text=escape_hidden(text))] if text else []
    )
    if url is not None:
        message.append(fill(_DESTINATION, host=urlsplit(url).hostname or "", url=url))
    assert call.definition is not None
    kind, subject = call.definition.kind, call.name
    if isinstance(call.params, Located):
        kind, subject = "resource", call.params.uri
    return {
        "heading": heading,
        "message": join(message),
        "server": server,
        "kind": kind,
        "subject": escape_hidden(subject),
        "arguments": _argument_list(arguments),
        "patience": _duration(call.services.limits.answer_timeout),
    }


def _arguments(call: Call) -> list[tuple[str, str]]:
    if isinstance(call.definition, Tool):
        return shown_arguments(call, call.definition)
    return [
        (name, escape_hidden(msgspec.json.encode(value, enc_hook=str).decode()))
        for name, value in (call.arguments or {}).items()
    ]


def _argument_list(arguments: list[tuple[str, str]]) -> Html:
    if not arguments:
        return Html()
    rows = join(
        fill(_ARGUMENT, name=name, value=_with_line_breaks(value))
        for name, value in arguments
    )
    return fill("<dl>{rows}</dl>", rows=rows)


def _with_line_breaks(json: str) -> str:
    r"""A long text can be read if its lines begin anew. Each `\n` still shows."""
    return re.sub(r"\\.", lambda found: found[0] + "\n" * (found[0] == r"\n"), json)


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:g} s"
    return f"{seconds // 60:,.0f} minutes"


def _checked_fields(schema: object) -> list[Field]:
    try:
        if isinstance(schema, dict):
            form_for(schema)
            fields = fields_of(schema)
            for field in fields:
                field.html(None)
            return fields
    except (DefinitionError, RPCError, TypeError, AttributeError):
        pass  # A mounted server may send anything.
    raise ToolError("The user could not be asked: the question's form is not valid.")


def _web_address(url: object) -> str:
    """In ASCII, and with no backslash, which browsers and Python read differently."""
    address = quote(str(url), safe=string.punctuation.replace("\\", ""))
    try:
        parts = urlsplit(address)
        if parts.scheme in ("http", "https") and parts.hostname:
            return address
    except ValueError:
        pass
    raise ToolError("The user could not be asked: the question's URL is no web page.")
