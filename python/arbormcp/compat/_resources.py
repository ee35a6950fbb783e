"""Ported resources and resource templates."""

import inspect
import json
import re
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import anyio

import arbormcp
from arbormcp import content
from arbormcp._support.callables import Function

from ._arguments import CallArguments
from ._component import Component
from ._content import ResourceContent, ResourceResult, check_text, json_text
from ._context import Context, active
from ._function import PortedFunction
from ._records import hints_to_wire
from ._refusals import APPS, FIXED_RULES, refuse, unsupported
from ._signatures import underlying

_VARIABLE = re.compile(r"\{[^{}]*\}")
_ABSOLUTE = re.compile(r"[/\\]|[A-Za-z]:")


class Resource(Component):
    """A resource, for `add_resource`. With variables in its URI, it is a template."""

    _kind = "resource"
    _also_listed = ("mime_type",)

    def __init__(
        self,
        *,
        uri: Any,
        mime_type: str | None = None,
        annotations: Any = None,
        security: Any = None,
        app: Any = None,
        **options: Any,
    ) -> None:
        self.uri = str(uri)
        if options.get("fn") is None:  # a subclass, which has `read`
            options.update(fn=self.read, name=options.get("name") or self.uri)
            options["description"] = options.get("description") or ""
        super().__init__(**options)
        self.mime_type = mime_type or "text/plain"
        self.annotations = annotations
        if security is not None:
            refuse(unsupported(f"{self.name}: security=", FIXED_RULES))
        if app:
            refuse(unsupported(f"{self.name}: app=", APPS))

    @classmethod
    def from_function(  # type: ignore[override]
        cls, fn: Function, uri: Any = None, name: str | None = None, **options: Any
    ) -> Self:
        """Declare `fn` at `uri`, with the options of the server's decorator."""
        uri = options.pop("uri_template", uri)
        return super().from_function(fn, name, uri=uri, **options)

    @property
    def _key(self) -> str:
        return self.uri

    @property
    def _is_template(self) -> bool:
        """Whether its URI has variables."""
        return "{" in self.uri

    @property
    def _variables(self) -> list[str]:
        """The names in the URI's braces."""
        return re.findall(r"\w[\w.-]*", " ".join(_VARIABLE.findall(self.uri)))

    @property
    def _category(self) -> str:
        return "template" if self._is_template else "resource"

    @property
    def uri_template(self) -> str:
        """The URI, with its variables."""
        return self.uri

    async def read(self) -> Any:
        """The contents of a resource that has no variables."""
        return await self._ported.call(active() or Context(), {})

    def _options(self) -> dict[str, Any]:
        if self.description is None:
            self.description = self._docstring()
        return super()._options() | {
            "mime_type": self.mime_type,
            "annotations": hints_to_wire(self.annotations),
        }

    async def _answer(self, context: Context, sent: dict[str, Any]) -> Any:
        uri = context.native.uri or self.uri
        try:
            supplied = self._ported.take_native(sent)
            arguments = self._read_variables(sent, uri) | supplied
            return self._contents(await self._ported.call(context, arguments), uri)
        except Exception as error:
            template = self._is_template
            raise self._wording.of_resource(uri, error, template=template) from None

    @property
    def _key_field(self) -> str:
        return "uriTemplate" if self._is_template else "uri"

    @cached_property
    def _ported(self) -> PortedFunction:
        if self.fn == self.read and type(self).read is Resource.read:
            raise arbormcp.DefinitionError(
                f"{self.uri}: give it fn=, or define read()."
            )
        return PortedFunction(self.fn, self._dialect)

    @cached_property
    def _arguments(self) -> CallArguments:
        ported = self._ported
        return CallArguments(ported.name, ported.parameters, self._dialect, {})

    def _docstring(self) -> str | None:
        function = underlying(self.fn)
        return function.__doc__ if self._dialect.is_sdk else inspect.getdoc(function)

    def _read_variables(self, sent: dict[str, Any], uri: str) -> dict[str, Any]:
        dialect = self._dialect
        if dialect.refuses_absolute_paths:
            texts = [value for value in sent.values() if isinstance(value, str)]
            if any(map(_ABSOLUTE.match, texts)):
                raise arbormcp.NotFound
        if not dialect.decodes_uri_variables:
            sent = sent | self._as_written(uri)
        if not dialect.is_sdk:
            # FastMCP's {path*} is text with slashes in it, where RFC 6570's is a list.
            sent = {name: _joined(value) for name, value in sent.items()}
        sent = {name.replace("-", "_"): value for name, value in sent.items()}
        if not self._ported.takes_rest:
            return dict(self._arguments.read(sent))
        named = {one.name for one in self._ported.parameters} & sent.keys()
        return sent | dict(self._arguments.read({name: sent[name] for name in named}))

    def _as_written(self, uri: str) -> dict[str, str]:
        """mcp 1 leaves percent signs to the function, which must not decode twice."""
        pattern = "([^/]+)".join(map(re.escape, _VARIABLE.split(self.uri)))
        found = re.fullmatch(pattern, uri)
        if found is None:
            return {}
        return dict(zip(self._variables, found.groups(), strict=False))

    def _contents(self, value: Any, uri: str) -> Any:
        if isinstance(value, ResourceResult):
            value = value.contents
        if isinstance(value, content.EmbeddedResource):
            return value
        if isinstance(value, list) and value and isinstance(value[0], ResourceContent):
            return [embedded(item, uri) for item in value]
        mime_type = self.mime_type
        if not isinstance(value, str | bytes):
            if not self._dialect.dumps_resources:
                value = _json_text(value, self._dialect.indent)
            else:
                value = json.dumps(value)
            if self._is_template and self._dialect.templates_give_json:
                mime_type = "application/json"
        return embedded(ResourceContent(value, mime_type, dict(self.meta or {})), uri)


FunctionResource = ResourceTemplate = Resource


class TextResource(Resource):
    """A resource whose contents are `text`."""

    def __init__(self, *, text: str, **options: Any) -> None:
        super().__init__(**options)
        self.text = text

    async def read(self) -> str:
        return self.text


class BinaryResource(Resource):
    """A resource whose contents are `data`."""

    def __init__(self, *, data: bytes, **options: Any) -> None:
        super().__init__(**options)
        self.data = data

    async def read(self) -> bytes:
        return self.data


class FileResource(Resource):
    """A resource whose contents are read from `path` each time."""

    def __init__(
        self,
        *,
        path: str | Path,
        is_binary: bool = False,
        encoding: str | None = "utf-8",
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.path = Path(path)
        self.encoding = encoding
        is_text = re.match(r"text/|.*[/+](json|xml)\b", self.mime_type)
        self.is_binary = is_binary or encoding is None or not is_text

    async def read(self) -> str | bytes:
        if self.is_binary:
            return await anyio.Path(self.path).read_bytes()
        return await anyio.Path(self.path).read_text(self.encoding)


def _json_text(value: Any, indent: int | None = None) -> str:
    text = json_text(value, indent)
    check_text(text, value)
    return text


def _joined(value: Any) -> Any:
    return "/".join(value) if isinstance(value, list) else value


def embedded(item: ResourceContent, uri: str) -> content.EmbeddedResource:
    """arbormcp's form of one item of a resource."""
    text, blob, usual_type = None, None, "application/json"
    if isinstance(item.content, bytes):
        blob, usual_type = item.content, "application/octet-stream"
    elif isinstance(item.content, str):
        text, usual_type = item.content, "text/plain"
    else:
        text = _json_text(item.content)
    mime_type = item.mime_type or usual_type
    return content.EmbeddedResource(uri, text, blob, mime_type, meta=item.meta)
