"""The grants that need no browser: client credentials, and identity assertions."""

from abc import abstractmethod
from collections.abc import Awaitable, Callable, Iterable

import httpx

from arbormcp._client.errors import SignInFailed
from arbormcp._log.redaction import touch_secrets
from arbormcp._oauth.metadata import ServerMetadata
from arbormcp._oauth.token_endpoint import JWT_BEARER_GRANT, Tokens, post_as

from .bearer import Bearer, call_users_function
from .discovery import (
    FETCH_SECONDS,
    Challenge,
    discover,
    explained,
    issuer_metadata,
    shown,
)
from .grants import Grant, PrivateKey, identity_at, redeem

Text = Awaitable[str] | str

_TOKEN_EXCHANGE = "urn:ietf:params:oauth:grant-type:token-exchange"
_TOKEN_TYPE = "urn:ietf:params:oauth:token-type:"


class _Unattended(Bearer):
    """Asks the token endpoint anew for each token, and keeps tokens in memory."""

    def __init__(
        self,
        client_id: str,
        client_secret: str | None,
        private_key: str | bytes | None,
        key_id: str | None,
        scopes: Iterable[str] | None,
        issuer: str | None,
    ) -> None:
        super().__init__(scopes)
        self._client_id = client_id.strip()
        self._secret = client_secret and client_secret.strip()
        if not self._client_id or self._secret == "":
            raise ValueError("client_id and client_secret must not be empty.")
        if self._secret and private_key:
            raise ValueError("Give client_secret or private_key=, and not both.")
        self._key = PrivateKey(private_key, key_id) if private_key else None
        self._issuer = issuer and issuer.strip()
        touch_secrets([self._secret] if self._secret else [])

    @abstractmethod
    async def _form(self, grant: Grant) -> dict[str, str]:
        """The `grant_type` of a request for a token, and what goes with it."""

    async def _load(self, server: httpx.URL) -> None:
        return None

    async def _renew(self, server: httpx.URL, grant: Grant) -> Grant:
        form = await self._form(grant)
        if grant.scopes:
            form["scope"] = " ".join(grant.scopes)
        renewed = await redeem(grant, form, self._key)
        self._grants[server] = renewed
        return renewed

    async def _sign_in(
        self, server: httpx.URL, challenge: Challenge, previous: Grant | None
    ) -> Grant:
        has_secret = self._secret is not None
        protection = await discover(
            server, challenge, self._issuer, has_secret=has_secret
        )
        issuer = protection.issuer
        identity = identity_at(issuer, self._client_id, self._secret, self._key)
        scopes = self._scopes_for(challenge, previous, protection.scopes)
        if issuer.is_entra and self._scopes is None:
            # Entra gives a program all of its roles, and takes only this scope.
            scopes = (f"{protection.resource}/.default",)
        grant = await self._renew(server, Grant.wanted(protection, identity, scopes))
        if has_secret:
            self._issuer = issuer.issuer  # It goes to no other from here on.
        return grant


class ClientCredentials(_Unattended):
    """An `auth=` for a program that acts for no person. Tokens are kept in memory.

    A call raises `SignInFailed` if no token can be had. Raises `ValueError` without a
    secret or a key.

    Args:
        private_key: In place of a secret, a PEM key that signs each request for a token
            (`private_key_jwt`). It needs the `oauth` extra.
        key_id: The `kid` under which the authorization server knows that key.
        scopes: What to ask for. With none, what the server says that it needs.
        issuer: The only authorization server to use. A secret needs it, unless that is
            at the server's own origin.
    """

    def __init__(
        self,
        client_id: str,
        client_secret: str | None = None,
        *,
        private_key: str | bytes | None = None,
        key_id: str | None = None,
        scopes: Iterable[str] | None = None,
        issuer: str | None = None,
    ) -> None:
        if client_secret is None and not private_key:
            raise ValueError("ClientCredentials needs client_secret or private_key=.")
        super().__init__(client_id, client_secret, private_key, key_id, scopes, issuer)

    async def _form(self, grant: Grant) -> dict[str, str]:
        return {"grant_type": "client_credentials"}


