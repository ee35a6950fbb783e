"""The error family, and the JSON-RPC codes that it travels under."""

from typing import Any, Literal

INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
HEADER_MISMATCH = -32020
CAPABILITY_REQUIRED = -32021
UNSUPPORTED_VERSION = -32022

# MCP reserves -32768..-32000, so the server's own refusals take an HTTP status as code.
FORBIDDEN = 403
RATE_LIMITED = 429
UNAVAILABLE = 503


class Error(Exception):
    """The base of every arbormcp exception."""


class DefinitionError(Error):
    """A declaration is wrong. The message names the function and the fix."""


class StartupError(Error):
    """The server could not start. Whatever had started has been shut down."""


class ToolError(Error):
    """A failure that the model should read: its text becomes an `isError` result."""

    # It came in the place of an answer, so the work may have been done all the same.
    _may_have_run = False
    # What the audit log says of it. The text itself may hold a caller's data.
    _audit_detail: str | None = None


class Denied(ToolError):
    """One of our guards has kept a call from running. `cause` is for the operator."""

    def __init__(self, cause: str, message: str | None = None) -> None:
        super().__init__(message or f"{cause} The call did not run.")
        self._audit_detail = cause


class NotFound(Error):
    """The resource does not exist. The client gets its revision's error for that."""


class Declined(Error):
    """The user declined a question, or dismissed it."""

    def __init__(self, action: Literal["decline", "cancel"] = "decline") -> None:
        super().__init__(action)
        self.action = action

    def __str__(self) -> str:
        if self.action == "decline":
            return "The user declined."
        return "The user dismissed the question."


class RPCError(Error):
    """Answers the request with this JSON-RPC error."""

    def __init__(self, code: int, message: str, data: Any = None) -> None:
        super().__init__(code, message, data)
        self.code = code
        self.message = message
        self.data = data

    def __str__(self) -> str:
        return self.message


class Refusal(RPCError):
    """A request is turned away before it runs. Over HTTP the code is the status too."""


class ArgumentError(ToolError):
    """The arguments do not fit the declaration. The text lists every fault."""


class ResultError(ToolError):
    """A handler returned what its declaration does not allow, or JSON cannot carry."""

    _may_have_run = True


def missing_extra(feature: str, extra: str) -> str:
    """The message for a feature whose optional dependency is absent."""
    return (
        f"{feature} needs the '{extra}' extra. "
        f"Install it from your clone, with pip install 'FOLDER[{extra}]', "
        f"or with pip install 'arbormcp[{extra}] @ git+URL'"
    )
