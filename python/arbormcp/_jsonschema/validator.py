"""The one JSON Schema validator, on jsonschema-rs. It never fetches a `$ref`.

The library's verdict takes time linear in the value, but its error reports do not: it
builds every error before it gives the first, and explains each member of a union at
each level of a recursive one. So the schema is first rewritten to make a union fail
with one error, and only a small value is searched for more than its first violation.
"""

import re
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from functools import cached_property, lru_cache, partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import msgspec

from arbormcp._support.numbers import to_json

from .patterns import backtracks, is_read_alike, matcher
from .walk import (
    NAMED_SUBSCHEMAS,
    Path,
    Schema,
    equality_key,
    map_subschemas,
    subschemas,
)

# Of a value that is searched for all its violations. Each level counts double, since
# the members of a recursive `allOf` report the same children again.
MAX_SEARCHED_PARTS = 20_000
# For one text, against a pattern that backtracks and is not left to `matcher`.
MAX_BACKTRACKING_STEPS = 1_000_000

_UNIONS = ("anyOf", "oneOf")
_PYTHON_PATTERN = "x-arbormcp-python-pattern"
# These hold schemas, which would be too long to quote.
_UNQUOTED = (*_UNIONS, "not", "contains", "propertyNames", "unevaluatedItems")
_OLD_DRAFT = re.compile(r"draft-0[46]")  # These have no `if`.

# During one check, the equality key of each array that has one, by the array's id.
_array_keys: ContextVar[dict[int, Hashable]] = ContextVar("array_keys")


class InvalidSchema(Exception):
    """A schema that cannot be enforced. The text says why."""


class Violation(NamedTuple):
    """One rule that a value breaks. The message never repeats the value."""

    path: Path
    keyword: str
    message: str


def is_available() -> bool:
    """Whether the library is installed, as by the `jsonschema` or `openapi` extra."""
    return find_spec("jsonschema_rs") is not None


class Validator:
    """Checks JSON values against a schema, which is compiled on first use.

    Any method raises InvalidSchema if that fails. `format` is not enforced. A pattern
    that backtracks, or that the library cannot read, is left to `matcher` if the schema
    `is_trusted`. That may take a second for each text, but lets go of the GIL.
    """

    def __init__(self, schema: Schema, *, is_trusted: bool = True) -> None:
        self._schema = schema
        self._is_trusted = is_trusted

    def check_schema(self) -> None:
        """Compile the schema now."""
        self._compiled  # noqa: B018

    @cached_property
    def may_be_slow(self) -> bool:
        """Whether even a short value belongs on a thread."""
        return self._is_trusted and _has_backtracking(self._schema)

    def accepts(self, value: Any) -> bool:
        """Whether the value is valid."""
        return bool(_run(self._compiled.is_valid, value))

    def violations(
        self, value: Any, max_parts: int = MAX_SEARCHED_PARTS
    ) -> list[Violation]:
        """The rules that a value breaks: all of a small value's, else the first."""
        if self.accepts(value):
            return []
        try:
            errors = _run(partial(self._errors, max_parts), value)
        except ValueError:  # The library copies no part of over 255 levels.
            return [Violation((), "", "does not satisfy its schema")]
        return list(dict.fromkeys(map(_violation, errors)))

    def _errors(self, max_parts: int, value: Any) -> list[Any]:
        from jsonschema_rs import ValidationError

        if _is_small(value, max_parts):
            return list(self._compiled.iter_errors(value))
        try:
            self._compiled.validate(value)
        except ValidationError as error:
            return [error]
        return []

    @cached_property
    def _compiled(self) -> Any:
        from jsonschema_rs import ReferencingError, ValidationError, validator_for

        has_if = not _OLD_DRAFT.search(str(self._schema.get("$schema")))
        try:
            return validator_for(
                _rewritten(self._schema, has_if, self._is_trusted),
                offline=True,
                validate_formats=False,
                pattern_options=_pattern_options(),
                mask="it",  # or each error would spell out its whole value
                keywords={"uniqueItems": _UniqueItems, _PYTHON_PATTERN: _PythonPattern},
            )
        except ValidationError as error:
            raise InvalidSchema(_schema_fault(self._schema, error)) from None
        except (ReferencingError, ValueError, RecursionError, re.error) as error:
            raise InvalidSchema(f"the schema is invalid: {error}") from None


def _run(check: Callable[[Any], Any], value: Any) -> Any:
    token = _array_keys.set({})
    try:
        return check(value)
    except ValueError:
        # The library refuses a subclass of float, such as `Rounded`.
        _array_keys.set({})
        return check(msgspec.json.decode(to_json(value)))
    finally:
        _array_keys.reset(token)


def _is_small(value: Any, room: int) -> bool:
    level = [value]
    weight = 1
    while level:
        containers = [part for part in level if isinstance(part, dict | list)]
        room -= weight * sum(map(len, containers))
        if room < 0:
            return False
        level = []
        for part in containers:
            level += part.values() if isinstance(part, dict) else part
        weight *= 2
    return True


def _pattern_options() -> Any:
    """The engine's own syntax, in which `\\w` takes any letter, as in Python."""
    from jsonschema_rs import FancyRegexOptions

    return FancyRegexOptions(backtrack_limit=MAX_BACKTRACKING_STEPS, syntax="engine")


@lru_cache(maxsize=1024)
def is_native_pattern(pattern: str) -> bool:
    """Whether the library matches it, in bounded time, and as Python would."""
    from jsonschema_rs import validator_for

    try:
        validator_for({"pattern": pattern}, pattern_options=_pattern_options())
    except ValueError:
        return False
    return is_read_alike(pattern)


