"""Makes a definition of each entry in a remote server's lists.

What a strict client would reject is refused here, since one bad entry can make such a
client drop the whole listing, with every other server's tools in it.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from arbormcp._declare.arguments import Arguments
from arbormcp._declare.definitions import (
    Completer,
    Definition,
    Kind,
    Prompt,
    Resource,
    Template,
    Tool,
)
from arbormcp._declare.options import icons_of, resource_annotations
from arbormcp._declare.unchecked import UncheckedArguments
from arbormcp._declare.uri_template import remote_template
from arbormcp._support.text import MAX_TOOL_NAME, with_hash
from arbormcp._wire.errors import DefinitionError
from arbormcp._wire.listings import (
    Info,
    PromptArgument,
    PromptInfo,
    ResourceInfo,
    ToolAnnotations,
    ToolInfo,
)
from arbormcp._wire.messages import Json, present
from arbormcp._wire.params import TASK_META
from arbormcp._wire.revisions import Revision

from .forwarding import Forwarder
from .mounts import Mount
from .payloads import RemoteArguments, RemoteOutput

MAX_NAME_LENGTH = 256  # Of a tool: twice what the protocol advises.


def _takes_anything(**arguments: Any) -> None: ...


def _takes_a_prefix(value: str, chosen: Json) -> None: ...


_ANYTHING = UncheckedArguments(_takes_anything)
_A_PREFIX = Arguments(_takes_a_prefix)


class _ObjectSchema(Struct):
    type: Literal["object"] = "object"
    properties: dict[str, Json | bool] = {}
    required: list[str] = []


class RemotePrompt(Prompt, frozen=True, kw_only=True, eq=False):
    listed_arguments: tuple[PromptArgument, ...]

    def info(self, revision: Revision) -> PromptInfo:
        return PromptInfo(**self._common(revision), arguments=self.listed_arguments)


class RemoteResource(Resource, frozen=True, kw_only=True, eq=False):
    size: int | None = None

    def info(self, revision: Revision) -> ResourceInfo:
        return replace(super().info(revision), size=self.size)


class Handler(partial[Any]):
    """A method of a `Forwarder`, which tells whose definition this is."""

    forwarder: Forwarder


def forwarder_of(definition: Definition) -> Forwarder | None:
    """None for a definition of the server's own."""
    if isinstance(definition.function, Handler):
        return definition.function.forwarder
    return None


