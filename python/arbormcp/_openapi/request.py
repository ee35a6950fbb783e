"""Maps a tool's arguments to places in an HTTP request, and writes that request."""

import glob
import re
from collections.abc import Callable, Mapping, Set
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import takewhile
from typing import Any
from urllib.parse import unquote

from msgspec import Struct

from arbormcp._wire.errors import ArgumentError
from arbormcp._wire.messages import Json

from .bodies import Body, body_of
from .credentials import Credential
from .naming import argument_names
from .operations import Details, Operation
from .parameters import (
    Pair,
    Parameter,
    PathTemplate,
    escaped,
    parameter_of,
    refusal,
    with_braces,
)
from .schema_graph import Node, SchemaGraph, types_of, without_null

# Headers that frame or route the request, or that this package writes itself.
_OWN_HEADERS = frozenset(
    [
        *("accept", "accept-encoding", "authorization", "connection", "cookie", "host"),
        *("content-length", "content-type", "expect", "keep-alive", "te", "trailer"),
        *("proxy-authorization", "transfer-encoding", "upgrade"),
    ]
)
_NOT_PLAIN = frozenset(
    [
        *("anyOf", "oneOf", "allOf", "not", "if", "patternProperties"),
        *("minProperties", "maxProperties"),
    ]
)

_ANY_PLACEHOLDER = re.compile(r"\{[^{}]*\}|<[^<>]*>|^:\w+$")
_NEEDED = "Required, unless the whole request body is left out."


class Layout(Struct, frozen=True):
    """Where each argument of a tool goes in its request.

    The body is either the argument `whole`, or an object made of `fields`.
    """

    path: PathTemplate
    parameters: list[Parameter]
    body: Body | None
    whole: str | None
    fields: dict[str, str]  # From an argument's name to the field's.

    def schema(self) -> Node:
        """The schema of all the arguments together."""
        root = Node(
            type="object",
            properties={one.argument: one.schema for one in self.parameters},
            required=[one.argument for one in self.parameters if one.required],
            additionalProperties=False,
        )
        if self.body is None:
            return root
        if self.whole is None:
            self._add_fields(root, self.body)
            return root
        root["properties"][self.whole] = self.body.schema
        if self.body.required:
            root["required"].append(self.whole)
        return root

    def _add_fields(self, root: Node, body: Body) -> None:
        schemas = body.schema.get("properties", {})
        required = set(body.schema.get("required", ()))
        needed = []
        for argument, name in self.fields.items():
            schema = schemas.get(name, Node())
            root["properties"][argument] = _with_original_name(schema, name)
            if name in required:
                needed.append(argument)
        if body.required:
            root["required"] += needed
        elif needed:
            # The body may be left out, but not sent in part. The chain is short:
            # every field needs the first of these, which needs the others.
            first, *others = needed
            root["dependentRequired"] = {name: [first] for name in self.fields}
            root["dependentRequired"][first] = others
            for argument in needed:
                schema = root["properties"][argument]
                description = f"{_NEEDED} {schema.get('description', '')}".strip()
                root["properties"][argument] = Node(schema, description=description)


