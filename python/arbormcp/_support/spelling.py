"""Finds environment variables that were probably meant to be settings."""

import os
from collections.abc import Iterator

_SETTINGS = """
    ALLOWED_HOSTS ALLOWED_ORIGINS ANSWER_TIMEOUT API_KEY AUTH_DISABLED BACKEND
    BODY_TIMEOUT CALLS_PER_MINUTE CALL_TIMEOUT CLEANUP_TIMEOUT CONFIRM DEBUG
    GRACE_PERIOD HTTP_CLIENT HTTP_HOST HTTP_SERVER LOGIN_ADVERTISE LOGIN_ALLOW
    LOGIN_CLIENT_ID LOGIN_CLIENT_SECRET LOGIN_GITHUB_URL LOGIN_PROVIDER
    LOGIN_REDIRECT_SCHEMES LOGIN_RESOURCE LOGIN_TENANTS LOGIN_UPSTREAM_SCOPES
    LOG_DIR LOG_FORMAT LOG_LEVEL MAX_BODY_BYTES MAX_IN_FLIGHT MAX_RESULT_BYTES
    MAX_RESULT_TOKENS OAUTH_ADVERTISE OAUTH_AUDIENCE OAUTH_CLIENT_IDS OAUTH_GRANTS
    OAUTH_IMPLIES OAUTH_INTROSPECT OAUTH_ISSUER OAUTH_JWKS_URI OAUTH_RESOURCE
    OAUTH_SCOPES OAUTH_SCOPE_PREFIX OAUTH_TENANTS READ_ONLY SESSION_TTL
    STARTUP_TIMEOUT STATE_KEY STORE_URL TASK_TTL TELEMETRY TLS_CERTFILE TLS_KEYFILE
    TOOLS TRANSPORT UVLOOP WORKERS
"""
VARIABLES = frozenset(f"MCP_{name}" for name in _SETTINGS.split())

# Hosts and applications have MCP_ variables of their own, so only a slip counts.
_LIKENESS = 0.85


def misspelt_variables() -> Iterator[str]:
    """A sentence for each. A slip in `MCP_READ_ONLY` would let writes through."""
    for name in sorted(os.environ):
        if name in VARIABLES or not name.upper().startswith("MCP_"):
            continue
        if name.startswith("MCP_UPSTREAM_") or not os.environ[name].strip():
            continue
        from difflib import get_close_matches

        by_letters = {_letters(variable): variable for variable in VARIABLES}
        for close in get_close_matches(_letters(name), by_letters, 1, _LIKENESS):
            meant = by_letters[close]
            if meant not in os.environ:
                yield f"{name} is not a setting of arbormcp. Did you mean {meant}?"


def _letters(variable: str) -> str:
    return variable.upper().removeprefix("MCP_").replace("_", "")
