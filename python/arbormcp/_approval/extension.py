"""Decides whose questions go to the approval page, and loads it when one does."""

from collections.abc import Awaitable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import msgspec

from arbormcp._core.call.call import Call
from arbormcp._core.call.replies import unfinished
from arbormcp._core.methods.extension import Extension
from arbormcp._core.methods.server_run import ServerRun
from arbormcp._store.store import FORMAT, read_record
from arbormcp._wire.errors import ToolError
from arbormcp._wire.params import Feature, Resumable
from arbormcp._wire.principal import Principal

if TYPE_CHECKING:
    from arbormcp._pages.browser import Command
    from arbormcp._pages.messages import PageRequest, Response

    from .asker import PageAsker

PAGE_NAME = "approve"  # It is part of each link.

_ELICITATION: frozenset[Feature] = frozenset(["elicitation", "elicitation.url"])
_NO_BROWSER = (
    " The server would ask on a page, but has found no browser. Set BROWSER, or on "
    "Linux DISPLAY, in the env of its entry in the host's settings."
)
_NO_LOGIN = (
    " Use a host that supports it. Or the server's operator can have people sign in "
    "through Login, and they are then asked on a page."
)


class _AskingTool(msgspec.Struct):
    """A tool that has asked on a page, as the store holds it."""

    format: int
    name: str


class Approval(Extension):
    """The run's `FallbackAsker`."""

    def __init__(self, run: ServerRun) -> None:
        self._run = run
        self.fallback_asker = self
        self._asking_tools = run.services.asking_tools
        self.topics = {
            "page_tool": self._asking_tools.add,
            "page_visit": self._on_visit,
            "page_reply": self._on_reply,
        }
        run.services.signed_in_pages.handlers[PAGE_NAME] = self._serve
        run.services.signed_in_pages.form_seconds[PAGE_NAME] = run.limits.answer_timeout

    def offers(self, call: Call, feature: Feature) -> bool:
        if feature not in _ELICITATION or not self._run.is_serving:
            return False
        if call.peer.on_desktop:
            return isinstance(call.params, Resumable) and bool(self._browsers)
        # A link needs a result to carry it, and a retry that can join its call.
        if call.method != "tools/call" or not call.peer.remote:
            return False
        return call.services.signed_in_pages.can_identify(call.peer.principal)

    def advice(self, call: Call) -> str:
        if call.peer.on_desktop and self._run.is_serving and not self._browsers:
            return _NO_BROWSER
        is_tool_call = call.method == "tools/call" and call.peer.remote
        if is_tool_call and not call.services.signed_in_pages.can_identify(
            call.peer.principal
        ):
            return _NO_LOGIN
        return ""

    async def ask(self, call: Call, keys: list[str]) -> None:
        questions = call.open_questions()
        original = call.stands_in_for or call
        await self._open_to_retries(original)
        browsers = self._browsers if call.peer.on_desktop else []
        asked = questions.next_round()
        for key in keys:
            question = asked.pop(key)
            answer = await self._asker.answer_to(original, question, browsers)
            questions.record(key, question.digest, answer)
        questions.open.update(asked)

    async def rejoin(self, call: Call) -> None:
        detacher = call.services.detacher
        needs_page = any(
            self.offers(call, one) for one in _ELICITATION - call.features()
        )
        if needs_page and detacher is not None and detacher.can_hold(call):
            await detacher.join(call)

    async def resync(self) -> None:
        for stored in await self._run.store.scan("asks:"):
            self._asking_tools.add(read_record(stored, _AskingTool).name)

    async def _open_to_retries(self, call: Call) -> None:
        """Make a task of the call, and have its retries look for that task.

        They look before the handler runs, since after a yes it might not come to its
        question again: the file that it would offer to delete has gone.
        """
        run, detacher = self._run, call.services.detacher
        if detacher is None or not detacher.can_hold(call):
            return
        if run.store.shared:  # For the workers that start later.
            record = msgspec.json.encode(_AskingTool(FORMAT, call.name))
            await run.store.put(f"asks:{call.name}", record, run.limits.task_ttl)
        await run.broadcast("page_tool", call.name)
        if call.stopped:
            raise ToolError(unfinished(call))
        if detacher.can_hold(call):  # Another question may have got here meanwhile.
            detacher.adopt(call)

    @cached_property
    def _browsers(self) -> "list[Command]":
        from arbormcp._pages.browser import find_browsers

        return find_browsers()

    @cached_property
    def _asker(self) -> "PageAsker":
        from .asker import PageAsker

        return PageAsker(self._run, PAGE_NAME)

    def _serve(
        self, request: "PageRequest", visitor: Principal, subject: str
    ) -> "Awaitable[Response]":
        return self._asker.links.serve(request, subject)

    def _on_visit(self, *visit: Any) -> None:
        self._asker.links.on_visit(*visit)

    def _on_reply(self, *reply: Any) -> None:
        self._asker.links.on_reply(*reply)
