"""What a handler can know about its request, and do on its behalf."""

import math
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import wraps
from typing import TYPE_CHECKING, Any, Generic, Literal, overload

import msgspec

from arbormcp._declare.injection import Injected
from arbormcp._declare.node import ServerNode
from arbormcp._declare.results import block_from_wire, block_to_wire, encode
from arbormcp._log.redaction import redact
from arbormcp._schema.forms import form_for
from arbormcp._threads.job import block_on, on_worker_thread
from arbormcp._wire.content import Message, Text
from arbormcp._wire.errors import Declined
from arbormcp._wire.messages import encodable, notification, present
from arbormcp._wire.params import DECLARATIONS, SEVERITY, Feature, LogLevel
from arbormcp._wire.principal import Principal

from .call import Call
from .questions import Unwind, inputs_of, require

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    State = TypeVar("State", default=Any)
else:
    from typing import TypeVar

    State = TypeVar("State")

T = TypeVar("T")
Ask = TypeVar("Ask", bound=Callable[..., Awaitable[Any]])

# Progress is limited to this rate, after a burst.
PROGRESS_INTERVAL = 0.02
PROGRESS_BURST = 100


class Root(msgspec.Struct, frozen=True):
    uri: str
    name: str | None = None


class Sample(msgspec.Struct, frozen=True):
    """The model's reply. `content` holds blocks; a tool use stays the dict that the client sent."""

    content: tuple[Any, ...]
    model: str
    stop_reason: str | None

    @property
    def text(self) -> str:
        return "".join(block.text for block in self.content if isinstance(block, Text))


class _Elicited(msgspec.Struct):
    action: Literal["accept", "decline", "cancel"]
    content: dict[str, Any] | None = None


class _Sampled(msgspec.Struct, rename="camel"):
    content: dict[str, Any] | list[dict[str, Any]]
    model: str = ""
    stop_reason: str | None = None


class _Roots(msgspec.Struct):
    roots: list[Root]


def _never_skipped(ask: Ask) -> Ask:
    """A plain handler that forgets `block_on` would act unconfirmed, so on its thread the call asks."""

    async def known(answer: Any) -> Any:
        return answer

    @wraps(ask)
    def asking(*args: Any, **kwargs: Any) -> Awaitable[Any]:
        return (
            known(block_on(ask(*args, **kwargs)))
            if on_worker_thread()
            else ask(*args, **kwargs)
        )

    return asking  # type: ignore[return-value]


