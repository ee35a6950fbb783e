"""Request headers: checks them, finds their secrets, and adds the current trace."""

import re
import sys
from base64 import b64decode
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from arbormcp._log.redaction import is_secret_key

TOKEN = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)  # a header's name, or a method

HEADER_VALUE = re.compile(r"[\t -~]*")


def checked(headers: Mapping[str, str] | None) -> dict[str, str]:
    """Lower-case names and trimmed values: a token from a file ends in a newline.

    Raises `ValueError` for what HTTP cannot carry, without quoting it.
    """
    clean = {}
    for given_name, given_value in (headers or {}).items():
        name = given_name.strip().lower()
        value = given_value.strip()
        if not TOKEN.fullmatch(name):
            raise ValueError(
                "A header's name is empty, or has a character that HTTP does not allow."
            )
        if not HEADER_VALUE.fullmatch(value):
            raise ValueError(f"The {name} header must be one line of printable ASCII.")
        clean[name] = value
    return clean


def secrets_in(pairs: Iterable[tuple[str, str]]) -> Iterator[str]:
    """The parts of these headers or parameters that could turn up alone in a log."""
    for name, value in pairs:
        is_key = name.lower().endswith("key") and "idempotency" not in name.lower()
        if name == "cookie":
            for cookie in value.split(";"):
                yield cookie.partition("=")[2].strip()
        elif is_key or is_secret_key(name):
            yield from _credentials(value)


def trace_headers() -> dict[str, str]:
    """W3C Trace Context for the current span, if the program uses OpenTelemetry."""
    trace = sys.modules.get("opentelemetry.trace")
    if trace is None:
        return {}
    span = trace.get_current_span().get_span_context()
    if not span.is_valid:
        return {}
    parent = f"00-{span.trace_id:032x}-{span.span_id:016x}-{span.trace_flags:02x}"
    headers = {"traceparent": parent}
    if span.trace_state:
        headers["tracestate"] = span.trace_state.to_header()
    baggage = sys.modules.get("opentelemetry.baggage.propagation")
    if baggage:
        baggage.W3CBaggagePropagator().inject(headers)
    return headers


def _credentials(value: str) -> Iterator[str]:
    """The value without its scheme, and the password inside a Basic login."""
    scheme, _, credentials = value.partition(" ")
    if not (scheme.isalpha() and credentials):
        yield value
        return
    yield credentials.strip()
    if scheme.lower() == "basic":
        with suppress(ValueError):
            user, _, password = b64decode(credentials).decode().partition(":")
            yield password or user
