"""`Login`: its options, and what the server and handlers ask of it."""

import re
from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any, Protocol

from arbormcp._auth.bearer import (
    AuthorizationServer,
    CallHook,
    Endpoint,
    Hosting,
    bearer_token,
    require_oauth_extra,
)
from arbormcp._auth.hooks import call_unhosted
from arbormcp._auth.issuer import Issuer
from arbormcp._auth.keys import mask_while_alive
from arbormcp._auth.outbound import tls_context
from arbormcp._auth.urls import application_url, is_secure
from arbormcp._log.redaction import touch_secrets
from arbormcp._wire.errors import StartupError, ToolError
from arbormcp._wire.principal import Principal, scope_set

from .web import CONSENT_PATH, OAuthError, origin_of

if TYPE_CHECKING:  # these need the oauth extra
    from .providers import Provider
    from .service import Service

Scopes = Collection[str] | bool | None
Allow = Callable[[Mapping[str, Any]], Awaitable[Scopes] | Scopes]

DESKTOP_SCHEMES = ("cursor",)

_SCHEME = re.compile(r"[a-z][a-z0-9+.-]*")
# A browser would run these, show them, or send the code over the network in the clear.
_UNSAFE_SCHEMES = {
    *("javascript", "vbscript", "data", "blob", "about", "file"),
    *("http", "ftp", "ws", "wss"),
}


class _Context(Protocol):
    @property
    def principal(self) -> Principal | None: ...


