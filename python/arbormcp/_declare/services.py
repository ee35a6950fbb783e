"""Classes whose decorated methods make up a server."""

import inspect
from collections.abc import Callable
from copy import deepcopy
from typing import Any, TypeVar

from msgspec import Struct

from arbormcp._schema.signatures import signature_of
from arbormcp._support.callables import label
from arbormcp._wire.errors import DefinitionError
from arbormcp._wire.listings import PromptInfo, ResourceInfo, ToolInfo
from arbormcp._wire.revisions import NEWEST

from .decorators import Mark, marks
from .definitions import Binding, Definition
from .registry import Registry

C = TypeVar("C", bound=type)

_IDENTITY = "__arbormcp_service__"


class Description(Struct, frozen=True):
    """What a service declares, as the newest revision lists it."""

    name: str
    version: str
    instructions: str | None = None
    tools: tuple[ToolInfo, ...] = ()
    resources: tuple[ResourceInfo, ...] = ()
    prompts: tuple[PromptInfo, ...] = ()


def service(
    name: str, version: str = "0.0.0", *, instructions: str | None = None
) -> Callable[[C], C]:
    """Name a class whose methods carry `@tool`, `@resource` and `@prompt`.

    Raises `DefinitionError` if it is used without a name.
    """
    if not (isinstance(name, str) and name and isinstance(version, str)):
        raise DefinitionError(
            f"{label(name)}: give a name and a version, "
            'as in @service("shop", "1.0.0").'
        )

    def decorate(cls: C) -> C:
        setattr(cls, _IDENTITY, Description(name, version, instructions))
        return cls

    return decorate


def is_service(cls: type) -> bool:
    return hasattr(cls, _IDENTITY)


def identity(cls: type) -> Description:
    """What `@service` was given. Raises DefinitionError for any other class."""
    found = getattr(cls, _IDENTITY, None)
    if not isinstance(found, Description):
        raise DefinitionError(
            f'{label(cls)}: decorate the class with @service("name", "1.0.0").'
        )
    return found


def describe(cls: type) -> Description:
    """A frozen copy of what a `@service` class declares, without building the class.

    Raises `DefinitionError` for a mistake in it.
    """
    named = identity(cls)
    registry = Registry()
    registry.add(*methods(cls, Binding(cls)))

    def copies(*tables: dict[str, Any]) -> Any:
        return tuple(
            deepcopy(found.info(NEWEST)) for table in tables for found in table.values()
        )

    return Description(
        named.name,
        named.version,
        named.instructions,
        copies(registry.tools),
        copies(registry.resources, registry.templates),
        copies(registry.prompts),
    )


def methods(cls: type, binding: Binding) -> list[Definition]:
    """The definitions of a class's decorated methods.

    An override without a decorator keeps what it inherits; `name = None` drops that.
    """
    declared: dict[str, tuple[Mark, ...]] = {}
    for base in reversed(cls.__mro__):
        for name, member in vars(base).items():
            if marks(member):
                declared[name] = marks(member)
    definitions = []
    for name, found in declared.items():
        function = getattr(cls, name)
        if function is None:
            continue
        if isinstance(inspect.getattr_static(cls, name), staticmethod | classmethod):
            definitions += [mark(function, None) for mark in found]
        else:
            definitions += [mark(function, binding) for mark in found]
    return definitions


def definitions_of(source: object) -> list[Definition]:
    """What a decorated function, or an object that already exists, declares."""
    if marks(source):
        return [mark(source, None) for mark in marks(source)]  # type: ignore[arg-type]
    binding = Binding(lambda: source)
    binding.instance = source
    found = methods(type(source), binding)
    if found:
        return found
    raise DefinitionError(
        f"{label(source)}: nothing here has @tool, @resource or @prompt."
    )


def check_buildable(cls: type) -> None:
    """Raises DefinitionError if the class needs arguments."""
    try:
        signature_of(cls).bind()
    except TypeError as error:
        raise DefinitionError(
            f"{label(cls)} cannot be built without arguments ({error}). "
            "Pass resolver=, a function from the class to an instance: "
            "resolver=lambda cls: cls(...)."
        ) from None
