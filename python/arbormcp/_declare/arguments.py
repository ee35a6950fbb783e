"""From a signature to its input schema, and from a call's JSON to keyword arguments."""

import inspect
from collections.abc import Callable, Collection, Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import msgspec

from arbormcp._jsonschema.patterns import backtracks
from arbormcp._schema import docstrings
from arbormcp._schema.encoding import encode
from arbormcp._schema.faults import Faults
from arbormcp._schema.hints import Hints
from arbormcp._schema.records import Field, Record
from arbormcp._schema.shapes import ANY, LoadContext, load_checked
from arbormcp._schema.signatures import (
    bound_names,
    declaring,
    docstring_of,
    name_of,
    signature_of,
    underlying,
)
from arbormcp._support.numbers import parse
from arbormcp._wire.errors import ArgumentError, DefinitionError
from arbormcp._wire.messages import Schema

from .header_params import mirrored_arguments
from .injection import Provider, context_name, needs_self, provider_for

if TYPE_CHECKING:
    from arbormcp._schema.json_schema_shape import JSONSchemaShape

_INVALID = "Invalid arguments"
# Python checks or repairs this much in about 40 ms at worst.
INLINE_BYTES = 32 * 1024


class Parameter(msgspec.Struct, frozen=True):
    """One argument, as prompts list it and completion offers values for it."""

    name: str
    description: str | None
    required: bool
    choices: tuple[str, ...]