class EnterpriseLogin(_Unattended):
    """An `auth=` for a person who has signed in to their company's identity provider.

    This is MCP's enterprise-managed authorization: the provider gives an identity
    assertion (ID-JAG), which the server's authorization server trades for a token. No
    browser opens. Give `provider`, `provider_client_id` and `id_token`, or `assertion`.
    The other arguments, and its failures, are those of `ClientCredentials`.

    Args:
        client_id: This client's id at the server's authorization server.
        provider: The identity provider's issuer URL.
        provider_client_id: This client's id there, with any `provider_client_secret`.
        id_token: The person's ID token from there, or a function that gives one.
        assertion: A function from the issuer and the resource to a new assertion. Both
            functions may be plain or async.
    """

    def __init__(
        self,
        client_id: str,
        client_secret: str | None = None,
        *,
        provider: str | None = None,
        provider_client_id: str | None = None,
        provider_client_secret: str | None = None,
        id_token: str | Callable[[], Text] | None = None,
        assertion: Callable[[str, str], Text] | None = None,
        private_key: str | bytes | None = None,
        key_id: str | None = None,
        scopes: Iterable[str] | None = None,
        issuer: str | None = None,
    ) -> None:
        exchange = (provider, provider_client_id, id_token)
        by_exchange = assertion is None and all(exchange)
        by_function = callable(assertion) and not any(exchange)
        if not (by_exchange or by_function):
            raise ValueError(
                "Give provider=, provider_client_id= and id_token=, or else a function "
                "as assertion=."
            )
        super().__init__(client_id, client_secret, private_key, key_id, scopes, issuer)
        self._provider = (provider or "").strip()
        self._provider_metadata: ServerMetadata | None = None
        self._provider_client_id = (provider_client_id or "").strip()
        self._provider_secret = (
            provider_client_secret and provider_client_secret.strip()
        )
        self._id_token = id_token
        self._assertion = assertion

    async def _form(self, grant: Grant) -> dict[str, str]:
        # A new one each time, since an authorization server may take each only once.
        if self._assertion is None:
            assertion = await self._exchange(grant)
        else:
            arguments = grant.issuer, grant.resource
            assertion = await call_users_function(self._assertion, *arguments)
        touch_secrets([assertion])
        return {"grant_type": JWT_BEARER_GRANT, "assertion": assertion}

    async def _exchange(self, grant: Grant) -> str:
        """Trade the ID token for an assertion at the identity provider (RFC 8693)."""
        id_token = self._id_token
        if callable(id_token):
            id_token = await call_users_function(id_token)
        id_token, secret = str(id_token).strip(), self._provider_secret
        touch_secrets([id_token, secret] if secret else [id_token])
        form = {
            "grant_type": _TOKEN_EXCHANGE,
            "requested_token_type": _TOKEN_TYPE + "id-jag",
            "subject_token_type": _TOKEN_TYPE + "id_token",
            "subject_token": id_token,
            "audience": grant.issuer,
            "resource": grant.resource,
        }
        if grant.scopes:
            form["scope"] = " ".join(grant.scopes)
        with explained("the identity provider's token exchange"):
            if self._provider_metadata is None:
                url = httpx.URL(self._provider)
                self._provider_metadata = await issuer_metadata(self._provider, url)
            provider = self._provider_metadata
            if provider is None:
                raise SignInFailed(f"{shown(self._provider)} has no OpenID metadata.")
            client = identity_at(provider, self._provider_client_id, secret)
            endpoint = str(provider.token_endpoint)
            tokens = await post_as(
                client, endpoint, form, Tokens, timeout=FETCH_SECONDS
            )
        # A provider that does not know the type asked for may give an access token.
        if tokens.issued_token_type != form["requested_token_type"]:
            raise SignInFailed("The identity provider gave no identity assertion.")
        return tokens.access_token
