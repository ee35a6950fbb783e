"""What clients send as `params`. Unknown keys pass, as the protocol requires."""

from typing import Any, Literal, get_args

from msgspec import DecodeError, Raw, Struct, field, json

from .errors import INVALID_PARAMS, RPCError

PREFIX = "io.modelcontextprotocol/"
TASKS_EXTENSION = PREFIX + "tasks"
# In a result's `_meta`: the task that a call was handed over to. In a listed tool's:
# "long" if that may happen to its calls, and "helper" for the two that then serve.
TASK_META = "arbormcp/task"
REPEAT_META = "arbormcp/repeat"  # Marks the result of an earlier `once` call.
# In a request's `_meta`: tells apart a gateway's callers, who share its credentials.
CALLER_META = "arbormcp/caller"
# In a request's `_meta`: its sender stores a task's id, and ends the task with
# `tasks/cancel`. So a long call is handed over early, and a wait may be cut off.
KEEPS_ID_META = "arbormcp/keepsId"

LogLevel = Literal[
    "debug", "info", "notice", "warning", "error", "critical", "alert", "emergency"
]
SEVERITY: dict[str, int] = {
    level: rank for rank, level in enumerate(get_args(LogLevel))
}

Feature = Literal[
    "elicitation", "elicitation.url", "sampling", "sampling.tools", "roots", "tasks"
]

# Each feature as a client would declare it, for the error that asks for it.
DECLARATIONS: dict[Feature, dict[str, Any]] = {
    "elicitation": {"elicitation": {"form": {}}},
    "elicitation.url": {"elicitation": {"url": {}}},
    "sampling": {"sampling": {}},
    "sampling.tools": {"sampling": {"tools": {}}},
    "roots": {"roots": {}},
    "tasks": {"extensions": {TASKS_EXTENSION: {}}},
}


class Capabilities(Struct, gc=False):
    elicitation: dict[str, Any] | None = None
    sampling: dict[str, Any] | None = None
    roots: dict[str, Any] | None = None
    extensions: dict[str, Any] | None = None

    def features(self) -> frozenset[Feature]:
        modes = self.elicitation
        # A client that names no mode takes forms.
        takes_forms = modes is not None and ("form" in modes or "url" not in modes)
        declared: dict[Feature, bool] = {
            "elicitation": takes_forms,
            "elicitation.url": "url" in (modes or ()),
            "sampling": self.sampling is not None,
            "sampling.tools": "tools" in (self.sampling or ()),
            "roots": self.roots is not None,
            "tasks": TASKS_EXTENSION in (self.extensions or ()),
        }
        return frozenset(feature for feature, present in declared.items() if present)


class Meta(Struct, frozen=True, gc=False):
    version: str | None = field(default=None, name=PREFIX + "protocolVersion")
    capabilities: Capabilities | None = field(
        default=None, name=PREFIX + "clientCapabilities"
    )
    log_level: LogLevel | None = field(default=None, name=PREFIX + "logLevel")
    progress_token: int | str | None = field(default=None, name="progressToken")
    caller: str | None = field(default=None, name=CALLER_META)
    keeps_id: bool = field(default=False, name=KEEPS_ID_META)


NO_META = Meta()


class Params(Struct, kw_only=True, rename="camel", gc=False):
    meta: Meta | None = field(default=None, name="_meta")

    @property
    def resumes(self) -> bool:
        """Whether the request brings answers to questions."""
        return False

    def subject(self) -> str | None:
        """What the `Mcp-Name` header must say."""
        return None


class Initialize(Params, kw_only=True):
    protocol_version: str
    capabilities: Capabilities = field(default_factory=Capabilities)
    client_info: Any = None


class Listing(Params, kw_only=True):
    cursor: str | None = None


class Resumable(Params, kw_only=True):
    input_responses: dict[str, Any] | None = None
    request_state: str | None = None

    @property
    def resumes(self) -> bool:
        return self.request_state is not None or bool(self.input_responses)


class Named(Resumable, kw_only=True):
    name: str
    arguments: Raw = Raw(b"{}")

    def subject(self) -> str:
        return self.name


class Located(Resumable, kw_only=True):
    uri: str

    def subject(self) -> str:
        return self.uri


class Reference(Struct):
    type: Literal["ref/prompt", "ref/resource"]
    name: str = ""
    uri: str = ""


class Argument(Struct):
    name: str
    value: str


class Chosen(Struct):
    arguments: dict[str, str] | None = None


class Complete(Params, kw_only=True):
    ref: Reference
    argument: Argument
    context: Chosen | None = None


class SetLevel(Params, kw_only=True):
    level: LogLevel


class Interests(Struct, rename="camel", omit_defaults=True):
    tools_list_changed: bool | None = None
    prompts_list_changed: bool | None = None
    resources_list_changed: bool | None = None
    resource_subscriptions: list[str] | None = None


class Listen(Params, kw_only=True):
    notifications: Interests


class Task(Params, kw_only=True):
    task_id: str
    input_responses: dict[str, Any] | None = None

    def subject(self) -> str:
        return self.task_id


class Cancelled(Struct, rename="camel"):
    request_id: int | str


def decoded_arguments(
    raw: bytes | Raw, decoder: json.Decoder[Any] | None = None
) -> Any:
    """A request's arguments as plain data, or the error for the client."""
    try:
        return (decoder or _PLAIN).decode(raw)
    except DecodeError as error:
        raise RPCError(INVALID_PARAMS, f"Invalid arguments: {error}") from None


def unquoted_arguments(raw: bytes | Raw) -> bytes:
    """Arguments that were sent as one string, as the JSON that the string spells.

    That is how repair reads them. Others are returned as they are.
    """
    sent = bytes(raw)
    if not sent.startswith(b'"'):
        return sent
    text: str = decoded_arguments(sent)
    return text.strip().encode() or b"{}"


def canonical_arguments(raw: bytes | Raw) -> Any:
    """The same for a request that a client has decoded and encoded again."""
    return decoded_arguments(raw, _CANONICAL)


def _whole_if_possible(text: str) -> float:
    """JavaScript sends 5.0 back as 5."""
    number = float(text)
    if number.is_integer():
        return int(number)
    return number


_PLAIN = json.Decoder()
_CANONICAL = json.Decoder(float_hook=_whole_if_possible)
