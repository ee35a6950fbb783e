"""Writes a handler's value as JSON that holds what its declared type has, and no more.

Most values are just what was declared. msgspec encodes those and a strict decoder
proves it, both in C. Only the others are taken apart by `Shape.dump`.
"""

import dataclasses
from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import NODEFAULT

from arbormcp._support.numbers import parse
from arbormcp._wire.errors import ResultError

from .annotations import Undefined, class_hints
from .classes import is_record
from .encoding import BAD_RESULT, TOO_DEEP, as_mapping, encode, is_row, simplify
from .faults import Faults
from .hints import Hints
from .iterators import keeping_items
from .parts import classes_within
from .pydantic_dump import dumper_of
from .records import Field
from .scalars import NULL
from .shapes import ANY, DumpContext, LoadContext, Shape

if TYPE_CHECKING:
    from .json_schema_shape import JSONSchemaShape

_UNFIT = "The tool's result does not fit its output schema"
_UNREADABLE = (TypeError, NameError, ValueError, AttributeError, SyntaxError)


class UnpublishedHints(Hints):
    """For a return type that gets no schema: what cannot be read takes any value.

    A class for which `is_handled` is true never reaches the writer.
    """

    published = False

    def __init__(
        self, owner: Any, is_handled: Callable[[Any], bool] = lambda hint: False
    ) -> None:
        super().__init__(owner, output=True)
        self._is_handled = is_handled

    def field(
        self, name: str, hint: Any, default: Any = NODEFAULT, factory: Any = None
    ) -> Field:
        try:
            return super().field(name, hint, default, factory)
        except _UNREADABLE:
            return super().field(name, Any, default, factory)

    def _annotated(self, hint: Any, *more: Any) -> Shape:
        try:
            return super()._annotated(hint, *more)
        except _UNREADABLE:
            return self._any()

    def _bare(self, hint: Any) -> Shape:
        if self._is_handled(hint):
            return NULL
        return super()._bare(hint)

    def _class_hints(self, cls: type, args: tuple[Any, ...]) -> dict[str, Any]:
        names = dict(self._scope[1])
        while True:
            try:
                return class_hints(cls, args, names)
            except NameError as error:  # imported only for the type checker
                if error.name is None or error.name in names:
                    raise
                names[error.name] = Undefined


class Writer:
    """Writes the values of one type, which `hints` read into `shape`.

    If it is `enforced`, a value that does not fit is a ResultError. With `written`,
    that hand-written schema is what it has to fit.
    """

    def __init__(
        self,
        shape: Shape,
        hints: Hints,
        *,
        enforced: bool,
        written: "JSONSchemaShape | None" = None,
    ) -> None:
        self._declared = shape
        self.shape = written or shape
        self._enforced = enforced
        self._is_open = hints.is_open
        self.must_dump = _must_dump(hints) or bool(written and hints.records)

    def write(self, value: Any) -> bytes:
        """Raises ResultError, naming the path, for what cannot be sent faithfully."""
        try:
            if not self.must_dump:
                data = self._as_it_is(value)
                if data and self._passes(data):
                    return data
            return keeping_items(None, self._write_dumped, value)
        except RecursionError:
            raise ResultError(TOO_DEEP) from None

    def _write_dumped(self, value: Any) -> bytes:
        if self.must_dump:
            data = encode(self.dump(value, thorough=False))
            if self._passes(data):
                return data
        data = encode(self.dump(value))
        # A dict of which nothing is left was not meant for the declared record.
        is_emptied = data == b"{}" and isinstance(value, dict) and value
        if (self._enforced or is_emptied) and not self._passes(data):
            self._check(data)
        return data

    def dump(self, value: Any, thorough: bool = True) -> Any:
        """What the type has of the value, unchecked."""
        context = DumpContext(_own_shape, thorough)
        value = keeping_items(None, self._declared.dump, value, context)
        if self.shape is not self._declared:
            return self.shape.dump(value, context)
        return value

    def _as_it_is(self, value: Any) -> bytes:
        """What msgspec makes of it, or nothing if `dump` has to write it."""
        # `encode` may go through it twice, and would convert models and rows each time.
        cls = type(value[0] if type(value) is list and value else value)
        if self._is_open and hasattr(cls, "__pydantic_serializer__"):
            return b""  # Models are dumped in any case.
        if type(value) is list and _needs_columns(cls):
            value = [(type(one) is cls and as_mapping(one)) or one for one in value]
        try:
            data = encode(value, _to_json_unless_own_rules)
        except ResultError:
            return b""
        if self._is_open and _holds_own_rules(value):
            return b""
        return data

    @cached_property
    def _passes(self) -> Callable[[bytes], bool]:
        """The quick check, which may refuse what `load` would take."""
        if self.shape is ANY:
            return bool
        native, finish = self.shape.native
        read = msgspec.json.Decoder(native).decode

        def passes(data: bytes) -> bool:
            try:
                decoded = read(data)
                if finish:
                    finish(decoded)
            except (msgspec.DecodeError, Faults):
                return False
            return True

        return passes

    def _check(self, data: bytes) -> None:
        """The JSON is checked, and not the object: it is what the client will see."""
        try:
            self.shape.load(parse(data), LoadContext())
        except Faults as faults:
            raise ResultError(faults.text(_UNFIT)) from None
        except msgspec.DecodeError as error:
            raise ResultError(f"{BAD_RESULT}: {error}.") from None


