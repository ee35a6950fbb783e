"""What servers import from `mcp.server` and `fastmcp`, on top of `arbormcp.Server`.

A name that cannot be honoured, such as an auth provider, still imports. Using it stops
the start with the reason.

A ported server is an `arbormcp.Server`, so the core does the protocol, the limits and
the access checks. This package reproduces what the old framework showed a client: its
schemas, its coercion of arguments, its results and its error texts. `_dialect` says
how each version of each framework differs.

When `@mcp.tool` is applied, `_server` hands the function to the `_registry`. That
wraps it in a `_tools.Tool`, and declares a handler on the core with the framework's
schemas and with the core's own validation off. A `tools/call` then goes:

1. through the core's checks, and FastMCP's middleware if there is any (`_hooks`,
   `_middleware`);
2. to that handler, which makes the ported `Context` current (`_context`);
3. through pydantic, as the framework would check the arguments (`_arguments`);
4. to the function, with the parameters that the server fills (`_function`,
   `_injection`);
5. back as the framework's result (`_results`, `_content`) or error text (`_errors`).

`_running` and `_http` start it, after `_checks` has looked for what would be ignored.
`_aliases` serves `--compat`, which needs no edit to the imports.
"""

import re
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

if not (find_spec("pydantic") and find_spec("docstring_parser")):
    raise ImportError(
        "arbormcp.compat needs the 'compat' extra. "
        "Install it from your clone, with pip install 'FOLDER[compat]', "
        "or with pip install 'arbormcp[compat] @ git+URL'"
    )

from . import _refusals
from ._content import (
    AssistantMessage,
    Audio,
    File,
    Image,
    Message,
    PromptResult,
    ResourceContent,
    ResourceResult,
    ToolResult,
    UserMessage,
)
from ._context import (
    AccessToken,
    Context,
    get_access_token,
    get_context,
    get_http_headers,
    get_http_request,
    get_server,
)
from ._errors import (
    AuthorizationError,
    DisabledError,
    FastMCPError,
    InvalidSignature,
    NotFoundError,
    PromptError,
    ResourceError,
    ResourceNotFoundError,
    ToolError,
    ValidationError,
)
from ._helpers import (
    CacheHint,
    TaskConfig,
    TransportSecuritySettings,
    lifespan,
    parse_scopes,
)
from ._injection import (
    CurrentAccessToken,
    CurrentContext,
    CurrentFastMCP,
    CurrentHeaders,
    CurrentRequest,
    Depends,
    Resolve,
    TokenClaim,
)
from ._middleware import CallNext, Middleware, MiddlewareContext
from ._prompts import FunctionPrompt, Prompt
from ._questions import (
    AcceptedElicitation,
    CancelledElicitation,
    DeclinedElicitation,
    Elicit,
    ElicitationResult,
    ListRoots,
    Sample,
)
from ._records import Icon, ToolAnnotations
from ._resources import (
    BinaryResource,
    FileResource,
    FunctionResource,
    Resource,
    ResourceTemplate,
    TextResource,
)
from ._server import FastMCP, MCPServer
from ._session import RequestContext
from ._session import Session as ServerSession
from ._settings import configure_logging, get_logger, settings
from ._tools import FunctionTool, Tool

MCPServerError = FastMCPError
base = SimpleNamespace(
    Message=Message,
    UserMessage=UserMessage,
    AssistantMessage=AssistantMessage,
    Prompt=Prompt,
)
"""Stands for the official SDK's module `prompts.base`."""

__all__ = [
    "AcceptedElicitation",
    "AccessToken",
    "AssistantMessage",
    "Audio",
    "AuthorizationError",
    "BinaryResource",
    "CacheHint",
    "CallNext",
    "CancelledElicitation",
    "Context",
    "CurrentAccessToken",
    "CurrentContext",
    "CurrentFastMCP",
    "CurrentHeaders",
    "CurrentRequest",
    "DeclinedElicitation",
    "Depends",
    "DisabledError",
    "Elicit",
    "ElicitationResult",
    "FastMCP",
    "FastMCPError",
    "File",
    "FileResource",
    "FunctionPrompt",
    "FunctionResource",
    "FunctionTool",
    "Icon",
    "Image",
    "InvalidSignature",
    "ListRoots",
    "MCPServer",
    "MCPServerError",
    "Message",
    "Middleware",
    "MiddlewareContext",
    "NotFoundError",
    "Prompt",
    "PromptError",
    "PromptResult",
    "RequestContext",
    "Resolve",
    "Resource",
    "ResourceContent",
    "ResourceError",
    "ResourceNotFoundError",
    "ResourceResult",
    "ResourceTemplate",
    "Sample",
    "ServerSession",
    "TaskConfig",
    "TextResource",
    "TokenClaim",
    "Tool",
    "ToolAnnotations",
    "ToolError",
    "ToolResult",
    "TransportSecuritySettings",
    "UserMessage",
    "ValidationError",
    "base",
    "configure_logging",
    "get_access_token",
    "get_context",
    "get_http_headers",
    "get_http_request",
    "get_logger",
    "get_server",
    "lifespan",
    "parse_scopes",
    "settings",
]

# The frameworks' other names: those that the arbormcp way is known for, and these.
_OTHER_NAMES = re.compile(
    r"Starlette\w+|Server\w+|Handler\w+|\w+Resource|\w+Security|Version\w+|Unexpected\w+"
)


def __getattr__(name: str) -> Any:
    is_known = _refusals.advice_for(name) or _OTHER_NAMES.fullmatch(name)
    if name.startswith("_") or not is_known:
        raise AttributeError(f"module 'arbormcp.compat' has no attribute {name!r}")
    return _refusals.stand_in(name)