class Login(AuthorizationServer):
    """Signs people in with GitHub, Google, or any OpenID provider such as Entra.

    Toward MCP clients, the server is its own authorization server. Register it at the
    provider with the callback `/oauth/callback`, in place of `resource`'s `/mcp`. The
    principal's id is `<provider's URL>#<sub>`, and its `claims` are the provider's.

    Raises `StartupError` for unsafe or missing options, or without the `oauth` extra.
    The server needs `MCP_STATE_KEY` to start, and with workers `MCP_STORE_URL`.

    Args:
        provider: `"github"`, `"google"`, or the URL of an OpenID issuer.
        client_id: This server's id at the provider.
        client_secret: Its secret there.
        resource: This server's public URL, such as `https://mcp.example.com/mcp`.
        allow: Required. A function, plain or async, from a person's claims to the
            scopes that they may have, or None to refuse them. It runs at sign-in and
            at each refresh. Go by `sub`, never by a name or an email address.
        upstream_scopes: What to ask of the provider, for `token` to be good for.
        advertise: The scopes that clients are told to ask for at first. By default,
            all that the server's definitions declare.
        tenants: The ids of the tenants that may come in, for an issuer of many.
        redirect_schemes: The schemes of desktop apps that a browser may return to.
        github_url: The address of a GitHub Enterprise.
    """

    def __init__(
        self,
        provider: str,
        client_id: str,
        client_secret: str,
        *,
        resource: str,
        allow: Allow | None = None,
        upstream_scopes: Collection[str] = (),
        advertise: Collection[str] | None = None,
        tenants: Collection[str] = (),
        redirect_schemes: Collection[str] = DESKTOP_SCHEMES,
        github_url: str | None = None,
    ) -> None:
        require_oauth_extra("Login")
        from .providers import App

        if not callable(allow):
            raise StartupError(
                "Login needs allow= (MCP_LOGIN_ALLOW) to say who may come in, since "
                "anyone can have an account at a provider. It is a function from a "
                "person's claims to their scopes, or None to refuse."
            )
        resource = _required(resource, "resource= (MCP_LOGIN_RESOURCE)")
        if not is_secure(resource) or "?" in resource or not resource.isascii():
            raise StartupError(
                "resource= (MCP_LOGIN_RESOURCE) must be this server's public URL, such "
                "as https://mcp.example.com/mcp. http:// is only for loopback."
            )
        super().__init__(resource, advertise=advertise)
        self._app = App(
            _required(client_id, "the client id (MCP_LOGIN_CLIENT_ID)"),
            _required(client_secret, "the client secret (MCP_LOGIN_CLIENT_SECRET)"),
            scope_set(upstream_scopes),
        )
        mask_while_alive(self, self._app.client_secret)
        self._allow = allow
        self._name = _required(provider, "a provider (MCP_LOGIN_PROVIDER)")
        self._tenants = tenants
        self._github_url = github_url
        self._schemes = _checked_schemes(redirect_schemes)
        self._service: Service | None = None
        self._new_provider()  # so that a bad setting fails here

    def __repr__(self) -> str:
        return f"Login({self._name!r}, resource={self._resource!r})"

    async def __call__(self, headers: Mapping[str, str]) -> Principal | None:
        """Who sent these headers, or None if they hold no valid token of this login.

        Raises `RPCError` (503) if the store is needed and out of reach.
        """
        return await self._authenticate(headers, call_unhosted)

    async def token(self, ctx: _Context) -> str:
        """The provider's access token for the person who is calling.

        Raises `ToolError` if the caller did not sign in here or must do so again, and
        `RPCError` (503) if the store or the provider is out of reach. A token near its
        end is renewed first, and a renewal under way finishes even if cancelled.
        """
        grant_id = getattr(ctx.principal, "grant", None)
        if grant_id is None or self._service is None:
            raise ToolError("This needs a person who has signed in to this server.")
        try:
            token = await self._service.grants.upstream_token(grant_id)
        except OAuthError as error:
            raise ToolError(str(error)) from None
        touch_secrets([token])
        return token

    def _check_start(self, *, has_state_key: bool, lacks_store: bool) -> None:
        if not has_state_key:
            raise StartupError(
                "Login needs MCP_STATE_KEY, to sign its tokens and encrypt the "
                "provider's. Set it to a lasting secret, as "
                "`openssl rand -hex 32` makes."
            )
        if lacks_store:
            raise StartupError("With several workers, Login needs MCP_STORE_URL.")
        tls_context()

    def _start(self, hosting: Hosting) -> Mapping[str, Endpoint]:
        from .service import Service

        def advertised() -> list[str]:
            return self._scopes_to_request(self._advertised(hosting.declared_scopes()))

        self._service = Service(
            hosting,
            self._new_provider(),
            resource=self._resource,
            allow=self._allow,
            advertised=advertised,
            redirect_schemes=self._schemes,
        )
        return self._service.endpoints

    def _is_own_form(self, path: str, origin: bytes) -> bool:
        return path == CONSENT_PATH and origin == origin_of(self._resource).encode()

    def _new_provider(self) -> "Provider":
        from .providers import GITHUB, GOOGLE, GitHub, OpenID

        if self._name.lower() == "github":
            url = (self._github_url or GITHUB).strip().rstrip("/")
            if not is_secure(url):
                raise StartupError(
                    "github_url= (MCP_LOGIN_GITHUB_URL) must be an https:// URL."
                )
            if self._tenants:
                raise StartupError("GitHub has no tenants= (MCP_LOGIN_TENANTS).")
            return GitHub(self._app, url)
        if self._github_url is not None:
            raise StartupError("github_url= (MCP_LOGIN_GITHUB_URL) is for GitHub only.")
        url = self._name
        if url.lower() == "google":
            url = GOOGLE
        if "://" not in url:
            raise StartupError(
                "The provider (MCP_LOGIN_PROVIDER) must be github, google, or the URL "
                "of an OpenID issuer. Entra's is "
                "https://login.microsoftonline.com/TENANT_ID/v2.0."
            )
        issuer = Issuer(url, self._tenants, "MCP_LOGIN_PROVIDER", "MCP_LOGIN_TENANTS")
        return OpenID(self._app, issuer)

    def _authorization_server(self, root_path: str) -> str:
        return application_url(self._resource, root_path)

    def _recall(self, digest: bytes) -> Principal | None:
        if self._service is None:
            return None
        return self._service.seen.recall(digest)

    async def _authenticate(
        self, headers: Mapping[str, str], call: CallHook
    ) -> Principal | None:
        if self._service is None:
            raise RuntimeError("A Login works only when given as HTTPConfig(auth=...).")
        token = bearer_token(headers)
        if token is None:
            return None
        return await self._service.principal_of(token)


def _required(value: object, what: str) -> str:
    if not isinstance(value, str) or not value.strip():
        raise StartupError(f"Login needs {what}.")
    return value.strip()


def _checked_schemes(given: Collection[str]) -> frozenset[str]:
    schemes = frozenset(one.strip().lower().rstrip(":/") for one in scope_set(given))
    for scheme in schemes:
        if scheme in _UNSAFE_SCHEMES or not _SCHEME.fullmatch(scheme):
            raise StartupError(
                "redirect_schemes= (MCP_LOGIN_REDIRECT_SCHEMES) takes the schemes of "
                f"desktop apps, such as cursor. {scheme!r} is not safe to return to."
            )
    return schemes
