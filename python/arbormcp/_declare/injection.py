"""Decides which of a handler's parameters the server supplies, and not the caller."""

import inspect
import re
from collections.abc import Mapping
from types import UnionType
from typing import Any, Union, get_args, get_origin

from arbormcp._schema.hints import Hints

_FOREIGN = (
    "mcp.server.",
    "fastmcp.",
    "uncalled_for.",
)  # the last has FastMCP's Depends


class Injected:
    """A parameter annotated with a subclass is supplied by the server, and is not in the schema."""

    __slots__ = ()


class Provider:
    """Where a supplied parameter gets its value."""


CONTEXT = Provider()


def provider_for(
    parameter: inspect.Parameter, hints: Hints, earlier: Mapping[str, Provider]
) -> Provider | None:
    """None for an argument that the caller sends. Raises TypeError for one that nobody can."""
    hint = parameter.annotation
    if hint is parameter.empty:
        if parameter.name == "ctx":
            raise TypeError(
                "it would be the model's to fill. Annotate it: `ctx: Context`."
            )
        hint = Any
    if not _is_injected(hint, hints):
        _refuse_foreign(hint, parameter.default, hints)
        return None
    if taken := context_name(earlier):
        raise TypeError(f"'{taken}' already takes the context. Remove one of them.")
    return CONTEXT


def context_name(providers: Mapping[str, Provider]) -> str | None:
    """The parameter that takes the `Context`."""
    return next((name for name, one in providers.items() if one is CONTEXT), None)


def _is_injected(hint: Any, hints: Hints) -> bool:
    try:
        hint = hints.peel(hint)[0]
    except NameError:  # Context, or its state, is imported only for the type checker
        text = str(getattr(hint, "__forward_arg__", hint))
        if re.match(
            r"""(None *\| *|Optional\[|Annotated\[|\w+\.|['"])*Context\b""", text
        ):
            return True
        raise
    cls = get_origin(hint) or hint
    if cls in (Union, UnionType):
        return any(_is_injected(member, hints) for member in get_args(hint))
    return isinstance(cls, type) and issubclass(cls, Injected)


def _refuse_foreign(hint: Any, default: Any, hints: Hints) -> None:
    """What another framework would inject must not become an argument that the model supplies."""
    hint, metadata = hints.peel(hint)
    members = get_args(hint) if get_origin(hint) in (Union, UnionType) else [hint]
    for cls in (
        *(get_origin(one) or one for one in members),
        *map(type, (default, *metadata)),
    ):
        if isinstance(cls, type) and (cls.__module__ + ".").startswith(_FOREIGN):
            raise TypeError(
                f"{cls.__name__} is {cls.__module__.partition('.')[0]}'s, and is not supplied here. "
                "Take arbormcp's Context, and use ctx.state or ctx.elicit."
            )
