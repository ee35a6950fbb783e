"""Calls tools with generated arguments, and has openapi-core judge each request.

For every operation of some documents, which takes minutes for the larger ones:

    python -m tests.openapi.validation github.json stripe.json
"""

import json
import random
import sys
from collections import Counter
from http.cookies import SimpleCookie
from urllib.parse import parse_qsl, unquote

import anyio
import yaml
from jsonschema import Draft202012Validator
from openapi_core import Config, OpenAPI
from openapi_core.datatypes import RequestParameters
from openapi_core.validation.request.exceptions import SecurityValidationError
from werkzeug.datastructures import Headers, ImmutableMultiDict

from arbormcp import Server
from arbormcp.testing import Client
from tests.openapi import corpus
from tests.openapi.support import mock_api

FORMATS = {
    "date-time": "2024-02-29T12:30:00Z",
    "date": "2024-02-29",
    "time": "12:30:00Z",
    "duration": "P1D",
    "uuid": "123e4567-e89b-12d3-a456-426614174000",
    "email": "ann@example.com",
    "uri": "https://example.com/a?b=c",
    "byte": "aGVsbG8=",
    "ipv4": "192.0.2.1",
    "hostname": "example.com",
}
CONFIG = Config(
    spec_validator_cls=None,
    extra_media_type_deserializers={
        "*/*": json.loads,
        "application/json-patch+json": json.loads,
        "application/merge-patch+json": json.loads,
    },
)
WORDS = ["oak", "007", "two words", "a&b=c", "50%", "x+y", "#1?", "café"]


def generate(schema, chance, words, depth=0):
    """A value that is likely to fit. Patterns are left to luck."""
    members = schema.get("anyOf") or schema.get("oneOf")
    if members:
        member = chance.choice(members)
        properties = schema.get("properties", {}) | member.get("properties", {})
        required = [*schema.get("required", ()), *member.get("required", ())]
        rest = {key: schema[key] for key in schema.keys() - {"anyOf", "oneOf"}}
        merged = rest | member | {"properties": properties, "required": required}
        return generate(merged, chance, words, depth)
    if "enum" in schema:
        return chance.choice(schema["enum"])
    kind = schema.get("type", "object" if schema.get("required") else "string")
    if isinstance(kind, list):
        kind = chance.choice(kind)
    if kind == "object":
        return _object(schema, chance, words, depth)
    if kind == "array":
        count = max(schema.get("minItems", 0), chance.randint(1, 2))
        count = min(count, schema.get("maxItems", count))
        return [generate(schema["items"], chance, words, depth) for _ in range(count)]
    if kind in ("integer", "number"):
        low = int(schema.get("minimum", schema.get("exclusiveMinimum", 0) + 1))
        return min(chance.randint(low, low + 50), schema.get("maximum", low + 50))
    if kind == "string":
        text = chance.choice(words).ljust(schema.get("minLength", 0), "a")
        return FORMATS.get(schema.get("format"), text[: schema.get("maxLength")])
    return {"boolean": chance.random() < 0.5, "null": None}[kind]


def _object(schema, chance, words, depth):
    properties = schema.get("properties", {})
    if "base64" in properties:
        return {"filename": "note.txt", "base64": "aGVsbG8="}
    names = list(schema.get("required", ()))
    names += [name for name in properties if chance.random() < 0.6 / (depth + 1)]
    return {
        name: generate(properties.get(name, {}), chance, words, depth + 1)
        for name in names or list(properties)[:1]
    }


class Request:
    """A received request as openapi-core takes it."""

    def __init__(self, received, host_url):
        path, _, query = received.target.partition("?")
        cookies = SimpleCookie(received.headers.get("cookie", ""))
        self.host_url = host_url
        self.path = unquote(path)
        self.method = received.method.lower()
        self.body = received.body or None
        self.content_type = received.headers.get("content-type", "")
        self.parameters = RequestParameters(
            query=ImmutableMultiDict(parse_qsl(query, keep_blank_values=True)),
            header=Headers(received.headers.items()),
            cookie=ImmutableMultiDict(
                {name: unquote(cookie.value) for name, cookie in cookies.items()}
            ),
        )


def faults_of(document, route, received, url):
    """Judged against a document with this operation alone, which must also match."""
    method, path = route.lower().partition(" ")[0], route.partition(" ")[2]
    item = document["paths"][path]
    operation = item[method] | {"security": [], "servers": [{"url": url}]}
    item = {"parameters": item.get("parameters", []), method: operation}
    # The validator takes `{id}` under the matrix style only as `{;id}`.
    for parameter in operation.get("parameters", ()):
        if parameter.get("style") == "matrix":
            name, star = parameter["name"], "*" * parameter.get("explode", False)
            path = path.replace(f"{{{name}}}", f"{{;{name}{star}}}")
    alone = document | {"paths": {path.partition("#")[0]: item}}
    judge = OpenAPI.from_dict(alone, config=CONFIG)
    errors = judge.iter_request_errors(Request(received, url))
    return [
        _worded(error)
        for error in errors
        if not isinstance(error, SecurityValidationError)
    ]


def _worded(error):
    found = getattr(error.__cause__, "schema_errors", ())
    reasons = [f"{one.json_path}: {one.message[-120:]}" for one in found]
    return "; ".join(reasons) or f"{error} {error.__cause__}"[:200]


async def survey(api, document, *, sample=None, seed=1):
    """Counts outcomes, and gives each invalid request with its faults."""
    chance = random.Random(seed)
    headers = {"Authorization": "Bearer for-the-mock"}
    server = Server.from_openapi(document, base_url=api.url, headers=headers)
    document = _with_paths_aside(document)
    routes = {name: tool.route for name, tool in server._node.registry.tools.items()}
    counts, invalid = Counter(), {}
    async with Client(server) as client:
        tools = await client.list_tools()
        for tool in chance.sample(tools, min(sample or len(tools), len(tools))):
            received = await _call(api, client, tool, chance)
            if received is None:
                counts["no arguments found"] += 1
                continue
            try:
                faults = faults_of(document, routes[tool.name], received, api.url)
            except Exception as error:
                faults = [f"the validator failed: {error!r}"[:300]]
            counts["invalid" if faults else "valid"] += 1
            if faults:
                invalid[tool.name] = faults, received.target, received.body[:200]
    return counts, invalid


def _with_paths_aside(document):
    """So that references into other paths hold when one operation is left."""
    text = json.dumps(document).replace('"#/paths/', '"#/x-paths/')
    document = json.loads(text)
    return document | {"x-paths": document["paths"]}


async def _call(api, client, tool, chance):
    validator = Draft202012Validator(tool.input_schema)
    for attempt in range(20):
        # A header takes ASCII alone.
        words = WORDS[: -1 if attempt else None]
        arguments = generate(tool.input_schema, chance, words)
        if validator.is_valid(arguments):
            result = await client.call_tool(tool.name, arguments)
            if not result.is_error:
                return api.requests[-1]
            assert result.text.startswith("Invalid arguments"), result.text
    return None


def read(name):
    text = (corpus.FOLDER / name).read_bytes()
    if name.endswith(".yaml"):
        return json.loads(json.dumps(yaml.safe_load(text), default=str))
    return json.loads(text)


async def main(names):
    corpus.fetch()
    with mock_api() as api:
        for name in names:
            counts, invalid = await survey(api, read(name), sample=1300)
            for tool, details in invalid.items():
                print(" ", tool, *details)
            print(name, dict(counts), flush=True)


if __name__ == "__main__":
    anyio.run(main, sys.argv[1:])
