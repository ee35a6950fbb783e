"""Turns the answers that a user gives in plain values into the protocol's results."""

from collections import deque
from collections.abc import Callable, Sequence
from inspect import isawaitable
from typing import Any

import msgspec

from arbormcp._schema.encoding import encode
from arbormcp._wire.errors import Declined, Error
from arbormcp._wire.messages import Json

Script = Sequence[Any] | Callable[[Json], Any]

CAPABILITIES: Json = {
    "elicitation": {"form": {}, "url": {}},
    "sampling": {"tools": {}},
    "roots": {},
}


class Answers:
    """A list of answers in order, or a function from a question's params to one.

    `mistake` is the exception for a script that does not fit the questions.
    """

    def __init__(self, script: Script, mistake: type[Exception] = Error) -> None:
        if not (callable(script) or isinstance(script, list | tuple)):
            raise TypeError(
                "answers= takes a list with one answer for each question, "
                "or a function."
            )
        self._function = None
        self._queue: deque[Any] = deque()
        if callable(script):
            self._function = script
        else:
            self._queue.extend(script)
        self._mistake = mistake

    async def result_for(self, method: str, params: Json) -> Json:
        answer = await self._next(method, params)
        if method == "roots/list":
            return self._roots(answer)
        if method == "sampling/createMessage":
            return self._sample(answer)
        return self._form(answer, params)

    async def _next(self, method: str, params: Json) -> Any:
        if self._function is not None:
            try:
                answer = self._function(params)
                if isawaitable(answer):
                    answer = await answer
            except Declined as refusal:
                return refusal
            return answer
        if not self._queue:
            question = params.get("message", "")
            raise self._mistake(f"No scripted answer is left for {method}: {question}")
        return self._queue.popleft()

    def _roots(self, answer: Any) -> Json:
        if answer is None or _is_refusal(answer):
            return {"roots": []}
        if isinstance(answer, str | dict | int):
            raise self._mistake(
                "The server asked for roots. Answer with a list of URIs."
            )
        return {"roots": [{"uri": uri} for uri in answer]}

    def _sample(self, answer: Any) -> Json:
        if answer is None or _is_refusal(answer):
            raise self._mistake("The server asked for a model's text, and got none.")
        if isinstance(answer, str):
            answer = {"type": "text", "text": answer}
        content = msgspec.json.decode(encode(answer))
        return {"role": "assistant", "model": "scripted", "content": content}

    def _form(self, answer: Any, params: Json) -> Json:
        if _is_refusal(answer):
            return {"action": getattr(answer, "action", "decline")}
        if answer is None:  # A function that forgot to answer has not said yes.
            return {"action": "cancel"}
        fields = _fields(params)
        if not fields:
            # Anything else could be a refusal, such as the text "no".
            if not isinstance(answer, bool | dict):
                raise self._mistake(
                    f"Answer True or False to: {params.get('message', '')}"
                )
            return {"action": "decline" if answer is False else "accept"}
        content = msgspec.json.decode(encode(answer))
        if not isinstance(content, dict):
            if len(fields) > 1:
                raise self._mistake(
                    f"The form has the fields {', '.join(fields)}. "
                    "Answer it with a dict."
                )
            content = dict.fromkeys(fields, content)
        for name, field in fields.items():
            if isinstance(field, dict) and field.get("default") is not None:
                content.setdefault(name, field["default"])
        return {"action": "accept", "content": content}


def _is_refusal(answer: Any) -> bool:
    return answer is Declined or isinstance(answer, Declined)


def _fields(params: Json) -> Json:
    form = params.get("requestedSchema")
    if isinstance(form, dict) and isinstance(form.get("properties"), dict):
        return dict(form["properties"])
    return {}
