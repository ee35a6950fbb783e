"""Decides which of a handler's parameters the server supplies, and not the caller.

An injector looks at a parameter once, when its function is declared, and may name a
`Provider` for it. `_core/call/dependencies.py` turns providers into values.
"""

import inspect
import re
from collections.abc import Callable, Hashable, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property, partial
from types import UnionType
from typing import Any, Protocol, Union, cast, get_args, get_origin

from msgspec import Struct
from msgspec.structs import replace

from arbormcp._schema.annotations import Undefined
from arbormcp._schema.hints import Hints
from arbormcp._schema.other_injectors import refuse_class, refuse_markers
from arbormcp._schema.signatures import (
    bound_names,
    declaring,
    name_of,
    signature_of,
    underlying,
)
from arbormcp._support.accounts import CallerAccount
from arbormcp._support.callables import is_async

_CONTEXT_NAME = r"""(None *\| *|Optional\[|Annotated\[|\w+\.|['"])*Context\b"""

# The providers that are being read, outermost first.
_reading: ContextVar[tuple[object, ...]] = ContextVar("reading", default=())


class Injected:
    """A parameter annotated with a subclass is supplied, and is not in the schema."""

    __slots__ = ()


class Provider:
    """Where a supplied parameter gets its value."""

    __slots__ = ()

    @property
    def is_plain(self) -> bool:
        """Whether it, and all that it needs, can open and close with no event loop."""
        return True


CONTEXT = Provider()
SELF = Provider()  # The object whose method the handler is.


class Dependency(Provider, Struct, frozen=True, eq=False, dict=True):
    """A user's function that gives a value, and what that function needs in turn."""

    function: Callable[..., Any]
    needs: Mapping[str, Provider]
    is_async: bool
    yields: bool  # It has a second half, which runs when the call ends.
    shared: bool  # One value serves every parameter of a call that asks for it.

    @cached_property
    def key(self) -> Hashable:
        return provider_key(self.function)

    @cached_property
    def is_plain(self) -> bool:
        if self.is_async or (self.yields and not _yields_plainly(self.function)):
            return False
        return all(need.is_plain for need in self.needs.values())


class Injector(Protocol):
    """Knows one way in which a parameter asks to be supplied."""

    def __call__(self, parameter: inspect.Parameter, hints: Hints) -> Provider | None:
        """None if it does not ask so. Raises TypeError if it asks for too much."""


class _Depends(Struct, frozen=True):
    dependency: Callable[..., Any]
    use_cache: bool = True


def Depends(provider: Callable[..., Any]) -> Any:
    """Have `provider` supply a parameter: `db: Annotated[Db, Depends(get_db)]`.

    It may also stand as the parameter's default. A provider is a plain or async
    function or generator, or such a method of the handler's own class. It may take the
    `Context` and other dependencies, and runs once for each call.

    What follows a generator's `yield` runs when the result has been checked, and is
    not cancelled before `MCP_CLEANUP_TIMEOUT`. If the call fails, times out, is
    cancelled or stops to ask a question, the `yield` raises an `Exception`. What a
    provider raises fails the call.
    """
    return _Depends(provider)


def provider_for(
    parameter: inspect.Parameter, hints: Hints, earlier: Mapping[str, Provider]
) -> Provider | None:
    """None for an argument that the caller sends. TypeError for one that nobody can."""
    for injector in _INJECTORS:
        provider = injector(parameter, hints)
        if provider is CONTEXT and (taken := context_name(earlier)):
            raise TypeError(f"'{taken}' already takes the context. Remove one of them.")
        if provider is not None:
            return provider
    return None


def context_name(providers: Mapping[str, Provider]) -> str | None:
    """The parameter that takes the `Context`."""
    return next((name for name, one in providers.items() if one is CONTEXT), None)


def needs_self(provider: Provider) -> bool:
    """Whether it, or anything that it depends on, is a method."""
    if isinstance(provider, Dependency):
        return any(map(needs_self, provider.needs.values()))
    return provider is SELF


def provider_key(function: Callable[..., Any]) -> Hashable:
    """Equal bound methods are one provider, and not every callable can be hashed."""
    if isinstance(function, Hashable):
        return function
    return id(function)


def dependency_of(function: Callable[..., Any], *, shared: bool = True) -> Dependency:
    """Read a provider. Raises DefinitionError if it needs what no call has."""
    if not callable(function):
        raise TypeError("Depends takes a function, not yet called.")
    if function in _reading.get():
        raise TypeError(f"{name_of(function)} depends on itself.")
    token = _reading.set((*_reading.get(), function))
    try:
        needs = _needs(function)
    finally:
        _reading.reset(token)
    if inspect.isclass(function):
        return Dependency(function, needs, False, False, shared)
    # Under any decorator, `contextmanager` included.
    inner = underlying(function)
    yields_async = inspect.isasyncgenfunction(inner)
    yields = yields_async or inspect.isgeneratorfunction(inner)
    awaited = yields_async or is_async(function) or is_async(inner)
    return Dependency(function, needs, awaited, yields, shared)


def _yields_plainly(function: Callable[..., Any]) -> bool:
    """Any decorator but `contextmanager` may make an async manager of a generator."""
    if inspect.isgeneratorfunction(function):
        return True
    return getattr(function, "__code__", None) is contextmanager(iter).__code__


def stand_ins(
    overrides: Mapping[Callable[..., Any], Callable[..., Any]],
) -> dict[Hashable, Dependency]:
    """What a test runs in the place of providers, by their keys."""
    found = {}
    for provider, stand_in in overrides.items():
        key = provider_key(provider)
        found[key] = _around_original(dependency_of(stand_in), key)
    return found


