"""Finds the metadata of authorization servers (RFC 8414, OpenID Connect Discovery)."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TypeVar
from urllib.parse import urlsplit

from msgspec import Struct

from arbormcp._support.urls import OAUTH_PATH, OPENID_PATH

from .requests import TIMEOUT, Refused, Unavailable, fetch

T = TypeVar("T")


class ServerMetadata(Struct, frozen=True):
    """The fields of an authorization server's metadata that are of use here."""

    issuer: str
    authorization_endpoint: str | None = None
    token_endpoint: str | None = None
    registration_endpoint: str | None = None
    revocation_endpoint: str | None = None
    introspection_endpoint: str | None = None
    userinfo_endpoint: str | None = None
    jwks_uri: str | None = None
    scopes_supported: list[str] | None = None
    token_endpoint_auth_methods_supported: list[str] | None = None
    code_challenge_methods_supported: list[str] | None = None
    client_id_metadata_document_supported: bool | None = None
    authorization_response_iss_parameter_supported: bool | None = None
    # Only Entra sends these.
    cloud_instance_name: str | None = None
    msgraph_host: str | None = None

    @property
    def is_entra(self) -> bool:
        return self.cloud_instance_name is not None


def metadata_urls(issuer: str, *, openid_first: bool) -> list[str]:
    """Where an issuer's metadata may be, in the order in which to try.

    MCP has clients try RFC 8414's place first. Most identity providers have only
    OpenID Connect's.
    """
    url = urlsplit(issuer)
    origin, path = f"{url.scheme}://{url.netloc}", url.path.rstrip("/")
    inserted = [origin + OAUTH_PATH + path, origin + OPENID_PATH + path]
    appended = [origin + path + OPENID_PATH]
    return appended + inserted if openid_first else inserted + appended


async def first_document(
    urls: Iterable[str],
    shape: type[T],
    *,
    accept: Callable[[T], bool] = bool,
    timeout: float = TIMEOUT,
) -> T | None:
    """The first document at these URLs that `accept` takes, or None if there is none.

    Raises `Unavailable` if an outage may be hiding one.
    """
    outage = None
    for url in dict.fromkeys(urls):
        try:
            with suppress(Refused):  # Many sites answer any path with their home page.
                document = await fetch(url, shape, timeout=timeout)
                if accept(document):
                    return document
        except Unavailable as error:
            if error.status is None:  # The other URLs would take as long to fail.
                raise
            outage = error
    if outage is not None:
        raise outage
    return None
