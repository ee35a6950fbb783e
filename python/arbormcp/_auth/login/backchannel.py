"""The endpoints that a client calls itself: metadata, register, token and revoke."""

import re
from base64 import b64decode
from collections.abc import Callable
from urllib.parse import unquote_plus

from .clients import Clients
from .grants import Grants
from .records import Tokens
from .web import (
    AUTHORIZE_PATH,
    KEYS_PATH,
    REGISTER_PATH,
    REVOKE_PATH,
    TOKEN_PATH,
    OAuthError,
    Parameters,
    Request,
    Response,
    check_resource,
    json_response,
    requested_scopes,
)

_VERIFIER = re.compile(r"[A-Za-z0-9._~-]{43,128}")


class Backchannel:
    """Every client is a public one: it names itself, and proves nothing by secret."""

    def __init__(
        self,
        *,
        resource: str,
        advertised: Callable[[], list[str]],
        clients: Clients,
        tokens: Tokens,
        grants: Grants,
    ) -> None:
        self._resource = resource
        self._advertised = advertised
        self._clients = clients
        self._tokens = tokens
        self._grants = grants

    async def metadata(self, request: Request) -> Response:
        """By RFC 8414."""
        issuer = request.issuer
        metadata = {
            "issuer": issuer,
            "authorization_endpoint": issuer + AUTHORIZE_PATH,
            "token_endpoint": issuer + TOKEN_PATH,
            "registration_endpoint": issuer + REGISTER_PATH,
            "revocation_endpoint": issuer + REVOKE_PATH,
            "response_types_supported": ["code"],
            "response_modes_supported": ["query"],
            "grant_types_supported": ["authorization_code", "refresh_token"],
            "code_challenge_methods_supported": ["S256"],
            "token_endpoint_auth_methods_supported": ["none"],
            "revocation_endpoint_auth_methods_supported": ["none"],
            "client_id_metadata_document_supported": True,
            "authorization_response_iss_parameter_supported": True,
            # Inside a mount, clients find this only as OpenID metadata, and the
            # TypeScript one then insists on these three.
            "jwks_uri": issuer + KEYS_PATH,
            "subject_types_supported": ["public"],
            "id_token_signing_alg_values_supported": ["RS256"],
        }
        scopes = self._advertised()
        if scopes:
            metadata["scopes_supported"] = scopes
        return json_response(metadata)

    async def keys(self, request: Request) -> Response:
        """None: only this server reads its tokens."""
        return json_response({"keys": []})

    async def register(self, request: Request) -> Response:
        """By RFC 7591."""
        return json_response(self._clients.register(await request.body()), 201)

    async def token(self, request: Request) -> Response:
        form = await request.form()
        grant_type = form.require("grant_type")
        if grant_type not in ("authorization_code", "refresh_token"):
            problem = "The grant_type must be authorization_code or refresh_token."
            raise OAuthError("unsupported_grant_type", problem)
        client_id = self._client_id(request, form)
        check_resource(form, self._resource)
        if grant_type == "refresh_token":
            answer = await self._grants.refresh(
                form.require("refresh_token"), client_id, requested_scopes(form)
            )
        else:
            answer = await self._grants.redeem(
                form.require("code"),
                client_id,
                form.get("redirect_uri"),
                _verifier(form),
            )
        return json_response(answer)

    async def revoke(self, request: Request) -> Response:
        """By RFC 7009. Either token ends the grant. An unknown one is no error."""
        form = await request.form()
        token = form.require("token")
        refresh = self._tokens.open_refresh(token, self._client_id(request, form))
        if refresh is not None:
            grant_id, _ = refresh
            await self._grants.end(grant_id, "its client revoked it")
        opened = self._tokens.open_access(token)
        if opened is not None:
            access, _ = opened
            await self._grants.end(access.grant, "its client revoked it")
        return json_response({})

    def _client_id(self, request: Request, form: Parameters) -> str:
        client_id = form.get("client_id") or _basic_user(request)
        if not client_id:
            raise OAuthError("invalid_client", "The request has no client_id.")
        self._clients.check_known(client_id)
        return client_id


def _verifier(form: Parameters) -> str:
    verifier = form.require("code_verifier")
    if not _VERIFIER.fullmatch(verifier):
        problem = "A code_verifier has 43 to 128 unreserved characters."
        raise OAuthError("invalid_grant", problem)
    return verifier


def _basic_user(request: Request) -> str:
    """Some clients name themselves this way even when they have no secret."""
    scheme, _, encoded = "".join(request.headers(b"authorization")).partition(" ")
    if scheme.lower() != "basic":
        return ""
    try:
        user, _, _ = b64decode(encoded).decode().partition(":")
    except ValueError:
        return ""
    return unquote_plus(user)
