"""The frameworks' exceptions, and the words in which each reports a failure."""

from typing import Any

import arbormcp
from arbormcp.logging import get_logger

from ._dialect import Dialect
from ._refusals import Unsupported

INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
URL_ELICITATION_REQUIRED = -32042

log = get_logger("arbormcp.compat")


class FastMCPError(Exception):
    """The base of the failures that a handler raises on purpose."""

    def __init__(self, *args: object, log_level: int | None = None) -> None:
        super().__init__(*args)


class ToolError(FastMCPError):
    """A tool failed. The model always reads the text."""


class ResourceError(FastMCPError):
    """A resource could not be read. The client always gets the text."""


class ResourceNotFoundError(ResourceError):
    """The resource that a template matched does not exist."""


class PromptError(FastMCPError):
    """A prompt could not be rendered."""


class ValidationError(FastMCPError):
    """Arguments or a result do not fit."""


class AuthorizationError(FastMCPError):
    """The caller may not do this."""


class NotFoundError(Exception):
    """There is no such tool, resource or prompt."""


class DisabledError(Exception):
    """The tool, resource or prompt is switched off."""


class InvalidSignature(arbormcp.DefinitionError):
    """A function cannot be served as it is declared."""


class ErrorWording:
    """Turns a handler's exception into the one that gives the framework's answer."""

    def __init__(self, dialect: Dialect, masked: bool) -> None:
        self._dialect = dialect
        self._masked = masked

    def of_tool(self, name: str, error: Exception) -> Exception:
        if _is_native(error):
            return error
        forwarded = protocol_error(error)
        if forwarded is not None and self._forwards(forwarded):
            return forwarded
        if self._dialect.is_sdk:
            return arbormcp.ToolError(
                self._with_cause(f"Error executing tool {name}", error)
            )
        if is_deliberate(error):
            return arbormcp.ToolError(str(error))
        return arbormcp.ToolError(
            self._with_cause(f"Error calling tool {name!r}", error)
        )

    def of_resource(self, uri: str, error: Exception, *, template: bool) -> Exception:
        dialect = self._dialect
        if _is_native(error):
            return error
        if not dialect.is_sdk:
            if is_deliberate(error):
                return self._failure(str(error))
            return self._failure(
                self._with_cause(f"Error reading resource {uri!r}", error)
            )

        lead = f"Error reading resource {uri}"
        if not dialect.has_error_codes:
            if template:
                lead = ": ".join(["Error creating resource from template"] * 2)
            return self._failure(self._with_cause(lead, error))
        if _is_a(error, "ResourceNotFoundError"):
            return arbormcp.RPCError(INVALID_PARAMS, str(error), {"uri": uri})
        if _is_a(error, "ResourceError"):
            return self._failure(str(error), {"uri": uri})
        if template:
            lead = f"Error creating resource from template {uri}"
        return protocol_error(error) or self._masked_failure(lead, error, {"uri": uri})

    def of_prompt(self, name: str, error: Exception) -> Exception:
        dialect = self._dialect
        if _is_native(error):
            return error
        if not dialect.is_sdk:
            if is_deliberate(error):
                return self._failure(str(error))
            return self._failure(
                self._with_cause(f"Error rendering prompt {name!r}", error)
            )
        forwarded = protocol_error(error)
        if forwarded is not None and self._forwards(forwarded):
            return forwarded
        if dialect.masks_prompt_errors:
            return self._masked_failure("Internal server error", error)
        return arbormcp.RPCError(
            0, self._with_cause(f"Error rendering prompt {name}", error)
        )

    def of_missing_arguments(self, prompt: str, names: set[str]) -> Exception:
        dialect = self._dialect
        message = f"Missing required arguments: {names}"
        if dialect.missing_arguments_are_invalid:
            return arbormcp.RPCError(INVALID_PARAMS, message)
        if dialect.is_sdk:
            return arbormcp.RPCError(0, message)
        return self._failure(f"Error rendering prompt {prompt!r}: {message}")

    def of_middleware(self, method: str, error: Exception) -> Exception:
        """FastMCP words what middleware raises as it is."""
        if _is_native(error):
            return error
        forwarded = protocol_error(error)
        if method != "tools/call":
            return forwarded or self._failure(str(error))
        if not self._dialect.has_error_codes or is_deliberate(error):
            return arbormcp.ToolError(str(error))
        return forwarded or self._masked_failure("Internal server error", error)

    def _forwards(self, error: arbormcp.RPCError) -> bool:
        if error.code == URL_ELICITATION_REQUIRED:
            return True
        return self._dialect.forwards_protocol_errors

    def _with_cause(self, lead: str, error: Exception) -> str:
        if is_deliberate(error):
            return f"{lead}: {error}"
        log.error("%s", lead, exc_info=error)
        if self._masked:
            return lead
        return f"{lead}: {error}"

    def _masked_failure(
        self, message: str, error: Exception, data: Any = None
    ) -> Exception:
        log.error("%s", message, exc_info=error)
        return self._failure(message, data)

    def _failure(self, message: str, data: Any = None) -> Exception:
        if self._dialect.has_error_codes:
            return arbormcp.RPCError(INTERNAL_ERROR, message, data)
        return arbormcp.RPCError(0, message, data)


def is_deliberate(error: Exception) -> bool:
    """Whether the text was written for the client."""
    if isinstance(error, Unsupported):
        return True
    return _is_a(error, "FastMCPError") or _is_a(error, "MCPServerError")


def protocol_error(error: Exception) -> arbormcp.RPCError | None:
    """The same error, if this is the SDK's `MCPError`, whose import stays as it is."""
    if not (_is_a(error, "MCPError") or _is_a(error, "McpError")):
        return None
    details: Any = getattr(error, "error", None)
    if details is None:
        return None
    return arbormcp.RPCError(details.code, details.message, details.data)


def _is_native(error: Exception) -> bool:
    return isinstance(
        error,
        arbormcp.ToolError | arbormcp.RPCError | arbormcp.NotFound | arbormcp.Declined,
    )


def _is_a(error: Exception, name: str) -> bool:
    """By name, so that an import that was overlooked still means what it did."""
    return any(
        cls.__name__ == name
        and cls.__module__.startswith(("arbormcp.compat", "mcp", "fastmcp"))
        for cls in type(error).__mro__
    )
