"""What the process knows to be secret, and the redactor built from it."""

import re
import threading
from collections import OrderedDict, UserList, deque
from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import contextmanager
from typing import Any

from arbormcp._native import Redactor

# Anything shorter turns up in ordinary text, where masking it gives it away.
MIN_SECRET_LENGTH = 6
MAX_SECRET_LENGTH = 16_384
MAX_REGISTERED = 1024
MAX_RECENT = 10_000
MAX_RECENT_CHARACTERS = 16 * 2**20

_TOKEN = re.compile(r"[A-Za-z0-9_.~+/=-]*")

_lock = threading.RLock()  # a signal handler may log while its own thread holds this


class Secrets:
    """What is masked besides the keys and shapes that the redactor knows by itself."""

    def __init__(self) -> None:
        self.keys: set[str] = set()
        self.values: set[str] = set()
        self.held: dict[str, int] = {}  # How many holders each value has.
        self.recent: OrderedDict[str, None] = OrderedDict()  # The oldest first.
        self.recent_characters = 0
        self.redactor: Redactor | None = None  # Dropped when it is out of date.


known = Secrets()


def redact(value: object) -> Any:
    """A copy of `value` with its secrets replaced by `[REDACTED]`.

    Mappings and records (dataclasses, Structs, pydantic models, named tuples) come
    back as dicts, other collections as lists or tuples, and any other object as its
    redacted text.

    The value in a pair such as `{"name": "DB_PASSWORD", "value": ...}` is masked too,
    as is the input that a pydantic error quotes. Names such as `max_tokens`, `author`
    and `nextPageToken` stay readable.
    """
    return (known.redactor or _build()).redact(value)


def add_secret(value: str | bytes | None) -> None:
    """Mask this value wherever it appears, for the life of the process.

    `None` and values under 6 characters are ignored. Raises `ValueError` for a value
    over 16,384 characters, and when 1,024 are registered already.
    """
    text = _secret_text(value)
    with _lock:
        if text and _register(known.values, text) and known.redactor:
            for spelling in _spellings(text):
                known.redactor.remember(spelling)


def add_secret_key(name: str) -> None:
    """Mask whatever is under a key that ends in `name`, in any case and punctuation.

    Raises `ValueError` for a name with no letter or digit, and when 1,024 are
    registered already.
    """
    if not any(character.isalnum() for character in name):
        raise ValueError(f"A secret key needs a letter or a digit, not {name!r}.")
    with _lock:
        if _register(known.keys, name):
            known.redactor = None


@contextmanager
def holding_secrets(values: Iterable[str | bytes | None]) -> Iterator[None]:
    """Mask these until the block ends, such as a server's keys while it runs.

    After an exception they count as recently used, since it has yet to be logged.
    """
    texts = hold_secrets(values)
    try:
        yield
    except BaseException:
        touch_secrets(texts)
        raise
    finally:
        release_secrets(texts)


def hold_secrets(values: Iterable[str | bytes | None]) -> list[str]:
    """Mask these until what this gives is passed to `release_secrets`."""
    texts = list(filter(None, map(_secret_text, values)))
    with _lock:
        redactor = known.redactor or _build()
        for text in texts:
            holders = known.held.get(text, 0)
            known.held[text] = holders + 1
            if not holders:
                for spelling in _spellings(text):
                    redactor.remember(spelling)
    return texts


def release_secrets(texts: list[str]) -> None:
    with _lock:
        redactor = known.redactor or _build()
        for text in texts:
            holders = known.held.pop(text, 0)
            if holders > 1:
                known.held[text] = holders - 1
            elif holders:
                for spelling in _spellings(text):
                    redactor.forget(spelling)


def touch_secrets(values: Iterable[str]) -> None:
    """Mask these while they are among the most recently used.

    Users' tokens come without end, so they can be neither kept nor compiled.
    """
    with _lock:
        for value in values:
            if value in known.recent:
                known.recent.move_to_end(value)
            elif MIN_SECRET_LENGTH <= len(value) <= MAX_SECRET_LENGTH:
                _remember(value)


