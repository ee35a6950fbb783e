"""Builds a tool for each selected operation of a document."""

import os
import re
import warnings
from collections.abc import Collection, Mapping
from importlib.util import find_spec
from typing import Any
from urllib.parse import parse_qs

from msgspec import Struct

from arbormcp._declare.definitions import ResultWriter, Tool
from arbormcp._declare.options import scopes_of
from arbormcp._http.headers import checked
from arbormcp._http.media_types import is_json
from arbormcp._lifecycle.parts import Part
from arbormcp._support.tuning import collector_paused
from arbormcp._wire.errors import DefinitionError, missing_extra

from .credentials import Credentials, Secret
from .loading import open_source
from .naming import named_after_function, server_name, tool_names
from .operations import (
    Details,
    Operation,
    details_of,
    operations_in,
    upgrade_leftovers,
    upgrade_swagger,
)
from .parts import Unusable, object_at, text_at
from .references import References
from .request import RequestWriter, layout_of
from .responses import UNDOCUMENTED, DocumentedOutput
from .schema_graph import SchemaGraph
from .schema_views import OperationArguments
from .tools import Handler, OperationTool, annotations_of
from .upstreams import Upstreams, slashed_parameters

# Bytes for the nested levels of published schemas: of one tool, and of all together.
TOOL_BUDGET = 16 * 1024
DOCUMENT_BUDGET = 32 * 1024 * 1024

Scopes = Collection[str] | Mapping[str, Collection[str]]


class OpenAPIWarning(UserWarning):
    """A part of a document was left out, or is checked less than it says."""


class Options(Struct, frozen=True, kw_only=True):
    """The arguments of `Server.from_openapi`, which documents them."""

    base_url: str | None
    include: Collection[str]
    exclude: Collection[str]
    scopes: Scopes
    headers: Mapping[str, str]
    credentials: Mapping[str, Secret]
    names: Mapping[str, str]
    slashes: bool | Collection[str]
    output_schemas: bool
    allow_references: Collection[str | os.PathLike[str]]
    http_options: Mapping[str, Any]

    def __repr__(self) -> str:
        return "<options>"  # They hold credentials.


class Imported(Struct, frozen=True):
    """What a server needs to serve a document."""

    name: str
    title: str
    version: str
    tools: list[Tool]
    connections: Part
    warnings: list[str]


def import_tools(source: object, options: Options) -> Imported:
    """Warns of each operation that it skips. Raises `DefinitionError`."""
    if not (find_spec("jsonschema_rs") and find_spec("yaml")):
        raise DefinitionError(missing_extra("An OpenAPI document", "openapi"))
    with collector_paused():
        imported = _Importer(source, options).run()
    for message in imported.warnings:
        warnings.warn(message, OpenAPIWarning, stacklevel=3)
    return imported


