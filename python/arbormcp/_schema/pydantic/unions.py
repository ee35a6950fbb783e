"""Keeps the cost of a recursive union of pydantic models linear.

pydantic has each member validate all of a value's children, which doubles the work at
every level. It passes an instance at once, though. So our shape builds each level as
soon as it has read it, with the builders made here.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from pydantic_core import SchemaValidator, core_schema

from arbormcp._schema.pydantic_dump import Node, nodes

from .schema import named_fields

Validate = Callable[[SchemaValidator, Any], Any]

_CLASSES = ("model", "dataclass")
_FIELDS = ("model-fields", "dataclass-args")
# The members that would not take an object anyway.
_NOT_OBJECTS = ("none", "bool", "int", "float", "str", "literal", "enum", "list")


class Unions:
    """The recursive unions of one core schema."""

    def __init__(self, schema: Node, validate: Validate) -> None:
        self._validate = validate
        self._definitions = {one["ref"]: one for one in schema.get("definitions", ())}
        # On an instance these would run again, once for each member of its parent.
        self._has_after_validators = any(
            node["type"] == "function-after" and node["schema"]["type"] in _CLASSES
            for node in nodes(schema)
        )

    def builder_of(self, union: Node) -> Callable[[Any], Any] | None:
        """What builds the union's objects, or None if it needs or can have none."""
        choices = [one[0] if type(one) is tuple else one for one in union["choices"]]
        if not any(choice.get("schema_ref") in self._recursive for choice in choices):
            return None
        members = [self._unwrapped(choice) for choice in choices]
        classes = [member for member in members if member["type"] not in _NOT_OBJECTS]
        if any(one["type"] not in _CLASSES or one.get("root_model") for one in classes):
            return None

        key, tagged = _tags(classes)
        validators = {tag: self._validator(member) for tag, member in tagged.items()}
        whole = None if self._has_after_validators else self._validator(union)

        def build(value: dict[str, Any]) -> Any:
            tag = value.get(key)
            validator = whole
            if isinstance(tag, str | int):
                validator = validators.get(tag, whole)
            if validator is None:
                return value
            return self._validate(validator, value)

        return build

    @cached_property
    def _recursive(self) -> set[str]:
        """The definitions that lead back to themselves."""
        uses = {
            ref: {node["schema_ref"] for node in nodes(one) if "schema_ref" in node}
            for ref, one in self._definitions.items()
        }
        recursive = set()
        for ref in uses:
            reached: set[str] = set()
            fresh = uses[ref]
            while fresh:
                reached |= fresh
                fresh = {used for one in fresh for used in uses.get(one, ())} - reached
            if ref in reached:
                recursive.add(ref)
        return recursive

    def _unwrapped(self, choice: Node) -> Node:
        """The class itself. Its after-validators run when its parent takes it."""
        while True:
            if choice["type"] == "definition-ref":
                choice = self._definitions[choice["schema_ref"]]
            elif choice["type"] == "function-after":
                choice = choice["schema"]
            else:
                return choice

    def _validator(self, schema: Node) -> SchemaValidator:
        root: Any = {key: value for key, value in schema.items() if key != "ref"}
        definitions: Any = list(self._definitions.values())
        return SchemaValidator(core_schema.definitions_schema(root, definitions))


def _tags(classes: list[Node]) -> tuple[str, dict[Any, Node]]:
    """A key whose Literal tells the classes apart, and the class for each value."""
    literals = [_literals(member) for member in classes]
    for key in literals[0] if literals else ():
        if not all(key in one for one in literals):
            continue
        pairs = [
            (getattr(value, "value", value), member)
            for member, one in zip(classes, literals, strict=True)
            for value in one[key]
        ]
        if len(dict(pairs)) == len(pairs):
            return key, dict(pairs)
    return "", {}


def _literals(member: Node) -> dict[str, list[Any]]:
    """The values of each Literal field, by its key."""
    if member["schema"]["type"] not in _FIELDS:
        return {}
    found = {}
    for name, field in named_fields(member["schema"]).items():
        schema = field["schema"]
        if schema["type"] == "default":
            schema = schema["schema"]
        key = field.get("validation_alias", name)
        if schema["type"] == "literal" and isinstance(key, str):
            found[key] = schema["expected"]
    return found