def layout_of(
    operation: Operation,
    details: Details,
    graph: SchemaGraph,
    *,
    configured: Set[tuple[str, str]],
    takes_slashes: Callable[[str], bool],
) -> Layout:
    """Chooses the arguments of an operation's tool. Raises `Unusable`.

    `configured` holds the headers and keys that the server fills, and no caller may.
    """
    in_query = {one["name"] for one in details.parameters if one["in"] == "query"}
    in_path = {one["name"] for one in details.parameters if one["in"] == "path"}
    path = PathTemplate(with_braces(operation.path, in_path), in_query)
    declared = _in_path(path, details.parameters)
    declared += [one for one in details.parameters if _is_open(one, configured)]

    parameters = [parameter_of(entry, graph) for entry in declared]
    taken = argument_names([(one.name, one.place) for one in parameters])
    for parameter, argument in zip(parameters, taken, strict=True):
        parameter.argument = argument
        parameter.schema = _with_original_name(parameter.schema, parameter.name)
        if parameter.place == "path":
            is_greedy = parameter.name in path.greedy
            parameter.takes_slashes |= takes_slashes(parameter.name) or is_greedy

    body = body_of(details.body, graph)
    if body is None:
        return Layout(path, parameters, None, None, {})
    names = _plain_fields(body)
    if names == [] and operation.method in ("GET", "HEAD"):
        return Layout(path, parameters, None, None, {})
    if names is not None:
        arguments = argument_names([(name, "field") for name in names])
        fields = dict(zip(arguments, names, strict=True))
        if fields.keys().isdisjoint(taken):
            return Layout(path, parameters, body, None, fields)
    whole = "body"
    while whole in taken:
        whole = f"request_{whole}"
    return Layout(path, parameters, body, whole, {})


def _with_original_name(schema: Node, name: str) -> Node:
    """Puts a non-ASCII name in the description, since the argument's name loses it."""
    if name.isascii():
        return schema
    return Node(schema, description=f"{name}. {schema.get('description', '')}".strip())


def _in_path(path: PathTemplate, parameters: list[Json]) -> list[Json]:
    """A parameter for each placeholder, whether or not the document declares it."""
    declared = {
        one["name"].strip("+*"): one for one in parameters if one["in"] == "path"
    }
    text: Json = {"in": "path", "schema": {"type": "string"}}
    return [
        declared.get(name, text) | {"name": name} for name in dict.fromkeys(path.names)
    ]


def _is_open(parameter: Json, configured: Set[tuple[str, str]]) -> bool:
    place, name = parameter["in"], parameter["name"].lower()
    if place == "path" or (place, name) in configured:
        return False
    return place != "header" or name not in _OWN_HEADERS


def _plain_fields(body: Body) -> list[str] | None:
    """The fields of a body that is an object of named fields and nothing more."""
    schema: Any = body.schema
    if body.kind in ("text", "bytes") or not _NOT_PLAIN.isdisjoint(schema):
        return None
    if types_of(without_null(schema)) != ["object"]:
        return None
    others = schema.get("additionalProperties")
    if isinstance(others, dict) or (others is None and "properties" not in schema):
        return None
    names = [*schema.get("properties", ()), *schema.get("required", ())]
    return list(dict.fromkeys(names))


class OtherPaths:
    """Keeps a path argument from selecting another operation of the API.

    With `id="export"`, `/users/{id}` is `/users/export`, which a server routes to the
    operation with that literal path. That one may be excluded, or need more scopes.
    `paths` are those of all the document's operations with the same method.
    """

    def __init__(self, operation: Operation, paths: list[str]) -> None:
        self._method = operation.method
        self._path = operation.bare_path
        self._paths = paths

    def check(self, target: str) -> None:
        """Raises `ArgumentError` if the escaped `target` is a more specific path's."""
        if not self._rivals:
            return
        segments = _segments(unquote(target.partition("?")[0]))
        for path, rival in self._rivals:
            if len(rival) == len(segments) and all(map(_fits, segments, rival)):
                raise ArgumentError(
                    f"These arguments give the path of another operation, "
                    f"{self._method} {path}."
                )

    @cached_property
    def _rivals(self) -> list[tuple[str, list[list[str]]]]:
        """The paths that a server prefers to ours. Only a tool that is called asks."""
        own = _literals(self._path)
        rank = _literal_lengths(own)
        return [
            (path, rival)
            for path in self._paths
            if _literal_lengths(rival := _literals(path)) > rank
            # Only up to our first placeholder, since its value may hold slashes.
            and all(
                _fits(ours[0], theirs)
                for ours, theirs in zip(
                    takewhile(lambda texts: len(texts) == 1, own), rival, strict=False
                )
            )
        ]


