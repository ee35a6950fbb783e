"""Request headers: checking them, finding the secrets in them, and adding the current trace."""

import re
import sys
from base64 import b64decode
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from urllib.parse import quote

from arbormcp._log.redaction import is_secret_key

_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_COOKIE_MARKS = "!#$%&'()*+,/:<=>?@[]^`{|}"
_VALUE = re.compile(r"[\t -~]*")


def checked(headers: Mapping[str, str] | None) -> dict[str, str]:
    """Lower-case names and trimmed values: a token read from a file ends in a newline."""
    clean = {
        name.strip().lower(): value.strip() for name, value in (headers or {}).items()
    }
    for name, value in clean.items():
        if not _NAME.fullmatch(name):
            raise ValueError(
                "A header's name is empty, or has a character that HTTP does not allow."
            )
        if not _VALUE.fullmatch(value):
            raise ValueError(f"The {name} header must be one line of printable ASCII.")
    return clean


def cookie_header(given: str | None, cookies: Mapping[str, str]) -> str:
    """Adds cookies to a header. What could end a name or a value is escaped."""
    pairs = [given] if given else []
    for name, value in cookies.items():
        pairs.append(f"{quote(name, safe='')}={quote(value, safe=_COOKIE_MARKS)}")
    return "; ".join(pairs)


def secrets_in(pairs: Iterable[tuple[str, str]]) -> Iterator[str]:
    """The parts of these headers or query parameters that could turn up alone in a log."""
    for name, value in pairs:
        is_key = name.lower().endswith("key") and "idempotency" not in name.lower()
        if name == "cookie":
            yield from (cookie.partition("=")[2].strip() for cookie in value.split(";"))
        elif is_key or is_secret_key(name):
            scheme, _, credentials = value.partition(" ")
            yield credentials.strip() if scheme.isalpha() and credentials else value
            if scheme.lower() == "basic":
                with suppress(ValueError):
                    user, _, password = b64decode(credentials).decode().partition(":")
                    yield password or user


def trace_headers() -> dict[str, str]:
    """W3C Trace Context for the current span, if the program uses OpenTelemetry."""
    trace = sys.modules.get("opentelemetry.trace")
    if (
        trace is None
        or not (span := trace.get_current_span().get_span_context()).is_valid
    ):
        return {}
    headers = {
        "traceparent": f"00-{span.trace_id:032x}-{span.span_id:016x}-{span.trace_flags:02x}"
    }
    if span.trace_state:
        headers["tracestate"] = span.trace_state.to_header()
    if propagation := sys.modules.get("opentelemetry.baggage.propagation"):
        propagation.W3CBaggagePropagator().inject(headers)
    return headers
