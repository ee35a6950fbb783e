"""A call's arguments as they may be written down: redacted, and what repair changed."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import msgspec

from arbormcp._declare.definitions import Tool
from arbormcp._declare.fixed_arguments import folded
from arbormcp._jsonschema.pointer import is_local, resolve
from arbormcp._jsonschema.walk import COMBINATIONS, subschemas
from arbormcp._log.redaction import redact
from arbormcp._wire.messages import Json, Schema

REDACTED = "[REDACTED]"
# Each is cut by itself, so that a long one cannot push the others out of the record.
MAX_ARGUMENT_BYTES = 4096
MAX_ARGUMENTS = 64

_decode = msgspec.json.Decoder(float_hook=float).decode  # It takes 1e999 too.


def decoded(raw: bytes | msgspec.Raw) -> Any:
    """JSON as plain data or, if it has no such form, as text."""
    try:
        return _decode(raw)
    except (ValueError, RecursionError, msgspec.DecodeError):
        return bytes(raw).decode(errors="replace")


def without_secrets(arguments: Any, schema: Schema | None) -> Any:
    """Masks what the log would, and what the schema marks, as for a `SecretStr`."""
    if isinstance(inside := _unquoted(arguments), dict):
        arguments = inside
    if schema is not None and _may_mark_passwords(schema):
        try:
            arguments = _Masker(schema).masked(arguments, [schema])
        except RecursionError:  # Text can spell JSON that is deeper than a frame.
            return REDACTED
    return redact(arguments)


def call_without_secrets(
    name: object, arguments: Any, tools: Mapping[str, Tool]
) -> Any:
    """The same for a call whose tool has not been looked up, or is hidden."""
    tool = tools.get(str(name))
    masked = without_secrets(arguments, tool.arguments.schema if tool else None)
    if tool is None and isinstance(masked, dict) and "arguments" in masked:
        # A tool search's own tool, which calls the one that it names.
        inner = masked.get("name"), masked["arguments"]
        masked["arguments"] = call_without_secrets(*inner, tools)
    return masked


def shortened(arguments: Any) -> Any:
    """At most `MAX_ARGUMENTS` values of `MAX_ARGUMENT_BYTES` each."""
    if not isinstance(arguments, dict):
        return _short(arguments)
    kept = list(arguments.items())[:MAX_ARGUMENTS]
    short = {_short(name): _short(value) for name, value in kept}
    if len(arguments) > MAX_ARGUMENTS:
        short["…"] = f"[{len(arguments) - MAX_ARGUMENTS} more]"
    return short


def _short(value: Any) -> Any:
    text = value.encode() if isinstance(value, str) else msgspec.json.encode(value)
    if len(text) <= MAX_ARGUMENT_BYTES:
        return value
    start = text[:MAX_ARGUMENT_BYTES].decode(errors="ignore")
    return f"{start} [{len(text) - MAX_ARGUMENT_BYTES} bytes cut]"


def _unquoted(value: Any) -> Any:
    """The object or array that a text spells, as repair reads it. Else None."""
    if isinstance(value, str) and (text := value.strip()).startswith(("{", "[")):
        inside = decoded(text.encode())
        return None if isinstance(inside, str) else inside
    return None


class _Masker:
    """Masks the values that one schema marks as passwords.

    A call that is refused is recorded too. So a secret is also found where a model has
    misplaced it: without its array, in a wrapper, or with its name spelt another way.
    """

    def __init__(self, root: Schema) -> None:
        self._root = root

    def masked(self, value: Any, candidates: list[Any]) -> Any:
        """`candidates` are the schemas that may describe `value`."""
        schemas = _alternatives(candidates, self._root)
        if not (schemas or self._secret_names):
            return value
        if any(map(_is_password, schemas)):
            return REDACTED
        if (inside := _unquoted(value)) is not None:
            masked = self.masked(inside, schemas)
            return value if masked == inside else msgspec.json.encode(masked).decode()
        items = _items(schemas)
        if isinstance(value, list):
            return [self.masked(item, items) for item in value]
        if isinstance(value, dict):
            return {
                name: self._masked_member(name, item, schemas)
                for name, item in value.items()
            }
        return REDACTED if items and self._holds_password(items) else value

    def _masked_member(self, name: str, value: Any, schemas: list[Schema]) -> Any:
        members = [_member(one, name) for one in schemas]
        is_described = any(isinstance(one, dict) and one for one in members)
        if not is_described and folded(name) in self._secret_names:
            return REDACTED
        return self.masked(value, members)

    def _holds_password(self, candidates: list[Any]) -> bool:
        """Whether one of them is a password, or an array of passwords."""
        schemas = _alternatives(candidates, self._root)
        return any(
            map(_is_password, schemas + _alternatives(_items(schemas), self._root))
        )

    @cached_property
    def _secret_names(self) -> set[str]:
        """The names of the secret properties, at any depth of the schema."""
        names: set[str] = set()
        seen, waiting = {id(self._root)}, [self._root]
        while waiting:
            for (keyword, *steps), part in subschemas(waiting.pop()):
                if keyword == "properties" and self._holds_password([part]):
                    names.add(folded(str(steps[0])))
                if id(part) not in seen:
                    seen.add(id(part))
                    waiting.append(part)
        return names


def _may_mark_passwords(schema: Schema) -> bool:
    """Few do, and this saves the walk through the arguments for all the others."""
    return b'"format":"password"' in msgspec.json.encode(schema)


def _is_password(schema: Schema) -> bool:
    return schema.get("format") == "password"


def _items(schemas: list[Schema]) -> list[Any]:
    items = [one["items"] for one in schemas if "items" in one]
    for one in schemas:
        items += one.get("prefixItems") or ()
    return items


def _member(schema: Schema, name: str) -> Any:
    properties = schema.get("properties")
    if isinstance(properties, dict) and name in properties:
        return properties[name]
    return schema.get("additionalProperties")


def _alternatives(candidates: list[Any], root: Schema) -> list[Schema]:
    """The schemas, with all that they refer to or combine."""
    found: dict[int, Schema] = {}
    waiting = list(candidates)
    while waiting:
        schema = waiting.pop()
        if not isinstance(schema, dict) or id(schema) in found:
            continue
        found[id(schema)] = schema
        for keyword in COMBINATIONS:
            if isinstance(schema.get(keyword), list):
                waiting += schema[keyword]
        reference = schema.get("$ref")
        if isinstance(reference, str) and is_local(reference):
            try:
                waiting.append(resolve(root, reference))
            except LookupError:
                continue
    return list(found.values())


def repairs(sent: Any, used: dict[str, Any], schema: Schema) -> list[Json]:
    """Each value that the handler gets otherwise than it was sent, redacted."""
    found: list[Json] = []
    if isinstance(sent, str):
        found.append({"argument": "", "sent": "text", "used": "an object"})
    before = without_secrets(sent, schema)
    plain = msgspec.to_builtins(used, enc_hook=_plain, str_keys=True)
    after = without_secrets(msgspec.json.decode(msgspec.json.encode(plain)), schema)
    if isinstance(before, dict):
        found += _differences(before, after, "")
    return found


def _plain(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True)
    return str(value)


def _differences(sent: Any, used: Any, path: str) -> Iterator[Json]:
    if isinstance(sent, dict) and isinstance(used, dict):
        for name, value in sent.items():
            inner = f"{path}.{name}" if path else name
            if name in used:
                yield from _differences(value, used[name], inner)
            else:
                yield {"argument": inner, "sent": value}
    elif isinstance(sent, list) and isinstance(used, list) and len(sent) == len(used):
        for index, pair in enumerate(zip(sent, used, strict=True)):
            yield from _differences(*pair, f"{path}[{index}]")
    elif sent != used or isinstance(sent, bool) != isinstance(used, bool):
        yield {"argument": path, "sent": sent, "used": used}
