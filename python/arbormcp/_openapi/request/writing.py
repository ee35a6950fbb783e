"""Writes checked arguments as one HTTP request."""

from collections.abc import Set

from msgspec import Struct

from arbormcp._openapi.document.parts import Json

from .credentials import Credential
from .layout import Layout
from .parameters import Parameter, refusal
from .styles import Pair, escaped


class Request(Struct, frozen=True):
    target: str  # The path and the query, escaped.
    headers: dict[str, str]
    content: bytes | None

    def __repr__(self) -> str:
        return "<request>"  # It holds credentials.


class RequestWriter(Struct, frozen=True):
    """What is the same in every request of one operation."""

    layout: Layout
    credentials: list[Credential]
    configured: Set[tuple[str, str]]
    accept: str | None
    cookie: str | None  # The configured header, which others must not displace.

    def __repr__(self) -> str:
        return "<request writer>"

    def write(self, arguments: Json) -> Request:
        """Raises `ArgumentError` for a value that would change more than its place."""
        in_path = {}
        headers = {}
        pairs: dict[str, list[str]] = {"query": [], "cookie": []}
        if self.accept is not None:
            headers["accept"] = self.accept
        if self.cookie is not None:
            pairs["cookie"].append(self.cookie)

        for parameter in self.layout.parameters:
            value = arguments.get(parameter.argument)
            if parameter.place == "path":
                in_path[parameter.name] = parameter.in_path(value)
            elif value is None:
                continue
            elif parameter.place == "header":
                headers[parameter.name] = parameter.in_header(value)
            else:
                for name, text in self._pairs(parameter, value):
                    pairs[parameter.place].append(f"{escaped(name)}={text}")
        for credential in self.credentials:
            name, secret = credential.name, credential.value
            if credential.place == "header":
                headers[name] = secret
            elif credential.place == "query":
                pairs["query"].append(f"{escaped(name)}={escaped(secret)}")
            else:
                pairs["cookie"].append(f"{name}={secret}")

        target = self.layout.path.fill(in_path)
        if pairs["query"]:
            target += self.layout.path.before_query + "&".join(pairs["query"])
        if pairs["cookie"]:
            headers["cookie"] = "; ".join(pairs["cookie"])
        body = self._body(arguments)
        if body is None:
            return Request(target, headers, None)
        content, headers["content-type"] = body
        return Request(target, headers, content)

    def _pairs(self, parameter: Parameter, value: object) -> list[Pair]:
        """The keys of an exploded object become names, which must be nobody else's."""
        pairs = parameter.pairs(value)
        if not isinstance(value, dict):
            return pairs
        own = parameter.schema.get("properties", ())
        others = {
            other.name
            for other in self.layout.parameters
            if other.place == parameter.place and other is not parameter
        }
        for name, _ in pairs:
            is_configured = (parameter.place, name.lower()) in self.configured
            if is_configured or (name in others and name not in own):
                raise refusal(parameter.argument, f"must not have the key {name!r}")
        return pairs

    def _body(self, arguments: Json) -> tuple[bytes, str] | None:
        body, whole = self.layout.body, self.layout.whole
        if body is None:
            return None
        if whole is not None:
            if whole not in arguments:
                return None
            return body.write(arguments[whole], whole)
        fields = {
            name: arguments[argument]
            for argument, name in self.layout.fields.items()
            if argument in arguments
        }
        if fields or body.required:
            return body.write(fields, "body")
        return None
