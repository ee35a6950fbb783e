"""Test a server in memory, through the real codec and engine."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from inspect import isawaitable
from typing import Any, NamedTuple, Self

import msgspec

from arbormcp._client.base import BaseClient, Json
from arbormcp._core.call.call import Call
from arbormcp._core.call.peer import Peer
from arbormcp._core.engine.engine import Engine
from arbormcp._declare.results import encode
from arbormcp._native import parse
from arbormcp._server.server import Server
from arbormcp._support.signing import random_id
from arbormcp._wire.ambient import current_call
from arbormcp._wire.errors import Declined, Error
from arbormcp._wire.principal import Principal
from arbormcp._wire.revisions import NEWEST

__all__ = ["Client"]

MAX_CAPTURED = 100_000


class Progress(NamedTuple):
    progress: float
    total: float | None
    message: str | None


class LogMessage(NamedTuple):
    level: str
    data: Any


class Client(BaseClient):
    """`async with Client(server) as client:` starts the server, unless it is running already.

    Args:
        revision: The protocol revision to speak.
        principal: Who is calling. With none, the caller is trusted as on stdio.
        answers: Replies to the server's questions, in order; or a function from a question's params to its
            reply. For a form: a dict or object of its fields, a bare value for a single one, or
            `Declined()`. For a confirmation: True or False. For sampling: the model's text.
            For roots: a list of URIs. With none, the client declares that it cannot be asked.
        raise_errors: Raise a handler's unexpected exception, instead of returning the masked result.
    """

    def __init__(
        self,
        server: Server,
        *,
        revision: str = NEWEST.version,
        principal: Principal | None = None,
        answers: Sequence[Any] | Callable[[Json], Any] | None = None,
        raise_errors: bool = False,
    ) -> None:
        if not isinstance(server, Server):
            raise TypeError(
                "Client takes a Server. For a @service class, pass Server.from_class(cls)."
            )
        if not (
            answers is None or callable(answers) or isinstance(answers, list | tuple)
        ):
            raise TypeError(
                "answers= takes a list with one answer for each question, or a function."
            )
        askable: Json = {
            "elicitation": {"form": {}, "url": {}},
            "sampling": {"tools": {}},
            "roots": {},
        }
        super().__init__(revision, {} if answers is None else askable)
        self.progress: list[Progress] = []
        self.logs: list[LogMessage] = []
        self.questions: list[Json] = []
        """The params of each question that was asked."""
        self.notifications: list[Json] = []
        """Every other notification, with its `method` and `params`."""
        self._server = server
        self._script = answers if callable(answers) else deque(answers or ())
        self._principal = principal
        self._raise_errors = raise_errors
        self._engine: Engine | None = None
        self._stack = AsyncExitStack()

    async def __aenter__(self) -> Self:
        if self._engine is not None:
            raise Error(
                "This client is open already. Make another for a second connection."
            )
        async with AsyncExitStack() as stack:
            if self._server._launcher.engine is None:
                await stack.enter_async_context(self._server.running())
            self._engine = self._server._launcher.engine
            stack.callback(self._disconnect)
            self._peer = _Link(self)  # a session of its own each time
            if not self._revision.stateless:
                await self._initialize()
                await self.request("logging/setLevel", {"level": "debug"})
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *exception: Any) -> bool | None:
        return await self._stack.__aexit__(*exception)

    def _disconnect(self) -> None:
        assert self._engine is not None
        self._engine.end_session(self._peer.key)
        self._engine = None

    async def _exchange(self, message: Json) -> Json | None:
        engine = self._engine
        if engine is None:
            raise Error("Use the client inside `async with Client(server) as client:`.")
        call = Call(
            engine.services,
            self._peer,
            parse(encode(message), engine.limits.max_body_bytes),
        )
        reply = await engine.respond(call)
        if call.id in self._peer.failures and "method" in message:
            raise self._peer.failures.pop(call.id)
        return None if reply is None else msgspec.json.decode(reply)

    def _notified(self, method: str, params: Json) -> None:
        if method == "notifications/progress":
            _capture(
                self.progress,
                Progress(
                    params["progress"], params.get("total"), params.get("message")
                ),
            )
        elif method == "notifications/message":
            _capture(self.logs, LogMessage(params["level"], params["data"]))
        else:
            _capture(self.notifications, {"method": method, "params": params})

    async def _answer(self, method: str, params: Json) -> Json:
        _capture(self.questions, params)
        if callable(self._script):
            answer = self._script(params)
            answer = await answer if isawaitable(answer) else answer
        elif self._script:
            answer = self._script.popleft()
        else:
            raise AssertionError(
                f"No scripted answer is left for {method}: {params.get('message', '')}"
            )
        if method == "roots/list":
            return {"roots": [{"uri": uri} for uri in answer]}
        if method == "sampling/createMessage":
            content = (
                {"type": "text", "text": answer} if isinstance(answer, str) else answer
            )
            return {"role": "assistant", "model": "scripted", "content": content}
        if answer is Declined or isinstance(answer, Declined):
            return {"action": getattr(answer, "action", "decline")}
        fields = list(params.get("requestedSchema", {}).get("properties", ()))
        if not fields:
            return {"action": "decline" if answer is False else "accept"}
        content = msgspec.json.decode(encode(answer))
        if not isinstance(content, dict) and len(fields) > 1:
            raise AssertionError(
                f"The form has the fields {', '.join(fields)}. Answer it with a dict."
            )
        return {
            "action": "accept",
            "content": content if isinstance(content, dict) else {fields[0]: content},
        }


class _Link(Peer):
    key: str
    streams = True

    def __init__(self, client: Client) -> None:
        self.key = random_id()
        self.principal = client._principal
        self.failures: dict[object, BaseException] = {}
        self._client = client

    async def send(self, message: bytes) -> None:
        try:
            await self._client._incoming(msgspec.json.decode(message))
        except (
            Exception
        ) as error:  # the script's own failure, which must reach the test unmasked
            self._keep(error)
            raise

    def on_masked_error(self, error: BaseException) -> None:
        if self._client._raise_errors:
            self._keep(error)

    def _keep(self, error: BaseException) -> None:
        if (call := current_call.get()) is not None:
            self.failures[call.id] = error


def _capture(captured: list[Any], item: Any) -> None:
    if len(captured) >= MAX_CAPTURED:
        raise Error(
            f"The test client has captured {MAX_CAPTURED:,} messages of one kind. Clear its lists."
        )
    captured.append(item)
