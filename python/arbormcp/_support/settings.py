"""Settings: an argument beats the environment, which beats the default."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from arbormcp._wire.errors import StartupError

T = TypeVar("T")
Parser = Callable[[Any], T]

MIB = 1024 * 1024


def setting(variable: str, parse: Parser[T], default: T, argument: Any = None) -> T:
    """Errors name the variable and never repeat the value, which may be a secret."""
    if argument is None:
        argument = os.environ.get(variable, "").strip()
        if not argument:
            return default
    try:
        return parse(argument)
    except ValueError as error:
        raise StartupError(
            f"{variable} (or the argument that overrides it) must be {error}."
        ) from None


def choice(*options: str) -> Parser[str]:
    def parse(value: Any) -> str:
        if (chosen := str(value).strip().lower()) not in options:
            raise ValueError("one of: " + ", ".join(options))
        return chosen

    return parse


def boolean(value: Any) -> bool:
    yes = ("true", "1", "yes", "on")
    return choice(*yes, "false", "0", "no", "off")(value) in yes


def integer(low: int, high: float = math.inf) -> Parser[int]:
    def parse(value: Any) -> int:
        if str(value).strip().isdecimal() and low <= int(value) <= high:
            return int(value)
        if high == math.inf:
            raise ValueError(f"a whole number from {low} up")
        raise ValueError(f"a whole number from {low} to {high}")

    return parse


def seconds(value: Any) -> float:
    try:
        if float(value) > 0:
            return min(float(value), 1e9)  # `inf` would overflow timers.
    except (TypeError, ValueError):
        pass
    raise ValueError("a positive number of seconds")


def items(value: str | Sequence[str]) -> tuple[str, ...]:
    parts = value.split(",") if isinstance(value, str) else value
    return tuple(part.strip() for part in parts if part.strip())


def transports(value: str | Sequence[str]) -> frozenset[str]:
    chosen = frozenset(name.lower().replace("streamable-", "") for name in items(value))
    if not chosen or not chosen <= {"stdio", "http"}:
        raise ValueError("stdio, http, or stdio,http")
    return chosen


def state_keys(value: str | Sequence[str]) -> tuple[str, ...]:
    keys = items(value)
    if not keys or any(len(key.encode()) < 32 for key in keys):
        raise ValueError("one or more comma-separated keys of at least 32 bytes each")
    return keys


def store_url(value: str) -> str:
    scheme, _, rest = value.strip().partition("://")
    scheme = scheme.lower().replace("valkey", "redis")
    if scheme not in ("redis", "rediss", "unix") or not rest:
        raise ValueError("a redis://, rediss://, valkey://, valkeys:// or unix:// URL")
    return f"{scheme}://{rest}"


def from_env(variable: str, parse: Parser[T], default: T, *, secret: bool = False) -> T:
    """A dataclass field that falls back on `variable`. `resolve` fills it in."""
    metadata = {"setting": (variable, parse, default)}
    unset: Any = field(default=None, repr=not secret, metadata=metadata)
    return unset  # type: ignore[no-any-return]


def resolve(settings: Any) -> None:
    for spec in fields(settings):
        if spec.metadata:
            variable, parse, default = spec.metadata["setting"]
            value = setting(variable, parse, default, getattr(settings, spec.name))
            object.__setattr__(settings, spec.name, value)


@dataclass(frozen=True, kw_only=True, eq=False)
class Limits:
    """The limits that can be changed. Times are in seconds.

    One that is left out comes from the `MCP_` variable of the same name, or takes its
    default. Raises `StartupError` for a value that is out of range.

    Args:
        max_body_bytes: The largest message, on either transport.
        max_result_bytes: The largest result.
        max_in_flight: How many calls and tasks run at once. Others are refused.
        calls_per_minute: The rate limit of each principal. There is none by default.
        call_timeout: For one run of a handler that has no `timeout` of its own.
        answer_timeout: For the user to answer a question.
        body_timeout: For an HTTP body to arrive.
        task_ttl: How long a task and its result are kept.
        session_ttl: How long a session lasts.
        startup_timeout: For each step of start-up.
        grace_period: For running calls to finish at shutdown.
        cleanup_timeout: For each step of cleanup, after a call or at shutdown.
    """

    max_body_bytes: int = from_env("MCP_MAX_BODY_BYTES", integer(1), 4 * MIB)
    max_result_bytes: int = from_env("MCP_MAX_RESULT_BYTES", integer(1), 16 * MIB)
    max_in_flight: int = from_env("MCP_MAX_IN_FLIGHT", integer(1), 10_000)
    calls_per_minute: int | None = from_env("MCP_CALLS_PER_MINUTE", integer(1), None)
    call_timeout: float = from_env("MCP_CALL_TIMEOUT", seconds, 600.0)
    answer_timeout: float = from_env("MCP_ANSWER_TIMEOUT", seconds, 900.0)
    body_timeout: float = from_env("MCP_BODY_TIMEOUT", seconds, 30.0)
    task_ttl: float = from_env("MCP_TASK_TTL", seconds, 86_400.0)
    session_ttl: float = from_env("MCP_SESSION_TTL", seconds, 7 * 86_400.0)
    startup_timeout: float = from_env("MCP_STARTUP_TIMEOUT", seconds, 300.0)
    grace_period: float = from_env("MCP_GRACE_PERIOD", seconds, 10.0)
    cleanup_timeout: float = from_env("MCP_CLEANUP_TIMEOUT", seconds, 5.0)

    def __post_init__(self) -> None:
        resolve(self)
