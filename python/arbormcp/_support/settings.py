"""The table of settings. An argument beats the environment, which beats the default.

To add a setting, give it a row in `GROUPS` and one in docs/settings.md, and read it
with `setting` or `from_env`. Its flag and the check for misspellings follow from that.
"""

import logging
import math
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from msgspec import Struct

from arbormcp._wire.errors import StartupError

T = TypeVar("T")
Parser = Callable[[Any], T]  # Its ValueError completes the sentence "It must be ...".

MIB = 1024 * 1024
LONGEST_SECONDS = 1e9  # What stands for `inf`, which would overflow timers.

# The names of Python, MCP, syslog, Java, Node and .NET, each at the nearest level.
_LEVEL_NAMES = {
    logging.DEBUG: "debug trace verbose all notset silly fine finer finest",
    logging.INFO: "info information informational notice success",
    logging.WARNING: "warning warn",
    logging.ERROR: "error err severe exception",
    logging.CRITICAL: "critical crit fatal alert emergency emerg panic",
    logging.CRITICAL + 1: "off none silent",
}


def text(value: Any) -> str:
    if not (stripped := str(value).strip()):
        raise ValueError("non-empty")
    return stripped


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
            return min(float(value), LONGEST_SECONDS)
    except (TypeError, ValueError):
        pass
    raise ValueError("a positive number of seconds")


def items(value: str | Sequence[str]) -> tuple[str, ...]:
    parts = value.split(",") if isinstance(value, str) else value
    return tuple(part.strip() for part in parts if part.strip())


def quoted_items(value: str) -> list[str]:
    """Like `items`, where a name in quotes may hold commas. Quotes come out double."""
    value = re.sub("[“”„]", '"', value)
    value = re.sub(
        r"""(^|[=,\s])['\u2018]([^"]*?)['\u2019](?=[=,\s]|$)""", r'\1"\2"', value
    )
    if value.count('"') % 2:
        raise ValueError("written with its quotes in pairs")
    parts = re.findall(r'(?:[^,"]|"[^"]*")+', value)
    return [part.strip() for part in parts if part.strip()]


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
    redis, _, kind = scheme.partition("+")
    is_redis = redis in ("redis", "rediss") and kind in ("", "cluster", "sentinel")
    if not (is_redis or scheme in ("unix", "sqlite")) or not rest:
        raise ValueError(
            "sqlite:///FILE, or a redis://, rediss://, redis+sentinel://, "
            "redis+cluster://, valkey:// or unix:// URL"
        )
    return f"{scheme}://{rest}"


def _hosts(value: str | Sequence[str]) -> tuple[str, ...]:
    if any("/" in host or " " in host for host in items(value)):
        raise ValueError(
            "comma-separated host names without a scheme, such as mcp.example.com"
        )
    return items(value)


def _origins(value: str | Sequence[str]) -> tuple[str, ...]:
    origins = tuple(origin.rstrip("/") for origin in items(value))
    for origin in origins:
        is_origin = "://" in origin and origin.count("/") == 2 and " " not in origin
        if origin != "*" and not is_origin:
            raise ValueError(
                "comma-separated origins with a scheme and no path, "
                "such as https://app.example.com"
            )
    return origins


def _endpoint_path(value: str) -> str:
    path = "/" + text(value).strip("/")
    is_path = re.fullmatch(r"/|(/(?!\.)[\w.~@+-]+)+", path)
    if not is_path or path in ("/healthz", "/readyz"):
        raise ValueError("a path such as /shop/mcp, with no host and no query")
    return path


def words(value: str) -> list[str]:
    return value.replace(",", " ").split()


def _words_or_none(value: str) -> list[str]:
    """An empty variable is an unset one, so an empty list needs a word."""
    return [] if value.lower() == "none" else words(value)


def _scope_hierarchy(value: str) -> dict[str, list[str]]:
    implies: dict[str, list[str]] = {}
    for rule in quoted_items(value):
        parts = re.fullmatch(r'("[^"]+"|[^\s="]+)\s*=([^="]+)', rule)
        if parts is None:
            raise ValueError('a list such as: admin=write billing, "Sales EU"=read')
        implies.setdefault(parts[1].strip('"'), []).extend(parts[2].split())
    return implies


def _pairs(value: str) -> dict[str, str]:
    pairs = [part.partition("=") for part in items(value.replace("&", ","))]
    if not pairs or not all(name and sign for name, sign, _ in pairs):
        raise ValueError("comma-separated pairs, each a name, = and a value")
    return {name: given for name, _, given in pairs}


def _id_and_secret(value: str) -> tuple[str, str]:
    client_id, _, secret = value.partition(":")
    return client_id, secret


