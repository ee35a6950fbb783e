"""The keys of our own config file, as types.

They check a file, and they are its JSON Schema, in which editors show these docstrings.
Whatever has no meaning today is refused, so that a later release can give it one.
"""

import re
from functools import cache
from typing import Annotated, Any, Literal, TypeVar, cast

from msgspec import Meta, Struct, field
from msgspec.structs import fields

from arbormcp._schema.hints import Typed
from arbormcp._wire.errors import ArgumentError
from arbormcp._wire.listings import ToolAnnotations
from arbormcp._wire.messages import Schema

FORMAT = 1

Count = Annotated[int, Meta(ge=1)]
Seconds = Annotated[float, Meta(gt=0)]
Word = str | int | bool  # A child gets each as text.

# What someone who writes TOML or JSON calls each type.
_KINDS = {
    "string": "text, in quotes",
    "integer": "a whole number",
    "number": "a number",
    "boolean": "true or false",
    "array": "a list",
    "object": "a table of keys and values",
}

T = TypeVar("T")


class PluginEntry(Struct, frozen=True):
    """A plugin to load.

    Attributes:
        use: An installed plugin's name, `module:Class` or `file.py:Class`.
        config: Its settings.
    """

    use: str
    config: dict[str, Any] | None = None


class ListEntry(Struct, frozen=True):
    """A static list to serve."""

    id: str
    items: list[Any]
    title: str | None = None


class ToolTable(Struct, frozen=True, kw_only=True):
    """Options for the tools whose own names match a pattern.

    Attributes:
        name: A new name, after the server's prefix.
        description: What the model reads, in place of the server's text.
        scopes: What a caller needs, besides the server's scopes.
        confirm: Ask the user before each call. A text is the question.
        timeout: The seconds that a call may take.
        max_tokens: The budget of a result.
        task: Run a call as a task.
        once: Give a repeated call the result of the first, for this many seconds.
        aliases: Former names, which stay callable and are not listed.
        arguments: Fixed values. They leave the schema, and no caller can change them.
    """

    name: str | None = None
    title: str | None = None
    description: str | None = None
    annotations: ToolAnnotations | None = None
    scopes: list[str] | None = None
    tags: list[str] | None = None
    confirm: bool | str | None = None
    timeout: Seconds | None = None
    max_tokens: Count | None = None
    task: bool | Literal["required"] | None = None
    once: bool | Seconds | None = None
    aliases: list[str] | None = None
    arguments: dict[str, Any] | None = None


class Restart(Struct, frozen=True, kw_only=True):
    """The delays between attempts to reach a server, in seconds."""

    initial_delay: Annotated[float, Meta(ge=0)] = 0.25
    multiplier: Annotated[float, Meta(ge=1)] = 2.0
    max_delay: Annotated[float, Meta(ge=0)] = 30.0
    jitter: Annotated[float, Meta(ge=0, le=1)] = 0.25


class MountOptions(Struct, frozen=True, kw_only=True):
    """The options of `mount` and `Remote`, which an entry of a host's file has too.

    Attributes:
        include: Serve only the tools that match these patterns.
        exclude: Leave out the tools that match these patterns.
        scopes: What a caller needs for anything of this server.
        tools: Options for its tools, by name or pattern.
        contract: The file of approved definitions, from `arbormcp check --save`.
        prompts: Whether to serve its prompts.
        resources: Whether to serve its resources.
        required: Whether start-up and reloads wait for it, and fail without it.
        revision: The protocol revision to speak to it.
        concurrency: The most calls that are open at once on one connection.
        shared: Whether all callers use one connection.
        stateless: Whether it keeps nothing between calls, so workers may have copies.
        idle_timeout: The seconds after which an unused connection is closed.
        max_connections: The most connections that are open at once.
    """

    include: list[str] | None = None
    exclude: list[str] = []
    scopes: list[str] = []
    tools: dict[str, ToolTable] = {}
    contract: str | None = None
    prompts: bool = True
    resources: bool = True
    required: bool = False
    revision: str | None = None
    restart: Restart | None = None
    concurrency: Count | None = None
    shared: bool | None = None
    stateless: bool = False
    idle_timeout: Seconds | None = None
    max_connections: Count | None = None


# Those of `MountOptions` that are arguments of `Remote`.
REMOTE_OPTIONS = (
    *("required", "revision", "restart", "concurrency"),
    *("shared", "stateless", "idle_timeout", "max_connections"),
)


class OAuthTable(Struct, frozen=True, kw_only=True):
    """How to sign in to a server that does not register clients itself."""

    client_id: str | None = None
    client_secret: str | None = None
    issuer: str | None = None
    scopes: list[str] | None = None


