"""What a handler can know about its request, and do on its behalf."""

from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, Literal, overload

import msgspec

from arbormcp._declare.definitions import Definition
from arbormcp._declare.injection import Injected
from arbormcp._declare.node import ServerNode, mounted_nodes
from arbormcp._support.pending import PendingSteps, never_true
from arbormcp._threads.job import block_on
from arbormcp._wire.ambient import current_call
from arbormcp._wire.content import Message
from arbormcp._wire.errors import Error
from arbormcp._wire.messages import present
from arbormcp._wire.params import (
    DECLARATIONS,
    PREFIX,
    SEVERITY,
    Feature,
    Located,
    LogLevel,
)
from arbormcp._wire.principal import Principal

from .call import Call
from .notifications import send_log, send_progress
from .peer import ClientInfo, read_client
from .questions import RerunHandler, Root, Sample

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    from .asking import Asking

    State = TypeVar("State", default=Any)
else:
    from typing import TypeVar

    State = TypeVar("State")

T = TypeVar("T")


class _WithMeta(msgspec.Struct):
    """Params, of which the arguments need not be decoded."""

    meta: Any = msgspec.field(default=None, name="_meta")


class Context(Injected, Generic[State]):
    """Given to any parameter annotated with it, and to middleware.

    `Context[T]` types `state`. `elicit`, `elicit_url`, `sample`, `list_roots` and
    `detach` end the handler and run it again from the top, so the code before them can
    run more than once.
    """

    __slots__ = ("_arguments", "_call", "_definition", "_node", "_round")

    def __init__(
        self,
        call: Call,
        node: ServerNode,
        arguments: dict[str, Any],
        definition: Definition | None = None,
    ) -> None:
        self._call = call
        self._node = node
        self._arguments = arguments
        self._definition = definition or call.definition
        self._round = 0
        if call.questions is not None:
            self._round = call.questions.rounds

    @staticmethod
    def current() -> "Context[Any]":
        """A context for the request being served, as its handler would be given.

        For code that cannot take one as a parameter. Raises LookupError outside a
        request.
        """
        call = current_call.get()
        if not isinstance(call, Call):
            raise LookupError("No request is being served.")
        node = call.services.node
        if call.definition is not None and call.definition.mounts:
            node = mounted_nodes(call.definition)[-1]
        return Context(call, node, call.arguments or {})

    @property
    def request_id(self) -> int | str:
        """The id of the JSON-RPC request."""
        return self._call.id

    @property
    def method(self) -> str:
        """The JSON-RPC method, such as `tools/call`."""
        return self._call.method

    @property
    def name(self) -> str:
        """The name of the tool, prompt, resource or custom method."""
        if self._definition is None:
            return ""
        return self._definition.name

    @property
    def uri(self) -> str | None:
        """The URI that is being read or, in `visible=`, asked about. Otherwise None."""
        params = self._call.params
        if isinstance(params, Located):
            return params.uri
        return None

    @property
    def protocol_version(self) -> str:
        """The revision of the protocol that the client speaks, such as `2025-11-25`."""
        return self._call.revision.version

    @property
    def tags(self) -> frozenset[str]:
        """The `tags=` of the tool, prompt or resource."""
        if self._definition is None:
            return frozenset()
        return self._definition.tags

    @property
    def arguments(self) -> dict[str, Any]:
        """The validated arguments. What middleware changes here, the handler gets."""
        return self._arguments

    @property
    def state(self) -> State:
        """The value that the server's lifespan yielded."""
        return self._call.services.state.states.get(self._node)  # type: ignore[return-value]

    @property
    def principal(self) -> Principal | None:
        """The authenticated caller. None on stdio, and with auth disabled."""
        return self._call.peer.principal

    @property
    def client(self) -> ClientInfo | None:
        """The `name` and `version` that the client gives for itself, if it does."""
        if self._call.session is not None:
            return self._call.session.client
        return read_client(self.meta.get(PREFIX + "clientInfo"))

    @property
    def headers(self) -> Mapping[str, str]:
        """The HTTP headers, in any letter case.

        `Authorization` is withheld, unless auth is disabled.
        """
        return self._call.peer.headers

    @property
    def meta(self) -> dict[str, Any]:
        """The request's `_meta`."""
        if not self._call.is_mcp:
            return {}
        return msgspec.json.decode(self._call.body, type=_WithMeta).meta or {}

    def supports(self, feature: Feature) -> bool:
        """Whether the client, or else the approval page, can ask in that way.

        Raises `ValueError` for an unknown feature.
        """
        if feature not in DECLARATIONS:
            choices = ", ".join(DECLARATIONS)
            raise ValueError(f"Unknown feature {feature!r}. Choose from: {choices}.")
        return self._call.supports(feature)

    def block_on(self, awaitable: Awaitable[T]) -> T:
        """`await`, for a plain `def`: `ctx.block_on(ctx.report_progress(1, 2))`.

        Once the call has been cancelled, it raises an exception that ends the function.
        """
        return block_on(awaitable)

    async def report_progress(
        self, progress: float, total: float | None = None, message: str | None = None
    ) -> None:
        """Tell the client how far the call has come.

        Dropped if the client did not ask, if it does not rise, or if it comes too fast.
        """
        await send_progress(self._call, progress, total, message)

    async def log(
        self, level: LogLevel, data: Any, *, logger: str | None = None
    ) -> None:
        """Send a redacted message to the client, if it asked for that level.

        A client from before 2026-07-28 gets `info` and above until it sets a level.
        Dropped if it comes too fast. Raises ValueError for an unknown level.
        """
        if level not in SEVERITY:
            choices = ", ".join(SEVERITY)
            raise ValueError(f"Unknown level {level!r}. Choose from: {choices}.")
        await send_log(self._call, level, data, logger)

    async def debug(self, data: Any) -> None:
        """`log`, at the level `debug`."""
        await self.log("debug", data)

    async def info(self, data: Any) -> None:
        """`log`, at the level `info`."""
        await self.log("info", data)

    async def warning(self, data: Any) -> None:
        """`log`, at the level `warning`."""
        await self.log("warning", data)

    async def error(self, data: Any) -> None:
        """`log`, at the level `error`."""
        await self.log("error", data)

    async def notify_resource_updated(self, uri: str) -> None:
        """Tell the clients that subscribe to `uri`."""
        await self._node.resource_updated(uri)

    @overload
    def elicit(
        self, message: str, schema: None = None, *, key: str | None = None
    ) -> Coroutine[Any, Any, None]: ...
    @overload
    def elicit(
        self, message: str, schema: type[T], *, key: str | None = None
    ) -> Coroutine[Any, Any, T]: ...
    @overload
    def elicit(
        self, message: str, schema: dict[str, Any], *, key: str | None = None
    ) -> Coroutine[Any, Any, dict[str, Any]]: ...
    @overload
    def elicit(
        self, message: str, schema: object, *, key: str | None = None
    ) -> Coroutine[Any, Any, Any]: ...
    def elicit(
        self, message: str, schema: Any = None, *, key: str | None = None
    ) -> Coroutine[Any, Any, Any]:
        """Ask the user to fill in a form or, with no schema, to confirm. Await it.

        Raises `Declined` for a no, and `RPCError` if the user cannot be asked. The
        answer is the client's claim, never authorization.
        """
        return self._asking().elicit(message, schema, key)

    def elicit_url(
        self, message: str, url: str, *, key: str | None = None
    ) -> Coroutine[Any, Any, None]:
        """Ask the user to open a page, as secrets require. Await it.

        Returns on consent, which is not completion. Raises as `elicit` does.
        """
        return self._asking().elicit_url(message, url, key)

    @never_true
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
        """Ask the client's model. Raises `RPCError` if the client has none.

        Dicts are passed on as they are, in the protocol's own shape.
        """
        options = present(
            maxTokens=max_tokens,
            systemPrompt=system_prompt,
            temperature=temperature,
            stopSequences=stop_sequences,
            modelPreferences=model_preferences,
            tools=tools or None,
            toolChoice=tool_choice and {"mode": tool_choice},
        )
        return self._asking().sample(messages, options, key)

    @never_true
    async def list_roots(self, *, key: str | None = None) -> list[Root]:
        """The folders that the client offers. Raises `RPCError` if it offers none."""
        return self._asking().list_roots(key)

    def in_place(
        self, step: "Callable[[Context[State]], Awaitable[T]]"
    ) -> Coroutine[Any, Any, T]:
        """Await `step(ctx)`, whose questions run only `step` again, not the handler.

        That needs a client with a session. For any other, the request has to end before
        an answer can come, so the whole handler runs again as usual.
        """

        def run(call: Call) -> Awaitable[T]:
            if call is self._call:
                return step(self)
            return step(Context(call, self._node, self._arguments))

        return PendingSteps(self._asking().in_place(run))

    async def detach(self) -> None:
        """Go on as a task that the client polls, if the client can do that."""
        detacher = self._call.services.detacher
        if detacher is not None and detacher.can_start(self._call):
            raise RerunHandler

    @property
    def checkpoint(self) -> Any:
        """What this durable task last saved, as plain JSON data. None at first."""
        background = self._call.background
        return background and background.checkpoint

    async def save_checkpoint(self, value: Any) -> None:
        """Keep `value`, so that this task's next run finds it in `checkpoint`.

        It returns once the value is in the store. If another worker has taken the task
        over, this run is cancelled. Raises `Error` unless the tool has `durable=True`.
        """
        background = self._call.background
        if background is None or not background.is_durable:
            raise Error(f"{self.name} saves a checkpoint, which takes durable=True.")
        await background.save_checkpoint(value)

    def _asking(self) -> "Asking":
        from .asking import Asking

        return Asking(self._call, self._round)
