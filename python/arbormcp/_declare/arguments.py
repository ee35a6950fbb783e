"""From a function's signature to its input schema, and from a call's JSON to its keyword arguments."""

import functools
import inspect
import re
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import msgspec

from arbormcp._schema import docstrings
from arbormcp._schema.encoding import encode, parse
from arbormcp._schema.faults import Faults
from arbormcp._schema.handwritten import HandWritten
from arbormcp._schema.hints import Hints
from arbormcp._schema.shapes import ANY, Field, Reading, Record, Schema
from arbormcp._schema.signatures import (
    declaring,
    docstring_of,
    name_of,
    signature_of,
    underlying,
)
from arbormcp._schema.typed import load_checked
from arbormcp._wire.errors import ArgumentError, DefinitionError

from .injection import Provider, context_name, provider_for

_INVALID = "Invalid arguments"
_HEADER_TOKEN = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")


class Parameter(msgspec.Struct, frozen=True):
    name: str
    description: str | None
    required: bool
    choices: tuple[str, ...]


class Arguments:
    """The parameters of a function. Raises DefinitionError if JSON cannot supply them."""

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        method: bool = False,
        schema: Schema | None = None,
        may_yield: bool = False,
    ) -> None:
        self._function = underlying(function)
        where = name_of(function)
        yields = inspect.isgeneratorfunction(function)
        if (yields or inspect.isasyncgenfunction(function)) and not may_yield:
            raise DefinitionError(
                f"{where} is a generator. Return one value; use ctx.report_progress meanwhile."
            )
        self._doc = docstring_of(function)
        self.providers: dict[str, Provider] = {}  # what the server supplies
        self._takes_rest = False
        hints = Hints(self._function)
        fields = list(self._fields(function, method, hints, where))
        self.context_name = context_name(self.providers)
        if len({field.key for field in fields}) < len(fields):
            raise DefinitionError(
                f"{where}: two parameters share an alias. Give each its own."
            )
        self._record = Record(
            fields, rest=ANY if self._takes_rest else None, doc=self._doc
        )
        self._written = None if schema is None else HandWritten(schema, where)
        if self._written:
            self._check_written(self.schema, where)
        elif self._takes_rest:
            raise DefinitionError(
                f"{where} takes **kwargs. Name each parameter, or give a hand-written schema."
            )
        self.headers = (
            _headers(self.schema, where) if self._written or hints.has_headers else ()
        )

    def _fields(
        self, function: Any, method: bool, hints: Hints, where: str
    ) -> Iterator[Field]:
        with declaring(where):
            parameters = list(signature_of(function).parameters.values())[method:]
        # What a partial has bound is often a client or a secret: neither published nor open to the caller.
        bound = function.keywords if isinstance(function, functools.partial) else ()
        for parameter in parameters:
            name, kind = parameter.name, parameter.kind
            hint = (
                Any if parameter.annotation is parameter.empty else parameter.annotation
            )
            if kind is parameter.VAR_POSITIONAL:
                raise DefinitionError(f"{where} takes *{name}. Take a list instead.")
            if kind is parameter.POSITIONAL_ONLY:
                raise DefinitionError(
                    f"{where}: '{name}' is positional-only. Remove the '/'."
                )
            if kind is parameter.VAR_KEYWORD:
                self._takes_rest = True
            elif name not in bound:
                with declaring(f"{where}, parameter '{name}'"):
                    provider = provider_for(parameter, hints, self.providers)
                    if provider is not None:
                        self.providers[name] = provider
                    elif parameter.default is parameter.empty:
                        yield hints.field(name, hint, msgspec.NODEFAULT)
                    else:
                        yield hints.field(name, hint, parameter.default)

    def _check_written(self, schema: Schema, where: str) -> None:
        if schema.get("type") != "object":
            raise DefinitionError(
                f'{where}: an input schema needs "type": "object" at its root.'
            )
        if not self._takes_rest and (
            lost := schema.get("properties", {}).keys() - self._record.fields.keys()
        ):
            raise DefinitionError(
                f"{where} has no parameter for {', '.join(sorted(lost))} of its schema. Add it, or **kwargs."
            )

    @cached_property
    def schema(self) -> Schema:
        return (self._written or self._record).document()

    @cached_property
    def summary(self) -> str | None:
        return docstrings.summary(self._doc)

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:
        required = self.schema.get("required", ())
        return tuple(
            Parameter(
                name, schema.get("description"), name in required, _choices(schema)
            )
            for name, written in self.schema.get("properties", {}).items()
            for schema in [written if isinstance(written, dict) else {}]
        )

    @cached_property
    def decode(self) -> Callable[[bytes | msgspec.Raw], dict[str, Any]]:
        """Strict and fast. After msgspec.DecodeError or ArgumentError, `recover` has the last word."""
        if self._written:
            return functools.partial(self.recover, repair=False, ignore=frozenset())
        native, finish = self._record.native
        read = msgspec.json.Decoder(native).decode
        assert finish

        def decode(raw: bytes | msgspec.Raw) -> dict[str, Any]:
            try:
                return finish(read(raw))  # type: ignore[no-any-return]
            except (Faults, RecursionError):
                raise ArgumentError(_INVALID) from None

        return decode

    def recover(
        self, raw: bytes | msgspec.Raw, *, repair: bool, ignore: frozenset[str]
    ) -> dict[str, Any]:
        """Repairs what it may, and raises ArgumentError with every fault that remains."""
        try:
            values = parse(raw) if raw else None
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise ArgumentError(
                f"{_INVALID}: cannot be read as JSON: {error}"
            ) from None
        return load_checked(  # type: ignore[no-any-return]
            self._bind,
            ({} if values is None else values, ignore),
            Reading(repair),
            _INVALID,
        )

    def from_text(
        self, values: dict[str, str], *, ignore: frozenset[str] = frozenset()
    ) -> dict[str, Any]:
        """For prompt arguments and URI variables, which are strings whatever their declared type."""
        return load_checked(  # type: ignore[no-any-return]
            self._bind, (values, ignore), Reading(repair=True, typed=True), _INVALID
        )

    def _bind(self, sent: tuple[Any, frozenset[str]], reading: Reading) -> Any:
        values, ignore = self._record.mend(sent[0], reading), sent[1]
        known = self._record.fields
        if ignore:
            declared = self.schema.get("properties", ()) if self._written else known
            values = {
                key: value
                for key, value in values.items()
                if key in declared or key not in ignore
            }
        if self._written:
            values = self._written.load(values, reading)
            values = {
                k: v
                for k, v in values.items()
                if k in known or (self._takes_rest and k not in self.providers)
            }
        return self._record.load(values, reading)


