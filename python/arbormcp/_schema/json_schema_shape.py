"""Hand-written JSON Schemas, enforced by the `jsonschema` extra."""

from collections.abc import Hashable, Iterator
from functools import cache, cached_property
from itertools import islice
from typing import Any

from arbormcp._wire.errors import DefinitionError, ResultError, missing_extra

from .constraints import CONSTRAINTS, LENGTH_UNITS
from .encoding import encode, plain
from .faults import MAX_LINES, Fault, Faults
from .from_json_schema import READ, outline
from .shapes import Reading, Schema, Shape, Writing

# The keywords that an outline checks too.
_OUTLINED = READ | {rule.keyword for rule in CONSTRAINTS.values()} - {"pattern"}
_OUTLINED |= {end + unit for end in ("min", "max") for unit in LENGTH_UNITS.values()}


class HandWritten(Shape):
    """Published untouched. Raises DefinitionError for a schema that cannot be used."""

    def __init__(self, schema: Schema, where: str) -> None:
        try:
            import jsonschema  # noqa: F401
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
        is_dict = isinstance(self.written, dict)
        if not (is_dict and isinstance(self.written.get("$schema", ""), str)):
            raise DefinitionError(
                f"{where}: the schema must be a dict, and its $schema a string."
            )
        dialect = _dialect(self.written)
        if dialect is None:
            raise DefinitionError(
                f"{where}: the dialect {schema['$schema']} is not supported. "
                "Use 2020-12."
            )
        _check_schema(self.written, dialect, where)
        self._validator = _validator(self.written, dialect)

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
        # The outline words its faults better, and knows which of them repair mends.
        worded = _OUTLINED if found else ()
        for error in islice(self._validator.iter_errors(value), MAX_LINES + 1):
            if error.validator not in worded:
                found.append(_explain(error))
        if found:
            raise Faults(found)
        return value

    def dump(self, value: Any, writing: Writing) -> Any:
        return self._outline.dump(value, writing)

    def document(self) -> Schema:
        return self.written


def invalid_paths(value: Any, schema: Schema) -> list[tuple[str | int, ...]]:
    """Where a value breaks a schema that nobody has checked, such as a remote's."""
    try:
        errors = _validator(schema, _dialect(schema)).iter_errors(value)
        return [tuple(error.absolute_path) for error in errors]
    except Exception:  # What a broken schema raises is anyone's guess.
        return []


def _dialect(schema: Schema) -> Any:
    """jsonschema's class for the schema, or None."""
    from jsonschema import Draft202012Validator, validators

    if "$schema" not in schema:
        return Draft202012Validator
    return validators.validator_for(schema, default=None)  # type: ignore[arg-type]


def _validator(schema: Schema, dialect: Any) -> Any:
    from referencing import Registry

    # jsonschema would go back to its own class wherever a reference meets `$schema`.
    rules = {key: value for key, value in schema.items() if key != "$schema"}
    # This registry cannot retrieve, so no reference reaches the network.
    return _with_linear_uniqueness(dialect)(rules, registry=Registry())


@cache
def _with_linear_uniqueness(dialect: Any) -> Any:
    """jsonschema compares each object of an array with every other."""
    from jsonschema import ValidationError, validators

    def unique_items(_: Any, wanted: Any, value: Any, schema: Any) -> Iterator[Any]:
        if not (wanted and isinstance(value, list)):
            return
        if len(set(map(_hashable, value))) < len(value):
            yield ValidationError("has equal items")

    extend: Any = validators.extend
    return extend(dialect, {"uniqueItems": unique_items})


def _hashable(value: Any) -> Hashable:
    """Equal for values that are equal in JSON, where 1 is 1.0 and is not true."""
    if isinstance(value, dict):
        return frozenset((key, _hashable(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(_hashable, value))
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    # Text is hashed with a secret, so no sender can make many values collide.
    return repr(value)


def _check_schema(schema: Schema, dialect: Any, where: str) -> None:
    from jsonschema import SchemaError
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import specification_with

    try:
        dialect.check_schema(schema)
        specification = specification_with(dialect.ID_OF(dialect.META_SCHEMA))
        resource = specification.create_resource(schema)
        _resolve_all(resource, Registry().resolver_with_root(resource))
    except SchemaError as error:
        raise DefinitionError(
            f"{where}: the schema is invalid at {error.json_path}: {error.message}"
        ) from None
    except Unresolvable as error:
        raise DefinitionError(
            f"{where}: the schema's reference {error.ref!r} leads nowhere. "
            "Put its target under $defs."
        ) from None


def _resolve_all(resource: Any, resolver: Any) -> None:
    for keyword in ("$ref", "$dynamicRef"):
        if isinstance(resource.contents, dict) and keyword in resource.contents:
            resolver.lookup(resource.contents[keyword])
    for inner in resource.subresources():
        _resolve_all(inner, resolver.in_subresource(inner))


def _explain(error: Any) -> Fault:
    """Quotes the rule, because most of jsonschema's own messages quote the value."""
    path = tuple(error.absolute_path)
    if error.validator in ("required", "dependentRequired"):
        return path, error.message
    rule = "false"
    if error.validator:
        rule = encode({error.validator: error.validator_value}).decode()
    return path, f"does not satisfy {rule}"
