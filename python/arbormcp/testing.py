"""Test a server in memory, through the real codec and engine."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

from arbormcp import client
from arbormcp._client.answers import Answers, Script
from arbormcp._client.results import LogMessage, Progress
from arbormcp._in_process import InProcessTransport, joined
from arbormcp._server.server import Server
from arbormcp._support.callables import Function
from arbormcp._wire.errors import Error
from arbormcp._wire.messages import Json
from arbormcp._wire.principal import Principal
from arbormcp._wire.revisions import NEWEST

__all__ = ["Client"]

MAX_CAPTURED = 100_000


class Client(client.Client):
    """An `arbormcp.Client` that can be anyone, and keeps what the server sends.

    `async with Client(server) as client:` starts the server, unless it is running
    already. It then runs until the last client has left. Calls have no time-out.

    Args:
        revision: The protocol revision to speak.
        principal: Who is calling. With none, the caller is trusted as on stdio.
        answers: Replies to the server's questions, in order; or a function from a
            question's params to its reply. Running out raises `AssertionError`. With
            none, the client declares that it cannot be asked.
        raise_errors: Raise a handler's unexpected exception, instead of returning the
            masked result.
        overrides: For this client's calls, the function to run in the place of each
            of these dependencies.
    """

    # Only `start_task` makes a task, so that progress and exceptions reach the test.
    _offers_tasks = False

    def __init__(
        self,
        server: Server,
        *,
        revision: str = NEWEST.version,
        principal: Principal | None = None,
        answers: Script | None = None,
        raise_errors: bool = False,
        overrides: Mapping[Function, Function] | None = None,
    ) -> None:
        if not isinstance(server, Server):
            raise TypeError(
                "Client takes a Server. "
                "For a @service class, pass Server.from_class(cls)."
            )
        if overrides and not all(map(callable, [*overrides, *overrides.values()])):
            raise TypeError(
                "overrides= maps a function to a function, "
                "as in {get_db: lambda: fake}."
            )
        super().__init__(
            server,
            revision=revision,
            answers=answers,
            timeout=math.inf,
            connect_timeout=math.inf,
            on_log=lambda message: _capture(self.logs, message),
        )
        self.progress: list[Progress] = []
        self.logs: list[LogMessage] = []
        self.questions: list[Json] = []
        """The params of each question that was asked."""
        self.notifications: list[Json] = []
        """Every other notification, with its `method` and `params`."""
        self._on_progress = lambda report: _capture(self.progress, report)
        self._on_notice = self._capture_notice
        if answers is not None:
            self._answers = Answers(answers, mistake=AssertionError)
        self._server = server
        self._principal = principal
        self._overrides = dict(overrides or {})
        self._raise_errors = raise_errors

    def _transport(self) -> InProcessTransport:
        return InProcessTransport(
            self._server.name,
            partial(joined, self._server),
            principal=self._principal,
            overrides=self._overrides,
            raise_errors=self._raise_errors,
        )

    async def _answer_question(self, method: str, params: Json) -> Json:
        _capture(self.questions, params)
        return await super()._answer_question(method, params)

    async def _capture_notice(self, method: str, params: Json) -> None:
        _capture(self.notifications, {"method": method, "params": params})


def _capture(captured: list[Any], item: Any) -> None:
    if len(captured) >= MAX_CAPTURED:
        raise Error(
            f"The test client has captured {MAX_CAPTURED:,} messages of one kind. "
            "Clear its lists."
        )
    captured.append(item)
