"""Rewrites what Swagger 2.0 says of an operation in the form of OpenAPI 3."""

from .operations import Details
from .parts import Json, flag_at, list_at, text_at

_STYLES = {"ssv": "spaceDelimited", "tsv": "tabDelimited", "pipes": "pipeDelimited"}
_NOT_SCHEMA = ("name", "in", "required", "collectionFormat")
_FORM = "application/x-www-form-urlencoded"
_MULTIPART = "multipart/form-data"


def upgrade(details: Details, declared: Json, document: Json) -> None:
    """Changes `details` in place. `declared` is the operation as written."""
    consumes = _inherited("consumes", declared, document)
    parameters = []
    fields = []
    for parameter in details.parameters:
        if parameter["in"] == "body":
            media = {"schema": parameter.get("schema", {})}
            content = dict.fromkeys(consumes or ["application/json"], media)
            details.body = parameter | {"content": content}
        elif parameter["in"] == "formdata":
            fields.append(parameter)
        else:
            schema = {"schema": _schema(parameter)}
            parameters.append(parameter | schema | _style(parameter))
    details.parameters = parameters
    if fields:
        details.body = _form(fields, consumes)

    produces = _inherited("produces", declared, document)
    if produces:
        media = details.replies.get("application/json", {})
        details.replies = dict.fromkeys(produces, media)
    if not details.servers:
        details.servers = [{"url": _server(declared, document)}]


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


def _form(fields: list[Json], consumes: list[str]) -> Json:
    required = [field["name"] for field in fields if flag_at(field, "required")]
    schema = {
        "type": "object",
        "properties": {field["name"]: _schema(field) for field in fields},
        "required": required,
    }
    encoding = {field["name"]: _style(field) for field in fields}
    media_type = _FORM
    has_file = any(field.get("type") == "file" for field in fields)
    if has_file or (_MULTIPART in consumes and _FORM not in consumes):
        media_type = _MULTIPART
    content = {media_type: {"schema": schema, "encoding": encoding}}
    return {"required": bool(required), "content": content}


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
