"""The tool that stands for one operation."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from msgspec.structs import force_setattr

from arbormcp._core.call.context import Context
from arbormcp._declare.definitions import Tool
from arbormcp._http.headers import checked
from arbormcp._http.reply import UpstreamError
from arbormcp._http.session import HTTPSession
from arbormcp._support.accounts import CallerAccount, accounts_in
from arbormcp._support.caller_values import CallerValues, values_for
from arbormcp._support.text import MAX_TOOL_NAME, with_hash
from arbormcp._wire.errors import ToolError
from arbormcp._wire.listings import ToolAnnotations

from .credentials import Credential, Security
from .request import RequestWriter
from .responses import EventReporter, failure_of, is_stream, result_of, summary_of

_READS = ("GET", "HEAD")
_REPEATABLE_WRITE = ToolAnnotations(
    read_only_hint=False, destructive_hint=True, idempotent_hint=True
)


class OperationTool(Tool, frozen=True, kw_only=True, eq=False):
    """A tool whose name stays short enough when a namespace is put before it."""

    route: str

    def __post_init__(self) -> None:
        if len(self.name) > MAX_TOOL_NAME:
            force_setattr(self, "name", with_hash(self.name, self.route))


def annotations_of(method: str) -> ToolAnnotations:
    """Every write counts as destructive, since a POST may delete."""
    if method in _READS:
        return ToolAnnotations.READ_ONLY
    if method in ("PUT", "DELETE"):
        return _REPEATABLE_WRITE
    return ToolAnnotations.DESTRUCTIVE


class OperationCaller:
    """The handler of an operation's tool: sends its request, and reads the response.

    Args:
        route: The method and the path.
        caller_headers: The headers that are functions of the caller's context.
        not_found_advice: What to add to the error for a 404.
        may_stream: Whether to watch the response for events while it arrives.
    """

    def __init__(
        self,
        route: str,
        writer: RequestWriter,
        session: HTTPSession,
        security: Security,
        caller_headers: CallerValues,
        *,
        not_found_advice: str,
        may_stream: bool,
    ) -> None:
        self.__qualname__ = route  # How messages about declarations name a handler.
        self._method = route.partition(" ")[0]
        self._writer = writer
        self._session = session
        self._security = security
        self._caller_headers = caller_headers
        self._not_found_advice = not_found_advice
        self._may_stream = may_stream

    @property
    def caller_accounts(self) -> list[CallerAccount]:
        """Those that a person has to connect for this operation."""
        given = self._security.credentials.of_caller
        if isinstance(given, Mapping):
            # A missing account gives a link, so no later alternative is tried.
            for names in self._security.alternatives:
                if found := list(accounts_in(*map(given.get, names))):
                    return [*accounts_in(self._caller_headers), *found]
        return list(accounts_in(self._caller_headers))

    async def __call__(self, /, **arguments: Any) -> Any:
        if self._security.credentials.of_caller:
            credentials = await self._security.for_caller(Context.current())
        else:
            credentials = self._security.fixed()
        headers = await self._headers_of_caller() if self._caller_headers else {}
        request = self._writer.write(arguments, credentials, headers)
        on_chunk = None
        if self._may_stream:
            on_chunk = EventReporter().take
            if is_stream(request.headers.get("accept", "")):
                # A compressed body can be read only once it is whole.
                request.headers["accept-encoding"] = "identity"
        try:
            reply = await self._session.send(
                self._method,
                request.target,
                headers=request.headers,
                content=request.content,
                idempotent=self._method in _READS,
                on_chunk=on_chunk,
            )
        except UpstreamError as error:
            if error.status == HTTPStatus.NOT_MODIFIED:
                return summary_of(error.status, error.headers)
            raise failure_of(error, self._advice(error.status, credentials)) from None
        return result_of(reply, request.target)

    async def _headers_of_caller(self) -> dict[str, str]:
        headers = await values_for(self._caller_headers, Context.current())
        try:
            return checked(headers)
        except ValueError as error:
            raise ToolError(str(error)) from None

    def _advice(self, status: int | None, sent: list[Credential]) -> str:
        if status == HTTPStatus.NOT_FOUND:
            return self._not_found_advice
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN) and not sent:
            # With headers of the caller's own, no variable is what is missing.
            return "" if self._caller_headers else self._security.advice()
        return ""
