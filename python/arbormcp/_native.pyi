from collections.abc import Callable
from typing import Any, Final, TypeAlias, final

VERSION: Final[str]

# What a frame holds, by its kind:
#
#   kind          id                  text      body
#   REQUEST       int | str           method    params as JSON; b"{}" if absent or null
#   NOTIFICATION  None                method    the same
#   RESULT        int | str | None    ""        result as JSON
#   ERROR         int | str | None    ""        error as JSON
#   BATCH         None                ""        a list of frames
#   FAULT         int | str | None    message   the JSON-RPC error code
Frame: TypeAlias = tuple[int, Any, str, Any]

REQUEST: Final[int]
NOTIFICATION: Final[int]
RESULT: Final[int]
ERROR: Final[int]
BATCH: Final[int]
FAULT: Final[int]

@final
class Framer:
    """Splits a byte stream into frames, by newline or by `Content-Length` header."""

    def __new__(cls, max_bytes: int) -> Framer: ...
    def feed(self, chunk: bytes) -> list[Frame]: ...
    def finish(self) -> list[Frame]:
        """Whatever the end of input completes or cuts short."""

def parse(message: bytes, max_bytes: int) -> Frame:
    """One whole message, such as an HTTP body."""

def lines(messages: list[bytes]) -> bytes:
    """Each JSON message as one line, with any line break inside it escaped."""

def event(message: bytes) -> bytes:
    """One JSON message as a server-sent event."""

@final
class Redactor:
    """Masks secrets. `simplify` turns other objects into a dict, list or scalar."""

    def __new__(
        cls, keys: list[str], values: list[str], simplify: Callable[[Any], object]
    ) -> Redactor: ...
    def remember(self, value: str) -> None:
        """Mask one more value, of six bytes or more, at no cost in compiling."""

    def forget(self, value: str) -> None: ...
    def is_secret_key(self, key: object) -> bool: ...
    def redact(self, value: object) -> Any: ...

def backoff_delay(
    initial: float, multiplier: float, cap: float, jitter: float, retry: int, seed: int
) -> float:
    """Seconds to wait before retry number `retry`, counted from 0."""

@final
class Regex:
    """Matches in linear time. Raises ValueError for a pattern that it cannot read."""

    def __new__(cls, pattern: str) -> Regex: ...
    def is_match(self, text: str) -> bool: ...
