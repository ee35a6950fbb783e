"""An issuer of tokens: the names that it goes by, and its metadata."""

import re
from collections.abc import Collection
from urllib.parse import urlsplit

from msgspec import Struct

from arbormcp._wire.errors import Error, StartupError
from arbormcp._wire.messages import quoted
from arbormcp._wire.principal import scope_set

from .bearer import Json
from .outbound import fetch
from .urls import is_secure

OPENID_PATH = "/.well-known/openid-configuration"
OAUTH_PATH = "/.well-known/oauth-authorization-server"

# Entra has one address for all tenants, and writes this in place of a tenant's id.
TENANT = "{tenantid}"
_ALL_TENANTS = re.compile(r"(?<=[^/]/)(common|organizations|\{tenantid\})(?=/|$)")


class Metadata(Struct):
    """The fields of RFC 8414 and OpenID Connect Discovery that are of use here."""

    issuer: str
    jwks_uri: str | None = None
    introspection_endpoint: str | None = None
    authorization_endpoint: str | None = None
    token_endpoint: str | None = None
    token_endpoint_auth_methods_supported: list[str] | None = None
    scopes_supported: list[str] | None = None
    cloud_instance_name: str | None = None  # only Entra sends it


class Issuer:
    """`variable` and `tenants_variable` name the settings, for messages.

    Raises `StartupError` for a URL that is unsafe, or does not go with `tenants`.
    """

    def __init__(
        self, url: str, tenants: Collection[str], variable: str, tenants_variable: str
    ) -> None:
        self.variable = variable
        self._tenants = {tenant.strip().lower() for tenant in scope_set(tenants)}
        if not is_secure(url) or "?" in url:
            raise StartupError(
                f"The issuer ({variable}) must be an https:// URL with no query, "
                "fragment or password. http:// is only for loopback."
            )
        template = _ALL_TENANTS.sub(TENANT, url, count=1)
        if self._tenants and TENANT not in template:
            raise StartupError(
                f"tenants= ({tenants_variable}) is for an issuer of many tenants, such "
                "as https://login.microsoftonline.com/organizations/v2.0."
            )
        is_entra = "//login.microsoftonline." in url
        if is_entra and TENANT in template and not self._tenants:
            raise StartupError(
                f"The issuer ({variable}) serves every Entra tenant. List the ids of "
                f"those that may come in with tenants= ({tenants_variable})."
            )
        self.url = url.replace(TENANT, "common")
        self.name = url  # as its metadata has it
        if self._tenants:
            self.name = template
        self.aliases: Collection[str] = ()

    def is_named_in(self, claims: Json) -> bool:
        """Whether the claims say that they come from this issuer."""
        named = claims.get("iss")
        if not isinstance(named, str):
            return False
        if not self._tenants:
            return named == self.name or named in self.aliases
        tenant = claims.get("tid")
        if not isinstance(tenant, str) or tenant.lower() not in self._tenants:
            return False
        return named == self.name.replace(TENANT, tenant)

    def may_sign(self, key: Json, claims: Json) -> bool:
        """Among the keys of many tenants, some are for one tenant alone."""
        if not self._tenants or "issuer" not in key:
            return True
        owner = str(key["issuer"]).replace(TENANT, claims["tid"])
        return bool(owner == claims["iss"])

    def subject_id(self, claims: Json) -> str:
        """The id of the principal. A `sub` is unique only within its tenant."""
        name = self.name
        if self._tenants:
            name = name.replace(TENANT, claims["tid"])
        return f"{name}#{claims['sub']}"

    async def discover(self, *needed: str) -> Metadata:
        """Its metadata, with a secure URL in each `needed` field. Raises `Error`."""
        url = urlsplit(self.url)
        path = url.path.rstrip("/")
        commonest_first = (path + OPENID_PATH, OAUTH_PATH + path, OPENID_PATH + path)
        problem = "It has no metadata that can be read."
        for place in dict.fromkeys(commonest_first):
            try:
                found = await fetch(url._replace(path=place).geturl(), Metadata)
            except Error:  # the client has logged why
                continue
            fault = self._fault_in(found, needed)
            if fault is None:
                return found
            problem = fault
        raise Error(problem)

    def _fault_in(self, metadata: Metadata, needed: Collection[str]) -> str | None:
        if metadata.issuer != self.name:
            return (
                f"It calls itself {quoted(metadata.issuer)}, which {self.variable} "
                "must match exactly."
            )
        for field in needed:
            address = getattr(metadata, field)
            if address is None:
                return f"It has no metadata that gives its {field}."
            if not is_secure(address):
                return f"Its {field} is not an https:// URL."
        return None
