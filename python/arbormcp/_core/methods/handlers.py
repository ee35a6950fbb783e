"""`prompts/get`, `resources/read`, `completion/complete` and plugins' own methods.

Each finds its definition, and gives `invoke` the steps that are particular to it.
"""

from collections.abc import Iterable, Sized
from enum import Enum
from itertools import islice
from typing import Any

import msgspec
from msgspec.structs import replace

from arbormcp._core.call.call import Call
from arbormcp._core.call.invoke import Steps, invoke
from arbormcp._declare.definitions import Completer, Method, Prompt, Resource
from arbormcp._declare.prompt_results import prompt_result
from arbormcp._wire.errors import (
    INVALID_PARAMS,
    ArgumentError,
    NotFound,
    ResultError,
    RPCError,
)
from arbormcp._wire.messages import Result, WireResult, quoted
from arbormcp._wire.params import (
    Complete,
    Located,
    Named,
    Params,
    Reference,
    decoded_arguments,
)

from .catalog import Catalog


async def get_prompt(catalog: Catalog, call: Call, params: Named) -> Result:
    prompt: Prompt = await catalog.require(call, "prompt", params.name)
    return await invoke(call, prompt, params, Steps(_bind_prompt, _render_prompt))


def _bind_prompt(call: Call, prompt: Prompt, params: Named) -> dict[str, Any]:
    sent = decoded_arguments(params.arguments)
    if not isinstance(sent, dict | None):
        raise RPCError(INVALID_PARAMS, "arguments must be an object.")
    # They should all be text, but some clients send numbers.
    texts = {}
    for name, value in (sent or {}).items():
        if isinstance(value, str):
            texts[name] = value
        elif value is not None:
            texts[name] = msgspec.json.encode(value).decode()
    ignore = call.services.options.ignored_arguments
    return prompt.arguments.from_text(texts, ignore=ignore)


def _render_prompt(call: Call, prompt: Prompt, value: Any) -> Result:
    if isinstance(value, WireResult):
        return value
    description = prompt.description or prompt.arguments.summary
    return prompt_result(value, description, call.revision)


async def read_resource(catalog: Catalog, call: Call, params: Located) -> Result:
    try:
        found = await catalog.locate(call, params.uri)
        if found is None:
            raise NotFound
        resource, variables = found
        if resource.is_alias:
            params = replace(params, uri=resource.uri)

        def bind(call: Call, resource: Resource, params: Located) -> dict[str, Any]:
            return resource.arguments.from_text(variables)

        return await invoke(call, resource, params, Steps(bind, _render_resource))
    except (NotFound, ArgumentError) as error:
        call.failed_with = type(error)
        message = str(error) or f"Resource not found: {quoted(params.uri)}."
        code = call.revision.missing_resource
        raise RPCError(code, message, {"uri": params.uri}) from None


def _render_resource(call: Call, resource: Resource, value: Any) -> Result:
    assert isinstance(call.params, Located)
    if isinstance(value, WireResult):
        result = dict(value)
    else:
        result = resource.render(value, call.params.uri, call.revision)
    if resource.meta and resource.shares_meta and call.revision.titles:
        for contents in result["contents"]:
            contents.setdefault("_meta", resource.meta)
    if call.revision.stateless:
        ttl = result.get("ttlMs", int(resource.cache_ttl * 1000))
        scope = resource.cache_scope
        if call.questions is not None:  # It may depend on an answer.
            ttl, scope = 0, "private"
        if resource.visible is not None or resource.scopes:
            scope = "private"
        result["ttlMs"], result["cacheScope"] = ttl, scope
    if isinstance(value, WireResult) or "_meta" in result:
        return result  # The reply merges its own members with these.
    return msgspec.json.encode(result)


MAX_COMPLETIONS = 100


async def complete(catalog: Catalog, call: Call, params: Complete) -> Result:
    owner = await _owner(catalog, call, params.ref)
    completer = owner.completers.get(params.argument.name)
    if completer is not None:
        return await invoke(
            call, completer, params, Steps(_bind_completer, _render_completer)
        )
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


def _bind_completer(
    call: Call, completer: Completer, params: Complete
) -> dict[str, Any]:
    chosen = (params.context and params.context.arguments) or {}
    names = [parameter.name for parameter in completer.arguments.parameters]
    return dict(zip(names, [params.argument.value, chosen], strict=False))


def _render_completer(call: Call, completer: Completer, value: Any) -> Result:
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


async def call_method(call: Call, params: Params) -> Result:
    method = call.services.node.registry.methods[call.method]
    return await invoke(call, method, params, Steps(_bind_method, _render_method))


def _bind_method(call: Call, method: Method, params: Params) -> dict[str, Any]:
    options = call.services.options
    ignore = options.ignored_arguments | {"_meta"}
    return method.arguments.recover(call.body, repair=options.repair, ignore=ignore)


def _render_method(call: Call, method: Method, value: Any) -> Result:
    return method.render(value)
