"""From Python types to JSON Schemas, and between JSON and values. No I/O.

Each annotation becomes a tree of `Shape`s (`hints`, `classes`, `metadata`). The one
tree gives the published schema, the readers and the writer, so they cannot disagree.

    shapes                    `Shape`, and the contexts of a load and of a dump
    scalars, containers,      a shape for each kind of type
    records, unions, constraints
    from_json_schema          a shape for a JSON Schema, so that it too guides repair
    json_schema_shape         a hand-written schema, enforced by `_jsonschema`
    pydantic/, pydantic_dump  the types that pydantic itself reads and writes
    forms                     the flat schemas of elicitation

The arguments of one call (`_declare.arguments`):

1. msgspec decodes the bytes in C, as the type that `Shape.native` gives. That is all
   that most calls cost.
2. If that fails, the bytes are parsed as plain JSON and go through `Shape.load`, in
   Python. It coerces what can be repaired without a guess, such as `"5"` for an `int`.
3. What is left is raised as `Faults`, each with its path, and becomes one error for
   the model. It never repeats a value.

Its result (`_declare.results`, then `writer`):

1. msgspec encodes the value, and a strict decoder of the native type proves that the
   JSON holds what was declared, and no more.
2. If that fails, or the type has exclusions or serializers, `Shape.dump` takes the
   value apart in Python and keeps the declared fields. A part that has no declared type
   is dumped by its own class.
3. That JSON is checked by `Shape.load`, and a fault becomes a `ResultError`.
4. `_declare.truncation` cuts the finished result to the tool's budget, if it has one.
"""