class ServerTable(MountOptions, frozen=True, kw_only=True):
    """A server to mount. With no command, url or openapi, it adds to a host's entry.

    Attributes:
        command: The program of a stdio server. No shell runs it.
        cwd: Where it starts. By default, in this file's folder.
        env: Its variables. It inherits only PATH, HOME and the like.
        url: The address of an HTTP server.
        headers: Sent with every request to `url`, or to the API.
        auth: "caller", for each person's own sign-in; "oauth", for a sign-in in this
            machine's browser; or a variable that holds a bearer key.
        openapi: An OpenAPI document's path or URL, or a FastAPI app as `file.py:app`.
        base_url: Where the API's requests go, in place of the document's servers.
        credentials: The API's secrets, by security scheme.
        names: A tool's name, by operationId.
        slashes: The path parameters whose values may hold "/", or true for all.
        output_schemas: Whether to publish the documented replies.
        allow_references: Further folders and URL prefixes that `$ref` may reach.
        http_options: Arguments for the API's HTTP client, such as `timeout`.
        enabled: False leaves the server out.
    """

    command: str | None = None
    args: list[Word] = []
    cwd: str | None = None
    env: dict[str, Word] = {}
    url: str | None = None
    headers: dict[str, Word] = {}
    auth: str | None = None
    oauth: OAuthTable | None = None
    openapi: str | None = None
    base_url: str | None = None
    credentials: dict[str, str] = {}
    names: dict[str, str] = {}
    slashes: bool | list[str] = False
    output_schemas: bool = False
    allow_references: list[str] = []
    http_options: dict[str, Any] = {}
    enabled: bool = True


class KeyTable(Struct, frozen=True, kw_only=True):
    """An API key. Its name is its principal's id.

    Attributes:
        secrets: Any one of these is accepted as the bearer token.
        scopes: What it may use. With none, only what needs no scope.
        unrestricted: True passes every check of scopes.
        values: What `${caller:NAME}` gives for this key.
    """

    secrets: Annotated[list[str], Meta(min_length=1)]
    scopes: list[str] = []
    unrestricted: bool = False
    values: dict[str, Word] = {}


class File(Struct, frozen=True, kw_only=True):
    """An arbormcp config file.

    Attributes:
        format: The version of this layout.
        name: What clients know the server by.
        version: The server's own version.
        instructions: Tells the model how to use the server.
        tool_search: List a search for tools, in place of the tools themselves.
        env_file: A file of NAME=value lines, which come before the environment.
        servers_from: Hosts' files, such as mcp.json, whose servers are mounted too.
        servers: The servers to mount, by the prefix of their tools.
        keys: The API keys, by name.
    """

    schema: str | None = field(default=None, name="$schema")
    format: Literal[1] = 1
    name: str | None = None
    version: str = "0.0.0"
    instructions: str | None = None
    tool_search: bool = False
    env_file: str | None = None
    servers_from: list[str] = []
    servers: dict[str, ServerTable] = {}
    keys: dict[str, KeyTable] = {}
    plugins: list[PluginEntry] = []
    lists: list[ListEntry] = []


@cache
def _typed(kind: Any) -> Typed:
    return Typed(kind, "The layout")


def json_schema() -> Schema:
    """That of the whole file."""
    dialect = "http://json-schema.org/draft-07/schema#"  # What editors know best.
    return {"$schema": dialect, **_typed(File).schema}


def checked(kind: type[T], table: dict[str, Any], where: str = "") -> T:
    """The table as that type. Raises `ValueError`, with one line and no value."""
    try:
        value: T = _typed(cast(Any, kind)).convert(table)
    except ArgumentError as error:
        _, *faults = str(error).split("\n- ")
        sentences = (sentence(where + _with_fix(fault)) for fault in faults)
        raise ValueError(" ".join(sentences) or str(error)) from None
    _refuse_void_texts(table, value, where.removesuffix("."))
    return value


def _refuse_void_texts(given: Any, read: Any, where: str) -> None:
    """The types take these for a missing key. `prompts = "none"` would serve all."""
    if isinstance(given, str):
        is_void = given.strip().lower() in ("", "none", "null")
        if is_void and not isinstance(read, str | list):
            raise ValueError(f"{where}: Give it a value, or remove it for the default.")
    elif isinstance(given, dict):
        if isinstance(read, Struct):
            read = {one.encode_name: getattr(read, one.name) for one in fields(read)}
        for key in given.keys() & read.keys():
            _refuse_void_texts(given[key], read[key], f"{where}.{key}".lstrip("."))


def _with_fix(fault: str) -> str:
    """A fault of type, in words for whoever edits the file."""
    key, _, text = fault.rpartition(": ")
    is_missing = text.startswith("is required (")
    if not (is_missing or text.startswith("expected ")):
        return fault
    text = re.sub(r"expected |is required \(|\)$|, got [^;]*|;| or null", "", text)
    kind = ", or ".join(_KINDS.get(one, one) for one in text.split(" or "))
    if is_missing:
        return f"{key}: It is missing. Add it, as {kind}"
    if key in ("plugins", "lists"):
        kind += f". In TOML, begin each entry with [[{key}]]"
    return f"{key}: Make it {kind}"


def sentence(fault: str) -> str:
    return fault if fault.endswith("?") else f"{fault}."