class _Importer:
    """Lives only while the tools are built, so that the document can be freed."""

    def __init__(self, given: object, options: Options) -> None:
        self._warnings: list[str] = []
        self._options = options
        try:
            self._headers = checked(options.headers)
        except ValueError as error:
            raise DefinitionError(f"from_openapi: {error}") from None
        source = self._source = open_source(given, options.base_url, self._headers)
        self._references = References(
            source.document, source.address, _several(options.allow_references)
        )
        self._inputs = SchemaGraph(self._references)
        self._outputs = SchemaGraph(self._references, replies=True)
        places = _places(options, self._headers)
        self._credentials = Credentials(
            source.document,
            self._references,
            options.credentials,
            places,
            self._warnings.append,
        )
        self._upstreams = Upstreams(
            source.address,
            source.app,
            options.base_url,
            {**options.http_options, "headers": self._headers},
        )
        self._configured = self._credentials.places | places
        self._slashed = slashed_parameters(source.app)
        self._scopes: dict[Operation, frozenset[str]] = {}
        self._path_names: set[str] = set()

    def run(self) -> Imported:
        source, options = self._source, self._options
        operations = list(
            operations_in(source.document, self._references, self._warnings.append)
        )
        if source.app is not None:
            operations = list(map(named_after_function, operations))
        names = tool_names(operations, options.names)
        wanted = selected(names, _several(options.include), _several(options.exclude))
        self._scopes = required_scopes(names, options.scopes)
        tools = self._tools({operation: names[operation] for operation in wanted})
        if not tools:
            reason = "It has no paths."
            if self._warnings:
                reason = self._warnings[-1]
            raise DefinitionError(f"{source.label} gives no tool. {reason}")
        self._check_slashes()

        info = object_at(source.document, "info")
        title = text_at(info, "title") or "API"
        upstreams = self._upstreams
        connections = Part(f"The API {title!r}", lambda run: upstreams.open())
        version = text_at(info, "version") or "0.0.0"
        name = server_name(title)
        return Imported(name, title, version, tools, connections, self._warnings)

    def _tools(self, names: dict[Operation, str]) -> list[Tool]:
        tools = []
        for operation, name in names.items():
            budget = min(TOOL_BUDGET, DOCUMENT_BUDGET // len(names))
            subject = f"{name} ({operation.route!r})"
            try:
                tools.append(self._tool(operation, name, budget))
            except Unusable as error:
                self._warnings.append(f"Skipped {subject}: {error}.")
            except RecursionError:
                self._warnings.append(f"Skipped {subject}: it is nested too deeply.")
            for doubt in dict.fromkeys(self._inputs.doubts):
                self._warnings.append(f"Part of {subject} takes any value: {doubt}.")
            self._inputs.doubts.clear()
        return tools

    def _tool(self, operation: Operation, name: str, budget: int) -> Tool:
        details = self._details(operation)
        layout = layout_of(
            operation,
            details,
            self._inputs,
            configured=self._configured,
            takes_slashes=lambda parameter: self._takes_slashes(operation, parameter),
        )
        writer = RequestWriter(
            layout,
            self._credentials.choose(details.security),
            self._configured,
            accept=self._accept(details),
            cookie=self._headers.get("cookie"),
        )
        client = self._upstreams.client_for(details.servers)
        advice = self._credentials.advice(details.security)
        return OperationTool(
            name=name,
            route=operation.route,
            description=details.description,
            tags=operation.tags,
            scopes=self._scopes[operation],
            annotations=annotations_of(operation.method),
            function=Handler(operation.route, writer, client, advice),
            is_async=True,
            arguments=OperationArguments(layout.schema(), budget),
            output=self._output(details, budget),
        )

    def _details(self, operation: Operation) -> Details:
        document = self._source.document
        details = details_of(operation, document, self._references)
        declared = self._references.follow(operation.declared, "the operation")
        if self._source.is_swagger:
            upgrade_swagger(details, declared, document)
        else:
            upgrade_leftovers(details, declared, document)
        return details

    def _accept(self, details: Details) -> str | None:
        if "accept" in self._headers:
            return None
        types = [str(name).strip() for name in details.replies]
        types = [name for name in types if name.isascii() and name.isprintable()]
        if "application/json" in types:
            return "application/json"
        in_json = [name for name in types if is_json(name) and "*" not in name]
        return ", ".join(in_json[:1] or types) or "application/json, */*;q=0.8"

    def _output(self, details: Details, budget: int) -> ResultWriter:
        if not self._options.output_schemas:
            return UNDOCUMENTED
        for media_type in details.replies:
            written = object_at(details.replies, media_type).get("schema")
            if written and is_json(str(media_type)):
                try:
                    return DocumentedOutput(self._outputs.convert(written), budget)
                except Unusable as error:
                    self._warnings.append(f"An output schema was left out: {error}.")
        return UNDOCUMENTED

    def _takes_slashes(self, operation: Operation, parameter: str) -> bool:
        self._path_names.add(parameter)
        slashes = self._options.slashes
        if (operation.path, parameter) in self._slashed:
            return True
        if isinstance(slashes, bool):
            return slashes
        return parameter in _several(slashes)

    def _check_slashes(self) -> None:
        if isinstance(self._options.slashes, bool):
            return
        for name in _several(self._options.slashes):
            if name not in self._path_names:
                raise DefinitionError(
                    f"slashes has {name!r}, which is in the path of no operation."
                )


def _several(values: Any) -> list[Any]:
    """A lone string or path stands for a list of one."""
    if isinstance(values, str | os.PathLike):
        return [values]
    return list(values or ())


def _places(options: Options, headers: Mapping[str, str]) -> set[tuple[str, str]]:
    """Where the server's own settings go in each request."""
    places = {("header", name) for name in headers}
    for cookie in headers.get("cookie", "").split(";"):
        places.add(("cookie", cookie.partition("=")[0].strip().lower()))
    query = (options.base_url or "").partition("?")[2]
    for name in (*parse_qs(query), *(options.http_options.get("params") or ())):
        places.add(("query", name.lower()))
    return places


def selected(
    names: Mapping[Operation, str], include: Collection[str], exclude: Collection[str]
) -> list[Operation]:
    """Raises `DefinitionError` for a pattern that matches nothing, as a typo does."""
    wanted = set(names)
    if include:
        wanted = _matching(names, include, "include")
    wanted -= _matching(names, exclude, "exclude")
    if names and not wanted:
        raise DefinitionError("include and exclude leave no operation.")
    return [operation for operation in names if operation in wanted]


def required_scopes(
    names: Mapping[Operation, str], scopes: Scopes
) -> dict[Operation, frozenset[str]]:
    """For each operation, the scopes of every pattern that matches it."""
    if not isinstance(scopes, Mapping):
        return dict.fromkeys(names, scopes_of("from_openapi", scopes))
    required: dict[Operation, frozenset[str]] = dict.fromkeys(names, frozenset())
    for pattern, own in scopes.items():
        checked = scopes_of("from_openapi", own)
        for operation in _matching(names, [pattern], "scopes"):
            required[operation] |= checked
    return required


def _matching(
    names: Mapping[Operation, str], patterns: Collection[str], option: str
) -> set[Operation]:
    found = set()
    for pattern in patterns:
        text = " ".join(pattern.split())
        by_tag = text.lower().startswith("tag:")
        if by_tag:
            text = " ".join(text.partition(":")[2].replace(",", " ").split())
        expression = ".*".join(map(re.escape, text.split("*")))
        fits = re.compile(expression, re.IGNORECASE).fullmatch
        matches = [
            operation
            for operation, name in names.items()
            if any(map(fits, _labels(operation, name, by_tag)))
        ]
        if not matches:
            raise DefinitionError(
                f"{option} has {pattern!r}, which matches no operation. Write "
                "'tag:NAME', 'GET /path/*', or a tool's name, with * for any text."
            )
        found.update(matches)
    return found


def _labels(operation: Operation, name: str, by_tag: bool) -> Collection[str]:
    if by_tag:
        return operation.tags
    # A fragment or a fixed query only tells the operations of one path apart.
    bare = operation.path.partition("#")[0].partition("?")[0]
    written = name, operation.id, operation.route, operation.path
    return *written, f"{operation.method} {bare}", bare
