"""How a call fails when the server has given no answer of its own."""

from collections.abc import Iterator
from contextlib import contextmanager

from arbormcp._wire.errors import Error


class ConnectionFailed(Error):
    """The server could not be reached, went away, or did not speak MCP.

    `may_have_run` is false only when the request certainly had no effect, so that it
    is safe to send again. `status` is the HTTP status, if there was one.
    """

    def __init__(
        self, message: str, *, may_have_run: bool = False, status: int | None = None
    ) -> None:
        super().__init__(message)
        self.may_have_run = may_have_run
        self.status = status

    @property
    def retryable(self) -> bool:
        """Whether `arbormcp.retry.retry` tries again."""
        return not self.may_have_run and self.status in (None, 408, 429)


class SignInFailed(ConnectionFailed):
    """No token could be had from the server's authorization server."""

    @property
    def retryable(self) -> bool:
        """Never: another try would open another browser window."""
        return False


class TLSRefused(ConnectionFailed):
    """One side has rejected the other's certificate or TLS settings."""

    @property
    def retryable(self) -> bool:
        """Never: it would do so again."""
        return False


class SessionExpired(ConnectionFailed):
    """The server has forgotten the session, and so has not run the request."""


class TimedOut(Error, TimeoutError):
    """The time ran out and the request was cancelled. It may have run."""

    retryable = False


@contextmanager
def call_has_begun() -> Iterator[None]:
    """Around what follows a call's first request: a later round, or a user's callback.

    A `ConnectionFailed` from there may be right that its own request had no effect.
    But the caller would take that to be true of the call, and send it again.
    """
    try:
        yield
    except ConnectionFailed as error:
        error.may_have_run = True
        raise


def not_mcp(reason: object) -> ConnectionFailed:
    """The error for an answer that has the wrong shape."""
    message = f"The server's answer is not MCP: {str(reason).removesuffix('.')}."
    return ConnectionFailed(message, may_have_run=True)