def is_secret_key(name: str) -> bool:
    """Whether a value under this key is masked."""
    return (known.redactor or _build()).is_secret_key(name)


def quote_secret_names(advice: str) -> str:
    """Words our own advice so that `redact` leaves it whole. It must show no value.

    In "get_token: Give it a docstring", what follows the colon would be masked. A name
    in backticks is no key.
    """

    def quote(subject: re.Match[str]) -> str:
        if redact(f"{subject[0]}: x").endswith(": x"):
            return subject[0]
        return "`" + subject[0].strip("'") + "`"

    return re.sub(r"(?<!\S)[^\s`]+(?=: )", quote, advice)


def _secret_text(value: str | bytes | None) -> str | None:
    """The value as it will be searched for, or `None` if it is too short for that."""
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    text = (value or "").strip()
    if len(text) > MAX_SECRET_LENGTH:
        raise ValueError(f"A secret can have at most {MAX_SECRET_LENGTH} characters.")
    if len(text) < MIN_SECRET_LENGTH:
        return None
    return text


def _remember(value: str) -> None:
    redactor = known.redactor or _build()
    known.recent[value] = None
    known.recent_characters += len(value)
    for spelling in _spellings(value):
        redactor.remember(spelling)
    while (
        len(known.recent) > MAX_RECENT
        or known.recent_characters > MAX_RECENT_CHARACTERS
    ):
        oldest, _ = known.recent.popitem(last=False)
        known.recent_characters -= len(oldest)
        for spelling in _spellings(oldest):
            redactor.forget(spelling)


def _build() -> Redactor:
    """It takes time for each secret, so a new value is added to the old redactor."""
    with _lock:
        compiled: set[str] = set()
        for value in known.values:
            compiled |= _spellings(value)
        redactor = Redactor(list(known.keys), list(compiled), _simplify)
        for value in (*known.held, *known.recent):
            for spelling in _spellings(value):
                redactor.remember(spelling)
        known.redactor = redactor
        return redactor


def _register(table: set[str], entry: str) -> bool:
    """Whether it is new. The caller holds the lock."""
    if entry in table:
        return False
    if len(table) >= MAX_REGISTERED:
        raise ValueError(
            f"At most {MAX_REGISTERED} secrets, and as many keys, can be registered."
        )
    table.add(entry)
    return True


def _spellings(value: str) -> set[str]:
    """The value as it stands, and as a URL, a repr or JSON would write it."""
    if _TOKEN.fullmatch(value):  # the usual case, for which `quote` is too slow
        in_path = value.replace("+", "%2B").replace("=", "%3D")
        return {value, in_path, in_path.replace("/", "%2F")}
    import json
    from urllib.parse import quote, quote_plus

    raw = value.encode(errors="replace")
    escaped = (repr(value)[1:-1], repr(raw)[2:-1], json.dumps(value)[1:-1])
    return {raw.decode(), quote(raw), quote(raw, safe=""), quote_plus(raw), *escaped}


def _simplify(value: Any) -> object:
    """Any object as a dict, list, bytes or text, which the redactor can walk."""
    kind = type(value)
    try:
        if isinstance(value, Mapping):
            return dict(value)
        names = _field_names(kind)
        if names is not None:
            present = [name for name in names if hasattr(value, name)]
            return {name: getattr(value, name) for name in present}
        if isinstance(value, list | tuple | Set | deque | UserList):
            return list(value)
        if isinstance(value, bytearray):
            return bytes(value)
        if isinstance(value, BaseException):
            return repr(value)
        return str(value)
    except Exception:
        return f"<unprintable {kind.__name__}>"


def _field_names(kind: Any) -> Iterable[str] | None:
    """A record's fields, without those that its author keeps out of its repr."""
    for attribute in ("__dataclass_fields__", "__pydantic_fields__"):
        declared = getattr(kind, attribute, None)
        if declared:
            return [name for name, field in declared.items() if field.repr]
    return getattr(kind, "__struct_fields__", None) or getattr(kind, "_fields", None)
