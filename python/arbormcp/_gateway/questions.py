"""Puts a remote server's elicitation, sampling and roots requests to the caller."""

from typing import Any

import msgspec
from msgspec import Struct

from arbormcp._client.errors import not_mcp
from arbormcp._client.messages import convert
from arbormcp._core.call.call import Call
from arbormcp._core.call.questions import RerunHandler
from arbormcp._schema.forms import Form, for_first_forms
from arbormcp._wire.errors import Declined
from arbormcp._wire.messages import Json, present
from arbormcp._wire.params import Capabilities, Feature

# Its name in the request state, which is a stored format.
_BOOKMARK = "remote-bookmark"
_NOTHING = Capabilities()


class _RemoteQuestion(Struct):
    method: str
    params: Json = {}


class _Form(Struct):
    properties: dict[str, Json]


def declared_by(call: Call) -> Json:
    """How the caller can be asked, as a request to a stateless server declares it."""
    declared = _declared_by_client(call)
    fallback = call.services.fallback_asker
    if fallback is not None and fallback.offers(call, "elicitation"):
        declared["elicitation"] = {"form": {}, "url": {}}
    return declared


def _declared_by_client(call: Call) -> Json:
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
    request = convert(question, _RemoteQuestion)
    params = dict(request.params)
    call.require(_feature_for(request))
    if request.method == "elicitation/create":
        params.pop("elicitationId", None)  # A caller with a session gets our own.
        if params.get("mode") != "url" and not call.revision_for_forms().multi_select:
            params["requestedSchema"] = _for_older(call, params.get("requestedSchema"))
    return {"method": request.method, "params": params}


def mark_as_guessed(call: Call, question: Json) -> None:
    """Our own page shows one call beside the question, and must not mislead."""
    if _feature_for(convert(question, _RemoteQuestion)) not in call.features():
        params = question["params"]
        params["message"] = (
            f"{params.get('message', '')}\n\nSeveral of your calls to this server are "
            "running, and it does not say which one asks. The question may be about "
            "another than the one below."
        )


def suspend(call: Call, questions: dict[str, Json], bookmark: Json) -> RerunHandler:
    """Raise the result. The answers run the handler again, and `resumed` then gives it
    `bookmark`, which has travelled inside our signed `requestState`."""
    record = call.open_questions()
    record.carried[_BOOKMARK] = bookmark
    record.relay(questions)
    return RerunHandler()


async def keep(call: Call, bookmark: Json) -> None:
    """If this process ends, another runs the handler, and `resumed` gives it this."""
    assert call.services.detacher is not None
    await call.services.detacher.keep(call, {_BOOKMARK: bookmark})


class _Retry(msgspec.Struct, rename="camel"):
    request_state: object = None


def is_retry(call: Call) -> bool:
    """Whether it brings a `requestState`, which the gate refuses unless it is ours."""
    if not call.revision.stateless:
        return False
    return msgspec.json.decode(call.body, type=_Retry).request_state is not None


def resumed(call: Call) -> tuple[Json, Json]:
    """Where the call left off, and the answers since. Both are empty at first."""
    record = call.questions
    if record is None:
        return {}, {}
    return record.carried.pop(_BOOKMARK, {}), record.take_relayed()


def ask_to_visit(call: Call, pages: list[Json]) -> RerunHandler:
    """Raise the result: URL elicitations, after which the call begins afresh."""
    questions = {
        f"visit-{number}": fitted(
            call, {"method": "elicitation/create", "params": {**page, "mode": "url"}}
        )
        for number, page in enumerate(pages, 1)
    }
    return suspend(call, questions, {"visits": len(questions)})


def check_visits(bookmark: Json, answers: Json) -> None:
    """Raises `Declined` unless the user agreed to each page of `ask_to_visit`."""
    for number in range(1, bookmark["visits"] + 1):
        answer = answers.get(f"visit-{number}")
        action = answer.get("action") if isinstance(answer, dict) else None
        if action != "accept":
            raise Declined("decline" if action == "decline" else "cancel")


def _feature_for(request: _RemoteQuestion) -> Feature:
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
