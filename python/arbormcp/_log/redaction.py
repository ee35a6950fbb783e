"""What the process knows to be secret, and the redactor built from it."""

import threading
from collections import UserList, deque
from collections.abc import Iterable, Mapping, Set
from typing import Any

from arbormcp._native import Redactor

MIN_SECRET_LENGTH = (
    6  # anything shorter turns up in ordinary text, where masking it gives it away
)
MAX_SECRET_LENGTH = 16_384
MAX_REGISTERED = 1024
MAX_RECENT = 128

_lock = threading.RLock()  # a signal handler may log while its own thread holds this
_keys: set[str] = set()
_values: set[str] = set()
_recent: dict[str, None] = {}  # oldest first
_redactor: Redactor | None = None


def redact(value: object) -> Any:
    """A copy of `value` with its secrets replaced by `[REDACTED]`.

    Mappings and records (dataclasses, Structs, pydantic models, named tuples) come back as dicts, other
    collections as lists or tuples, and any other object as its redacted text.
    """
    return (_redactor or _build()).redact(value)


def add_secret(value: str | bytes | None) -> None:
    """Mask this value wherever it appears. `None` and values under 6 characters are ignored."""
    text = (
        value.decode(errors="replace") if isinstance(value, bytes) else value or ""
    ).strip()
    if len(text) > MAX_SECRET_LENGTH:
        raise ValueError(f"A secret can have at most {MAX_SECRET_LENGTH} characters.")
    if len(text) >= MIN_SECRET_LENGTH:
        _register(_values, text)


def add_secret_key(name: str) -> None:
    """Mask whatever is under a key that ends in `name`, whatever its case and punctuation."""
    if not any(character.isalnum() for character in name):
        raise ValueError(f"A secret key needs a letter or a digit, not {name!r}.")
    _register(_keys, name)


def touch_secrets(values: Iterable[str]) -> None:
    """Mask these while they are among the most recently used: per-user tokens come without end."""
    global _redactor
    with _lock:
        for value in values:
            if value in _recent:
                del _recent[value]
            elif MIN_SECRET_LENGTH <= len(value) <= MAX_SECRET_LENGTH:
                _redactor = None
            else:
                continue
            _recent[value] = None
        while len(_recent) > MAX_RECENT:
            del _recent[next(iter(_recent))]


def is_secret_key(name: str) -> bool:
    # Built without the values, which are slow to compile and can change with every request.
    return Redactor(list(_keys), [], _simplify).is_secret_key(name)


def _build() -> Redactor:
    global _redactor
    with _lock:
        values = [
            spelling for value in {*_values, *_recent} for spelling in _spellings(value)
        ]
        _redactor = Redactor(list(_keys), values, _simplify)
        return _redactor


def _register(table: set[str], entry: str) -> None:
    global _redactor
    with _lock:
        if entry in table:
            return
        if len(table) >= MAX_REGISTERED:
            raise ValueError(
                f"At most {MAX_REGISTERED} secrets, and as many keys, can be registered."
            )
        table.add(entry)
        _redactor = None


def _spellings(value: str) -> set[str]:
    """The value as it stands, and as a URL, a repr or JSON would write it."""
    if value.isascii() and value.replace("-", "").replace("_", "").isalnum():
        return {value}
    import json
    from urllib.parse import quote, quote_plus

    raw = value.encode(errors="replace")
    escaped = (repr(value)[1:-1], repr(raw)[2:-1], json.dumps(value)[1:-1])
    return {raw.decode(), quote(raw), quote(raw, safe=""), quote_plus(raw), *escaped}


def _simplify(value: Any) -> object:
    kind = type(value)
    try:
        if isinstance(value, Mapping):
            return dict(value)
        if (names := _field_names(kind)) is not None:
            return {
                name: getattr(value, name) for name in names if hasattr(value, name)
            }
        if isinstance(value, list | tuple | Set | deque | UserList):
            return list(value)
        if isinstance(value, bytearray):
            return bytes(value)
        return repr(value) if isinstance(value, BaseException) else str(value)
    except Exception:
        return f"<unprintable {kind.__name__}>"


def _field_names(kind: Any) -> Iterable[str] | None:
    """A record's fields, without those that its author keeps out of its repr."""
    if declared := getattr(kind, "__dataclass_fields__", None) or getattr(
        kind, "__pydantic_fields__", None
    ):
        return [name for name, field in declared.items() if field.repr]
    return getattr(kind, "__struct_fields__", None) or getattr(kind, "_fields", None)
