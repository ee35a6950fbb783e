"""The frozen records that functions, classes and plugins all produce."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol

from msgspec import Raw, Struct, field

from arbormcp._schema.writer import UNTYPED, Writer
from arbormcp._support.callables import is_async
from arbormcp._wire.listings import (
    Info,
    PromptArgument,
    PromptInfo,
    ResourceInfo,
    ToolAnnotations,
    ToolInfo,
)
from arbormcp._wire.params import TASK_META
from arbormcp._wire.revisions import Revision

from .arguments import Arguments
from .injection import Provider
from .resource_results import resource_result
from .returns import method_result

if TYPE_CHECKING:
    from .uri_template import UriTemplate

Kind = Literal["tool", "resource", "template", "prompt", "method", "route"]
CacheScope = Literal["private", "public"]


class ArgumentReader(Protocol):
    """What the core uses of a definition's arguments.

    `Arguments` reads it from a function. A tool that is built from data brings its
    own, and may put off its work: only a listing reads `schema` and `summary`.
    """

    @property
    def schema(self) -> dict[str, Any]:
        """The input schema."""

    @property
    def summary(self) -> str | None:
        """The description, where the definition has none of its own."""

    @property
    def providers(self) -> Mapping[str, Provider]:
        """The parameters that the server supplies, by name."""

    @property
    def context_name(self) -> str | None:
        """The parameter that takes the `Context`."""

    @property
    def headers(self) -> tuple[tuple[str, tuple[str, ...]], ...]:
        """Each `x-mcp-header`, with the path of the argument that it repeats."""

    @property
    def inline_bytes(self) -> int:
        """A longer request could hold the event loop, so a thread reads it."""

    def decode(self, raw: bytes | Raw, /) -> dict[str, Any]:
        """The handler's keyword arguments, for valid JSON.

        After msgspec.DecodeError or ArgumentError, `recover` has the last word.
        """

    def recover(
        self, raw: bytes | Raw, *, repair: bool, ignore: frozenset[str]
    ) -> dict[str, Any]:
        """The same, without the keys in `ignore`, or ArgumentError."""


class ResultWriter(Protocol):
    """What the core uses of a tool's output. `Output` reads it from a function."""

    def schema(self, revision: Revision) -> dict[str, Any] | None:
        """The output schema, if there is one and the revision can take it."""

    def render(self, value: Any, revision: Revision) -> bytes | dict[str, Any]:
        """The `tools/call` result, encoded or not. Raises ResultError."""


class Binding:
    """Where the methods of a class get their `self`."""

    def __init__(
        self, resolve: Callable[[], Any], *, per_request: bool = False
    ) -> None:
        self.resolve = resolve
        self.is_async = is_async(resolve)
        self.per_request = per_request
        self.instance: Any = None


class Definition(Struct, frozen=True, kw_only=True, eq=False):
    kind: ClassVar[Kind] = "method"
    # The extension that a subclass needs, as `_server/extensions.py` knows it.
    extension: ClassVar[str | None] = None

    name: str
    function: Callable[..., Any]
    is_async: bool
    arguments: ArgumentReader
    title: str | None = None
    description: str | None = None
    icons: tuple[dict[str, Any], ...] | None = None
    meta: dict[str, Any] | None = None
    scopes: frozenset[str] = frozenset()
    timeout: float | None = None
    tags: frozenset[str] = frozenset()
    visible: Callable[[Any], bool] | None = None  # a plain function of the Context
    completers: Mapping[str, "Completer"] = field(default_factory=dict)
    binding: Binding | None = None
    # The `ServerNode` of each mounted server that it came through, outermost first.
    # That class imports this module, so `node.mounted_nodes` gives them their type.
    mounts: tuple[object, ...] = ()

    @property
    def key(self) -> str:
        """What requests name it by."""
        return self.name

    def info(self, revision: Revision) -> Info:
        """Its entry in a listing."""
        return Info(**self._common(revision))

    def _common(self, revision: Revision) -> dict[str, Any]:
        """What every kind of listing shows, as far as the revision has it."""
        description = self.description or self.arguments.summary
        shown: dict[str, Any] = {"name": self.name, "description": description}
        if revision.titles:
            shown.update(title=self.title, meta=self.meta)
        if revision.icons:
            shown.update(icons=self.icons)
        return shown


class Method(Definition, frozen=True, kw_only=True, eq=False):
    """A custom JSON-RPC method."""

    writer: Writer = UNTYPED

    def render(self, value: Any) -> dict[str, Any]:
        """Its result. Raises ResultError."""
        return method_result(value, self.writer)


