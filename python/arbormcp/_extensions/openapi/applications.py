"""What is particular to a FastAPI application: its names, routes and lifespan."""

import re
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from msgspec.structs import replace

from .document.operations import METHODS, Operation


def is_application(source: object) -> bool:
    """Whether `source` is an ASGI application that describes itself."""
    return callable(source) and callable(getattr(source, "openapi", None))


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


@asynccontextmanager
async def lifespan_of(app: Any, state: dict[str, Any]) -> AsyncIterator[None]:
    """Starts and stops the application. What its lifespan yields goes into `state`."""
    async with app.router.lifespan_context(app) as yielded:
        state.update(yielded or {})
        try:
            yield
        finally:
            state.clear()
