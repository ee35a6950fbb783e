"""Has pydantic write its values, without importing it: each brings a serializer."""

import math
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from decimal import Decimal
from functools import cached_property, lru_cache, partial
from typing import Any

from .iterators import items_of

Node = dict[str, Any]

# The keys of a core schema that hold the author's values, and no schemas.
_DATA = ("metadata", "default", "expected", "members", "config")
# The schemas whose values pydantic writes by their own classes.
_INFERRED = ("any", "function-plain", "is-instance")
_LOSSLESS = frozenset({str, int, bool, type(None)})

Untyped = Callable[[Any], Any]
# Each untyped part, by its id, with what was made of it.
Written = dict[int, tuple[Any, Any]]
# During one dump, what writes untyped parts, and what it has written.
_current: ContextVar[tuple[Untyped, Written]] = ContextVar("dump")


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
        self._has_iterators = any(node["type"] == "generator" for node in every)
        # An iterator needs the same care: we must see it before pydantic does.
        self.has_untyped_parts = self._has_iterators or any(map(_is_untyped, every))
        self._has_decimals = any(node["type"] == "decimal" for node in every)
        self._hides_nan = any(map(_hides_nan, every))
        self.has_serializers = any(
            is_authors(node["serialization"]["function"])
            for node in every
            if "function" in node.get("serialization", ())
        )

    def dump(
        self, value: Any, thorough: bool = False, untyped: Untyped | None = None
    ) -> Any:
        """Raises ValueError if pydantic cannot. `thorough` keeps each Decimal.

        `untyped` is given each part of which the type declares nothing. pydantic
        would write every field of a dataclass there, even one that is excluded.
        """
        thorough = thorough or self._hides_nan or self._has_iterators
        if not (untyped and self.has_untyped_parts):
            return self._dump(
                self._to_python, value, thorough or self.has_untyped_parts
            )
        written: Written = {}
        token = _current.set((untyped, written))
        try:
            to_python = self._delegating.to_python
            return self._dump(to_python, value, thorough or self._has_decimals, written)
        finally:
            _current.reset(token)

    def _dump(
        self,
        to_python: Callable[..., Any],
        value: Any,
        restores: bool,
        written: Written | None = None,
    ) -> Any:
        dumped = to_python(value, mode="json", by_alias=self.by_alias, warnings=False)
        if not (restores or (written and _may_lose_numbers(written))):
            return dumped
        original = to_python(value, by_alias=self.by_alias, warnings=False)
        return _restore_numbers(dumped, original)

    @cached_property
    def _delegating(self) -> Any:
        """A serializer like the type's own, which hands untyped parts to us."""
        rebuild, (schema, config, *_) = self._to_python.__self__.__reduce__()
        classes = {node["cls"] for node in nodes(schema) if "cls" in node}
        delegating = _with_delegation(schema, self._has_iterators)
        while True:
            # For a class that is marked complete, pydantic would take the serializer
            # that the class has, and ignore the schema.
            complete = list(filter(_is_complete, classes))
            for cls in complete:
                cls.__pydantic_complete__ = False
            try:
                serializer = rebuild(delegating, config)
                # Another thread that does the same may have put a mark back meanwhile.
                if not any(map(_is_complete, classes)):
                    return serializer
            finally:
                for cls in complete:
                    cls.__pydantic_complete__ = True


def _is_complete(cls: type) -> bool:
    return bool(vars(cls).get("__pydantic_complete__"))


def _is_untyped(node: Node) -> bool:
    """Whether pydantic may have to go by the class of a value."""
    if node["type"] in _INFERRED or _allows_extras(node):
        return True
    return _returns_anything(node.get("serialization", {}))


def _hides_nan(node: Node) -> bool:
    """pydantic wraps some collections, such as a `Sequence`, and makes a NaN None."""
    serializer = node.get("serialization", {})
    is_wrapped = serializer.get("type") == "function-wrap"
    return is_wrapped and not is_authors(serializer["function"])


def _allows_extras(node: Node) -> bool:
    return bool(node.get("config", {}).get("extra_fields_behavior") == "allow")


def _returns_anything(serializer: Node) -> bool:
    function = serializer.get("function")
    return bool(function) and is_authors(function) and "return_schema" not in serializer


def _write_untyped(value: Any) -> Any:
    if type(value) in _LOSSLESS or (type(value) is float and math.isfinite(value)):
        return value
    untyped, written = _current.get()
    # A value may be dumped twice, so nested models would double the work at each level.
    # Holding the value keeps its id from being used again.
    if id(value) not in written:
        written[id(value)] = value, untyped(value)
    return written[id(value)][1]


def _with_delegation(schema: Any, has_iterators: bool) -> Any:
    """A copy of a core schema, in which `_write_untyped` sees each untyped part."""
    copy = partial(_with_delegation, has_iterators=has_iterators)
    if isinstance(schema, list | tuple):
        return type(schema)(map(copy, schema))
    if not isinstance(schema, dict):
        return schema
    if not isinstance(schema.get("type"), str):
        return {key: copy(part) for key, part in schema.items()}

    ours = {"type": "function-plain", "function": _write_untyped}
    anything = {"type": "any", "serialization": ours}
    node = {
        key: part if key in (*_DATA, "keys_schema") else copy(part)
        for key, part in schema.items()
    }
    own = schema.get("serialization")
    if own is None:
        if node["type"] in _INFERRED and not callable(node.get("function")):
            node["serialization"] = ours
    elif own["type"] == "any":  # SerializeAsAny
        node["serialization"] = ours
    elif _returns_anything(own):
        node["serialization"]["return_schema"] = anything
    if _allows_extras(node):
        fields = node
        while "fields" not in fields and "schema" in fields:
            fields = fields["schema"]
        if fields["type"] in ("model-fields", "typed-dict"):
            fields.setdefault("extras_schema", anything)
    if has_iterators:
        _keep_items(node)
    return node


def _keep_items(node: Node) -> None:
    """Changes a node, so that it reads an iterator through `items_of`."""
    own = node.get("serialization", {})
    function = own.get("function")
    if function and function is not _write_untyped and is_authors(function):
        own["function"] = partial(_with_fresh_iterators, function)
    elif node["type"] == "generator" and not own:
        items = node.get("items_schema", {"type": "any"})
        node["serialization"] = {
            "type": "function-plain",
            "function": items_of,
            "return_schema": {"type": "list", "items_schema": items},
        }


def _with_fresh_iterators(serializer: Callable[..., Any], *args: Any) -> Any:
    return serializer(
        *(iter(items_of(one)) if isinstance(one, Iterator) else one for one in args)
    )


def _dumper_of(cls: Any) -> Dumper:
    """The dumper of a class that has a serializer, such as a model."""
    # Asking for the method first completes a class whose building was put off.
    cls.__pydantic_serializer__.to_python  # noqa: B018
    core_schema = getattr(cls, "__pydantic_core_schema__", {})
    return Dumper(cls.__pydantic_serializer__, core_schema)


dumper_of: Callable[[Any], Dumper] = lru_cache(maxsize=1024)(_dumper_of)


def _may_lose_numbers(written: Written) -> bool:
    """Whether `_restore_numbers` would find anything to put back in these parts."""
    parts = [part for _, part in written.values()]
    for part in parts:  # The list grows as it is read.
        kind = type(part)
        if kind is dict:
            parts += part.values()
        elif kind is list:
            parts += part
        elif kind is Decimal or (kind is float and not math.isfinite(part)):
            return True
    return False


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
