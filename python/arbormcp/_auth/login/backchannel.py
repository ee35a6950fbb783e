"""The endpoints that a client calls itself: metadata, register, token and revoke."""

import re
from base64 import b64decode
from collections.abc import Callable, Mapping
from hmac import compare_digest
from urllib.parse import unquote_plus

from msgspec import Struct

from arbormcp._auth.claims import Invalid, listed_in
from arbormcp._auth.issuer import ALGORITHMS, parse_jwt
from arbormcp._oauth.token_endpoint import (
    CLIENT_ASSERTION_TYPE,
    JWT_BEARER_GRANT,
    PRIVATE_KEY_JWT,
    PUBLIC,
    SECRET_BASIC,
    SECRET_POST,
)
from arbormcp._pages.messages import PageRequest, Parameters, Response
from arbormcp._wire.messages import Json

from .assertions import IDENTITY_ASSERTION_PROFILE, Assertions
from .clients import Clients, names_a_document
from .grants import Grants, RequestingClient
from .records import TokenSigner
from .web import (
    AUTHORIZE_PATH,
    KEYS_PATH,
    REGISTER_PATH,
    REVOKE_PATH,
    TOKEN_PATH,
    OAuthError,
    check_resource,
    json_response,
    requested_scopes,
)

_VERIFIER = re.compile(r"[A-Za-z0-9._~-]{43,128}")


