"""Rewrites what Swagger 2.0 says of an operation in the form of OpenAPI 3."""

from .operations import Details
from .parts import Json, flag_at, list_at, text_at

_STYLES = {"ssv": "spaceDelimited", "tsv": "tabDelimited", "pipes": "pipeDelimited"}
_NOT_SCHEMA = ("name", "in", "required", "collectionFormat")
_FORM = "application/x-www-form-urlencoded"
_MULTIPART = "multipart/form-data"


def upgrade(details: Details, declared: Json, document: Json) -> None:
    """Changes `details` in place. `declared` is the operation as written."""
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
