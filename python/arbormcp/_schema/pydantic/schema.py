"""Has pydantic write a type's JSON Schema, marked with what its shape must know."""

from collections.abc import Callable
from typing import Any

from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import SchemaSerializer, core_schema

from arbormcp._schema.added_keywords import restricts
from arbormcp._schema.encoding import plain
from arbormcp._schema.from_json_schema import (
    ADDED,
    BUILT_BY,
    EXACT,
    LENIENT,
    LOOKUP,
    OTHER_KEYS,
    STRICT,
    WHOLE,
)
from arbormcp._schema.other_injectors import refuse_markers
from arbormcp._schema.pydantic_dump import Dumper, Node, is_authors
from arbormcp._schema.scalars import DECIMAL_PATTERN, INTEGER_PATTERN
from arbormcp._schema.shapes import Finish
from arbormcp._wire.messages import Schema

_SCALARS = ("str", "int", "float", "bool")


class Generator(GenerateJsonSchema):
    """`by_alias` is the dumper's. `builder_of` gives what builds a union early."""

    def __init__(
        self, *, by_alias: bool | None, builder_of: Callable[[Node], Finish | None]
    ) -> None:
        super().__init__(by_alias=True)
        self.hooks: list[Finish] = []  # what the marks refer to, by number
        self.has_alias_paths = False
        self._writes_aliases = by_alias
        self._builder_of = builder_of
        self._configs: list[Node] = [{}]  # of the classes that enclose the current part
        self._in_bare_generic = False
        self._core_definitions: list[Any] = []

    @property
    def _reads(self) -> bool:
        return self.mode == "validation"

    def _marked(self, published: Schema, keyword: str) -> Schema:
        if self._reads:
            return published | {keyword: True}
        return published

    def _hooked(self, published: Schema, keyword: str, hook: Finish) -> Schema:
        self.hooks.append(hook)
        return published | {keyword: len(self.hooks) - 1}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def generate_inner(self, schema: Any) -> Schema:
        published = super().generate_inner(schema)
        added = schema.get("metadata", {}).get("pydantic_js_extra")
        if self._reads and isinstance(added, dict) and restricts(added):
            published = published | {ADDED: plain(added)}
        if self._reads and published and _takes_anything(schema):
            # `WithJsonSchema` and `SkipValidation` go round the methods below.
            return published | {LENIENT: True}
        if schema["type"] in _SCALARS and (self._configs[-1] | schema).get("strict"):
            published = self._marked(published, STRICT)
        serializer = schema.get("serialization", {})
        if self._reads or not _chooses_its_keys(serializer):
            return published
        if self._in_bare_generic and _writes_any(serializer):
            return published  # pydantic would write more than a type variable's bound.
        if "ref" in schema:  # Other uses of the class reach only its definition.
            self.resolve_ref_schema(published)[WHOLE] = True
            return published
        return published | {WHOLE: True}

    def ser_schema(self, schema: Any) -> Schema | None:
        # pydantic would promise the field's type, which the function need not return.
        if schema["type"] == "function-plain" and _is_untyped(schema):
            return {}
        return super().ser_schema(schema)

    def function_before_schema(self, schema: Any) -> Schema:
        return self._marked(super().function_before_schema(schema), LENIENT)

    def function_after_schema(self, schema: Any) -> Schema:
        published = super().function_after_schema(schema)
        inner = schema["schema"]
        if inner["type"] == "function-after" and not is_authors(_function(schema)):
            # A limit that follows the author's validator holds for what that returns.
            return self._converted(published, inner)
        return published

    def function_wrap_schema(self, schema: Any) -> Schema:
        return self._converted(super().function_wrap_schema(schema), schema)

    def function_plain_schema(self, schema: Any) -> Schema:
        return self._converted(super().function_plain_schema(schema), schema)

    def _converted(self, published: Schema, schema: Node) -> Schema:
        if is_authors(_function(schema)):
            return self._marked(published, LENIENT)
        return published

    def enum_schema(self, schema: Any) -> Schema:
        published = super().enum_schema(schema)
        cls = schema["cls"]
        if self._reads and cls._missing_.__module__ != "enum":
            return self._hooked(published, LOOKUP, lambda value: cls(value).value)
        return published

    def str_schema(self, schema: Any) -> Schema:
        published = super().str_schema(schema)
        settings = self._configs[-1] | schema
        strips = settings.get("strip_whitespace", settings.get("str_strip_whitespace"))
        may_shrink = strips and "maxLength" in published  # The stripped text counts.
        if may_shrink or settings.get("coerce_numbers_to_str"):
            return self._marked(published, LENIENT)
        return published

    def definitions_schema(self, schema: Any) -> Schema:
        self._core_definitions += schema["definitions"]
        return super().definitions_schema(schema)

    def default_schema(self, schema: Any) -> Schema:
        published = super().default_schema(schema)
        if _holds_fields(published.get("default")):
            # pydantic writes it by its own class, with all that a subclass adds.
            try:
                published["default"] = self._as_declared(schema)
            except (TypeError, ValueError):
                del published["default"]
        if schema.get("on_error", "raise") != "raise":  # as with `OnErrorOmit`
            return self._marked(published, LENIENT)
        return published

    def _as_declared(self, schema: Node) -> Any:
        declared = core_schema.definitions_schema(
            schema["schema"], self._core_definitions
        )
        dumper = Dumper(SchemaSerializer(declared), schema["schema"])
        return plain(dumper.dump(schema["default"]))

    def decimal_schema(self, schema: Any) -> Schema:
        published = super().decimal_schema(schema)
        for member in published.get("anyOf", ()):
            if member == {"type": "string"}:
                member["pattern"] = DECIMAL_PATTERN
            elif member.get("type") == "number":
                member[EXACT] = True
        return published

    def dict_schema(self, schema: Any) -> Schema:
        published = super().dict_schema(schema)
        if schema.get("keys_schema", {}).get("type") == "int":
            pattern = f"^{INTEGER_PATTERN}$"
            published["propertyNames"] = {"type": "string", "pattern": pattern}
        return published

    def union_schema(self, schema: Any) -> Schema:
        published = super().union_schema(schema)
        if not self._reads:
            return published
        build = self._builder_of(schema)
        if build is None:
            return published
        return self._hooked(published, BUILT_BY, build)

    def model_schema(self, schema: Any) -> Schema:
        return self._class(super().model_schema, schema)

    def dataclass_schema(self, schema: Any) -> Schema:
        return self._class(super().dataclass_schema, schema)

    def typed_dict_schema(self, schema: Any) -> Schema:
        generate = super().typed_dict_schema
        return self._class(lambda schema: self._fields(generate, schema), schema)

    def model_fields_schema(self, schema: Any) -> Schema:
        return self._fields(super().model_fields_schema, schema)

    def dataclass_args_schema(self, schema: Any) -> Schema:
        return self._fields(super().dataclass_args_schema, schema)

    def _class(self, generate: Callable[[Any], Schema], schema: Node) -> Schema:
        if self._reads:
            for info in getattr(schema.get("cls"), "__pydantic_fields__", {}).values():
                refuse_markers([info, info.default, *info.metadata], in_record=True)
        config = schema.get("config", {})
        self._configs.append(config)
        was_in_bare_generic = self._in_bare_generic
        self._in_bare_generic = _has_bound_variable(schema.get("cls"))
        try:
            published = generate(schema)
        finally:
            self._configs.pop()
            self._in_bare_generic = was_in_bare_generic
        if not self._reads:
            return published
        # A misspelt key is refused as anywhere else, unless the class sets `extra`.
        is_settled = LENIENT in published or config.get("extra_fields_behavior")
        if "properties" in published and not is_settled:
            published.setdefault("additionalProperties", False)
        return published

    def _fields(self, generate: Callable[[Any], Schema], schema: Node) -> Schema:
        """The properties under the names that this class's own settings give them."""
        config = self._configs[-1]
        if not self._reads:
            if not (self._writes_aliases or config.get("serialize_by_alias")):
                schema = _without(schema, "serialization_alias", "alias")
            return generate(schema)
        if config.get("validate_by_alias") is False:
            return generate(_without(schema, "validation_alias"))

        published = generate(schema)
        by_name = config.get("validate_by_name") or config.get("populate_by_name")
        for name, field in named_fields(schema).items():
            paths = _alias_paths(field.get("validation_alias", name))
            keys = [path[0] for path in paths if len(path) == 1]
            if len(keys) < len(paths):
                # No shape can follow a path, so pydantic alone reads this object.
                self.has_alias_paths = True
                published[LENIENT] = True
            if by_name and keys and name not in keys:
                keys.append(name)
            if len(keys) > 1:
                published.setdefault(OTHER_KEYS, {})[keys[0]] = keys[1:]
        return published