class Completer(Definition, frozen=True, kw_only=True, eq=False):
    """Suggests values for one argument of a prompt or a template."""

    arguments: Arguments


class Tool(Definition, frozen=True, kw_only=True, eq=False):
    """A tool, whether a function declared it or it was built from data."""

    kind: ClassVar[Kind] = "tool"

    output: ResultWriter
    annotations: ToolAnnotations | None = None
    task: bool | Literal["required"] = False
    durable: bool = False
    once: float = 0  # for how many seconds the same call does not run again
    max_tokens: int | None = None
    confirm: bool | str | None = None  # None leaves it to the server's setting
    pinned: bool = False
    aliases: tuple[str, ...] = ()  # former names, which are not listed
    app: str | None = None  # the URI of the page that shows its results

    @property
    def runs_as_task(self) -> bool:
        return bool(self.task or self.durable or self.once)

    @property
    def is_long(self) -> bool:
        """Whether a client without Tasks may be told to wait for it."""
        return self.task != "required" and (self.task or self.durable)

    @property
    def is_read_only(self) -> bool:
        return self.annotations is not None and bool(self.annotations.read_only_hint)

    @property
    def is_destructive(self) -> bool:
        """By the protocol's defaults a tool is, unless its annotations say not."""
        if self.annotations is None:
            return True
        return not self.is_read_only and self.annotations.destructive_hint is not False

    def info(self, revision: Revision) -> ToolInfo:
        """Its entry in a listing."""
        common = self._common(revision)
        if self.is_long and revision.titles:  # A gateway then hands it over too.
            common["meta"] = {**(self.meta or {}), TASK_META: "long"}
        return ToolInfo(
            **common,
            input_schema=self.arguments.schema,
            output_schema=self.output.schema(revision),
            annotations=self.annotations if revision.tool_annotations else None,
        )


class Resource(Definition, frozen=True, kw_only=True, eq=False):
    """A resource at one URI."""

    kind: ClassVar[Kind] = "resource"

    arguments: Arguments
    uri: str
    writer: Writer = UNTYPED
    mime_type: str | None = None  # as declared
    listed_mime_type: str | None = None  # or else as its return type implies
    shares_meta: bool = True  # with its contents, unless the function shapes those
    annotations: dict[str, Any] | None = None
    cache_ttl: float = 0
    cache_scope: CacheScope = "private"
    # It was found under another URI, and middleware must see this one.
    is_alias: bool = False

    @property
    def key(self) -> str:
        return self.uri

    def info(self, revision: Revision) -> ResourceInfo:
        """Its entry in a listing."""
        return ResourceInfo(**self._common(revision), uri=self.uri)

    def render(self, value: Any, uri: str, revision: Revision) -> dict[str, Any]:
        """The `resources/read` result. Raises NotFound for None, or ResultError."""
        return resource_result(value, uri, self.mime_type, revision, writer=self.writer)

    def _common(self, revision: Revision) -> dict[str, Any]:
        annotations = dict(self.annotations or {})
        if not revision.titles:
            annotations.pop("lastModified", None)
        return super()._common(revision) | {
            "mime_type": self.listed_mime_type,
            "annotations": annotations or None,
        }


class Template(Resource, frozen=True, kw_only=True, eq=False):
    """The resources at every URI that a template matches."""

    kind: ClassVar[Kind] = "template"

    template: "UriTemplate"
    lister: Definition | None = None  # its function may be a generator of either kind
    # In a copy made for one URI: what its handler may take that URI for.
    lookalikes: tuple[Resource, ...] = ()

    def info(self, revision: Revision) -> ResourceInfo:
        """Its entry in a listing."""
        return ResourceInfo(**self._common(revision), uri_template=self.uri)


class StaticList(Resource, frozen=True, kw_only=True, eq=False):
    """Served by `lists.list` and `lists.get`, and as a resource. Its name is its id."""

    items: tuple[Any, ...]


class Prompt(Definition, frozen=True, kw_only=True, eq=False):
    """A prompt."""

    kind: ClassVar[Kind] = "prompt"

    arguments: Arguments

    def info(self, revision: Revision) -> PromptInfo:
        """Its entry in a listing."""
        arguments = tuple(
            PromptArgument(p.name, p.description, p.required)
            for p in self.arguments.parameters
        )
        return PromptInfo(**self._common(revision), arguments=arguments)
