"""Checks values that are already decoded against a type."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from arbormcp._wire.errors import ArgumentError

from .faults import Faults
from .hints import Hints
from .shapes import Reading, Schema
from .signatures import declaring


class Typed:
    """The type of a plugin's config, or of a form's answer. Raises DefinitionError."""

    def __init__(self, annotation: Any, where: str) -> None:
        with declaring(where):
            self._shape = Hints(annotation).shape(annotation)

    @cached_property
    def schema(self) -> Schema:
        """Its JSON Schema."""
        return self._shape.document()

    def convert(self, value: Any) -> Any:
        """Repairs what it can, and raises ArgumentError with every fault left."""
        return load_checked(
            self._shape.load, value, Reading(repair=True, typed=True), "Invalid values"
        )


def load_checked(
    load: Callable[[Any, Reading], Any], value: Any, reading: Reading, heading: str
) -> Any:
    """What `load` gives. Its faults become an ArgumentError under `heading`."""
    try:
        return load(value, reading)
    except Faults as faults:
        raise ArgumentError(faults.text(heading)) from None
    except RecursionError:
        raise ArgumentError(f"{heading}: nested too deeply.") from None
