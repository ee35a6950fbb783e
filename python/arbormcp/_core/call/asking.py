"""Turns `elicit`, `sample` and `list_roots` into requests, and finds their answers."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import msgspec

from arbormcp._declare.blocks import block_to_wire
from arbormcp._schema.encoding import encode
from arbormcp._schema.forms import form_for
from arbormcp._support.pending import Pending
from arbormcp._threads.job import block_on, on_worker_thread
from arbormcp._wire.content import Message
from arbormcp._wire.messages import encodable
from arbormcp._wire.params import Resumable

from .call import Call
from .questions import (
    RerunHandler,
    Root,
    Sample,
    read_accepted,
    read_roots,
    read_sample,
)

T = TypeVar("T")

Turn = str | Message | dict[str, Any]


def opens_pages(call: Call) -> bool:
    """Whether to give a link as a URL question. If not, it goes in an error's text.

    The approval page does not count, since it would only be a detour to the link.
    """
    return isinstance(call.params, Resumable) and "elicitation.url" in call.features()


class Asking:
    """Asks on behalf of the run of a handler that began in round `round`."""

    def __init__(self, call: Call, round: int) -> None:
        self._call = call
        self._round = round

    def elicit(self, message: str, schema: Any, key: str | None) -> Pending[Any]:
        def ask() -> Any:
            self._call.require("elicitation")
            form = form_for(schema)
            params = {
                "message": encodable(message),
                "requestedSchema": form.schema(self._call.revision_for_forms()),
            }
            return self._ask(
                "elicitation/create",
                params,
                key,
                lambda raw: form.parse(read_accepted(raw)),
                confirms=schema is None and self._call.method == "tools/call",
            )

        return self._never_skipped(ask, confirms=schema is None)

    def elicit_url(self, message: str, url: str, key: str | None) -> Pending[None]:
        def ask() -> None:
            self._call.require("elicitation.url")
            params = {"mode": "url", "message": encodable(message), "url": url}
            self._ask("elicitation/create", params, key, read_accepted)

        return self._never_skipped(ask, confirms=True)

    def sample(
        self, turns: str | Sequence[Turn], options: dict[str, Any], key: str | None
    ) -> Sample:
        """`options` are the request's other params, by their wire names."""
        if options.get("tools") or options.get("toolChoice"):
            self._call.require("sampling.tools")
        else:
            self._call.require("sampling")
        if isinstance(turns, str):
            turns = [turns]
        params = {"messages": [self._turn(turn) for turn in turns], **options}
        plain = msgspec.json.decode(encode(params))
        return self._ask("sampling/createMessage", plain, key, read_sample)

    def list_roots(self, key: str | None) -> list[Root]:
        self._call.require("roots")
        return self._ask("roots/list", {}, key, read_roots)

    async def in_place(self, step: Callable[[Call], Awaitable[T]]) -> T:
        """Run `step` until its questions have answers, if the call can wait open."""
        call = self._call
        if call.revision.stateless or not isinstance(call.params, Resumable):
            return await step(call)
        stand_in = call.with_own_questions()
        while True:
            try:
                return await step(stand_in)
            except* RerunHandler:
                pass
            if not stand_in.open_questions().open:  # It asked by the handler's context.
                raise RerunHandler
            with call.paused():
                await stand_in.fetch_answers()

    def _never_skipped(self, ask: Callable[[], T], *, confirms: bool) -> Pending[T]:
        """A handler that forgets `await` must not act as if the user had agreed.

        A confirmation has no value that could be missed, so it is asked at once. A form
        waits for `await`, so that `gather` can ask several in one round.
        """
        if on_worker_thread():
            answer = block_on(Pending(ask))
            return Pending(lambda: answer)
        if confirms:
            answer = ask()
            return Pending(lambda: answer)
        self._call.open_questions().unawaited += 1
        return Pending(partial(self._awaited, ask))

    def _awaited(self, ask: Callable[[], T]) -> T:
        questions = self._call.open_questions()
        if questions.rounds == self._round:
            questions.unawaited -= 1
        return ask()

    def _ask(
        self,
        method: str,
        params: dict[str, Any],
        key: str | None,
        read: Callable[[Any], T],
        *,
        confirms: bool = False,
    ) -> T:
        questions = self._call.open_questions()
        if questions.rounds != self._round:
            # A straggler from an earlier run: `asyncio.gather` cancels nothing.
            raise RerunHandler
        return questions.ask(method, params, key, read, confirms=confirms)

    def _turn(self, turn: Turn) -> dict[str, Any]:
        if isinstance(turn, dict):
            return turn
        if isinstance(turn, str):
            turn = Message("user", turn)
        content = block_to_wire(turn.content, self._call.revision)
        return {"role": turn.role, "content": content}