def _around_original(dependency: Dependency, key: Hashable) -> Dependency:
    """A stand-in that depends on what it replaces gets the original, by a new key."""
    needs = dict(dependency.needs)
    for name, need in needs.items():
        if isinstance(need, Dependency) and need.key == key:
            needs[name] = replace(need, function=partial(need.function))
        elif isinstance(need, Dependency):
            needs[name] = _around_original(need, key)
    return replace(dependency, needs=needs)


def _needs(function: Callable[..., Any]) -> dict[str, Provider]:
    where = f"The provider {name_of(function)}"
    owner = underlying(function)
    if inspect.isclass(owner):
        owner = owner.__init__
    hints, bound = Hints(owner), bound_names(function)
    try:
        parameters = signature_of(function).parameters
    except ValueError:  # A built-in, such as `dict`.
        return {}
    needs: dict[str, Provider] = {}
    for name, parameter in parameters.items():
        is_rest = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        if name in bound or is_rest:
            continue
        if name == "self":
            needs[name] = SELF
            continue
        with declaring(f"{where}, parameter '{name}'"):
            provider = provider_for(parameter, hints, needs)
            if provider is None:
                _check_unneeded(parameter, hints)
            elif parameter.kind is parameter.POSITIONAL_ONLY:
                raise TypeError("it is positional-only. Remove the '/'.")
            else:
                needs[name] = provider
    return needs


def _check_unneeded(parameter: inspect.Parameter, hints: Hints) -> None:
    """A provider's other parameters keep their defaults: callers never reach them."""
    _refuse_other_injectors(parameter.annotation, parameter.default, hints)
    # FastAPI fills these even where they have a default.
    is_fastapis = any(map(_is_starlettes, hints.members(parameter.annotation)))
    if is_fastapis or parameter.default is parameter.empty:
        raise TypeError(
            "nothing supplies it. A provider takes the Context and other dependencies; "
            "what FastAPI would give is in ctx.headers, ctx.principal or ctx.arguments."
        )


def _is_starlettes(hint: Any) -> bool:
    """Whether it is a request, a response, or background tasks."""
    bases = getattr(hint, "__mro__", ())
    return any(base.__module__.startswith("starlette.") for base in bases)


def _dependency(parameter: inspect.Parameter, hints: Hints) -> Provider | None:
    """Ours, and FastAPI's, which has the same fields."""
    hint, marker = parameter.annotation, parameter.default
    if not _is_marker(marker):
        try:
            hint, metadata = _peel_optional(hint, hints)
        except NameError:  # Whoever reads the type next says so.
            return None
        marker = next(filter(_is_marker, reversed(metadata)), None)
    if marker is None:
        return None
    if isinstance(marker, CallerAccount):  # Without `Depends`, it is still no argument.
        marker = _Depends(cast(Callable[..., Any], marker))
    if getattr(marker, "scopes", None):
        raise TypeError("FastAPI's Security scopes are not checked here. Use scopes=.")
    function = marker.dependency
    if function is None:  # FastAPI's way to say "build the annotated class".
        function, _ = hints.peel(hint)
    if function is Undefined:
        return None  # Whoever reads the type next names what is missing.
    if type(function).__module__.startswith("fastapi.security"):
        raise TypeError(
            f"{type(function).__name__} reads FastAPI's request, which a call lacks. "
            "Authenticate with HTTPConfig(auth=), and read ctx.principal."
        )
    return dependency_of(function, shared=marker.use_cache)


def _peel_optional(hint: Any, hints: Hints) -> tuple[Any, list[Any]]:
    """Also finds the metadata of `Annotated[...] | None`."""
    hint, metadata = hints.peel_partly(hint)
    if get_origin(hint) in (Union, UnionType):
        for member in get_args(hint):
            metadata = [*hints.peel_partly(member)[1], *metadata]
    return hint, metadata


def _is_marker(value: object) -> bool:
    return isinstance(value, _Depends | CallerAccount) or any(
        cls.__name__ == "Depends" and cls.__module__.startswith("fastapi.")
        for cls in type(value).__mro__
    )


def _context(parameter: inspect.Parameter, hints: Hints) -> Provider | None:
    if parameter.annotation is not parameter.empty:
        return CONTEXT if _is_injected(parameter.annotation, hints) else None
    if parameter.name == "ctx":
        raise TypeError("it would be the model's to fill. Annotate it: `ctx: Context`.")
    return None


def _is_injected(hint: Any, hints: Hints) -> bool:
    try:
        hint, _ = hints.peel(hint)
    except NameError:
        # Context, or its state, may be imported only for the type checker.
        if re.match(_CONTEXT_NAME, str(getattr(hint, "__forward_arg__", hint))):
            return True
        raise
    cls = get_origin(hint) or hint
    if cls in (Union, UnionType):
        return any(_is_injected(member, hints) for member in get_args(hint))
    return isinstance(cls, type) and issubclass(cls, Injected)


_INJECTORS: tuple[Injector, ...] = (_dependency, _context)


def _refuse_other_injectors(hint: Any, default: Any, hints: Hints) -> None:
    """Raises TypeError. An argument needs no such call: reading its type does this."""
    refuse_markers([default, *hints.peel(hint)[1]], in_record=False)
    for member in hints.members(hint):
        cls = get_origin(member) or member
        if isinstance(cls, type):
            refuse_class(cls)