def _choices(schema: Schema) -> tuple[str, ...]:
    values = schema.get(
        "enum", (True, False) if schema.get("type") == "boolean" else ()
    )
    own = [
        value if isinstance(value, str) else encode(value).decode()
        for value in values
        if value is not None
    ]
    members = [member for member in schema.get("anyOf", ()) if isinstance(member, dict)]
    return (*own, *(choice for member in members for choice in _choices(member)))


def _headers(root: Schema, where: str) -> tuple[tuple[str, tuple[str, ...]], ...]:
    """HTTP clients drop a tool whose `x-mcp-header` breaks one of these rules."""
    found: dict[str, tuple[str, tuple[str, ...]]] = {}

    def visit(schema: Any, path: tuple[str, ...] | None) -> None:
        for item in schema if isinstance(schema, list) else ():
            visit(item, None)
        for keyword, value in schema.items() if isinstance(schema, dict) else ():
            if keyword == "x-mcp-header":
                if (
                    not isinstance(value, str)
                    or not _HEADER_TOKEN.fullmatch(value)
                    or value.lower() in found
                ):
                    raise DefinitionError(
                        f"{where}: x-mcp-header {value!r} must be an HTTP token, used once."
                    )
                if not path or schema.get("type") not in (
                    "string",
                    "integer",
                    "boolean",
                ):
                    raise DefinitionError(
                        f"{where}: x-mcp-header {value!r} must be on a string, integer or boolean property, "
                        "outside any array, union or reference."
                    )
                found[value.lower()] = value, path
            elif keyword in (
                "properties",
                "patternProperties",
                "dependentSchemas",
                "$defs",
                "definitions",
            ):
                for name, inner in value.items() if isinstance(value, dict) else ():
                    visit(
                        inner,
                        (*path, name)
                        if keyword == "properties" and path is not None
                        else None,
                    )
            elif keyword not in ("const", "default", "enum", "examples"):
                visit(value, None)

    visit(root, ())
    return tuple(found.values())
