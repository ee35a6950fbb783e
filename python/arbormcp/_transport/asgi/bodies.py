"""Reads request bodies, within the limits on their size and time."""

from arbormcp._core.engine.engine import Engine
from arbormcp._loops.current import current_loop
from arbormcp._support.settings import MIB

from .exchange import HTTPExchange, Rejection

# Over all request bodies that are still arriving.
MAX_ARRIVING_BYTES = 256 * MIB


class BodyReader:
    """Reads whole bodies, and bounds the bytes of all that are still arriving."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._limits = engine.limits
        self._arriving = 0

    async def read(self, exchange: HTTPExchange) -> bytes:
        """Raises Rejection, or Disconnected."""
        body = exchange.whole_body()
        if body is not None:
            if len(body) > self._limits.max_body_bytes:
                raise _too_large(self._limits.max_body_bytes)
            return body
        seconds = self._limits.body_timeout
        loop = self._engine.loop or current_loop()
        try:
            return await loop.within(seconds, self._read(exchange))
        except TimeoutError:
            message = (
                f"The body did not arrive within {seconds:g} s (MCP_BODY_TIMEOUT)."
            )
            raise Rejection(408, message) from None

    async def _read(self, exchange: HTTPExchange) -> bytes:
        limit = self._limits.max_body_bytes
        declared = exchange.raw_headers.get(b"content-length", b"")[:20]
        if declared.isdigit() and int(declared) > limit:
            raise _too_large(limit)
        chunks: list[bytes] = []
        size = 0
        try:
            while True:
                chunk, ended = await exchange.next_chunk()
                if ended and not chunks and len(chunk) <= limit:  # It came whole.
                    return chunk
                chunks.append(chunk)
                size += len(chunk)
                self._arriving += len(chunk)
                if size > limit:
                    raise _too_large(limit)
                if ended:
                    return b"".join(chunks)
                if self._arriving > max(MAX_ARRIVING_BYTES, 2 * limit):
                    message = "Too many large requests are arriving at once."
                    raise Rejection(503, message, (b"retry-after", b"1"))
        finally:
            self._arriving -= size


def _too_large(limit: int) -> Rejection:
    message = f"The body is larger than {limit:,} bytes (MCP_MAX_BODY_BYTES)."
    return Rejection(413, message)
