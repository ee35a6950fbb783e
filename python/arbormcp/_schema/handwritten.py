"""Hand-written JSON Schemas, enforced by the `jsonschema` extra."""

from functools import cached_property
from itertools import islice
from typing import Any

from arbormcp._wire.errors import DefinitionError, ResultError, missing_extra

from .constraints import CONSTRAINTS, LENGTH_UNITS
from .encoding import encode, plain
from .faults import MAX_LINES, Fault, Faults
from .outlines import READ, outline
from .shapes import Reading, Schema, Shape

_OUTLINED = READ | {keyword for keyword, _, _ in CONSTRAINTS.values()} - {"pattern"}
_OUTLINED |= {end + unit for end in ("min", "max") for unit in LENGTH_UNITS.values()}


class HandWritten(Shape):
    def __init__(self, schema: Schema, where: str) -> None:
        try:
            from jsonschema import Draft202012Validator, SchemaError, validators
            from referencing import Registry
            from referencing.exceptions import Unresolvable
            from referencing.jsonschema import specification_with
        except ImportError:
            raise DefinitionError(
                missing_extra(f"{where}: a hand-written schema", "jsonschema")
            ) from None
        try:
            self.written: Schema = plain(schema)
        except ResultError:
            raise DefinitionError(
                f"{where}: the schema must hold only JSON values."
            ) from None
        if not isinstance(self.written, dict) or not isinstance(
            self.written.get("$schema", ""), str
        ):
            raise DefinitionError(
                f"{where}: the schema must be a dict, and its $schema a string."
            )
        cls: Any = Draft202012Validator
        if "$schema" in schema and not (
            cls := validators.validator_for(schema, default=None)  # type: ignore[arg-type]
        ):
            raise DefinitionError(
                f"{where}: the dialect {schema['$schema']} is not supported. Use 2020-12."
            )
        registry: Any = (
            Registry()
        )  # empty and unable to retrieve, so no reference reaches the network
        try:
            cls.check_schema(self.written)
            resource = specification_with(cls.ID_OF(cls.META_SCHEMA)).create_resource(
                self.written
            )
            _resolve_all(resource, registry.resolver_with_root(resource))
        except SchemaError as error:
            raise DefinitionError(
                f"{where}: the schema is invalid at {error.json_path}: {error.message}"
            ) from None
        except Unresolvable as error:
            raise DefinitionError(
                f"{where}: the schema's reference {error.ref!r} leads nowhere. Put its target under $defs."
            ) from None
        self._validator = cls(self.written, registry=registry)

    @cached_property
    def _outline(self) -> Shape:
        return outline(self.written)

    def load(self, value: Any, reading: Reading) -> Any:
        if self._validator.is_valid(value):
            return value
        found: list[Fault] = []
        try:
            value = self._outline.load(value, reading)
        except Faults as faults:
            found = faults.found
        errors = islice(self._validator.iter_errors(value), MAX_LINES + 1)
        # The outline words its own faults better, and knows which of them repair would have mended.
        found += [
            _explain(error)
            for error in errors
            if not found or error.validator not in _OUTLINED
        ]
        if found:
            raise Faults(found)
        return value

    def document(self) -> Schema:
        return self.written


def invalid_paths(value: Any, schema: Schema) -> list[tuple[str | int, ...]]:
    """Where a value breaks a schema that nobody has checked, such as a remote's."""
    from jsonschema import Draft202012Validator, validators
    from referencing import Registry

    try:
        cls = validators.validator_for(schema, default=Draft202012Validator)
        errors = cls(schema, registry=Registry()).iter_errors(value)
        return [tuple(error.absolute_path) for error in errors]
    except Exception:  # What a broken schema raises is anyone's guess.
        return []


def _resolve_all(resource: Any, resolver: Any) -> None:
    for keyword in ("$ref", "$dynamicRef"):
        if isinstance(resource.contents, dict) and keyword in resource.contents:
            resolver.lookup(resource.contents[keyword])
    for inner in resource.subresources():
        _resolve_all(inner, resolver.in_subresource(inner))


def _explain(error: Any) -> Fault:
    """Quotes the rule, because most of jsonschema's own messages quote the value."""
    if error.validator in ("required", "dependentRequired"):
        return tuple(error.absolute_path), error.message
    rule = (
        encode({error.validator: error.validator_value}).decode()
        if error.validator
        else "false"
    )
    return tuple(error.absolute_path), f"does not satisfy {rule}"
