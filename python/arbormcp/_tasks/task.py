"""One task that runs in this worker."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import anyio

from arbormcp._core.call.call import Call
from arbormcp._core.call.peer import Peer
from arbormcp._native import REQUEST
from arbormcp._support.signing import random_id
from arbormcp._wire.errors import ToolError
from arbormcp._wire.params import Resumable

from .record import Record


class Task(Peer):
    """Stands in for the client while the call runs on without it, and asks for it."""

    def __init__(
        self, origin: Call, record: Record, save: Callable[["Task"], Awaitable[bool]]
    ) -> None:
        self.principal = origin.peer.principal
        self.remote = origin.peer.remote
        self.overrides = origin.peer.overrides
        self.on_masked_error = origin.peer.on_masked_error  # type: ignore[method-assign]
        self.record = record
        self.unsaved = False
        self.saving = anyio.Lock(fast_acquire=True)
        self._headers = origin.peer.headers
        self._save = save
        self._responses: dict[str, Any] = {}
        self._used_keys: set[str] = set()
        self._woken = anyio.Event()

        frame = REQUEST, origin.id, origin.method, origin.body
        self.call = Call(origin.services, self, frame)
        self.call.detached = True
        self.call.asker = self
        self.call.questions = origin.questions

    @property
    def headers(self) -> Mapping[str, str]:
        return self._headers

    async def ask(self, call: Call, params: Resumable) -> None:
        """Put the questions in the record, and wait for `tasks/update`."""
        questions, record = call.open_questions(), self.record
        asked = questions.next_round()
        keys = {self._public_key(key): key for key in asked}
        record.input_requests = {
            public: asked[key].request for public, key in keys.items()
        }
        timeout = call.services.limits.answer_timeout
        try:
            with anyio.move_on_after(timeout):
                while record.input_requests:
                    record.move("input_required")
                    self._woken = anyio.Event()
                    await self._save(self)
                    await self._woken.wait()
            if record.input_requests:
                raise ToolError(
                    f"The client gave no answer within {timeout:g} s "
                    "(MCP_ANSWER_TIMEOUT)."
                )
        finally:
            record.input_requests = {}
        for public, key in keys.items():
            questions.record(key, asked[key].digest, self._responses.pop(public))
        await self._save(self)

    def answer(self, responses: dict[str, Any]) -> None:
        record = self.record
        if record.status != "input_required":
            return
        for key in responses.keys() & record.input_requests.keys():
            self._responses[key] = responses[key]
            del record.input_requests[key]
        if not record.input_requests:
            record.move("working")
        self._woken.set()

    def _public_key(self, key: str) -> str:
        """Never reused within a task, so a late answer cannot fit a later question."""
        if key in self._used_keys:
            key = f"{key}-{random_id(4)}"
        self._used_keys.add(key)
        return key
