"""Builds a tool for each selected operation of a document."""

import os
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any
from urllib.parse import parse_qs

from msgspec import Struct

from arbormcp._declare.definitions import ResultWriter, Tool
from arbormcp._declare.options import scopes_of
from arbormcp._http.headers import checked
from arbormcp._http.media_types import is_json
from arbormcp._lifecycle.parts import Part
from arbormcp._support.caller_values import CallerValues
from arbormcp._support.patterns import Pattern
from arbormcp._support.tuning import collector_paused
from arbormcp._wire.errors import DefinitionError
from arbormcp._wire.messages import Json

from .credentials import Credentials
from .loading import open_source, require_openapi_extra
from .naming import function_names, server_name, tool_names
from .operations import (
    Details,
    Operation,
    details_of,
    operations_in,
    upgrade_leftovers,
    upgrade_swagger,
)
from .parts import Unusable, list_at, object_at, text_at
from .references import References
from .request import OtherPaths, RequestWriter, layout_of
from .responses import UNDOCUMENTED, DocumentedOutput, is_stream
from .schema_graph import SchemaGraph
from .schema_views import OperationArguments
from .tools import OperationCaller, OperationTool, annotations_of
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
    headers: CallerValues
    credentials: CallerValues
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
    require_openapi_extra()
    with collector_paused():
        imported = _Importer(source, options).run()
    for message in imported.warnings:
        warnings.warn(message, OpenAPIWarning, stacklevel=3)
    return imported