class Context(Injected, Generic[State]):
    """Given to any parameter annotated with it, and to middleware. `Context[T]` types `state`.

    `elicit`, `elicit_url`, `sample`, `list_roots` and `detach` end the handler and run it again from
    the top, so the code before them can run more than once.
    """

    __slots__ = ("_arguments", "_call", "_node", "_round")

    def __init__(self, call: Call, node: ServerNode, arguments: dict[str, Any]) -> None:
        self._call = call
        self._node = node
        self._arguments = arguments
        self._round = call.inputs.rounds if call.inputs else 0

    @property
    def request_id(self) -> int | str:
        return self._call.id

    @property
    def method(self) -> str:
        return self._call.method

    @property
    def name(self) -> str:
        """The name of the tool, prompt, resource or custom method."""
        return self._call.name

    @property
    def arguments(self) -> dict[str, Any]:
        """The validated arguments. What middleware changes here, the handler receives."""
        return self._arguments

    @property
    def state(self) -> State:
        """The value that the server's lifespan yielded."""
        return self._node.state  # type: ignore[no-any-return]

    @property
    def principal(self) -> Principal | None:
        """The authenticated caller; None on stdio, and with auth disabled."""
        return self._call.peer.principal

    @property
    def headers(self) -> Mapping[str, str]:
        """The HTTP headers, in any letter case. `Authorization` is withheld, unless auth is disabled."""
        return self._call.peer.headers

    @property
    def meta(self) -> dict[str, Any]:
        """The request's `_meta`."""
        return msgspec.json.decode(self._call.body).get("_meta") or {}

    def supports(self, feature: Feature) -> bool:
        """Whether this client can be asked in that way."""
        if feature not in DECLARATIONS:
            raise ValueError(
                f"Unknown feature {feature!r}. Choose from: {', '.join(DECLARATIONS)}."
            )
        return self._call.supports(feature)

    def block_on(self, awaitable: Awaitable[T]) -> T:
        """`await`, for a plain `def` handler: `ctx.block_on(ctx.report_progress(1, 2))`."""
        return block_on(awaitable)

    async def report_progress(
        self, progress: float, total: float | None = None, message: str | None = None
    ) -> None:
        """Dropped if the client did not ask for progress, if it does not rise, or if it comes too fast."""
        call = self._call
        if call.meta.progress_token is None or not call.progress < progress < math.inf:
            return
        call.progress = progress
        now = time.monotonic()
        if call.progress_sent_at > now and progress != total:
            return
        call.progress_sent_at = (
            max(call.progress_sent_at, now - PROGRESS_BURST * PROGRESS_INTERVAL)
            + PROGRESS_INTERVAL
        )
        params = present(
            progressToken=call.meta.progress_token,
            progress=_number(progress),
            total=_number(total)
            if total is not None and math.isfinite(total)
            else None,
            message=encodable(message)
            if message and call.revision.progress_message
            else None,
        )
        await call.send(notification("notifications/progress", params))

    async def log(
        self, level: LogLevel, data: Any, *, logger: str | None = None
    ) -> None:
        """Send a redacted message to the client, if it asked for that level."""
        if level not in SEVERITY:
            raise ValueError(
                f"Unknown level {level!r}. Choose from: {', '.join(SEVERITY)}."
            )
        call = self._call
        threshold: str | None = call.meta.log_level
        if not call.revision.stateless:
            threshold = (
                call.session and call.engine.sessions.get("level", call.session)
            ) or "info"
        if threshold is not None and SEVERITY[level] >= SEVERITY[threshold]:
            params = {**present(level=level, logger=logger), "data": redact(data)}
            try:
                message = notification("notifications/message", params)
            except TypeError:  # a key that JSON cannot hold
                message = notification(
                    "notifications/message", {**params, "data": repr(params["data"])}
                )
            await call.send(message)

    async def debug(self, data: Any) -> None:
        await self.log("debug", data)

    async def info(self, data: Any) -> None:
        await self.log("info", data)

    async def warning(self, data: Any) -> None:
        await self.log("warning", data)

    async def error(self, data: Any) -> None:
        await self.log("error", data)

    async def notify_resource_updated(self, uri: str) -> None:
        """Tell the clients that subscribe to `uri`."""
        await self._node.resource_updated(uri)

    @overload
    async def elicit(
        self, message: str, schema: None = None, *, key: str | None = None
    ) -> None: ...
    @overload
    async def elicit(
        self, message: str, schema: type[T], *, key: str | None = None
    ) -> T: ...
    @overload
    async def elicit(
        self, message: str, schema: dict[str, Any], *, key: str | None = None
    ) -> dict[str, Any]: ...
    @overload
    async def elicit(
        self, message: str, schema: object, *, key: str | None = None
    ) -> Any: ...
    @_never_skipped
    async def elicit(
        self, message: str, schema: Any = None, *, key: str | None = None
    ) -> Any:
        """Ask the user to fill in a form or, with no schema, to confirm. Raises `Declined`.

        The answer is the client's claim, never authorization.
        """
        require(self._call, "elicitation")
        form = form_for(schema)
        params = {
            "message": encodable(message),
            "requestedSchema": form.schema(self._call.revision),
        }
        return self._ask(
            "elicitation/create", params, key, lambda raw: form.parse(_accepted(raw))
        )

    @_never_skipped
    async def elicit_url(
        self, message: str, url: str, *, key: str | None = None
    ) -> None:
        """Ask the user to open a page, as secrets require. Returns on consent, which is not completion."""
        require(self._call, "elicitation.url")
        params = {"mode": "url", "message": encodable(message), "url": url}
        self._ask("elicitation/create", params, key, _accepted)

    async def sample(
        self,
        messages: str | Sequence[str | Message | dict[str, Any]],
        *,
        max_tokens: int = 1024,
        system_prompt: str | None = None,
        temperature: float | None = None,
        stop_sequences: Sequence[str] | None = None,
        model_preferences: dict[str, Any] | None = None,
        tools: Sequence[dict[str, Any]] | None = None,
        tool_choice: Literal["auto", "none", "required"] | None = None,
        key: str | None = None,
    ) -> Sample:
        """Ask the client's model. Dicts are passed on as they are, in the protocol's own shape."""
        call = self._call
        require(call, "sampling.tools" if tools or tool_choice else "sampling")

        def wire(message: str | Message | dict[str, Any]) -> dict[str, Any]:
            if isinstance(message, dict):
                return message
            role, content = (
                ("user", message)
                if isinstance(message, str)
                else (message.role, message.content)
            )
            return {"role": role, "content": block_to_wire(content, call.revision)}

        params = present(
            messages=[
                wire(message)
                for message in ([messages] if isinstance(messages, str) else messages)
            ],
            maxTokens=max_tokens,
            systemPrompt=system_prompt,
            temperature=temperature,
            stopSequences=stop_sequences,
            modelPreferences=model_preferences,
            tools=tools or None,
            toolChoice=tool_choice and {"mode": tool_choice},
        )
        return self._ask(
            "sampling/createMessage", msgspec.json.decode(encode(params)), key, _sample
        )

    async def list_roots(self, *, key: str | None = None) -> list[Root]:
        """The folders that the client offers, each with `uri` and `name`."""
        require(self._call, "roots")
        return self._ask(
            "roots/list", {}, key, lambda raw: msgspec.convert(raw, _Roots).roots
        )

    async def detach(self) -> None:
        """Go on as a task that the client polls. Does nothing for a client without the tasks extension."""
        if self._call.engine.tasks.can_start(self._call):
            raise Unwind

    def _ask(
        self,
        method: str,
        params: dict[str, Any],
        key: str | None,
        read: Callable[[Any], T],
    ) -> T:
        inputs = inputs_of(self._call)
        if inputs.rounds != self._round:
            raise Unwind  # a straggler from an earlier run: `asyncio.gather` cancels nothing when one fails
        return inputs.ask(method, params, key, read)


def _number(value: float) -> float:
    return value if type(value) is int else float(value)


def _accepted(raw: Any) -> dict[str, Any] | None:
    answer = msgspec.convert(raw, _Elicited)
    if answer.action != "accept":
        raise Declined(answer.action)
    return answer.content


def _sample(raw: Any) -> Sample:
    answer = msgspec.convert(raw, _Sampled)
    blocks = answer.content if isinstance(answer.content, list) else [answer.content]
    media = ("text", "image", "audio")
    content = tuple(
        block_from_wire(block) if block.get("type") in media else block
        for block in blocks
    )
    return Sample(content, answer.model, answer.stop_reason)
