"""The methods that reach a handler: tools, resources, prompts, completion and custom methods."""

from collections.abc import Iterable, Mapping, Sized
from enum import Enum
from itertools import islice
from typing import Any, NoReturn

import msgspec

from arbormcp._core.call.call import Call
from arbormcp._core.call.invoke import invoke
from arbormcp._core.call.questions import Unwind, require
from arbormcp._declare.definitions import Definition, Tool
from arbormcp._declare.results import encode, prompt_result, resource_result
from arbormcp._wire import headers
from arbormcp._wire.errors import (
    INVALID_PARAMS,
    ArgumentError,
    Declined,
    NotFound,
    ResultError,
    RPCError,
    ToolError,
)
from arbormcp._wire.messages import present, quoted, tool_failure
from arbormcp._wire.params import Complete, Located, Named, Params

Result = bytes | dict[str, Any]

MAX_COMPLETIONS = 100


async def call_tool(call: Call, params: Named) -> Result:
    engine = call.engine
    tool = engine.registry.tools.get(params.name) or _unknown(
        call, "tool", params.name, engine.registry.tools
    )
    if (
        tool.arguments.headers
        and call.peer.raw_headers is not None
        and call.revision.stateless
    ):
        call.peer.authorize(tool)
        headers.check_parameters(
            call.peer.raw_headers, tool.arguments.headers, _decoded(params.arguments)
        )
    try:
        value = await invoke(
            call, tool, params, _task_arguments if tool.task else _tool_arguments
        )
        return tool.output.render(value, call.revision)
    except (ToolError, Declined) as error:
        return tool_failure(str(error))


def _tool_arguments(call: Call, tool: Tool, params: Named) -> dict[str, Any]:
    try:
        return tool.arguments.decode(params.arguments)
    except (msgspec.DecodeError, ArgumentError):
        pass
    options = call.engine.options
    raw = bytes(params.arguments)
    if raw.startswith(b'"') and options.repair:
        raw = _decoded(raw).strip().encode() or b"{}"
    if raw == b"null":
        raw = b"{}"
    if not raw.startswith(b"{"):
        raise RPCError(INVALID_PARAMS, "arguments must be an object.")
    return tool.arguments.recover(
        raw, repair=options.repair, ignore=options.ignored_arguments
    )


def _task_arguments(call: Call, tool: Tool, params: Named) -> dict[str, Any]:
    """Bad arguments are answered at once; only a call that can run becomes a task."""
    if tool.task == "required":
        require(call, "tasks")
    arguments = _tool_arguments(call, tool, params)
    if call.engine.tasks.can_start(call):
        raise Unwind
    return arguments


async def read_resource(call: Call, params: Located) -> Result:
    found = call.engine.registry.locate(params.uri)
    try:
        if found is None:
            raise NotFound
        resource, values = found
        value = await invoke(
            call, resource, params, lambda *_: resource.arguments.from_text(values)
        )
        result = resource_result(value, params.uri, resource.mime_type, call.revision)
    except (NotFound, ArgumentError) as error:
        message = str(error) or f"Resource not found: {quoted(params.uri)}."
        raise RPCError(
            call.revision.missing_resource, message, {"uri": params.uri}
        ) from None
    if call.revision.stateless:
        # What depended on a question must not be cached.
        ttl, scope = (
            (0, "private")
            if call.inputs
            else (resource.cache_ttl, resource.cache_scope)
        )
        result.update(ttlMs=int(ttl * 1000), cacheScope=scope)
    return result


async def get_prompt(call: Call, params: Named) -> Result:
    prompts = call.engine.registry.prompts
    prompt = prompts.get(params.name) or _unknown(call, "prompt", params.name, prompts)
    value = await invoke(call, prompt, params, _prompt_arguments)
    return prompt_result(
        value, prompt.description or prompt.arguments.summary, call.revision
    )


def _prompt_arguments(call: Call, prompt: Definition, params: Named) -> dict[str, Any]:
    sent = _decoded(params.arguments)
    if not isinstance(sent, dict | None):
        raise RPCError(INVALID_PARAMS, "arguments must be an object.")
    texts = {
        name: value if isinstance(value, str) else msgspec.json.encode(value).decode()
        for name, value in (sent or {}).items()
        if value is not None
    }
    return prompt.arguments.from_text(
        texts, ignore=call.engine.options.ignored_arguments
    )


async def complete(call: Call, params: Complete) -> Result:
    registry, reference = call.engine.registry, params.ref
    owner: Definition | None
    if reference.type == "ref/prompt":
        kind, key, owner = (
            "prompt",
            reference.name,
            registry.prompts.get(reference.name),
        )
    else:
        kind, key = "resource", reference.uri
        owner = registry.templates.get(key) or (registry.locate(key) or [None])[0]
    if owner is None or not call.peer.permits(owner):
        _unknown(call, kind, key, {})

    typed = params.argument.value
    values: Iterable[Any]
    if completer := owner.completers.get(params.argument.name):
        given = typed, (params.context and params.context.arguments) or {}
        names = [parameter.name for parameter in completer.arguments.parameters]
        values = (
            await invoke(
                call,
                completer,
                params,
                lambda *_: dict(zip(names, given, strict=False)),
            )
            or ()
        )
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise ResultError("A completer must return a list of suggestions.")
    else:
        choices = [
            c
            for p in owner.arguments.parameters
            if p.name == params.argument.name
            for c in p.choices
        ]
        values = [
            choice
            for choice in choices
            if choice.casefold().startswith(typed.strip().casefold())
        ]
    first = [
        str(one.value if isinstance(one, Enum) else one)
        for one in islice(values, MAX_COMPLETIONS + 1)
    ]
    total = len(values) if isinstance(values, Sized) else None
    more = len(first) > MAX_COMPLETIONS
    return {
        "completion": present(values=first[:MAX_COMPLETIONS], total=total, hasMore=more)
    }


async def call_method(call: Call, params: Params) -> Result:
    method = call.engine.registry.methods[call.method]
    value = msgspec.json.decode(
        encode(await invoke(call, method, params, _method_arguments))
    )
    return (
        value if isinstance(value, dict) else {} if value is None else {"result": value}
    )


def _method_arguments(call: Call, method: Definition, params: Params) -> dict[str, Any]:
    options = call.engine.options
    return method.arguments.recover(
        call.body, repair=options.repair, ignore=options.ignored_arguments | {"_meta"}
    )


def _decoded(raw: bytes | msgspec.Raw) -> Any:
    try:
        return msgspec.json.decode(raw)
    except msgspec.DecodeError as error:
        raise RPCError(INVALID_PARAMS, f"Invalid arguments: {error}") from None


def _unknown(
    call: Call, kind: str, name: str, known: Mapping[str, Definition]
) -> NoReturn:
    from difflib import get_close_matches

    visible = {
        key.lower(): key
        for key, found in tuple(known.items())
        if call.peer.permits(found)
    }
    close = get_close_matches(name[:200].strip().lower(), visible, n=1)
    hint = f" Did you mean {visible[close[0]]!r}?" if close else ""
    raise RPCError(INVALID_PARAMS, f"Unknown {kind} {quoted(name)}.{hint}")
