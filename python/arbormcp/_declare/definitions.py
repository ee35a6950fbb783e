"""The frozen records that functions, classes and plugins all produce."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal

from msgspec import Struct, field

from arbormcp._support.callables import is_async
from arbormcp._wire.listings import (
    Info,
    PromptArgument,
    PromptInfo,
    ResourceInfo,
    ToolAnnotations,
    ToolInfo,
)
from arbormcp._wire.revisions import Revision

from .arguments import Arguments
from .results import Output
from .uri_template import UriTemplate

Kind = Literal["tool", "resource", "template", "prompt", "method"]
CacheScope = Literal["private", "public"]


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

    name: str
    function: Callable[..., Any]
    is_async: bool
    arguments: Arguments
    title: str | None = None
    description: str | None = None
    icons: tuple[dict[str, Any], ...] | None = None
    meta: dict[str, Any] | None = None
    scopes: frozenset[str] = frozenset()
    timeout: float | None = None
    completers: Mapping[str, "Definition"] = field(default_factory=dict)
    binding: Binding | None = None
    mounts: tuple[
        Any, ...
    ] = ()  # the `ServerNode` of each mounted server that it came through, outermost first

    @property
    def key(self) -> str:
        return self.name

    def info(self, revision: Revision) -> Info:
        return Info(**self._common(revision))

    def _common(self, revision: Revision) -> dict[str, Any]:
        return {
            "name": self.name,
            "title": self.title if revision.titles else None,
            "description": self.description or self.arguments.summary,
            "icons": self.icons if revision.icons else None,
            "meta": self.meta if revision.titles else None,
        }


class Tool(Definition, frozen=True, kw_only=True, eq=False):
    kind: ClassVar[Kind] = "tool"

    output: Output
    annotations: ToolAnnotations | None = None
    task: bool | Literal["required"] = False

    def info(self, revision: Revision) -> ToolInfo:
        return ToolInfo(
            **self._common(revision),
            input_schema=self.arguments.schema,
            output_schema=self.output.schema(revision),
            annotations=self.annotations if revision.tool_annotations else None,
        )


class Resource(Definition, frozen=True, kw_only=True, eq=False):
    kind: ClassVar[Kind] = "resource"

    uri: str
    mime_type: str | None = None
    listed_mime_type: str | None = None
    cache_ttl: float = 0
    cache_scope: CacheScope = "private"

    @property
    def key(self) -> str:
        return self.uri

    def info(self, revision: Revision) -> ResourceInfo:
        return ResourceInfo(
            **self._common(revision), uri=self.uri, mime_type=self.listed_mime_type
        )


class Template(Resource, frozen=True, kw_only=True, eq=False):
    kind: ClassVar[Kind] = "template"

    template: UriTemplate

    def info(self, revision: Revision) -> ResourceInfo:
        return ResourceInfo(
            **self._common(revision),
            uri_template=self.uri,
            mime_type=self.listed_mime_type,
        )


class StaticList(Resource, frozen=True, kw_only=True, eq=False):
    """Served by `lists.list` and `lists.get`, and as a resource. Its name is its id."""

    items: tuple[Any, ...]


class Prompt(Definition, frozen=True, kw_only=True, eq=False):
    kind: ClassVar[Kind] = "prompt"

    def info(self, revision: Revision) -> PromptInfo:
        arguments = tuple(
            PromptArgument(p.name, p.description, p.required)
            for p in self.arguments.parameters
        )
        return PromptInfo(**self._common(revision), arguments=arguments)
