"""Finds a credential for each security scheme, and chooses those for an operation."""

import os
import re
from base64 import b64encode
from collections.abc import Callable, Container, Iterable, Mapping, Set
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from arbormcp._http.headers import TOKEN
from arbormcp._log.redaction import add_secret, touch_secrets
from arbormcp._support.caller_values import CallerValues, value_for, values_for
from arbormcp._wire.errors import DefinitionError, ToolError
from arbormcp._wire.messages import Json

from .parts import Unusable, object_at, text_at
from .references import References

Secret = str | tuple[str, str]

_PREFIX = "MCP_UPSTREAM_"
_FALLBACK = "token"  # The name of the bearer scheme of a document that declares none.


class Credential(Struct, frozen=True):
    """A secret as it is sent: in a header, the query or a cookie."""

    place: str
    name: str
    value: str
    variable: str = ""  # The environment variable that it came from, if any.

    def __repr__(self) -> str:
        return f"<credential in the {self.place} {self.name!r}>"


class Security(Struct, frozen=True):
    """How one operation is authenticated: OpenAPI's security requirements.

    `alternatives` holds lists of scheme names. The first whose secrets are all known
    is used.
    """

    alternatives: list[list[str]]
    credentials: "Credentials"
    is_withheld: bool = False

    @property
    def variables(self) -> set[str]:
        """The environment variables whose values its requests may carry."""
        names = self._first_of(self.credentials.fixed)
        if self.credentials.of_caller:
            names = [name for names in self.alternatives for name in names]
        return self.credentials.variables_of(names)

    def fixed(self) -> list[Credential]:
        """What to send when no secret depends on the caller."""
        fixed = self.credentials.fixed
        return [one for name in self._first_of(fixed) for one in fixed[name]]

    async def for_caller(self, context: object) -> list[Credential]:
        """What to send for this caller. A function runs only if its scheme is tried."""
        given = self.credentials.of_caller
        if callable(given):
            given = await values_for(given, context)
            self.credentials.check_names(given)
        known, unasked = dict(self.credentials.fixed), dict(given)
        for names in self.alternatives:
            for name in filter(unasked.__contains__, names):
                if secret := await value_for(unasked.pop(name), context):
                    known[name] = [self.credentials.of_one_caller(name, secret)]
            if all(name in known for name in names):
                return [one for name in names for one in known[name]]
        return []

    def advice(self) -> str:
        """What to tell a caller whose request went out bare, and was turned away."""
        if self.is_withheld:
            return (
                "This operation is at another origin than its API, and the document "
                "asks for no credentials there. To send one, the server needs headers=."
            )
        if not self.alternatives or self._first_of(self.credentials.fixed):
            return ""
        if self.credentials.of_caller:
            return "The server has no credentials of yours for it."
        options = (" and ".join(map(_variable, names)) for names in self.alternatives)
        return f"The server has no credentials for it: set {', or '.join(options)}."

    def _first_of(self, known: Container[str]) -> list[str]:
        for names in self.alternatives:
            if all(name in known for name in names):
                return names
        return []


