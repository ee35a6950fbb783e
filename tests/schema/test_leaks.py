"""A result holds what its declared type says, and a caller fills only arguments."""

import enum
import functools
import inspect
import json
from dataclasses import dataclass
from typing import Annotated, Any, Generic, TypeVar

import fastapi
import pydantic
import pytest
from pydantic import BaseModel, Field, PlainSerializer, field_serializer
from pydantic.dataclasses import dataclass as pydantic_dataclass
from typing_extensions import TypeAliasType

from arbormcp import DefinitionError, Server
from arbormcp._declare.arguments import Arguments
from arbormcp._declare.builders import build_method
from arbormcp.content import Text, ToolResult
from tests.support.declaring import (
    as_prompt,
    as_resource,
    as_tool,
    giving,
    received,
    sent_for,
)
from tests.support.record_kinds import KINDS, SECRET, Hidden, Masked, Renamed, record
from tests.support.sample_types import taking

T = TypeVar("T")
ADA = {"name": "ada"}


@dataclass
class Box(Generic[T]):
    item: T


def places(hint, value, sent):
    """The type, the value and what is sent for it, wherever a value can lie."""
    yield hint, value, sent
    yield list[hint | None], [value, None], [sent, None]
    yield dict[str, tuple[int, hint]], {"a": (1, value)}, {"a": [1, sent]}
    yield Box[hint] | dict[str, Any], Box(value), {"item": sent}
    yield list[int] | list[hint], [value], [sent]


@pytest.mark.parametrize("kind", KINDS[:-1])
def test_the_extra_fields_of_a_default_are_not_published(kind):
    user = record(kind, {"name": str})
    value = record(kind, {"password_hash": str}, user)(name="ada", password_hash=SECRET)
    for hint, held, sent in places(user, value, ADA):

        def handler(owner: hint = held) -> None: ...

        assert Arguments(handler).schema["properties"]["owner"]["default"] == sent
    if kind in ("struct", "attrs"):  # pydantic has no schema for these.
        return
    order = pydantic.create_model(
        "Order", owner=(user, value), readers=(list[user], [value])
    )

    def place(order: order) -> None: ...

    published = json.dumps(Arguments(place).schema)
    assert published.count('{"name": "ada"}') == 2


@pytest.mark.parametrize("kind", KINDS)
def test_the_extra_fields_of_a_subclass_are_not_sent(kind):
    user = record(kind, {"name": str})
    stored = record(kind, {"password_hash": str}, user)
    value = stored(name="ada", password_hash=SECRET)
    for hint, held, sent in places(user, value, ADA):
        assert sent_for(hint, held) == sent
    assert sent_for(user | stored, value)["password_hash"] == SECRET
    assert sent_for(user, ADA | {"password_hash": SECRET}) == ADA
    assert sent_for(user, value, output_schema={"type": "object"}) == ADA
    for hint, held in [
        (user | ToolResult, ToolResult(structured_content=value)),
        (list[Text | user], [Text("a"), value]),
    ]:
        text = json.dumps(as_tool(giving(hint, held))[1])
        assert "ada" in text and SECRET not in text


@pytest.mark.parametrize("kind", KINDS)
def test_exclusions_serializers_and_aliases_count_in_every_record(kind):
    cls = record(kind, {"name": Renamed, "hash": Hidden, "card": Masked | None})
    value = cls(name="ada", hash=SECRET, card=SECRET)
    expected = {"fullName": "ada", "card": "4242"}
    for hint, held, sent in places(cls, value, expected):
        assert sent_for(hint, held) == sent
    schema = as_tool(giving(cls, value))[0]["outputSchema"]
    assert list(schema["properties"]) == list(expected)
    assert sent_for(cls, {"name": "ada", "hash": SECRET, "card": SECRET}) == expected
    if kind != "typed dict":  # whose values are plain dicts
        assert sent_for(Any, {"a": [Box(value)]}) == {"a": [{"item": expected}]}
        assert sent_for(dict[str, str], value) == expected


class Loose(BaseModel, Generic[T], extra="allow"):
    data: T = None
    many: dict[str, list] = {}
    inner: "list[Loose]" = []
    duck: pydantic.SerializeAsAny[Box[int] | None] = None
    kept: Any = Field(None, exclude=True)
    made: Annotated[int | None, PlainSerializer(lambda held: held)] = None

    @pydantic.computed_field
    def computed(self) -> Any:
        return self.kept


@pytest.mark.parametrize("kind", KINDS[:-1])
def test_exclusions_count_in_the_untyped_parts_of_a_model(kind):
    cls = record(kind, {"name": Renamed, "hash": Hidden, "card": Masked})
    value = cls(name="ada", hash=SECRET, card=SECRET)
    expected = json.dumps({"fullName": "ada", "card": "4242"})
    holder = record("pydantic dataclass", {"data": Any})
    for model in [
        Loose(data=value),
        Loose(data=Box([value])),
        Loose(data=Loose(data=value)),
        Loose(data=holder(value)),
        Loose(many={"a": [value]}),
        Loose(inner=[Loose(data=value)]),
        Loose(extra=value),
        Loose(kept=value),
        Loose.model_construct(duck=value),
        Loose.model_construct(made=value),
    ]:
        for hint, held in [(Loose, model), (Any, [model]), (Box[Any], Box(model))]:
            _, result = as_tool(giving(hint, held))
            if not (model.duck and result.get("isError")):  # It is no Box.
                assert expected in json.dumps(result["structuredContent"])
            assert SECRET not in json.dumps(result)
    assert Loose.__pydantic_complete__