def _destination(value: str) -> str:
    """Empty for none. A switch, as in `MCP_TRACE=1`, is not taken for a file's name."""
    word = text(value).lower()
    if word in ("false", "0", "no", "off", "none"):
        return ""
    if word in ("stderr", "/dev/stderr"):
        return "stderr"
    if word in ("true", "1", "yes", "on", "-", "stdout", "/dev/stdout"):
        raise ValueError("the path of a file, or stderr")
    return text(value)


def _log_level(value: str | int) -> int:
    name = str(value).strip().lower()
    if name.isdecimal():
        return int(name)
    for level, names in _LEVEL_NAMES.items():
        if name in names.split():
            return level
    usual = (names.split()[0] for names in _LEVEL_NAMES.values())
    raise ValueError(f"one of {', '.join(usual)}")


class Setting(Struct, frozen=True):
    """One environment variable.

    Attributes:
        default: As a user would write it, so it too is parsed. None stays None.
        secret: It gets no flag, since others can see a command line, and is in no repr.
        restricts: The server allows more without it, so a misspelling stops the start.
    """

    variable: str
    parse: Parser[Any]
    default: Any = None
    secret: bool = False
    restricts: bool = False


GROUPS = {
    "server": [
        Setting("MCP_TRANSPORT", transports, "stdio"),
        Setting("MCP_BACKEND", choice("asyncio", "trio"), "asyncio"),
        Setting("MCP_UVLOOP", boolean, True),
        Setting("MCP_STATE_KEY", state_keys, secret=True),
        Setting("MCP_STORE_URL", store_url, secret=True),
        Setting("MCP_TOOLS", str, restricts=True),
        Setting("MCP_READ_ONLY", boolean, False, restricts=True),
        Setting("MCP_CONFIRM", choice("destructive", "none"), "none", restricts=True),
        Setting("MCP_APPROVAL_PAGE", boolean, True, restricts=True),
        Setting("MCP_MAX_RESULT_TOKENS", integer(1)),
        Setting("MCP_DEBUG", boolean, False),
        Setting("MCP_TELEMETRY", boolean, False),
        Setting("MCP_METRICS", boolean, False),
        Setting("MCP_AUDIT_LOG", _destination, restricts=True),
        Setting("MCP_AUDIT_ARGUMENTS", boolean, False),
        Setting("MCP_TRACE", _destination),
        Setting("MCP_LOG_LEVEL", _log_level, "info"),
        Setting("MCP_LOG_FORMAT", choice("text", "json"), "text"),
        Setting("MCP_LOG_DIR", text),
    ],
    "client": [
        Setting("MCP_HTTP_CLIENT", choice("auto", "httpx", "aiohttp"), "auto"),
        Setting("MCP_CLIENT_KEY", text, secret=True),
    ],
    "HTTP": [
        Setting("MCP_HTTP_HOST", text, restricts=True),
        Setting("PORT", integer(0, 65535), 8080),
        Setting("MCP_HTTP_PATH", _endpoint_path),
        Setting("MCP_API_KEY", text, secret=True),
        Setting("MCP_AUTH_DISABLED", boolean, False),
        Setting("MCP_ALLOWED_HOSTS", _hosts, (), restricts=True),
        Setting("MCP_ALLOWED_ORIGINS", _origins, (), restricts=True),
        Setting("MCP_HTTP_SERVER", choice("hypercorn", "uvicorn")),
        Setting("MCP_WORKERS", integer(1, 1024), 1),
        Setting("MCP_TLS_CERTFILE", text, restricts=True),
        Setting("MCP_TLS_KEYFILE", text),
    ],
    "OAuth": [
        Setting("MCP_OAUTH_ISSUER", text),
        Setting("MCP_OAUTH_AUDIENCE", text),
        Setting("MCP_OAUTH_SCOPES", words, "", restricts=True),
        Setting("MCP_OAUTH_RESOURCE", text),
        Setting("MCP_OAUTH_ADVERTISE", _words_or_none),
        Setting("MCP_OAUTH_IMPLIES", _scope_hierarchy),
        Setting("MCP_OAUTH_GRANTS", words, "", restricts=True),
        Setting("MCP_OAUTH_SCOPE_PREFIX", str, "", restricts=True),
        Setting("MCP_OAUTH_TENANTS", words, "", restricts=True),
        Setting("MCP_OAUTH_CLIENT_IDS", words, "", restricts=True),
        Setting("MCP_OAUTH_JWKS_URI", text),
        Setting("MCP_OAUTH_INTROSPECT", _id_and_secret, secret=True, restricts=True),
    ],
    "Login": [
        Setting("MCP_LOGIN_PROVIDER", str, ""),
        Setting("MCP_LOGIN_CLIENT_ID", str, ""),
        Setting("MCP_LOGIN_CLIENT_SECRET", str, "", secret=True),
        Setting("MCP_LOGIN_RESOURCE", str, ""),
        Setting("MCP_LOGIN_ALLOW", text, restricts=True),
        Setting("MCP_LOGIN_UPSTREAM_SCOPES", words, ""),
        Setting("MCP_LOGIN_ADVERTISE", _words_or_none),
        Setting("MCP_LOGIN_TENANTS", words, "", restricts=True),
        Setting("MCP_LOGIN_REDIRECT_SCHEMES", _words_or_none, restricts=True),
        Setting("MCP_LOGIN_REDIRECT_URIS", words, restricts=True),
        Setting("MCP_LOGIN_PROVIDER_PARAMETERS", _pairs),
        Setting("MCP_LOGIN_GITHUB_URL", text, restricts=True),
        Setting("MCP_LOGIN_CLIENT_DOCUMENTS", boolean, True, restricts=True),
        Setting("MCP_LOGIN_DOCUMENTS_PROXY", text, secret=True),
        Setting("MCP_LOGIN_ASSERTION_ISSUERS", words, ""),
        Setting("MCP_LOGIN_ASSERTION_CLIENTS", _pairs, secret=True, restricts=True),
    ],
    "limit": [
        Setting("MCP_MAX_BODY_BYTES", integer(1), 4 * MIB),
        Setting("MCP_MAX_RESULT_BYTES", integer(1), 16 * MIB),
        Setting("MCP_MAX_IN_FLIGHT", integer(1), 10_000),
        Setting("MCP_CALLS_PER_MINUTE", integer(1), restricts=True),
        Setting("MCP_CALL_TIMEOUT", seconds, 600),
        Setting("MCP_ANSWER_TIMEOUT", seconds, 900),
        Setting("MCP_BODY_TIMEOUT", seconds, 30),
        Setting("MCP_TASK_TTL", seconds, 86_400),
        Setting("MCP_TASK_WAIT", seconds, 25),
        Setting("MCP_SESSION_TTL", seconds, 7 * 86_400),
        Setting("MCP_STARTUP_TIMEOUT", seconds, 300),
        Setting("MCP_GRACE_PERIOD", seconds, 10),
        Setting("MCP_CLEANUP_TIMEOUT", seconds, 5),
    ],
}
SETTINGS = {one.variable: one for group in GROUPS.values() for one in group}


