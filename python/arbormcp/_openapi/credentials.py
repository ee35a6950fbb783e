"""Finds a credential for each security scheme, and chooses those for an operation."""

import os
import re
from base64 import b64encode
from collections.abc import Callable, Mapping, Set
from typing import Any

from msgspec import Struct

from arbormcp._http.headers import TOKEN
from arbormcp._log.redaction import add_secret
from arbormcp._wire.errors import DefinitionError

from .parts import Json, Unusable, object_at, text_at
from .references import References

Secret = str | tuple[str, str]

_PREFIX = "MCP_UPSTREAM_"
_FALLBACK = "token"  # The name of the bearer scheme of a document that declares none.


class Credential(Struct, frozen=True):
    """A secret as it is sent: in a header, the query or a cookie."""

    place: str
    name: str
    value: str

    def __repr__(self) -> str:
        return f"<credential in the {self.place} {self.name!r}>"


class Credentials:
    """The secrets for one document. Raises `DefinitionError` for one it cannot use.

    `configured` holds the places that other options fill, which beat the environment.
    """

    def __init__(
        self,
        document: Json,
        references: References,
        given: Mapping[str, Secret],
        configured: Set[tuple[str, str]],
        warn: Callable[[str], None],
    ) -> None:
        schemes = _schemes(document, references, warn)
        self._declared = bool(schemes)
        schemes = schemes or {_FALLBACK: {"type": "http", "scheme": "bearer"}}
        for name in given:
            if name not in schemes:
                raise DefinitionError(
                    f"credentials= names {name!r}, which is not a security scheme of "
                    f"the document. Choose from: {', '.join(schemes)}."
                )
        self._names = list(schemes)
        self._known: dict[str, list[Credential]] = {}
        for name, scheme in schemes.items():
            secret = given.get(name) or _from_environment(name)
            if _place(scheme) in configured and not given.get(name):
                self._known[name] = []
            elif secret:
                self._known[name] = [_credential(name, scheme, secret)]
        if not self._known and _from_environment(_FALLBACK):
            warn(
                f"{_variable(_FALLBACK)} is not used, since the document names its "
                f"security schemes. Set {' or '.join(map(_variable, schemes))}."
            )
        self.places = {_place(scheme) for scheme in schemes.values()}
        """Where credentials go, with names in lower case. No argument may go there."""

    def choose(self, security: list[Any] | None) -> list[Credential]:
        """Those of the first alternative for which all are known."""
        return [one for name in self._satisfied(security) for one in self._known[name]]

    def advice(self, security: list[Any] | None) -> str:
        """What to tell a caller who was turned away for want of credentials."""
        options = [
            " and ".join(map(_variable, names))
            for names in self._alternatives(security)
            if names
        ]
        if not options or self._satisfied(security):
            return ""
        return f"The server has no credentials for it: set {', or '.join(options)}."

    def _satisfied(self, security: list[Any] | None) -> list[str]:
        for names in self._alternatives(security):
            if names and all(name in self._known for name in names):
                return names
        return []

    def _alternatives(self, security: list[Any] | None) -> list[list[str]]:
        if security is None or not self._declared:
            # Many documents never say where their schemes apply.
            return [[name] for name in self._names]
        return [list(map(str, one)) for one in security if isinstance(one, dict)]


def _schemes(
    document: Json, references: References, warn: Callable[[str], None]
) -> dict[str, Json]:
    declared = object_at(object_at(document, "components"), "securitySchemes")
    declared = declared or object_at(document, "securityDefinitions")
    schemes = {}
    for name, scheme in declared.items():
        try:
            schemes[str(name)] = references.follow(scheme, "it")
        except Unusable as error:
            warn(f"Skipped the security scheme {name!r}: {error}.")
    return schemes


def _variable(scheme: str) -> str:
    return _PREFIX + re.sub(r"[^A-Z0-9]+", "_", scheme.upper()).strip("_")


def _from_environment(scheme: str) -> str:
    """`bearerAuth` may be spelt BEARERAUTH or BEARER_AUTH."""
    spaced = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", scheme)
    for variable in (_variable(scheme), _variable(spaced)):
        value = os.environ.get(variable, "").strip()
        if value:
            return value
    return ""


def _place(scheme: Json) -> tuple[str, str]:
    if text_at(scheme, "type").lower() == "apikey":
        return text_at(scheme, "in").lower(), text_at(scheme, "name").lower()
    return "header", "authorization"


def _credential(name: str, scheme: Json, secret: Secret) -> Credential:
    if isinstance(secret, tuple | list):
        secret = ":".join(secret)
    if not isinstance(secret, str):
        raise DefinitionError(f"The credential for {name!r} must be text.")
    secret = secret.strip()
    kind = text_at(scheme, "type").lower()
    method = "bearer"
    if kind in ("http", "basic"):
        method = text_at(scheme, "scheme").lower() or kind
    if kind == "mutualtls" or method in ("digest", "negotiate", "ntlm"):
        raise DefinitionError(
            f"The security scheme {name!r} takes more than a fixed secret, which is "
            "all that can be sent."
        )

    if method == "basic":
        user, _, password = secret.partition(":")
        add_secret(password or user)
        secret = b64encode(f"{user}:{password}".encode()).decode()
    if not (secret.isascii() and secret.isprintable()):
        raise DefinitionError(
            f"The credential for {name!r} must be one line of printable ASCII."
        )
    add_secret(secret.rpartition(" ")[2])
    if kind == "apikey":
        place, key = _place(scheme)[0], text_at(scheme, "name")
        if place not in ("header", "query", "cookie") or not key:
            raise DefinitionError(
                f"The scheme {name!r} does not say where its key goes."
            )
        if place == "header" and not TOKEN.fullmatch(key):
            raise DefinitionError(
                f"HTTP allows no header named {key!r}, as the scheme {name!r} wants."
            )
        return Credential(place, key, secret)
    if not secret.lower().startswith(f"{method} "):
        secret = f"{method.title()} {secret}"
    return Credential("header", "authorization", secret)