def test_models_nested_in_untyped_fields_are_written():
    model = Loose(data=1)
    for _ in range(40):
        model = Loose(data=model)
    assert json.dumps(sent_for(Loose, model)).count('"data"') == 41


def test_a_dict_that_is_not_meant_for_a_record_is_not_emptied():
    user = record("dataclass", {"name": str})
    found = {"found": Box(1)}
    for other in (Any, dict[str, Any]):
        assert sent_for(user | other, found) == {"found": {"item": 1}}
    _, result = as_tool(giving(user | ToolResult, {"error": "gone"}))
    assert result["isError"] and "name: is required" in result["content"][0]["text"]


def test_a_row_loses_its_excluded_item():
    row = record("named tuple", {"hash": Hidden, "card": Masked})
    assert sent_for(row, row(SECRET, SECRET)) == ["4242"]
    assert sent_for(row, (SECRET, SECRET)) == ["4242"]


@pytest.mark.parametrize("decorate", [dataclass, pydantic_dataclass])
def test_pydantic_decorators_and_defaults_count_in_a_dataclass(decorate):
    @decorate
    class Card:
        number: str
        pin: str = Field(exclude=True)

        @field_serializer("number")
        def last_four(self, number) -> str:
            return number[-4:]

    for hint in (Card, Any):
        assert sent_for(hint, Card(SECRET, SECRET)) == {"number": "4242"}


class User(BaseModel):
    name: str


class StoredUser(User):
    password_hash: str = SECRET


@dataclass
class Member:
    name: str


@dataclass
class Staff(Member):
    role: str


@dataclass
class Admin:
    name: str
    role: str


@dataclass
class Team:
    lead: Member


def test_a_subclass_is_not_taken_for_another_member_of_a_union():
    assert sent_for(Admin | Member, Staff("ada", SECRET)) == ADA
    assert sent_for(list[Admin] | list[Member], [Staff("ada", SECRET)]) == [ADA]
    assert sent_for(dict[str, Any] | User, StoredUser(name="ada")) == ADA


def test_an_undeclared_record_is_held_to_its_own_field_types():
    assert sent_for(Any, [Team(Staff("ada", SECRET))]) == [{"lead": ADA}]


def test_a_resource_is_cut_though_its_type_names_what_is_not_defined():
    @dataclass
    class Report:
        lead: Member
        frame: "pandas.Frame[int] | None" = None  # noqa: F821

    result = as_resource(giving(Report, Report(Staff("ada", SECRET))))
    assert json.loads(result["contents"][0]["text"]) == {"lead": ADA, "frame": None}


def test_a_custom_method_is_held_to_its_type():
    method = build_method("users.get", giving(list[Member], None), ())
    assert method.render([Staff("ada", SECRET)]) == {"result": [ADA]}


def test_what_pydantic_would_write_whole_is_cut_to_the_schema():
    class Page(BaseModel, Generic[T]):
        items: list[T]

    page = Page[User].model_construct(items=[ADA | {"password_hash": SECRET}])
    assert sent_for(Page[User], page) == {"items": [ADA]}
    assert sent_for(Page[User], Page(items=[StoredUser(**ADA)])) == {"items": [ADA]}
    assert sent_for(Member, StoredUser(**ADA)) == ADA


def test_a_type_variable_is_cut_to_its_bound():
    Someone = TypeVar("Someone", bound=User)

    class Page(BaseModel, Generic[Someone]):
        items: list[Someone]

    page = Page(items=[StoredUser(**ADA)])
    assert sent_for(Page, page) == {"items": [ADA]}
    outer = record("model", {"v": Page})
    assert sent_for(outer, outer(v=page)) == {"v": {"items": [ADA]}}
    assert sent_for(list[Someone], page.items) == [ADA]


def test_a_record_that_is_the_value_of_an_enum_keeps_its_rules():
    value = record("dataclass", {"name": str, "key": Hidden})("ada", SECRET)
    assert sent_for(Any, [enum.Enum("Account", {"ADA": value}).ADA]) == [ADA]


def test_a_subclass_may_hide_more_than_its_base():
    class Contact(BaseModel):
        card: str
        email: str = ""

    class Public(Contact):
        card: Masked
        email: Hidden

    assert sent_for(Contact, Public(card=SECRET, email=SECRET)) == {"card": "4242"}


def test_a_serializer_of_the_result_itself_runs():
    assert received(giving(Masked, SECRET), {}) == "4242"
    assert SECRET not in received(giving(pydantic.SecretStr, SECRET), {})
    alias = TypeAliasType("alias", Hidden)
    assert sent_for(record("dataclass", {"a": alias}), {"a": SECRET}) == {}


