"""Checks a value against a schema of the graph, reading only what the value needs."""

from collections.abc import Iterator
from contextvars import ContextVar
from functools import cache, cached_property
from itertools import islice
from typing import Any

from arbormcp._openapi.parts import Json
from arbormcp._schema.encoding import encode
from arbormcp._schema.faults import MAX_LINES, Fault

_NESTING = ("anyOf", "oneOf", "not", "contains")

# During one check, whether each union took each value, by their ids.
_verdicts: ContextVar[dict[tuple[int, int], bool]] = ContextVar("verdicts")


class Checker:
    """A validator that is built on first use."""

    def __init__(self, schema: Json) -> None:
        self._schema = schema

    @cached_property
    def _validator(self) -> Any:
        return _validator_class()(self._schema)

    def accepts(self, value: Any) -> bool:
        return not self._errors(value, 1)

    def faults(self, value: Any) -> list[Fault]:
        return [_worded(error) for error in self._errors(value, MAX_LINES + 1)]

    def _errors(self, value: Any, limit: int) -> list[Any]:
        token = _verdicts.set({})
        try:
            return list(islice(self._validator.iter_errors(value), limit))
        finally:
            _verdicts.reset(token)


@cache
def _validator_class() -> Any:
    from jsonschema import Draft202012Validator, validators  # No listing needs it.

    return validators.extend(Draft202012Validator, {"anyOf": _any_of})  # type: ignore[no-untyped-call]


def _any_of(validator: Any, members: Any, value: Any, schema: Json) -> Iterator[Any]:
    """The library's own takes time exponential in the depth of a recursive union."""
    from jsonschema import ValidationError

    verdicts = _verdicts.get()
    key = id(members), id(value)
    if key not in verdicts:
        verdicts[key] = any(
            next(validator.descend(value, member), None) is None for member in members
        )
    if not verdicts[key]:
        yield ValidationError("fits no alternative")


def _worded(error: Any) -> Fault:
    """Quotes the rule, since most of the library's messages quote the value."""
    path = tuple(error.absolute_path)
    if error.validator in ("required", "dependentRequired"):
        return path, error.message
    if error.validator in _NESTING:
        return path, f'does not satisfy the "{error.validator}" of its schema'
    rule = encode({error.validator: error.validator_value}).decode()
    return path, f"does not satisfy {rule}"
