"""Checks the handler of an HTTP route, and builds its definition."""

import re
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any, ClassVar

from arbormcp._schema.signatures import signature_of
from arbormcp._support.callables import Function, is_async, label
from arbormcp._wire.errors import DefinitionError, missing_extra

from .arguments import Arguments
from .definitions import Binding, Definition, Kind
from .options import flag_of, require, scopes_of, timeout_of

try:
    import python_multipart  # noqa: F401
    from starlette.requests import Request
    from starlette.routing import compile_path
except ImportError:
    raise DefinitionError(missing_extra("An HTTP route", "routes")) from None

_METHOD = re.compile(r"[A-Z][A-Z-]*")
_OWN_PATH = re.compile(r"/mcp|/healthz|/readyz")
_VARIABLE = re.compile(r"\{[A-Za-z_]\w*(:\w+)?\}")
# An annotation that is still text, as under `from __future__ import annotations`.
_REQUEST_HINT = re.compile(r"""['"]?(\w+\.)*Request['"]?""")


class RouteHandler(Definition, frozen=True, kw_only=True, eq=False):
    """A handler for plain HTTP requests. Its name is like 'POST /webhook'."""

    kind: ClassVar[Kind] = "route"

    arguments: Arguments
    path: str
    methods: frozenset[str]
    public: bool
    pattern: re.Pattern[str]
    convertors: Mapping[str, Any]  # Starlette's, for each variable of the path
    request_name: str | None  # the parameter that takes the request
    takes_body: bool

    @property
    def shape(self) -> str:
        """What two routes share if they match the same paths."""
        return re.sub(r"\?P<\w+>", "", self.pattern.pattern)


def build_route(
    path: str, function: Function, options: Mapping[str, Any], binding: Binding | None
) -> RouteHandler:
    """The definition of a route. Raises `DefinitionError`."""
    owner = label(function)
    pattern, convertors = _compiled(owner, path)
    methods = _methods(owner, options["methods"])
    public = flag_of(owner, "public", options["public"])
    scopes = scopes_of(owner, options["scopes"])
    require(not (public and scopes), owner, "a route with scopes= cannot be public")

    parameters = dict(signature_of(function).parameters)
    if binding is not None:
        del parameters[next(iter(parameters))]
    request_name = _request_name(parameters, convertors)
    takes_body = "body" in parameters and "body" not in convertors
    # `Arguments` leaves alone what a partial has bound.
    supplied: dict[str, None] = {}
    if request_name is not None:
        supplied[request_name] = None
    if takes_body:
        hint = parameters["body"].annotation
        is_bytes = hint in (bytes, "bytes", parameters["body"].empty)
        require(is_bytes, owner, "'body' gets bytes; annotate it so")
        supplied["body"] = None
    arguments = Arguments(partial(function, **supplied), method=binding is not None)
    for parameter in arguments.parameters:
        fix = (
            f"nothing supplies {parameter.name!r}. Put {{{parameter.name}}} in the "
            "path, or take `request` and read it from there"
        )
        require(parameter.name in convertors, owner, fix)

    return RouteHandler(
        name=f"{','.join(sorted(methods))} {path}",
        function=function,
        is_async=is_async(function),
        arguments=arguments,
        scopes=scopes,
        timeout=timeout_of(owner, options["timeout"]),
        binding=binding,
        path=path.rstrip("/"),
        methods=methods,
        public=public,
        pattern=pattern,
        convertors=convertors,
        request_name=request_name,
        takes_body=takes_body,
    )


def _compiled(owner: str, path: str) -> tuple[re.Pattern[str], dict[str, Any]]:
    literal = _VARIABLE.sub("", path)
    is_path = path.startswith("/") and not re.search(r"[{}?#\s]", literal)
    require(is_path, owner, f"{path!r} is not a path; write it like '/orders/{{id}}'")
    plain = path.rstrip("/") or "/"
    fix = f"{path!r} is the server's own; choose another path"
    require(not _OWN_PATH.fullmatch(plain), owner, fix)
    try:
        pattern, _, convertors = compile_path(plain)
    except (AssertionError, KeyError, ValueError) as error:
        raise DefinitionError(f"{owner}: {path!r} is invalid. {error}.") from None
    return pattern, convertors


def _methods(owner: str, given: Any) -> frozenset[str]:
    if isinstance(given, str):
        given = [given]
    fix = 'methods= takes a list such as ["GET", "POST"]'
    require(isinstance(given, Collection) and given, owner, fix)
    require(all(isinstance(method, str) for method in given), owner, fix)
    methods = frozenset(method.strip().upper() for method in given)
    require(all(map(_METHOD.fullmatch, methods)), owner, fix)
    return methods


def _request_name(
    parameters: Mapping[str, Any], variables: Collection[str]
) -> str | None:
    """By its annotation or name, or else the first parameter, as in Starlette."""
    for position, (name, parameter) in enumerate(parameters.items()):
        hint = parameter.annotation
        if hint is Request or (isinstance(hint, str) and _REQUEST_HINT.fullmatch(hint)):
            return name
        if name in variables or parameter.default is not parameter.empty:
            continue
        if name == "request":
            return name
        is_bare = hint is parameter.empty and name not in ("body", "ctx")
        if position == 0 and is_bare:
            return name
    return None
