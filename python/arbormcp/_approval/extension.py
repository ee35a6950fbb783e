"""Decides whose questions go to the approval page, and loads it when one does."""

from collections.abc import Awaitable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from arbormcp._core.call.call import Call
from arbormcp._core.methods.extension import Extension
from arbormcp._core.methods.server_run import ServerRun
from arbormcp._wire.params import Feature, Resumable
from arbormcp._wire.principal import Principal

if TYPE_CHECKING:
    from arbormcp._pages.messages import Request, Response

    from .asker import PageAsker
    from .browser import Command

PAGE_NAME = "approve"  # It is part of each link.


class Approval(Extension):
    """The run's `FallbackAsker`."""

    def __init__(self, run: ServerRun) -> None:
        self._run = run
        self.fallback_asker = self
        self.topics = {"page_visit": self._on_visit, "page_reply": self._on_reply}
        run.services.pages.handlers[PAGE_NAME] = self._serve

    def offers(self, call: Call, feature: Feature) -> bool:
        if not feature.startswith("elicitation") or not self._run.is_serving:
            return False
        if call.peer.on_desktop:
            return isinstance(call.params, Resumable) and bool(self._browsers)
        return False

    async def ask(self, call: Call, params: Resumable) -> None:
        questions, declared = call.open_questions(), call.features()
        keys = [
            key
            for key, question in questions.open.items()
            if question.feature is not None and question.feature not in declared
        ]
        if not keys:
            return
        browsers = self._browsers if call.peer.on_desktop else []
        asked = questions.next_round()
        for key in keys:
            question = asked.pop(key)
            answer = await self._asker.answer_to(call, question, browsers)
            questions.record(key, question.digest, answer)
        questions.open.update(asked)

    @cached_property
    def _browsers(self) -> "list[Command]":
        from .browser import find_browsers

        return find_browsers()

    @cached_property
    def _asker(self) -> "PageAsker":
        from .asker import PageAsker

        return PageAsker(self._run, PAGE_NAME)

    def _serve(
        self, request: "Request", visitor: Principal, subject: str
    ) -> "Awaitable[Response]":
        return self._asker.links.serve(request, subject)

    def _on_visit(self, *visit: Any) -> None:
        self._asker.links.on_visit(*visit)

    def _on_reply(self, *reply: Any) -> None:
        self._asker.links.on_reply(*reply)