class Credentials:
    """The secrets for one document. Raises `DefinitionError` for one it cannot use.

    `configured` holds the places that other options fill, which beat the environment.
    None stands for every header and cookie.

    The environment never stands in for a function, under its scheme or an alternative
    one, since a caller with no secret would then act with the operator's.
    """

    def __init__(
        self,
        document: Json,
        references: References,
        title: str,
        given: CallerValues,
        configured: Set[tuple[str, str]] | None,
        warn: Callable[[str], None],
    ) -> None:
        declared = _schemes(document, references, warn)
        self._is_declared = bool(declared)
        self._schemes = declared or {_FALLBACK: {"type": "http", "scheme": "bearer"}}
        self.places = {_place(scheme) for scheme in self._schemes.values()}
        """Where credentials go, with names in lower case. No argument may go there."""
        self.fixed: dict[str, list[Credential]] = {}
        """By scheme. Empty where another option fills the scheme's place."""
        self.of_caller: CallerValues = given
        if not isinstance(given, Mapping):
            return
        self.check_names(given)
        self.of_caller = {name: given[name] for name in given if callable(given[name])}
        for name, scheme in self._schemes.items():
            secret = given.get(name)
            if callable(secret):
                _credential(name, scheme, "", _mask_for_good)  # Checks the scheme.
            elif secret:
                self.fixed[name] = [_credential(name, scheme, secret, _mask_for_good)]
            elif _is_filled(_place(scheme), configured):
                self.fixed[name] = []
            elif variable := _set_variable(name, title):
                found = _credential(name, scheme, os.environ[variable], _mask_for_good)
                self.fixed[name] = [replace(found, variable=variable)]
        unused = _set_variable(_FALLBACK, title)
        if unused and not (self.fixed or self.of_caller):
            warn(
                f"{unused} is not used, since the document names its security "
                f"schemes. Set {' or '.join(map(_variable, self._schemes))}."
            )

    def check_names(self, given: Iterable[str]) -> None:
        """Raises `DefinitionError` for a name that is not one of a scheme."""
        for name in given:
            if name not in self._schemes:
                raise DefinitionError(
                    f"`credentials=` names {name!r}, which is not a security scheme of "
                    f"the document. Choose from: {', '.join(self._schemes)}."
                )

    def security_of(
        self, requirements: list[Any] | None, *, is_elsewhere: bool
    ) -> Security:
        """For an operation with this `security`, which is None if it states none.

        Many documents never say where their schemes apply. They are then taken to
        apply everywhere, but not to an operation that another origin serves.
        """
        if requirements is not None and self._is_declared:
            usable = [one for one in requirements if isinstance(one, dict) and one]
            alternatives = [list(map(str, one)) for one in usable]
        elif is_elsewhere:
            return Security([], self, is_withheld=True)
        else:
            alternatives = [[name] for name in self._schemes]
        if any(map(self._is_callers, alternatives)):
            alternatives = [
                names
                for names in alternatives
                if self._is_callers(names) or not self.variables_of(names)
            ]
        return Security(alternatives, self)

    def variables_of(self, names: Iterable[str]) -> set[str]:
        """The environment variables that the secrets of these schemes came from."""
        found = (one for name in names for one in self.fixed.get(name, ()))
        return {one.variable for one in found if one.variable}

    def _is_callers(self, names: list[str]) -> bool:
        return callable(self.of_caller) or not self.of_caller.keys().isdisjoint(names)

    def of_one_caller(self, name: str, secret: Secret) -> Credential:
        """Raises `ToolError` for a secret that cannot be sent."""
        try:
            return _credential(name, self._schemes[name], secret, touch_secrets)
        except DefinitionError as error:
            raise ToolError(str(error)) from None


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


def _is_filled(place: tuple[str, str], configured: Set[tuple[str, str]] | None) -> bool:
    return place[0] != "query" if configured is None else place in configured


def _variable(scheme: str) -> str:
    return _PREFIX + re.sub(r"[^A-Z0-9]+", "_", scheme.upper()).strip("_")


def _set_variable(scheme: str, title: str) -> str:
    """The variable that holds a scheme's secret, if one is set.

    One that also names the API comes first. `bearerAuth` may be spelt BEARERAUTH or
    BEARER_AUTH.
    """
    spaced = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", scheme)
    for name in (f"{title} {scheme}", f"{title} {spaced}", scheme, spaced):
        if os.environ.get(_variable(name), "").strip():
            return _variable(name)
    return ""


def variable_of_api(variable: str, title: str) -> str:
    """The variable that would give the same secret to the API of this title alone."""
    return _variable(f"{title} {variable.removeprefix(_PREFIX)}")


def _mask_for_good(secrets: Iterable[str]) -> None:
    for secret in secrets:
        add_secret(secret)


def _place(scheme: Json) -> tuple[str, str]:
    if text_at(scheme, "type").lower() == "apikey":
        return text_at(scheme, "in").lower(), text_at(scheme, "name").lower()
    return "header", "authorization"


def _credential(
    name: str, scheme: Json, secret: Secret, mask: Callable[[list[str]], None]
) -> Credential:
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
        mask([password or user])
        secret = b64encode(f"{user}:{password}".encode()).decode()
    if not (secret.isascii() and secret.isprintable()):
        raise DefinitionError(
            f"The credential for {name!r} must be one line of printable ASCII."
        )
    mask([secret.rpartition(" ")[2]])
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
