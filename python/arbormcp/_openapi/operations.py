"""Finds the operations of a document, and gives each in the form of OpenAPI 3."""

from collections.abc import Callable, Iterator
from typing import Any

from msgspec import Struct

from arbormcp._wire.messages import Json

from .parts import Unusable, flag_at, list_at, object_at, text_at
from .references import References

METHODS = ("get", "put", "post", "delete", "options", "head", "patch", "trace", "query")

_STYLES = {"ssv": "spaceDelimited", "tsv": "tabDelimited", "pipes": "pipeDelimited"}
_NOT_SCHEMA = ("name", "in", "required", "collectionFormat")
_FORM = "application/x-www-form-urlencoded"
_MULTIPART = "multipart/form-data"


class Operation(Struct, frozen=True, eq=False):
    """One method on one path, as the document has it."""

    method: str
    path: str
    id: str
    tags: frozenset[str]
    declared: Any
    shared: Json  # What the path declares for all its methods.

    @property
    def route(self) -> str:
        return f"{self.method} {self.path}"

    @property
    def bare_path(self) -> str:
        """Without the fragment or fixed query that tells a path's operations apart."""
        return self.path.partition("#")[0].partition("?")[0]


class Details(Struct):
    """An operation in the form of OpenAPI 3, with its own references followed."""

    description: str
    parameters: list[Json]
    body: Json
    replies: Json  # By media type, for success only.
    servers: list[Any]
    security: list[Any] | None


def operations_in(
    document: Json, references: References, warn: Callable[[str], None]
) -> Iterator[Operation]:
    """Every operation, in the document's order."""
    for path, item in object_at(document, "paths").items():
        if str(path).startswith("x-") or item is None:
            continue
        try:
            shared = references.follow(item, "the path")
        except Unusable as error:
            warn(f"Skipped the path {path!r}: {error}.")
            continue
        for key, declared in shared.items():
            if str(key).lower() in METHODS:
                yield _operation(key.upper(), str(path), declared, shared, references)


def _operation(
    method: str, path: str, declared: Any, shared: Json, references: References
) -> Operation:
    try:
        found = references.follow(declared, "the operation")
    except Unusable:  # `details_of` reports it, if the operation is wanted.
        found = {}
    # Without commas, which separate the patterns that select tools.
    words = [str(tag).replace(",", " ").split() for tag in list_at(found, "tags")]
    tags = frozenset(" ".join(tag) for tag in words if tag)
    id = text_at(found, "operationId")
    return Operation(method, path.strip(), id, tags, declared, shared)


def details_of(operation: Operation, document: Json, references: References) -> Details:
    """What it takes to call an operation. Raises `Unusable`."""
    declared = references.follow(operation.declared, "the operation")
    body = {}
    if declared.get("requestBody") is not None:
        body = references.follow(declared["requestBody"], "its request body")
    security = None
    for owner in (document, declared):
        if owner.get("security") is not None:
            security = list_at(owner, "security")
    return Details(
        description=_description(operation, declared),
        parameters=_parameters([operation.shared, declared], references),
        body=body,
        replies=_replies(declared, references),
        servers=list_at(declared, "servers")
        or list_at(operation.shared, "servers")
        or list_at(document, "servers"),
        security=security,
    )


def _description(operation: Operation, declared: Json) -> str:
    summary = text_at(declared, "summary")
    description = text_at(declared, "description")
    if not description.startswith(summary):
        description = f"{summary}\n\n{description}".strip()
    if not description:
        description = text_at(operation.shared, "summary") or operation.route
    if flag_at(declared, "deprecated"):
        return f"Deprecated. {description}"
    return description


def _parameters(owners: list[Json], references: References) -> list[Json]:
    """An operation's own parameter replaces the path's of the same name and place."""
    found = {}
    for owner in owners:
        if not isinstance(owner.get("parameters") or [], list | tuple):
            raise Unusable("its parameters are not a list")
        for entry in list_at(owner, "parameters"):
            parameter = references.follow(entry, "a parameter")
            if parameter.get("name") == "":  # An empty row, exported from Postman.
                continue
            name = parameter["name"] = text_at(parameter, "name")
            place = parameter["in"] = text_at(parameter, "in").lower()
            if not name and place != "body":
                raise Unusable("a parameter has no name")
            if place == "header":
                name = name.lower()
            found[place, name] = parameter
    return list(found.values())


