"""The listening socket, and the TLS files that go with it."""

import gc
import os
import socket
import ssl
import sys
from contextlib import suppress
from typing import Any

from arbormcp._transport.config import HTTPConfig
from arbormcp._wire.errors import StartupError

BACKLOG = 2048
# A client that takes no data for this long is dropped. Only Linux can tell.
STALLED_CLIENT_MS = 60_000


def listen(config: HTTPConfig) -> socket.socket:
    check_tls(config)
    host = config._bind_host
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server(
            (host, config.port), family=family, backlog=BACKLOG
        )
    except (OSError, UnicodeError) as error:
        raise StartupError(
            f"Cannot listen on {host}:{config.port} (MCP_HTTP_HOST, PORT): {error}"
        ) from None
    # Accepted sockets inherit these.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if sys.platform == "linux":
        listener.setsockopt(
            socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, STALLED_CLIENT_MS
        )
    return listener


def url(config: HTTPConfig, listener: socket.socket, path: str) -> str:
    host, port = listener.getsockname()[:2]
    scheme = "https" if config.certfile else "http"
    if ":" in host:
        host = f"[{host}]"
    return f"{scheme}://{host}:{port}{path}"


def abort_connections(address: tuple[str, int]) -> None:
    """Break the connections that were accepted at `address`.

    Neither HTTP server gives them up, and a write to a client that has stopped reading
    cannot be cancelled.
    """
    for descriptor in _open_descriptors():
        with suppress(OSError, ValueError):
            connection = socket.socket(fileno=descriptor)
            try:
                if _is_at(connection.getsockname(), address):
                    # This fails for the listener, which other workers may share.
                    connection.getpeername()
                    connection.shutdown(socket.SHUT_RDWR)
                    _cancel_writes(descriptor)
            finally:
                connection.detach()


def _open_descriptors() -> list[int]:
    if os.path.isdir("/dev/fd"):
        return list(map(int, os.listdir("/dev/fd")))
    # Windows has no such list. But there, every event loop keeps Python's sockets.
    return [
        one.fileno() for one in gc.get_objects() if issubclass(type(one), socket.socket)
    ]


def _cancel_writes(descriptor: int) -> None:
    """On Windows, a write that is under way outlasts a shutdown of its socket."""
    if sys.platform == "win32":
        import ctypes

        ctypes.WinDLL("kernel32").CancelIoEx(ctypes.c_void_p(descriptor), None)


def _is_at(local: object, address: tuple[str, int]) -> bool:
    host, port = address
    if not isinstance(local, tuple):
        return False
    return local[1] == port and host in (local[0], "0.0.0.0", "::")


def skip_tls_close_wait(context: ssl.SSLContext) -> ssl.SSLContext:
    """Close without waiting for the client's `close_notify`.

    asyncio would wait 30 s for it, and an idle client never sends one.
    """
    wrap_bio = context.wrap_bio

    def wrap(
        incoming: ssl.MemoryBIO, outgoing: ssl.MemoryBIO, *args: Any, **options: Any
    ) -> ssl.SSLObject:
        connection = wrap_bio(incoming, outgoing, *args, **options)
        connection.unsent = outgoing  # type: ignore[attr-defined]
        return connection

    context.sslobject_class = _NoCloseWait
    context.wrap_bio = wrap  # type: ignore[method-assign]
    return context


class _NoCloseWait(ssl.SSLObject):
    unsent: ssl.MemoryBIO

    def unwrap(self) -> None:
        if self.unsent.pending:  # closing now would drop the end of a reply
            return super().unwrap()
        with suppress(ssl.SSLWantReadError):
            super().unwrap()


def check_tls(config: HTTPConfig) -> None:
    if config.certfile is None and config.keyfile is None:
        return
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(
            config.certfile or "", config.keyfile, ""
        )
    except OSError as error:
        raise StartupError(
            f"Cannot load MCP_TLS_CERTFILE and MCP_TLS_KEYFILE as PEM files: {error}"
        ) from None
