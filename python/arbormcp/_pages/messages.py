"""The little of HTTP that pages and sign-in endpoints need: requests and responses."""

from collections.abc import Awaitable, Callable, Mapping, MutableMapping, Sequence
from typing import Any, Self
from urllib.parse import parse_qsl, quote, urlencode

MAX_REQUEST_BYTES = 64 * 1024
MAX_PARAMETERS = 1000

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

_ALWAYS = {
    "cache-control": "no-store",
    "x-content-type-options": "nosniff",
    # With `no-referrer`, browsers would send our own forms with `Origin: null`.
    "referrer-policy": "same-origin",
}


class BadRequest(Exception):
    """A request is refused. The text is for whoever sent it."""

    def __init__(self, description: str, status: int = 400) -> None:
        super().__init__(description)
        self.status = status


class Parameters:
    """A query or a form. An empty value is a missing one, as RFC 6749 has it.

    It raises `BadRequest` for what is malformed, repeated or required and missing.
    """

    def __init__(self, encoded: bytes) -> None:
        self._values: dict[str, list[str]] = {}
        try:
            pairs = parse_qsl(encoded.decode(), max_num_fields=MAX_PARAMETERS)
        except ValueError:
            raise BadRequest("The request is malformed.") from None
        for name, value in pairs:
            self._values.setdefault(name, []).append(value)

    def all(self, name: str) -> list[str]:
        return self._values.get(name, [])

    def get(self, name: str) -> str:
        """A repeated one is refused, since a proxy may have read the other value."""
        values = self.all(name) or [""]
        if len(values) > 1:
            raise BadRequest(f"The request has {name} twice.")
        return values[0]

    def require(self, name: str) -> str:
        value = self.get(name)
        if not value:
            raise BadRequest(f"The request has no {name}.")
        return value


class PageRequest:
    """A whole request. `base_url` is the public URL of the site that received it."""

    def __init__(
        self,
        base_url: str,
        method: str,
        path: str,
        query_string: bytes,
        headers: Sequence[tuple[bytes, bytes]],
        body: bytes,
    ) -> None:
        self.base_url = base_url
        self.method = method
        self.path = path
        self.query_string = query_string
        self.body = body
        self._headers = headers

    @classmethod
    async def from_asgi(cls, base_url: str, scope: Message, receive: Receive) -> Self:
        """Raises `BadRequest` if it is too large. The transport bounds the wait."""
        body, more = b"", scope["method"] == "POST"
        while more:
            message = await receive()
            body += message.get("body", b"")
            more = message.get("more_body", False)
            check_size(len(body))
        query = scope.get("query_string", b"")
        method, path = scope["method"], scope["path"]
        return cls(base_url, method, path, query, scope["headers"], body)

    def query(self) -> Parameters:
        return Parameters(self.query_string)

    def form(self) -> Parameters:
        return Parameters(self.body)

    def headers(self, name: bytes) -> list[str]:
        return [value.decode("latin-1") for key, value in self._headers if key == name]

    def cookie(self, name: str) -> str:
        # `http.cookies` drops every cookie if it dislikes any one of them.
        for pair in ";".join(self.headers(b"cookie")).split(";"):
            # Any other blank is part of a name, which a subdomain could have set.
            key, _, value = pair.strip(" \t").partition("=")
            if key == name:
                return value
        return ""

    def check_same_origin(self, origin: str) -> None:
        """Raise `BadRequest` if a browser says that a page elsewhere posted this.

        Browsers name the origin of every POST, so one that names none is no forgery.
        """
        if self.method == "POST" and self.headers(b"origin") not in ([], [origin]):
            raise BadRequest("This form was sent from another site.", 403)


class Response:
    """A whole response, which nothing may cache."""

    def __init__(self, status: int, headers: Mapping[str, str], body: bytes) -> None:
        self.status = status
        self.headers = {**_ALWAYS, **headers, "content-length": str(len(body))}
        self.body = body

    async def send(self, send: Send) -> None:
        """Send it through ASGI."""
        fields = [(key.encode(), text.encode()) for key, text in self.headers.items()]
        await send(
            {"type": "http.response.start", "status": self.status, "headers": fields}
        )
        await send({"type": "http.response.body", "body": self.body})


def check_size(body_bytes: int) -> None:
    """Raise `BadRequest` if a request's body is too large."""
    if body_bytes > MAX_REQUEST_BYTES:
        raise BadRequest(f"The body is larger than {MAX_REQUEST_BYTES:,} bytes.", 413)


def redirect(url: str) -> Response:
    """303, since on a 307 the browser would send a form on as well."""
    return Response(303, {"location": url}, b"")


def with_query(url: str, parameters: Mapping[str, str]) -> str:
    """The URL with the parameters that have a value, after those it already has."""
    given = {name: value for name, value in parameters.items() if value}
    query = urlencode(given, quote_via=quote)
    if "?" in url:
        return f"{url}&{query}"
    return f"{url}?{query}"