def _replies(declared: Json, references: References) -> Json:
    replies: Json = {}
    for status, entry in object_at(declared, "responses").items():
        if not str(status).startswith("2"):
            continue
        try:
            response = references.follow(entry, "a response")
        except Unusable:  # A call needs no description of its reply.
            continue
        replies = object_at(response, "content") | replies
        if "schema" in response:  # Swagger 2.0
            replies.setdefault("application/json", {"schema": response["schema"]})
    return replies


def upgrade_swagger(details: Details, declared: Json, document: Json) -> None:
    """Rewrites Swagger 2.0 `details` as OpenAPI 3. `declared` is the operation."""
    _take_body(details, _inherited("consumes", declared, document))
    details.parameters = list(map(_upgraded, details.parameters))
    produces = _inherited("produces", declared, document)
    if produces:
        media = details.replies.get("application/json", {})
        details.replies = dict.fromkeys(produces, media)
    if not details.servers:
        details.servers = [{"url": _server(declared, document)}]


def upgrade_leftovers(details: Details, declared: Json, document: Json) -> None:
    """For OpenAPI 3, whose authors often keep Swagger's way with parameters."""
    if not details.body:
        _take_body(details, _inherited("consumes", declared, document))
    for at, parameter in enumerate(details.parameters):
        if "type" in parameter and not parameter.keys() & {"schema", "content"}:
            details.parameters[at] = parameter | {"schema": _schema(parameter)}
            if "collectionFormat" in parameter:
                details.parameters[at] |= _style(parameter)


def _take_body(details: Details, consumes: list[str]) -> None:
    """Makes a request body of the parameters that belong in one."""
    bodies = [one for one in details.parameters if one["in"] == "body"]
    fields = [one for one in details.parameters if one["in"] == "formdata"]
    details.parameters = [
        one for one in details.parameters if one["in"] not in ("body", "formdata")
    ]
    if fields:
        details.body = _form(fields, consumes)
    elif bodies:
        body = bodies[0]
        if len(bodies) > 1:  # Not allowed, but written for the fields of one object.
            schema = _object_of(bodies)
            body = {"required": bool(schema["required"]), "schema": schema}
        media = {"schema": body.get("schema", {})}
        content = dict.fromkeys(consumes or ["application/json"], media)
        details.body = body | {"content": content}


def _upgraded(parameter: Json) -> Json:
    return parameter | {"schema": _schema(parameter)} | _style(parameter)


def _inherited(key: str, declared: Json, document: Json) -> list[str]:
    values = list_at(declared, key) or list_at(document, key)
    return [str(value).strip() for value in values]


def _schema(parameter: Json) -> Json:
    if "type" not in parameter and isinstance(parameter.get("schema"), dict):
        return dict(parameter["schema"])
    return {key: value for key, value in parameter.items() if key not in _NOT_SCHEMA}


def _style(parameter: Json) -> Json:
    format = text_at(parameter, "collectionFormat")
    if format in _STYLES:
        return {"style": _STYLES[format], "explode": False}
    return {"explode": format == "multi"}


def _object_of(fields: list[Json]) -> Json:
    return {
        "type": "object",
        "properties": {field["name"]: _schema(field) for field in fields},
        "required": [field["name"] for field in fields if flag_at(field, "required")],
    }


def _form(fields: list[Json], consumes: list[str]) -> Json:
    schema = _object_of(fields)
    encoding = {field["name"]: _style(field) for field in fields}
    media_type = _FORM
    has_file = any(field.get("type") == "file" for field in fields)
    if has_file or (_MULTIPART in consumes and _FORM not in consumes):
        media_type = _MULTIPART
    content = {media_type: {"schema": schema, "encoding": encoding}}
    return {"required": bool(schema["required"]), "content": content}


def _server(declared: Json, document: Json) -> str:
    """Without a host or a scheme, the URL is relative to the document's own."""
    path = "/" + text_at(document, "basePath").lstrip("/")
    host = text_at(document, "host").rstrip("/")
    if not host:
        return path
    if "://" in host:
        return host + path
    schemes = _inherited("schemes", declared, document)
    for scheme in ("https", "http"):
        if scheme in schemes:
            return f"{scheme}://{host}{path}"
    return f"//{host}{path}"