def named_fields(schema: Node) -> dict[str, Node]:
    """The fields of a model, a dataclass or a TypedDict."""
    fields = schema["fields"]
    if isinstance(fields, dict):
        return fields
    return {field["name"]: field for field in fields}


def _alias_paths(alias: Any) -> list[list[Any]]:
    if isinstance(alias, str):
        return [[alias]]
    if isinstance(alias[0], list):
        return list(alias)
    return [alias]


def _without(schema: Node, *keys: str) -> Node:
    """A copy whose fields lack those keys."""

    def stripped(field: Node) -> Node:
        return {key: value for key, value in field.items() if key not in keys}

    fields = {name: stripped(field) for name, field in named_fields(schema).items()}
    computed = [stripped(field) for field in schema.get("computed_fields", ())]
    copy = schema | {"fields": fields, "computed_fields": computed}
    if isinstance(schema["fields"], list):
        copy["fields"] = list(fields.values())
    return copy


def _holds_fields(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_holds_fields, value))
    return isinstance(value, dict) and bool(value)


def _takes_anything(schema: Node) -> bool:
    if "ref" in schema:
        return False  # Its mark belongs on its definition.
    if schema["type"] in ("function-before", "function-wrap", "function-plain"):
        return is_authors(_function(schema))
    return bool(schema["type"] == "any")


def _function(validator: Node) -> Any:
    """The function of a validator, under the partial that gives it a limit."""
    function = validator["function"]["function"]
    return getattr(function, "func", function)


def _has_bound_variable(cls: Any) -> bool:
    variables = getattr(cls, "__parameters__", ())
    return any(getattr(variable, "__bound__", None) for variable in variables)


def _is_untyped(serializer: Node) -> bool:
    return "return_schema" not in serializer and is_authors(serializer["function"])


def _chooses_its_keys(serializer: Node) -> bool:
    """`SerializeAsAny`, or a serializer that adds to what pydantic wrote."""
    if _writes_any(serializer):
        return True
    return serializer.get("type") == "function-wrap" and _is_untyped(serializer)


def _writes_any(serializer: Node) -> bool:
    """Before 2.12, pydantic says so through a function of its own."""
    if serializer.get("type") == "function-wrap":
        is_pydantics = not is_authors(serializer["function"])
        return is_pydantics and serializer.get("schema") == {"type": "any"}
    return serializer.get("type") == "any"
