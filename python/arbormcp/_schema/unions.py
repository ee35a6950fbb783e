"""The shape of a union: which member reads a value, and which one writes it."""

from collections.abc import Iterable
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin

import msgspec

from arbormcp._support.numbers import Rounded, parse
from arbormcp._wire.errors import ResultError
from arbormcp._wire.messages import Schema

from .encoding import encode
from .faults import Fault, Faults, fault
from .scalars import NULL, WrongTag
from .shapes import (
    ANY,
    JSON_TYPES,
    DumpContext,
    Finish,
    LoadContext,
    Native,
    NoneType,
    ObjectKeys,
    Shape,
    Unpublished,
    any_of,
)


class _Trial(NamedTuple):
    """How one member would write a value. The least of these is the best."""

    is_for_another: bool  # a dict that lacks keys which the member requires
    exposed: int
    is_invalid: bool
    lost: int
    dumped: Any


class _RecordIndex:
    """Finds the members that an object may be meant for, without loading it."""

    def __init__(self, members: list[Shape]) -> None:
        self._members = members
        anything = ObjectKeys(frozenset(), None, {})
        self._keys = [member.object_keys or anything for member in members]
        self._all = frozenset(range(len(members)))
        # For each tag's key, the members that each of its words leaves. Under None
        # are those that have no such tag.
        self._by_tag: dict[str, dict[str | None, set[int]]] = {}
        for tag in {tag for keys in self._keys for tag in keys.tags}:
            untagged = {at for at in self._all if tag not in self._keys[at].tags}
            by_word = self._by_tag[tag] = {None: untagged}
            for at, keys in enumerate(self._keys):
                for word in keys.tags.get(tag, ()):
                    by_word.setdefault(word, set(untagged)).add(at)

    def meant_by(self, value: dict[str, Any]) -> list[Shape]:
        """Those that its tags and keys allow. If none, those to word the fault."""
        left = self._all
        for tag, by_word in self._by_tag.items():
            sent = value.get(tag)
            # Repair may take a blank for a tag that was left out.
            if type(sent) is str and sent.strip().lower() not in ("", "null"):
                left &= by_word.get(sent, by_word[None])
        if not left:
            return self._members
        tagged = sorted(left)
        sent_keys = set(value)
        fitting = []
        for at in tagged:
            required, allowed, _ = self._keys[at]
            if required <= sent_keys and (allowed is None or sent_keys <= allowed):
                fitting.append(at)
        return [self._members[at] for at in fitting or tagged]


