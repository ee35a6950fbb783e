"""Hand-written JSON Schemas, enforced by the `jsonschema` extra."""

from functools import cached_property
from typing import Any

from arbormcp._jsonschema.validator import InvalidSchema, Validator, is_available
from arbormcp._wire.errors import DefinitionError, ResultError, missing_extra
from arbormcp._wire.messages import Schema

from .constraints import CONSTRAINTS, LENGTH_UNITS
from .encoding import plain
from .faults import Fault, Faults
from .from_json_schema import READ, shape_from_schema
from .shapes import DumpContext, LoadContext, Shape

# The keywords that `shape_from_schema` checks too.
_CHECKED_BY_SHAPES = READ | {rule.keyword for rule in CONSTRAINTS.values()} - {
    "pattern"
}
_CHECKED_BY_SHAPES |= {
    end + unit for end in ("min", "max") for unit in LENGTH_UNITS.values()
}


class JSONSchemaShape(Shape):
    """Published untouched. Raises DefinitionError for a schema that cannot be used."""

    def __init__(self, schema: Schema, where: str) -> None:
        if not is_available():
            raise DefinitionError(
                missing_extra(f"{where}: a hand-written schema", "jsonschema")
            )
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
        self._validator = Validator(self.written)
        try:
            self._validator.check_schema()
        except InvalidSchema as error:
            raise DefinitionError(f"{where}: {error}") from None

    @property
    def may_be_slow(self) -> bool:
        return self._validator.may_be_slow

    @cached_property
    def _shape(self) -> Shape:
        return shape_from_schema(self.written)

    def load(self, value: Any, context: LoadContext) -> Any:
        if self._validator.accepts(value):
            return value
        found: list[Fault] = []
        try:
            value = self._shape.load(value, context)
        except Faults as faults:
            found = faults.found
        # The shape words its faults better, and knows which of them repair mends.
        worded = _CHECKED_BY_SHAPES if found else ()
        for path, keyword, message in self._validator.violations(value):
            if keyword not in worded:
                found.append((path, message))
        if found:
            raise Faults(found)
        return value

    def dump(self, value: Any, context: DumpContext) -> Any:
        return self._shape.dump(value, context)

    def document(self) -> Schema:
        return self.written