def _segments(path: str) -> list[str]:
    """Many servers ignore letter case and a final slash when they choose a route."""
    return path.strip("/").lower().split("/")


def _literals(path: str) -> list[list[str]]:
    """For each segment, the texts around its placeholders."""
    return [_ANY_PLACEHOLDER.split(segment) for segment in _segments(path)]


def _literal_lengths(segments: list[list[str]]) -> list[int]:
    return [sum(map(len, texts)) for texts in segments]


def _fits(segment: str, texts: list[str]) -> bool:
    if len(texts) == 1:
        return segment == texts[0]
    return fnmatchcase(segment, "?*".join(map(glob.escape, texts)))


class OperationRequest(Struct, frozen=True):
    target: str  # The path and the query, escaped.
    headers: dict[str, str]
    content: bytes | None

    def __repr__(self) -> str:
        return "<request>"  # It holds credentials.


class RequestWriter(Struct, frozen=True):
    """Writes the checked arguments of a call as its operation's HTTP request."""

    layout: Layout
    configured: Set[tuple[str, str]]
    other_paths: OtherPaths
    accept: str | None
    cookie: str | None  # The configured header, which others must not displace.

    def __repr__(self) -> str:
        return "<request writer>"

    def write(
        self,
        arguments: Json,
        credentials: list[Credential],
        caller_headers: Mapping[str, str],
    ) -> OperationRequest:
        """Raises `ArgumentError` for a value that would change more than its place."""
        in_path = {}
        headers = {}
        pairs: dict[str, list[str]] = {"query": [], "cookie": []}
        if self.accept is not None:
            headers["accept"] = self.accept
        if cookie := caller_headers.get("cookie", self.cookie):
            pairs["cookie"].append(cookie)

        for parameter in self.layout.parameters:
            value = arguments.get(parameter.argument)
            if parameter.place == "path":
                in_path[parameter.name] = parameter.in_path(value)
            elif value is None:
                continue
            elif parameter.place == "header":
                headers[parameter.name.lower()] = parameter.in_header(value)
            else:
                for name, text in self._pairs(parameter, value):
                    pairs[parameter.place].append(f"{escaped(name)}={text}")
        headers |= caller_headers
        for credential in credentials:
            name, secret = credential.name, credential.value
            if credential.place == "header":
                headers[name.lower()] = secret
            elif credential.place == "query":
                pairs["query"].append(f"{escaped(name)}={escaped(secret)}")
            else:
                pairs["cookie"].append(f"{name}={secret}")

        target = self.layout.path.fill(in_path)
        if in_path:
            self.other_paths.check(target)
        if pairs["query"]:
            target += self.layout.path.before_query + "&".join(pairs["query"])
        if pairs["cookie"]:
            headers["cookie"] = "; ".join(pairs["cookie"])
        body = self._body(arguments)
        if body is None:
            return OperationRequest(target, headers, None)
        content, headers["content-type"] = body
        return OperationRequest(target, headers, content)

    def _pairs(self, parameter: Parameter, value: object) -> list[Pair]:
        """An exploded object's keys must not name another parameter or a secret."""
        pairs = parameter.pairs(value)
        if not isinstance(value, dict):
            return pairs
        own = parameter.schema.get("properties", ())
        others = {
            other.name
            for other in self.layout.parameters
            if other.place == parameter.place and other is not parameter
        }
        for name, _ in pairs:
            is_configured = (parameter.place, name.lower()) in self.configured
            if is_configured or (name in others and name not in own):
                raise refusal(parameter.argument, f"must not have the key {name!r}")
        return pairs

    def _body(self, arguments: Json) -> tuple[bytes, str] | None:
        body, whole = self.layout.body, self.layout.whole
        if body is None:
            return None
        if whole is not None:
            if whole not in arguments:
                return None
            return body.write(arguments[whole], whole)
        fields = {
            name: arguments[argument]
            for argument, name in self.layout.fields.items()
            if argument in arguments
        }
        if fields or body.required:
            return body.write(fields, "body")
        return None