class Builder:
    """Builds the definitions of one server."""

    def __init__(self, forwarder: Forwarder) -> None:
        self._forwarder = forwarder
        self._upstream = forwarder.upstream

    @property
    def _mount(self) -> Mount:
        return self._upstream.mount

    def build(self, kind: Kind, entry: Json) -> Definition:
        """Raises `DefinitionError` for an entry that cannot be served."""
        entry = present(**entry)  # Some servers write null for what is absent.
        try:
            if kind == "tool":
                return self._tool(entry)
            if kind == "prompt":
                return self._prompt(entry)
            return self._resource(kind, entry)
        except msgspec.ValidationError as error:
            raise DefinitionError(f"{error}.") from None

    def unlisted(self, uri: str) -> Resource:
        """A resource that the server may have, though no list shows it."""
        return self._resource("resource", {"name": uri, "uri": uri})

    def linked(self, uri: str) -> Resource:
        """The same, for a caller that names it by a link of ours."""
        return replace(self.unlisted(uri), is_alias=True)

    def stand_in(self, name: str) -> Tool:
        """What a caller finds while its credentials for the server are missing."""
        return Tool(
            name=name,
            description=(
                f"Connect the user's account to {self._mount.name}. "
                "Its tools appear after that."
            ),
            function=self._handler(self._forwarder.connect_account),
            is_async=True,
            arguments=RemoteArguments({"type": "object"}, name),
            output=RemoteOutput(None),
            annotations=ToolAnnotations(read_only_hint=True),
            scopes=self._mount.scopes,
            pinned=True,
        )

    def _tool(self, entry: Json) -> Tool:
        info = msgspec.convert({"inputSchema": {}, **entry}, ToolInfo)
        if entry.get("execution") == {"taskSupport": "required"}:
            raise DefinitionError("It runs only as a task of 2025-11-25.")
        schema = _object_schema(info.input_schema)
        output = info.output_schema
        if output is not None and output.get("type") == "object":
            output = _object_schema(output)
        tool = Tool(
            **self._common(info, ""),
            function=self._handler(self._forwarder.call_tool, info.name),
            arguments=RemoteArguments(schema, "Its schema"),
            output=RemoteOutput(output),
            annotations=info.annotations,
            # We wait for it as long as it takes, so our own client must not have to.
            task=(info.meta or {}).get(TASK_META) == "long",
        )
        tool = self._mount.policy.with_options(tool)
        aliases = tuple(map(self._tool_name, tool.aliases))
        return replace(tool, name=self._tool_name(tool.name), aliases=aliases)

    def _tool_name(self, name: str) -> str:
        """A namespace must not make a name longer than hosts accept."""
        prefix, longest = self._mount.prefix, max(map(len, self._upstream.prefixes))
        if not longest or longest + len(name) <= MAX_TOOL_NAME:
            return prefix + name
        return prefix + with_hash(name, name, MAX_TOOL_NAME - longest)

    def _prompt(self, entry: Json) -> Prompt:
        info = msgspec.convert(entry, PromptInfo)
        common = self._common(info, self._mount.prefix)
        reference = {"type": "ref/prompt", "name": info.name}
        names = [argument.name for argument in info.arguments]
        return RemotePrompt(
            **common,
            function=self._handler(self._forwarder.get_prompt, info.name),
            arguments=_ANYTHING,
            completers=self._completers(common["name"], reference, names),
            listed_arguments=info.arguments,
        )

    def _resource(self, kind: Kind, entry: Json) -> Resource:
        info = msgspec.convert(entry, ResourceInfo)
        fields: Json = {
            **self._common(info, ""),
            "function": self._handler(self._forwarder.read_resource),
            "arguments": _ANYTHING,
            "listed_mime_type": info.mime_type,
            "annotations": _if_valid(resource_annotations, info.annotations),
            "shares_meta": False,
        }
        if kind == "resource" and info.uri:
            return RemoteResource(**fields, uri=info.uri, size=info.size)
        if kind == "resource" or not info.uri_template:
            raise DefinitionError("It has no URI.")
        uri = info.uri_template
        template = remote_template(uri)
        reference = {"type": "ref/resource", "uri": uri}
        completers = self._completers(info.name, reference, template.names)
        return Template(**fields, uri=uri, template=template, completers=completers)

    def _common(self, info: Info, prefix: str) -> Json:
        if not info.name:
            raise DefinitionError("It has no name.")
        if isinstance(info, ToolInfo) and len(info.name) > MAX_NAME_LENGTH:
            raise DefinitionError(
                f"Its name is over {MAX_NAME_LENGTH} characters long."
            )
        return {
            "name": prefix + info.name,
            "is_async": True,
            "title": info.title,
            "description": info.description,
            "icons": _if_valid(icons_of, info.icons),
            "meta": info.meta,
            "scopes": self._mount.scopes,
        }

    def _completers(
        self, name: str, reference: Json, variables: Iterable[str]
    ) -> dict[str, Completer]:
        completer = Completer(
            name=name,
            function=self._handler(self._forwarder.complete, reference),
            is_async=True,
            arguments=_A_PREFIX,
            scopes=self._mount.scopes,
        )
        return dict.fromkeys(variables, completer)

    def _handler(self, method: Callable[..., Any], *bound: Any) -> Handler:
        handler = Handler(method, *bound)
        handler.forwarder = self._forwarder
        # How messages about declarations name a handler.
        handler.__dict__["__qualname__"] = f"the server {self._mount.name!r}"
        return handler


def _object_schema(schema: Json) -> Json:
    absent = [key for key in _ObjectSchema.__struct_fields__ if schema.get(key) is None]
    schema = {key: one for key, one in schema.items() if key not in absent}
    msgspec.convert(schema, _ObjectSchema)
    return {"type": "object", **schema}


def _if_valid(check: Callable[[str, Any], Any], value: Any) -> Any:
    """A bad ornament is dropped, and the entry stays."""
    if value is None:
        return None
    try:
        return check("", value)
    except DefinitionError:
        return None
