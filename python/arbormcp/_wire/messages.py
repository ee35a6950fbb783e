"""Whole JSON-RPC messages, as bytes."""

import time
from typing import Any

from msgspec.json import encode

from .errors import RPCError
from .params import TASK_META

Json = dict[str, Any]
"""A decoded JSON object."""

Schema = dict[str, Any]
"""A JSON Schema that is an object."""

# What a method gives: a JSON object, which may have been encoded already.
Result = bytes | Json


class EndsWithMeta(bytes):
    """An encoded result whose last member is a `_meta` that names no server."""

    __slots__ = ()


class WireResult(dict[str, Any]):
    """A handler's value that is the whole result already, in the protocol's shape."""


def notification(method: str, params: dict[str, Any] | None = None) -> bytes:
    message = {"jsonrpc": "2.0", "method": method}
    if params is None:
        return encode(message)
    return encode({**message, "params": params})


def request(id: int | str, method: str, params: dict[str, Any]) -> bytes:
    return encode({"jsonrpc": "2.0", "id": id, "method": method, "params": params})


def success(id: int | str, result: bytes) -> bytes:
    return b'{"jsonrpc":"2.0","id":%b,"result":%b}' % (encode(id), result)


def failure(id: int | str | None, error: RPCError, *, null_id: bool = False) -> bytes:
    message: dict[str, Any] = {"jsonrpc": "2.0"}
    if id is not None or null_id:
        message["id"] = id
    message["error"] = {"code": error.code, "message": encodable(error.message)}
    if error.data is not None:
        message["error"]["data"] = error.data
    return encode(message, enc_hook=str)


def tool_failure(text: str) -> bytes:
    return encode(
        {"content": [{"type": "text", "text": encodable(text)}], "isError": True}
    )


def is_tool_error(result: Result | None) -> bool:
    """Whether a tool's result has `isError`. An encoded one has it last."""
    if isinstance(result, bytes):
        return result.endswith(b'],"isError":true}')
    return bool(result and result.get("isError"))


def params_to_wait(meta: Json | None) -> Json | None:
    """The call of `wait_for_task` that follows a result with this `_meta`, if any."""
    about = meta.get(TASK_META) if isinstance(meta, dict) else None
    # One that waits for the user has something to say to them, so it is passed on.
    if not isinstance(about, dict) or about.get("waitsForUser") or "id" not in about:
        return None
    name = about.get("tool", "wait_for_task")
    if not (isinstance(name, str) and name.endswith("wait_for_task")):
        return None
    return {"name": name, "arguments": {"id": about["id"]}}


def encodable(text: str) -> str:
    """Error texts quote file names and the like, which may hold lone surrogates."""
    return text.encode(errors="backslashreplace").decode()


def present(**fields: Any) -> dict[str, Any]:
    """The fields that are not None."""
    return {name: value for name, value in fields.items() if value is not None}


def timestamp(seconds: float) -> str:
    """A Unix time in ISO 8601, in UTC and to the millisecond."""
    whole = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))
    return f"{whole}.{int(seconds % 1 * 1000):03}Z"


def quoted(text: str) -> str:
    """A client's text, short enough to repeat in an error."""
    if len(text) > 200:
        text = text[:200] + "…"
    return repr(text)
