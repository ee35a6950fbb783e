"""Whether a changed schema breaks callers, judged against a real validator."""

import copy
import random

import pytest
from jsonschema import Draft7Validator, Draft202012Validator

from arbormcp._contract.schema_changes import schema_changes

DRAFT_7 = "http://json-schema.org/draft-07/schema#"
NAMES = ["a", "b", "ab"]
SCALARS = [None, True, False, -1, 0, 1, 1.0, 2, 3, 4, 6, 0.5, 2.5, "", "a", "b", "abc"]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]


class Maker:
    """Schemas, edits and values from so few parts that they often meet."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.is_old = seed % 5 == 0

    def some(self, options, most=3):
        return self.random.sample(options, self.random.randint(1, most))

    def value(self, depth=2):
        roll = self.random.random()
        if depth == 0 or roll < 0.55:
            return self.random.choice(SCALARS)
        if roll < 0.75:
            return [self.value(depth - 1) for _ in range(self.random.randrange(4))]
        names = self.random.sample([*NAMES, "z"], self.random.randrange(4))
        return {name: self.value(depth - 1) for name in names}

    def keyword(self, depth):
        choose = self.random.choice

        def inner():
            return self.schema(depth - 1)

        def below():
            """References only here, since a loop must descend into the value."""
            if self.random.random() < 0.15:
                return {"$ref": "#/$defs/T", **choose([{}, {"maxLength": 1}])}
            return inner()

        def members():
            return [inner() for _ in range(self.random.randint(1, 3))]

        bounds = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]
        size = choose(["min", "max"]) + choose(["Length", "Items", "Properties"])
        makers = [
            lambda: {"type": choose(TYPES)},
            lambda: {"type": self.some(TYPES)},
            lambda: {"enum": [self.value(1) for _ in range(3)]},
            lambda: {"const": self.value(1)},
            lambda: {choose(bounds): choose([0, 1, 2, 2.5, 3])},
            lambda: {size: self.random.randrange(3)},
            lambda: {"multipleOf": choose([1, 2, 3, 6, 0.5])},
            lambda: {"pattern": choose(["^a", "b"])},
            lambda: {"uniqueItems": choose([True, False])},
            lambda: {"required": self.some(NAMES, 2)},
            lambda: {choose(["dependentRequired", "dependencies"]): {"a": ["b"]}},
            lambda: {"additionalProperties": False},
        ]
        if depth > 0:
            rare = ["not", "if", "then", "else", "unevaluatedProperties"]
            makers += [
                lambda: {"properties": {one: below() for one in self.some(NAMES)}},
                lambda: {"properties": {one: below() for one in self.some(NAMES)}},
                lambda: {"additionalProperties": below()},
                lambda: {"patternProperties": {choose(["^a", "b$"]): below()}},
                lambda: {choose(["items", "contains", "propertyNames"]): below()},
                lambda: {choose(["prefixItems", "anyOf", "oneOf"]): members()},
                lambda: {choose(["allOf", "anyOf", "oneOf"]): members()},
                lambda: {choose(rare): inner()},
            ]
        return choose(makers)()

    def schema(self, depth):
        if self.random.random() < 0.08:
            return self.random.choice([True, False])
        schema = {}
        for _ in range(self.random.randint(1, 3)):
            schema |= self.keyword(depth)
        return schema

    def document(self):
        document = {"$defs": {"T": self.schema(1)}, "allOf": [self.schema(2)]}
        if self.is_old:
            document["$schema"] = DRAFT_7
        return document

    def edited(self, document):
        document = copy.deepcopy(document)
        places = [*subschemas(document["allOf"]), *subschemas(document["$defs"]["T"])]
        for place in self.random.choices(places, k=2) if places else ():
            roll = self.random.random()
            if place and roll < 0.35:
                del place[self.random.choice(list(place))]
            elif place and roll < 0.7:
                self.redraw(place)
            elif roll < 0.8:
                place |= self.keyword(1)
        if self.random.random() < 0.05:
            document.pop("$schema", None)
        return document

    def redraw(self, place):
        """Give one of its keywords another value."""
        for _ in range(30):
            drawn = self.keyword(1)
            if drawn.keys() <= place.keys():
                place |= drawn
                return


def subschemas(schema):
    if isinstance(schema, list):
        for member in schema:
            yield from subschemas(member)
    elif isinstance(schema, dict):
        yield schema
        for keyword, value in schema.items():
            if keyword in ("properties", "patternProperties"):
                yield from subschemas(list(value.values()))
            elif keyword not in ("enum", "const", "dependentRequired", "dependencies"):
                yield from subschemas(value)


def validator(schema):
    if "$schema" in schema:
        return Draft7Validator(schema)
    return Draft202012Validator(schema)


def breaks(side, old, new, **options):
    changes = schema_changes(side, old, new, **options)
    return [text for verdict, text in changes if verdict == "breaks"]


def check_seeds(side, seeds):
    """How many edits passed, and how many values were tried on those."""
    passed = tried = 0
    values = [*SCALARS, *(Maker(seed).value() for seed in range(150))]
    values = list({repr(value): value for value in values}.values())
    for seed in seeds:
        maker = Maker(seed)
        old = maker.document()
        new = maker.edited(old)
        if old == new or breaks(side, old, new):
            continue
        passed += 1
        narrow, wide = validator(old), validator(new)
        if side == "result":
            narrow, wide = wide, narrow
        for value in filter(narrow.is_valid, values):
            tried += 1
            assert wide.is_valid(value), (seed, old, new, value)
    return passed, tried


def test_arguments_that_were_valid_stay_valid_when_the_check_passes():
    passed, tried = check_seeds("argument", range(4000))
    assert passed > 1_500 and tried > 40_000


def test_results_fit_the_saved_schema_when_the_check_passes():
    passed, tried = check_seeds("result", range(5000, 6000))
    assert passed > 150 and tried > 4_000


def record(required=(), closed=True, **properties):
    schema = {"type": "object", "properties": properties, "required": list(required)}
    if closed:
        schema["additionalProperties"] = False
    return schema


def tagged(*tags):
    return {"oneOf": [record(["tag"], tag={"const": tag}) for tag in tags]}


def tree(leaf):
    node = record(value=leaf, children={"items": {"$ref": "#/$defs/Node"}})
    return {**record(x={"$ref": "#/$defs/Node"}), "$defs": {"Node": node}}


INT, TEXT = {"type": "integer"}, {"type": "string"}


@pytest.mark.parametrize(
    ("narrow", "wide", "words"),
    [
        (INT, {"type": "number"}, "can no longer be a fraction"),
        (TEXT, {"anyOf": [TEXT, {"type": "null"}]}, "can no longer be null"),
        ({"enum": ["a"]}, {"enum": ["b", "a"]}, 'can no longer be "b"'),
        ({"enum": [1]}, {"enum": [1, True]}, "can no longer be true"),
        ({"enum": ["a"]}, TEXT, 'must now satisfy enum ["a"]'),
        ({**INT, "maximum": 5}, {**INT, "maximum": 9}, "must now satisfy maximum 5"),
        ({**INT, "multipleOf": 4}, {**INT, "multipleOf": 2}, "multipleOf 4"),
        ({**TEXT, "format": "date"}, TEXT, 'format "date"'),
        ({"items": INT}, {"items": {"type": ["integer", "null"]}}, "'x[]' can no"),
        (record(["a"], a=INT), record(a=INT), "'x.a' is now required"),
        (tagged("cat", "dog"), tagged("cat", "dog", "eel"), "can no longer be"),
        ({"not": INT}, {}, 'changed "not"'),
    ],
)
def test_widening_passes_and_narrowing_is_named(narrow, wide, words):
    narrow, wide = record(x=narrow), record(x=wide)
    assert breaks("argument", narrow, wide) == []
    assert breaks("result", wide, narrow) == []
    [text] = breaks("argument", wide, narrow)
    assert words in text
    assert breaks("result", narrow, wide)


def test_another_spelling_is_no_change():
    old = record(x={**INT, "exclusiveMinimum": 0}, y={"items": [INT], "title": "Y"})
    new = record(x={"$ref": "#/$defs/a~1b"}, y={"prefixItems": [INT]})
    old["$schema"] = DRAFT_7
    new["$defs"] = {"a/b": {**INT, "minimum": 1}}
    assert schema_changes("argument", old, new) == []
    assert schema_changes("argument", new, old) == []


def test_a_change_inside_a_recursive_type():
    assert breaks("argument", tree(INT), tree({"type": "number"})) == []
    assert breaks("argument", tree(INT), tree(TEXT)) == [
        "the argument 'x.value' can no longer be an integer"
    ]


@pytest.mark.parametrize("closed", [True, False])
@pytest.mark.parametrize("side", ["argument", "result"])
def test_a_lost_field_breaks_even_if_it_was_optional(side, closed):
    old = record(rows={"items": record(closed=closed, a=INT, b=INT)})
    new = record(rows={"items": record(closed=closed, a=INT)})
    [text] = breaks(side, old, new)
    assert text.endswith("'rows[].b' was removed")


def test_a_record_that_becomes_a_mapping_must_take_its_old_fields():
    old = record(x=record(a=INT))
    assert breaks("argument", old, record(x={"additionalProperties": INT})) == []
    assert breaks("argument", old, record(x={"additionalProperties": TEXT})) == [
        "the argument 'x.a' can no longer be an integer"
    ]


def test_a_new_argument_of_an_open_schema():
    old, new = record(closed=False), record(closed=False, a=INT)
    assert "--declared-only" in breaks("argument", old, new)[0]
    assert breaks("argument", old, new, declared_only=True) == []
    assert breaks("argument", old, record(["a"], False, a=INT), declared_only=True) == [
        "the argument 'a' is now required"
    ]


@pytest.mark.parametrize(
    "odd",
    [
        {"$ref": "other.json"},
        {"$ref": "#/$defs/missing"},
        {"$ref": "#/properties/x"},
        {"$dynamicRef": "#node"},
        {"allOf": [{"anyOf": [INT, TEXT]}] * 30},
        {"anyOf": 5},
    ],
)
def test_what_cannot_be_compared_passes_only_unchanged(odd):
    assert schema_changes("argument", record(x=odd), record(x=odd)) == []
    [text] = breaks("argument", record(x=odd), record(x=INT))
    assert "cannot be compared" in text


def test_types_that_share_their_parts_are_compared_once():
    def lattice(leaf):
        types = {"T40": leaf}
        for level in range(40):
            below = {"$ref": f"#/$defs/T{level + 1}"}
            types[f"T{level}"] = record(left=below, right=dict(below))
        return {"$ref": "#/$defs/T0", "$defs": types}

    assert breaks("argument", lattice(INT), lattice({"type": "number"})) == []
    assert "can no longer be" in breaks("argument", lattice(INT), lattice(TEXT))[0]
