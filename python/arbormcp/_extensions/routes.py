"""Serves the plain HTTP routes in the registry, through the gate that tools pass."""

import json
from collections.abc import AsyncIterator, Iterable, Mapping, MutableMapping
from functools import partial
from typing import Any

from python_multipart.exceptions import FormParserError
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from arbormcp._core.call.call import Call
from arbormcp._core.call.invoke import Steps, invoke
from arbormcp._core.call.peer import Peer
from arbormcp._core.call.replies import Masked, incident
from arbormcp._core.methods.extension import Extension, HTTPRoute, Receive, Scope, Send
from arbormcp._core.methods.server_run import ServerRun
from arbormcp._declare.definitions import Definition
from arbormcp._declare.http_routes import RouteHandler
from arbormcp._native import REQUEST
from arbormcp._schema.writer import encode_untyped
from arbormcp._wire.ambient import current_call
from arbormcp._wire.errors import (
    DefinitionError,
    NotFound,
    Refusal,
    ResultError,
    RPCError,
    ToolError,
)
from arbormcp._wire.messages import Result
from arbormcp._wire.params import Params


class Routes(Extension):
    """Finds the handler for a request among those that are declared at that moment."""

    def __init__(self, run: ServerRun) -> None:
        self._run = run

    def check(self, definition: Definition) -> None:
        if not isinstance(definition, RouteHandler):
            return
        for other in self._handlers():
            if other is definition or other.shape != definition.shape:
                continue
            shared = other.methods & definition.methods
            if shared:
                raise DefinitionError(
                    f"The routes {other.name!r} and {definition.name!r} both serve "
                    f"{', '.join(sorted(shared))}. Remove one of them."
                )

    def http_route(self, method: str, path: str) -> HTTPRoute | None:
        at_path = [one for one in self._handlers() if one.pattern.fullmatch(path)]
        if not at_path:
            return None
        # So that /orders/new is not taken for /orders/{id}, whichever came first.
        at_path.sort(key=lambda handler: bool(handler.convertors))
        for handler in at_path:
            if method in handler.methods:
                return self._route(handler, path)
        for handler in at_path:
            if method == "HEAD" and "GET" in handler.methods:
                return self._route(handler, path)
        public = all(handler.public for handler in at_path)
        refuse = partial(_refuse_method, self._run, at_path)
        return HTTPRoute(refuse, public, guarded=not public)

    def _handlers(self) -> tuple[RouteHandler, ...]:
        return tuple(self._run.registry.tables["route"].values())

    def _route(self, handler: RouteHandler, path: str) -> HTTPRoute:
        serve = partial(self._serve, handler, path)
        return HTTPRoute(serve, handler.public, guarded=not handler.public)

    async def _serve(
        self,
        handler: RouteHandler,
        path: str,
        peer: Peer,
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> None:
        match = handler.pattern.fullmatch(path)
        assert match is not None
        request = _JSONCheckedRequest({**scope, "user": peer.principal}, receive)
        frame = REQUEST, 0, handler.name, await request.body()
        call = _RouteCall(self._run.services, peer, frame)
        call.handler, call.variables = handler, match.groupdict()
        call.request, call.send_response = request, send

        # As a call in flight, it is counted, timed, and awaited at shutdown.
        await self._run.in_flight.respond(call, lambda _: call.serve())
        if call.responding:
            return
        call.responding = True
        if call.refusal is not None:
            raise call.refusal
        await _no_answer(call)(scope, receive, send)


class _InvalidJSON(json.JSONDecodeError):
    """The client's fault, unlike any other JSON that a handler may fail to read."""


class _JSONCheckedRequest(Request):
    async def json(self) -> Any:
        try:
            return await super().json()
        except (ValueError, RecursionError):
            raise _InvalidJSON("The body is not valid JSON", "", 0) from None


class _RouteCall(Call):
    """One request to a route."""

    is_mcp = False
    deliberate = HTTPException, MultiPartException, FormParserError, _InvalidJSON

    handler: RouteHandler
    variables: Mapping[str, str]
    request: Request
    send_response: Send
    response: Response
    refusal: Refusal | None = None
    responding = False  # The response has begun, and no other can take its place.

    async def serve(self) -> None:
        """Run the handler and then, with its dependencies closed, its response."""
        current_call.set(self)
        try:
            await invoke(self, self.handler, Params(), _STEPS)
        except Refusal as refusal:
            # The transport knows which headers go with it.
            self.refusal = self.error = refusal
            return
        except Exception as error:
            self.response = _failure(self, error)
        if self.stopped:  # It outran its cancellation, and has been answered.
            return
        response, request = self.response, self.request
        if request.method == "HEAD" and isinstance(response, StreamingResponse):
            response.body_iterator = _no_body()  # Its own may never end.
        try:
            await response(request.scope, request.receive, self._send)
        except ClientDisconnect:
            pass
        except Exception as error:
            self.error = RPCError(500, incident(self, error))
            apology = _problem(500, self.error.message)
            if not self.responding:
                await apology(request.scope, request.receive, self._send)

    async def _send(self, message: MutableMapping[str, Any]) -> None:
        self.responding = True
        status = message.get("status", 0)
        if status >= 400:  # As the outcome of any other call is told.
            self.error = RPCError(status, "")
        elif status:
            self.result = b"{}"
        await self.send_response(message)


async def _no_body() -> AsyncIterator[bytes]:
    yield b""


def _bind(call: Any, handler: RouteHandler, params: Params) -> dict[str, Any]:
    try:
        call.request.scope["path_params"] = {
            name: handler.convertors[name].convert(text)
            for name, text in call.variables.items()
        }
    except ValueError:
        raise NotFound from None
    taken = [parameter.name for parameter in handler.arguments.parameters]
    arguments = handler.arguments.from_text(
        {name: call.variables[name] for name in taken}
    )
    if handler.request_name is not None:
        arguments[handler.request_name] = call.request
    if handler.takes_body:
        arguments["body"] = call.body
    return arguments


def _render(call: Any, handler: RouteHandler, value: Any) -> Result:
    if isinstance(value, Response):
        call.response = value
    elif value is None:
        call.response = Response(status_code=204)
    else:
        call.response = Response(encode_untyped(value), media_type="application/json")
    return b"{}"


_STEPS = Steps(_bind, _render)


def _failure(call: Call, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return _problem(error.status_code, error.detail, error.headers)
    if isinstance(error, _InvalidJSON):
        return _problem(400, f"{error.msg}.")
    if isinstance(error, MultiPartException):
        return _problem(400, error.message)
    if isinstance(error, FormParserError):  # Older Starlettes let it through.
        return _problem(400, "The form is malformed.")
    if isinstance(error, NotFound):
        return _problem(404, str(error) or "Not found.")
    if isinstance(error, Masked):
        return _problem(500, str(error))
    if isinstance(error, ToolError) and not isinstance(error, ResultError):
        return _problem(400, str(error))
    return _problem(500, incident(call, error))


def _no_answer(call: Call) -> Response:
    """For a call that ended before its response began."""
    if call.timed_out:
        return _problem(504, f"The request timed out after {call.timeout:g} s.")
    if call.final_error is not None:
        return _problem(503, call.final_error.message)
    return _problem(
        500, "An internal error occurred. The server's log has the details."
    )


async def _refuse_method(
    run: ServerRun,
    handlers: Iterable[RouteHandler],
    peer: Peer,
    scope: Scope,
    receive: Receive,
    send: Send,
) -> None:
    methods = {method for handler in handlers for method in handler.methods}
    if "GET" in methods:
        methods.add("HEAD")
    allowed = ", ".join(sorted(methods))
    reason = f"This path takes {allowed}."
    run.services.observer.rejected(peer, scope, 405, reason)
    await _problem(405, reason, {"Allow": allowed})(scope, receive, send)


def _problem(
    status: int, detail: Any, headers: Mapping[str, str] | None = None
) -> Response:
    if status in (204, 304):  # These may have no body.
        return Response(status_code=status, headers=headers)
    return JSONResponse({"detail": detail}, status, headers)
