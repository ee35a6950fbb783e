"""Refuses a parameter that another framework would have supplied."""

from typing import Any, get_origin

from arbormcp._schema.foreign import refuse_class, refuse_markers
from arbormcp._schema.hints import Hints


def refuse_foreign(hint: Any, default: Any, hints: Hints) -> None:
    """Raises TypeError. An argument needs no such call: reading its type does this."""
    refuse_markers([default, *hints.peel(hint)[1]], in_record=False)
    for member in hints.members(hint):
        cls = get_origin(member) or member
        if isinstance(cls, type):
            refuse_class(cls)