class Backchannel(Struct, frozen=True, kw_only=True):
    """Clients are public, unless they sign requests or the operator lists them."""

    resource: str
    advertised: Callable[[], list[str]]
    clients: Clients
    assertions: Assertions
    assertion_clients: Mapping[str, str] | None  # their secrets, by their ids
    tokens: TokenSigner
    grants: Grants

    async def metadata(self, request: PageRequest) -> Response:
        """By RFC 8414."""
        issuer, methods = request.base_url, [PUBLIC]
        metadata: Json = {
            "issuer": issuer,
            "authorization_endpoint": issuer + AUTHORIZE_PATH,
            "token_endpoint": issuer + TOKEN_PATH,
            "registration_endpoint": issuer + REGISTER_PATH,
            "revocation_endpoint": issuer + REVOKE_PATH,
            "response_types_supported": ["code"],
            "response_modes_supported": ["query"],
            "grant_types_supported": self._grant_types(),
            "code_challenge_methods_supported": ["S256"],
            "token_endpoint_auth_methods_supported": methods,
            "revocation_endpoint_auth_methods_supported": [PUBLIC],
            "client_id_metadata_document_supported": self.clients.takes_documents,
            "authorization_response_iss_parameter_supported": True,
            # Inside a mount, clients find this only as OpenID metadata, and the
            # TypeScript one then insists on these three.
            "jwks_uri": issuer + KEYS_PATH,
            "subject_types_supported": ["public"],
            "id_token_signing_alg_values_supported": ["RS256"],
        }
        if self.clients.takes_documents:
            methods.append(PRIVATE_KEY_JWT)
            metadata["token_endpoint_auth_signing_alg_values_supported"] = ALGORITHMS
        if self.assertions.takes_identities:
            methods += SECRET_BASIC, SECRET_POST
            profiles = [IDENTITY_ASSERTION_PROFILE]
            metadata["authorization_grant_profiles_supported"] = profiles
        if scopes := self.advertised():
            metadata["scopes_supported"] = scopes
        return json_response(metadata)

    async def keys(self, request: PageRequest) -> Response:
        """An empty key set: only this server reads its tokens."""
        return json_response({"keys": []})

    async def register(self, request: PageRequest) -> Response:
        """By RFC 7591."""
        return json_response(self.clients.register(request.body), 201)

    async def token(self, request: PageRequest) -> Response:
        form = request.form()
        grant_type = form.require("grant_type")
        if grant_type not in self._grant_types():
            problem = (
                f"The grant_type must be one of: {', '.join(self._grant_types())}."
            )
            raise OAuthError("unsupported_grant_type", problem)
        client = await self._client(request, form)
        if grant_type != JWT_BEARER_GRANT:
            self.clients.check_known(client.id)
        check_resource(form, self.resource)
        if grant_type == "authorization_code":
            code, redirect_uri = form.require("code"), form.get("redirect_uri")
            answer = await self.grants.redeem(
                code, client, redirect_uri, _verifier(form)
            )
        elif grant_type == "refresh_token":
            token = form.require("refresh_token")
            answer = await self.grants.refresh(token, client, requested_scopes(form))
        else:
            answer = await self._asserted(request, form, client)
        return json_response(answer)

    async def revoke(self, request: PageRequest) -> Response:
        """By RFC 7009. Either token ends the grant. An unknown one is no error."""
        form = request.form()
        token, client = form.require("token"), await self._client(request, form)
        if refresh := self.tokens.open_refresh(token, client.id):
            grant_id, _ = refresh
            await self.grants.end(grant_id, "its client revoked it")
        elif opened := self.tokens.open_access(token):
            access, _ = opened
            await self.grants.end(access.grant, "its client revoked it")
        return json_response({})

    def _grant_types(self) -> list[str]:
        extra = [JWT_BEARER_GRANT] if self.assertions.takes_identities else []
        return ["authorization_code", "refresh_token", *extra]

    async def _client(self, request: PageRequest, form: Parameters) -> RequestingClient:
        """Who is asking. A client assertion, if there is one, has been checked."""
        client_id = form.get("client_id") or _basic_login(request)[0]
        if not form.get("client_assertion"):
            if not client_id:
                raise OAuthError("invalid_client", "The request has no client_id.")
            return RequestingClient(client_id, has_signed=False)
        try:
            parsed = parse_jwt(form.get("client_assertion"))
            if not parsed or form.get("client_assertion_type") != CLIENT_ASSERTION_TYPE:
                raise Invalid("it is no JWT, or client_assertion_type does not say so")
            client_id = client_id or str(parsed.claims.get("sub"))
            keys = await self.clients.keys_of(client_id)
            await self.assertions.check_client(
                parsed, client_id, keys, request.base_url
            )
        except Invalid as error:
            problem = f"The client_assertion is refused: {error}."
            raise OAuthError("invalid_client", problem) from None
        return RequestingClient(client_id, has_signed=True)

    async def _asserted(
        self, request: PageRequest, form: Parameters, client: RequestingClient
    ) -> Json:
        """A token for an identity assertion: enterprise-managed authorization."""
        await self._check_may_assert(request, form, client)
        text, wanted = form.require("assertion"), requested_scopes(form)
        try:
            identity = await self.assertions.identity(text, client.id, request.base_url)
        except Invalid as error:
            problem = f"The assertion is refused: {error}."
            raise OAuthError("invalid_grant", problem) from None
        asserted = listed_in(identity.claims, "scope")
        return await self.grants.begin_asserted(identity, asserted, wanted)

    async def _check_may_assert(
        self, request: PageRequest, form: Parameters, client: RequestingClient
    ) -> None:
        if self.assertion_clients is not None:
            expected = self.assertion_clients.get(client.id)
            given = form.get("client_secret") or _basic_login(request)[1]
            if expected is None or not compare_digest(
                expected.encode(), given.encode()
            ):
                problem = "The client is not listed here, or its secret is wrong."
                raise OAuthError("invalid_client", problem)
        if names_a_document(client.id):
            published = await self.clients.find(client.id)
            client.check_signed(published.must_sign)


def _verifier(form: Parameters) -> str:
    verifier = form.require("code_verifier")
    if not _VERIFIER.fullmatch(verifier):
        problem = "A code_verifier has 43 to 128 unreserved characters."
        raise OAuthError("invalid_grant", problem)
    return verifier


def _basic_login(request: PageRequest) -> tuple[str, str]:
    """The id and the secret. Some clients name themselves so even with no secret."""
    scheme, _, encoded = "".join(request.headers(b"authorization")).partition(" ")
    if scheme.lower() != "basic":
        return "", ""
    try:
        user, _, secret = b64decode(encoded).decode().partition(":")
    except ValueError:
        return "", ""
    return unquote_plus(user), unquote_plus(secret)