def is_set(variable: str) -> bool:
    """Whether the environment has this variable. An empty one counts as unset."""
    return bool(os.environ.get(variable, "").strip())


def setting(
    variable: str, argument: Any = None, *, parse: Parser[Any] | None = None
) -> Any:
    """The value of a setting: `argument`, or if that is None, the environment's.

    `parse` replaces the table's parser, for a grammar that lives with its feature.
    `StartupError` names the variable but not the value, which may be a secret.
    """
    row, given = SETTINGS[variable], argument is not None
    value = argument if given else os.environ.get(variable, "").strip() or row.default
    if value is None:
        return None
    try:
        return (parse or row.parse)(value)
    except ValueError as error:
        source = f"The argument that overrides {variable}" if given else variable
        raise StartupError(f"{source} must be {error}.") from None


def from_env(variable: str) -> Any:
    """A dataclass field that falls back on a setting. `resolve` fills it in."""
    shown = not SETTINGS[variable].secret
    return field(default=None, repr=shown, metadata={"variable": variable})


def resolve(settings: Any) -> None:
    """Parse, or fill in, each `from_env` field of a frozen dataclass."""
    for spec in fields(settings):
        if spec.metadata:
            value = setting(spec.metadata["variable"], getattr(settings, spec.name))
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
        task_wait: How long a client without Tasks waits before a call is handed over.
        session_ttl: How long a session lasts.
        startup_timeout: For each step of start-up.
        grace_period: For running calls to finish at shutdown.
        cleanup_timeout: For each step of cleanup, after a call or at shutdown.
    """

    max_body_bytes: int = from_env("MCP_MAX_BODY_BYTES")
    max_result_bytes: int = from_env("MCP_MAX_RESULT_BYTES")
    max_in_flight: int = from_env("MCP_MAX_IN_FLIGHT")
    calls_per_minute: int | None = from_env("MCP_CALLS_PER_MINUTE")
    call_timeout: float = from_env("MCP_CALL_TIMEOUT")
    answer_timeout: float = from_env("MCP_ANSWER_TIMEOUT")
    body_timeout: float = from_env("MCP_BODY_TIMEOUT")
    task_ttl: float = from_env("MCP_TASK_TTL")
    task_wait: float = from_env("MCP_TASK_WAIT")
    session_ttl: float = from_env("MCP_SESSION_TTL")
    startup_timeout: float = from_env("MCP_STARTUP_TIMEOUT")
    grace_period: float = from_env("MCP_GRACE_PERIOD")
    cleanup_timeout: float = from_env("MCP_CLEANUP_TIMEOUT")

    def __post_init__(self) -> None:
        resolve(self)
