"""What a server sends: the handlers that hear it, and its decoding."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from arbormcp._support.settings import MIB
from arbormcp._wire.messages import Json

from .errors import not_mcp

T = TypeVar("T")
OnNotice = Callable[[str, Json], Awaitable[None]]

MAX_MESSAGE_BYTES = 256 * MIB
TOO_LARGE = f"it is larger than {MAX_MESSAGE_BYTES // MIB} MiB"


class Handlers(Struct, frozen=True):
    """Hears what a server sends besides replies. Each gets the params untouched.

    `on_question(method, params)` returns the result, or raises `RPCError`. It gets the
    requests of a server that has sessions; a stateless one puts its questions in its
    results. `on_notice(method, params)` gets every other notification.
    """

    on_progress: Callable[[Json], Awaitable[None]] | None = None
    on_log: Callable[[Json], Awaitable[None]] | None = None
    on_question: Callable[[str, Json], Awaitable[Json]] | None = None
    on_notice: OnNotice | None = None
    log_level: str = "debug"


NO_HANDLERS = Handlers()


class Failure(Struct):
    """A JSON-RPC error."""

    code: int
    message: str = ""
    data: Any = None


def decode(body: bytes, shape: type[T]) -> T:
    """What a server sent, as `shape`. Raises `ConnectionFailed` if it is not that."""
    try:
        return msgspec.json.decode(body, type=shape)
    except msgspec.DecodeError as error:
        raise not_mcp(error) from None


def complete(result: Json) -> Json:
    """`result`, unless its `resultType` makes it something other than a final one."""
    kind = result.get("resultType", "complete")
    if kind != "complete":
        raise not_mcp(f"the type of its result is {str(kind)[:80]!r}")
    return result


def convert(value: Any, shape: type[T]) -> T:
    """`decode`, for what is decoded already."""
    try:
        return msgspec.convert(value, shape)
    except msgspec.ValidationError as error:
        raise not_mcp(error) from None
