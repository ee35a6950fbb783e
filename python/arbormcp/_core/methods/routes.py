"""What serves a method, and in which eras it exists."""

from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from arbormcp._core.call.call import Call
from arbormcp._wire.messages import Result
from arbormcp._wire.params import Params

Serve = Callable[[Call, Any], Awaitable[Result]]


class Route(msgspec.Struct, frozen=True):
    serve: Serve
    decode: Callable[[bytes], Params]
    stateless: bool
    legacy: bool
    early: bool  # Answered on a pipe that has sent neither `_meta` nor `initialize`.
    any_size: bool  # Its result wraps one that has been measured already.


def route(
    serve: Serve,
    shape: type[Params] = Params,
    *,
    stateless: bool = True,
    legacy: bool = True,
    early: bool = False,
    any_size: bool = False,
) -> Route:
    """A route whose params are decoded as `shape`."""
    decode = msgspec.json.Decoder(shape).decode
    return Route(serve, decode, stateless, legacy, early, any_size)
