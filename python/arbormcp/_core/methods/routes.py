"""The one table of which method exists in which era, and what serves it."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

import msgspec

from arbormcp._core.call.call import Call
from arbormcp._extensions import static_lists as lists
from arbormcp._wire import params

from . import features, handshake
from .listings import LISTS

if TYPE_CHECKING:
    from arbormcp._core.engine.engine import Engine


class Route(msgspec.Struct, frozen=True):
    serve: Callable[[Call, Any], Awaitable[features.Result]]
    decode: Callable[[bytes], params.Params]
    stateless: bool
    legacy: bool
    early: bool  # answered on a pipe that has sent neither `_meta` nor `initialize`


def route(
    serve: Callable[[Call, Any], Awaitable[features.Result]],
    shape: type[params.Params] = params.Params,
    *,
    stateless: bool = True,
    legacy: bool = True,
    early: bool = False,
) -> Route:
    return Route(serve, msgspec.json.Decoder(shape).decode, stateless, legacy, early)


CUSTOM = route(features.call_method, early=True)
UNKNOWN = route(handshake.ping, stateless=False, legacy=False)


def core_routes(engine: "Engine") -> dict[str, Route]:
    return {
        "tools/call": route(features.call_tool, params.Named),
        "prompts/get": route(features.get_prompt, params.Named),
        "resources/read": route(features.read_resource, params.Located),
        "completion/complete": route(features.complete, params.Complete),
        **dict.fromkeys(LISTS, route(engine.listings.page, params.Listing)),
        "lists.list": route(lists.list_lists, early=True),
        "lists.get": route(lists.get_list, params.ListId, early=True),
        "server/discover": route(handshake.discover, legacy=False),
        "subscriptions/listen": route(
            engine.subscriptions.listen, params.Listen, legacy=False
        ),
        "tasks/get": route(engine.tasks.get, params.Task, legacy=False),
        "tasks/update": route(engine.tasks.update, params.Task, legacy=False),
        "tasks/cancel": route(engine.tasks.cancel, params.Task, legacy=False),
        "initialize": route(
            handshake.initialize, params.Initialize, stateless=False, early=True
        ),
        "ping": route(handshake.ping, stateless=False, early=True),
        "logging/setLevel": route(
            handshake.set_level, params.SetLevel, stateless=False
        ),
        "resources/subscribe": route(
            engine.subscriptions.subscribe, params.Located, stateless=False
        ),
        "resources/unsubscribe": route(
            engine.subscriptions.subscribe, params.Located, stateless=False
        ),
    }
