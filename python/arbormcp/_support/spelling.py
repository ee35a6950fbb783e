"""Finds environment variables that were probably meant to be settings."""

import os
from collections.abc import Iterator

from arbormcp._support.settings import SETTINGS, Setting, is_set
from arbormcp._wire.errors import StartupError

# Hosts and applications have MCP_ variables of their own, so only a slip counts.
_LIKENESS = 0.85
# The user chooses the rest of these names.
_FAMILIES = ("MCP_UPSTREAM_", "MCP_INPUT_")
# What people guess that a setting is called, after the prefix. An application may read
# such a name itself, so a guess never stops the start. Those that hosts read are left
# out: TIMEOUT, TOOL_TIMEOUT and CLIENT_SECRET.
_GUESSES = {
    "PORT": "PORT HTTP_PORT SERVER_PORT LISTEN_PORT",
    "MCP_HTTP_HOST": "HOST HOSTNAME SERVER_HOST LISTEN_HOST LISTEN BIND BIND_ADDRESS",
    "MCP_HTTP_PATH": "PATH BASE_PATH ENDPOINT_PATH",
    "MCP_STORE_URL": "STORE STORAGE STORAGE_URL REDIS REDIS_URL VALKEY_URL",
    "MCP_API_KEY": "KEY KEYS TOKEN API_TOKEN AUTH_KEY AUTH_TOKEN BEARER_TOKEN",
    "MCP_STATE_KEY": "SECRET SECRET_KEY SIGNING_KEY SESSION_SECRET",
    "MCP_AUTH_DISABLED": "NO_AUTH DISABLE_AUTH",
    "MCP_ALLOWED_HOSTS": "HOSTS TRUSTED_HOSTS",
    "MCP_ALLOWED_ORIGINS": "ORIGINS CORS CORS_ORIGIN CORS_ORIGINS",
    "MCP_TLS_CERTFILE": "CERT CERTFILE TLS_CERT SSL_CERT SSL_CERTFILE",
    "MCP_TLS_KEYFILE": "KEYFILE TLS_KEY SSL_KEY SSL_KEYFILE",
    "MCP_OAUTH_ISSUER": "ISSUER ISSUER_URL OIDC_ISSUER",
    "MCP_OAUTH_AUDIENCE": "AUDIENCE OIDC_AUDIENCE",
    "MCP_OAUTH_SCOPES": "SCOPES REQUIRED_SCOPES",
    "MCP_LOGIN_PROVIDER": "LOGIN",
    "MCP_TOOLS": "ALLOWED_TOOLS ENABLED_TOOLS",
    "MCP_AUDIT_LOG": "AUDIT AUDIT_FILE AUDIT_PATH AUDIT_LOG_FILE AUDIT_LOG_PATH",
    "MCP_CALLS_PER_MINUTE": "RATE_LIMIT",
    "MCP_WORKERS": "NUM_WORKERS WORKER_COUNT PROCESSES",
}


def refuse_misspelt_restrictions() -> None:
    """Raises `StartupError`: a slip in `MCP_READ_ONLY` would let writes through."""
    for name, meant, is_slip in _misspellings():
        if is_slip and meant.restricts:
            raise StartupError(
                f"{_suggestion(name, meant)} Without it the server would allow more. "
                f"If {name} is for another program, set {meant.variable} as well."
            )


def misspelt_variables() -> list[str]:
    """A warning for each misspelling that `refuse_misspelt_restrictions` lets pass."""
    return [
        _suggestion(name, meant)
        for name, meant, is_slip in _misspellings()
        if not (is_slip and meant.restricts)
    ]


def _suggestion(name: str, meant: Setting) -> str:
    return f"{name} is not a setting of arbormcp. Did you mean {meant.variable}?"


def _misspellings() -> Iterator[tuple[str, Setting, bool]]:
    """Each variable that resembles an unset setting, that, and whether by a slip."""
    for name in sorted(name for name in os.environ if "MCP" in name.upper()):
        if name in SETTINGS or name.startswith(_FAMILIES) or not is_set(name):
            continue
        # Kubernetes sets MCP_PORT to such an address, for a service named mcp.
        if not (typed := _stem(name)) or os.environ[name].startswith("tcp://"):
            continue
        guessed = _guessed(typed)
        meant = guessed or _nearest(typed)
        if meant is not None and not is_set(meant.variable):
            yield name, meant, guessed is None


def _guessed(typed: str) -> Setting | None:
    for variable, guesses in _GUESSES.items():
        if typed in guesses.replace("_", "").split():
            return SETTINGS[variable]
    return None


def _nearest(typed: str) -> Setting | None:
    from difflib import get_close_matches

    by_stem = {_stem(variable): one for variable, one in SETTINGS.items()}
    close = get_close_matches(typed, by_stem, 1, _LIKENESS)
    return by_stem[close[0]] if close else None


def _stem(variable: str) -> str:
    """The letters after the prefix `MCP_` or `ARBORMCP_`. Empty without that prefix."""
    letters = "".join(filter(str.isalnum, variable.upper())).removeprefix("ARBOR")
    return letters[3:] if letters.startswith("MCP") else ""
