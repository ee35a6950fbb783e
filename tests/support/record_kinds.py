"""Makes the same record as each kind of class."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import attrs
import msgspec
import pydantic
from pydantic import Field, PlainSerializer
from pydantic.dataclasses import dataclass as pydantic_dataclass
from typing_extensions import TypedDict

SECRET = "hunter2-4242"
Hidden = Annotated[str, Field(exclude=True)]
Masked = Annotated[str, PlainSerializer(lambda text: text[-4:], return_type=str)]
Renamed = Annotated[str, Field(serialization_alias="fullName")]


def record(kind, fields, base=None):
    """A class of that kind, with fields given as a dict of annotations."""
    if kind == "model":
        specs = {name: (hint, ...) for name, hint in fields.items()}
        return pydantic.create_model("Record", __base__=base, **specs)
    if kind == "struct":
        return msgspec.defstruct("Record", fields.items(), bases=base and (base,))
    if kind == "typed dict":
        return TypedDict("Record", getattr(base, "__annotations__", {}) | fields)
    if kind == "named tuple":
        return NamedTuple("Record", fields.items())
    cls = type("Record", (base,) if base else (), {"__annotations__": fields})
    makers = {"dataclass": dataclass, "attrs": attrs.define}
    return makers.get(kind, pydantic_dataclass)(cls)


KINDS = ["model", "pydantic dataclass", "dataclass", "struct", "attrs", "typed dict"]