class Either(Shape):
    """The first member that takes the value as it is wins. Repair comes after that."""

    def __init__(self, members: Iterable[Shape]) -> None:
        self.members = list(dict.fromkeys(members))
        self.not_null = [member for member in self.members if member is not NULL]

    @cached_property
    def kinds(self) -> tuple[type, ...]:
        every = [member.kinds for member in self.members]
        if not all(every):
            return ()
        return tuple(dict.fromkeys(kind for kinds in every for kind in kinds))

    @cached_property
    def expected(self) -> str:
        return " or ".join(dict.fromkeys(member.expected for member in self.members))

    @property
    def is_text(self) -> bool:
        return any(member.is_text for member in self.members)

    @cached_property
    def words(self) -> frozenset[str] | None:
        every = [member.words for member in self.not_null]
        if None in every:
            return None
        return frozenset(word for words in every for word in words or ())

    def load(self, value: Any, context: LoadContext) -> Any:
        if type(value) in self.unchanged:
            return value
        if value is None and NULL in self.members:
            return None
        if type(value) not in (dict, list):
            return self._choose(value, context)
        # Every member of a recursive union reads the same children: remembering them
        # keeps that linear. Holding the value keeps its id from being used again.
        key = id(self), id(value)
        if key not in context.tried:
            try:
                context.tried[key] = value, self._choose(value, context), None
            except Faults as faults:
                # Not the exception, whose traceback would keep every frame alive.
                context.tried[key] = value, None, faults.found
        _, loaded, found = context.tried[key]
        if found is not None:
            raise Faults(found)
        return loaded

    def _choose(self, value: Any, context: LoadContext) -> Any:
        members = self._candidates(value, context)
        attempts = [context]
        is_settled = len(members) == 1 and type(value) in (dict, list)
        if context.repair and not is_settled:
            attempts.insert(0, context.strict)
        refusals: list[list[Fault]] = []
        for attempt in attempts:
            refusals.clear()
            for member in members:
                try:
                    return member.load(value, attempt)
                except Faults as faults:
                    refusals.append(faults.found)

        is_switch = bool in self.kinds and int not in self.kinds
        if is_switch and context.typed and value in ("0", "1"):
            return self.load(value == "1", context)
        # A number that a member has refused is not tried again as text.
        if type(value) is str or not members:
            spelt = self.reinterpret(value, context)
            if spelt is not value and not self._forbids_repair(spelt, context):
                return self.load(spelt, context)
        if not refusals:
            raise self.mismatch(value)
        if type(value) in (dict, list):
            raise Faults(_nearest(refusals))
        reasons = [str(found[0][1]) for found in refusals]
        reasons += [f"expected {m.expected}" for m in self.not_null if m not in members]
        raise fault("; or ".join(dict.fromkeys(reasons)))

    def _forbids_repair(self, spelt: Any, context: LoadContext) -> bool:
        takers = self._candidates(spelt, context)
        return not context.typed and all(member.is_strict for member in takers)

    def _candidates(self, value: Any, context: LoadContext) -> list[Shape]:
        """The members that could take the value, the likeliest first."""
        kind = float if type(value) is Rounded else type(value)
        members = self._by_kind.get(kind, self.members)
        if kind is dict and len(members) > 1 and not context.typed:
            return self._records.meant_by(value)
        return members

    @cached_property
    def _by_kind(self) -> dict[type, list[Shape]]:
        by_kind = {}
        for kind in JSON_TYPES:
            members = [m for m in self.members if kind in m.kinds or not m.kinds]
            if kind in (int, float):
                own = [one for one in members if one.kinds[:1] == (kind,)]
                members = own + [one for one in members if one not in own]
            by_kind[kind] = members
        return by_kind

    @cached_property
    def _records(self) -> _RecordIndex:
        return _RecordIndex(self._by_kind[dict])

    @cached_property
    def unchanged(self) -> frozenset[type]:
        return frozenset(
            kind
            for kind, members in self._by_kind.items()
            if members and kind in members[0].unchanged
        )

    @cached_property
    def dumped_as_is(self) -> frozenset[type]:
        classes = ANY.dumped_as_is.intersection(
            *(member.dumped_as_is for member in self.members)
        )
        return classes | {NoneType} if NULL in self.members else classes

    def dump(self, value: Any, context: DumpContext) -> Any:
        if type(value) in self.dumped_as_is:
            return value
        members = self._claimants(type(value)) or self.not_null or self.members
        if len(members) == 1:
            return members[0].dump(value, context)
        key = id(self), id(value)  # remembered as in `load`
        if key not in context.tried:
            trials = [_try_writing(member, value, context) for member in members]
            context.tried[key] = value, min(trials, key=lambda trial: trial[:-1])
        _, best = context.tried[key]
        context.exposed += best.exposed
        context.lost += best.lost
        return best.dumped

    def _claimants(self, cls: type) -> list[Shape]:
        """The members that declare the class, or else the nearest of its bases."""
        for base in cls.__mro__:
            if base in self._by_class:
                return self._by_class[base]
        return []

    @cached_property
    def _by_class(self) -> dict[type, list[Shape]]:
        by_class: dict[type, list[Shape]] = {}
        for member in self.members:
            if member.cls is None:
                continue
            by_class.setdefault(member.cls, []).append(member)
        return by_class

    def schema(self, definitions: Schema) -> Schema:
        return any_of(
            member.schema(definitions)
            for member in self.members
            if not isinstance(member, Unpublished)
        )

    def _native(self) -> Native | None:
        if len(self.not_null) > 1 and all(map(_has_mirror, self.not_null)):
            return self._native_records()
        natives = [member.native[0] for member in self.members]
        finishes = [one.native[1] for one in self.members if one.native[1]]
        is_optional = len(self.members) == 2 and NULL in self.members
        if finishes and not is_optional:
            return None
        if any(native in (msgspec.Raw, Any) for native in natives):
            return None
        try:
            union: Any = Union[tuple(natives)]  # noqa: UP007
            msgspec.json.Decoder(union)
        except TypeError:  # msgspec cannot tell these members apart
            return None
        if not finishes:
            return union, None
        (finish,) = finishes
        return union, lambda value: None if value is None else finish(value)

    def _native_records(self) -> Native | None:
        """msgspec takes several Structs in one union only if each has its own tag."""
        null = [NoneType] if NULL in self.members else []
        finishes = _told_apart(self.not_null)
        if finishes:
            union: Any = Union[*finishes, *null]
            if not any(finishes.values()):
                return union, None

            def finish_tagged(struct: Any) -> Any:
                finish = finishes.get(type(struct))
                return finish(struct) if finish else struct

            return union, finish_tagged
        if any(member.native[1] for member in self.not_null):
            return None
        # These are results. Nothing is built, so it is no matter which member fits.
        mirrors = [member.native[0] for member in self.not_null]
        return Any, partial(_check_fits_one, mirrors + null)


