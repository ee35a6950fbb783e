"""`completion/complete`."""

from collections.abc import Iterable, Sized
from enum import Enum
from itertools import islice
from typing import Any

from arbormcp._core.call.call import Call
from arbormcp._core.call.handler import Steps
from arbormcp._core.call.invoke import invoke
from arbormcp._declare.definitions import Completer, Prompt, Resource
from arbormcp._wire.errors import INVALID_PARAMS, ResultError, RPCError
from arbormcp._wire.messages import Result, WireResult, quoted
from arbormcp._wire.params import Complete, Reference

from .catalog import Catalog

MAX_COMPLETIONS = 100


async def complete(catalog: Catalog, call: Call, params: Complete) -> Result:
    owner = await _owner(catalog, call, params.ref)
    completer = owner.completers.get(params.argument.name)
    if completer is not None:
        return await invoke(call, completer, params, Steps(_bind, _render))
    typed = params.argument.value.strip().casefold()
    choices = [
        choice
        for parameter in owner.arguments.parameters
        if parameter.name == params.argument.name
        for choice in parameter.choices
        if choice.casefold().startswith(typed)
    ]
    return _completion(choices)


async def _owner(
    catalog: Catalog, call: Call, reference: Reference
) -> Prompt | Resource:
    owner: Prompt | Resource | None
    if reference.type == "ref/prompt":
        kind, key = "prompt", reference.name
        owner = await catalog.find(call, "prompt", key)
    elif reference.uri in catalog.registry.templates:
        kind, key = "resource", reference.uri
        owner = catalog.get(call, "template", key)
    else:
        # Clients send either the template or a URI that matches it.
        kind, key, owner = "resource", reference.uri, None
        if found := await catalog.locate(call, key):
            owner, _ = found
    if owner is None or not call.peer.permits(owner):
        raise RPCError(INVALID_PARAMS, f"Unknown {kind} {quoted(key)}.")
    return owner


def _bind(call: Call, completer: Completer, params: Complete) -> dict[str, Any]:
    chosen = (params.context and params.context.arguments) or {}
    names = [parameter.name for parameter in completer.arguments.parameters]
    return dict(zip(names, [params.argument.value, chosen], strict=False))


def _render(call: Call, completer: Completer, value: Any) -> Result:
    if isinstance(value, WireResult):
        return value
    values = value or ()
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise ResultError("A completer must return a list of suggestions.")
    return _completion(values)


def _completion(values: Iterable[Any]) -> Result:
    first = [_text(value) for value in islice(values, MAX_COMPLETIONS + 1)]
    completion: dict[str, Any] = {"values": first[:MAX_COMPLETIONS]}
    if isinstance(values, Sized):
        completion["total"] = len(values)
    completion["hasMore"] = len(first) > MAX_COMPLETIONS
    return {"completion": completion}


def _text(value: object) -> str:
    if isinstance(value, Enum):
        return str(value.value)
    return str(value)
