"""Has pydantic write its values, without importing it: each brings a serializer."""

import math
from collections.abc import Callable, Iterator
from decimal import Decimal
from functools import lru_cache
from typing import Any

Node = dict[str, Any]

# The keys of a core schema that hold the author's values, and no schemas.
_DATA = ("metadata", "default", "expected", "members", "config")


def nodes(schema: Any) -> Iterator[Node]:
    """Every part of a pydantic core schema."""
    parts: Any = ()
    if isinstance(schema, list | tuple):
        parts = schema
    elif isinstance(schema, dict) and isinstance(schema.get("type"), str):
        yield schema
        parts = [value for key, value in schema.items() if key not in _DATA]
    elif isinstance(schema, dict):
        parts = schema.values()
    for part in parts:
        yield from nodes(part)


def is_authors(function: Any) -> bool:
    """Whether a validator or serializer is not one of pydantic's own."""
    module = getattr(function, "__module__", None) or ""
    return not module.startswith(("pydantic.", "pydantic_core"))


class Dumper:
    """Writes the values of one pydantic type as JSON builtins."""

    def __init__(self, serializer: Any, core_schema: Node) -> None:
        self._to_python = serializer.to_python
        every = list(nodes(core_schema))
        configs = [node.get("config", {}) for node in every]
        # Aliases are the rule. pydantic cannot make an exception of one model, so
        # where one opts out, each follows its own setting.
        self.by_alias: bool | None = True
        if any(config.get("serialize_by_alias") is False for config in configs):
            self.by_alias = None
        self._has_untyped_parts = any(
            node["type"] in ("any", "function-plain") for node in every
        ) or any(config.get("extra_fields_behavior") == "allow" for config in configs)
        self.has_serializers = any(
            is_authors(node["serialization"]["function"])
            for node in every
            if "function" in node.get("serialization", ())
        )

    def dump(self, value: Any, thorough: bool = False) -> Any:
        """Raises ValueError if pydantic cannot. `thorough` keeps each Decimal."""
        by_alias = self.by_alias
        dumped = self._to_python(value, mode="json", by_alias=by_alias, warnings=False)
        if not (thorough or self._has_untyped_parts):
            return dumped
        original = self._to_python(value, by_alias=by_alias, warnings=False)
        return _restore_numbers(dumped, original)


def _dumper_of(cls: Any) -> Dumper:
    """The dumper of a class that has a serializer, such as a model."""
    # Asking for the method first completes a class whose building was put off.
    cls.__pydantic_serializer__.to_python  # noqa: B018
    core_schema = getattr(cls, "__pydantic_core_schema__", {})
    return Dumper(cls.__pydantic_serializer__, core_schema)


dumper_of: Callable[[Any], Dumper] = lru_cache(maxsize=1024)(_dumper_of)


def _restore_numbers(dumped: Any, original: Any) -> Any:
    """Puts back a NaN that became None, and a Decimal that may belong as a number."""
    if type(original) is Decimal and dumped == str(original):
        return original
    if dumped is None:
        is_lost = isinstance(original, float) and not math.isfinite(original)
        return original if is_lost else None
    if type(dumped) is dict and type(original) is dict and len(original) == len(dumped):
        items = map(_restore_numbers, dumped.values(), original.values())
        return dict(zip(dumped, items, strict=True))
    is_array = type(dumped) is list and isinstance(original, list | tuple | set)
    if is_array and len(original) == len(dumped):
        return list(map(_restore_numbers, dumped, original))
    return dumped
