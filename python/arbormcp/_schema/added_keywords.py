"""Enforces the keywords that `json_schema_extra` and `extra_json_schema` publish."""

from contextlib import suppress
from typing import Any

from arbormcp._jsonschema.walk import equality_key
from arbormcp._wire.errors import ResultError, missing_extra
from arbormcp._wire.messages import Schema

from .constraints import BOUNDS, CONSTRAINTS, LENGTH_UNITS, Constrained
from .encoding import encode, plain, with_plain_floats
from .faults import Faults, fault
from .shapes import ANY, JSON_TYPES, LoadContext, Shape, Wrapper

# By JSON type, the keywords that `Constrained` can check, with its names for them.
_LIMITS = {
    kind: {f"min{unit}": "min_length", f"max{unit}": "max_length"}
    for kind, unit in LENGTH_UNITS.items()
}
_LIMITS["string"]["pattern"] = "pattern"
_LIMITS["integer"] = _LIMITS["number"] = {
    CONSTRAINTS[name].keyword: name for name in BOUNDS
}
_FOR_VALIDATOR = {
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
    *("items", "prefixItems", "uniqueItems", "unevaluatedItems"),
    *("contains", "minContains", "maxContains"),
    *("properties", "patternProperties", "additionalProperties", "propertyNames"),
    *("required", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
}
_ASSERTIONS = {"enum", "const"}.union(_FOR_VALIDATOR, *_LIMITS.values())


def restricts(notes: Schema) -> bool:
    """Whether any of the keywords can make a value invalid."""
    return not _ASSERTIONS.isdisjoint(notes)


def enforcing(shape: Shape, notes: Schema) -> Shape:
    """`shape`, held to those notes that restrict a value. Raises TypeError."""
    if not restricts(notes):
        return shape
    return _Restricted(shape, notes)


class _Restricted(Wrapper):
    """The keywords speak of JSON, so they are tried on that, once it is repaired."""

    def __init__(self, inner: Shape, keywords: Schema) -> None:
        super().__init__(inner)
        self._limited = {
            kind: Constrained(
                ANY, {names[one]: keywords[one] for one in names if one in keywords}
            )
            for kind, names in _LIMITS.items()
        }
        choices = [keywords["const"]] if "const" in keywords else keywords.get("enum")
        self._choices = None if choices is None else set(map(equality_key, choices))
        self._not_a_choice = f"must be one of {encode(choices).decode()}"
        self._validator = _validator_of(keywords)

    def load(self, value: Any, context: LoadContext) -> Any:
        loaded = self.inner.load(value, context)
        if loaded is None:  # Optional, which the published schema need not show.
            return None
        sent = with_plain_floats(value)
        is_settled = type(sent) in self.kinds[:1] and type(sent) not in (list, dict)
        if context.repair and not is_settled:
            with suppress(ResultError):
                sent = plain(loaded)
        if limited := self._limited.get(JSON_TYPES.get(type(sent), "")):
            limited.load(sent, context)
        if self._choices is not None and equality_key(sent) not in self._choices:
            raise fault(self._not_a_choice)
        if self._validator and (found := self._validator.violations(sent)):
            raise Faults([(one.path, one.message) for one in found])
        return loaded

    def _native(self) -> None:
        return None


def _validator_of(keywords: Schema) -> Any:
    rest = {name: keywords[name] for name in keywords if name in _FOR_VALIDATOR}
    if not rest:
        return None
    from arbormcp._jsonschema.validator import InvalidSchema, Validator, is_available

    if not is_available():
        raise TypeError(missing_extra(f"Enforcing {', '.join(rest)}", "jsonschema"))
    validator = Validator(rest)
    try:
        validator.check_schema()
    except InvalidSchema as error:
        raise TypeError(str(error)) from None
    return validator
