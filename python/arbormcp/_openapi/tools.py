"""The tool that stands for one operation."""

from http import HTTPStatus
from typing import Any
from urllib.parse import quote

from msgspec.structs import force_setattr

from arbormcp._declare.definitions import Tool
from arbormcp._http.reply import UpstreamError
from arbormcp._http.session import HTTPSession
from arbormcp._wire.listings import ToolAnnotations

from .naming import MAX_NAME_LENGTH, with_hash
from .request import RequestWriter
from .responses import failure_of, result_of

_READS = ("GET", "HEAD")
_REPEATABLE_WRITE = ToolAnnotations(
    read_only_hint=False, destructive_hint=True, idempotent_hint=True
)


class OperationTool(Tool, frozen=True, kw_only=True, eq=False):
    """A tool whose name stays short enough when a namespace is put before it."""

    route: str

    def __post_init__(self) -> None:
        if len(self.name) > MAX_NAME_LENGTH:
            force_setattr(self, "name", with_hash(self.name, self.route))


def annotations_of(method: str) -> ToolAnnotations:
    """Every write counts as destructive, since a POST may delete."""
    if method in _READS:
        return ToolAnnotations.READ_ONLY
    if method in ("PUT", "DELETE"):
        return _REPEATABLE_WRITE
    return ToolAnnotations.DESTRUCTIVE


class Handler:
    """Calls one operation. `advice` is for a caller whom the API does not know."""

    def __init__(
        self, route: str, writer: RequestWriter, client: HTTPSession, advice: str
    ) -> None:
        self.__qualname__ = route  # How messages about declarations name a handler.
        self._method = route.partition(" ")[0]
        self._writer = writer
        self._client = client
        self._advice = advice

    async def __call__(self, /, **arguments: Any) -> Any:
        request = self._writer.write(arguments)
        uri = "upstream://" + quote(request.target.partition("?")[0], safe="/%")
        try:
            reply = await self._client.send(
                self._method,
                request.target,
                headers=request.headers,
                content=request.content,
                idempotent=self._method in _READS,
            )
        except UpstreamError as error:
            if error.status == HTTPStatus.NOT_MODIFIED:
                return result_of(error.status, error.headers, b"", uri)
            raise failure_of(error, self._advice) from None
        return result_of(reply.status, reply.headers, reply.body, uri)
