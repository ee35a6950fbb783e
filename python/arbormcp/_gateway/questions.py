"""Puts a remote server's questions to the caller."""

from typing import Any

import msgspec
from msgspec import Struct

from arbormcp._client.errors import not_mcp
from arbormcp._client.messages import Json, convert
from arbormcp._core.call.call import Call
from arbormcp._core.call.questions import Question, Questions, RerunHandler
from arbormcp._schema.forms import Form, for_first_forms
from arbormcp._wire.messages import present
from arbormcp._wire.params import Capabilities, Feature, Resumable

# Stands where our own questions have a digest, so that the two cannot be confused.
_REMOTE = "remote"
_BOOKMARK = "remote-bookmark"
_NOTHING = Capabilities()


class _Request(Struct):
    method: str
    params: Json = {}


class _Form(Struct):
    properties: dict[str, Json]


def can_ask_in_place(call: Call) -> bool:
    """Whether an answer can come while the call stays open."""
    return call.asker is not None or not call.revision.stateless


def declared_by(call: Call) -> Json:
    """The caller's capabilities, as a request to a stateless server declares them."""
    given = call.meta.capabilities
    if given == _NOTHING:  # As most do, and on every call.
        return {}
    if given is not None:
        return present(**msgspec.structs.asdict(given))
    declared: Json = {}
    for feature in call.features():
        name, _, mode = feature.partition(".")
        modes = declared.setdefault(name, {})
        if mode or name == "elicitation":
            modes[mode or "form"] = {}
    return declared


def fitted(call: Call, question: Any) -> Json:
    """The question in the caller's revision. Raises `RPCError` if it cannot be put."""
    request = convert(question, _Request)
    params = dict(request.params)
    call.require(_feature_for(request))
    if request.method == "elicitation/create":
        params.pop("elicitationId", None)  # A caller with a session gets our own.
        if params.get("mode") != "url" and not call.revision.multi_select:
            params["requestedSchema"] = _for_older(call, params.get("requestedSchema"))
    return {"method": request.method, "params": params}


async def ask_in_place(call: Call, questions: dict[str, Json]) -> Json:
    """The answers by key. Raises `ToolError` if the caller gives none."""
    assert isinstance(call.params, Resumable)
    aside = call.with_own_questions()
    _open(aside.open_questions(), questions)
    asker = call.asker or call.services.session_asker
    with call.paused():
        await asker.ask(aside, call.params)
    return _take_answers(aside.open_questions())


def suspend(call: Call, questions: dict[str, Json], bookmark: Json) -> RerunHandler:
    """Raise the result. The caller's retry runs the handler again, and `resumed`
    gives it `bookmark`, which has travelled inside our signed `requestState`."""
    record = call.open_questions()
    record.carried[_BOOKMARK] = bookmark
    _open(record, questions)
    return RerunHandler()


def resumed(call: Call) -> tuple[Json, Json]:
    """Where the call left off, and the answers since. Both are empty at first."""
    record = call.questions
    if record is None:
        return {}, {}
    offered, record.offered = record.offered, {}
    return record.carried.pop(_BOOKMARK, {}), offered | _take_answers(record)


def _open(record: Questions, questions: dict[str, Json]) -> None:
    for key, request in questions.items():
        record.open[key] = Question(_REMOTE, request)


def _take_answers(record: Questions) -> Json:
    answers = {}
    for slot in tuple(record.answers):
        digest, _, key = slot.partition(" ")
        if digest == _REMOTE:
            answers[key] = record.answers.pop(slot)
    return answers


def _feature_for(request: _Request) -> Feature:
    if request.method == "roots/list":
        return "roots"
    if request.method == "sampling/createMessage":
        if request.params.get("tools") or request.params.get("toolChoice"):
            return "sampling.tools"
        return "sampling"
    if request.method != "elicitation/create":
        raise not_mcp(f"it asks with the unknown method {request.method[:80]!r}")
    if request.params.get("mode") == "url":
        return "elicitation.url"
    return "elicitation"


def _for_older(call: Call, schema: Any) -> Json:
    fields = convert(schema, _Form).properties
    Form(schema).schema(call.revision)  # Refuses a multiple choice.
    try:
        older = {name: for_first_forms(field) for name, field in fields.items()}
    except (KeyError, TypeError):
        raise not_mcp("a field of its form is invalid") from None
    return {**schema, "properties": older}
