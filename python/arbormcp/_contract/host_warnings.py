"""What well-known hosts refuse or cut short, and what tools cost a model."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from arbormcp._declare.builders import PORTABLE_NAME
from arbormcp._jsonschema.walk import COMBINATIONS
from arbormcp._log.redaction import quote_secret_names
from arbormcp._support.text import plain_name, tokens_in

MAX_TOOLS = 128
WINDSURF_TOOLS = 100
CURSOR_NAME_LENGTH = 60
CLAUDE_CODE_TEXT_LENGTH = 2048

_PORTABLE_PARAMETER = re.compile(r"[A-Za-z0-9_.-]{1,64}")


def tokens(tool: dict[str, Any]) -> int:
    """An estimate: the UTF-8 bytes of its compact JSON, by four, rounded up."""
    return tokens_in(len(msgspec.json.encode(tool)))


def host_warnings(
    name: str, instructions: str, tools: list[dict[str, Any]]
) -> Iterator[str]:
    """A sentence for each thing that some host will not take. `name` is the host's."""
    if plain_name(name) != name:
        yield (
            f"Codex refuses the server name {name!r}. "
            f"Give it another in the host, as with --name {plain_name(name)}."
        )
    if len(instructions) > CLAUDE_CODE_TEXT_LENGTH:
        yield _cut("instructions", instructions)
    for tool in tools:
        for warning in (
            *_text_warnings(tool, name),
            *_schema_warnings(tool["inputSchema"]),
        ):
            yield quote_secret_names(f"tool {tool['name']!r}: ") + warning
    listed = sum(not tool.get("hidden") for tool in tools)
    if listed > WINDSURF_TOOLS:
        yield (
            f"Windsurf takes at most {WINDSURF_TOOLS} tools, and some other hosts "
            f"{MAX_TOOLS} tools; this server lists {listed}. Split the server."
        )


def _cut(what: str, text: str) -> str:
    return (
        f"Claude Code cuts {what} at {CLAUDE_CODE_TEXT_LENGTH:,} characters, "
        f"and here are {len(text):,}. Put what matters first."
    )


def _text_warnings(tool: dict[str, Any], server_name: str) -> Iterator[str]:
    if not PORTABLE_NAME.fullmatch(tool["name"]):
        yield "Some hosts refuse this name. Use 1 to 64 letters, digits, '_' and '-'."
    length = len(server_name) + len(tool["name"])
    if length >= CURSOR_NAME_LENGTH:
        yield (
            "Cursor needs the names of the server and the tool together to be under "
            f"{CURSOR_NAME_LENGTH} characters, and these have {length}. Shorten one."
        )
    description = tool.get("description")
    if not description:
        yield (
            "It has no description, which models choose by and some hosts require. "
            "Write a docstring."
        )
    elif len(description) > CLAUDE_CODE_TEXT_LENGTH:
        yield _cut("a description", description)


def _schema_warnings(schema: dict[str, Any]) -> Iterator[str]:
    if "properties" not in schema:
        yield (
            'Some hosts refuse an input schema without "properties". '
            "Add it, even if empty."
        )
    for keyword in COMBINATIONS:
        if keyword in schema:
            yield (
                f'Some hosts refuse "{keyword}" at the root of an input schema. '
                "Move it into a property."
            )
    for name, parameter in schema.get("properties", {}).items():
        if not _PORTABLE_PARAMETER.fullmatch(name):
            yield (
                f"Some hosts refuse the parameter name {name!r}. "
                "Use A-Z, a-z, 0-9, '_', '.' and '-'."
            )
        for feature in dict.fromkeys(_unportable(parameter)):
            yield f"Some hosts refuse {feature}, as in the parameter {name!r}."


def _unportable(schema: Any) -> Iterator[str]:
    if not isinstance(schema, dict):
        yield "true or false in place of a schema"
        return
    if "$ref" in schema:
        yield 'a "$ref" (which a recursive type needs)'
    if schema.get("type") == "array" and "items" not in schema:
        yield 'an array without "items"'
    members = [*schema.get("properties", {}).values()]
    for keyword in COMBINATIONS:
        members += schema.get(keyword, ())
    items = schema.get("items")
    if isinstance(items, list):  # a tuple, in older drafts
        members += items
    elif items:
        members.append(items)
    for member in members:
        yield from _unportable(member)
