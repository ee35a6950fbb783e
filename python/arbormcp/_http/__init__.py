"""Outbound HTTP.

`session` builds a request from `address`, `headers` and `bodies`, and sees it through
retries and redirects. A `backend` (httpx, aiohttp or an ASGI application) makes each
exchange. `client` is the public interface: a session, with JSON and pagination.
"""
