"""`Login`: its options, and what the server and handlers ask of it."""

import re
from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any, Protocol, final

from arbormcp._auth.bearer import (
    AuthorizationServer,
    CallHook,
    Endpoint,
    Hosting,
    bearer_token,
    require_oauth_extra,
)
from arbormcp._auth.issuer import Issuer
from arbormcp._auth.keys import mask_while_alive
from arbormcp._auth.urls import application_url, is_secure
from arbormcp._log.redaction import touch_secrets
from arbormcp._oauth.requests import tls_context
from arbormcp._support.urls import origin_of
from arbormcp._wire.errors import StartupError, ToolError
from arbormcp._wire.principal import Principal, scope_set

from .rules import Rules
from .web import CONSENT_PATH, PAGES_PATH, OAuthError

if TYPE_CHECKING:  # these need the oauth extra
    from .clients import Redirects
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

# The parts of the authorization request that make it safe.
_OWN_PARAMETERS = {
    *("response_type", "response_mode", "client_id", "redirect_uri", "scope", "state"),
    *("nonce", "code_challenge", "code_challenge_method"),
}


class _Context(Protocol):
    @property
    def principal(self) -> Principal | None: ...


@final
class Login(AuthorizationServer):
    """Signs people in with GitHub, Google, or any OpenID provider such as Entra.

    Toward MCP clients, the server is its own authorization server. Register it at the
    provider with the callback `/oauth/callback`, in place of `resource`'s `/mcp`. The
    principal's id is `<provider's URL>#<sub>`, and its `claims` are the provider's.

    Raises `StartupError` for unsafe or missing options, or without the `oauth` extra.
    The server needs `MCP_STATE_KEY` to start, and with workers `MCP_STORE_URL`. An
    SQLite store serves as both.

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
        redirect_uris: The only URIs that a browser may return to. By default, any that
            a client registers.
        provider_parameters: More parameters for the provider's authorization request.
        github_url: The address of a GitHub Enterprise.
        client_documents: Whether a client's id may be the URL of its metadata document.
        documents_proxy: The URL of an egress proxy through which to fetch those.
        assertion_issuers: The identity providers whose identity assertions are taken in
            place of a browser's sign-in (enterprise-managed authorization).
        assertion_clients: The only clients that may bring those, with their secrets. By
            default, any that the assertion names.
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
        redirect_uris: Collection[str] | None = None,
        provider_parameters: Mapping[str, str] | None = None,
        github_url: str | None = None,
        client_documents: bool = True,
        documents_proxy: str | None = None,
        assertion_issuers: Collection[str] = (),
        assertion_clients: Mapping[str, str] | None = None,
    ) -> None:
        require_oauth_extra("Login")
        from .providers import MEMBERSHIP_CLAIMS, READ_ORG, App
        from .service import LoginOptions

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
        self._name = _required(provider, "a provider (MCP_LOGIN_PROVIDER)")
        self._tenants = tenants
        self._github_url = github_url
        self._rules = allow if isinstance(allow, Rules) else None
        scopes = scope_set(upstream_scopes)
        is_github = self._name.lower() == "github"
        if is_github and self._rules and self._rules.claims() & MEMBERSHIP_CLAIMS:
            scopes |= {READ_ORG}
        self._app = App(
            _required(client_id, "the client id (MCP_LOGIN_CLIENT_ID)"),
            _required(client_secret, "the client secret (MCP_LOGIN_CLIENT_SECRET)"),
            scopes,
            _checked_parameters(provider_parameters or {}),
        )
        variable = "MCP_LOGIN_ASSERTION_ISSUERS"
        issuers = [
            Issuer(url.strip(), (), variable, variable)
            for url in scope_set(assertion_issuers)
        ]
        self._options = LoginOptions(
            resource=resource,
            allow=allow,
            redirects=_checked_redirects(redirect_schemes, redirect_uris),
            client_documents=client_documents,
            documents_proxy=_checked_proxy(documents_proxy),
            assertion_issuers=issuers,
            assertion_clients=_checked_clients(assertion_clients, issuers),
        )
        others = self._options.assertion_clients or {}
        for secret in filter(None, [self._app.client_secret, *others.values()]):
            mask_while_alive(self, secret)
        self._service: Service | None = None
        provider_url = self._new_provider().url  # so that a bad setting fails here
        if self._rules:
            self._rules.other_issuers = [
                issuer.name for issuer in issuers if issuer.url != provider_url
            ]

    def __repr__(self) -> str:
        return f"Login({self._name!r}, resource={self._resource!r})"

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
                "`openssl rand -hex 32` makes. Or set "
                "MCP_STORE_URL=sqlite:///FILE, which keeps one."
            )
        if lacks_store:
            raise StartupError(
                "With several workers, or on AWS Lambda, Login needs MCP_STORE_URL."
            )
        tls_context()

    def _start(self, hosting: Hosting) -> None:
        from .service import Service

        def advertised() -> list[str]:
            return self._scopes_to_request(self._advertised(hosting.declared_scopes()))

        if self._rules:
            self._rules.check_unambiguous()
        self._service = Service(
            hosting, self._new_provider(), self._options, advertised
        )

    def _endpoint(self, path: str) -> Endpoint | None:
        return self._service.endpoint(path) if self._service else None

    def _note_mount(self, root_path: str) -> None:
        if self._service is not None:
            self._service.visitors.base_url = self._authorization_server(root_path)

    def _is_own_form(self, path: str, origin: bytes) -> bool:
        has_forms = path == CONSENT_PATH or path.startswith(PAGES_PATH)
        return has_forms and origin == origin_of(self._resource).encode()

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


def _checked_redirects(
    given: Collection[str], uris: Collection[str] | None
) -> "Redirects":
    from .clients import Redirects

    schemes = frozenset(one.strip().lower().rstrip(":/") for one in scope_set(given))
    for scheme in schemes:
        if scheme in _UNSAFE_SCHEMES or not _SCHEME.fullmatch(scheme):
            raise StartupError(
                "redirect_schemes= (MCP_LOGIN_REDIRECT_SCHEMES) takes the schemes of "
                f"desktop apps, such as cursor. {scheme!r} is not safe to return to."
            )
    if uris is None:
        return Redirects(schemes)
    listed = [uri.strip() for uri in scope_set(uris)]
    if not listed or not all(map(Redirects(schemes).is_safe, listed)):
        raise StartupError(
            "redirect_uris= (MCP_LOGIN_REDIRECT_URIS) takes whole URIs: https://, "
            "http:// on loopback, or of a scheme in redirect_schemes=."
        )
    if any("*" in uri for uri in listed):
        raise StartupError("redirect_uris= (MCP_LOGIN_REDIRECT_URIS) has no wildcards.")
    return Redirects(schemes, listed)


def _checked_parameters(given: object) -> dict[str, str]:
    name = "provider_parameters= (MCP_LOGIN_PROVIDER_PARAMETERS)"
    parameters = _text_mapping(given, name)
    if own := sorted(_OWN_PARAMETERS & parameters.keys()):
        raise StartupError(
            f"{name} cannot set {own[0]}, which Login sets itself. Scopes go in "
            "upstream_scopes=."
        )
    return parameters


def _checked_proxy(url: object) -> str | None:
    if url is None:
        return None
    if not isinstance(url, str) or not re.fullmatch(r"\s*https?://[^\s/]+/?\s*", url):
        raise StartupError(
            "documents_proxy= (MCP_LOGIN_DOCUMENTS_PROXY) must be a URL such as "
            "http://proxy.example.com:3128."
        )
    return url.strip()


def _checked_clients(given: object, issuers: list[Issuer]) -> dict[str, str] | None:
    if given is None:
        return None
    name = "assertion_clients= (MCP_LOGIN_ASSERTION_CLIENTS)"
    clients = _text_mapping(given, name)
    if not issuers:
        raise StartupError(f"{name} needs assertion_issuers=.")
    if any(not clients[id] and not id.startswith("https://") for id in clients):
        raise StartupError(
            f"In {name}, each client needs a secret, unless its id is the URL of its "
            "metadata document."
        )
    return clients


def _text_mapping(given: object, name: str) -> dict[str, str]:
    if not isinstance(given, Mapping) or not all(
        isinstance(part, str) for pair in given.items() for part in pair
    ):
        raise StartupError(f"{name} takes a mapping from text to text.")
    return {key.strip(): value.strip() for key, value in given.items()}
