"""A client for the one JSON API that a server wraps."""

from arbormcp._upstream.client import Client, Paginated
from arbormcp._upstream.reply import UpstreamError

__all__ = ["Client", "Paginated", "UpstreamError"]
