"""Takes annotations apart: quotes, aliases, qualifiers and type variables."""

import dataclasses
import sys
import typing
from types import UnionType
from typing import Annotated, Any, ForwardRef, TypeVar, Union, get_args, get_origin

from .signatures import Scope, nested_classes, scope_of

# Past this, a name stands for itself.
MAX_ANNOTATION_WRAPPERS = 100

# By name, because typing_extensions has its own.
_QUALIFIERS = ("Required", "NotRequired", "ReadOnly", "Final")


class _Absorbing(type):
    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return cls

    def __getitem__(cls, args: Any) -> Any:
        return cls


class Undefined(metaclass=_Absorbing):
    """Stands for an undefined name, also as in `name.Inner[int]`."""


def is_alias(hint: Any) -> bool:
    """Whether a `type` statement made it."""
    return type(get_origin(hint) or hint).__name__ == "TypeAliasType"


def is_union(hint: Any) -> bool:
    """Whether it is a union, written with `Union` or with `|`."""
    return get_origin(hint) in (Union, UnionType)


def peel(hint: Any, scope: Scope, *, through_aliases: bool) -> tuple[Any, list[Any]]:
    """The type under any quotes, NewType and Annotated, and the metadata on the way."""
    metadata: list[Any] = []
    for _ in range(MAX_ANNOTATION_WRAPPERS):
        origin = get_origin(hint)
        if isinstance(hint, str | ForwardRef):
            hint = _evaluated(hint, scope)
        elif isinstance(hint, type):
            return hint, metadata
        elif origin is Annotated:
            hint, *inner = get_args(hint)
            metadata = inner + metadata
        elif getattr(origin, "_name", None) in _QUALIFIERS:
            hint = get_args(hint)[0]
        elif isinstance(hint, TypeVar):
            hint = _stand_in(hint)
        elif isinstance(hint, dataclasses.InitVar):
            hint = hint.type
        elif hasattr(hint, "__supertype__"):
            hint = hint.__supertype__
        elif hint is None:
            hint = type(None)
        elif hint is typing.LiteralString:
            hint = str
        elif through_aliases and is_alias(hint):
            scope = scope_of(origin or hint)
            hint = alias_value(hint)
            if is_union(hint):
                # Whoever looks at the members next has not got the alias's names.
                members = [_evaluated(member, scope) for member in get_args(hint)]
                hint = Union[tuple(members)]  # noqa: UP007
        else:
            return hint, metadata
    raise TypeError(f"{hint} is defined as itself.")


def _evaluated(hint: Any, scope: Scope) -> Any:
    if isinstance(hint, str):
        return eval(hint, *scope)
    if not isinstance(hint, ForwardRef):
        return hint
    if sys.version_info >= (3, 14):
        return hint.evaluate(globals=scope[0], locals=scope[1])
    return eval(hint.__forward_arg__, *scope)


def _has_default(variable: Any) -> bool:
    return hasattr(variable, "has_default") and bool(variable.has_default())


def _stand_in(variable: Any) -> Any:
    """What a type variable means where nothing binds it."""
    if _has_default(variable):
        return variable.__default__
    if variable.__constraints__:
        return Union[variable.__constraints__]  # noqa: UP007
    return variable.__bound__ or Any


def alias_value(hint: Any) -> Any:
    """What an alias stands for, with its arguments put in."""
    alias = get_origin(hint) or hint
    return _bind(alias.__value__, _variables(alias.__type_params__, get_args(hint)))


def _variables(parameters: Any, args: tuple[Any, ...]) -> dict[Any, Any]:
    variables = dict(zip(parameters, args, strict=False))
    for parameter in parameters:
        if not _has_default(parameter):
            continue
        default = parameter.__default__
        if variables.get(parameter, default) is default:
            variables[parameter] = _bind(default, variables)  # It may name another.
    return variables


def _bind(hint: Any, variables: dict[Any, Any]) -> Any:
    if isinstance(hint, TypeVar):
        return variables.get(hint, hint)
    if not variables or get_origin(hint) is None:
        return hint
    free = getattr(hint, "__parameters__", ())
    if not free:
        return hint
    return hint[tuple(variables.get(variable, variable) for variable in free)]


def class_hints(
    cls: Any, args: tuple[Any, ...], nearby: dict[str, Any]
) -> dict[str, Any]:
    """A class's annotations, with each base's type variables bound as it binds them."""
    names = nearby | nested_classes(cls) | {cls.__name__: cls}
    hints = _type_hints(cls, names)
    variables = _variables(getattr(cls, "__parameters__", ()), args)
    inherited: dict[str, Any] = {}
    for base in vars(cls).get("__orig_bases__", cls.__bases__):
        origin = get_origin(base) or base
        is_generic = isinstance(origin, type) and issubclass(origin, typing.Generic)
        if not is_generic or origin is typing.Generic:
            continue
        unbound = _type_hints(origin, names | nested_classes(origin))
        base_args = tuple(_bind(arg, variables) for arg in get_args(base))
        for name, hint in class_hints(origin, base_args, names).items():
            if hints.get(name) in (unbound[name], hint):  # not declared anew
                inherited[name] = hint
    return {name: _bind(hint, variables) for name, hint in hints.items()} | inherited


def _type_hints(cls: Any, names: dict[str, Any]) -> dict[str, Any]:
    names = {cls.__name__: cls} | names
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return typing.get_type_hints(
            cls, localns=names, include_extras=True, format=Format.FORWARDREF
        )
    return typing.get_type_hints(cls, localns=names, include_extras=True)


def is_required(hint: Any, otherwise: bool) -> bool:
    """Whether a TypedDict needs the key. `__required_keys__` misses a quoted mark."""
    while True:
        origin = get_origin(hint)
        qualifier = getattr(origin, "_name", None)
        if qualifier in ("Required", "NotRequired"):
            return bool(qualifier == "Required")
        if origin is not Annotated and qualifier != "ReadOnly":
            return otherwise
        hint = get_args(hint)[0]
