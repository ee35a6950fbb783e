"""`prompts/get`."""

from typing import Any

import msgspec

from arbormcp._core.call.call import Call
from arbormcp._core.call.handler import Steps
from arbormcp._core.call.invoke import invoke
from arbormcp._declare.definitions import Prompt
from arbormcp._declare.prompt_results import prompt_result
from arbormcp._wire.errors import INVALID_PARAMS, RPCError
from arbormcp._wire.messages import Result, WireResult
from arbormcp._wire.params import Named, decoded_arguments

from .catalog import Catalog


async def get_prompt(catalog: Catalog, call: Call, params: Named) -> Result:
    prompt: Prompt = await catalog.require(call, "prompt", params.name)
    return await invoke(call, prompt, params, Steps(_bind, _render))


def _bind(call: Call, prompt: Prompt, params: Named) -> dict[str, Any]:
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


def _render(call: Call, prompt: Prompt, value: Any) -> Result:
    if isinstance(value, WireResult):
        return value
    description = prompt.description or prompt.arguments.summary
    return prompt_result(value, description, call.revision)