class Arguments:
    """The parameters of a function. Raises DefinitionError if JSON cannot supply them.

    `**kwargs` takes what a hand-written `schema` allows, a template's `variables`,
    or with `any_names` whatever else is sent.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        method: bool = False,
        schema: Schema | None = None,
        variables: Collection[str] = (),
        any_names: bool = False,
        may_yield: bool = False,
    ) -> None:
        self._where = name_of(function)
        yields = inspect.isgeneratorfunction(function)
        if (yields or inspect.isasyncgenfunction(function)) and not may_yield:
            raise DefinitionError(
                f"{self._where} is a generator. "
                "Return one value; use ctx.report_progress meanwhile."
            )
        self._doc = docstring_of(function)
        self.providers: dict[str, Provider] = {}  # what the server supplies
        self._reserved = bound_names(function)  # names that no caller may fill
        self._takes_rest = False
        self._any_names = any_names
        self._written: JSONSchemaShape | None = None
        # Whether a listing shows what the docstring says of each parameter.
        self._describes = schema is None and not variables

        hints = Hints(underlying(function))
        self._record = self._read(function, method, hints, variables)
        self._patterns = hints.patterns
        self.context_name = context_name(self.providers)
        if not method and any(map(needs_self, self.providers.values())):
            raise DefinitionError(
                f"{self._where} depends on a method, and is not one itself. "
                "Give Depends the method of an object, as in Depends(store.open)."
            )
        self._check(schema, variables)
        self.headers: tuple[tuple[str, tuple[str, ...]], ...] = ()
        if schema is not None or hints.has_headers:
            self.headers = mirrored_arguments(self.schema, self._where)

    def _read(
        self, function: Any, method: bool, hints: Hints, variables: Collection[str]
    ) -> Record:
        with declaring(self._where):
            parameters = list(signature_of(function).parameters.values())
        if method and parameters:
            self._reserved.add(parameters.pop(0).name)
        elif inspect.ismethod(function):
            self._reserved.update(list(signature_of(function.__func__).parameters)[:1])

        fields: list[Field] = []
        rest = None
        for parameter in parameters:
            if parameter.name in self._reserved:
                continue
            with declaring(f"{self._where}, parameter '{parameter.name}'"):
                if parameter.kind is not parameter.VAR_KEYWORD:
                    fields += self._field(parameter, hints)
                    continue
                self._takes_rest = True
                taken = {*self._reserved, *(field.name for field in fields)}
                fields += _variable_fields(parameter, variables, taken, hints)
                rest = ANY
                if self._any_names:
                    rest = hints.shape(_hint(parameter))

        self._reserved.update(field.name for field in fields if field.hidden)
        if len({field.key for field in fields}) < len(fields):
            raise DefinitionError(
                f"{self._where}: two parameters share an alias. Give each its own."
            )
        return Record(fields, rest=rest, doc=self._doc)

    def _field(self, parameter: inspect.Parameter, hints: Hints) -> list[Field]:
        """The parameter's field, or none if the caller does not send it."""
        name = parameter.name
        if parameter.kind is parameter.VAR_POSITIONAL:
            raise DefinitionError(f"{self._where} takes *{name}. Take a list instead.")
        if parameter.kind is parameter.POSITIONAL_ONLY:
            raise DefinitionError(
                f"{self._where}: '{name}' is positional-only. Remove the '/'."
            )
        provider = provider_for(parameter, hints, self.providers)
        if provider is not None:
            self.providers[name] = provider
            self._reserved.add(name)
            return []
        default = parameter.default
        if default is parameter.empty:
            default = msgspec.NODEFAULT
        return [hints.field(name, _hint(parameter), default)]

    def _check(self, schema: Schema | None, variables: Collection[str]) -> None:
        """Adopts a hand-written schema, if the function can take what that allows."""
        where = self._where
        if schema is None:
            if self._takes_rest and not (variables or self._any_names):
                raise DefinitionError(
                    f"{where} takes **kwargs. "
                    "Name each parameter, or give a tool a hand-written schema."
                )
            return
        from arbormcp._schema.json_schema_shape import JSONSchemaShape

        self._written = JSONSchemaShape(schema, where)
        if self.schema.get("type") != "object":
            raise DefinitionError(
                f'{where}: an input schema needs "type": "object" at its root.'
            )
        lost = self.schema.get("properties", {}).keys() - self._record.fields.keys()
        if self._takes_rest:
            lost &= self._reserved
        if lost:
            raise DefinitionError(
                f"{where} has no parameter for {', '.join(sorted(lost))} of its "
                "schema that the caller may fill. Add it, or **kwargs."
            )

    @cached_property
    def schema(self) -> Schema:
        """The input schema."""
        return (self._written or self._record).document()

    @cached_property
    def summary(self) -> str | None:
        """The docstring, less what the schema says of the parameters."""
        if self._describes:
            return self._record.prose(self._reserved)
        return docstrings.summary(self._doc, self._reserved)

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:
        """The arguments that the schema names."""
        required = self.schema.get("required", ())
        parameters = []
        for name, schema in self.schema.get("properties", {}).items():
            if not isinstance(schema, dict):
                schema = {}
            description = schema.get("description")
            parameters.append(
                Parameter(name, description, name in required, _choices(schema))
            )
        return tuple(parameters)

    @cached_property
    def inline_bytes(self) -> int:
        """A pattern that backtracks can be slow on the shortest text."""
        is_slow = self._written is not None and self._written.may_be_slow
        if is_slow or any(map(backtracks, self._patterns)):
            return 0
        return INLINE_BYTES

    def list_names(self) -> set[str]:
        """The arguments that are lists, and could not be text instead."""
        return {
            key
            for key, field in self._record.fields.items()
            if list in field.shape.kinds and str not in field.shape.kinds
        }

    @cached_property
    def decode(self) -> Callable[[bytes | msgspec.Raw], dict[str, Any]]:
        """Strict and fast.

        After msgspec.DecodeError or ArgumentError, `recover` has the last word.
        """
        if self._written or self._takes_rest:
            return partial(self.recover, repair=False, ignore=frozenset())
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
        """Repairs what it may, and raises ArgumentError with every fault left."""
        try:
            values = parse(raw or b"{}")
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise ArgumentError(
                f"{_INVALID}: cannot be read as JSON: {error}"
            ) from None
        if values is None:
            values = {}
        return self._load(values, LoadContext(repair), ignore)

    def from_text(
        self, values: Mapping[str, Any], *, ignore: frozenset[str] = frozenset()
    ) -> dict[str, Any]:
        """For prompt arguments and URI variables: text, whatever their types are."""
        if not (ignore or self._written):
            arguments = self._record.load_plain_text(values)
            if arguments is not None:
                return arguments
        return self._load(values, LoadContext(repair=True, typed=True), ignore)

    def _load(
        self, values: Any, context: LoadContext, ignore: frozenset[str]
    ) -> dict[str, Any]:
        bind = partial(self._bind, ignore)
        arguments: dict[str, Any] = load_checked(bind, values, context, _INVALID)
        return arguments

    def _bind(self, ignore: frozenset[str], sent: Any, context: LoadContext) -> Any:
        values = self._record.coerce(sent, context)
        known = self._record.fields
        if ignore:
            unwanted = ignore - self.schema.get("properties", {}).keys()
            values = {key: values[key] for key in values if key not in unwanted}
        if self._written:
            values = self._written.load(values, context)
        if self._takes_rest:
            closed = self._reserved - known.keys()
            values = {key: values[key] for key in values if key not in closed}
        elif self._written:
            values = {key: values[key] for key in values if key in known}
        return self._record.load(values, context)


def _hint(parameter: inspect.Parameter) -> Any:
    if parameter.annotation is parameter.empty:
        return Any
    return parameter.annotation


def _variable_fields(
    rest: inspect.Parameter, variables: Collection[str], taken: set[str], hints: Hints
) -> list[Field]:
    """The variables that go to `**kwargs`. One that a URI lacks stays absent."""
    return [
        Field(name, name, hints.shape(_hint(rest)), required=False)
        for name in variables
        if name not in taken
    ]


def _choices(schema: Schema) -> tuple[str, ...]:
    """The values of an enum or a boolean, as a person would type them."""
    values = schema.get("enum", ())
    if not values and schema.get("type") == "boolean":
        values = (True, False)
    choices = []
    for value in values:
        if isinstance(value, str):
            choices.append(value)
        elif value is not None:
            choices.append(encode(value).decode())
    for member in schema.get("anyOf", ()):
        if isinstance(member, dict):
            choices += _choices(member)
    return tuple(choices)