def _has_mirror(member: Shape) -> bool:
    """Whether it is a record that msgspec decodes as a Struct."""
    native = member.native[0]
    is_struct = isinstance(native, type) and issubclass(native, msgspec.Struct)
    return is_struct and member.object_keys is not None


def _told_apart(records: list[Shape]) -> dict[type, Finish | None]:
    """A tagged Struct and its finish for each word of a key that tells them apart."""
    literals = [
        {
            field.encode_name: get_args(field.type)
            for field in msgspec.structs.fields(record.native[0])
            if get_origin(field.type) is Literal
            and record.object_keys
            and field.encode_name in record.object_keys.tags
        }
        for record in records
    ]
    for key in literals[0]:
        words = [word for own in literals for word in own.get(key, ())]
        if all(key in own for own in literals) and len(set(words)) == len(words):
            return dict(
                _tagged(record, key, word)
                for record, own in zip(records, literals, strict=True)
                for word in own[key]
            )
    return {}


def _tagged(record: Shape, key: str, word: str) -> tuple[type, Finish | None]:
    """The record's native type, with a tag in place of its field `key`."""
    mirror, finish = record.native
    specs, tag = [], {}
    for field in msgspec.structs.fields(mirror):
        if field.encode_name == key:
            tag[field.name] = word
            continue
        spec = msgspec.field(  # type: ignore[call-overload]
            name=field.encode_name,
            default=field.default,
            default_factory=field.default_factory,
        )
        specs.append((field.name, field.type, spec))
    tagged = msgspec.defstruct(
        "Fields",
        specs,
        kw_only=True,
        forbid_unknown_fields=mirror.__struct_config__.forbid_unknown_fields,
        tag_field=key,
        tag=word,
    )
    if finish is None:
        return tagged, None
    return tagged, lambda one: finish(mirror(**msgspec.structs.asdict(one), **tag))


def _check_fits_one(natives: list[Any], value: Any) -> None:
    for native in natives:
        try:
            msgspec.convert(value, native)
        except msgspec.ValidationError:
            continue
        return
    raise fault("fits no member")


def _try_writing(member: Shape, value: Any, context: DumpContext) -> _Trial:
    exposed, lost = context.exposed, context.lost
    dumped = member.dump(value, context)
    is_invalid = False
    try:
        member.load(parse(encode(dumped)), LoadContext())
    except (Faults, ResultError, msgspec.DecodeError):
        is_invalid = True
    keys = member.object_keys
    is_for_another = False
    if keys and isinstance(value, dict) and isinstance(dumped, dict):
        is_for_another = not keys.required <= dumped.keys()
    trial = _Trial(
        is_for_another,
        context.exposed - exposed,
        is_invalid,
        context.lost - lost,
        dumped,
    )
    context.exposed, context.lost = exposed, lost
    return trial


def _nearest(refusals: list[list[Fault]]) -> list[Fault]:
    """The faults of the member most likely meant: by its tag, or else the fewest."""
    meant = []
    wrong_tags: list[Fault] = []
    for found in refusals:
        wrong = [one for one in found if len(one[0]) == 1 and type(one[1]) is WrongTag]
        wrong_tags += wrong
        if not wrong:
            meant.append(found)
    if meant:
        return min(meant, key=len)
    path = wrong_tags[0][0]
    names = [
        str(text).removeprefix("expected ") for at, text in wrong_tags if at == path
    ]
    return [(path, WrongTag(f"expected {' or '.join(dict.fromkeys(names))}"))]
