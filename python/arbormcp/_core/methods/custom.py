"""The JSON-RPC methods that plugins add."""

from typing import Any

from arbormcp._core.call.call import Call
from arbormcp._core.call.handler import Steps
from arbormcp._core.call.invoke import invoke
from arbormcp._declare.definitions import Method
from arbormcp._wire.messages import Result
from arbormcp._wire.params import Params


async def call_method(call: Call, params: Params) -> Result:
    method = call.services.node.registry.methods[call.method]
    return await invoke(call, method, params, Steps(_bind, _render))


def _bind(call: Call, method: Method, params: Params) -> dict[str, Any]:
    options = call.services.options
    ignore = options.ignored_arguments | {"_meta"}
    return method.arguments.recover(call.body, repair=options.repair, ignore=ignore)


def _render(call: Call, method: Method, value: Any) -> Result:
    return method.render(value)