def test_an_author_can_ask_for_the_whole_object():
    class Tagged(User):
        @pydantic.model_serializer(mode="wrap")
        def tag(self, write):
            return write(self) | {"tag": 1}

    whole = ADA | {"password_hash": SECRET}
    assert sent_for(pydantic.SerializeAsAny[User], StoredUser(**ADA)) == whole
    assert sent_for(Any, StoredUser(**ADA)) == whole
    assert sent_for(list[Tagged], [Tagged(**ADA)]) == [ADA | {"tag": 1}]


def search(db: str, api_key: str, text: str = "", **more: str) -> str:
    """Search.

    Args:
        api_key: Not for the model.
    """
    return f"{db} {api_key} {text}"


def plain_search(db: str, api_key: str, text: str = "") -> str:
    return search(db, api_key, text)


plain_search.__doc__ = search.__doc__


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def signed(function):
    def wrapper(*args, **kwargs):
        """Search."""
        return function(*args, **kwargs)

    wrapper.__signature__ = inspect.signature(function)
    return wrapper


def wrappings(function):
    bound = functools.partial(function, "db", api_key=SECRET)
    named = functools.partial(function, "db", api_key=SECRET)
    inner = logged(functools.partial(function, "db"))

    return [
        bound,
        logged(logged(bound)),
        functools.update_wrapper(named, function),
        logged(named),
        functools.lru_cache(bound),
        logged(functools.partial(inner, api_key=SECRET)),
    ]


@pytest.mark.parametrize(
    "function", [*wrappings(plain_search), signed(wrappings(plain_search)[0])]
)
def test_what_a_partial_binds_is_neither_published_nor_open(function):
    tool, result = as_tool(function, {"text": "a"})
    assert list(tool["inputSchema"]["properties"]) == ["text"]
    assert tool["description"] == "Search."
    assert result["content"][0]["text"] == f"db {SECRET} a"
    assert "unknown key" in received(function, {"api_key": "mine"})


@pytest.mark.parametrize("function", wrappings(search))
def test_kwargs_are_no_way_to_a_bound_argument(function):
    sent = {"api_key": "mine", "db": "mine"}
    expected = f"db {SECRET} "
    assert received(function, sent, input_schema={"type": "object"}) == expected
    assert as_prompt(function, sent)[1]["messages"][0]["content"]["text"] == expected


def current_user():
    return "ada"


@dataclass
class Request:
    user: Annotated[str, fastapi.Depends(current_user)]


@pytest.mark.parametrize(
    "function",
    [
        taking(str, fastapi.Header()),
        taking(str, fastapi.Query("a")),
        taking(str, fastapi.Security(current_user, scopes=["hr"])),
        taking(Annotated[str, fastapi.Cookie()]),
        taking(Annotated[str, fastapi.Body()] | None, None),
        taking(TypeAliasType("Token", Annotated[str, fastapi.Header()])),
        taking(list[Annotated[str, fastapi.Depends(current_user)]]),
        taking(list[Request]),
        taking(pydantic.create_model("M", user=(str, fastapi.Depends(current_user)))),
        taking(fastapi.UploadFile),
    ],
)
def test_what_fastapi_would_supply_is_refused(function):
    with pytest.raises(
        DefinitionError, match=r"parameter 'x'.*((?i:fastapi)'s|Depends)"
    ):
        Server("s").tool(function)


@pytest.mark.parametrize(
    "hint",
    [
        Annotated[str, fastapi.Security(current_user)],
        Annotated[str, fastapi.Depends(current_user)] | None,
        TypeAliasType("User", Annotated[str, fastapi.Depends(current_user)]),
    ],
)
def test_a_dependency_is_never_the_callers_to_fill(hint):
    def whoami(user: hint) -> str:
        return user

    assert received(whoami, {}) == "ada"
    assert "unknown key" in received(whoami, {"user": "admin"})


@pytest.mark.parametrize(
    "module", ["langchain_core.tools.base", "litestar.params", "dishka.entities.key"]
)
def test_the_markers_of_other_injectors_are_refused(module):
    marker = type("Marker", (), {"__module__": module})
    derived = type("Derived", (marker,), {})
    hints = Annotated[str, marker], Annotated[str, derived()]
    for function in (taking(str, marker()), *map(taking, hints)):
        with pytest.raises(DefinitionError, match="is not supplied here"):
            Server("s").tool(function)


def test_the_type_of_a_dependency_need_not_be_defined():
    hint = "Annotated[db.User[int], fastapi.Depends(current_user)]"

    def whoami(user: hint) -> str:
        return user

    def careless(user: "Annotated[str, fastapi.Depends(absent)]"): ...  # noqa: F821

    assert received(whoami, {}) == "ada"
    assert "unknown key" in received(whoami, {"user": "admin"})
    for function in (careless, taking("Annotated[str, absent(1)]")):
        with pytest.raises(DefinitionError, match="'absent' is not defined"):
            Server("s").tool(function)