def _has_backtracking(schema: Schema) -> bool:
    pattern = schema.get("pattern")
    if isinstance(pattern, str) and backtracks(pattern):
        return True
    return any(_has_backtracking(part) for _, part in subschemas(schema, unknown=True))


def _rewritten(schema: Schema, has_if: bool, is_trusted: bool) -> Schema:
    """A copy that takes the same values, and whose errors are cheap to report."""
    rewrite = partial(_rewritten, has_if=has_if, is_trusted=is_trusted)
    copy = map_subschemas(schema, rewrite, unknown=True)
    # Annotations in 2020-12, which the library would enforce for draft 7.
    copy.pop("contentEncoding", None)
    copy.pop("contentMediaType", None)
    pattern = copy.get("pattern")
    if isinstance(pattern, str) and (
        not is_native_pattern(pattern) or (is_trusted and backtracks(pattern))
    ):
        copy[_PYTHON_PATTERN] = copy.pop("pattern")
    if not is_trusted:
        copy.pop(_PYTHON_PATTERN, None)
    if isinstance(copy.get("$ref"), str):
        copy["$ref"] = _moved_reference(copy["$ref"], has_if)

    others = copy.get("allOf", [])
    if isinstance(others, list) and copy.keys() & {"allOf", *_UNIONS}:
        copy["allOf"] = [*(_opaque(copy, word, has_if) for word in _UNIONS), *others]
    return copy


def _opaque(schema: Schema, keyword: str, has_if: bool) -> Schema:
    """Takes a union out of `schema`, and gives a rule that says only that it failed."""
    if keyword not in schema:
        return {}
    union = {keyword: schema.pop(keyword)}
    if has_if:  # Unlike `not`, it tells `unevaluatedProperties` what the members saw.
        return {"if": union, "else": {"not": {"$comment": keyword}}}
    return {"not": {"$comment": keyword, "not": union}}


def _moved_reference(reference: str, has_if: bool) -> str:
    """A `$ref` that follows its target to where `_rewritten` puts that."""
    address, mark, pointer = reference.partition("#")
    steps = pointer.split("/")
    moved = []
    keyword = ""  # the last step, unless that was a name or an index
    for step in steps:
        if keyword == "allOf" and step.isdecimal():
            moved.append(str(int(step) + len(_UNIONS)))
        elif step in _UNIONS and keyword not in NAMED_SUBSCHEMAS and len(steps) > 1:
            wrapper = "if" if has_if else "not/not"
            moved.append(f"allOf/{_UNIONS.index(step)}/{wrapper}/{step}")
        else:
            moved.append(step)
        keyword = "" if keyword in NAMED_SUBSCHEMAS else step
    return address + mark + "/".join(moved)


class _UniqueItems:
    """The library's own compares every pair of integers that round to one float."""

    def __init__(self, schema: Schema, is_wanted: Any, path: Any) -> None:
        self._is_wanted = is_wanted

    def validate(self, value: Any) -> None:
        if not (self._is_wanted and isinstance(value, list) and len(value) > 1):
            return
        keys: Any = equality_key(value, _array_keys.get())
        if len(set(keys)) < len(keys):
            raise ValueError(_quoted("uniqueItems", True))


class _PythonPattern:
    """A `pattern` that backtracks, or that only Python can read."""

    def __init__(self, schema: Schema, pattern: str, path: Any) -> None:
        self._pattern = pattern
        self._matches = matcher(pattern)

    def validate(self, value: Any) -> None:
        if isinstance(value, str) and not self._matches(value):
            raise ValueError(_quoted("pattern", self._pattern))


def _violation(error: Any) -> Violation:
    """Quotes the rule, since most of the library's own messages quote the value."""
    path = tuple(error.instance_path)
    keyword, rule = error.kind.name, error.kind.value
    details = error.kind.as_dict()
    if "message" in details and "keyword" in details:  # one of the two classes above
        return Violation(path, details["keyword"], details["message"])
    if keyword == "not" and isinstance(rule, dict) and rule.get("$comment") in _UNIONS:
        keyword = rule["$comment"]
    if keyword == "required":
        # It is also what `dependentRequired` reports, which repair does not know.
        keyword = str(error.schema_path[-1])
        message = f"{rule!r} is a required property"
        if keyword != "required":
            message += ", given the other keys"
    elif keyword in _UNQUOTED:
        message = f'does not satisfy the "{keyword}" of its schema'
    elif keyword in ("additionalProperties", "unevaluatedProperties"):
        message = f"has the unknown key {rule[0]!r}"
    elif keyword == "falseSchema":
        message = "is not allowed"
    elif keyword == "type" and len(rule) == 1:
        message = _quoted(keyword, rule[0])
    elif "error" in details:
        message = "takes too long to match with its pattern"
    else:
        message = _quoted(keyword, rule)
    return Violation(path, keyword, message)


def _quoted(keyword: str, rule: Any) -> str:
    encode = msgspec.json.Encoder(decimal_format="number").encode
    return f"does not satisfy {encode({keyword: rule}).decode()}"


def _schema_fault(schema: Schema, error: Any) -> str:
    """Why a schema was refused, by the paths of the schema as it was written."""
    from jsonschema_rs import ReferencingError, ValidationError, meta

    if "meta-schema" in error.message:
        return f"the dialect {schema.get('$schema')} is not supported. Use 2020-12."
    if error.kind.name == "$ref":
        return (
            f"a reference of the schema leads nowhere ({error.message}). "
            "Put its target under $defs."
        )
    try:
        meta.validate(schema)
    except ValidationError as original:
        error = original
    except ReferencingError:
        pass
    where = ".".join(map(str, ["$", *error.instance_path]))
    return f"the schema is invalid at {where}: {error.message}"
