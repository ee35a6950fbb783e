"""A client for the one JSON API that a server wraps."""

from arbormcp._http.client import Client, Paginated
from arbormcp._http.reply import UpstreamError

__all__ = ["Client", "Paginated", "UpstreamError"]
