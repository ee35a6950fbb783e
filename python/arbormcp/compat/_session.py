"""`ctx.session` and `ctx.request_context`, as the SDK has them."""

from collections.abc import Mapping, Sequence
from typing import Any

import arbormcp
from arbormcp._support.pending import never_true

from . import _http as web
from . import _questions as questions
from ._records import Record, as_record, from_wire, to_wire
from ._refusals import unsupported


class RequestContext:
    """`ctx.request_context`."""

    def __class_getitem__(cls, item: Any) -> Any:
        return cls

    def __init__(self, native: arbormcp.Context, session: "Session") -> None:
        self._native = native
        self.session = session
        self.request_id = native.request_id
        self.method = native.method
        self.lifespan_context = native.state

    @property
    def meta(self) -> Any:
        """The request's `_meta`, whose keys are also attributes."""
        sent = self._native.meta
        return _Meta(sent) if sent else None

    @property
    def request(self) -> Any:
        """Starlette's request, or None on stdio."""
        return web.request_of(self._native)

    @property
    def protocol_version(self) -> str:
        """The revision that the client speaks."""
        return self.session.protocol_version


class _Meta(dict[str, Any]):
    def __getattr__(self, name: str) -> Any:
        if name in ("progressToken", "progress_token"):
            return self.get("progressToken")
        if name not in self:
            raise AttributeError(name)
        return self[name]


class Session:
    """`ctx.session`: what the SDK's `ServerSession` does for one request."""

    def __class_getitem__(cls, item: Any) -> Any:
        return cls

    def __init__(self, native: arbormcp.Context) -> None:
        self._native = native

    @property
    def protocol_version(self) -> str:
        """The revision that the client speaks."""
        return self._native.protocol_version

    @property
    def client_capabilities(self) -> Any:
        """What the client says that it can do."""
        return from_wire("ClientCapabilities", self._capabilities())

    @property
    def client_params(self) -> Record:
        """The client's name, version, capabilities and revision."""
        client = self._native.client
        info = client and as_record({"name": client.name, "version": client.version})
        return Record(
            client_info=info,
            capabilities=self.client_capabilities,
            protocol_version=self.protocol_version,
        )

    def check_client_capability(self, capability: Any) -> bool:
        """Whether the client can be asked in every way that `capability` names."""
        return _covers(self._capabilities(), to_wire(capability))

    @never_true
    async def create_message(self, messages: Sequence[Any], **options: Any) -> Any:
        """Ask the client's model."""
        return await questions.create_message(self._native, messages, **options)

    @never_true
    async def list_roots(self) -> Any:
        """A result whose `roots` are the folders that the client offers."""
        return await questions.list_roots(self._native)

    @never_true
    async def elicit_form(
        self,
        message: str,
        requested_schema: Any = None,
        related_request_id: Any = None,
        requestedSchema: Any = None,
    ) -> Any:
        """Ask the user to fill in a form with this JSON Schema."""
        schema = requested_schema or requestedSchema
        return await questions.elicit_form(self._native, message, schema)

    elicit = elicit_form

    @never_true
    async def elicit_url(
        self, message: str, url: str, *args: Any, **kwargs: Any
    ) -> Any:
        """Ask the user to open a page."""
        return await questions.elicit_url(self._native, message, url)

    async def send_log_message(
        self, level: Any, data: Any, logger: str | None = None, **routing: Any
    ) -> None:
        """Send the client a redacted log message."""
        await self._native.log(level, data, logger=logger)

    async def report_progress(
        self, progress: float, total: float | None = None, message: str | None = None
    ) -> None:
        """Tell the client how far the call has come."""
        await self._native.report_progress(progress, total, message)

    async def send_progress_notification(
        self,
        progress_token: Any,
        progress: float,
        total: float | None = None,
        message: str | None = None,
        **routing: Any,
    ) -> None:
        """Report this call's progress, whichever token is given."""
        await self._native.report_progress(progress, total, message)

    async def send_resource_updated(self, uri: Any) -> None:
        """Tell the clients that subscribe to `uri`."""
        await self._native.notify_resource_updated(str(uri))

    async def send_elicit_complete(self, *args: Any, **routing: Any) -> None:
        """Does nothing: the protocol leaves this notice to the server's choice."""

    async def send_tool_list_changed(self) -> None:
        """Does nothing: arbormcp tells clients of each change as it is made."""

    send_prompt_list_changed = send_resource_list_changed = send_tool_list_changed

    async def send_notification(self, notification: Any, **routing: Any) -> None:
        """Only the protocol's own notifications can be sent."""
        wire = to_wire(notification)
        method, params = wire["method"], as_record(wire.get("params", {}))
        if method == "notifications/resources/updated":
            await self.send_resource_updated(params.uri)
        elif method == "notifications/message":
            data = wire["params"].get("data")
            await self.send_log_message(params.level, data, params.logger)
        elif method == "notifications/progress":
            await self.report_progress(params.progress, params.total, params.message)
        elif not method.endswith(("/list_changed", "/elicitation/complete")):
            advice = "Use ctx.log() or ctx.report_progress()"
            raise unsupported(f"Sending {method}", advice)

    def _capabilities(self) -> dict[str, Any]:
        """What arbormcp can ask of this client, in the protocol's shape."""
        supports = self._native.supports
        capabilities: dict[str, Any] = {}
        if supports("roots"):
            capabilities["roots"] = {}
        if supports("sampling"):
            capabilities["sampling"] = {}
        if supports("sampling.tools"):
            capabilities["sampling"] = {"tools": {}}
        if supports("elicitation"):
            capabilities["elicitation"] = {"form": {}}
        if supports("elicitation.url"):
            capabilities.setdefault("elicitation", {})["url"] = {}
        return capabilities


def _covers(offered: Mapping[str, Any], wanted: Mapping[str, Any]) -> bool:
    return all(
        name in offered and _covers(offered[name], inner)
        for name, inner in wanted.items()
        if isinstance(inner, Mapping)
    )
