"""Publishes, checks and repairs the arguments of one operation, each on first need."""

from collections.abc import Mapping
from functools import cached_property
from types import MappingProxyType
from typing import Any

import msgspec

from arbormcp._jsonschema.validator import Validator
from arbormcp._jsonschema.walk import with_definitions
from arbormcp._openapi.parts import Json
from arbormcp._schema.faults import Fault, Faults
from arbormcp._schema.from_json_schema import outline
from arbormcp._schema.shapes import Reading
from arbormcp._schema.typed import load_checked
from arbormcp._support.numbers import read_float
from arbormcp._wire.errors import ArgumentError

from .graph import Node
from .pruning import pruned
from .publishing import publish

_INVALID = "Invalid arguments"


def _read_number(text: str) -> Any:
    """JSON Schema takes `1.0` for an integer, but to most APIs it is none."""
    number = read_float(text)
    if type(number) is float and number.is_integer() and abs(number) < 2**53:
        return int(number)
    return number


_decode = msgspec.json.Decoder(float_hook=_read_number).decode


class OperationArguments:
    """An `ArgumentReader` for `root`, the schema of all the arguments together."""

    summary = None
    context_name = None
    headers = ()
    providers: Mapping[str, Any] = MappingProxyType({})

    def __init__(self, root: Node, budget: int) -> None:
        self._root = root
        self._budget = budget

    @cached_property
    def _validator(self) -> Validator:
        return Validator(with_definitions(self._root))

    @property
    def schema(self) -> Json:
        return publish(self._root, self._budget)

    def decode(self, raw: bytes | msgspec.Raw, /) -> Json:
        try:
            values: Json = _decode(raw)
            if self._validator.accepts(values):
                return values
        except (UnicodeDecodeError, RecursionError):
            pass
        raise ArgumentError(_INVALID)

    def recover(
        self, raw: bytes | msgspec.Raw, *, repair: bool, ignore: frozenset[str]
    ) -> Json:
        try:
            sent = _decode(raw)
        except (ValueError, RecursionError) as error:
            raise ArgumentError(
                f"{_INVALID}: cannot be read as JSON: {error}"
            ) from None
        unwanted = ignore - self._root["properties"].keys()
        values = {name: value for name, value in sent.items() if name not in unwanted}
        checked: Json = load_checked(self._load, values, Reading(repair), _INVALID)
        return checked

    def _load(self, values: Json, reading: Reading) -> Any:
        values = outline(pruned(self._root, values, reading)).load(values, reading)
        faults: list[Fault] = [
            (one.path, one.message) for one in self._validator.violations(values)
        ]
        if faults:
            raise Faults(faults)
        return values