class _Importer:
    """Builds the tools. It is dropped afterwards, so that the document is freed."""

    def __init__(self, given: object, options: Options) -> None:
        self._warnings: list[str] = []
        self._options = options
        try:
            self._headers, self._caller_headers = _split_headers(options.headers)
        except ValueError as error:
            raise DefinitionError(f"from_openapi: {error}") from None
        source = self._source = open_source(given, options.base_url, self._headers)
        self._references = References(
            source.document, source.address, _several(options.allow_references)
        )
        self._inputs = SchemaGraph(self._references)
        self._outputs = SchemaGraph(self._references, replies=True)
        self._title = text_at(object_at(source.document, "info"), "title") or "API"
        places = _places(options, self._headers)
        self._credentials = Credentials(
            source.document,
            self._references,
            self._title,
            options.credentials,
            # A function may give any header, and so stands for those of the schemes.
            places if isinstance(options.headers, Mapping) else None,
            self._warnings.append,
        )
        self._upstreams = Upstreams(
            self._title,
            source.address,
            source.app,
            options.base_url,
            {**options.http_options, "headers": self._headers},
        )
        self._configured = self._credentials.places | places
        self._slashed = slashed_parameters(source.app)
        self._scopes: dict[Operation, frozenset[str]] = {}
        self._path_names: set[str] = set()
        self._paths: dict[str, list[str]] = defaultdict(
            list
        )  # By method, served or not.

    def run(self) -> Imported:
        source, options = self._source, self._options
        operations = list(
            operations_in(source.document, self._references, self._warnings.append)
        )
        functions = function_names(operations, is_app=source.app is not None)
        selection = _Selection(
            tool_names(operations, functions, options.names), functions
        )
        served = selection.served(_several(options.include), _several(options.exclude))
        self._scopes = selection.scopes(options.scopes)
        for operation in operations:
            self._paths[operation.method].append(operation.bare_path)
        tools = self._tools(served)
        if not tools:
            reason = "It has no paths."
            if self._warnings:
                reason = self._warnings[-1]
            raise DefinitionError(f"{source.label} gives no tool. {reason}")
        self._check_slashes()

        title, upstreams = self._title, self._upstreams
        connections = Part(f"The API {title!r}", lambda run: upstreams.open())
        version = text_at(object_at(source.document, "info"), "version") or "0.0.0"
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
            self._configured,
            OtherPaths(operation, self._paths[operation.method]),
            accept=self._accept(details),
            cookie=self._headers.get("cookie"),
        )
        of_document = list_at(self._source.document, "servers")
        is_elsewhere = self._upstreams.is_elsewhere(details.servers, of_document)
        security = self._credentials.security_of(
            details.security, is_elsewhere=is_elsewhere
        )
        session = self._upstreams.session_for(details.servers, security.variables)
        caller = OperationCaller(
            operation.route,
            writer,
            session,
            security,
            self._caller_headers,
            not_found_advice=self._upstreams.path_advice(details.servers),
            may_stream=_may_stream(details.replies),
        )
        return OperationTool(
            name=name,
            route=operation.route,
            description=details.description,
            tags=operation.tags,
            scopes=self._scopes[operation],
            annotations=annotations_of(operation.method),
            function=caller,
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


def _may_stream(replies: Json) -> bool:
    """Whether a stream is documented, or no schema is, as for FastAPI's streams."""
    if any(is_stream(str(media_type)) for media_type in replies):
        return True
    return not any(
        object_at(replies, media_type).get("schema") for media_type in replies
    )


def _several(values: Any) -> list[Any]:
    """A lone string or path stands for a list of one."""
    if isinstance(values, str | os.PathLike):
        return [values]
    return list(values or ())


def _split_headers(given: CallerValues) -> tuple[dict[str, str], CallerValues]:
    """The headers that are the same for every caller, checked, and the others."""
    if not isinstance(given, Mapping):
        return {}, given
    functions = {name: value for name, value in given.items() if callable(value)}
    checked(dict.fromkeys(functions, ""))
    return checked(
        {name: given[name] for name in given if name not in functions}
    ), functions


def _places(options: Options, headers: Mapping[str, str]) -> set[tuple[str, str]]:
    """Where the server's own settings go in each request."""
    # Also those that a function fills, so that no argument stands in for its None.
    names = options.headers if isinstance(options.headers, Mapping) else ()
    places = {("header", name.strip().lower()) for name in names}
    for cookie in headers.get("cookie", "").split(";"):
        places.add(("cookie", cookie.partition("=")[0].strip().lower()))
    query = (options.base_url or "").partition("?")[2]
    for name in (*parse_qs(query), *(options.http_options.get("params") or ())):
        places.add(("query", name.lower()))
    return places


class _Selection:
    """Chooses operations by pattern: those to serve, and those that need scopes.

    Raises `DefinitionError` for a pattern that matches nothing, as a typo does.
    """

    def __init__(
        self, names: Mapping[Operation, str], functions: Mapping[Operation, str]
    ) -> None:
        self._names = names
        self._functions = functions

    def served(self, include: list[str], exclude: list[str]) -> dict[Operation, str]:
        """The operations that are left, with their tools' names."""
        wanted = self._matching(include, "include") if include else set(self._names)
        wanted -= self._matching(exclude, "exclude")
        if self._names and not wanted:
            raise DefinitionError("include and exclude leave no operation.")
        return {one: name for one, name in self._names.items() if one in wanted}

    def scopes(self, scopes: Scopes) -> dict[Operation, frozenset[str]]:
        """For each operation, the scopes of every pattern that matches it."""
        if not isinstance(scopes, Mapping):
            return dict.fromkeys(self._names, scopes_of("from_openapi", scopes))
        required = dict.fromkeys(self._names, frozenset[str]())
        for pattern, own in scopes.items():
            needed = scopes_of("from_openapi", own)
            for operation in self._matching([pattern], "scopes"):
                required[operation] |= needed
        return required

    def _matching(self, patterns: list[str], option: str) -> set[Operation]:
        found = set()
        for text in patterns:
            pattern = Pattern.parse(text)
            if pattern.by_tag:  # The tags of tools have spaces for commas.
                pattern = Pattern.parse(text.replace(",", " "))
            matches = [
                operation
                for operation in self._names
                if pattern.matches(self._labels(operation), operation.tags)
            ]
            if not matches:
                raise DefinitionError(
                    f"{option} has {text!r}, which matches no operation. Write "
                    "'tag:NAME', 'GET /path/*', or a tool's name, with * for any text."
                )
            found.update(matches)
        return found

    def _labels(self, operation: Operation) -> Iterator[str]:
        yield from {
            *(self._names[operation], self._functions.get(operation, operation.id)),
            *(operation.id, operation.route, operation.path),
            *(f"{operation.method} {operation.bare_path}", operation.bare_path),
        }