def _must_dump(hints: Hints) -> bool:
    """Whether JSON that passes the check could still hold too much."""
    if hints.has_own_rules:
        return True
    # The extra fields of a subclass could pass for those of another member.
    return bool(hints.records) and any(
        sum(map(_may_nest, union.members)) > 1 for union in hints.unions
    )


def _needs_columns(cls: type) -> bool:
    """Whether it is a database's row, and none that msgspec writes by itself."""
    return is_row(cls) and not (is_record(cls) or issubclass(cls, list | tuple))


def _may_nest(shape: Shape) -> bool:
    return not shape.kinds or dict in shape.kinds or list in shape.kinds


class _Own(msgspec.Struct, frozen=True):
    """What a record's own class declares."""

    shape: Shape
    has_own_rules: bool
    records: tuple[type, ...]


@lru_cache(maxsize=1024)
def _own(cls: type) -> _Own | None:
    if hasattr(cls, "__pydantic_serializer__") or not is_record(cls):
        return None  # pydantic writes the first kind.
    hints = UnpublishedHints(cls)
    shape = hints.shape(cls)
    if shape is ANY:
        return None
    # An instance of a TypedDict is a plain dict, and says nothing of its type.
    classes = tuple(record for record in hints.records if not issubclass(record, dict))
    has_own_rules = hints.has_own_rules or len(classes) < len(hints.records)
    return _Own(shape, has_own_rules, classes)


def _own_shape(cls: type) -> Shape | None:
    own = _own(cls)
    return own.shape if own else None


@lru_cache(maxsize=1024)
def _is_model_with_own_rules(cls: type) -> bool:
    """Whether it is a class of pydantic's that `encode` would not write as declared."""
    if not hasattr(cls, "__pydantic_serializer__"):
        return False
    return dataclasses.is_dataclass(cls) or dumper_of(cls).has_untyped_parts


def _simplify_unless_own_rules(value: Any) -> Any:
    # This first try must not use up an iterator, which any untyped part may hold.
    cls: type = type(value)
    if _is_model_with_own_rules(cls) or isinstance(value, Iterator):
        raise ResultError("This value has to be dumped.")
    return simplify(value)


_to_json_unless_own_rules = msgspec.json.Encoder(
    enc_hook=_simplify_unless_own_rules
).encode


def _holds_own_rules(value: Any) -> bool:
    """Whether some record within it must not be written field by field."""
    try:
        met = classes_within(value)
    except AttributeError:  # a field that was never set
        return True
    if not met:
        return False
    declared: set[type] = set()
    for cls in met:
        if _is_model_with_own_rules(cls):
            return True
        own = _own(cls)
        if own is None:
            continue
        if own.has_own_rules:
            return True
        declared.update(record for record in own.records if record is not cls)
    return any(declared.intersection(cls.__mro__[1:]) for cls in met)


def _untyped() -> Writer:
    hints = Hints(output=True)
    return Writer(hints.shape(Any), hints, enforced=False)


# For values of which nothing is declared.
UNTYPED = _untyped()
encode_untyped = UNTYPED.write
