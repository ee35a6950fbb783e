"""What a ported tool, resource and prompt have in common."""

import copy
from collections.abc import Awaitable, Callable, Collection, Mapping
from functools import cached_property
from typing import Any, ClassVar, Protocol, Self

from pydantic.alias_generators import to_camel

import arbormcp
from arbormcp import DefinitionError
from arbormcp._support.callables import Function

from . import _dialect as dialects
from ._context import Context, current
from ._dialect import Dialect
from ._errors import ErrorWording
from ._function import PortedFunction
from ._records import to_wire
from ._refusals import AUTH, refuse, unsupported
from ._signatures import name_of

# arbormcp's own options, which every ported decorator takes as well.
NATIVE_OPTIONS = frozenset(
    [
        "scopes",
        "timeout",
        "visible",
        "max_tokens",
        "confirm",
        "pinned",
        "visibility",
        "complete",
        "list",
        "cache_ttl",
        "cache_scope",
    ]
)
_LISTED = ("name", "title", "description", "icons", "annotations")

Around = Callable[[Context, dict[str, Any]], Awaitable[Any]]


class Registry(Protocol):
    """What a component needs of the `ComponentRegistry` that holds it."""

    server: arbormcp.Server
    dialect: Dialect
    wording: ErrorWording
    strict: bool
    inlines: bool

    def republish(self, component: "Component") -> None: ...
    def outer_key(self, component: "Component") -> str: ...


class Component:
    """A declaration as the frameworks hold it. A server publishes it on arbormcp."""

    _kind: ClassVar[str]
    """What it declares: a tool, a resource or a prompt."""
    _also_listed: ClassVar[tuple[str, ...]] = ()
    _is_renamed = False

    def __init__(
        self,
        *,
        fn: Function | None = None,
        name: str | None = None,
        title: str | None = None,
        description: str | None = None,
        icons: Collection[Any] | None = None,
        tags: Collection[str] | None = None,
        meta: Mapping[str, Any] | None = None,
        version: str | int | None = None,
        enabled: bool | None = None,
        auth: Any = None,
        **options: Any,
    ) -> None:
        self.fn: Any = fn
        self.name = name or name_of(fn)
        self.title = title
        self.description = description
        self.icons = icons
        self.tags = set(tags or ())
        self.meta = meta
        self.version = None if version is None else str(version)
        self.enabled = enabled is not False
        self._registry: Registry | None = None
        options.pop("context_kwarg", None)  # the annotation says which it is
        self._native_options = {
            option: value for option, value in options.items() if value is not None
        }
        if auth is not None:
            refuse(unsupported(f"{self.name}: auth=", AUTH))
        for option in self._native_options.keys() - NATIVE_OPTIONS:
            advice = f"The {self._kind} must do without it"
            refuse(unsupported(f"{self.name}: {option}=", advice))
            del self._native_options[option]

    @classmethod
    def from_function(
        cls, fn: Function, name: str | None = None, **options: Any
    ) -> Self:
        """Declare `fn`, with the options of the server's decorator."""
        if not callable(fn):
            raise DefinitionError(f"A {cls._kind} is made from a function, not {fn!r}.")
        return cls(fn=fn, name=name, **options)

    @property
    def key(self) -> str:
        """What `enable(keys=)` and `disable(keys=)` know it by."""
        if self._dialect.has_prefixed_keys:
            return f"{self._category}:{self._key}@{self.version or ''}"
        return self._key

    @property
    def _category(self) -> str:
        """As `_kind`, but FastMCP tells a template from a resource."""
        return self._kind

    @property
    def _key(self) -> str:
        """Its name or URI, which is unique among the components of its kind."""
        return self.name

    @property
    def _dialect(self) -> Dialect:
        """The framework and version whose behaviour it follows."""
        if self._registry is not None:
            return self._registry.dialect
        if dialects.installed("fastmcp") is None:
            return Dialect("mcp", dialects.installed("mcp") or (2, 4))
        return dialects.of_fastmcp()

    def model_copy(self, *, update: Mapping[str, Any] | None = None) -> Self:
        """A copy with some fields replaced."""
        copied = copy.copy(self)
        vars(copied).update(update or {})
        return copied

    def _with_key(self, key: str) -> Self:
        """The component, or a copy with the name or URI that mounting has given it."""
        if key == self._key:
            return self
        field = "uri" if self._kind == "resource" else "name"
        return self.model_copy(update={field: key, "_is_renamed": True})

    def enable(self) -> None:
        """Serve it again."""
        self._switch(True)

    def disable(self) -> None:
        """Neither list nor serve it."""
        self._switch(False)

    def _handler(self, registry: Registry, around: Around | None = None) -> Function:
        """The function that arbormcp calls, which calls `around` or else `_answer`."""
        answer, server = around or self._answer, registry.server

        async def handler(*, _arbormcp_context: arbormcp.Context, **sent: Any) -> Any:
            context = Context(_arbormcp_context, server)
            token = current.set(context)
            try:
                return await answer(context, sent)
            finally:
                current.reset(token)

        return self._ported.declare(handler)

    async def _answer(self, context: Context, sent: dict[str, Any]) -> Any:
        """arbormcp's result for these arguments, or its exception."""
        raise NotImplementedError

    def _options(self) -> dict[str, Any]:
        """The options with which arbormcp declares the handler."""
        options = {
            "name": self.name,
            "title": self.title,
            "description": self.description,
            "icons": to_wire(list(self.icons or ())) or None,
            "tags": self.tags,
            "meta": self._meta(),
            "validate": False,
        }
        return options | self._native_options

    def _listed(self, key: str) -> dict[str, Any]:
        """The protocol's JSON for it, under the name or URI `key`."""
        options = self._options()
        wire = {
            to_camel(option): options.get(option)
            for option in (*_LISTED, *self._also_listed)
        }
        wire.update({"_meta": options["meta"], self._key_field: key})
        return {field: value for field, value in wire.items() if value is not None}

    @property
    def _key_field(self) -> str:
        return "name"

    @property
    def _wording(self) -> ErrorWording:
        assert self._registry is not None
        return self._registry.wording

    @cached_property
    def _ported(self) -> PortedFunction:
        return PortedFunction(self.fn, self._dialect)

    def _meta(self) -> dict[str, Any] | None:
        meta = dict(self.meta or {})
        if self._dialect.is_sdk:
            return meta or None
        own: dict[str, Any] = {"tags": sorted(self.tags)}
        if self.version is not None:
            own.update(version=self.version, versions=[self.version])
        key = self._dialect.meta_key
        return meta | {key: meta.get(key, {}) | own}

    def _switch(self, enabled: bool) -> None:
        self.enabled = enabled
        if self._registry is not None:
            self._registry.republish(self)
