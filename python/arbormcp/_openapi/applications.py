"""What is particular to a FastAPI application: its names, routes and lifespan."""

import re
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

from msgspec.structs import replace

from .document.operations import METHODS, Operation


def is_application(source: object) -> bool:
    """Whether `source` is a FastAPI application, or is built like one."""
    return hasattr(source, "router") and callable(getattr(source, "openapi", None))


def named_after_function(operation: Operation) -> Operation:
    """FastAPI's own operationId is the function's name, the path and a method."""
    path = re.sub(r"\W", "_", operation.path)
    generated = re.fullmatch(f"(.+){path}_({'|'.join(METHODS)})", operation.id)
    if generated is None:
        return operation
    return replace(operation, id=generated[1])


def slashed_parameters(app: Any) -> set[tuple[str, str]]:
    """The path and the name of each `{name:path}`, which the document leaves out."""
    routes = getattr(app, "routes", ())
    # Newer versions of FastAPI keep included routers nested.
    flatten = getattr(sys.modules.get("fastapi.routing"), "iter_route_contexts", iter)
    found = set()
    for route in flatten(routes):
        for name in re.findall(r"\{(\w+):path\}", getattr(route, "path", None) or ""):
            found.add((route.path_format, name))
    return found


class SharedLifespan:
    """Takes the place of an application's lifespan, so that it runs only once.

    A web server or another MCP server may start the same application, and the
    application's lifespan may be what starts this server. Whoever is first stops it.
    """

    def __init__(self, lifespan: Callable[[Any], AbstractAsyncContextManager[Any]]):
        self._lifespan = lifespan
        self._is_running = False
        self.state: dict[str, Any] = {}
        """What the lifespan yielded."""

    @classmethod
    def of(cls, app: Any) -> "SharedLifespan":
        current = app.router.lifespan_context
        if not isinstance(current, cls):
            current = app.router.lifespan_context = cls(current)
        return current

    @asynccontextmanager
    async def __call__(self, app: Any) -> AsyncIterator[dict[str, Any] | None]:
        if self._is_running:
            yield self.state or None
            return
        self._is_running = True
        try:
            async with self._lifespan(app) as yielded:
                self.state.update(yielded or {})
                yield yielded
        finally:
            self._is_running = False
            self.state.clear()
