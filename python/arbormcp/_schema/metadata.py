"""Reads what `Annotated` and pydantic's `Field` say about a type or a field."""

from collections.abc import Iterable, Iterator
from copy import deepcopy
from functools import partial
from typing import Any

import msgspec
from msgspec import NODEFAULT, UNSET

from arbormcp._wire.messages import Schema

from .constraints import CONSTRAINTS
from .records import Field
from .shapes import ANY, LoadContext

# As a default: the field may be left out, and is then not filled in.
ABSENT = object()

# These have a say in validation only.
_FOR_INPUT = ("Discriminator", "Tag")


class Metadata:
    """The items of an `Annotated`, sorted by what they do."""

    def __init__(self, items: Iterable[Any]) -> None:
        self.limits: dict[str, Any] = {}
        self.notes: Schema = {}
        self.for_pydantic: list[Any] = []
        self.changes_reading = False  # in a way that only pydantic can follow
        self.changes_writing = False
        self.is_skipped = False
        self.omits_faults = False
        for item in _flattened(items):
            self._add(item)

    def _add(self, item: Any) -> None:
        if isinstance(item, str):
            self.notes["description"] = item
        elif isinstance(item, msgspec.Meta) or is_field_info(item):
            self.notes |= _set_attributes(item, ("title", "description", "examples"))
            for extra in ("extra_json_schema", "json_schema_extra"):
                if isinstance(getattr(item, extra, None), dict):
                    self.notes |= getattr(item, extra)
            self.limits |= _set_attributes(item, CONSTRAINTS)
        elif hasattr(item, "documentation"):
            self.notes["description"] = item.documentation
        elif _is_skip(item):
            self.is_skipped = True
        elif getattr(item, "__name__", None) == "_OnErrorOmit":
            self.omits_faults = True
        elif package_of(item) == "annotated_types":
            self.for_pydantic.append(item)
            self.limits |= _set_attributes(item, CONSTRAINTS)
            if hasattr(item, "tz"):
                self.limits["tz"] = item.tz is not None
            if hasattr(item, "func"):
                self.limits["predicate"] = item.func
        elif hasattr(item, "__get_pydantic_core_schema__"):
            self.for_pydantic.append(item)
            self.changes_reading = True
            self.changes_writing |= not _is_validator(item)
        elif package_of(item) == "pydantic":
            self.for_pydantic.append(item)
            self.changes_reading = True


def package_of(item: Any) -> str:
    """The top-level package of its class."""
    return str(type(item).__module__).partition(".")[0]


def is_field_info(item: Any) -> bool:
    """Whether it is what pydantic's `Field` returns."""
    return hasattr(type(item), "is_required") and hasattr(item, "json_schema_extra")


def _is_skip(item: Any) -> bool:
    name = type(item).__name__
    if name == "WithJsonSchema":
        return item.json_schema is None
    return name == "SkipJsonSchema"


def _is_validator(item: Any) -> bool:
    cls = type(item)
    if cls.__module__ == "pydantic.functional_validators":
        return True
    return cls.__name__ in _FOR_INPUT


def _set_attributes(item: Any, names: Iterable[str]) -> dict[str, Any]:
    values = {name: getattr(item, name, None) for name in names}
    return {name: value for name, value in values.items() if value is not None}


def _flattened(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        if getattr(item, "__is_annotated_types_grouped_metadata__", False):
            yield from _flattened(item)
            continue
        yield item
        if is_field_info(item):
            yield from _flattened(item.metadata)


def described_field(
    name: str, items: list[Any], default: Any, factory: Any, output: bool
) -> Field:
    """A field, as yet of any shape, with the default, aliases and exclusion given."""
    field = Field(name, name, ANY)
    may_be_absent = default is ABSENT
    if may_be_absent or default is ...:  # `...` is pydantic's way to give none.
        default = NODEFAULT
    for info in filter(is_field_info, items):
        if output:
            _apply_to_output(field, info)
        else:
            _apply_to_input(field, info)
        if default is NODEFAULT and not factory and not info.is_required():
            factory = info.default_factory
            if not factory:
                default = info.default

    is_filled = default is not NODEFAULT or factory
    field.required = not (is_filled or may_be_absent or field.omit_if)
    field.factory = factory
    if default is not NODEFAULT:
        field.default = default
    if default is UNSET:
        field.factory = lambda: UNSET
    elif type(default).__hash__ is None:  # mutable, so each call gets its own
        field.factory = partial(deepcopy, default)
    field.hidden |= any(map(_is_skip, items))
    if field.hidden and field.required and not output:
        raise TypeError(f"'{name}' is kept out of the schema, so give it a default.")
    return field


def validate_default(field: Field, items: list[Any]) -> None:
    """If a `Field` asks for it, has the default read as if it had been sent."""
    infos = filter(is_field_info, items)
    if field.required or not any(info.validate_default for info in infos):
        return
    make = field.factory or (lambda: field.default)
    field.factory = lambda: field.shape.load(make(), LoadContext(repair=True))


def _apply_to_output(field: Field, info: Any) -> None:
    field.key = info.serialization_alias or info.alias or field.key
    field.hidden |= bool(info.exclude)
    field.omit_if = getattr(info, "exclude_if", None) or field.omit_if


def _apply_to_input(field: Field, info: Any) -> None:
    alias = info.validation_alias or info.alias
    if alias is None:
        return
    if isinstance(alias, str):
        field.key = alias
        return
    keys = []
    for choice in getattr(alias, "choices", [alias]):
        path = getattr(choice, "path", [choice])
        if len(path) > 1:
            raise TypeError(
                "an AliasPath works only on the field of a pydantic model. "
                "Take a model, or give a plain alias."
            )
        keys.append(path[0])
    field.key = keys[0]
    field.other_keys = tuple(keys[1:])
