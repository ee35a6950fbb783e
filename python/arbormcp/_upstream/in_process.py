"""Sends requests to an ASGI application in this process."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import httpx

App = Callable[[Any, Any, Any], Awaitable[None]]


class _TooLarge(OSError):
    """Stops an application that sends too much, as a closed socket would."""


class InProcess:
    """Takes the place of a pool of connections."""

    def __init__(self, app: App, state: Mapping[str, Any], max_bytes: int) -> None:
        self._app = app
        self._state = state
        self._max_bytes = max_bytes

    async def send(self, request: httpx.Request) -> tuple[httpx.Response, bytes | None]:
        size = 0

        async def app(scope: Any, receive: Any, send: Any) -> None:
            async def counting(message: Any) -> None:
                nonlocal size
                size += len(message.get("body", b""))
                if size > self._max_bytes:
                    raise _TooLarge
                await send(message)

            await self._app({**scope, "state": dict(self._state)}, receive, counting)

        request.headers["accept-encoding"] = "identity"
        transport = httpx.ASGITransport(app, raise_app_exceptions=False)
        response = await transport.handle_async_request(request)
        if size > self._max_bytes:
            return response, None
        return response, await response.aread()

    async def aclose(self) -> None:
        """The application's lifespan belongs to whoever gave it."""
